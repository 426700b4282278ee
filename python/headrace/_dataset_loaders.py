"""Finds out how far the consumer of a DataLoader or of a Lightning trainer has come.

Both take batches ahead of the training loop, and neither tells a dataset about its loops. So this
module finds their objects on the call stack, and reads their progress from them.
"""

import collections
import contextlib
import fcntl
import marshal
import mmap
import multiprocessing.reduction
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from ._garbage import without_collections

State = dict[str, int]

_SLOT_BYTES = 1 << 20  # only the pages that are written take memory


def frames(innermost: FrameType | None = None) -> list[FrameType]:
    """The call stack. That of a forked worker goes on into its parent's stack at the fork."""
    return [frame for frame, _ in traceback.walk_stack(innermost or sys._getframe(1))]


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _lightning_object(module: str) -> Any:
    names = (f"lightning.pytorch.loops.{module}", f"pytorch_lightning.loops.{module}")
    found = (frame.f_locals.get("self") for frame in frames() if module_of(frame) in names)
    return next(found, None)


def _interrupted_batches(loop: Any) -> Any:
    """The batch progress of the checkpoint from which Lightning is resuming its training loader,
    if that checkpoint was saved within an epoch. Otherwise None."""
    if not loop or not loop.restarting or _lightning_object("fetchers") is not loop._data_fetcher:
        return None
    # Lightning starts the loader before it sets `restarted_mid_epoch` and enters the epoch.
    if _lightning_object("training_epoch_loop") and not getattr(loop, "restarted_mid_epoch", False):
        return None
    epochs = loop.epoch_progress.current
    return loop.epoch_loop.batch_progress if epochs.started > epochs.processed else None


def lightning_lost_position() -> bool:
    """Whether Lightning is resuming in mid-epoch, and has no loader that takes a state."""
    loop = _lightning_object("fit_loop")
    batches = _interrupted_batches(loop)
    if not batches or not batches.current.processed or batches.is_last_batch:
        return False
    return not any(hasattr(each, "load_state_dict") for each in loop._combined_loader.flattened)


def lightning_epoch() -> int:
    """The epoch for which Lightning's `fit` is fetching batches, or else 0."""
    loop = _lightning_object("fetchers") and _lightning_object("fit_loop")
    if not loop:
        return 0
    # A checkpoint of an epoch's last step does not count that epoch as processed yet.
    batches = _interrupted_batches(loop)
    return int(loop.epoch_progress.current.processed) + bool(batches and batches.is_last_batch)


def is_called_by_loader() -> bool:
    return _lightning_object("fetchers") is not None or any(
        module_of(frame) == "torch.utils.data._utils.fetch" for frame in frames()
    )


def share_state_with_loader(dataset: Any, caller: FrameType) -> None:
    """Lightning saves only a loader's state. It asks a DataLoader for its length beforehand, so if
    that is the caller, the loader gets its dataset's methods."""
    if not module_of(caller).startswith("torch.utils."):
        return
    loader = caller.f_locals.get("self")
    methods = {"state_dict": dataset.state_dict, "load_state_dict": dataset.load_state_dict}
    if getattr(loader, "dataset", None) is dataset and not hasattr(loader, "state_dict"):
        vars(loader).update(methods)


class Lookahead:
    """The batch that a calling Lightning trainer fetches early, if its loader has no length."""

    def __init__(self) -> None:
        fetcher = _lightning_object("fetchers")
        is_early = fetcher is not None and fetcher.length is None
        self._fetcher: Callable[[], Any] = weakref.ref(fetcher) if is_early else lambda: None

    def fetched(self) -> int | None:
        """The number of batches that the trainer has fetched, or None if it fetches none early."""
        return getattr(self._fetcher(), "fetched", None)

    def holds_batch(self) -> bool:
        return bool(getattr(self._fetcher(), "batches", None))


class Loader:
    """A DataLoader's iterator that has workers. It asks for each batch with a numbered task."""

    def __init__(self, iterator: Any) -> None:
        self.workers: int = iterator._num_workers
        self.max_tasks: int = iterator._prefetch_factor * self.workers
        self.loops = 0
        #: These are called before each loop that reuses persistent workers.
        self.on_restart: list[Callable[[], None]] = []
        self.iterator = weakref.ref(iterator, self._free_batches)
        self._tasks: dict[int, tuple[Any, ...]] = {}
        self._lookahead = Lookahead()
        iterator._reset = self._reset

    @staticmethod
    def forking() -> "Loader | None":
        """The loader that is forking or spawning a worker, if the caller is one."""
        for frame in frames():
            iterator = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
            if "_index_queues" in getattr(iterator, "__dict__", ()):
                known = getattr(vars(iterator).get("_reset"), "__self__", None)
                return known if isinstance(known, Loader) else Loader(iterator)
        return None

    def _reset(self, *arguments: Any, **keywords: Any) -> None:
        """Takes the place of the method with which the iterator starts each loop."""
        for restart in self.on_restart if self.loops else ():
            restart()
        iterator: Any = self.iterator()
        type(iterator)._reset(iterator, *arguments, **keywords)
        self._tasks, self._lookahead = iterator._task_info, Lookahead()
        self.loops += 1

    def _free_batches(self, _: object) -> None:
        self._tasks = {task: info[:1] for task, info in self._tasks.items()}
        self.on_restart = []

    def pending(self) -> dict[int, int]:
        """The worker of each task whose batch the training loop has not got yet."""
        tasks = {task: info[0] for task, info in self._tasks.copy().items()}
        if tasks and self._lookahead.holds_batch():
            tasks[min(tasks) - 1] = (tasks[min(tasks)] - 1) % self.workers
        return tasks


class Progress(NamedTuple):
    """The states of a dataset's workers, as of the last batch that the training loop got."""

    loop: int
    start: State
    workers: list[State]
    next_worker: int
    is_peek: bool  #: Whether the loop has got only one batch.


class Channel:
    """Memory that a dataset shares with its copies in the workers of one loader.

    Each worker has a slot, in which it lists its state after each of its latest tasks. The last
    slot holds the state from which persistent workers start their next loop.
    """

    def __init__(self, loader: Loader) -> None:
        self.loader = loader  #: A spawned worker has none.
        self.followed: Progress | None = None
        self._open(os.memfd_create("headrace-dataset"), loader.workers, loader.max_tasks)

    def __getstate__(self) -> tuple[Any, int, int]:
        descriptor = multiprocessing.reduction.DupFd(self._descriptor)
        return descriptor, self.loader.workers, self.loader.max_tasks

    def __setstate__(self, state: tuple[Any, int, int]) -> None:
        self._open(state[0].detach(), *state[1:])

    def _open(self, descriptor: int, workers: int, max_tasks: int) -> None:
        weakref.finalize(self, os.close, descriptor).atexit = False
        os.ftruncate(descriptor, _SLOT_BYTES * (workers + 1))
        self._descriptor, self._workers, self._memory = (
            descriptor,
            workers,
            mmap.mmap(descriptor, 0),
        )
        # Only a worker uses the rest.
        self._worker_loop: FrameType | None = None
        self._fetcher: object = None
        self._start = b""
        self._history = collections.deque[tuple[int, bytes]](maxlen=max_tasks + 2)

    @contextlib.contextmanager
    def _slot(self, number: int) -> Iterator[memoryview]:
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
        try:
            yield memoryview(self._memory)[number * _SLOT_BYTES : (number + 1) * _SLOT_BYTES]
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def _write(self, slot: int, value: Any) -> None:
        content = marshal.dumps(value)
        with self._slot(slot) as memory:
            memory[: len(content)] = content

    def _read(self, slot: int) -> Any:
        with self._slot(slot) as memory:
            return marshal.loads(memory) if memory[0] else None

    def send_start(self, state: State) -> None:
        self._write(self._workers, state)

    def sent_start(self) -> State | None:
        state: State | None = self._read(self._workers)
        return state

    def enter_loop(self) -> bool:
        """In a worker, returns whether the loader has started a new loop since the last call."""
        # Python 3.11 and older collect inside this call, with a lock held. A finalizer that starts
        # a thread, as an inherited DataLoader's does, would then hang the worker.
        with without_collections():
            running = sys._current_frames()
        stack = frames(running.pop(threading.main_thread().ident or 0))
        self._worker_loop = next(each for each in stack if each.f_code.co_name == "_worker_loop")
        earlier, self._fetcher = self._fetcher, self._worker_loop.f_locals.get("fetcher")
        return self._fetcher is not earlier

    def begin_history(self, start: State) -> None:
        self._start = marshal.dumps(start)
        self._history.clear()

    def record(self, worker: int, state: State | None) -> None:
        """In a worker, records the state after a batch, or with None the end of a pass."""
        task = self._worker_loop.f_locals.get("idx", 0) if self._worker_loop else 0
        if state is None and self._history:
            return
        if self._history and self._history[-1][0] == task:
            self._history.pop()
        self._history.append((task, marshal.dumps(state or {})))
        self._write(worker, (self._start, list(self._history)))

    def progress(self) -> Progress | None:
        """None until the training loop has got a batch of this dataset."""
        if not self.loader.loops:
            return None
        pending = self.loader.pending()
        last_sent = max(pending, default=sys.maxsize)
        start = b""
        workers: list[State] = []
        for worker in range(self.loader.workers):
            own_start, history = self._read(worker) or (b"", [])
            done = [state for task, state in history if task not in pending and task < last_sent]
            workers.append(marshal.loads(done[-1]) if done else {})
            start = own_start if done else start
        if not start:
            return None
        first = min(pending, default=sys.maxsize)
        return Progress(
            self.loader.loops, marshal.loads(start), workers, pending.get(first, 0), first < 2
        )
