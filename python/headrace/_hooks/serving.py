"""What all the hooks share: deciding whether a call can be served, and counting it."""

import functools
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .. import _frameworks, _native
from .._errors import ChecksumError, Error
from .._frameworks.base import HOST
from .._report import Report

if TYPE_CHECKING:
    from .._frameworks.torch import Torch

#: Starting the engine on a GPU takes about as long as PyTorch takes to copy this much.
MIN_BYTES_TO_START = 64 << 20

_offered_bytes = 0


def is_worth_starting(size: int) -> bool:
    """Whether the calls that could have been served so far, with this one, repay the engine's
    start. A program that moves little never starts it."""
    global _offered_bytes
    _offered_bytes += size
    return _offered_bytes >= MIN_BYTES_TO_START


def is_traced() -> bool:
    """Whether PyTorch must see each operation of this thread, to record or to transform it."""
    torch = sys.modules["torch"]
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


@functools.cache
def adapter_for(ordinal: int) -> "Torch":
    """The adapter is imported late, since a hook may be installed while it is being imported."""
    return _frameworks.named("pt")("cpu" if ordinal == HOST else ordinal)  # type: ignore[return-value]


def converts_like_torch(source: Any, target: Any) -> bool:
    """Whether the engine's conversion gives PyTorch's bits for every value but NaN."""
    torch = sys.modules["torch"]
    return {source, target} <= {torch.float16, torch.bfloat16, torch.float32}


def has_nan(tensor: Any) -> bool:
    """PyTorch's own bits for a converted NaN depend on the processor, so only it can give them."""
    return bool(tensor.numel() and tensor.detach().max().isnan())


def counted(hook: str, read: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `read`, and counts the tensor or the dict of tensors that it returns as served."""
    start = time.perf_counter()
    result = read(*arguments)
    if result is not None:
        _native.count_served(hook, size_of(result), time.perf_counter() - start)
    return result


def size_of(result: Any) -> int:
    if isinstance(result, dict):
        return sum(map(size_of, result.values()))
    return int(getattr(result, "nbytes", 0))


def unless_it_fails(hook: str, read: Callable[..., Any], *arguments: Any) -> Any:
    """Like `counted`, but gives None if Headrace fails, so that the original function can succeed
    or raise its own error. Damage is still raised, since the original would not notice it."""
    try:
        return counted(hook, read, *arguments)
    except ChecksumError:
        raise
    except Error:
        _native.count_unserved("error", 0)
        return None


def record(report: Report, *, is_write: bool = False) -> None:
    """Adds a finished job's routes to the summary of `headrace run`."""
    native = _native.Report(report.to_dict())
    device = report.device.partition(",")[0] or "cpu"
    _native.record_report(native, is_write, _native.parse_device(device))
