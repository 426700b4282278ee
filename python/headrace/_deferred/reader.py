"""Reads what is copied out of a model's DeferredTensors, and reads ahead what will be.

A copy is cut into *parts*, each a box of the stored tensor. The engine reads a part into a buffer,
and PyTorch copies it from there, so a copy has PyTorch's conversions and order on the stream.

A caller takes the same parts of each layer. So the parts of the next tensors are *guessed* from
the last tensors that were named and shaped like them, and their reads start early.
"""

import collections
import contextlib
import functools
import math
import operator
import re
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import torch

from .. import _native
from .._errors import Error
from .._frameworks.torch import Torch, native_sizes, stored_sizes
from .._slices import Box, TensorSlice, to_native
from .tensor import DeferredTensor, deferred

_PART_BYTES = 16 << 20
_MAX_TENSORS_AHEAD = 512
# The guesses that are open or were wrong stay under this share of the bytes that were used.
_GUESSED_SHARE = 1 / 8
# Pinning is slow and lasts, so a pinned byte takes this much of the budget.
_PINNED_COST = 4
_HOST = torch.device("cpu")


class _Part(NamedTuple):
    box: Box  # in PyTorch's elements
    device: torch.device  # of the buffer
    is_pinned: bool
    bytes: int

    @property
    def cost(self) -> int:
        return self.bytes * (_PINNED_COST if self.is_pinned else 1)


_Key: TypeAlias = tuple[int, _Part]  # with the tensor's number


class _Copy(NamedTuple):
    """A part, and the view of its buffer that a target gets."""

    part: _Part
    target: torch.Tensor
    strides: Sequence[int]
    offset: int


class DeferredReader:
    """Any thread may use the tensors. Buffers take at most `budget` bytes, or else one part.

    `tensors` are whole, in the order in which they will probably be copied. With `device`, buffers
    are there, and otherwise on each target's device.
    """

    def __init__(
        self,
        model: _native.ModelReader,
        tensors: Sequence[TensorSlice],
        budget: int,
        device: torch.device | None = None,
        is_remote: bool = False,
    ) -> None:
        self._model, self._tensors = model, tensors
        self._budget, self._device, self._is_remote = budget, device, is_remote
        self._part_bytes = min(_PART_BYTES, max(budget // 16, 1 << 20))
        # Tensors are alike if their names differ only in the layer's number, or else in any number.
        self._kinds = [
            [(re.sub(r"\.\d+\.", "..", name, count=count), box) for count in (1, 0)]
            for name, _, box in tensors
        ]
        self._lock = threading.Lock()
        self._history: dict[object, list[_Part]] = {}
        self._current = -1  # the tensor of the latest copy
        self._current_parts: list[_Part] = []
        self._guessed = -1  # the last tensor whose parts are among the guesses
        self._guesses: collections.deque[_Key] = collections.deque()
        self._started: dict[_Key, tuple[torch.Tensor, _native.PendingRead]] = {}
        self._held = self._used_bytes = self._started_bytes = 0

    def tensor(self, number: int) -> DeferredTensor:
        stored = self._tensors[number]
        dtype = Torch("cpu").native_dtype(stored.dtype)
        shape = tuple(native_sizes(stored.shape, dtype))
        return deferred(shape, dtype, functools.partial(self._copy, number, shape, dtype.itemsize))

    def drop_guesses(self) -> None:
        with self._lock:
            self._keep(range(0))

    def _copy(
        self,
        number: int,
        shape: Sequence[int],
        width: int,
        target: torch.Tensor,
        view: torch.Tensor,
    ) -> None:
        view = view.expand(target.shape)
        if not view.numel():
            return
        copies = list(self._cut(shape, width, target, view))
        keys = [(number, copy.part) for copy in copies]
        with self._lock:
            self._move_to(number)
            self._current_parts += [copy.part for copy in copies]
            self._used_bytes += sum(copy.part.bytes for copy in copies)
            if keys[0] not in self._started:
                self._guesses.clear()
                self._guessed = number
            ahead = 0
            for at, copy in enumerate(copies):
                self._start(keys[at])
                ahead = max(ahead, at + 1)
                while ahead < len(keys) and self._try_to_start(keys[ahead], self._budget):
                    ahead += 1
                if ahead == len(keys):
                    self._start_guesses()
                self._finish(keys[at], copy, view.dtype)

    def _finish(self, key: _Key, copy: _Copy, dtype: torch.dtype) -> None:
        buffer, read = self._started.pop(key)
        self._held -= copy.part.cost
        read.wait()
        if buffer.is_cuda:  # another stream may have been current when the part was guessed
            buffer.record_stream(torch.cuda.current_stream(buffer.device))
        values = buffer.new_empty(0, dtype=dtype)
        values.set_(buffer.untyped_storage(), copy.offset, copy.target.shape, copy.strides)
        copy.target.copy_(values)

    def _cut(
        self, shape: Sequence[int], width: int, target: torch.Tensor, view: torch.Tensor
    ) -> Iterator[_Copy]:
        box, strides, offset = _locate(shape, width, view, self._is_remote)
        size = math.prod(map(len, box)) * width
        if size > self._part_bytes:
            axis = max(
                range(view.ndim), key=lambda d: view.stride(d) * (view.shape[d] > 1), default=0
            )
            count = -(-size // self._part_bytes)
            views = view.chunk(count, axis) if view.ndim else [view]
            if _locate(shape, width, views[0], self._is_remote)[0] != box:
                for pair in zip(target.chunk(count, axis), views, strict=True):
                    yield from self._cut(shape, width, *pair)
                return
        # The engine would send a GPU the bytes between a slice's rows too, so the host drops them.
        is_tight = size <= min(view.nbytes, self._part_bytes)
        device = (self._device or target.device) if is_tight and _is_one_run(box, shape) else _HOST
        is_pinned = is_tight and device == _HOST and target.is_cuda
        yield _Copy(_Part(box, device, is_pinned, size), target, strides, offset)

    def _move_to(self, number: int) -> None:
        """Learns from the tensors that the caller has left behind."""
        if number == self._current:
            return
        if self._current_parts:
            self._history.update(dict.fromkeys(self._kinds[self._current], self._current_parts))
        skipped = [kinds[0] for kinds in self._kinds[self._current + 1 : number]]
        if self._kinds[number][0] not in skipped:  # or else whole layers are another rank's
            self._history.update({kind: [] for kind in skipped})
        self._keep(range(number, number + _MAX_TENSORS_AHEAD + 1))
        self._current, self._current_parts = number, []

    def _keep(self, numbers: range) -> None:
        for key in [key for key in self._started if key[0] not in numbers]:
            self._started.pop(key)[1].cancel()
            self._held -= key[1].cost

    def _start_guesses(self) -> None:
        last = min(self._current + _MAX_TENSORS_AHEAD, len(self._tensors) - 1)
        while self._guesses or self._guessed < last:
            if not self._guesses:
                known = [kind for kind in self._kinds[self._guessed + 1] if kind in self._history]
                if not known:
                    return
                self._guessed += 1
                self._guesses.extend((self._guessed, part) for part in self._history[known[0]])
                continue
            number, part = key = self._guesses[0]
            is_over = number < self._current or (
                number == self._current and part in self._current_parts
            )
            if not is_over and key not in self._started:
                if self._started_bytes + part.bytes > self._used_bytes * (1 + _GUESSED_SHARE):
                    return
                # A quarter of the budget stays free for a copy that was not guessed.
                if not self._try_to_start(key, self._budget * 3 // 4):
                    return
            self._guesses.popleft()

    def _try_to_start(self, key: _Key, limit: int) -> bool:
        """An early read's error is left for the copy that needs the part, if any does."""
        if self._held + key[1].cost <= limit:
            with contextlib.suppress(Error, torch.cuda.OutOfMemoryError):
                self._start(key)
        return key in self._started

    def _start(self, key: _Key) -> None:
        if key in self._started:
            return
        stored, part = self._tensors[key[0]], key[1]
        dtype = Torch("cpu").native_dtype(stored.dtype)
        buffer = torch.empty(
            tuple(map(len, part.box)), dtype=dtype, device=part.device, pin_memory=part.is_pinned
        )
        starts = stored_sizes([axis.start for axis in part.box], dtype)
        stops = stored_sizes([axis.stop for axis in part.box], dtype)
        slices = to_native([stored._replace(box=tuple(map(range, starts, stops)))])
        request = _native.Request()
        if buffer.is_cuda:
            request.order_after(torch.cuda.current_stream(part.device).cuda_stream)
        self._started[key] = (
            buffer,
            self._model.start_into(slices, [Torch.view(buffer)], request, buffer),
        )
        self._held += part.cost
        self._started_bytes += part.bytes


def _dense_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _is_one_run(box: Box, shape: Sequence[int]) -> bool:
    first = next((axis for axis, indices in enumerate(box) if len(indices) > 1), len(box))
    return tuple(map(len, box[first + 1 :])) == tuple(shape[first + 1 :])


def _locate(
    shape: Sequence[int], width: int, view: torch.Tensor, wants_whole_rows: bool
) -> tuple[Box, Sequence[int], int]:
    """A box of the stored tensor that holds the view, and the view's strides and offset in it.

    With `wants_whole_rows` the box spans the last axis, since each run costs a request.
    """
    strides, own_width = _dense_strides(shape), view.element_size()
    begin = int(view.storage_offset()) * own_width
    axes = list(zip(view.shape, view.stride(), strict=True))

    def index_of(element: int) -> list[int]:
        return [element // stride % size for stride, size in zip(strides, shape, strict=True)]

    if own_width == width:
        corner = index_of(begin // width)
        steps = [index_of(stride if size > 1 else 0) for size, stride in axes]
        box = tuple(
            range(
                at,
                at + 1 + sum((n - 1) * step[d] for (n, _), step in zip(axes, steps, strict=True)),
            )
            for d, at in enumerate(corner)
        )
        if all(indices.stop <= size for indices, size in zip(box, shape, strict=True)):
            offset = 0
            if wants_whole_rows and not _is_one_run(box, shape):
                box, offset = (*box[:-1], range(shape[-1])), corner[-1]
            inner = _dense_strides(list(map(len, box)))
            return box, [sum(map(operator.mul, step, inner)) for step in steps], offset
    # The view does not follow the stored axes, so the box is the whole rows that the view spans.
    if not shape:
        return (), view.stride(), begin // own_width
    end = begin + (1 + sum((size - 1) * stride for size, stride in axes)) * own_width
    row = strides[0] * width
    first = begin // math.lcm(row, own_width) * math.lcm(row, own_width)
    box = range(first // row, -(-end // row)), *map(range, shape[1:])
    return box, view.stride(), (begin - first) // own_width
