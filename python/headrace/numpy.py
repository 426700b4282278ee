"""Replacements for the file functions of safetensors.numpy."""

from collections.abc import Mapping
from typing import Any

from . import _load, _save
from ._arguments import Path, Source, check_backend

__all__ = ["load_file", "save_file"]


def load_file(filename: Source, *, backend: str = "mmap") -> dict[str, Any]:
    """Loads every tensor. `backend` has no effect."""
    check_backend(backend)
    return dict(_load.load(filename, framework="np"))


def save_file(
    tensor_dict: Mapping[str, Any], filename: Path, metadata: Mapping[str, str] | None = None
) -> None:
    _save.save(tensor_dict, filename, metadata=metadata)
