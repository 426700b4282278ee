"""Hooks in transformers. Its `from_pretrained` works without them, through the other hooks."""

import contextlib
import contextvars
import functools
import os
import pathlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

from .._errors import ChecksumError
from .._frameworks.base import HOST
from .packed_names import packed_file, packed_names_of, plain_name_of, rivals_of
from .safe_open import Slice, safe_open, shard_opener

#: Where this is set, it gets each shard index's path, shard paths and weight map.
index_listener: contextvars.ContextVar[
    Callable[[str, Sequence[str], dict[str, str]], None] | None
] = contextvars.ContextVar("index_listener", default=None)


def hook_materialize(original: Callable[..., Any]) -> Callable[..., Any]:
    """transformers reads a tensor to the host and then moves it. Where there is no mapping to
    copy from, the hook does both at once."""

    @functools.wraps(original)
    def materialize(
        tensor: Any, device: Any = None, dtype: Any = None, *more: Any, **options: Any
    ) -> Any:
        if isinstance(tensor, Slice) and tensor.read_as and not more and not options:
            torch = sys.modules["torch"]
            place = torch.device("cpu" if device is None else device)
            if place.type == "cpu":
                return tensor.read_as(HOST, dtype)
            if place.type == "cuda":
                has_index = place.index is not None
                return tensor.read_as(
                    place.index if has_index else torch.cuda.current_device(), dtype
                )
        return original(tensor, device, dtype, *more, **options)

    return materialize


class _UnreadFile:
    """Stands for an open safetensors file, and then for its bytes."""

    def __init__(self, path: str) -> None:
        self.path = path

    def read(self) -> "_UnreadFile":
        return self


def open_for_load_bytes(file: Any, mode: str = "r", *more: Any, **options: Any) -> Any:
    """With `disable_mmap`, transformers gives `open(file, "rb").read()` to safetensors' `load`."""
    path = os.fsdecode(file) if isinstance(file, str | os.PathLike) else ""
    if mode == "rb" and path.endswith(".safetensors"):
        return contextlib.nullcontext(_UnreadFile(path))
    return open(file, mode, *more, **options)


def hook_load_bytes(original: Callable[[bytes], Any]) -> Callable[[Any], Any]:
    @functools.wraps(original)
    def load(data: Any) -> Any:
        if not isinstance(data, _UnreadFile):
            return original(data)
        try:
            file: Any = safe_open(data.path, "pt", backend="pread")
        except Exception as error:
            if isinstance(error, ChecksumError) or shard_opener.get() or packed_file(data.path):
                raise
        else:
            with file:
                return file.get_tensors()
        return original(pathlib.Path(data.path).read_bytes())  # which raises the usual error

    return load


def hook_shard_files(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def get_checkpoint_shard_files(
        name: Any, index_filename: str, *more: Any, **options: Any
    ) -> Any:
        files, metadata = original(name, index_filename, *more, **options)
        if (listener := index_listener.get()) is not None:
            listener(index_filename, files, metadata["weight_map"])
        return files, metadata

    return get_checkpoint_shard_files


def hook_cached_files(original: Callable[..., Any]) -> Callable[..., Any]:
    """Downloads packed files from the hub where the plain ones are missing."""

    @functools.wraps(original)
    def cached_files(path_or_repo_id: Any, filenames: list[str], *more: Any, **options: Any) -> Any:
        def find(names: list[str]) -> Any:
            try:
                return original(path_or_repo_id, names, *more, **options)
            except OSError:
                return None

        def packed() -> list[str] | None:
            if not all(name.endswith(".safetensors") for name in filenames):
                return None
            # Of the rivals, only the index is small enough to download as a test.
            if len(filenames) == 1 and find(rivals_of(filenames[0])[:1]):
                return None
            for names in zip(*map(packed_names_of, filenames), strict=True):
                if found := find(list(names)):
                    return list(map(plain_name_of, found))
            return None

        try:
            return original(path_or_repo_id, filenames, *more, **options) or packed()
        except OSError:
            if files := packed():
                return files
            raise

    return cached_files
