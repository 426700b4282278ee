"""The kinds of value that a state may hold, other than tensors.

A node is the JSON value that stands for one value of the state.
"""

import base64
import collections
import dataclasses
import importlib
import math
import pathlib
import re
import sys
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

#: A subclass comes before its base.
MAPPINGS: dict[str, type[Any]] = {
    "ordered_dict": collections.OrderedDict,
    "counter": collections.Counter,
    "default_dict": collections.defaultdict,
    "dict": dict,
}
COLLECTIONS: dict[str, type[Any]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "deque": collections.deque,
}
FACTORIES = {each.__name__: each for each in (dict, float, int, list, set)}
_NEVER_STATEFUL = {
    type(None),
    bool,
    int,
    float,
    str,
    list,
    *MAPPINGS.values(),
    *COLLECTIONS.values(),
}


#: Wrappers whose state is that of the object in one of their attributes.
_WRAPPERS = (
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch.nn.parallel", "DataParallel", "module"),
    ("accelerate.optimizer", "AcceleratedOptimizer", "optimizer"),
    ("accelerate.scheduler", "AcceleratedScheduler", "scheduler"),
)
#: What wrappers put into `named_parameters()`, but not into the paths of a state.
WRAPPER_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_WRAPPER_NAMES = re.compile(rf"({'|'.join(WRAPPER_ATTRIBUTES)})\.")
_NAMESPACES = (("argparse", "Namespace"), ("types", "SimpleNamespace"))
_GENERATORS = (
    ("torch", "Generator"),
    ("random", "Random"),
    ("numpy.random", "Generator"),
    ("numpy.random", "RandomState"),
)
_Value = TypeVar("_Value")


@dataclasses.dataclass
class PerRank(Generic[_Value]):
    """A part of a state that differs between ranks, and so is saved for each of them.

    A restore fills `value` in place, or replaces it if it is immutable.
    """

    value: _Value


def child_path(where: str, key: object) -> str:
    return f"{where}.{key}" if where else str(key)


def without_wrappers(name: str) -> str:
    return _WRAPPER_NAMES.sub("", name)


def split(node: Any) -> tuple[str, Any]:
    """A node's kind and payload."""
    if isinstance(node, dict):
        return next(iter(node.items()), ("", None))
    return ("list" if isinstance(node, list) else "scalar"), node


def new_mapping(node: dict[str, Any], current: Any) -> Any:
    mapping = MAPPINGS[split(node)[0]]()
    if isinstance(mapping, collections.defaultdict):
        mapping.default_factory = getattr(
            current, "default_factory", FACTORIES.get(node["factory"])
        )
    return mapping


def loaded_type(module: str, name: str) -> Any:
    """A type for isinstance, which matches nothing if its module has not been imported."""
    return getattr(sys.modules.get(module), name, ())


def encode_leaf(value: Any) -> Any:
    """The node for a value that holds no others, or NotImplemented for any other value."""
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
    if isinstance(value, loaded_type("jax", "Array")) and str(value.dtype).startswith("key<"):
        random = importlib.import_module("jax.random")
        return {"jax_key": [str(random.key_impl(value)), random.key_data(value).tolist()]}
    return NotImplemented


def _jax_key(payload: list[Any]) -> Any:
    jax = importlib.import_module("jax")
    return jax.random.wrap_key_data(jax.numpy.asarray(payload[1], "uint32"), impl=payload[0])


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
    "jax_key": _jax_key,
    "torch_size": lambda sizes: importlib.import_module("torch").Size(sizes),
    "torch_dtype": _torch_dtype,
    "torch_device": lambda name: importlib.import_module("torch").device(name),
}


def wrapper_types() -> tuple[Any, ...]:
    return tuple(loaded_type(module, name) for module, name, _ in _WRAPPERS)


def unwrapped(value: Any) -> Any:
    """The object inside any wrappers of torch.compile, DDP and accelerate."""
    for module, name, attribute in _WRAPPERS:
        if isinstance(value, loaded_type(module, name)):
            return unwrapped(getattr(value, attribute))
    return value


def is_generator(value: Any) -> bool:
    return any(
        value is sys.modules.get(module, NotImplemented)
        or isinstance(value, loaded_type(module, n))
        for module, n in _GENERATORS
    )


def is_record_type(kind: type) -> bool:
    """Whether its instances are *records*: dataclasses and namespaces."""
    return dataclasses.is_dataclass(kind) or any(
        issubclass(kind, loaded_type(*each)) for each in _NAMESPACES
    )


def fields_of(value: Any) -> dict[str, Any] | None:
    """The attributes of a record. None for any other value."""
    if not is_record_type(type(value)):
        return None
    declared = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    names = [each.name for each in declared if hasattr(value, each.name)]
    return {name: getattr(value, name) for name in names} if declared else dict(vars(value))


def class_name(value: Any) -> str:
    return f"{type(value).__module__}:{type(value).__qualname__}"


def loaded_class(name: str) -> Any:
    """The class with that `class_name`, or `object` if it is not imported. It runs no code."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else object


class Stateful(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def stateful(value: Any) -> Stateful | None:
    """How to get and set the state of a module, an optimizer, a random generator or the like."""
    if type(value) in _NEVER_STATEFUL or isinstance(value, type):
        return None
    # A dict that offers its keys as attributes may answer to any name.
    holder = type(value) if isinstance(value, dict) else value
    for names in (
        ("state_dict", "load_state_dict"),
        ("get_state", "set_state"),
        ("getstate", "setstate"),
    ):
        if all(callable(getattr(holder, name, None)) for name in names):
            return Stateful(*(getattr(value, name) for name in names))
    if isinstance(value, loaded_type("numpy.random", "Generator")):
        bits = value.bit_generator
        return Stateful(lambda: bits.state, lambda state: setattr(bits, "state", state))
    return None
