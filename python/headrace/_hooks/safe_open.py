"""Serves `safetensors.safe_open`, and so `load_file` and `load_model`, which call it."""

import contextlib
import contextvars
import functools
import os
import sys
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

from .. import _native
from .._errors import ChecksumError, Error
from .._frameworks.base import HOST
from . import is_enabled, serving
from .opened import Opened
from .packed_names import packed_file

#: Opens a file, given its name, framework and device. The result is a model that the caller keeps
#: open, and the names of the tensors that the file contributes to it.
OpenShard: TypeAlias = Callable[[Any, str, object], tuple[Opened, Collection[str]]]
#: Where this is set, it opens every file in place of the safetensors package.
shard_opener: contextvars.ContextVar[OpenShard | None] = contextvars.ContextVar(
    "shard_opener", default=None
)

ReadAs: TypeAlias = Callable[[int, Any], Any]

_HOOK = "safetensors"
_PYTORCH = ("pt", "torch", "pytorch")
_OWN_KEY_PREFIX = "headrace."


def hook(original: Any) -> type:
    safe_open.original = (original,)
    return safe_open


class safe_open:
    """Opens a safetensors file, as the package's class of this name does."""

    original: tuple[Any]  # in a tuple, where `replace_everywhere` and method binding leave it alone

    def __new__(cls, filename: Any, framework: Any, device: Any = "cpu", **options: Any) -> Any:
        if not is_enabled():
            return cls.original[0](filename, framework, device, **options)
        if (open_shard := shard_opener.get()) is not None:
            return object.__new__(_EngineFile).open(*open_shard(filename, framework, device))
        try:
            stock = cls.original[0](filename, framework, device, **options)
        except Exception:
            if (packed := packed_file(filename)) is None:
                raise
        else:
            return object.__new__(_PlainFile).open(
                stock, filename, framework, device, options.get("backend", "mmap")
            )
        return object.__new__(_EngineFile).open(Opened(os.path.abspath(packed), framework, device))

    def __enter__(self) -> "safe_open":
        return self


class Slice:
    """A stored tensor, of which indexing reads a slice."""

    def __init__(
        self, stored: Any, read: Callable[[Any], Any], read_as: ReadAs | None = None
    ) -> None:
        self._stored, self._read = stored, read
        #: Reads the whole tensor to a device as a dtype. It is None if the file is mapped.
        self.read_as = read_as

    def get_shape(self) -> Any:
        return self._stored.get_shape()

    def get_dtype(self) -> Any:
        return self._stored.get_dtype()

    def __getitem__(self, index: Any) -> Any:
        return self._read(index)


class _EngineFile(safe_open):
    """A file that only the engine reads: a packed one, or a shard of a model that is open."""

    def open(self, opened: Opened, names: Collection[str] | None = None) -> "_EngineFile":
        self._opened, self._names = opened, names
        return self

    def __exit__(self, *exception: object) -> None:
        if self._names is None:
            self._opened.close()

    def keys(self) -> list[str]:
        return sorted(self.offset_keys())

    def offset_keys(self) -> list[str]:
        return self._opened.file.offset_keys() if self._names is None else list(self._names)

    def metadata(self) -> dict[str, str] | None:
        return self._opened.file.metadata()

    def get_tensor(self, name: str) -> Any:
        return serving.counted(_HOOK, self._opened.file.get_tensor, name)

    def get_tensors(self) -> dict[str, Any]:
        if self._names is None:
            return dict(serving.counted(_HOOK, self._opened.load_all))
        return {name: self.get_tensor(name) for name in self._names}

    def get_slice(self, name: str) -> Slice:
        stored = self._opened.file.get_slice(name)
        return Slice(
            stored,
            functools.partial(serving.counted, _HOOK, stored.__getitem__),
            functools.partial(serving.counted, _HOOK, self._opened.read_as, name),
        )


class _PlainFile(safe_open):
    """A file that the safetensors package has opened.

    The engine reads the tensors that go to a GPU, and a whole file that must not be mapped. The
    others come from the package, usually as views of its lazy mapping, and the engine verifies
    them if the file has checksums.
    """

    def open(
        self, stock: Any, filename: Any, framework: str, device: Any, backend: str
    ) -> "_PlainFile":
        self._stock, path = stock, os.path.abspath(filename)
        self._ordinal = _ordinal_to_serve(device) if framework in _PYTORCH else None
        self._maps = self._ordinal is not None and backend == "mmap"
        # The engine opens the file now, since another file may take its name later.
        self._by_engine: Opened | None = None
        is_left = self._ordinal is None or (self._ordinal == HOST and self._maps)
        self._reason = "arguments" if is_left else "small"
        if self._reason == "small" and serving.is_worth_starting(os.path.getsize(path)):
            self._reason = "error"
            with contextlib.suppress(Error):
                self._by_engine = Opened(
                    path, "pt", "cpu" if self._ordinal == HOST else self._ordinal
                )
                self._reason = "arguments"  # for the calls that the engine does not try
        self._with_checksums: Opened | None = None
        self._verifier: _native.LazyVerifier | None = None
        if any(key.startswith(_OWN_KEY_PREFIX) for key in stock.metadata() or ()):
            adapter = "pt" if framework in _PYTORCH else "np"
            self._with_checksums = self._by_engine or Opened(path, adapter, "cpu")
            self._verifier = self._with_checksums.make_verifier()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stock.__exit__(*exception)
        if (opened := self._by_engine or self._with_checksums) is not None:
            opened.close()
        self._by_engine = self._with_checksums = self._verifier = None

    def keys(self) -> Any:
        return self._stock.keys()

    def offset_keys(self) -> Any:
        return self._stock.offset_keys()

    def metadata(self) -> Any:
        """The user's entries, without Headrace's checksums."""
        return (self._with_checksums.file if self._with_checksums else self._stock).metadata()

    def get_tensor(self, name: str) -> Any:
        if self._by_engine is not None and self._ordinal != HOST:
            tensor = self._read_by_engine(self._by_engine.file.get_tensor, name)
            if tensor is not None:
                return tensor
        tensor = self._stock.get_tensor(name)
        if self._verifier is not None:
            self._verifier.verify(name)
        return self._count(tensor, self._ordinal == HOST)

    def get_tensors(self) -> Any:
        if self._by_engine is not None:
            tensors = self._read_by_engine(self._by_engine.load_all)
            if tensors is not None:
                return tensors
        if self._verifier is not None:
            for name in self._stock.offset_keys():
                self._verifier.verify(name)
        return self._count(self._stock.get_tensors(), self._ordinal == HOST)

    def get_slice(self, name: str) -> Slice:
        """The package slices its mapping. If it then copies to a GPU, the copy is served."""
        stored, verifier = self._stock.get_slice(name), self._verifier
        checked = self._with_checksums and self._with_checksums.file.get_slice(name)

        def read(index: Any) -> Any:
            tensor = stored[index]
            if verifier is not None and verifier.needs(name):
                is_whole = list(tensor.shape) == stored.get_shape()
                if is_whole or not _can_read(checked, index):
                    verifier.verify(name)
            return self._count(tensor, True)

        return Slice(stored, read)

    def _read_by_engine(self, read: Callable[..., Any], *arguments: Any) -> Any:
        """None if the package must do the read."""
        self._reason = "traced" if serving.is_traced() else "error"
        return (
            None if self._reason == "traced" else serving.unless_it_fails(_HOOK, read, *arguments)
        )

    def _count(self, result: Any, is_served_if_mapped: bool) -> Any:
        """Counts what the package has read."""
        if self._maps and is_served_if_mapped:
            _native.count_mapped(_HOOK, serving.size_of(result))
        else:
            _native.count_unserved(self._reason, serving.size_of(result))
        return result


def _ordinal_to_serve(device: object) -> int | None:
    """HOST, a GPU, or None for any other device."""
    if device in (None, "cpu"):
        return HOST
    cuda = sys.modules["torch"].cuda
    if not cuda.is_available():
        return None
    if device == "cuda":  # which the package may take for GPU 0, and not for the current GPU
        return None if cuda.current_device() else 0
    number = str(device).removeprefix("cuda:")
    return int(number) if number.isdecimal() and int(number) < cuda.device_count() else None


def _can_read(checked: Any, index: Any) -> bool:
    """Has the engine read a slice, which verifies just the blocks that hold the slice."""
    try:
        checked[index]
    except ChecksumError:
        raise
    except Error:
        return False
    return True
