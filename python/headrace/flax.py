"""Replacements for the functions of safetensors.flax, which work on JAX arrays."""

from collections.abc import Mapping
from typing import Any

from . import _bytes, _frameworks, _load, _save
from ._arguments import Path, Source, check_backend

__all__ = ["load", "load_file", "save", "save_file"]


def load(data: bytes) -> dict[str, Any]:
    """Loads every tensor from the bytes of a file, to JAX's default device."""
    return _bytes.load(data, "jax")


def load_file(filename: Source, *, backend: str = "mmap") -> dict[str, Any]:
    """Loads every tensor to JAX's default device. `backend` has no effect."""
    check_backend(backend)
    return dict(_load.load(filename, _frameworks.named("jax").usual_device(), framework="jax"))


def save(tensors: Mapping[str, Any], metadata: Mapping[str, str] | None = None) -> bytes:
    """The bytes of the file that `save_file` would write."""
    return _bytes.save(_save.Sources.of(tensors), metadata)


def save_file(
    tensors: Mapping[str, Any], filename: Path, metadata: Mapping[str, str] | None = None
) -> None:
    _save.save(tensors, filename, metadata=metadata)
