"""Finds the memory of any host or GPU buffer."""

import math
import sys
from typing import Any, TypeAlias

from . import _native
from ._errors import ArgumentError
from ._frameworks.base import HOST

#: Address, size, GPU or HOST, the stream that its work is on, and what keeps it alive.
Memory: TypeAlias = tuple[int, int, int, int, object]

_SCATTERED = "its bytes are not contiguous in row-major order"


def memory_of(buffer: Any, writable: bool) -> Memory:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(buffer, torch.Tensor):
        _native.trust_exchange_of(torch.Tensor)  # most later tensors then skip this function
        return _of_tensor(buffer, torch)
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(buffer, jax.Array):
        if writable:
            raise _refusal("a JAX array is immutable")
        buffer.block_until_ready()
    interface = getattr(buffer, "__cuda_array_interface__", None)
    if interface is not None:
        return _of_interface(buffer, interface, writable)
    if getattr(getattr(buffer, "dtype", None), "hasobject", False):
        raise _refusal("it holds Python objects")
    try:
        return _native.host_memory(buffer, writable)
    except (TypeError, BufferError, ValueError) as error:
        memory = _native.dlpack_memory(buffer, writable) if hasattr(buffer, "__dlpack__") else None
        if memory is None:
            raise _refusal(
                f"it must be contiguous, and writable to be read into ({error})"
            ) from None
        return memory


def _of_tensor(tensor: Any, torch: Any) -> Memory:
    try:
        address, size = tensor.data_ptr(), tensor.nbytes
    except RuntimeError:
        raise _refusal("it is not a plain tensor") from None
    if not tensor.is_contiguous():
        raise _refusal(_SCATTERED)
    if tensor.is_conj() or tensor.is_neg():
        raise _refusal("it is a conjugated or negated view; resolve that first")
    if not tensor.is_cuda and not tensor.is_cpu:
        raise _refusal(f"it is on the device {tensor.device}")
    if size and address == tensor.storage_offset() * tensor.element_size():
        raise _refusal("its storage has been freed")
    if tensor.is_cpu:
        return address, size, HOST, 0, tensor
    ordinal = tensor.get_device()
    return address, size, ordinal, torch._C._cuda_getCurrentRawStream(ordinal), tensor


def _of_interface(buffer: Any, interface: dict[str, Any], writable: bool) -> Memory:
    (address, read_only), shape = interface["data"], interface["shape"]
    if writable and read_only:
        raise _refusal("it is read-only")
    width = int(interface["typestr"][2:])
    size = width * math.prod(shape)
    if size and (strides := interface.get("strides")):
        dense = [width * math.prod(shape[at + 1 :]) for at in range(len(shape))]
        if any(n > 1 and a != b for n, a, b in zip(shape, strides, dense, strict=True)):
            raise _refusal(_SCATTERED)
    stream = interface.get("stream") or 0
    # 1 is the interface's name for the default stream.
    return address, size, _native.device_of(address), 0 if stream == 1 else stream, buffer


def _refusal(cause: str) -> ArgumentError:
    return ArgumentError(f"the buffer cannot be used: {cause}")
