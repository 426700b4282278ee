"""Boxes of stored tensors, as the extension's OpenSource names them."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from . import _native

Box: TypeAlias = tuple[range, ...]
Bounds: TypeAlias = Sequence[tuple[int, int, int]]


class Cutout(NamedTuple):
    name: str
    dtype: str  #: That it becomes.
    box: Box

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.box))

    @property
    def bits(self) -> int:
        return _native.bit_width(self.dtype)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.bits // 8


def from_native(cutouts: Iterable[tuple[str, str, Bounds]]) -> list[Cutout]:
    return [
        Cutout(name, dtype, tuple(range(*axis) for axis in box)) for name, dtype, box in cutouts
    ]


def to_native(cutouts: Iterable[Cutout]) -> list[tuple[str, str, Bounds]]:
    return [
        (name, dtype, [(axis.start, axis.stop, axis.step) for axis in box])
        for name, dtype, box in cutouts
    ]
