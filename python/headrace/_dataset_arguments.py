"""Checks the arguments of a Dataset, and converts them for the native extension."""

import numbers
import operator
from collections.abc import Iterable, Mapping, Set
from typing import Any

from . import _native
from ._arguments import Path, Source, count_of, paths_of, size_of, text_of
from ._errors import ArgumentError
from ._frameworks.dtypes import stored_name


def batch_range(batch_size: Any) -> tuple[int, int]:
    if not isinstance(batch_size, tuple | list):
        batch_size = (batch_size, batch_size)
    if len(batch_size) != 2:
        raise ArgumentError(f"batch_size must be a number or (least, most), not {batch_size!r}")
    return count_of(batch_size[0], "batch_size"), count_of(batch_size[1], "batch_size")


def shard_paths(shards: Source | Mapping[Path, float]) -> list[bytes]:
    paths = paths_of(shards)
    # A set's order differs between processes, and all ranks must number the records alike.
    return sorted(paths) if isinstance(shards, Set) else paths


def weights_of(shards: Mapping[Path, float]) -> list[float]:
    if not all(_is_number(weight, numbers.Real) for weight in shards.values()):
        raise ArgumentError(f"each source's weight must be a number; they are {[*shards.values()]}")
    return [float(weight) for weight in shards.values()]


def shape_of(shape: int | Iterable[int], what: str) -> list[int]:
    if isinstance(shape, str | bytes | Mapping | Set):
        raise ArgumentError(f"{what} must be a number or a tuple, not {shape!r}")
    sizes = shape if isinstance(shape, Iterable) else [shape]
    return [count_of(size, f"each size of {what}") for size in sizes]


def set_shuffle(
    options: _native.DatasetOptions, shuffle: object, block: object, window: object
) -> None:
    if isinstance(shuffle, str):
        if shuffle != "full":
            raise ArgumentError(f"shuffle must be True, False or 'full', not {shuffle!r}")
        if block is not None or window is not None:
            raise ArgumentError("shuffle='full' has no blocks or windows, so give no size of them")
        shuffle, block = True, 1
    options.shuffle = flag_of(shuffle, "shuffle")
    if block is not None:
        options.shuffle_block_bytes = size_of(block, "shuffle_block_bytes")
    if window is not None:
        options.shuffle_window_bytes = size_of(window, "shuffle_window_bytes")


def set_documents(options: _native.DatasetOptions, documents: object) -> None:
    if _is_number(documents, numbers.Integral):
        options.documents, options.end_token = True, count_of(documents, "the token of documents")
    elif isinstance(documents, str | list | tuple):
        raise ArgumentError(f"documents must be True, False or one token's id, not {documents!r}")
    else:
        options.documents = flag_of(documents, "documents")


def flag_of(value: Any, what: str) -> bool:
    """Accepts bools, 0, 1, None and NumPy's booleans, but nothing that is merely truthy."""
    plain = value.item() if getattr(value, "shape", None) == () else value
    if plain is None or (isinstance(plain, int) and plain in (0, 1)):
        return bool(plain)
    raise ArgumentError(f"{what} must be True or False, not {value!r}")


def set_cut(
    options: _native.DatasetOptions,
    record_shape: int | Iterable[int] | None,
    stored_dtype: object,
    header: int,
    overlap: int,
    drop_partial: bool,
) -> None:
    header, overlap = count_of(header, "header"), count_of(overlap, "overlap")
    drop_partial = flag_of(drop_partial, "drop_partial")
    if record_shape is None:
        if stored_dtype is not None or header or overlap or drop_partial:
            raise ArgumentError(
                "stored_dtype, header, overlap and drop_partial need a record_shape"
            )
        return
    options.cut(
        shape_of(record_shape, "record_shape"),
        _dtype_name(stored_dtype),
        header,
        overlap,
        drop_partial,
    )


def set_conversions(
    options: _native.DatasetOptions, dtype: object, mean: object, std: object, channel_axis: object
) -> None:
    """Each argument is one value for all fields, or a dict of values by field name."""
    given = (dtype, mean, std, channel_axis)
    names = [
        text_of(name, "a field's name")
        for each in given
        if isinstance(each, Mapping)
        for name in each
    ]
    for name in (None, *names):
        dtype, mean, std, axis = (
            each.get(name) if isinstance(each, Mapping) else each for each in given
        )
        options.convert(
            name,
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


def _is_number(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _floats(values: Any, what: str) -> list[float]:
    if hasattr(values, "flatten"):
        values = values.flatten().tolist()
    if values is None:
        return []
    values = values if isinstance(values, list | tuple) else [values]
    if not values or not all(_is_number(value, numbers.Real) for value in values):
        raise ArgumentError(f"{what} must be a number, or one for each channel; it is {values!r}")
    return [float(value) for value in values]


def _axis(axis: Any) -> int:
    if _is_number(axis, numbers.Integral) and abs(operator.index(axis)) < 2**31:
        return operator.index(axis)
    raise ArgumentError(f"channel_axis must be an axis of a record, not {axis!r}")
