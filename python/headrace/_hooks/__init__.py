"""`enable` and `disable`: hooks that serve the calls of an unmodified PyTorch program.

A hook stands in for a function of another library. It serves a call only where the result is that
of the original function. Otherwise it counts the reason, and calls the original. The reasons are
listed in src/telemetry/hooks.hpp.
"""

import contextlib
import threading
from collections.abc import Iterator

_lock = threading.RLock()
_users = 0  # the calls of `enabled` that are under way, and one more between enable and disable
_is_enabled_by_caller = False


def enable() -> None:
    """Serves safetensors, `torch.load` and large copies between the host and a GPU in this process.

    It may be called before or after those libraries are imported, and any number of times.
    """
    _set_enabled_by_caller(True)


def disable() -> None:
    """Undoes `enable`. Files that are open stay usable."""
    _set_enabled_by_caller(False)


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """Has the hooks installed for a while, whatever `enable` and `disable` say."""
    _add_users(1)
    try:
        yield
    finally:
        _add_users(-1)


def is_enabled() -> bool:
    return _users > 0


def _set_enabled_by_caller(value: bool) -> None:
    global _is_enabled_by_caller
    with _lock:
        _add_users(value - _is_enabled_by_caller)
        _is_enabled_by_caller = value


def _add_users(count: int) -> None:
    global _users
    from .table import PATCHER

    with _lock:
        was_enabled = is_enabled()
        _users += count
        if is_enabled() and not was_enabled:
            PATCHER.install()
        elif was_enabled and not is_enabled():
            PATCHER.uninstall()
