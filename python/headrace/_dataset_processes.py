"""Tells a dataset which torch.distributed rank and which DataLoader worker it runs in."""

import itertools
import mmap
import os
import sys
import traceback
import weakref
from typing import Any

from . import _native
from ._errors import ArgumentError

_MAX_WORKERS = 511  # their epochs and their count fill one page


class ProcessTracker:
    """Keeps a native dataset informed of its rank and its DataLoader worker.

    A DataLoader forks new workers for each epoch, so the parent's dataset must learn that they
    finished the last one. Each worker writes its next epoch into memory shared with the parent.
    """

    def __init__(self, dataset: _native.Dataset, world_size: int | None) -> None:
        self._dataset = dataset
        self._group: tuple[int, int] | None = None
        self._worker: tuple[int, int] | None = None
        self._has_world_size = world_size is not None
        self._ignores_workers = _counts_workers(world_size)
        self._next_epochs = _shared_integers()
        _instances.add(self)

    def check_caller(self) -> None:
        """Raises if the calling code divides the records too, which would lose most of them."""
        if self._has_world_size:
            return
        if (worker := _current_worker()) and worker[1] > 1 and _caller_asks_for_worker():
            raise ArgumentError(
                "this code calls get_worker_info(), so it may divide the data among the workers, "
                "as a Dataset does. If it does, make the Dataset in the worker with world_size=1. "
                "If not, make the Dataset outside the workers, and give its rank and world_size"
            )
        ranks = group[1] if (group := _current_group()) else 1
        if ranks > 1 and _is_read_by_accelerate():
            raise ArgumentError(
                "Accelerate divides a loader's batches among the ranks itself; "
                "give the Dataset world_size=1"
            )

    def update(self) -> None:
        """Passes on the current rank and worker. A change stops the dataset's pass."""
        if (group := _current_group()) and group != self._group:
            self._dataset.set_group(*group)
            self._group = group
        if not self._ignores_workers and (worker := _current_worker()) and worker != self._worker:
            self._dataset.set_worker(*worker)
            self._worker = worker
        self.follow_workers()

    def publish_progress(self) -> None:
        """Publishes a worker's next epoch. Call it after each batch: a loader may stop at len()."""
        if self._worker and self._worker[0] < _MAX_WORKERS:
            state = self._dataset.state_dict()
            is_last = state["position"] == state.get("end")
            self._next_epochs[self._worker[0]] = state["epoch"] + is_last
            self._next_epochs[_MAX_WORKERS] = min(self._worker[1], _MAX_WORKERS)

    def follow_workers(self) -> None:
        """In the parent, moves to the epoch that all workers have reached."""
        workers = self._next_epochs[_MAX_WORKERS]
        if workers and not _current_worker():
            epoch = min(self._next_epochs[:workers])
            if epoch > self._dataset.state_dict()["epoch"]:
                self._dataset.set_epoch(epoch)

    def forget_progress(self) -> None:
        """Discards the workers' epochs. Call it when the user has chosen an epoch."""
        if self._next_epochs[_MAX_WORKERS] and not _current_worker():
            self._next_epochs = _shared_integers()


def _shared_integers() -> memoryview:
    return memoryview(mmap.mmap(-1, 8 * (_MAX_WORKERS + 1))).cast("Q")


def _current_group() -> tuple[int, int] | None:
    distributed: Any = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _current_worker() -> tuple[int, int] | None:
    data: Any = sys.modules.get("torch.utils.data")
    worker = data and data.get_worker_info()
    return (worker.id, worker.num_workers) if worker else None


def _caller_asks_for_worker() -> bool:
    """Whether the user's code in this DataLoader worker refers to `get_worker_info`."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    in_worker = list(itertools.takewhile(lambda f: f.f_code.co_name != "_worker_loop", frames))
    codes = [
        frame.f_code
        for frame in in_worker
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "headrace")
    ]
    for loop in frames[len(in_worker) :][:1]:
        codes.append(getattr(loop.f_locals.get("init_fn"), "__code__", loop.f_code))
    return any("get_worker_info" in code.co_names for code in codes)


def _is_read_by_accelerate() -> bool:
    """Accelerate's loaders expect every rank's iterable dataset to give all the records."""
    return any(
        frame.f_globals.get("__name__") == "accelerate.data_loader"
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def _counts_workers(world_size: int | None) -> bool:
    """Whether a caller who makes a dataset in a worker has already divided the records among the
    workers: by a rank for each, or by shards for each and a world of 1."""
    worker = _current_worker()
    if worker is None or world_size is None:
        return False
    group = _current_group()
    ranks = str(group[1]) if group else os.environ.get("WORLD_SIZE")
    return world_size == 1 or (world_size % worker[1] == 0 and str(world_size) != ranks)


def _follow_all_workers() -> None:
    for each in list(_instances):
        each.follow_workers()


_instances: weakref.WeakSet[ProcessTracker] = weakref.WeakSet()
os.register_at_fork(before=_follow_all_workers)
