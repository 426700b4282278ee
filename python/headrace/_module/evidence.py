"""Evidence that a tensor or a module holds uninitialized memory, as after `to_empty()`.

It stands in for the marker of emptied.py, after a call made before Headrace was imported.
There are two kinds of evidence, and neither is proof: the count of in-place writes that PyTorch
keeps for each tensor, and a sample of the tensor's values.
"""

import functools
import gc
import itertools

import torch
from torch import nn

from .._frameworks.torch import is_plain

_SAMPLE = 4096  # elements of a tensor that are examined
_SAMPLED_WEIGHTS = 64
_HUGE = 2**40  # above any ordinary weight or index, and below the addresses of host memory


def is_unwritten(tensor: torch.Tensor) -> bool:
    return not tensor.is_inference() and tensor._version == 0


def has_no_history(tensor: torch.Tensor) -> bool:
    """Whether the count of writes says nothing: in inference mode, or for a deep copy."""
    if tensor.is_inference():
        return True
    # A deep copy is written once, and assigned a __dict__. Other tensors get theirs on first use,
    # so `vars` would make one.
    return tensor._version == 1 and any(type(each) is dict for each in gc.get_referents(tensor))


def may_be_uninitialized(weight: torch.Tensor) -> bool:
    """Layers initialize their weights in place. But the weights of a deep copy, and those that were
    assigned, are unwritten too, so this alone must not refuse a load."""
    is_fresh = weight.is_inference() or weight._version == 0
    return is_fresh and not hasattr(weight, "_is_hf_initialized")


def is_uninitialized(model: nn.Module) -> bool:
    """Whether most of a model's weights may be uninitialized."""
    weights = itertools.filterfalse(nn.parameter.is_lazy, model.parameters())
    return sum(each.numel() * (1 if may_be_uninitialized(each) else -1) for each in weights) > 0


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, or else the tensor."""
    return getattr(tensor, "_local_tensor", tensor)


def holds_garbage(tensor: torch.Tensor) -> bool:
    """Whether a tensor has NaNs or subnormal numbers, as reused memory often does."""
    sizes = _magnitudes(tensor)
    return bool((sizes.isnan() | (sizes < torch.finfo().tiny)).any())


def decays_to_zero(tensor: torch.Tensor) -> bool:
    """Whether a tensor reaches subnormal numbers through small ones, as a table of exp(-x) does."""
    sizes = _magnitudes(tensor)
    return bool((sizes < _HUGE).all() and ((sizes >= torch.finfo().tiny) & (sizes < 1e-30)).any())


def is_blank(tensor: torch.Tensor) -> bool:
    """Whether a tensor looks like new memory, which holds zeros, or like reused memory."""
    if not tensor.numel():
        return False
    sample = sample_of(tensor)
    highest_byte = int(sample.view(torch.uint8).max())
    if sample.dtype == torch.bool:
        return highest_byte != 1
    if sample.dtype == torch.int64 and bool((sample.abs() > _HUGE).any()):  # pointers
        return True
    sizes = _magnitudes(sample)
    # Random bits are both huge and small numbers, and a mask has only the huge ones.
    return (
        highest_byte == 0
        or holds_garbage(sample)
        or bool((sizes > _HUGE).any() & (sizes < 1e-6).any())
    )


def is_constant(tensor: torch.Tensor) -> bool:
    sample = sample_of(tensor)
    return bool((sample == sample[:1]).all())


def is_unordered(tensor: torch.Tensor) -> bool:
    """Whether a vector is constant, or both rises and falls, as no table of frequencies does.

    Zeros do not count, since they are how a user switches rotary embeddings off.
    """
    if tensor.ndim != 1 or len(tensor) < 3 or tensor.is_meta or not tensor.is_floating_point():
        return False
    sample = sample_of(tensor).double()
    steps = sample.diff()
    return bool(sample.any() and (steps > 0).any() == (steps < 0).any())


class Weights:
    """The values of a model's first weights, which are read only when they are asked about."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    @functools.cached_property
    def _sampled(self) -> list[torch.Tensor]:
        weights = map(local_part, self._model.parameters())
        usable = (each for each in weights if is_plain(each) and not each.is_meta)
        return list(itertools.islice(usable, _SAMPLED_WEIGHTS))

    @functools.cached_property
    def _matrices(self) -> list[tuple[int, bool]]:
        """The size of each, and whether it is blank. Vectors, such as biases, may well be zeros."""
        return [(each.numel(), is_blank(each)) for each in self._sampled if each.ndim > 1]

    @functools.cached_property
    def are_partly_blank(self) -> bool:
        return any(blank for _, blank in self._matrices) or any(map(holds_garbage, self._sampled))

    @functools.cached_property
    def are_mostly_blank(self) -> bool:
        """By number or by size. Some layers of an ordinary model start as zeros."""
        votes = [(size, 1 if blank else -1) for size, blank in self._matrices]
        return sum(vote for _, vote in votes) > 0 or sum(size * vote for size, vote in votes) > 0


def sample_of(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's first elements, on the host."""
    tensor = tensor.detach()
    while tensor.ndim > 1 and tensor.numel() > _SAMPLE:
        tensor = tensor[0]
    return tensor.reshape(-1)[:_SAMPLE].cpu().contiguous()


def _magnitudes(tensor: torch.Tensor) -> torch.Tensor:
    """Those of a sample's floating-point numbers, but for zeros."""
    sample = sample_of(tensor)
    sample = torch.view_as_real(sample) if sample.is_complex() else sample
    is_float = sample.dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16)
    return sample[sample != 0].double().abs() if is_float else torch.empty(0, device="cpu")
