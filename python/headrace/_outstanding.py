"""Tracks the transfers of an open file, so that no failure goes unreported."""

import collections
import os
import threading
import weakref

from . import _native
from ._errors import Error
from ._pending import fail_at_exit


class OutstandingTransfers:
    """A file's transfers whose outcome nobody has asked for, oldest first."""

    def __init__(self) -> None:
        self.reset()
        _all.add(self)

    def reset(self) -> None:
        self._lock = threading.Lock()
        # A plain dict would scan its deleted entries to find the first.
        self._running: dict[_native.Transfer, None] = collections.OrderedDict()
        self._failed: dict[_native.Transfer, None] = {}

    def add(self, transfer: _native.Transfer) -> bool:
        """Tracks a transfer, unless it has succeeded already. Returns whether it is tracked."""
        has_succeeded = transfer.has_succeeded()
        if has_succeeded and not self._running:
            return False
        with self._lock:
            # Transfers that have succeeded must not hold their buffers until the file closes.
            while self._running and (oldest := next(iter(self._running))).done():
                if not oldest.has_succeeded():
                    self._failed[oldest] = None
                del self._running[oldest]
            if not has_succeeded:
                self._running[transfer] = None
        return not has_succeeded

    def discard(self, transfer: _native.Transfer) -> None:
        if self._running or self._failed:
            with self._lock:
                self._running.pop(transfer, None)
                self._failed.pop(transfer, None)

    def wait_all(self) -> None:
        """Waits for every transfer, and raises the first failure. Ctrl-C cancels them."""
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

    def wait_for_dropped_file(self) -> None:
        """Like `wait_all`, for a file that was never closed. A failure sets exit status 1."""
        try:
            self.wait_all()
        except Error as error:
            fail_at_exit(f"a file that was never closed had a failed transfer: {error}")
            raise


_all: weakref.WeakSet[OutstandingTransfers] = weakref.WeakSet()


def _reset_in_child() -> None:
    for outstanding in _all:
        outstanding.reset()


os.register_at_fork(after_in_child=_reset_in_child)
