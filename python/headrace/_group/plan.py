"""Which rank reads which rows, for whom, and when. Every rank works out the same plan."""

import bisect
import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from .._cutouts import Box, Cutout

ROUND_BYTES = 128 << 20  #: The most that a rank reads, sends or receives in one round.
LEAST_SHARE = 2 << 20

Takers = Mapping[Box, Sequence[int]]


class Parcel(NamedTuple):
    """What one rank reads, and the ranks that get each box within it."""

    cutout: Cutout
    takers: Takers
    reader: int

    @property
    def is_private(self) -> bool:
        return len(self.takers) == 1 and len(self.takers[self.cutout.box]) == 1


def rounds(
    wants: Sequence[Sequence[Cutout]], names: Sequence[str], round_bytes: int = ROUND_BYTES
) -> Iterator[list[Parcel]]:
    """`wants` are by rank, and `names` in file order."""
    share = min(round_bytes, max(LEAST_SHARE, round_bytes // len(wants)))
    queues = _assign(_cut(wants, names, share), len(wants), share)
    while queues := [queue for queue in queues if queue]:
        parcels: list[Parcel] = []
        used = collections.Counter[tuple[str, int]]()
        # The readers take turns, so that all read at once wherever their rows lie in the files.
        turns = collections.deque(queues)
        while turns:
            queue = turns.popleft()
            needs = _needs(queue[0])
            if all(not used[key] or used[key] + size <= round_bytes for key, size in needs.items()):
                used.update(needs)
                parcels.append(queue.popleft())
                turns.extend([queue] if queue else [])
        yield parcels


def _assign(
    cuts: Iterator[tuple[Cutout, Takers]], size: int, share: int
) -> list[collections.deque[Parcel]]:
    """Each goes to the one of its takers that has least to read."""
    queues = [collections.deque[Parcel]() for _ in range(size)]
    totals, run, reader = [0] * size, 0, 0
    for cutout, takers in cuts:
        ranks = sorted(itertools.chain(*takers.values()))
        # Small neighbours stay with one rank, which can join their reads.
        if run >= share // 2 or reader not in ranks:
            reader, run = min(ranks, key=totals.__getitem__), 0
        queues[reader].append(Parcel(cutout, takers, reader))
        totals[reader] += cutout.bytes
        run += cutout.bytes
    return queues


def _needs(parcel: Parcel) -> dict[tuple[str, int], int]:
    received: dict[tuple[str, int], int] = {}
    for box, ranks in parcel.takers.items():
        size = parcel.cutout._replace(box=box).bytes
        received |= {("receives", rank): size for rank in ranks if rank != parcel.reader}
    sent = {("sends", parcel.reader): sum(received.values())} if received else {}
    return {("reads", parcel.reader): parcel.cutout.bytes} | sent | received


def index_within(box: Box, outer: Box) -> tuple[slice, ...]:
    """Of a box in a tensor that holds `outer`."""
    return tuple(
        slice(whole.index(axis[0]), whole.index(axis[-1]) + 1, max(1, axis.step // whole.step))
        for axis, whole in zip(box, outer, strict=True)
    )


def _cut(
    wants: Sequence[Sequence[Cutout]], names: Sequence[str], share: int
) -> Iterator[tuple[Cutout, Takers]]:
    wanted: dict[str, dict[str, dict[Box, list[int]]]] = {name: {} for name in names}
    for rank, cutouts in enumerate(wants):
        for name, dtype, box in cutouts:
            if all(box):
                wanted[name].setdefault(dtype, {}).setdefault(box, []).append(rank)
    for name, by_dtype in wanted.items():
        for dtype, takers in by_dtype.items():
            first = Cutout(name, dtype, next(iter(takers)))
            if first.bits < 8:  # PyTorch cannot index such elements
                for box, ranks in takers.items():
                    yield from ((Cutout(name, dtype, box), {box: [rank]}) for rank in ranks)
            elif not first.box:
                yield first, takers
            else:
                yield from _cut_rows(first, takers, share)


def _cut_rows(tensor: Cutout, takers: Takers, share: int) -> Iterator[tuple[Cutout, Takers]]:
    edges = sorted({edge for box in takers for edge in (box[0][0], box[0][-1] + 1)})
    bands: list[list[Box]] = [[] for _ in edges[1:]]
    for box in takers:
        for band in bands[bisect.bisect_left(edges, box[0][0]) : bisect.bisect(edges, box[0][-1])]:
            band.append(box)
    for (begin, end), boxes in zip(itertools.pairwise(edges), bands, strict=True):
        if not boxes:
            continue
        row_bytes = tensor._replace(box=_bounding(boxes)[1:]).bytes
        step = max(1, share // row_bytes)
        for first in range(begin, end, step):
            parts: dict[Box, list[int]] = {}
            for box in boxes:
                bounds = (bisect.bisect_left(box[0], at) for at in (first, min(end, first + step)))
                if rows := box[0][slice(*bounds)]:
                    parts.setdefault((rows, *box[1:]), []).extend(takers[box])
            if parts:
                yield tensor._replace(box=_bounding(list(parts))), parts


def _bounding(boxes: Sequence[Box]) -> Box:
    if len(boxes) == 1:
        return boxes[0]
    return tuple(
        range(min(each[0] for each in axis), max(each[-1] for each in axis) + 1)
        for axis in zip(*boxes, strict=True)
    )
