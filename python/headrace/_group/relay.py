"""Runs a group's plan on one rank: it reads its tasks, and exchanges boxes with the others."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from .. import _native
from .._frameworks.base import order_after_streams
from .._frameworks.torch import Torch
from .._progress import current_job
from .._slices import Box, TensorSlice, to_native
from .collectives import Collectives
from .places import allocate
from .plan import ReadTask, index_within

_ROUNDS_AHEAD = 3
_VOTE_INTERVAL_MS = 500  # the longest that a slow read delays hearing of another rank's failure
_ALIGNMENT = 16
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Target(NamedTuple):
    """A tensor, and the box of the stored tensor that it holds."""

    tensor: torch.Tensor
    box: Box

    def view_of(self, box: Box) -> torch.Tensor:
        return self.tensor if box == self.box else self.tensor[index_within(box, self.box)]


class _Round(NamedTuple):
    tasks: list[ReadTask]
    buffers: list[Target | None]  #: By task. Set where this rank reads for others.
    reads: list[_native.PendingRead]

    def wait(self, milliseconds: int) -> bool:
        """Whether the reads have ended within about that time. Raises if one has failed."""
        ended = [read for read in self.reads if read.ends_within(milliseconds // len(self.reads))]
        for read in ended:
            read.wait()
        return len(ended) == len(self.reads)


class _ExchangeBuffer:
    """The boxes to send to each rank, or to receive from each, end to end."""

    def __init__(
        self, by_rank: Sequence[Sequence[TensorSlice]], buffer_device: torch.device
    ) -> None:
        padded = [
            [-(-each.bytes // _ALIGNMENT) * _ALIGNMENT for each in boxes] for boxes in by_rank
        ]
        self.sizes = list(map(sum, padded))
        self.bytes = allocate(
            Torch(buffer_device), TensorSlice("(relayed)", "U8", (range(sum(self.sizes)),))
        )
        self._slices = list(itertools.chain(*by_rank))
        self._starts = list(itertools.accumulate(itertools.chain(*padded), initial=0))

    def __iter__(self) -> Iterator[tuple[TensorSlice, torch.Tensor]]:
        for tensor_slice, at in zip(self._slices, self._starts, strict=False):
            words = self.bytes[at : at + tensor_slice.bytes].view(_WORDS[tensor_slice.bits // 8])
            yield tensor_slice, words.view(tensor_slice.shape)


class Relay:
    def __init__(
        self,
        source: _native.ModelReader,
        targets: Mapping[str, Target],
        collectives: Collectives,
        stream: object,
    ) -> None:
        self._source, self._targets = source, targets
        self._collectives, self._stream = collectives, stream
        self._started: collections.deque[_Round] = collections.deque()
        #: Bytes that came from other ranks, or were sliced from rows read for several ranks.
        self.relayed_bytes = 0
        #: Counts the reads of which this rank keeps only a slice. The source counts the others.
        self.sliced_reads = _native.ReportBuilder()

    def run(self, rounds: Iterable[list[ReadTask]]) -> None:
        collectives, left = self._collectives, iter(rounds)
        try:
            while True:
                with collectives.attempt():
                    for tasks in itertools.islice(left, _ROUNDS_AHEAD - len(self._started)):
                        self._started.append(self._start(tasks))
                if not self._started:
                    break
                self._finish(self._started[0])
                self._started.popleft()
            with collectives.attempt():
                for device in {each.tensor.device for each in self._targets.values()}:
                    if device.type == "cuda" and collectives.size > 1:
                        torch.cuda.current_stream(device).synchronize()
            collectives.are_ready(True)
        except BaseException:
            # A traceback may keep the round, and nothing must be written once this has raised.
            for each in self._started:
                for read in each.reads:
                    read.cancel()
            raise

    def _start(self, tasks: list[ReadTask]) -> _Round:
        rank, adapter = self._collectives.rank, Torch(self._collectives.buffer_device)
        buffers: list[Target | None] = [None] * len(tasks)
        kept: list[tuple[TensorSlice, torch.Tensor]] = []
        sliced: list[tuple[TensorSlice, torch.Tensor]] = []
        for number, task in enumerate(tasks):
            if task.reader != rank:
                continue
            name, _, box = task.tensor_slice
            if task.is_private:
                tensor = self._targets[name].view_of(box)
            else:
                tensor = allocate(adapter, task.tensor_slice)
                buffers[number] = Target(tensor, box)
            keeps_all = rank in task.receivers.get(box, ())
            (kept if keeps_all else sliced).append((task.tensor_slice, tensor))
        reads = [self._start_read(kept, None)]
        try:
            if sliced:
                reads.append(self._start_read(sliced, self.sliced_reads))
        except BaseException:
            reads[0].cancel()
            raise
        return _Round(tasks, buffers, reads)

    def _start_read(
        self,
        items: list[tuple[TensorSlice, torch.Tensor]],
        report_builder: _native.ReportBuilder | None,
    ) -> _native.PendingRead:
        slices = to_native(tensor_slice for tensor_slice, _ in items)
        views, request = [Torch.view(tensor) for _, tensor in items], _native.Request()
        order_after_streams(request, {(Torch, view.ordinal) for view in views}, self._stream)
        return self._source.start_into(slices, views, request, items, report_builder)

    def _finish(self, round_: _Round) -> None:
        collectives = self._collectives
        exchange: tuple[_ExchangeBuffer, _ExchangeBuffer] | None = None
        while True:
            with collectives.attempt():
                current_job().update()
                if exchange is None and round_.wait(_VOTE_INTERVAL_MS):
                    exchange = self._prepare_exchange(round_)
                # A later round may have failed, while another rank holds this one up.
                for each in self._started:
                    each.wait(0)
            if collectives.are_ready(exchange is not None) and exchange is not None:
                break
        if all(task.is_private for task in round_.tasks):
            return
        incoming, outgoing = exchange
        collectives.exchange(incoming.bytes, incoming.sizes, outgoing.bytes, outgoing.sizes)
        with collectives.attempt():
            for tensor_slice, words in incoming:
                _copy(self._targets[tensor_slice.name].view_of(tensor_slice.box), words)
                self.relayed_bytes += tensor_slice.bytes

    def _prepare_exchange(self, round_: _Round) -> tuple[_ExchangeBuffer, _ExchangeBuffer]:
        """The buffers to receive and to send. This rank's own boxes go to their targets now."""
        collectives = self._collectives
        receives: list[list[TensorSlice]] = [[] for _ in range(collectives.size)]
        sends: list[list[TensorSlice]] = [[] for _ in range(collectives.size)]
        sources: list[list[torch.Tensor]] = [[] for _ in range(collectives.size)]
        for task, buffer in zip(round_.tasks, round_.buffers, strict=True):
            for box, ranks in () if task.is_private else task.receivers.items():
                tensor_slice = task.tensor_slice._replace(box=box)
                if buffer is None:
                    receives[task.reader] += [tensor_slice] * (collectives.rank in ranks)
                    continue
                for rank in ranks:
                    if rank == collectives.rank:
                        _copy(self._targets[tensor_slice.name].view_of(box), buffer.view_of(box))
                        if box != buffer.box:
                            self.relayed_bytes += tensor_slice.bytes
                    else:
                        sends[rank].append(tensor_slice)
                        sources[rank].append(buffer.view_of(box))
        outgoing = _ExchangeBuffer(sends, collectives.buffer_device)
        for (_, words), source in zip(outgoing, itertools.chain(*sources), strict=True):
            _copy(words, source)
        return _ExchangeBuffer(receives, collectives.buffer_device), outgoing


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copies as integers, which keeps every bit."""
    words = _WORDS[target.element_size()]
    with torch.inference_mode():
        target.view(words).copy_(source.view(words))
