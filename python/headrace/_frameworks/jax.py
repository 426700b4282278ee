from typing import Any

import jax

from .._errors import ArgumentError, DeviceError
from .base import HOST, Framework, ordinal_of
from .numpy import numpy_dtype


class Jax(Framework):
    allocates = False

    def __init__(self, device: Any) -> None:
        if isinstance(device, jax.Device):
            device = device.local_hardware_id if device.platform == "gpu" else device.platform
        self.ordinal = ordinal_of(device)
        try:
            jax.local_devices(backend="cpu" if self.ordinal == HOST else "gpu")
        except RuntimeError as error:
            raise DeviceError(f"JAX cannot use that device: {error}") from None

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
