"""Carries a plan out on one rank: it reads its parcels, and trades boxes with the others."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from .. import _native
from .._cutouts import Box, Cutout, to_native
from .._frameworks.torch import Torch
from .._streams import order_after_streams
from .places import allocate
from .plan import Parcel, index_within
from .team import Team

_ROUNDS_AHEAD = 3
_PATIENCE_MS = 500  # so long a slow read may hold back the news of another rank's failure
_ALIGNMENT = 16
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Target(NamedTuple):
    tensor: torch.Tensor
    box: Box

    def part(self, box: Box) -> torch.Tensor:
        return self.tensor if box == self.box else self.tensor[index_within(box, self.box)]


class _Round(NamedTuple):
    parcels: list[Parcel]
    staged: list[Target | None]  #: For each parcel that this rank reads for others.
    filling: _native.Filling


class _Bundle:
    """Boxes for each rank, or from each, end to end."""

    def __init__(self, by_rank: Sequence[Sequence[Cutout]], wire: torch.device) -> None:
        rooms = [[-(-each.bytes // _ALIGNMENT) * _ALIGNMENT for each in boxes] for boxes in by_rank]
        self.sizes = list(map(sum, rooms))
        self.bytes = allocate(Torch(wire), Cutout("(relayed)", "U8", (range(sum(self.sizes)),)))
        self._cutouts = list(itertools.chain(*by_rank))
        self._starts = list(itertools.accumulate(itertools.chain(*rooms), initial=0))

    def __iter__(self) -> Iterator[tuple[Cutout, torch.Tensor]]:
        for cutout, at in zip(self._cutouts, self._starts, strict=False):
            words = self.bytes[at : at + cutout.bytes].view(_WORDS[cutout.bits // 8])
            yield cutout, words.view(cutout.shape)


class Relay:
    def __init__(
        self, source: _native.OpenSource, targets: Mapping[str, Target], team: Team, stream: object
    ) -> None:
        self._source, self._targets, self._team, self._stream = source, targets, team, stream
        self._started: collections.deque[_Round] = collections.deque()
        self.received = 0

    def run(self, rounds: Iterable[list[Parcel]]) -> None:
        team, left = self._team, iter(rounds)
        try:
            while True:
                with team.attempt():
                    for parcels in itertools.islice(left, _ROUNDS_AHEAD - len(self._started)):
                        self._started.append(self._start(parcels))
                if not self._started:
                    break
                self._finish(self._started[0])
                self._started.popleft()
            with team.attempt():
                for device in {each.tensor.device for each in self._targets.values()}:
                    if device.type == "cuda" and team.size > 1:
                        torch.cuda.current_stream(device).synchronize()
            team.are_ready(True)
        except BaseException:
            # A traceback may keep the round, and nothing must be written once this has raised.
            for each in self._started:
                each.filling.cancel()
            raise

    def _start(self, parcels: list[Parcel]) -> _Round:
        wire = Torch(self._team.wire)
        staged: list[Target | None] = []
        cutouts, tensors = [], []
        for parcel in parcels:
            cutout, is_own = parcel.cutout, parcel.reader == self._team.rank
            staged.append(None)
            if is_own and parcel.is_private:
                tensors.append(self._targets[cutout.name].part(cutout.box))
            elif is_own:
                tensors.append(allocate(wire, cutout))
                staged[-1] = Target(tensors[-1], cutout.box)
            cutouts += [cutout] * is_own
        views, request = list(map(Torch.view, tensors)), _native.Request()
        order_after_streams(request, {(Torch, view.ordinal) for view in views}, self._stream)
        filling = self._source.start_into(to_native(cutouts), views, request, tensors)
        return _Round(parcels, staged, filling)

    def _finish(self, round_: _Round) -> None:
        team = self._team
        bundles: tuple[_Bundle, _Bundle] | None = None
        while True:
            with team.attempt():
                if bundles is None and round_.filling.ends_within(_PATIENCE_MS):
                    round_.filling.wait()
                    bundles = self._pack(round_)
                # A later round may have failed, while another rank holds this one up.
                for each in self._started:
                    if each.filling.ends_within(0):
                        each.filling.wait()
            if team.are_ready(bundles is not None) and bundles is not None:
                break
        if all(parcel.is_private for parcel in round_.parcels):
            return
        incoming, outgoing = bundles
        team.exchange(incoming.bytes, incoming.sizes, outgoing.bytes, outgoing.sizes)
        with team.attempt():
            for cutout, words in incoming:
                _copy(self._targets[cutout.name].part(cutout.box), words)
                self.received += cutout.bytes

    def _pack(self, round_: _Round) -> tuple[_Bundle, _Bundle]:
        """What this rank will get, and what it sends. It keeps its own boxes at once."""
        team = self._team
        gets: list[list[Cutout]] = [[] for _ in range(team.size)]
        sends: list[list[Cutout]] = [[] for _ in range(team.size)]
        parts: list[list[torch.Tensor]] = [[] for _ in range(team.size)]
        for parcel, staged in zip(round_.parcels, round_.staged, strict=True):
            for box, ranks in () if parcel.is_private else parcel.takers.items():
                cutout = parcel.cutout._replace(box=box)
                if staged is None:
                    gets[parcel.reader] += [cutout] * (team.rank in ranks)
                    continue
                for rank in ranks:
                    if rank == team.rank:
                        _copy(self._targets[cutout.name].part(box), staged.part(box))
                    else:
                        sends[rank].append(cutout)
                        parts[rank].append(staged.part(box))
        outgoing = _Bundle(sends, team.wire)
        for (_, words), part in zip(outgoing, itertools.chain(*parts), strict=True):
            _copy(words, part)
        return _Bundle(gets, team.wire), outgoing


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """As integers, which keeps every bit."""
    words = _WORDS[target.element_size()]
    with torch.inference_mode():
        target.view(words).copy_(source.view(words))
