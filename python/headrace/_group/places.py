"""Which slice of a tensor a rank holds, on which device, and the memory for it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .. import _native
from .._arguments import text_of
from .._errors import ArgumentError, MismatchError, OutOfMemoryError
from .._frameworks.torch import Torch, stored_sizes
from .._slices import TensorSlice


def allocate(adapter: Torch, tensor_slice: TensorSlice) -> Any:
    try:
        return adapter.allocate(adapter.native_dtype(tensor_slice.dtype), tensor_slice.shape)[0]
    except MemoryError:
        raise OutOfMemoryError(f"tensor {tensor_slice.name!r} does not fit on its device") from None
    except ArgumentError as error:
        raise ArgumentError(
            f"tensor {tensor_slice.name!r} ({tensor_slice.dtype}) cannot be made: {error}"
        ) from None


def local_shard(
    name: str, whole: Any, stored: list[int] | None
) -> tuple[torch.Tensor, list[slice]]:
    """The memory of this rank's shard of a DTensor, and where that lies in the stored tensor."""
    if stored is not None and stored != (shape := stored_sizes(whole.shape, whole.dtype)):
        raise MismatchError(f"tensor {name!r} has shape {stored}, but its target has {shape}")
    local = whole.detach().to_local()
    try:
        corner = corner_of(whole)
    except ArgumentError as error:
        raise ArgumentError(f"the target {name!r} cannot be filled: {error}") from None
    if corner is None:
        shape = [0, *whole.shape[1:]] if whole.ndim else []
        return local.new_empty(shape), [slice(0, 0)] if shape else []
    sizes = stored_sizes(local.shape, whole.dtype)
    return local, [slice(at, at + size) for at, size in zip(corner, sizes, strict=True)]


def corner_of(whole: Any) -> list[int] | None:
    """The index at which this rank's shard of a DTensor begins, as DCP's planner finds it.

    None if this rank is not in the DTensor's mesh. The result depends only on `whole._spec`.
    """
    from torch.distributed.checkpoint.default_planner import create_default_local_save_plan

    if any(placement.is_partial() for placement in whole.placements):
        raise ArgumentError("it is a partial DTensor")
    chunks = [
        item.tensor_data.chunk
        for item in create_default_local_save_plan({"": whole}, False).items
        if item.tensor_data
    ]
    if not chunks:
        return None
    if len(chunks) > 1 or chunks[0].sizes != whole._local_tensor.shape or _is_interleaved(whole):
        raise ArgumentError(f"its part, by {whole.placements}, is not one box")
    return stored_sizes(chunks[0].offsets, whole.dtype)


def _is_interleaved(whole: Any) -> bool:
    """A strided shard is one box only where later placements take its strides apart, as FSDP2's
    are by tensor parallelism."""
    for at, placement in enumerate(whole.placements):
        left = getattr(placement, "split_factor", 1)
        for size, later in zip(
            whole.device_mesh.shape[at + 1 :], whole.placements[at + 1 :], strict=True
        ):
            if left > 1 and getattr(later, "dim", None) == placement.dim:
                left /= size
        if left != 1:
            return True
    return False


def _own_keys(name: str) -> list[str]:
    return ["", *(name[:at] for at, letter in enumerate(name) if letter == "."), name]


class DeviceMap:
    """A key is a tensor's name, a module's, a glob, or "" for all. The longest that fits counts."""

    def __init__(self, devices: Any) -> None:
        by_key = devices if isinstance(devices, Mapping) else {"": devices}
        self._adapters = {
            text_of(key, "a key of the map of devices"): Torch(device)
            for key, device in by_key.items()
        }
        self._globs = [key for key in self._adapters if set(key) & set("*?[")]

    def place(self, names: Sequence[str]) -> list[Torch]:
        """The device of each tensor. A key that names one of them, or a module, is no glob."""
        literal = {key for name in names for key in _own_keys(name)} if self._globs else set()
        globs = [key for key in self._globs if key not in literal]
        return [self._find(name, globs) for name in names]

    def _find(self, name: str, globs: list[str]) -> Torch:
        if name in self._adapters:
            return self._adapters[name]
        keys = [key for key in _own_keys(name) if key in self._adapters]
        keys += [key for key in globs if _native.matches_glob(key, name)]
        if not keys:
            raise ArgumentError(
                f'the map gives tensor {name!r} no device; the key "" takes the rest'
            )
        return self._adapters[max(keys, key=len)]

    def first_gpu(self) -> torch.device | None:
        ordinals = [each.ordinal for each in self._adapters.values() if each.ordinal >= 0]
        return torch.device("cuda", ordinals[0]) if ordinals else None
