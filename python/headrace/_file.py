import contextlib
import sys
import weakref
from collections.abc import Iterable
from typing import Any, Literal

from . import _native
from ._arguments import Path, Route, native_engine, path_of, text_of
from ._buffers import memory_of
from ._engine import Engine
from ._errors import ArgumentError, Error
from ._frameworks.base import named_stream
from ._outstanding import OutstandingTransfers
from ._report import Report, lazy_report

_MODES = {"r": _native.OpenMode.read, "w": _native.OpenMode.create, "r+": _native.OpenMode.update}


class FileTransfer:
    """A read or write under way. It keeps its buffers alive. Any thread may use it."""

    __slots__ = ("_file", "_native")

    def __init__(self, native: _native.Transfer, file: "File | None") -> None:
        self._native = native
        self._file = file  # None if it succeeded within the call that started it

    @property
    def counts(self) -> list[int]:
        """The bytes that each range moves. A read stops at the end of the file."""
        return self._native.counts()

    def done(self) -> bool:
        return self._native.done()

    def result(self) -> Report:
        """Waits, and returns the report or raises. Either way no byte is still moving."""
        if self._file is not None:
            try:
                self._native.wait()
            finally:
                self._file._outstanding.discard(self._native)
        return lazy_report(self._native)

    def cancel(self) -> None:
        """Stops what has not started, and waits for the rest. `result` then raises."""
        if self._file is not None:
            self._native.cancel()
            self._file._outstanding.discard(self._native)


class Registration:
    """Keeps a buffer registered until it is closed or dropped."""

    def __init__(self, native: _native.Registration) -> None:
        self._native: _native.Registration | None = native

    def close(self) -> None:
        self._native = None

    def __enter__(self) -> "Registration":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class File:
    """An open file. Any number of threads may use it; see docs/files.md.

    A buffer is any contiguous host or GPU memory that offers the buffer protocol, the CUDA array
    interface or DLPack. No byte moves before the work now queued on `stream` has ended; None means
    the buffer's current one. With `ordered`, work that is queued there after a read waits for its
    bytes. `require` sends every byte by that route, or fails.
    """

    def __init__(self, native: _native.File) -> None:
        self._native: _native.File | None = native
        self._outstanding = OutstandingTransfers()
        # For a file that is dropped, or still open at exit. Python prints what this raises.
        weakref.finalize(self, self._outstanding.wait_for_dropped_file)

    @property
    def size(self) -> int:
        return self._opened().size()

    @property
    def closed(self) -> bool:
        return self._native is None

    def read(
        self,
        buffer: Any,
        offset: int = 0,
        *,
        stream: object = None,
        require: Route | None = None,
        ordered: bool = False,
    ) -> FileTransfer:
        """Starts filling the buffer from that offset. It stops short at the end of the file."""
        return self._start(False, [(buffer, offset)], stream, require, ordered)

    def write(
        self, buffer: Any, offset: int = 0, *, stream: object = None, require: Route | None = None
    ) -> FileTransfer:
        return self._start(True, [(buffer, offset)], stream, require)

    def readv(
        self,
        ranges: Iterable[tuple[Any, int]],
        *,
        stream: object = None,
        require: Route | None = None,
        ordered: bool = False,
    ) -> FileTransfer:
        """Reads pairs of a buffer and an offset, in any order. Nearby ones share a read."""
        return self._start(False, _listed(ranges), stream, require, ordered)

    def writev(
        self,
        ranges: Iterable[tuple[Any, int]],
        *,
        stream: object = None,
        require: Route | None = None,
    ) -> FileTransfer:
        """Writes pairs of a buffer and an offset, which must not overlap in the file."""
        return self._start(True, _listed(ranges), stream, require)

    def register_buffer(self, buffer: Any) -> Registration:
        """Lets DMA reach a GPU buffer itself. With no direct path it does nothing."""
        return Registration(self._opened().register(memory_of(buffer, False)))

    def sync(self) -> None:
        """Waits for the transfers, as `close` does, and makes what they wrote durable."""
        native = self._opened()
        self._outstanding.wait_all()
        native.sync()

    def close(self) -> None:
        """Waits for the transfers, and raises the first failure that nobody has seen."""
        self._native = None
        self._outstanding.wait_all()

    def __enter__(self) -> "File":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with contextlib.suppress(*([] if kind is None else [Error])):
            self.close()

    def _opened(self) -> _native.File:
        native = self._native
        if native is None:
            raise ArgumentError("the file is closed")
        return native

    def _start(
        self,
        writes: bool,
        ranges: list[tuple[Any, int]],
        stream: object,
        require: Any,
        ordered: bool = False,
    ) -> FileTransfer:
        handle = stream if stream is None else named_stream(stream)
        route = require if require is None else text_of(require, "require")
        native = self._opened().start(writes, ranges, memory_of, handle, route, bool(ordered))
        if not writes:
            _tell_autograd(ranges)
        return FileTransfer(native, self if self._outstanding.add(native) else None)


def _tell_autograd(ranges: list[tuple[Any, int]]) -> None:
    """Makes a backward pass fail if it needs values that a read overwrites."""
    if torch := sys.modules.get("torch"):
        for buffer, _ in ranges:
            if isinstance(buffer, torch.Tensor) and not buffer.is_inference():
                torch.autograd.graph.increment_version(buffer)


def _listed(ranges: Iterable[tuple[Any, int]]) -> list[tuple[Any, int]]:
    try:
        pairs = iter(ranges)
    except TypeError:
        raise ArgumentError("the ranges must be pairs of a buffer and an offset") from None
    return list(pairs)


def open(
    location: Path, mode: Literal["r", "w", "r+"] = "r", *, engine: Engine | None = None
) -> File:
    """Opens a file to read ("r"), to make or empty ("w"), or to change ("r+")."""
    native_mode = _MODES.get(text_of(mode, "the mode").replace("b", "", 1))
    if native_mode is None:
        raise ArgumentError(f"unknown mode {mode!r}; use 'r', 'w' or 'r+'")
    return File(_native.File(path_of(location), native_mode, native_engine(engine)))
