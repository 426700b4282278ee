"""The ranks of a run, as Checkpoints sees them. Without a group, PyTorch is not imported."""

import contextlib
import functools
import hashlib
import os
import sys
import uuid
from collections.abc import Callable, Collection
from typing import Any, TypeAlias, TypeVar

from . import _native
from ._errors import ArgumentError
from ._frameworks.base import View
from ._state.encode import EncodedState

_Result = TypeVar("_Result")
#: Encodes the state, given the names of the plain tensors that differ between ranks. It also
#: returns the request, which is ordered after the work on the tensors.
_Encode: TypeAlias = Callable[[Collection[str]], tuple[EncodedState, _native.SaveRequest]]


class OneProcess:
    """A process that saves and restores by itself, even if it is one rank of a job."""

    rank, size = 0, 1

    def together(self, work: Callable[[], _Result], call: object = None) -> _Result:
        """Does `work`. It fails on all ranks if it does on one, or if their `call`s differ."""
        return work()

    def for_restore(self) -> _native.RankGroup:
        return _native.RankGroup()

    def plan_save(
        self, encode: _Encode, step: _native.StepRequest, call: object
    ) -> tuple[EncodedState, dict[str, View]]:
        """Completes `step`, and returns the state with the tensors that this rank writes."""
        state, _ = encode(())
        for name, whole in state.dtensors.items():
            is_partial = any(placement.is_partial() for placement in whole.placements)
            if is_partial or whole._local_tensor.shape != whole.shape:
                raise ArgumentError(
                    f"{name!r} is a DTensor of which this rank has only a part; give Checkpoints "
                    "group=, and save on every rank"
                )
        if (rank := rank_in_job()) is not None:
            step.saver = f"{_job_name()} {rank}"
        return state, state.sources.views


class Group(OneProcess):
    """The ranks of a torch.distributed group of two or more."""

    def __init__(self, group: Any) -> None:
        from ._group.save_plan import SavePlanner

        self._group = group
        self.rank, self.size = group.rank(), group.size()
        self._planner = SavePlanner(self.rank)
        self._differing: set[str] = set()  # the plain tensors that have differed at any save

    def together(self, work: Callable[[], _Result], call: object = None) -> _Result:
        return self._gather(lambda: (work(), None), call)[0]

    def for_restore(self) -> _native.RankGroup:
        return self._channels().native_calls  # type: ignore[no-any-return]

    def plan_save(
        self, encode: _Encode, step: _native.StepRequest, call: object
    ) -> tuple[EncodedState, dict[str, View]]:
        from ._group.differences import differing_in, fingerprints_of

        def describe() -> tuple[tuple[EncodedState, dict[str, object]], Any]:
            state, request = encode(self._differing)
            prints = fingerprints_of(state, request)
            digest = hashlib.sha256(repr(prints).encode()).digest()
            return (state, prints), (digest, self._planner.summarize(state))

        (state, prints), everyone = self._gather(describe, call)
        while len({digest for digest, _ in everyone}) > 1 and (
            found := differing_in(self._exchange(prints))
        ):
            self._differing |= found
            (state, prints), everyone = self._gather(describe, call)
        views, placing = self._planner.share(state, [each for _, each in everyone], self._exchange)
        step.ranks = self._channels().native_saves
        step.file_metadata = placing | ({"state": state.text} if self.rank else {})
        return state, views

    def _channels(self) -> Any:
        from ._group.channels import channels_of

        return channels_of(self._group)

    def _exchange(self, own: Any) -> list[Any]:
        return self._gather(lambda: (None, own), None)[1]

    def _gather(
        self, work: Callable[[], tuple[_Result, Any]], call: object
    ) -> tuple[_Result, list[Any]]:
        """`work` returns a value for this rank, and one for all of them."""
        from ._group.collectives import Collectives

        collectives, shared = Collectives(self._group, self._channels().calls.gather), None
        with collectives.attempt():
            result, shared = work()
        everyone = collectives.gather((call, shared))
        for rank, (other, _) in enumerate(everyone):
            if other != everyone[0][0]:
                raise ArgumentError(
                    f"all ranks must make the same call, but rank 0 is to {everyone[0][0]}, and "
                    f"rank {rank} to {other}"
                )
        return result, [each for _, each in everyone]


def ranks_of(group: Any) -> OneProcess:
    if group is None:
        return OneProcess()
    from ._group.collectives import Collectives

    return Group(group) if Collectives(group).size > 1 else OneProcess()


def _distributed() -> Any:
    """torch.distributed, if it has been initialized."""
    module: Any = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def rank_in_job() -> int | None:
    """None unless this process is one of several ranks."""
    if distributed := _distributed():
        return distributed.get_rank() if distributed.get_world_size() > 1 else None
    for rank, size in (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_NTASKS")):
        if os.environ.get(rank, "").isdecimal() and os.environ.get(size, "1") != "1":
            return int(os.environ[rank])
    return None


@functools.cache
def _job_name() -> str:
    """A name that the ranks of one job agree on without a collective."""
    with contextlib.suppress(AttributeError, RuntimeError):  # there is no store, or it has gone
        store = _distributed().distributed_c10d._get_default_store()
        return str(store.compare_set("headrace/job", "", uuid.uuid4().hex).decode())
    return "unknown"
