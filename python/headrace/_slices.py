"""Slices of a model's stored tensors, and reading a list of them one at a time."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from . import _native
from ._frameworks.base import Framework

Box: TypeAlias = tuple[range, ...]  #: The indices in each dimension.
Bounds: TypeAlias = Sequence[tuple[int, int, int]]


class TensorSlice(NamedTuple):
    name: str
    dtype: str  #: The dtype that it is converted to.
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


def from_native(slices: Iterable[tuple[str, str, Bounds]]) -> list[TensorSlice]:
    return [
        TensorSlice(name, dtype, tuple(range(*axis) for axis in box)) for name, dtype, box in slices
    ]


def to_native(slices: Iterable[TensorSlice]) -> list[tuple[str, str, Bounds]]:
    return [
        (name, dtype, [(axis.start, axis.stop, axis.step) for axis in box])
        for name, dtype, box in slices
    ]


def layer_order(name: str) -> list[tuple[str, int]]:
    """Sorts "layers.2" before "layers.10", as transformers does."""
    return [
        ("", int(word)) if re.fullmatch("[0-9]+", word) else (word, 0) for word in name.split(".")
    ]


class SliceReader:
    """Gives slices as a framework's tensors, through the extension's TensorPrefetcher.

    They should be taken in about their order, by any threads. At most `read_ahead` bytes are held
    that nobody has asked for.
    """

    def __init__(
        self,
        model: _native.ModelReader,
        slices: Iterable[TensorSlice],
        read_ahead: int,
        stream: object,
    ) -> None:
        self._prefetcher = model.prefetch(to_native(slices), read_ahead)
        self._stream = stream
        self._requests: dict[Framework, _native.Request] = {}

    def take(self, number: int, adapter: Framework, dtype: str | None = None) -> Any:
        """The slice with that number. A `dtype` of None means the slice's own."""
        if (request := self._requests.get(adapter)) is None:
            adapter.prepare(request := _native.Request(), None)
            request = self._requests.setdefault(adapter, request)
        with adapter.on_stream(self._stream) as handle:
            filled = self._prefetcher.take(number, request, handle, dtype)
        return adapter.adopt(filled)

    def close(self) -> None:
        """Frees what was read ahead."""
        self._prefetcher.close()
