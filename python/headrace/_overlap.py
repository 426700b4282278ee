"""Keeping a save out of the way of PyTorch's training loop: overlapping and pinning ahead."""

import collections
import contextlib
import functools
import math
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from . import _native
from ._errors import Error
from ._frameworks import is_dtensor
from ._frameworks.base import HOST
from ._frameworks.torch import Torch, is_plain, plain_parts
from ._state.adapters import adapter_description, is_peft_model
from ._state.encode import EncodedState
from ._state.kinds import PerRank, fields_of, unwrapped

#: For each GPU, the end of the last overlapped save's copies, until it is known to have passed.
_copied: dict[int, torch.cuda.Event] = {}
_ADAMS = (torch.optim.Adam, torch.optim.AdamW)
_MAX_DEPTH = 6  # of the containers in which a Reservation looks for tensors


@functools.cache
def _side_stream(gpu: int) -> Any:
    """It has a high priority, since its copies wait for the empty kernels between them."""
    return torch.cuda.Stream(gpu, priority=-1)  # type: ignore[no-untyped-call]


def _wait_for_copies(*_: object) -> None:
    for gpu, event in list(_copied.items()):
        if torch.cuda.is_current_stream_capturing():
            return
        if event.query():  # type: ignore[no-untyped-call]
            _copied.pop(gpu, None)
        else:
            torch.cuda.current_stream(gpu).wait_event(event)


@functools.cache
def _hook_before_steps() -> None:
    """The hook is for all optimizers, and stays, since it cannot be removed while a step runs."""
    register_optimizer_step_pre_hook(torch.compiler.disable(_wait_for_copies))  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def overlapping(step: _native.StepRequest, state: EncodedState, stream: object) -> Iterator[None]:
    """Makes the save that starts in this context copy the trained tensors on a side stream."""
    places = [place for place in state.sources.places if place[1] != HOST]
    if len(places) != 1 or places[0][0] is not Torch:
        yield
        return
    gpu = places[0][1]
    side = _side_stream(gpu)

    def follow_caller() -> int:
        with Torch(gpu).on_stream(stream):
            side.wait_stream(torch.cuda.current_stream(gpu))
        return int(side.cuda_stream)

    _hook_before_steps()
    step.overlap(state.trained(), follow_caller)
    # A tensor may be given other memory meanwhile, and its old memory must then stay allocated.
    held = state.sources.held
    held += [each.detach() for each in held if isinstance(each, torch.nn.Parameter)]
    yield
    _copied[gpu] = side.record_event()


class Reservation:
    """Pins the memory for a run's first snapshot in the background.

    The size comes from the state that is restored, and from each optimizer's first step, which is
    when the optimizer's own state comes to exist.
    """

    def __init__(self, request: _native.SaveRequest, ranks: int) -> None:
        self._request = request
        self._ranks = ranks
        self._sizes: dict[tuple[int, int], int] = {}  # by GPU and address
        self._optimizers: set[int] = set()
        _hook_after_steps()
        _reservations.add(self)

    def expect(self, state: Any) -> None:
        """A state with nothing but modules may be restored only to be evaluated."""
        parts = list(_parts_of(state, _MAX_DEPTH))
        if not all(isinstance(each, torch.nn.Module) for each in parts):
            for each in filter(is_peft_model, parts):
                adapter_description(each)  # caches PEFT's slow answer for the first save
            tensors = [tensor for each in parts for tensor in _tensors_of(each)]
            # Adam's two moments are pinned for now, since the first step takes longest.
            fresh = [each for each in parts if isinstance(each, _ADAMS) and not each.state]
            self._add(tensors, [tensor for each in fresh for tensor in _tensors_of(each)] * 2)

    def see_step(self, optimizer: Any) -> None:
        if id(optimizer) not in self._optimizers:
            self._optimizers.add(id(optimizer))
            self._add(_tensors_of(optimizer), [])

    def _add(self, tensors: list[Any], foreseen: list[Any]) -> None:
        """Pins for all the tensors so far, and for as many more as `foreseen` has."""
        self._sizes.update(self._shares_of(tensors))
        totals: collections.Counter[int] = collections.Counter()
        for (gpu, _), size in (*self._sizes.items(), *self._shares_of(foreseen)):
            totals[gpu] += size
        for gpu, size in totals.items():
            arguments = gpu, size, self._request
            threading.Thread(target=_pin, args=arguments, name="headrace-pin", daemon=True).start()

    def _shares_of(self, tensors: list[Any]) -> Iterator[tuple[tuple[int, int], int]]:
        """The GPU and the address of each tensor's memory, with the bytes that this rank saves."""
        for tensor in tensors:
            replicas = self._ranks
            if is_dtensor(tensor):
                pairs = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
                replicas = math.prod(size for size, each in pairs if each.is_replicate())
            for part in plain_parts(tensor):
                if part.is_cuda and is_plain(part):
                    yield (part.get_device(), part.data_ptr()), part.nbytes // replicas


_reservations: weakref.WeakSet[Reservation] = weakref.WeakSet()


def _after_step(optimizer: Any, *_: object) -> None:
    if not torch.compiler.is_compiling():
        for reservation in list(_reservations):
            reservation.see_step(optimizer)


@functools.cache
def _hook_after_steps() -> None:
    register_optimizer_step_post_hook(_after_step)


def _pin(gpu: int, size: int, request: _native.SaveRequest) -> None:
    _side_stream(gpu)  # PyTorch makes its whole pool of streams with the first
    with contextlib.suppress(Error):  # the save meets the same failure, and reports it
        _native.prepare_snapshot(gpu, size, request)


def _parts_of(value: Any, depth: int) -> Iterator[Any]:
    """The tensors, modules and optimizers in a state. It calls no object's `state_dict`."""
    if isinstance(value, torch.Tensor | torch.nn.Module | torch.optim.Optimizer):
        yield unwrapped(value)
    elif depth and isinstance(value, PerRank | Mapping | list | tuple):
        items: Any = fields_of(value) or value
        for each in items.values() if isinstance(items, Mapping) else items:
            yield from _parts_of(each, depth - 1)


def _tensors_of(part: Any) -> list[Any]:
    """Frozen parameters do not count, since a save with `names` leaves those out."""
    if isinstance(part, torch.Tensor):
        return [part]
    if isinstance(part, torch.nn.Module):
        parameters, others = list(part.parameters()), list(part.buffers())
    else:
        parameters = [each for group in part.param_groups for each in group["params"]]
        others = list(_parts_of(part.state, _MAX_DEPTH))
    found = [each for each in parameters if each.requires_grad] + others
    return [each for each in found if not torch.nn.parameter.is_lazy(each)]
