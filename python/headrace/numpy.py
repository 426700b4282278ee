"""A replacement for the loader of safetensors.numpy."""

from typing import Any

from . import _load
from ._arguments import Source, check_backend

__all__ = ["load_file"]


def load_file(filename: Source, *, backend: str = "mmap") -> dict[str, Any]:
    """Loads every tensor. `backend` has no effect."""
    check_backend(backend)
    return dict(_load.load(filename, framework="np"))
