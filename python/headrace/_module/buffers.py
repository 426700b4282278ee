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

_SAMPLE = 4096  # elements of a tensor that are examined


class Buffer(NamedTuple):
    name: str  #: In the whole model.
    owner: nn.Module
    key: str  #: In its owner.
    tensor: torch.Tensor


def is_transformers_model(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return isinstance(module, getattr(modeling, "PreTrainedModel", ()))


def is_uninitialized(model: nn.Module) -> bool:
    """Whether nothing has written to most of a model's weights, as after `to_empty()`.

    PyTorch counts in-place writes, and layers initialize their weights in place. A deep copy also
    has a count of zero, so this alone must not refuse a load.
    """
    balance = 0
    for weight in model.parameters():
        if not nn.parameter.is_lazy(weight):
            is_fresh = _is_unwritten(weight) and not hasattr(weight, "_is_hf_initialized")
            balance += weight.numel() if is_fresh else -weight.numel()
    return balance > 0


def missing_values(model: nn.Module, is_meta: bool) -> list[tuple[Buffer, torch.Tensor]]:
    """The buffers that lack their values, each with those values on the host. Changes nothing.

    Raises for buffers that lack values and cannot be computed. Buffers on the meta device count
    only with `is_meta`, which says that the load gives the model its memory.
    """
    buffers = [each for each in _non_persistent(model) if is_meta or not each.tensor.is_meta]
    if not buffers:
        return []
    is_empty = not is_meta and is_uninitialized(model)
    can_compute = any(map(is_transformers_model, model.modules()))

    def is_suspect(tensor: torch.Tensor) -> bool:
        if tensor.is_meta or (is_empty and _is_unwritten(tensor)):
            return True
        return can_compute and (_holds_garbage(tensor) or (is_empty and _is_constant(tensor)))

    suspects = [each for each in buffers if is_suspect(each.tensor)]
    values = _compute(model, suspects) if can_compute and suspects else {}
    lacking = [
        each.name
        for each in suspects
        if each.name not in values
        and (each.tensor.is_meta or (is_empty and _looks_empty(each.tensor, model)))
    ]
    if lacking:
        listed = ", ".join(map(repr, lacking[:8])) + (" and more" if len(lacking) > 8 else "")
        raise MismatchError(
            f"the buffers {listed} have no values, and no file fills them, as they are not "
            "persistent; set them before the load, in place if they have memory, or build the "
            "module with accelerate.init_empty_weights(), which keeps its buffers"
        )
    return [
        (each, values[each.name])
        for each in suspects
        if each.name in values and not _is_close(each.tensor, values[each.name])
    ]


def _non_persistent(model: nn.Module) -> Iterator[Buffer]:
    for prefix, owner in model.named_modules():
        for key, tensor in owner._buffers.items():
            if key in owner._non_persistent_buffers_set and tensor is not None and is_plain(tensor):
                yield Buffer(f"{prefix}.{key}" if prefix else key, owner, key, tensor)


def _is_unwritten(tensor: torch.Tensor) -> bool:
    return not tensor.is_inference() and tensor._version == 0


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's first elements, on the host."""
    tensor = tensor.detach()
    while tensor.ndim > 1 and tensor.numel() > _SAMPLE:
        tensor = tensor[0]
    return tensor.reshape(-1)[:_SAMPLE].cpu()


def _holds_garbage(tensor: torch.Tensor) -> bool:
    """Whether a tensor has NaNs or subnormal numbers, as reused memory often does."""
    if tensor.dtype not in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
        return False
    sizes = _sample(tensor).double().abs()
    return bool((sizes.isnan() | ((sizes > 0) & (sizes < torch.finfo().tiny))).any())


def _is_constant(tensor: torch.Tensor) -> bool:
    sample = _sample(tensor)
    return bool((sample == sample[:1]).all())


def _looks_empty(tensor: torch.Tensor, model: nn.Module) -> bool:
    """Zeros are what new memory holds, but also a cache. The weights tell the two apart."""

    def is_blank(each: torch.Tensor) -> bool:
        return _holds_garbage(each) or not _sample(each).view(torch.uint8).any()

    if not tensor.numel() or not is_blank(tensor):
        return False
    weights = (
        each.to_local() if hasattr(each, "to_local") else each for each in model.parameters()
    )
    matrices = (each for each in weights if is_plain(each) and not each.is_meta and each.ndim > 1)
    largest = max(matrices, key=torch.numel, default=None)
    return _holds_garbage(tensor) or (largest is not None and is_blank(largest))


def _is_close(tensor: torch.Tensor, value: torch.Tensor) -> bool:
    """Allows for a buffer that was once rounded to 16 bits."""
    if tensor.is_meta:
        return False
    held = tensor.detach().cpu()
    if not value.is_floating_point():
        return torch.equal(held, value)
    return torch.allclose(held.double(), value.double(), rtol=1e-2, atol=0)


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
        is_set = value is not None and (value is not blank or not _is_unwritten(value))
        if is_set and not value.is_meta and value.shape == blank.shape:
            values[each.name] = value.to(blank.dtype)
    return values
