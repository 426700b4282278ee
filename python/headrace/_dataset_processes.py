"""Tells a dataset which rank and DataLoader worker it runs in, and where its next pass starts."""

import functools
import itertools
import multiprocessing.context
import os
import sys
import weakref
from typing import Any

from . import _native
from ._dataset_loaders import (
    Channel,
    Loader,
    Lookahead,
    State,
    frames,
    is_called_by_loader,
    lightning_epoch,
    lightning_lost_position,
    module_of,
)
from ._errors import ArgumentError

_STRATIFIED = 2  # a state's "shuffle"


class ProcessTracker:
    """Keeps a native dataset informed of its rank, its DataLoader worker and its epoch.

    A DataLoader's workers read copies of the dataset. The parent's dataset follows them through a
    Channel, so that it has the state to save, and knows where the next loop starts.
    """

    def __init__(self, dataset: _native.Dataset, world_size: int | None) -> None:
        self.running: object = None  #: The token of the running pass.
        self._dataset = dataset
        self._group: tuple[int, int] | None = None
        self._worker: tuple[int, int] | None = None
        self._has_world_size = world_size is not None
        self._ignores_workers = _counts_workers(world_size)
        self._channels: list[Channel] = []
        self._to_parent: Channel | None = None
        self._chosen_by: int | None = None  # the process in which the user set the position
        self._keeps_epoch = False
        self._got_state = False
        self._min_epoch = 0  # of the next pass
        self._batches_to_advance = 0
        self._lookahead = Lookahead()
        self._before_fetch: tuple[int, State] | None = None
        self._order: State = {}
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
        """Passes on the current rank and worker. A running pass keeps those that it began with."""
        self._follow_workers()
        if self.running:
            return
        self._update_group()
        if not self._ignores_workers and (worker := _current_worker()) and worker != self._worker:
            self._dataset.set_worker(*worker)
            self._worker = worker

    def _update_group(self) -> None:
        if (group := _current_group()) and group != self._group:
            self._dataset.set_group(*group)
            self._group = group

    def state(self) -> State:
        """The position after the last batch that the training loop got."""
        self.update()
        if self._before_fetch and self._lookahead.holds_batch():
            return dict(self._before_fetch[1])
        return self._dataset.state_dict()

    def note_choice(self, *, keeps_epoch: bool) -> None:
        """Call it when the user sets the position. `keeps_epoch` overrules a trainer's epoch."""
        self._forget_passes()
        self._chosen_by, self._keeps_epoch = os.getpid(), keeps_epoch
        self._got_state |= not keeps_epoch

    def _forget_passes(self) -> None:
        self.running, self._before_fetch, self._min_epoch = None, None, 0
        self._chosen_by, self._keeps_epoch = None, False

    def rewind(self) -> None:
        """Ends any pass, and moves to where the next one starts."""
        self.running, self._before_fetch = None, None
        self.update()
        self._dataset.rewind()
        # Lightning cannot set the epoch of a dataset that is inside another iterable.
        epoch = max(self._min_epoch, 0 if self._keeps_epoch else lightning_epoch())
        if epoch > self._dataset.state_dict()["epoch"]:
            self._dataset.set_epoch(epoch)

    def to_pickle(self) -> tuple[Any, ...]:
        """The arguments of `unpickle`. A spawned worker gets what a forked one inherits."""
        loader = multiprocessing.context.get_spawning_popen() and Loader.forking()
        if not loader:
            return self.state(), self._got_state, None, None
        self.prepare_fork(loader)
        self._check_position()
        self.rewind()
        return self._dataset.state_dict(), True, self._group, self._to_parent

    def unpickle(
        self, state: State, got_state: bool, group: tuple[int, int] | None, parent: Channel | None
    ) -> None:
        if group:
            self._dataset.set_group(*group)
        self._dataset.load_state_dict(state)
        self._got_state, self._to_parent = got_state, parent

    def _check_position(self) -> None:
        # Lightning's count of steps does not give the position, which also depends on the wrapper
        # and on the number of workers that the earlier run had.
        if not self._got_state and lightning_lost_position():
            raise ArgumentError(
                "Lightning is resuming in mid-epoch without the Dataset's state, so records would "
                "repeat. Give Trainer.fit the Dataset itself, or give the DataLoader (not its "
                "dataset) state_dict and load_state_dict methods that call the Dataset's. A "
                "checkpoint that was saved before that change then restarts its epoch"
            )

    def start_pass(self) -> object:
        """Returns the new pass's token."""
        self._check_position()
        channel = self._to_parent if _current_worker() else None
        self.rewind()
        if channel and channel.enter_loop():
            if self._chosen_by != os.getpid() and (state := channel.sent_start()):
                self._dataset.load_state_dict(state)
            channel.begin_history(self._dataset.state_dict())
        self._order = self._dataset.state_dict() | {"batches": self._dataset.batches()}
        for other in list(_instances):
            if other.running:
                _check_aligned(self._order, other._order)
        self._forget_passes()
        # A loader's loop that is cut short still counts as an epoch, unless it was a mere peek.
        self._batches_to_advance = 1 if _current_worker() else 2 if is_called_by_loader() else 0
        self._lookahead = Lookahead()
        self.running = object()
        return self.running

    def next(self, stream: int) -> list[Any]:
        """Takes a batch, and records the progress for trainers and for a worker's parent."""
        fetch = None if self._worker else self._lookahead.fetched()
        if fetch is not None and not (self._before_fetch and self._before_fetch[0] == fetch):
            self._before_fetch = fetch, self._dataset.state_dict()
        batch = self._dataset.next(stream)
        self._batches_to_advance -= 1
        if batch and self._batches_to_advance == 0:
            self._min_epoch = _epoch_after(self._dataset.state_dict())
        if self._worker and self._to_parent:
            self._to_parent.record(self._worker[0], self._dataset.state_dict() if batch else None)
        return batch

    def prepare_fork(self, loader: Loader | None) -> None:
        self._follow_workers()
        if loader and not (self._to_parent and self._to_parent.loader is loader):
            self._to_parent = Channel(loader)
            self._channels.append(self._to_parent)
            loader.on_restart.append(functools.partial(self._restart_workers, self._to_parent))

    def _restart_workers(self, channel: Channel) -> None:
        self._follow_workers()
        if channel.followed:  # otherwise the loader may well read another dataset
            self.rewind()
        channel.send_start(self._dataset.state_dict())

    def _follow_workers(self) -> None:
        if not self._channels or _current_worker():
            return
        channels = self._channels
        self._channels = [channel for channel in channels if channel.loader.iterator() is not None]
        for channel in channels:
            if (progress := channel.progress()) and progress != channel.followed:
                channel.followed = progress
                self._forget_passes()
                self._update_group()
                self._dataset.follow_workers(progress.start, progress.workers, progress.next_worker)
                state = self._dataset.state_dict()
                if "end" in state and not progress.is_peek:
                    self._min_epoch = _epoch_after(state)


def _epoch_after(state: State) -> int:
    return 1 + max(value for key, value in state.items() if key.startswith("epoch"))


def _check_aligned(one: State, other: State) -> None:
    """Raises if two passes look like inputs and their labels, but are shuffled differently."""

    def agree(*keys: str) -> bool:
        return all(one[key] == other[key] for key in keys)

    if not one["shuffle"] or not agree("shuffle", "records", "batches", "seed", "world_size"):
        return
    is_one_window = one["window_records"] == one["records"] and one["shuffle"] == _STRATIFIED
    if not agree("window_records") or not (is_one_window or agree("block_records")):
        raise ArgumentError(
            "another running Dataset has as many records and the same seed, but is shuffled in "
            "another order, which depends on the size of a record. If the two hold inputs and "
            "labels, save both in the same safetensors shards. If not, give them different seeds"
        )


def _current_group() -> tuple[int, int] | None:
    distributed: Any = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    jax: Any = sys.modules.get("jax")
    if jax and jax.distributed.is_initialized():
        return jax.process_index(), jax.process_count()
    return None


def _current_worker() -> tuple[int, int] | None:
    data: Any = sys.modules.get("torch.utils.data")
    worker = data and data.get_worker_info()
    return (worker.id, worker.num_workers) if worker else None


def _caller_asks_for_worker() -> bool:
    """Whether the user's code in this DataLoader worker refers to `get_worker_info`."""
    stack = frames()
    in_worker = list(itertools.takewhile(lambda f: f.f_code.co_name != "_worker_loop", stack))
    codes = [
        frame.f_code
        for frame in in_worker
        if module_of(frame).partition(".")[0] not in ("torch", "headrace")
    ]
    for loop in stack[len(in_worker) :][:1]:
        codes.append(getattr(loop.f_locals.get("init_fn"), "__code__", loop.f_code))
    return any("get_worker_info" in code.co_names for code in codes)


def _is_read_by_accelerate() -> bool:
    """Accelerate's loaders expect every rank's iterable dataset to give all the records."""
    return any(module_of(frame) == "accelerate.data_loader" for frame in frames())


def _counts_workers(world_size: int | None) -> bool:
    """Whether a caller who makes a dataset in a worker has already divided the records among the
    workers: by a rank for each, or by shards for each and a world of 1."""
    worker = _current_worker()
    if worker is None or world_size is None:
        return False
    group = _current_group()
    ranks = str(group[1]) if group else os.environ.get("WORLD_SIZE")
    return world_size == 1 or (world_size % worker[1] == 0 and str(world_size) != ranks)


def _prepare_fork() -> None:
    if _instances and not _current_worker():
        loader = Loader.forking()
        for each in list(_instances):
            each.prepare_fork(loader)


_instances: weakref.WeakSet[ProcessTracker] = weakref.WeakSet()
os.register_at_fork(before=_prepare_fork)
