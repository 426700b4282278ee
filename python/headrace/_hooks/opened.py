"""A model or a file that the engine has opened for a hook."""

import functools
import threading
from typing import Any

from .. import _native
from .._arguments import Source
from .._frameworks.dtypes import can_fill, stored_name
from .._load import read_with
from .._progress import Job
from .._report import Report
from .._safe_open import safe_open
from .._slices import SliceReader, TensorSlice, from_native, layer_order
from . import serving

_READ_AHEAD = 256 << 20


class Opened:
    """The arguments are those of `headrace.safe_open`. Any number of threads may use it."""

    def __init__(self, source: Source, framework: Any, device: object, **options: Any) -> None:
        self._is_recorded = True
        self.file = safe_open(source, framework, device, **options)
        self._source, self._stream = source, options.get("stream")
        self._lock = threading.Lock()
        self._in_layer_order: tuple[dict[str, int], SliceReader] | None = None
        self._is_recorded = False

    def __del__(self) -> None:
        self._record()

    @property
    def model(self) -> _native.ModelReader:
        return _native.model_of(self.file._reader())

    @functools.cached_property
    def tensors(self) -> dict[str, TensorSlice]:
        """In file order."""
        return {each.name: each for each in from_native(self.model.select(_native.Request()))}

    def make_verifier(self) -> _native.LazyVerifier | None:
        """None unless the file has checksums."""
        return _native.LazyVerifier(self.model) if self.file.report.verified else None

    def load_all(self) -> dict[str, Any]:
        """Every tensor, in file order."""
        adapter = self.file._adapter
        request = _native.Request()
        adapter.prepare(request, None)
        with Job("load", self._source):  # `close` logs it
            tensors = read_with(self.model.load, request, adapter, self._stream)
        return {name: tensors[name] for name in self.file.offset_keys()}

    def read_as(self, name: str, ordinal: int, dtype: Any) -> Any:
        """Reads a tensor to a device, for a caller that goes through a model layer by layer.

        The result is that of PyTorch's `to(dtype)` on the host, followed by a copy to the device.
        """
        numbers, reader = self._reader_in_layer_order()
        adapter, stored = serving.adapter_for(ordinal), self.tensors[name].dtype
        own = adapter.native_dtype(stored)
        if dtype in (None, own):
            return reader.take(numbers[name], adapter)
        if serving.converts_like_torch(own, dtype) and can_fill(stored_name(dtype), stored):
            converted = reader.take(numbers[name], adapter, stored_name(dtype))
            if not serving.has_nan(converted):
                return converted
        return self.file.get_slice(name)[...].to(adapter.device, dtype)

    def _reader_in_layer_order(self) -> tuple[dict[str, int], SliceReader]:
        with self._lock:
            if self._in_layer_order is None:
                names = sorted(self.tensors, key=layer_order)
                slices = [self.tensors[name] for name in names]
                reader = SliceReader(self.model, slices, _READ_AHEAD, self._stream)
                self._in_layer_order = {name: at for at, name in enumerate(names)}, reader
            return self._in_layer_order

    def close(self) -> Report:
        """Frees what was read ahead. Slices of the file can still be read."""
        if self._in_layer_order is not None:
            self._in_layer_order[1].close()
            self._in_layer_order = None
        self.file.__exit__()
        self._record()
        return self.file.report

    def _record(self) -> None:
        if not self._is_recorded and (report := self.file.report).bytes:
            serving.record(report)
        self._is_recorded = True
