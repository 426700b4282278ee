"""Tensors that are stored as other tensors: complex128, and PyTorch's wrapper subclasses."""

import sys
from typing import Any

from .kinds import loaded_type


def is_subclass(tensor: Any) -> bool:
    return hasattr(type(tensor), "__tensor_flatten__")


def is_complex128(tensor: Any) -> bool:
    return getattr(getattr(tensor, "dtype", None), "itemsize", 0) == 16 and "complex" in str(
        tensor.dtype
    )


def as_real(tensor: Any) -> Any:
    """A view of a complex128 tensor as float64, with a last dimension of 2. JAX makes a copy."""
    if isinstance(tensor, loaded_type("torch", "Tensor")):
        return sys.modules["torch"].view_as_real(tensor.detach().resolve_conj())
    return tensor[..., None].view(tensor.real.dtype)


def as_complex(pairs: Any) -> Any:
    if isinstance(pairs, loaded_type("torch", "Tensor")):
        return sys.modules["torch"].view_as_complex(pairs)
    return pairs.view("complex128")[..., 0]
