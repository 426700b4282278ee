"""The kinds of value that a state may hold, other than tensors."""

import base64
import collections
import importlib
import math
import pathlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

#: A subclass comes before its base.
MAPPINGS: dict[str, type[Any]] = {
    "ordered_dict": collections.OrderedDict,
    "counter": collections.Counter,
    "dict": dict,
}
COLLECTIONS: dict[str, type[Any]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "deque": collections.deque,
}


def loaded_type(module: str, name: str) -> Any:
    """For isinstance. It matches nothing where the module has not been imported."""
    return getattr(sys.modules.get(module), name, ())


def pack_leaf(value: Any) -> Any:
    """Its node, or NotImplemented."""
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if kind is float:
        return {"float": repr(value)}
    if kind is complex:
        return {"complex": repr(value)}
    if kind in (bytes, bytearray):
        return {kind.__name__: base64.b64encode(value).decode()}
    if isinstance(value, pathlib.PurePath):
        return {"path": str(value)}
    if isinstance(value, loaded_type("numpy", "generic")) and value.dtype.kind in "biufc":
        return {"numpy": [value.dtype.str, value.tobytes().hex()]}
    if isinstance(value, loaded_type("torch", "Size")):
        return {"torch_size": list(value)}
    if isinstance(value, loaded_type("torch", "dtype")):
        return {"torch_dtype": str(value).removeprefix("torch.")}
    if isinstance(value, loaded_type("torch", "device")):
        return {"torch_device": str(value)}
    if isinstance(value, loaded_type("torch.torch_version", "TorchVersion")):
        return str(value)
    return NotImplemented


def _numpy_scalar(payload: list[str]) -> Any:
    dtype, digits = payload
    return importlib.import_module("numpy").frombuffer(bytes.fromhex(digits), dtype)[0]


def _torch_dtype(name: str) -> Any:
    torch = importlib.import_module("torch")
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"PyTorch has no dtype {name!r}")
    return dtype


LEAVES: dict[str, Callable[[Any], Any]] = {
    "scalar": lambda value: value,
    "float": float,
    "complex": complex,
    "bytes": base64.b64decode,
    "bytearray": lambda text: bytearray(base64.b64decode(text)),
    "path": pathlib.Path,
    "numpy": _numpy_scalar,
    "torch_size": lambda sizes: importlib.import_module("torch").Size(sizes),
    "torch_dtype": _torch_dtype,
    "torch_device": lambda name: importlib.import_module("torch").device(name),
}


class Stateful(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def stateful(value: Any) -> Stateful | None:
    """How to get and set the state of a module, an optimizer, a random generator or their like."""
    if isinstance(value, type | dict):
        return None
    for names in (
        ("state_dict", "load_state_dict"),
        ("get_state", "set_state"),
        ("getstate", "setstate"),
    ):
        methods: list[Any] = [getattr(value, name, None) for name in names]
        if all(map(callable, methods)):
            return Stateful(*methods)
    if isinstance(value, loaded_type("numpy.random", "Generator")):
        bits = value.bit_generator
        return Stateful(lambda: bits.state, lambda state: setattr(bits, "state", state))
    return None
