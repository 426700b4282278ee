import threading
import time

from . import _native
from ._report import Report, parse_report, warn_about


class Save:
    """A save under way. It goes on if this is dropped, and ends before the process exits normally.

    Any thread may use it. Ctrl-C ends a wait, but not the save.
    """

    def __init__(self, native: _native.Save, held: list[object], is_ordered: bool) -> None:
        self._native = native
        self._held = held
        try:
            threading.Thread(
                target=_watch, args=(native, held), name="headrace-save", daemon=False
            ).start()
        except RuntimeError:  # the interpreter is exiting
            is_ordered = False
        if not is_ordered:
            self.wait_staged()

    def wait_staged(self) -> None:
        """Waits until the tensors are no longer read, so that any stream may change them."""
        self._native.wait_staged(True)
        self._held.clear()

    def done(self) -> bool:
        """Whether `result` would return at once."""
        return self._native.done()

    def result(self) -> Report:
        """Waits until it is durable, and gives the report; or raises.

        A failure that nobody asks for is raised by the next save, or printed at exit.
        """
        self.wait_staged()
        return warn_about(parse_report(self._native.result()))


def _watch(native: _native.Save, held: list[object]) -> None:
    """Keeps the tensors alive while they are read, and the process until the save has ended.

    A child of multiprocessing waits for its threads, but runs no exit handler.
    """
    native.wait_staged(False)
    held.clear()
    while native.ends_unseen():
        if not threading.main_thread().is_alive():
            _native.print_unseen_failures()
        time.sleep(0.05)
