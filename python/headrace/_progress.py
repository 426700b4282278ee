"""Shows a job to the user: a progress bar while a slow job runs, and a log line at its end."""

import contextlib
import contextvars
import functools
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from . import _native
from ._arguments import Source
from ._log import logger, printable
from ._report import WARNED_CODES, Report
from ._slices import TensorSlice

_DELAY = 2.0  # seconds before a job gets a bar
_INTERVAL = 0.1  # seconds between two drawings of a bar
_MAX_NAME = 40  # characters of the subject in a bar
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")

_current: contextvars.ContextVar["Job"] = contextvars.ContextVar("headrace_job")


class Job:
    """One call of the user's, such as the `action` "load" of a `subject`.

    As a context manager, a job receives the progress of the extension's waits on this thread. Until
    a job has run for `_DELAY`, it only reads the clock.
    """

    _bar: Any = None
    _measure: Callable[[], tuple[int, int]] | None = None

    def __init__(self, action: str, subject: Source) -> None:
        self.action, self.subject = action, subject
        self._next_drawing = time.monotonic() + _DELAY

    def __enter__(self) -> "Job":
        self._token = _current.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._token)
        self.close()

    def follow(
        self,
        reader: _native.ModelReader | _native.Reader,
        slices: Sequence[TensorSlice],
        other_bytes: Callable[[], int] = int,
    ) -> None:
        """For a job of many reads, which calls `update` between them: counts the reader's bytes.

        `slices` are all that the job reads, or none if that is not known.
        """
        total = functools.cache(lambda: sum(each.bytes for each in slices))
        self._measure = lambda: (reader.report().fields()["bytes"] + other_bytes(), total())

    def update(self, done: int = 0, total: int = 0) -> None:
        """Draws the bar, if that is due. A `total` of 0 means that the caller does not know it."""
        if (now := time.monotonic()) < self._next_drawing:
            return
        self._next_drawing = now + _INTERVAL
        if not total and self._measure:
            done, total = self._measure()
        if self._bar is None:
            self._bar = _new_bar(f"{self.action} {_shortened(self._name())}", done, total)
            if self._bar is None:
                self._next_drawing = math.inf
            return
        # A job may have several passes over its bytes, as a restore has.
        if total and (total != self._bar.total or done < self._bar.n):
            self._bar.reset(total)
        self._bar.update(max(0, done - self._bar.n))

    def close(self) -> None:
        """Erases the bar, and lets go of the reader."""
        self._measure = None
        if self._bar is not None:
            self._bar.close()

    def finish(self, report: Report) -> Report:
        """Logs the job's report and its fallbacks. Call it after `close`."""
        for reason in report.fallbacks:
            level = logging.WARNING if reason["code"] in WARNED_CODES else logging.INFO
            if logger.isEnabledFor(level):
                text = printable(f"{reason['message']} {reason['fix']}".strip())
                logger.log(level, "fallback %s: %s", reason["code"], text)
        if logger.isEnabledFor(logging.INFO):
            logger.info(
                "%s %s: %d bytes in %.3f s, device %s, routes %s%s",
                self.action,
                self._name(),
                report.bytes,
                report.seconds,
                report.device,
                report.routes,
                ", verified" if report.verified else "",
                extra={"report": report},
            )
        return report

    def _name(self) -> str:
        """The subject, without a URL's secrets. An iterator is left for the job to consume."""
        paths = self.subject if isinstance(self.subject, list | tuple) else [self.subject]
        if not (paths and isinstance(paths[0], str | bytes | os.PathLike)):
            return "several files"
        first = printable(os.fsdecode(_native.redacted(os.fsencode(paths[0]))))
        return f"{first} and {len(paths) - 1} more" if len(paths) > 1 else first


def current_job() -> Job:
    """The innermost job that this thread has entered."""
    return _current.get()


def _shortened(name: str) -> str:
    return name if len(name) <= _MAX_NAME else f"...{name[3 - _MAX_NAME :]}"


def _new_bar(label: str, done: int, total: int) -> Any:
    """None if no bar is wanted, tqdm is not installed, or standard error is closed."""
    with contextlib.suppress(AttributeError, ImportError, ValueError):
        if _wants_bar():
            return _bar_class()(
                desc=label,
                initial=done,
                total=total or None,
                unit="B",
                unit_scale=True,
                leave=False,
                mininterval=0,
                miniters=0,
            )
    return None


def _wants_bar() -> bool:
    ipython = sys.modules.get("IPython")
    is_notebook = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    return (
        (is_notebook or sys.stderr.isatty())
        and threading.current_thread() is threading.main_thread()
        and os.environ.get("TQDM_DISABLE", "").lower() in ("", "0", "false")
        and _is_first_rank()
    )


def _is_first_rank() -> bool:
    distributed: Any = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_rank() == 0)
    return all(os.environ.get(name, "0") in ("", "0", "-1") for name in _RANK_VARIABLES)


@functools.cache
def _bar_class() -> Any:
    """A tqdm that leaves no thread behind, and does not fix multiprocessing's start method."""
    from tqdm.std import TqdmDefaultWriteLock, tqdm

    return type("Bar", (tqdm,), {"monitor_interval": 0, "_lock": TqdmDefaultWriteLock.th_lock})


def _on_progress(done: int, total: int) -> None:
    if job := _current.get(None):
        job.update(done, total)


_native.set_progress_callback(_on_progress)
