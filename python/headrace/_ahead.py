"""Reads ahead of a consumer that takes tensors in about a known order."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import _native
from ._cutouts import Cutout, to_native
from ._frameworks.base import Framework

_BATCH_BYTES = 32 << 20  # small tensors start together, and so share their reads
_LATE = 16  # how far out of order several threads may ask


class Form(NamedTuple):
    """Where a tensor goes, and as what."""

    adapter: Framework
    dtype: str


class _Started(NamedTuple):
    form: Form
    size: int
    filling: _native.Filling
    number: int


class ReadAhead:
    """Holds at most `budget` bytes that nobody has asked for. Any thread may take."""

    def __init__(
        self,
        source: _native.OpenSource,
        cutouts: Sequence[Cutout],
        guess: Callable[[Cutout], Form],
        budget: int,
        stream: object,
    ) -> None:
        self._source, self._cutouts, self._guess = source, cutouts, guess
        self._budget, self._stream = budget, stream
        self._lock = threading.Lock()
        # Finding a plain dict's first key takes time in proportion to the keys removed before it.
        self._started: OrderedDict[int, _Started] = OrderedDict()
        self._held = 0
        self._frontier = 0

    def take(self, place: int, form: Form) -> Any:
        """One that was not read ahead, or not in that form, is read now."""
        with self._lock:
            own = self._pop(place)
            while self._started and (oldest := next(iter(self._started))) < place - _LATE:
                self._pop(oldest)
            if own is None or own.form != form:
                (own,) = self._start([self._cutouts[place]._replace(dtype=form.dtype)], form)
            self._frontier = max(self._frontier, place + 1)
            self._top_up()
        return form.adapter.adopt(own.filling.take(own.number))

    def close(self) -> None:
        with self._lock:
            self._started.clear()
            self._frontier = len(self._cutouts)

    def _pop(self, place: int) -> _Started | None:
        started = self._started.pop(place, None)
        self._held -= started.size if started else 0
        return started

    def _top_up(self) -> None:
        # Waiting for some room keeps the batches large.
        if self._held > self._budget - min(_BATCH_BYTES, self._budget // 4):
            return
        while batch := self._next_batch():
            first, form = self._frontier, self._guess(self._cutouts[self._frontier])
            self._frontier += len(batch)
            self._held += sum(cutout.bytes for cutout in batch)
            self._started.update(enumerate(self._start(batch, form), first))

    def _next_batch(self) -> list[Cutout]:
        batch: list[Cutout] = []
        size, adapter = 0, None
        for place in range(self._frontier, len(self._cutouts)):
            form = self._guess(self._cutouts[place])
            cutout = self._cutouts[place]._replace(dtype=form.dtype)
            if size >= _BATCH_BYTES or adapter not in (None, form.adapter):
                break
            size, adapter = size + cutout.bytes, form.adapter
            if self._held + size > self._budget:
                break
            batch.append(cutout)
        return batch

    def _start(self, batch: list[Cutout], form: Form) -> list[_Started]:
        request = _native.Request()
        form.adapter.prepare(request, None)
        with form.adapter.on_stream(self._stream) as handle:
            request.order_after(handle)
            filling = self._source.start_new(to_native(batch), request)
        return [
            _Started(form._replace(dtype=cutout.dtype), cutout.bytes, filling, number)
            for number, cutout in enumerate(batch)
        ]
