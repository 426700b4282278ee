"""Finds the adapter for a framework, importing only the one that is asked for."""

import functools
import importlib
import sys

from .._errors import ArgumentError
from .base import Framework

_MODULES = {
    "pt": "torch",
    "torch": "torch",
    "pytorch": "torch",
    "np": "numpy",
    "numpy": "numpy",
    "cupy": "cupy",
    "jax": "jax",
    "flax": "jax",
}
_ARRAY_TYPES = {"torch": "Tensor", "numpy": "ndarray", "cupy": "ndarray", "jax": "Array"}


def named(name: str) -> type[Framework]:
    if not isinstance(name, str) or name not in _MODULES:
        raise ArgumentError(f"unknown framework {name!r}; use 'pt', 'np', 'cupy' or 'jax'")
    return _adapter(_MODULES[name])


def is_tensor(value: object) -> bool:
    return _module_of(value) is not None


def is_dtensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def owning(tensor: object) -> type[Framework]:
    if module := _module_of(tensor):
        return _adapter(module)
    raise ArgumentError(
        f"it is a {type(tensor).__name__}, not a PyTorch, NumPy, CuPy or JAX tensor"
    )


def _module_of(value: object) -> str | None:
    if type(value) in (str, int, float, bool, type(None)):
        return None
    for module, array_type in _ARRAY_TYPES.items():
        if isinstance(value, getattr(sys.modules.get(module), array_type, ())):
            return module
    return None


@functools.cache
def _adapter(module: str) -> type[Framework]:
    try:
        imported = importlib.import_module(f".{module}", __name__)
    except ImportError as error:
        message = f"{module} cannot be imported ({error}); install it, or name another framework"
        raise ArgumentError(message) from error
    adapter: type[Framework] = getattr(imported, module.capitalize())
    return adapter
