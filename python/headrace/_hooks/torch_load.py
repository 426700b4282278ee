"""Serves the storages of `torch.load`, which keeps its own arguments, unpickler and rules.

For each storage, torch.load asks its zip reader for the bytes, and then has a function move them to
their device. The hooked reader gives a placeholder on the meta device. The hooked function knows
the device, and so replaces the placeholder with a storage that the engine has read straight there.
"""

import functools
import io
import os
import re
import sys
import threading
from collections.abc import Callable
from typing import Any

from .. import _native
from .._errors import FormatError
from .._frameworks.base import HOST
from .._report import report_from
from .._slices import SliceReader, TensorSlice
from . import copies, serving
from .packed_names import packed_file, plain_name_of

_HOOK = "torch_load"
_READ_AHEAD = 512 << 20
# PyTorch reads a smaller storage into host memory sooner than the engine does.
_MIN_HOST_BYTES = 1 << 20

_thread = threading.local()  # `reader` is the zip reader that this thread has opened last


class _Storages:
    """The engine's view of a zip file: its plainly stored members, in the order of their use."""

    def __init__(self, path: bytes) -> None:
        members = _native.zip_members(path, _native.Request())
        names = [name for name, (_, size) in members.items() if name.startswith("data/") and size]
        names.sort(key=lambda name: (len(name), name))
        self._numbers = {(name, members[name][1]): at for at, name in enumerate(names)}
        entries = [(name, "U8", [size], 0, members[name][0], [1]) for name, size in self._numbers]
        self._model = _native.ModelReader.from_index([path], entries, None, _native.Request())
        slices = [TensorSlice(name, "U8", (range(size),)) for name, size in self._numbers]
        self._reader = SliceReader(self._model, slices, _READ_AHEAD, None)

    def read(self, name: str, size: int, ordinal: int) -> Any:
        """None if the member is compressed, or does not have that size."""
        if (number := self._numbers.get((name, size))) is None:
            _native.count_unserved("file", size)
            return None
        return self._reader.take(number, serving.adapter_for(ordinal))

    def close(self) -> None:
        self._reader.close()
        serving.record(report_from(self._model.report()))


def hook_opening(original: Any) -> type:
    torch = sys.modules["torch"]

    class Reader(torch._C.PyTorchFileReader):  # type: ignore[misc, name-defined]
        def __init__(self, file: Any) -> None:
            self.path = _path_of(file)
            super().__init__(file)
            self.reason: str | None = None  #: Why the engine reads none of the storages.
            self.is_loading = False  #: Other users of the reader get real storages.
            self.asked: tuple[str, int] | None = None  #: What the last placeholder stands for.
            self.storages: _Storages | None = None

        def start_loading(self) -> None:
            self.is_loading = True
            order = self.get_record("byteorder") if self.has_record("byteorder") else None
            if order is None and "BIG" in str(torch.serialization.get_default_load_endianness()):
                order = b"big"
            if self.path is None or order not in (None, b"little"):
                self.reason = "file"
            elif serving.is_traced():
                self.reason = "traced"
            elif not serving.is_worth_starting(os.path.getsize(self.path)):
                self.reason = "small"

        def get_storage_from_record(self, name: str, size: int, kind: Any) -> Any:
            if self.is_loading and self.reason is None:
                self.asked = name, size
                return torch.empty(size, dtype=torch.uint8, device="meta")
            return super().get_storage_from_record(name, size, kind)

        def read_asked(self, ordinal: int) -> Any:
            """The storage on that device, or else on the host as PyTorch reads it."""
            assert self.asked is not None
            (name, size), self.asked, tensor = self.asked, None, None
            if size < (_MIN_HOST_BYTES if ordinal == HOST else 1):
                _native.count_unserved("small", size)
            else:
                tensor = serving.unless_it_fails(_HOOK, self._read, name, size, ordinal)
            if tensor is None:
                tensor = super().get_storage_from_record(name, size, torch.UntypedStorage)
            return tensor.untyped_storage()

        def _read(self, name: str, size: int, ordinal: int) -> Any:
            if self.storages is None:
                self.reason = "error"  # unless the file opens, so that it is tried only once
                self.storages = _Storages(self.path or b"")
                self.reason = None
            return self.storages.read(name, size, ordinal)

    class Opener(original):  # type: ignore[misc]
        def __init__(self, name_or_buffer: Any) -> None:
            self.file_like = Reader(name_or_buffer)

        def __enter__(self) -> Reader:
            self._outer, _thread.reader = getattr(_thread, "reader", None), self.file_like
            return self.file_like

        def __exit__(self, *exception: object) -> None:
            _thread.reader, self.file_like.is_loading = self._outer, False
            if self.file_like.storages is not None:
                self.file_like.storages.close()

    return Opener


def hook_restoring(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(original)
    def get_restore_location(map_location: Any) -> Any:
        restore, reader = original(map_location), getattr(_thread, "reader", None)
        if reader is None or reader.is_loading:
            _native.count_unserved("file", 0)  # the format from before PyTorch 1.6
            return restore
        reader.start_loading()
        ordinal_for = functools.cache(functools.partial(_ordinal_for, map_location))

        def restore_location(storage: Any, location: str) -> Any:
            ordinal = ordinal_for(location)
            if reader.asked is not None:
                storage = reader.read_asked(ordinal)
            elif reader.reason is not None:
                _native.count_unserved(reader.reason, storage.nbytes())
            else:
                _native.count_mapped(_HOOK, storage.nbytes())  # the caller passed mmap=True
            return restore(_moved(storage, ordinal), location)

        return restore_location

    return get_restore_location


def hook_zip_test(original: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """PyTorch would take a packed file for a pickle, and advise turning `weights_only` off."""

    @functools.wraps(original)
    def is_zipfile(file: Any) -> bool:
        if original(file):
            return True
        if (path := _path_of(file)) and packed_file(os.fsdecode(path)):
            name = os.fsdecode(os.readlink(path))
            advice = "use headrace.load"
            if packed_file(plain := plain_name_of(name)) == name:
                advice += f", or give the name that it stands in for, {plain!r}"
            raise FormatError(f"{name!r} is a packed file, which torch.load cannot read; {advice}")
        return False

    return is_zipfile


def _path_of(file: Any) -> bytes | None:
    """A path to the file that is open. None for any other stream, even if it has a descriptor."""
    if type(file).__module__ == "fsspec.implementations.local":  # as Lightning opens a checkpoint
        file = file.f
    raw = file.raw if type(file) is io.BufferedReader else file
    if type(raw) is not io.FileIO or not file.seekable() or file.tell() != 0:
        return None
    return b"/proc/self/fd/%d" % raw.fileno()


def _ordinal_for(map_location: Any, location: str) -> int:
    """The GPU to which PyTorch would move a storage that was saved from `location`, or HOST."""
    cuda = sys.modules["torch"].cuda
    if isinstance(map_location, dict):
        location = map_location.get(location, location)
    elif map_location is not None:
        location = "cpu" if callable(map_location) else str(map_location)
    found = re.fullmatch("cuda(?::([0-9]+))?", location) if isinstance(location, str) else None
    if found is None or not cuda.is_available():
        return HOST
    ordinal: int = int(found[1]) if found[1] else cuda.current_device()
    return ordinal if ordinal < cuda.device_count() else HOST


def _moved(storage: Any, ordinal: int) -> Any:
    """Moves a large host storage to its GPU as a tensor, since only those copies are served."""
    if ordinal == HOST or storage.device.type != "cpu" or storage.nbytes() < copies.MIN_BYTES:
        return storage
    torch = sys.modules["torch"]
    return (
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).to(ordinal).untyped_storage()
    )
