"""A host tensor whose values stay in its file until PyTorch needs them."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

aten = torch.ops.aten
#: Fills a target with the stored values of a plain view, whose own memory is not read.
CopyView: TypeAlias = Callable[[torch.Tensor, torch.Tensor], None]


class _Memory:
    """What a tensor shares with its views. The kernel supplies no page until it is filled."""

    def __init__(self, whole: torch.Tensor, copy_view: CopyView) -> None:
        self._whole = whole
        self.copy_view: CopyView | None = copy_view  #: None once the memory is filled.

    def fill(self) -> None:
        if self.copy_view is not None:
            with torch.inference_mode():
                self.copy_view(self._whole, self._whole)
            self.copy_view = None


def _filling(name: str) -> Callable[..., Any]:
    """For a method that reaches the memory without PyTorch's dispatcher."""

    def method(self: "DeferredTensor", *arguments: Any, **keywords: Any) -> Any:
        return getattr(self._filled(), name)(*arguments, **keywords)

    return method


class DeferredTensor(torch.Tensor):
    """A view reads nothing, and a copy reads only what it copies. Any other operation first reads
    the whole tensor into host memory, and the tensor and its views are ordinary from then on.

    It wraps a plain view and has no memory itself, so code that evades it gets no unread bytes.
    """

    _plain: torch.Tensor
    _memory: _Memory
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    data_ptr = _filling("data_ptr")
    numpy = _filling("numpy")
    tolist = _filling("tolist")
    untyped_storage = _filling("untyped_storage")
    __reduce_ex__ = _filling("__reduce_ex__")
    __deepcopy__ = _filling("__deepcopy__")
    __dlpack__ = _filling("__dlpack__")

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        # In inference mode, `reshape` and its like arrive whole. They count as views, but may copy.
        if (result := function.decompose(*arguments, **keywords)) is not NotImplemented:
            return result
        source = arguments[1 if function is aten.copy_.default else 0] if arguments else None
        if isinstance(source, cls):
            if function.is_view:
                with torch.inference_mode(source.is_inference()):
                    views = function(source._plain, *arguments[1:], **keywords)
                    if isinstance(views, torch.Tensor):
                        return _wrap(views, source._memory)
                    return [_wrap(view, source._memory) for view in views]
            copy_view = source._memory.copy_view
            if copy_view and (target := _target_of(function, arguments, keywords)) is not None:
                if not target.is_meta:
                    copy_view(target, source._plain)
                return target
        plain, plain_keywords = _unwrap(arguments), {k: _unwrap(v) for k, v in keywords.items()}
        if torch.Tag.inplace_view in function.tags:
            with torch._C._DisableTorchDispatch():
                function(arguments[0], *plain[1:], **plain_keywords)
        return function(*plain, **plain_keywords)

    def _filled(self) -> torch.Tensor:
        self._memory.fill()
        return self._plain


def _wrap(plain: torch.Tensor, memory: _Memory) -> DeferredTensor:
    tensor: DeferredTensor = torch.Tensor._make_wrapper_subclass(
        DeferredTensor,
        plain.shape,
        plain.stride(),
        plain.storage_offset(),
        dtype=plain.dtype,
        device=plain.device,
    )
    tensor._plain, tensor._memory = plain, memory
    return tensor


def _unwrap(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_unwrap, value))
    return value._filled() if isinstance(value, DeferredTensor) else value


def _target_of(function: Any, arguments: Any, keywords: dict[str, Any]) -> torch.Tensor | None:
    """The tensor that a copy fills. None for any other operation."""
    if function is aten.copy_.default:
        target: torch.Tensor = arguments[0]
        is_ordinary = type(target).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        return target if is_ordinary else None
    if function in (aten._to_copy.default, aten.clone.default):
        options = {key: value for key, value in keywords.items() if key != "non_blocking"}
        return torch.empty_like(arguments[0]._plain, **options)
    return None


def deferred(shape: tuple[int, ...], dtype: torch.dtype, copy_view: CopyView) -> DeferredTensor:
    whole = torch.empty(shape, dtype=dtype, device="cpu")
    return _wrap(whole.detach(), _Memory(whole, copy_view))
