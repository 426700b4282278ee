"""Finding the loose tensors that differ between ranks, without waiting for a GPU.

A *loose* tensor is a plain tensor outside modules, optimizers and `PerRank`, such as a counter or
a generator's state. Each rank makes a *fingerprint* of each.
"""

import collections
import ctypes
import math
import zlib
from collections.abc import Collection, Mapping

from .. import _native
from .._frameworks.base import HOST, View

#: Smaller tensors are compared whole, and larger ones by samples from the start, middle and end.
_SMALL_BYTES, _SAMPLE_BYTES = 16 << 10, 1 << 10
#: So many large tensors are sampled under one top-level key, which may hold a model's weights.
_MAX_SAMPLED = 16


def fingerprints_of(
    loose: Mapping[str, View], known: Collection[str], rank: int
) -> dict[str, object]:
    """A small tensor that cannot be read here counts as differing. `known` ones are not read."""
    found: dict[str, object] = {}
    sampled: collections.Counter[str] = collections.Counter()
    for name, view in loose.items():
        size = math.prod(view.shape) * _native.bit_width(view.dtype) // 8
        if name in known:
            found[name] = None
        elif size < _SMALL_BYTES:
            found[name] = _checksum(view, [0], size) if _is_readable(view) else rank
        elif sampled[key := name.partition(".")[0]] < _MAX_SAMPLED and _is_readable(view):
            sampled[key] += 1
            found[name] = _checksum(view, [0, size // 2, size - _SAMPLE_BYTES], _SAMPLE_BYTES)
    return found


def differing_in(everyone: list[dict[str, object]]) -> set[str]:
    """The tensors that all ranks have, but with other fingerprints."""
    return {
        name
        for name, first in everyone[0].items()
        if all(name in each for each in everyone) and any(each[name] != first for each in everyone)
    }


def _is_readable(view: View) -> bool:
    """Whether the tensor is contiguous, and in host memory."""
    if view.ordinal != HOST:
        return False
    step = _native.bit_width(view.dtype) // 8
    for size, stride in zip(reversed(view.shape), reversed(view.strides), strict=True):
        if size > 1 and stride != step:
            return False
        step *= size
    return True


def _checksum(view: View, offsets: list[int], length: int) -> tuple[object, ...]:
    samples = (ctypes.string_at(view.address + at, length) for at in offsets if length)
    return view.dtype, *view.shape, zlib.crc32(b"".join(samples))
