"""The handle of a background save, and the exit status of a process whose save failed."""

import contextlib
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable

from . import _native
from ._errors import Error
from ._progress import Job
from ._report import Report, report_from, warn_about

_WATCHER = "headrace-save"
#: The forked workers in which a thread is waiting to check the mirrors at exit.
_mirror_watchers: dict[int, threading.Thread] = {}


class Save:
    """A background save. It continues if this is dropped, and ends before a normal exit.

    Any thread may use the handle. Ctrl-C ends a wait, but not the save.
    """

    def __init__(
        self, native: _native.Save, held: list[object], is_ordered: bool, job: Job
    ) -> None:
        self._native = native
        self._held = held
        self._job = job
        self._log_lock = threading.RLock()
        self._is_logged = False
        self._is_asked = False
        if not (_start_watcher(native, held, self._finish_unasked) and is_ordered):
            self.wait_staged()

    def wait_staged(self) -> None:
        """Waits until the tensors are no longer read, so that any stream may change them."""
        self._native.wait_staged(True)
        self._held.clear()

    def done(self) -> bool:
        """Whether `result` would return at once."""
        return self._native.done()

    def result(self) -> Report:
        """Waits until the save is durable and returns its report, or raises its error.

        A failure that nobody asks for is raised by the next save. If there is none, the failure is
        printed at exit, and the exit status is 1.
        """
        self._is_asked = True
        self.wait_staged()
        return warn_about(self._finish())

    def _finish_unasked(self) -> None:
        """Warns of a mirror that falls behind, since most programs never ask for a result."""
        for reason in self._finish().fallbacks:
            if reason["code"] != "mirror_failed":
                continue
            if not self._is_asked:
                with contextlib.suppress(Warning):  # where warnings are errors, `result` raises it
                    warnings.warn(reason["message"], stacklevel=1)
            _watch_mirrors()

    def _finish(self) -> Report:
        """Waits for the report. The first thread that gets it logs it, before any returns."""
        with Job(self._job.action, self._job.subject):  # each waiting thread needs its own
            report = report_from(self._native.result())
        with self._log_lock:
            was_logged, self._is_logged = self._is_logged, True
            return report if was_logged else self._job.finish(report)


def fail_at_exit(message: str) -> _native.Save:
    """Treats a failed write as an unseen failed save, until `mark_seen` is called on the result."""
    native = _native.record_failed_save(message.encode(errors="backslashreplace"))
    _start_watcher(native, [], lambda: None)
    return native


def _start_watcher(native: _native.Save, held: list[object], finish: Callable[[], object]) -> bool:
    """Starts `_watch` on a thread. Returns False if the interpreter is exiting, and so cannot."""
    try:
        threading.Thread(
            target=_watch, args=(native, held, finish), name=_WATCHER, daemon=False
        ).start()
    except RuntimeError:
        return False
    return True


def _watch(native: _native.Save, held: list[object], finish: Callable[[], object]) -> None:
    """Keeps the tensors alive while they are read, and the process until the save has ended."""
    native.wait_staged(False)
    held.clear()
    while native.ends_with_unseen_error():
        if not threading.main_thread().is_alive():
            if _is_forked_worker():
                _end_forked_worker()
            else:
                _native.finish_saves()  # the library's exit handler sets the status
            return
        time.sleep(0.05)
    with contextlib.suppress(Error):  # a failure that the program has seen
        finish()


def _watch_mirrors() -> None:
    """Fails a forked worker whose mirror is still behind at its end. One thread waits for that."""
    thread = threading.current_thread()
    if _is_forked_worker() and _mirror_watchers.setdefault(os.getpid(), thread) is thread:
        threading.main_thread().join()
        _end_forked_worker()


def _is_forked_worker() -> bool:
    """Whether multiprocessing will end this process with os._exit, which runs no exit handler."""
    multiprocessing = sys.modules.get("multiprocessing")
    return (
        multiprocessing is not None
        and multiprocessing.parent_process() is not None
        and multiprocessing.get_start_method(allow_none=True) != "spawn"
    )


def _end_forked_worker() -> None:
    """Waits for the other threads, and exits with status 1 if a failure is still unseen."""
    while others := [
        thread
        for thread in threading.enumerate()
        if thread.is_alive() and not thread.daemon and thread.name != _WATCHER
    ]:
        others[0].join()
    if not _native.finish_saves():
        return
    try:
        sys.modules["multiprocessing.util"]._exit_function()  # flushes the worker's queues
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
    finally:
        os._exit(1)
