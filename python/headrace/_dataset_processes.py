"""Tells a dataset which torch.distributed rank and which DataLoader worker it runs in."""

import mmap
import os
import sys
import weakref
from typing import Any

from . import _native

_MOST_WORKERS = 511  # their epochs and their count fill one page


class Processes:
    """A DataLoader forks new workers for each epoch, so the parent's dataset must learn that they
    finished the last. Each worker writes its next epoch into memory that it shares with the parent.
    """

    def __init__(self, dataset: _native.Dataset, world_size: int | None) -> None:
        self._dataset = dataset
        self._group: tuple[int, int] | None = None
        self._worker: tuple[int, int] | None = None
        self._ignores_workers = _counts_workers(world_size)
        self._next_epochs = _shared_integers()
        _instances.add(self)

    def update(self) -> None:
        """Stops the dataset's pass if anything has changed."""
        if (group := _current_group()) and group != self._group:
            self._dataset.set_group(*group)
            self._group = group
        if not self._ignores_workers and (worker := _current_worker()) and worker != self._worker:
            self._dataset.set_worker(*worker)
            self._worker = worker
        self.follow_workers()

    def publish_progress(self) -> None:
        """Call it after each batch, since a loader may stop at its length."""
        if self._worker and self._worker[0] < _MOST_WORKERS:
            state = self._dataset.state_dict()
            is_last = state["position"] == state.get("end")
            self._next_epochs[self._worker[0]] = state["epoch"] + is_last
            self._next_epochs[_MOST_WORKERS] = min(self._worker[1], _MOST_WORKERS)

    def follow_workers(self) -> None:
        """In the parent, moves to the epoch that all workers have reached."""
        workers = self._next_epochs[_MOST_WORKERS]
        if workers and not _current_worker():
            epoch = min(self._next_epochs[:workers])
            if epoch > self._dataset.state_dict()["epoch"]:
                self._dataset.set_epoch(epoch)

    def forget_progress(self) -> None:
        """Call it when the caller has chosen an epoch."""
        if self._next_epochs[_MOST_WORKERS] and not _current_worker():
            self._next_epochs = _shared_integers()


def _shared_integers() -> memoryview:
    return memoryview(mmap.mmap(-1, 8 * (_MOST_WORKERS + 1))).cast("Q")


def _current_group() -> tuple[int, int] | None:
    distributed: Any = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _current_worker() -> tuple[int, int] | None:
    data: Any = sys.modules.get("torch.utils.data")
    worker = data and data.get_worker_info()
    return (worker.id, worker.num_workers) if worker else None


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


_instances: weakref.WeakSet[Processes] = weakref.WeakSet()
os.register_at_fork(before=_follow_all_workers)
