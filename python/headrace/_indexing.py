"""Splits a Python index of a stored tensor into slices to read and an index into the result."""

import operator
from typing import Any

from ._arguments import Bounds, bounds_of
from ._errors import BadIndexError


def split_index(index: Any, name: str, shape: list[int]) -> tuple[list[Bounds], Any]:
    """The slices to read, and an index to apply afterwards, or () if there is none."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(map(_is_basic, items)):
        return [], index  # lists and masks pick from the whole tensor

    spare = len(shape) - sum(item is not None and item is not Ellipsis for item in items)
    ellipses = [at for at, item in enumerate(items) if item is Ellipsis]
    if spare < 0 or len(ellipses) > 1:
        raise BadIndexError(f"tensor {name!r} has shape {shape}, so it cannot take {index!r}")
    if ellipses:
        items[ellipses[0] : ellipses[0] + 1] = [slice(None)] * spare

    bounds: list[Bounds] = []
    after: list[Any] = []
    for item in items:
        if item is None:
            after.append(None)
        elif isinstance(item, slice):
            bounds.append(bounds_of(item, name))
            after.append(slice(None))
        else:
            size, at = shape[len(bounds)], operator.index(item)
            if not -size <= at < size:
                raise BadIndexError(f"tensor {name!r} has shape {shape}, so {at} is out of range")
            bounds.append((at % size, at % size + 1, 1))
            after.append(0)
    if all(isinstance(item, slice) for item in after):
        return bounds, ()
    return bounds, (*after, ...)  # with the ellipsis NumPy gives an array, never a scalar


def _is_basic(item: Any) -> bool:
    if item is None or item is Ellipsis or isinstance(item, slice):
        return True
    # An array of one element has __index__ too, but keeps its dimensions.
    is_integer = hasattr(item, "__index__") and getattr(item, "ndim", 0) == 0
    return is_integer and "bool" not in str(getattr(item, "dtype", type(item)))
