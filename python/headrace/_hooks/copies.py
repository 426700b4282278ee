"""Serves large copies between pageable host memory and a GPU: `Tensor.to`, `cuda`, `cpu`, `copy_`.

Each function here gets the arguments of a method, for a tensor of at least MIN_BYTES. It returns
the method's result, or NotImplemented to have PyTorch's own code run, and raise its own errors.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .. import _native
from .._frameworks.base import HOST
from .._frameworks.dtypes import stored_name
from . import serving
from .patching import Undo

MIN_BYTES = 2 << 20
# CUDA's own copy is twice as fast in this direction.
_MIN_BYTES_TO_HOST = 16 << 20

torch: Any = None  # set when PyTorch has been imported


def divert_methods(module: ModuleType, is_in_use: bool) -> Undo:
    global torch
    torch = module
    _divert(torch.compiler.disable if _has_compiler() else lambda serve: serve)
    return _native.restore_methods


def hide_from_compiler(module: ModuleType, is_in_use: bool) -> None:
    """After a graph break, torch.compile would try to compile the functions below."""
    if torch is not None:
        _divert(module.disable)


def _has_compiler() -> bool:
    return hasattr(sys.modules.get("torch._dynamo"), "disable")


def _divert(wrap: Callable[[Any], Any]) -> None:
    is_overridden = torch.overrides.has_torch_function_unary
    for number, serve in enumerate((to, cuda, cpu, copy_)):
        method = getattr(torch._C.TensorBase, serve.__name__)
        if not _native.divert_method(number, method, wrap(serve), is_overridden, MIN_BYTES):
            _native.count_unserved("error", 0)  # this PyTorch defines the method in another way


def to(tensor: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if arguments and (
        type(arguments[0]) is torch.dtype or torch.overrides.has_torch_function(arguments)
    ):
        return NotImplemented
    if isinstance(keywords.get("copy"), bool):
        del keywords["copy"]  # a move to another device always copies
    try:
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*arguments, **keywords)
    except (TypeError, RuntimeError):
        return NotImplemented
    if device is None or not _crosses_link(tensor, device.type == "cpu", device.type == "cuda"):
        return NotImplemented
    # Without blocking, PyTorch makes the host's tensor in pinned memory.
    reason = "pinned" if non_blocking and tensor.is_cuda else _why_not_from(tensor)
    if reason:
        return _leave(reason, tensor)
    layout = memory_format or torch.preserve_format
    try:
        target = torch.empty_like(tensor, device=device, dtype=dtype, memory_format=layout)
    except (AssertionError, RuntimeError):
        return NotImplemented
    return _copy(tensor, target)


def cuda(
    tensor: Any, /, device: Any = None, non_blocking: Any = False, *extra: Any, **keywords: Any
) -> Any:
    is_gpu = device is None or type(device) is int or str(device).startswith("cuda")
    if extra or not is_gpu or keywords.keys() - {"memory_format"}:
        return NotImplemented
    return to(tensor, "cuda" if device is None else device, non_blocking=non_blocking, **keywords)


def cpu(tensor: Any, /, *extra: Any, **keywords: Any) -> Any:
    if extra or keywords.keys() - {"memory_format"}:
        return NotImplemented
    return to(tensor, "cpu", **keywords)


def copy_(
    target: Any, /, source: Any = None, non_blocking: Any = False, *extra: Any, **keywords: Any
) -> Any:
    if extra or keywords or type(non_blocking) is not bool or not isinstance(source, torch.Tensor):
        return NotImplemented
    if torch.overrides.has_torch_function_unary(source):
        return NotImplemented
    if not _crosses_link(source, target.is_cpu, target.is_cuda):
        return NotImplemented
    is_read_only = target.is_inference() and not torch.is_inference_mode_enabled()
    reason = _why_not(target) or ("autograd" if is_read_only else _why_not_from(source))
    if reason:
        return _leave(reason, target)
    if (result := _copy(source, target)) is target:
        serving.adapter_for(HOST).mark_changed([target])
    return result


def _crosses_link(source: Any, is_to_host: bool, is_to_gpu: bool) -> bool:
    return bool((is_to_gpu and source.is_cpu) or (is_to_host and source.is_cuda))


def _leave(reason: str, tensor: Any) -> Any:
    _native.count_unserved(reason, tensor.nbytes)
    return NotImplemented


def _why_not_from(source: Any) -> str | None:
    if reason := _why_not(source):
        return reason
    is_large = source.is_cpu or source.nbytes >= _MIN_BYTES_TO_HOST
    return None if is_large and serving.is_worth_starting(source.nbytes) else "small"


def _why_not(tensor: Any) -> str | None:
    """The reason why the engine must not copy to or from this tensor, if there is one."""
    if serving.is_traced():
        return "traced"
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not _has_plain_memory(tensor):
        return "tensor_type"
    if tensor.requires_grad and torch.is_grad_enabled():
        return "autograd"
    if not _is_dense(tensor):
        return "layout"
    return "pinned" if tensor.is_cpu and tensor.is_pinned() else None


def _has_plain_memory(tensor: Any) -> bool:
    from .._frameworks.torch import is_plain  # late, since it imports PyTorch

    if not is_plain(tensor) or tensor._is_zerotensor() or any(getattr(tensor, "names", ())):
        return False
    # FSDP frees a tensor's storage and keeps its shape.
    end = tensor.storage_offset() * tensor.element_size() + tensor.nbytes
    return bool(end <= tensor.untyped_storage().nbytes()) or not _is_dense(tensor)


def _axes(tensor: Any) -> list[tuple[int, int]]:
    return [axis for axis in zip(tensor.stride(), tensor.shape, strict=True) if axis[1] > 1]


def _is_dense(tensor: Any) -> bool:
    """Whether the elements fill their memory, in any order of the dimensions."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(_axes(tensor)):
        if stride != expected:
            return False
        expected *= size
    return True


def _copy(source: Any, target: Any) -> Any:
    if source.shape != target.shape or _axes(source) != _axes(target):
        return _leave("layout", target)
    converts = source.dtype != target.dtype
    if converts and not (
        target.is_cuda and serving.converts_like_torch(source.dtype, target.dtype)
    ):
        return _leave("conversion", target)
    result = serving.unless_it_fails("copies", _copy_by_engine, source, target)
    return NotImplemented if result is None else result


def _copy_by_engine(source: Any, target: Any) -> Any:
    converts = source.dtype != target.dtype
    host, on_gpu = (source, target) if target.is_cuda else (target, source)
    _native.copy_with_host(
        target.is_cuda,
        (host.data_ptr(), stored_name(host.dtype) if converts else "U8"),
        (on_gpu.data_ptr(), stored_name(on_gpu.dtype) if converts else "U8"),
        source.numel() if converts else source.nbytes,
        on_gpu.device.index,
        torch.cuda.current_stream(on_gpu.device).cuda_stream,
    )
    if converts and serving.has_nan(target):
        _leave("conversion", target)
        return None
    return target
