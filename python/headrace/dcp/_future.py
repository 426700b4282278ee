"""Makes a failure of `dcp.async_save` that the program never looked at fail the process.

PyTorch gives a writer neither the save's future nor its outcome, and the failure may be the
planner's or another rank's. So the writer finds the future on the stack of the saving thread.
"""

import inspect
import os
from concurrent.futures import Future
from typing import Any

from .. import _native
from .._pending import fail_at_exit


class _WatchedFuture(Future[Any]):
    """A future that notices when its exception is set and when it is read.

    Overriding `result` would miss a caller that was already waiting when the future was found.
    """

    folder: str
    failure: _native.Save | None = None

    @property
    def _exception(self) -> BaseException | None:
        if self.failure is not None:
            self.failure.mark_seen()
        error: BaseException | None = vars(self)["_exception"]
        return error

    @_exception.setter
    def _exception(self, error: BaseException | None) -> None:
        vars(self)["_exception"] = error
        self.failure = fail_at_exit(f"{self.folder}: the save failed: {error}")


def watch_async_save(folder: bytes) -> None:
    """Does nothing unless an executor's thread is running one of PyTorch's save functions."""
    frame, task_module = inspect.currentframe(), ""
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module != "concurrent.futures.thread":
            task_module = module
        elif future := getattr(frame.f_locals.get("self"), "future", None):
            if type(future) is Future and task_module.startswith("torch.distributed.checkpoint"):
                vars(future)["folder"] = os.fsdecode(_native.redacted(folder))
                future.__class__ = _WatchedFuture
            return
        frame = frame.f_back
