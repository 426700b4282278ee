import math
from typing import Any

import jax
import numpy

from .._errors import ArgumentError, DeviceError
from .base import HOST, Framework, View, ordinal_of
from .dtypes import stored_name
from .numpy import Numpy, numpy_dtype


class Jax(Framework):
    allocates = False

    def __init__(self, device: Any) -> None:
        if isinstance(device, jax.Device):
            device = device.local_hardware_id if device.platform == "gpu" else device.platform
        ordinal = ordinal_of(device)
        try:
            devices = jax.local_devices(backend="cpu" if ordinal == HOST else "gpu")
        except RuntimeError as error:
            raise DeviceError(f"JAX cannot use that device: {error}") from None
        if ordinal is None:
            default: Any = self.usual_device()
            ordinal = (default if default in devices else devices[0]).local_hardware_id
        self.ordinal = ordinal

    @classmethod
    def usual_device(cls) -> object:
        return next(iter(jax.numpy.empty(0).devices()))

    @classmethod
    def treat_as_dict(cls, subclass: type[dict[str, Any]]) -> None:
        jax.tree_util.register_pytree_with_keys(
            subclass,
            lambda tensors: (
                [(jax.tree_util.DictKey(name), tensors[name]) for name in sorted(tensors)],
                tuple(sorted(tensors)),
            ),
            lambda names, values: subclass(zip(names, values, strict=True)),
        )

    def native_dtype(self, stored: str) -> Any:
        dtype = numpy_dtype(stored, "JAX")
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise ArgumentError("JAX would cut it to 32 bits; turn jax_enable_x64 on")
        return dtype

    def adopt(self, filled: Any) -> Any:
        return jax.dlpack.from_dlpack(filled)

    @classmethod
    def source(cls, tensor: Any) -> tuple[View, object]:
        dtype = stored_name(tensor.dtype)
        try:
            device, *others = tensor.block_until_ready().devices()
            if others or device.platform != "gpu" or tensor.size == 0 or not _is_row_major(tensor):
                return Numpy.source(numpy.asarray(tensor))
            address = tensor.unsafe_buffer_pointer()
        except (AttributeError, RuntimeError, TypeError) as error:
            raise ArgumentError(f"JAX does not give its values: {error}") from None
        shape, width = tensor.shape, tensor.dtype.itemsize
        strides = [width * math.prod(shape[at + 1 :]) for at in range(len(shape))]
        return View(address, dtype, shape, strides, device.local_hardware_id), tensor

    @classmethod
    def in_place_of(cls, old: Any, filled: Any, is_weak: bool) -> Any:
        if is_weak and filled.size and filled.tobytes() == filled.flat[:1].tobytes() * filled.size:
            filled = jax.numpy.full(filled.shape, filled.flat[0].item())
        return jax.device_put(filled, old.sharding if isinstance(old, jax.Array) else None)


def _is_row_major(tensor: Any) -> bool:
    layout = getattr(getattr(tensor, "format", None), "layout", None)
    in_device_memory = tensor.sharding.memory_kind == "device"
    return in_device_memory and getattr(layout, "major_to_minor", None) == tuple(range(tensor.ndim))
