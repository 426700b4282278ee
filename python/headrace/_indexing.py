"""Splits an index into what to read and what to do to the result."""

import operator
from typing import Any

from ._arguments import Bounds, bounds_of
from ._errors import BadIndexError


def split_index(index: Any, name: str, shape: list[int]) -> tuple[list[Bounds], Any]:
    """The slices to read, and an index to apply afterwards, or () if there is none."""
    parts = list(index) if isinstance(index, tuple) else [index]
    if not all(map(_is_basic, parts)):
        return [], index  # lists and masks pick from the whole tensor

    spare = len(shape) - sum(part is not None and part is not Ellipsis for part in parts)
    ellipses = [at for at, part in enumerate(parts) if part is Ellipsis]
    if spare < 0 or len(ellipses) > 1:
        raise BadIndexError(f"tensor {name!r} has shape {shape}, so it cannot take {index!r}")
    if ellipses:
        parts[ellipses[0] : ellipses[0] + 1] = [slice(None)] * spare

    bounds: list[Bounds] = []
    after: list[Any] = []
    for part in parts:
        if part is None:
            after.append(None)
        elif isinstance(part, slice):
            bounds.append(bounds_of(part, name))
            after.append(slice(None))
        else:
            size, at = shape[len(bounds)], operator.index(part)
            if not -size <= at < size:
                raise BadIndexError(f"tensor {name!r} has shape {shape}, so {at} is out of range")
            bounds.append((at % size, at % size + 1, 1))
            after.append(0)
    if all(isinstance(part, slice) for part in after):
        return bounds, ()
    return bounds, (*after, ...)  # with the ellipsis NumPy gives an array, never a scalar


def _is_basic(part: Any) -> bool:
    if part is None or part is Ellipsis or isinstance(part, slice):
        return True
    # An array of one element has __index__ too, but keeps its dimensions.
    is_integer = hasattr(part, "__index__") and getattr(part, "ndim", 0) == 0
    return is_integer and "bool" not in str(getattr(part, "dtype", type(part)))
