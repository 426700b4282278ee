import collections
import os
import threading
import weakref

from . import _native
from ._errors import Error
from ._pending import fail_at_exit


class Unseen:
    """A file's transfers whose outcome nobody has asked for, oldest first."""

    def __init__(self) -> None:
        self.forget()
        _all.add(self)

    def forget(self) -> None:
        self._lock = threading.Lock()
        # A plain dict would scan its deleted entries to find the first.
        self._running: dict[_native.Transfer, None] = collections.OrderedDict()
        self._failed: dict[_native.Transfer, None] = {}

    def add(self, transfer: _native.Transfer) -> bool:
        """False if it has succeeded already, and so is not kept."""
        is_settled = transfer.has_succeeded()
        if is_settled and not self._running:
            return False
        with self._lock:
            # Those that went well must not hold their buffers until the file closes.
            while self._running and (oldest := next(iter(self._running))).done():
                if not oldest.has_succeeded():
                    self._failed[oldest] = None
                del self._running[oldest]
            if not is_settled:
                self._running[transfer] = None
        return not is_settled

    def discard(self, transfer: _native.Transfer) -> None:
        if self._running or self._failed:
            with self._lock:
                self._running.pop(transfer, None)
                self._failed.pop(transfer, None)

    def settle(self) -> None:
        """Waits for all of them, and raises the first failure. Ctrl-C cancels them."""
        with self._lock:
            transfers = [*self._failed, *self._running]
        failures = []
        try:
            for transfer in transfers:
                try:
                    transfer.wait()
                except Error as error:
                    failures.append(error)
        finally:
            for transfer in transfers:
                transfer.cancel()
                self.discard(transfer)
        if failures:
            raise failures[0]

    def settle_dropped(self) -> None:
        """As `settle`, for a file that was never closed. A failure makes the exit status 1."""
        try:
            self.settle()
        except Error as error:
            fail_at_exit(f"a file that was never closed had a failed transfer: {error}")
            raise


_all: weakref.WeakSet[Unseen] = weakref.WeakSet()


def _forget_the_parents() -> None:
    for unseen in _all:
        unseen.forget()


os.register_at_fork(after_in_child=_forget_the_parents)
