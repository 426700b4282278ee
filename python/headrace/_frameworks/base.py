"""The interface of a framework adapter: how Headrace allocates, finds and orders its tensors."""

import abc
import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

from .. import _native
from .._arguments import text_of
from .._errors import ArgumentError
from .dtypes import stored_name

HOST = -1


class View(NamedTuple):
    """The address and layout of an existing tensor's elements."""

    address: int
    dtype: str
    shape: Sequence[int]
    strides: Sequence[int]  # in bytes
    ordinal: int

    def size(self) -> int:
        """The elements' bytes."""
        return math.prod(self.shape) * _native.bit_width(self.dtype) // 8

    def identity(self) -> str:
        """A key that is equal for tensors that view the same elements of the same memory."""
        axes = [(n, step) if n > 1 else n for n, step in zip(self.shape, self.strides, strict=True)]
        return f"{self.ordinal} {self.address} {self.dtype} {axes}"


class Framework(abc.ABC):
    """A framework on one device. The extension calls `native_dtype`, `expect`, `allocate` and
    `reusable_bytes`, on the thread that started the job."""

    #: False where tensors are immutable. Headrace then allocates, and `adopt` takes the result.
    allocates: ClassVar[bool] = True

    @abc.abstractmethod
    def __init__(self, device: object) -> None:
        """Sets `ordinal` to the GPU that `device` names, or to HOST."""
        self.ordinal: int

    @classmethod
    def usual_device(cls) -> object:
        """The device on which safetensors would put a tensor by default."""
        return "cpu"

    @classmethod  # noqa: B027 - most frameworks take any subclass for a dict
    def treat_as_dict(cls, subclass: type[dict[str, Any]]) -> None:
        """Makes the framework's tree functions look inside a subclass of dict."""

    def prepare(self, request: _native.Request, dtype: object) -> None:
        """Makes the request load into this framework and device."""
        request.allocate_with(self, self.ordinal)
        if dtype is not None:
            request.convert_to(stored_name(dtype))

    @abc.abstractmethod
    def native_dtype(self, stored: str) -> Any:
        """The framework's dtype for a name in safetensors. Raises where it has none."""

    def expect(self, sizes: list[int]) -> None:  # noqa: B027 - it is only a hint
        """Hints that tensors of these sizes in bytes are about to be allocated on a GPU."""

    def allocate(self, dtype: Any, shape: tuple[int, ...]) -> tuple[Any, int]:
        """A new dense tensor and its address. Raises MemoryError when the device is full."""
        raise ArgumentError("this framework's tensors cannot be filled in place")

    def reusable_bytes(self) -> int:
        """The bytes that the framework's allocator has cached but does not use."""
        return 0

    def adopt(self, filled: Any) -> Any:
        """Wraps memory that Headrace has allocated and filled as the framework's tensor."""
        return filled

    def on_stream(self, stream: object) -> contextlib.AbstractContextManager[int]:
        """Makes a stream current, unless it is None, and gives the current one's handle."""
        return contextlib.nullcontext(0 if stream is None else named_stream(stream))

    def synchronize(self) -> None:  # noqa: B027 - the host has nothing to wait for
        """Waits for all that is queued on the device."""

    @classmethod
    def view(cls, tensor: Any) -> View:
        """The View of a tensor to load into. Raises ArgumentError if it cannot be written."""
        raise ArgumentError("it is immutable; use headrace.load")

    @classmethod
    def source(cls, tensor: Any) -> tuple[View, object]:
        """The View of a tensor to save, and an object that keeps that memory alive."""
        return cls.view(tensor), tensor

    @classmethod
    def in_place_of(cls, old: Any, filled: Any, is_weak: bool) -> Any:
        """The tensor that replaces `old`. Where `allocates` is false, `filled` is NumPy's."""
        return filled

    @classmethod  # noqa: B027 - most frameworks keep no such record
    def mark_changed(cls, tensors: list[Any]) -> None:
        """Tells the framework that these tensors are being written in place."""


def ordinal_of(device: object) -> int | None:
    """The device that a number, a name or a torch.device stands for.

    The result is None for None and "cuda", which mean the current GPU. Each framework has its own
    record of that, which can differ from the CUDA runtime's.
    """
    if isinstance(device, int) and not isinstance(device, bool):
        device = f"cuda:{device}"
    name = "cuda" if device is None else text_of(str(device), "the device")
    return None if name == "cuda" else _native.parse_device(name)


def stream_handle(stream: Any) -> int:
    """The cudaStream_t of any library's stream."""
    handle = stream
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    for attribute in ("cuda_stream", "ptr"):
        handle = getattr(handle, attribute, handle)
    if isinstance(handle, bool) or not isinstance(handle, int) or not 0 <= handle < 2**64:
        raise ArgumentError(f"stream must be a CUDA stream or its handle, not {stream!r}")
    return handle


def named_stream(stream: Any) -> int:
    """Like `stream_handle`, but gives cudaStreamLegacy for 0, which on the host means no stream."""
    return stream_handle(stream) or 1


def order_after_streams(
    request: _native.Request | _native.SaveRequest,
    places: Iterable[tuple[type[Framework], int]],
    stream: object,
) -> bool:
    """Makes a job follow the work on tensors of these frameworks and devices.

    The engine follows one stream. If there are several, this waits for them and returns False.
    """
    on_gpus = [framework(ordinal) for framework, ordinal in places if ordinal != HOST]
    if len(on_gpus) == 1:
        with on_gpus[0].on_stream(stream) as handle:
            request.order_after(handle)
        return True
    for adapter in on_gpus:
        adapter.synchronize()
    if not on_gpus and stream is not None:
        request.order_after(named_stream(stream))
    return not on_gpus
