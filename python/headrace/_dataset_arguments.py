"""Checks the arguments of a Dataset, and puts them in the extension's terms."""

import numbers
import operator
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from . import _native
from ._arguments import count_of, text_of
from ._errors import ArgumentError
from ._frameworks.dtypes import stored_name


def batch_range(batch_size: Any) -> tuple[int, int]:
    if not isinstance(batch_size, tuple | list):
        batch_size = (batch_size, batch_size)
    if len(batch_size) != 2:
        raise ArgumentError(f"batch_size must be a number or (least, most), not {batch_size!r}")
    return count_of(batch_size[0], "batch_size"), count_of(batch_size[1], "batch_size")


def place_in_world(rank: int | None, world_size: int | None) -> tuple[int, int]:
    distributed: Any = sys.modules.get("torch.distributed")
    is_joined = distributed and distributed.is_available() and distributed.is_initialized()
    own_rank, own_size = (
        (distributed.get_rank(), distributed.get_world_size()) if is_joined else (0, 1)
    )
    size = own_size if world_size is None else count_of(world_size, "world_size")
    if rank is not None:
        return count_of(rank, "rank"), size
    if size > 1 and size != own_size:
        raise ArgumentError(f"give a rank, as world_size {size} is not torch.distributed's")
    return (own_rank if size > 1 else 0), size


def set_cut(
    options: _native.DatasetOptions,
    record_shape: int | Iterable[int] | None,
    stored_dtype: object,
    header: int,
    overlap: int,
    drop_partial: bool,
) -> None:
    if record_shape is None:
        if stored_dtype is not None or header or overlap or drop_partial:
            raise ArgumentError(
                "stored_dtype, header, overlap and drop_partial need a record_shape"
            )
        return
    sizes = record_shape if isinstance(record_shape, Iterable) else [record_shape]
    options.cut(
        [count_of(size, "each size of record_shape") for size in sizes],
        _dtype_name(stored_dtype),
        count_of(header, "header"),
        count_of(overlap, "overlap"),
        bool(drop_partial),
    )


def set_conversions(
    options: _native.DatasetOptions, dtype: object, mean: object, std: object, channel_axis: object
) -> None:
    """Each is one value, or maps fields' names to values. One value goes with every named field."""
    given = (dtype, mean, std, channel_axis)
    names = [name for each in given if isinstance(each, Mapping) for name in each]
    for name in (None, *names):
        dtype, mean, std, axis = (
            each.get(name) if isinstance(each, Mapping) else each for each in given
        )
        options.convert(
            None if name is None else text_of(name, "a field's name"),
            _dtype_name(dtype),
            _floats(mean, "mean"),
            _floats(std, "std"),
            None if axis is None else _axis(axis),
        )


def state_of(state: object) -> dict[str, int]:
    if not isinstance(state, Mapping):
        raise ArgumentError(f"the state must be a dict, not a {type(state).__name__}")
    return {
        text_of(key, "a key of the state"): count_of(value, f"the state's {key!r}")
        for key, value in state.items()
    }


def _dtype_name(dtype: object) -> str | None:
    return None if dtype is None else stored_name(dtype)


def _floats(values: Any, what: str) -> list[float]:
    if hasattr(values, "flatten"):
        values = values.flatten().tolist()
    if values is None:
        return []
    values = values if isinstance(values, list | tuple) else [values]
    if not values or not all(isinstance(value, numbers.Real) for value in values):
        raise ArgumentError(f"{what} must be a number, or one for each channel; it is {values!r}")
    return [float(value) for value in values]


def _axis(axis: Any) -> int:
    if isinstance(axis, numbers.Integral) and abs(operator.index(axis)) < 2**31:
        return operator.index(axis)
    raise ArgumentError(f"channel_axis must be an axis of a record, not {axis!r}")
