"""The collectives of one job, which turn a failure on any rank into an error on all."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from .._errors import ArgumentError, Error

_READY, _WAITING, _FAILED = range(3)
BROKE_OFF = "the group broke off, as it does when a rank dies or does not join in"


class Collectives:
    """One rank's view of a group. With no group there is one rank, and no collective call."""

    def __init__(self, group: Any, carry: Callable[[bytes], list[bytes]] | None = None) -> None:
        """`carry` gathers the messages of `gather` by another way than the group's own backend."""
        is_group = dist.is_available() and isinstance(group, dist.ProcessGroup)
        if group is not None and not is_group:
            raise ArgumentError(
                "group must be a torch.distributed group that this rank is in, such as "
                f"torch.distributed.group.WORLD, not {group!r}"
            )
        self._group = group
        self._carry = carry
        self.rank = dist.get_rank(group) if is_group else 0
        self.size = dist.get_world_size(group) if is_group else 1
        self._backend = str(dist.get_backend_config(group)) if is_group else ""
        self._failure: BaseException | None = None
        #: The GPU of this rank's tensors, if they have one.
        self.gpu: torch.device | None = None
        #: The device on which the backend needs the buffers that it sends and receives.
        self.buffer_device = torch.device("cpu")

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Keeps a failure, Ctrl-C included, until the others can be told."""
        try:
            yield
        except BaseException as error:
            self._failure = self._failure or error

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value. Raises if any has failed."""
        everyone = [(value, _describe(self._failure), self.gpu is not None)] * self.size
        if self._carry:
            everyone = list(map(pickle.loads, self._carry(pickle.dumps(everyone[0]))))
        elif self.size > 1:
            with self._collective():
                dist.all_gather_object(everyone, everyone[0], self._group)
        if self._failure is not None:
            raise self._failure
        for rank, (_, failure, _) in enumerate(everyone):
            if failure:
                kind, message, errno = failure
                error = kind(f"rank {dist.get_global_rank(self._group, rank)} failed: {message}")
                if errno is not None:
                    error.errno = errno
                raise error
        have_gpus = all(has_gpu for _, _, has_gpu in everyone)
        if (
            "nccl" in self._backend
            and not self._carry
            and (have_gpus or "gloo" not in self._backend)
        ):
            self.buffer_device = self._own_gpu() or torch.device(
                "cuda", torch.cuda.current_device()
            )
        return [each for each, _, _ in everyone]

    def are_ready(self, is_ready: bool) -> bool:
        """Whether every rank is ready. Raises if any has failed."""
        state = _FAILED if self._failure else _READY if is_ready else _WAITING
        if self.size > 1:
            with self._collective():
                vote = torch.tensor([state], device=self.buffer_device)
                dist.all_reduce(vote, dist.ReduceOp.MAX, self._group)
                state = int(vote)
        if state == _FAILED:
            self.gather(None)
        return state == _READY

    def exchange(
        self,
        incoming: torch.Tensor,
        sizes_in: list[int],
        outgoing: torch.Tensor,
        sizes_out: list[int],
    ) -> None:
        with self._collective():
            dist.all_to_all_single(incoming, outgoing, sizes_in, sizes_out, self._group)

    def _own_gpu(self) -> torch.device | None:
        """NCCL hangs if a rank changes GPUs, so one that fails early must find its GPU too."""
        bound = self._group.bound_device_id if "nccl" in self._backend else None
        return self.gpu or bound

    @contextlib.contextmanager
    def _collective(self) -> Iterator[None]:
        try:
            # Objects travel on the current GPU, where the backend has no other way.
            with torch.cuda.device(gpu) if (gpu := self._own_gpu()) else contextlib.nullcontext():
                yield
        # A collective that NCCL has aborted returns, and leaves its message unwritten.
        except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise self._failure or Error(f"{BROKE_OFF}: {error}") from error


def _describe(failure: BaseException | None) -> tuple[Any, str, int | None] | None:
    if isinstance(failure, Error):
        return type(failure), str(failure), getattr(failure, "errno", None)
    return None if failure is None else (Error, repr(failure), None)
