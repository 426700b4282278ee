import contextlib
import importlib
from typing import Any

import numpy

from .._errors import ArgumentError
from .base import HOST, Framework, View, ordinal_of
from .dtypes import COMMON_NAMES, stored_name


class Numpy(Framework):
    def __init__(self, device: object) -> None:
        self.ordinal = HOST
        if device is not None and ordinal_of(device) != HOST:
            raise ArgumentError(f"NumPy arrays are on the host, not on {device!r}")

    def native_dtype(self, stored: str) -> Any:
        return numpy_dtype(stored, "NumPy")

    def allocate(self, dtype: Any, shape: tuple[int, ...]) -> tuple[Any, int]:
        array = numpy.empty(shape, dtype)
        return array, array.ctypes.data

    @classmethod
    def view(cls, tensor: Any) -> View:
        if not tensor.flags.writeable:
            raise ArgumentError("it is read-only")
        return _view(tensor)

    @classmethod
    def source(cls, tensor: Any) -> tuple[View, object]:
        # NumPy imports `ma` at its first use, which a plain array need not wait for.
        if type(tensor) is not numpy.ndarray and isinstance(tensor, numpy.ma.MaskedArray):
            raise ArgumentError("it is a masked array; save its data and its mask apart")
        if not tensor.dtype.isnative:
            tensor = tensor.astype(tensor.dtype.newbyteorder())
        return _view(tensor), tensor


def _view(array: Any) -> View:
    return View(array.ctypes.data, stored_name(array.dtype), array.shape, array.strides, HOST)


def numpy_dtype(stored: str, framework: str) -> Any:
    """NumPy's own dtype, or else the one that ml_dtypes adds, where that is installed."""
    if stored == "F4" or stored not in COMMON_NAMES:
        raise ArgumentError(f"{framework} has no packed dtypes")
    name = COMMON_NAMES[stored]
    with contextlib.suppress(TypeError):
        return numpy.dtype(name)
    with contextlib.suppress(ImportError, AttributeError):
        return numpy.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    raise ArgumentError(f"{framework} has no {name}; install ml_dtypes, or pass dtype='float32'")
