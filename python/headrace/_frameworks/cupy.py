import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import cupy

from .._errors import ArgumentError, DeviceError
from .base import HOST, Framework, View, ordinal_of, stream_handle
from .dtypes import stored_name
from .numpy import numpy_dtype


def _borrow(handle: int) -> Any:
    if not hasattr(cupy.cuda.Stream, "from_external"):  # before CuPy 14
        return cupy.cuda.ExternalStream(handle)
    return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))


class Cupy(Framework):
    def __init__(self, device: object) -> None:
        ordinal = device.id if isinstance(device, cupy.cuda.Device) else ordinal_of(device)
        if ordinal == HOST:
            raise ArgumentError("CuPy arrays are on a GPU; use framework='np' for the host")
        try:
            with cupy.cuda.Device(ordinal) as self._device:  # None is CuPy's current GPU
                self.ordinal = self._device.id
        except cupy.cuda.runtime.CUDARuntimeError as error:
            name = "a GPU" if ordinal is None else f"cuda:{ordinal}"
            raise DeviceError(f"CuPy cannot use {name}: {error}") from None

    @classmethod
    def usual_device(cls) -> object:
        return None

    def native_dtype(self, stored: str) -> Any:
        dtype = numpy_dtype(stored, "CuPy")
        cupy.empty(0, dtype)  # raises for one that NumPy has and CuPy does not
        return dtype

    def allocate(self, dtype: Any, shape: tuple[int, ...]) -> tuple[Any, int]:
        array = cupy.empty(shape, dtype)
        return array, array.data.ptr

    def reusable_bytes(self) -> int:
        return int(cupy.get_default_memory_pool().free_bytes())

    @contextlib.contextmanager
    def on_stream(self, stream: Any) -> Iterator[int]:
        with cupy.cuda.Device(self.ordinal):
            if stream is None:
                stream = cupy.cuda.get_current_stream()
            elif not isinstance(stream, cupy.cuda.Stream):
                stream = _borrow(stream_handle(stream))
            with stream:
                yield stream.ptr

    def synchronize(self) -> None:
        self._device.synchronize()

    @classmethod
    def view(cls, tensor: Any) -> View:
        dtype = stored_name(tensor.dtype)
        return View(tensor.data.ptr, dtype, tensor.shape, tensor.strides, tensor.device.id)
