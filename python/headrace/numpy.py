"""A replacement for the loader of safetensors.numpy."""

from ._arguments import Source, check_backend
from ._load import Tensors, load

__all__ = ["load_file"]


def load_file(filename: Source, *, backend: str = "mmap") -> Tensors:
    """Loads every tensor. `backend` has no effect."""
    check_backend(backend)
    return load(filename, framework="np")
