"""Records which non-persistent buffers `to_empty()` has left without values.

Afterwards, nothing tells such a buffer from one that its owner assigned: both are unwritten, and
reused memory may hold any numbers. So `import headrace` wraps `Module.to_empty`, now or when
PyTorch is imported. The wrapper changes no tensor. Importing this file must not import PyTorch.
"""

import copy
import functools
import weakref
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from .._hooks.patching import Patcher

_RECORD = "_headrace_emptied_buffers"  # an attribute of the module that owns the buffers

#: By id, the modules on which `to_empty()` was called, and their deep copies.
_emptied: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class _Record:
    """The state that each of a module's buffers had when it had no values. Assigning to a buffer,
    or writing it in place, changes its state."""

    def __init__(self, buffers: dict[str, Any], keys: Iterable[str]) -> None:
        self._buffers = buffers
        self._states = {key: state for key in keys if (state := _state_of(buffers.get(key)))}

    def unset(self) -> list[str]:
        states = self._states.items()
        return [key for key, state in states if _state_of(self._buffers.get(key)) == state]

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Record":
        _emptied.update({id(memo[key]): memo[key] for key in list(_emptied) if key in memo})
        return _Record(copy.deepcopy(self._buffers, memo), self.unset())

    def __reduce__(self) -> Any:
        return tuple, ()  # so that a pickled module needs no Headrace


def _state_of(tensor: Any) -> tuple[object, object] | None:
    """A tensor's memory and its count of writes. None for a tensor that no load would check."""
    import torch

    from .._frameworks.torch import is_plain
    from .evidence import sample_of

    if type(tensor) is not torch.Tensor or not is_plain(tensor) or not tensor.numel():
        return None
    if not (tensor.is_cpu or tensor.is_cuda):
        return None
    memory = weakref.ref(tensor.untyped_storage())
    if tensor.is_inference():  # It has no such count, so only new bytes show a write.
        return memory, bytes(sample_of(tensor).view(torch.uint8).tolist())
    return memory, tensor._version


def unset_buffers(owner: Any) -> list[str]:
    """The keys of a module's own buffers that have not been set since `to_empty()`."""
    record = vars(owner).get(_RECORD)
    return record.unset() if isinstance(record, _Record) else []


def modules_with_unset_buffers() -> list[Any]:
    """Those on which `to_empty()` itself was called, and their deep copies."""
    found = []
    for key, module in list(_emptied.items()):
        if "_modules" not in vars(module):  # a copy that is not finished
            continue
        if any(map(unset_buffers, module.modules())):
            found.append(module)
        else:
            _emptied.pop(key, None)
    return found


def _record(owner: Any, keys: Iterable[str]) -> None:
    vars(owner)[_RECORD] = _Record(owner._buffers, keys)


@functools.cache
def _follow_casts(base: Any) -> None:
    """`to`, `cuda` and the like replace each buffer by a copy, which has no values either."""
    original = base._apply

    @functools.wraps(original)
    def apply(self: Any, *arguments: Any, **options: Any) -> Any:
        unset = unset_buffers(self)
        result = original(self, *arguments, **options)
        if unset:
            _record(self, unset)
        return result

    base._apply = apply


def _hook(module: ModuleType, is_in_use: bool) -> None:
    original = module.Module.to_empty

    @functools.wraps(original)
    def to_empty(self: Any, **options: Any) -> Any:
        result = original(self, **options)
        for owner in self.modules() if options.get("recurse", True) else [self]:
            if keys := vars(owner).get("_non_persistent_buffers_set"):
                _follow_casts(module.Module)
                _record(owner, keys)
                _emptied[id(self)] = self
        return result

    module.Module.to_empty = to_empty


def watch_to_empty() -> None:
    Patcher({"torch.nn.modules.module": [_hook]}).install()
