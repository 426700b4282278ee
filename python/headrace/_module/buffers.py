"""Non-persistent buffers, such as a rotary embedding's `inv_freq`.

No file holds them, and a module that was built on the meta device has no values for them, not even
after `to_empty()`. A transformers model can compute them again.
"""

import contextlib
import sys
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from .._errors import MismatchError
from .._frameworks.torch import is_plain
from .emptied import WATCHED_FLAG, is_marked
from .evidence import (
    Weights,
    decays_to_zero,
    has_no_history,
    holds_garbage,
    is_blank,
    is_constant,
    is_uninitialized,
    is_unordered,
    is_unwritten,
)

#: An attribute of each module whose buffers Headrace has computed. A deep copy keeps it.
COMPUTED_FLAG = "_headrace_computed_buffers"


class Buffer(NamedTuple):
    name: str  #: In the whole model.
    owner: nn.Module
    key: str  #: In its owner.
    tensor: torch.Tensor
    is_unset: bool  #: Whether it is known to have no values.
    is_watched: bool  #: Whether it is known to have values otherwise.


def is_transformers_model(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return isinstance(module, getattr(modeling, "PreTrainedModel", ()))


def missing_values(model: nn.Module, is_meta: bool) -> list[tuple[Buffer, torch.Tensor]]:
    """The buffers that lack their values, each with those values on the host. Changes nothing.

    Raises for buffers that lack values and cannot be computed. Buffers on the meta device count
    only with `is_meta`, which says that the load gives the model its memory.
    """
    buffers = [each for each in _non_persistent(model) if is_meta or not each.tensor.is_meta]
    buffers = [each for each in buffers if each.is_unset or not each.is_watched]
    if not buffers:
        return []
    is_empty = not is_meta and is_uninitialized(model)
    can_compute = any(map(is_transformers_model, model.modules()))

    weights = Weights(model)

    def was_initialized(buffer: Buffer) -> bool:
        # transformers flags each module that it initializes, and skips that on the meta device.
        is_flagged = vars(buffer.owner).keys() & {"_is_hf_initialized", COMPUTED_FLAG}
        return bool(is_flagged) and not weights.are_mostly_blank

    def is_suspect(buffer: Buffer) -> bool:
        tensor = buffer.tensor
        if buffer.is_unset:
            return True
        if (is_empty and is_unwritten(tensor)) or holds_garbage(tensor):
            return True
        # `to_empty()` on weights that had memory keeps their counts of writes.
        if is_unwritten(tensor) and weights.are_mostly_blank:
            return True
        is_doubtful = is_empty and (has_no_history(tensor) or is_constant(tensor))
        return is_doubtful and not was_initialized(buffer)

    def lacks_values(buffer: Buffer) -> bool:
        tensor = buffer.tensor
        if buffer.is_unset:
            return True
        if not (is_empty and (is_unwritten(tensor) or has_no_history(tensor))):
            return False
        if holds_garbage(tensor):
            return (is_unwritten(tensor) and not decays_to_zero(tensor)) or weights.are_partly_blank
        # Zeros are what new memory holds, but also a cache. The weights tell the two apart.
        return is_blank(tensor) and weights.are_mostly_blank

    suspects = list(filter(is_suspect, buffers)) if can_compute else []
    # Reused memory can make emptied weights look written. It seldom looks like a sorted table.
    names = {each.name for each in suspects}
    unordered = [
        each
        for each in buffers
        if can_compute
        and each.name not in names
        and is_unwritten(each.tensor)
        and is_unordered(each.tensor)
    ]
    values = _compute(model, suspects + unordered) if suspects or unordered else {}
    suspects += [e for e in unordered if e.name in values and not is_unordered(values[e.name])]
    lacking = [each.name for each in buffers if each.name not in values and lacks_values(each)]
    if lacking:
        listed = ", ".join(map(repr, lacking[:8])) + (" and more" if len(lacking) > 8 else "")
        raise MismatchError(
            f"the buffers {listed} have no values, and no file fills them, as they are not "
            "persistent; before the load, assign them or write them in place, or build the "
            "module with accelerate.init_empty_weights(), which keeps its buffers"
        )
    return [
        (each, values[each.name])
        for each in suspects
        if each.name in values
        and (
            each.is_unset
            or not _holds(each.tensor, values[each.name], exactly=not was_initialized(each))
        )
    ]


def _non_persistent(model: nn.Module) -> Iterator[Buffer]:
    watched = set()
    for prefix, owner in model.named_modules():
        if WATCHED_FLAG in vars(owner) or prefix.rpartition(".")[0] in watched:
            watched.add(prefix)
        for key, tensor in owner._buffers.items():
            if key in owner._non_persistent_buffers_set and tensor is not None and is_plain(tensor):
                name = f"{prefix}.{key}" if prefix else key
                is_unset = tensor.is_meta or is_marked(tensor)
                yield Buffer(name, owner, key, tensor, is_unset, prefix in watched)


def _holds(tensor: torch.Tensor, value: torch.Tensor, exactly: bool) -> bool:
    """Unless `exactly`, allows for a buffer that a GPU computed, or that was cast to 16 bits."""
    held = tensor.detach().cpu()
    if exactly or not value.is_floating_point():
        return torch.equal(held, value)
    is_rounded = any(bool((held.to(each) == held).all()) for each in (torch.bfloat16, torch.half))
    return torch.allclose(held.double(), value.double(), rtol=1e-2 if is_rounded else 1e-5, atol=0)


def _compute(model: nn.Module, buffers: Collection[Buffer]) -> dict[str, torch.Tensor]:
    """Runs transformers' initialization on a stand-in, and gives the buffers that it set."""
    wanted = {(id(each.owner), each.key) for each in buffers}
    stand_ins: dict[int, Any] = {}

    def without_memory(tensor: Any) -> Any:
        if tensor is None or nn.parameter.is_lazy(tensor):
            return None
        blank: Any = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        blank._is_hf_initialized = True
        return blank

    def stand_in(module: Any) -> Any:
        if module is None or id(module) in stand_ins:
            return stand_ins.get(id(module))
        copy = stand_ins[id(module)] = object.__new__(type(module))
        children = {key: stand_in(child) for key, child in module._modules.items()}
        own = {key for key in module._buffers if (id(module), key) in wanted}
        vars(copy).update(
            vars(module),
            _modules=children,
            _parameters={key: without_memory(each) for key, each in module._parameters.items()},
            _buffers={
                key: torch.empty_like(each, device="cpu") if key in own else without_memory(each)
                for key, each in module._buffers.items()
            },
            _non_persistent_buffers_set=set(module._non_persistent_buffers_set),
        )
        # transformers passes over the modules that have this flag.
        vars(copy)["_is_hf_initialized"] = not own and all(
            vars(child)["_is_hf_initialized"] for child in children.values() if child is not None
        )
        return copy

    with torch.inference_mode(False), torch.device("cpu"), torch.random.fork_rng(devices=[]):
        root = stand_in(model)
        blanks = [stand_ins[id(each.owner)]._buffers[each.key] for each in buffers]
        for module in filter(is_transformers_model, root.modules()):
            # A model that was altered may fail here. Its buffers then count as not computed.
            with contextlib.suppress(Exception):
                module.initialize_weights()
    values = {}
    for each, blank in zip(buffers, blanks, strict=True):
        value = stand_ins[id(each.owner)]._buffers.get(each.key)
        is_set = value is not None and (value is not blank or not is_unwritten(value))
        if is_set and not value.is_meta and value.shape == blank.shape:
            values[each.name] = value.to(blank.dtype)
    return values
