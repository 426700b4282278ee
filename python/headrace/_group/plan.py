"""The plan of a group's load: which rank reads which rows, for whom, and when.

A task is one read by one rank. A round is a set of tasks that one all-to-all exchange completes.
Every rank computes the same plan.
"""

import bisect
import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from .._slices import Box, TensorSlice

ROUND_BYTES = 128 << 20  #: The most that a rank reads, sends or receives in one round.
MIN_TASK_BYTES = 2 << 20

Receivers = Mapping[Box, Sequence[int]]  #: The ranks that want each box.


class ReadTask(NamedTuple):
    """What one rank reads, and the ranks that get each box within it."""

    tensor_slice: TensorSlice
    receivers: Receivers
    reader: int

    @property
    def is_private(self) -> bool:
        """Whether only the reader wants it, so that nothing is relayed."""
        return len(self.receivers) == 1 and len(self.receivers[self.tensor_slice.box]) == 1


def rounds(
    wanted_by_rank: Sequence[Sequence[TensorSlice]],
    names: Sequence[str],
    round_bytes: int = ROUND_BYTES,
) -> Iterator[list[ReadTask]]:
    """The tasks of each round. `names` are the model's tensors, in file order."""
    task_bytes = min(round_bytes, max(MIN_TASK_BYTES, round_bytes // len(wanted_by_rank)))
    queues = _assign(_split(wanted_by_rank, names, task_bytes), len(wanted_by_rank), task_bytes)
    while queues := [queue for queue in queues if queue]:
        tasks: list[ReadTask] = []
        used = collections.Counter[tuple[str, int]]()
        # The readers take turns, so that all read at once wherever their rows lie in the files.
        turns = collections.deque(queues)
        while turns:
            queue = turns.popleft()
            costs = _costs(queue[0])
            if all(not used[key] or used[key] + size <= round_bytes for key, size in costs.items()):
                used.update(costs)
                tasks.append(queue.popleft())
                turns.extend([queue] if queue else [])
        yield tasks


def _assign(
    splits: Iterator[tuple[TensorSlice, Receivers]], size: int, task_bytes: int
) -> list[collections.deque[ReadTask]]:
    """Gives each task to the one of its receivers that has least to read so far."""
    queues = [collections.deque[ReadTask]() for _ in range(size)]
    totals, run, reader = [0] * size, 0, 0
    for tensor_slice, receivers in splits:
        ranks = sorted(itertools.chain(*receivers.values()))
        # Small neighbours stay with one rank, which can join their reads.
        if run >= task_bytes // 2 or reader not in ranks:
            reader, run = min(ranks, key=totals.__getitem__), 0
        queues[reader].append(ReadTask(tensor_slice, receivers, reader))
        totals[reader] += tensor_slice.bytes
        run += tensor_slice.bytes
    return queues


def _costs(task: ReadTask) -> dict[tuple[str, int], int]:
    received: dict[tuple[str, int], int] = {}
    for box, ranks in task.receivers.items():
        size = task.tensor_slice._replace(box=box).bytes
        received |= {("receives", rank): size for rank in ranks if rank != task.reader}
    sent = {("sends", task.reader): sum(received.values())} if received else {}
    return {("reads", task.reader): task.tensor_slice.bytes} | sent | received


def index_within(box: Box, outer: Box) -> tuple[slice, ...]:
    """The index that selects `box` from a tensor that holds the elements of `outer`."""
    return tuple(
        slice(whole.index(axis[0]), whole.index(axis[-1]) + 1, max(1, axis.step // whole.step))
        for axis, whole in zip(box, outer, strict=True)
    )


def _split(
    wanted_by_rank: Sequence[Sequence[TensorSlice]], names: Sequence[str], task_bytes: int
) -> Iterator[tuple[TensorSlice, Receivers]]:
    wanted: dict[str, dict[str, dict[Box, list[int]]]] = {name: {} for name in names}
    for rank, slices in enumerate(wanted_by_rank):
        for name, dtype, box in slices:
            if all(box):
                wanted[name].setdefault(dtype, {}).setdefault(box, []).append(rank)
    for name, by_dtype in wanted.items():
        for dtype, receivers in by_dtype.items():
            first = TensorSlice(name, dtype, next(iter(receivers)))
            if first.bits < 8:  # PyTorch cannot index such elements
                for box, ranks in receivers.items():
                    yield from ((TensorSlice(name, dtype, box), {box: [rank]}) for rank in ranks)
            elif not first.box:
                yield first, receivers
            else:
                yield from _split_rows(first, receivers, task_bytes)


def _split_rows(
    tensor: TensorSlice, receivers: Receivers, task_bytes: int
) -> Iterator[tuple[TensorSlice, Receivers]]:
    edges = sorted({edge for box in receivers for edge in (box[0][0], box[0][-1] + 1)})
    bands: list[list[Box]] = [[] for _ in edges[1:]]
    for box in receivers:
        for band in bands[bisect.bisect_left(edges, box[0][0]) : bisect.bisect(edges, box[0][-1])]:
            band.append(box)
    for (begin, end), boxes in zip(itertools.pairwise(edges), bands, strict=True):
        if not boxes:
            continue
        row_bytes = tensor._replace(box=_bounding(boxes)[1:]).bytes
        step = max(1, task_bytes // row_bytes)
        for first in range(begin, end, step):
            band_receivers: dict[Box, list[int]] = {}
            for box in boxes:
                bounds = (bisect.bisect_left(box[0], at) for at in (first, min(end, first + step)))
                if rows := box[0][slice(*bounds)]:
                    band_receivers.setdefault((rows, *box[1:]), []).extend(receivers[box])
            if band_receivers:
                yield tensor._replace(box=_bounding(list(band_receivers))), band_receivers


def _bounding(boxes: Sequence[Box]) -> Box:
    if len(boxes) == 1:
        return boxes[0]
    return tuple(
        range(min(each[0] for each in axis), max(each[-1] for each in axis) + 1)
        for axis in zip(*boxes, strict=True)
    )
