"""Marks the memory that `to_empty()` leaves without values.

Reused memory may hold any numbers, so nothing would tell it from values that its owner has set. So
`import headrace` wraps `Module.to_empty`, now or when PyTorch is imported. The wrapper writes a
marker into a few elements of each weight and non-persistent buffer, whose contents PyTorch leaves
unspecified. The marker survives casts, moves, copies and pickling, and setting the tensor removes
it. Importing this file must not import PyTorch.
"""

import functools
import sys
import weakref
from types import ModuleType
from typing import Any

from .._hooks.patching import Patcher
from .._hooks.serving import is_traced

#: An attribute of a module in which, at any depth, a buffer without a marker has its values. It is
#: a plain True, which any unpickler accepts.
WATCHED_FLAG = "_headrace_watched"

_MARKED_ELEMENTS = 16
# Exact in 16-bit types. Unlike NaN, it does not spread from memory that a program only masks out.
_FLOAT_MARKER = -157 * 2.0**-21
_INTEGER_MARKER = 0x5AA5
_BYTE_MARKER = 0xA5

#: By id, the modules with non-persistent buffers on which `to_empty()` itself was called.
_emptied: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _place_of_marker(tensor: Any) -> tuple[Any, float] | None:
    """The elements that take the marker, and its value. None for a tensor that cannot have one."""
    import torch

    from .._frameworks.torch import is_plain
    from .evidence import local_part

    tensor = local_part(tensor)
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not is_plain(tensor):
        return None
    if not (tensor.is_cpu or tensor.is_cuda) or not tensor.numel():
        return None
    # Along the longest dimension, so that a change of memory format keeps them in place.
    sizes = tensor.shape or (1,)
    stride = (tensor.stride() or (1,))[sizes.index(max(sizes))]
    # A write through `data` leaves the tensor's count of writes as it is.
    place = tensor.data.as_strided([min(max(sizes), _MARKED_ELEMENTS)], [stride])
    if place.element_size() == 1:
        return place.view(torch.uint8), _BYTE_MARKER
    is_float = place.is_floating_point() or place.is_complex()
    return place, _FLOAT_MARKER if is_float else _INTEGER_MARKER


def is_marked(tensor: Any) -> bool:
    """Whether a tensor has not been set since `to_empty()`. This waits for a GPU's stream."""
    found = _place_of_marker(tensor)
    return found is not None and set(found[0].tolist()) == {found[1]}


def _own_buffers(owner: Any) -> list[Any]:
    keys = vars(owner).get("_non_persistent_buffers_set", ())
    return [owner._buffers[key] for key in keys if key in owner._buffers]


def modules_with_unset_buffers() -> list[Any]:
    """Of those on which `to_empty()` itself was called."""
    found = []
    for key, module in list(_emptied.items()):
        if any(is_marked(each) for owner in module.modules() for each in _own_buffers(owner)):
            found.append(module)
        else:
            _emptied.pop(key, None)
    return found


def _mark(model: Any, recurse: bool) -> None:
    torch = sys.modules["torch"]
    tensors = list(model.parameters(recurse=recurse))
    vars(model)[WATCHED_FLAG] = True
    for owner in model.modules() if recurse else [model]:
        if buffers := _own_buffers(owner):
            tensors += buffers
            vars(owner)[WATCHED_FLAG] = True
            _emptied[id(model)] = model
    with torch.inference_mode():
        places = filter(None, map(_place_of_marker, tensors))
        devices = {place.fill_(marker).device for place, marker in places}
    for device in devices:
        if device.type == "cuda":  # The program may fill the tensors on another stream.
            torch.cuda.current_stream(device).synchronize()


def _hook(module: ModuleType, is_in_use: bool) -> None:
    original = module.Module.to_empty

    @functools.wraps(original)
    def to_empty(self: Any, **options: Any) -> Any:
        result = original(self, **options)
        if not module.torch.compiler.is_compiling() and not is_traced():
            _mark(self, options.get("recurse", True))
        return result

    module.Module.to_empty = to_empty


def watch_to_empty() -> None:
    Patcher({"torch.nn.modules.module": [_hook]}).install()
