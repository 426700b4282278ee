"""Which rank writes which part of a state's tensors.

Ranks that hold the same elements of a tensor are its *replicas*. DTensors with one mesh and the
same placements have one *layout*, and so the same replicas; plain tensors have layout 0. The ranks
exchange only a digest of their tensors and their coordinates in each layout. Each then works out
its own share, so planning takes no longer with more ranks.
"""

import hashlib
import heapq
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from .._errors import ArgumentError
from .._frameworks.base import View
from .._frameworks.torch import stored_sizes
from .._state.encode import LARGE_BYTES, EncodedState
from .places import corner_of

#: A tensor is cut by rows if it is larger than this, and than a quarter of one rank's share.
_MIN_CUT_BYTES = 1 << 20

#: A digest of a rank's tensors, and for each layout the rank's shard, or None if it has none.
Summary: TypeAlias = tuple[bytes, list[tuple[int, ...] | None]]


def sharding_info(places: dict[str, tuple[Sequence[int], Sequence[int]]]) -> dict[str, str]:
    """The metadata of a file of tiles, from each one's corner and the shape of its whole tensor."""
    info = {
        name: {"saved_offsets": at, "whole_shape": shape} for name, (at, shape) in places.items()
    }
    return {"DCP_SHARDING_INFO": json.dumps(info, separators=(",", ":"))}


class _Shard(NamedTuple):
    """What this rank holds of one tensor."""

    name: str
    size: int  # in bytes
    rows: int  # how many parts it could be cut into
    corner: Sequence[int]
    whole_shape: Sequence[int]
    is_shared: bool  # any replica may write it


class SavePlanner:
    """Plans the saves of one rank. It keeps the plan for as long as the tensors are alike."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._tensors: list[Any] | None = None
        self._everyone: list[Summary] | None = None

    def summarize(self, state: EncodedState) -> Summary:
        """What the other ranks need to know of this rank's tensors."""
        specs = state.specs
        tensors = [
            (name, view.dtype, view.shape, specs.get(name))
            for name, view in state.sources.views.items()
            if name not in state.own
        ]
        if tensors != self._tensors:
            self._tensors = self._everyone = None
            self._describe(state, sorted(each[0] for each in tensors))
            self._tensors = tensors
        return self._summary

    def share(
        self, state: EncodedState, everyone: list[Summary], gather: Callable[[Any], list[Any]]
    ) -> tuple[dict[str, View], dict[str, str]]:
        """The tensors that this rank writes, and the metadata that places them."""
        if everyone != self._everyone:
            if any(digest != self._summary[0] for digest, _ in everyone):
                raise _disagreement(gather(self._lines))
            self._assign(state.sources.views, everyone)
            self._everyone = everyone
        views = state.sources.views
        own = {name: views[name] for name in (*state.own, *self._whole)}
        for name, (first, shape) in self._cut.items():
            view = views[name]
            own[name] = view._replace(address=view.address + first * view.strides[0], shape=shape)
        return own, self._metadata

    def _describe(self, state: EncodedState, names: list[str]) -> None:
        layouts: dict[Any, int] = {None: 0}
        coordinates: list[tuple[int, ...] | None] = [()]
        by_spec: dict[Any, tuple[int, Sequence[int], Sequence[int]]] = {}
        self._shards: list[list[_Shard]] = [[]]  # by layout
        self._lines: list[str] = []
        for name in names:
            view, spec = state.sources.views[name], state.specs.get(name)
            size = view.size()
            if spec is not None and spec not in by_spec:
                layout = layouts.setdefault((spec.mesh, spec.placements), len(layouts))
                if layout == len(coordinates):
                    coordinates.append(_shard_coordinate(spec))
                    self._shards.append([])
                by_spec[spec] = layout, *_place_of(name, state.dtensors[name])
            layout, corner, shape = by_spec.get(spec) or (0, [0] * len(view.shape), view.shape)
            # The first rank writes the small plain tensors, so that a restore opens few files.
            is_shared = spec is not None or size >= LARGE_BYTES
            rows = view.shape[0] if view.shape and view.dtype != "F4" else 1
            self._shards[layout].append(_Shard(name, size, rows, corner, shape, is_shared))
            self._lines.append(f"{name!r} ({view.dtype} {shape})\0{layout}")
        text = "\n".join(self._lines) + str([key and key[1] for key in layouts])
        self._summary: Summary = hashlib.sha256(text.encode()).digest(), coordinates

    def _assign(self, views: dict[str, View], everyone: list[Summary]) -> None:
        self._whole: list[str] = []
        self._cut: dict[str, tuple[int, list[int]]] = {}  # the first row, and the shape
        places = {}
        for layout, shards in enumerate(self._shards):
            own = everyone[self._rank][1][layout]
            replicas = [rank for rank, (_, each) in enumerate(everyone) if each[layout] == own]
            for shard, rows in _share_of(self._rank, replicas, shards if own is not None else []):
                corner, shape = shard.corner, views[shard.name].shape
                if len(rows) < shard.rows:
                    corner, shape = [corner[0] + rows.start, *corner[1:]], [len(rows), *shape[1:]]
                    self._cut[shard.name] = rows.start, shape
                elif shard.size or 0 in shard.whole_shape:
                    self._whole.append(shard.name)
                else:
                    continue
                if shape != shard.whole_shape:
                    places[shard.name] = corner, shard.whole_shape
        self._metadata = sharding_info(places)


def _place_of(name: str, whole: Any) -> tuple[Sequence[int], Sequence[int]]:
    try:
        return corner_of(whole) or [], stored_sizes(whole.shape, whole.dtype)
    except ArgumentError as error:
        raise ArgumentError(f"{name!r} cannot be saved: {error}") from None


def _shard_coordinate(spec: Any) -> tuple[int, ...] | None:
    if (coordinate := spec.mesh.get_coordinate()) is None:
        return None
    pairs = zip(coordinate, spec.placements, strict=True)
    return tuple(at for at, placement in pairs if not placement.is_replicate())


def _share_of(
    rank: int, replicas: list[int], shards: list[_Shard]
) -> Iterator[tuple[_Shard, range]]:
    """Gives out the shards from the largest down, each to the replicas that have least so far."""
    first = [shard for shard in shards if not shard.is_shared]
    if rank == replicas[0]:
        yield from ((shard, range(shard.rows)) for shard in first)
    loads = [(0, each) for each in replicas[1:]]
    heapq.heappush(loads, (sum(shard.size for shard in first), replicas[0]))
    longest = max(_MIN_CUT_BYTES, sum(shard.size for shard in shards) // (4 * len(replicas)))
    for shard in sorted((each for each in shards if each.is_shared), key=lambda each: -each.size):
        parts = max(1, min(-(-shard.size // longest), shard.rows, len(replicas)))
        for part, (load, writer) in enumerate([heapq.heappop(loads) for _ in range(parts)]):
            heapq.heappush(loads, (load + shard.size // parts, writer))
            if writer == rank:
                yield shard, range(shard.rows * part // parts, shard.rows * (part + 1) // parts)


def _disagreement(lines: list[list[str]]) -> ArgumentError:
    detail = "their DTensors have different placements"
    for rank, own in enumerate(lines):
        if odd := sorted(set(own) ^ set(lines[0])):
            detail = f"ranks 0 and {rank} differ in {odd[0].partition(chr(0))[0]}"
            break
    return ArgumentError(
        f"the ranks' states must have the same tensors, but {detail}; wrap a part that differs "
        "between ranks in headrace.PerRank"
    )
