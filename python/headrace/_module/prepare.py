"""Gives a module the memory, ties and buffers that it lacks, so that a load can fill it."""

import collections
from collections.abc import Callable, Container, Iterator, Mapping

import torch
from torch import nn

from .._errors import MismatchError, OutOfMemoryError
from .._frameworks.torch import Torch, storage_of
from .._log import warn
from .buffers import COMPUTED_FLAG, Buffer, is_transformers_model, missing_values
from .emptied import is_marked
from .evidence import is_uninitialized, local_part


def needs_stored_names(model: nn.Module, state: Mapping[str, torch.Tensor]) -> bool:
    """Whether the model's Preparation depends on which names the source holds."""
    return any(each.is_meta for each in state.values()) or any(_broken_ties(model, state))


def refuse_lost_ties(model: nn.Module) -> None:
    """For a restore, which must not replace a weight that an optimizer may already hold."""
    for first, second in _broken_ties(model, model.state_dict(keep_vars=True)):
        raise MismatchError(
            f"{first!r} and {second!r} were tied when they were saved, but to_empty() has untied "
            "them; call the model's tie_weights() before making its optimizer"
        )


def refuse_unfilled_ties(
    model: nn.Module, targets: Mapping[str, object], stored: Callable[[], Container[str]]
) -> None:
    """For a dict of the model's weights, under any names. Tying them would not tie the dict."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    for pair in _broken_ties(model, weights):
        first, second = (_names_of(weights[name], targets) for name in pair)
        if first and second and not all(any(n in stored() for n in ns) for ns in (first, second)):
            raise MismatchError(
                f"the model's config ties {first[0]!r} to {second[0]!r}, but to_empty() has untied "
                "them, and the source does not hold both; pass the module itself, or call its "
                "tie_weights() before its state_dict()"
            )


def _names_of(weight: torch.Tensor, targets: Mapping[str, object]) -> list[str]:
    memory = storage_of(local_part(weight))
    return [
        name
        for name, target in targets.items()
        if isinstance(target, torch.Tensor) and storage_of(local_part(target)) == memory
    ]


class Preparation:
    """A context manager around a load. If the load fails, it puts the meta tensors back.

    Tensors that have memory are repaired at once and permanently: even a failed load counts as a
    write to the weights, after which `is_uninitialized` would no longer tell.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        #: By the id of each new tensor, the attributes that hold it and what they held before.
        self._replaced: dict[int, list[tuple[nn.Module, str, torch.Tensor]]] = {}
        self._meta_buffers: list[tuple[Buffer, torch.Tensor]] = []  # with their values
        self._device: torch.device | None = None  # of the new tensors

    def __enter__(self) -> "Preparation":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self._set_buffers()
        else:
            for key in reversed(list(self._replaced)):
                self._undo(key)

    def check_buffers(self, is_meta: bool = False) -> None:
        """Repairs the non-persistent buffers that lack their values, or raises."""
        reset = []
        for buffer, value in missing_values(self._model, is_meta):
            vars(buffer.owner)[COMPUTED_FLAG] = True
            if buffer.tensor.is_meta:
                self._meta_buffers.append((buffer, value))
                continue
            with torch.inference_mode():
                buffer.tensor.copy_(value)
            reset.append(buffer.name)
        if reset:
            warn(
                f"The buffers {reset[:8]} were uninitialized, as after to_empty(), so they were "
                "computed from the model's config. Set values of your own after the load."
            )

    def complete(
        self,
        state: Mapping[str, torch.Tensor],
        stored: Container[str],
        selected: Container[str],
        device: object,
        stream: object,
    ) -> dict[str, torch.Tensor]:
        """Restores lost ties, and gives memory to the meta tensors that have a selected name.

        `state` has the state_dict's entries that are the model's own tensors. The result has the
        same names, with the tensors that the model then holds.
        """
        state = dict(state)
        ties = [
            pair for pair in _broken_ties(self._model, state) if sum(n in stored for n in pair) == 1
        ]
        lazy = nn.parameter.is_lazy
        wanted = {
            id(tensor): (name, tensor)
            for name, tensor in state.items()
            if tensor.is_meta and name in selected and not lazy(tensor)
        }
        self.check_buffers(is_meta=bool(wanted))
        attributes = _attributes_of(self._model)
        new: dict[int, torch.Tensor] = {}
        if wanted:
            adapter = Torch(_usual_device(self._model) if device is None else device)
            self._device = adapter.device
            with adapter.on_stream(stream):
                for key in wanted.keys() & attributes.keys():
                    new[key] = _allocate(*wanted[key], adapter.device)
        for pair in ties:
            kept, lost = (state[name] for name in (pair if pair[0] in stored else pair[::-1]))
            new[id(lost)] = new.get(id(kept), kept)
        for key, tensor in new.items():
            for owner, name in attributes[key]:
                if (old := getattr(owner, name)).is_meta:
                    self._replaced.setdefault(id(tensor), []).append((owner, name, old))
                setattr(owner, name, tensor)
        return {name: new.get(id(tensor), tensor) for name, tensor in state.items()}

    def release(self, state: Mapping[str, torch.Tensor], missing: Container[str]) -> None:
        """Puts the old tensors back in place of new ones that the load did not fill."""
        filled = {id(tensor) for name, tensor in state.items() if name not in missing}
        for key in self._replaced.keys() - filled:
            self._undo(key)

    def _undo(self, key: int) -> None:
        for owner, name, old in self._replaced.pop(key):
            setattr(owner, name, old)

    def _set_buffers(self) -> None:
        for buffer, value in self._meta_buffers:
            setattr(buffer.owner, buffer.key, value.to(self._device))
        # A module with meta weights may have real buffers on the host, which must follow them.
        for owner in self._model.modules() if self._has_moved() else ():
            for name, tensor in owner._buffers.items():
                if tensor is not None and tensor.is_cpu:
                    owner._buffers[name] = tensor.to(self._device)

    def _has_moved(self) -> bool:
        return self._device is not None and not any(p.is_cpu for p in self._model.parameters())


def _broken_ties(model: nn.Module, state: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, str]]:
    """Weights that a transformers config ties, and that `to_empty()` or accelerate has untied."""
    pairs = {
        (f"{prefix}.{first}".removeprefix("."), f"{prefix}.{second}".removeprefix("."))
        for prefix, module in model.named_modules()
        if is_transformers_model(module)
        for first, second in getattr(module, "all_tied_weights_keys", {}).items()
    }
    broken = [
        (first, second)
        for first, second in sorted(pairs)
        if first in state
        and second in state
        and state[first] is not state[second]
        and state[first].shape == state[second].shape
    ]
    is_empty = bool(broken) and is_uninitialized(model)
    for pair in broken:
        weights = [state[name] for name in pair]
        if is_empty or all(each.is_meta for each in weights) or any(map(is_marked, weights)):
            yield pair


def _attributes_of(model: nn.Module) -> dict[int, list[tuple[nn.Module, str]]]:
    """By the id of each parameter and buffer, the attributes that hold it."""
    attributes = collections.defaultdict(list)
    for owner in model.modules():
        for name, tensor in (*owner._parameters.items(), *owner._buffers.items()):
            attributes[id(tensor)].append((owner, name))
    return attributes


def _usual_device(model: nn.Module) -> object:
    for weight in model.parameters():
        if not weight.is_meta:
            return weight.device
        if mesh := getattr(weight, "device_mesh", None):
            return mesh.device_type
    return "cuda" if torch.cuda.is_available() else "cpu"


def _allocate(name: str, old: torch.Tensor, device: torch.device) -> torch.Tensor:
    try:
        # A scalar may be a counter that starts at zero where the file lacks it.
        new = (torch.empty_like if old.ndim else torch.zeros_like)(old, device=device)
    except RuntimeError as error:  # the host's allocator has no error class of its own
        raise OutOfMemoryError(f"tensor {name!r} cannot be made on {device}: {error}") from None
    if isinstance(old, nn.Parameter):
        new = nn.Parameter(new, old.requires_grad)
    vars(new).update(vars(old))
    return new
