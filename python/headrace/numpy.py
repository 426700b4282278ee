"""Replacements for the functions of safetensors.numpy."""

from collections.abc import Mapping
from typing import Any

from . import _bytes, _load, _save
from ._arguments import Path, Source, check_backend

__all__ = ["load", "load_file", "save", "save_file"]


def load(data: bytes) -> dict[str, Any]:
    """Loads every tensor from the bytes of a file."""
    return _bytes.load(data, "np")


def load_file(filename: Source, *, backend: str = "mmap") -> dict[str, Any]:
    """Loads every tensor. `backend` has no effect."""
    check_backend(backend)
    return dict(_load.load(filename, framework="np"))


def save(tensor_dict: Mapping[str, Any], metadata: Mapping[str, str] | None = None) -> bytes:
    """The bytes of the file that `save_file` would write."""
    return _bytes.save(_save.Sources.of(tensor_dict), metadata)


def save_file(
    tensor_dict: Mapping[str, Any], filename: Path, metadata: Mapping[str, str] | None = None
) -> None:
    _save.save(tensor_dict, filename, metadata=metadata)
