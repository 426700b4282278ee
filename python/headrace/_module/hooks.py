"""Runs a module's own `load_state_dict` code, after `load_into` has filled the module in place.

PyTorch's own hooks, such as those of FSDP, only rename or reshard, and are no reason to do so.
"""

from collections.abc import Iterable

import torch
from torch import nn

from .._errors import MismatchError
from .._frameworks.torch import any_outside, editing_prefixes


def has_load_hooks(model: nn.Module) -> bool:
    return any(
        _edits_state(each) or any_outside("torch.", each._load_state_dict_post_hooks.values())
        for each in model.modules()
    )


def run_load_hooks(model: nn.Module, filled: Iterable[str]) -> None:
    """Loads the tensors that were filled into the model again, through its `load_state_dict`."""
    state = model.state_dict()
    is_edited = any(map(_edits_state, model.modules()))
    edited = tuple(editing_prefixes(model)) if is_edited else ()
    for name in state.keys() - set(filled):  # the dict itself stays, for its layers' versions
        del state[name]
    # A hook may move values between names, so its input must not be the memory that is written.
    state.update({name: _copy(each) for name, each in state.items() if name.startswith(edited)})
    try:
        model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise MismatchError(str(error)) from None


def _edits_state(module: nn.Module) -> bool:
    methods = [module.load_state_dict, module._load_from_state_dict]
    return any_outside("torch.", [*methods, *module._load_state_dict_pre_hooks.values()])


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    try:
        return tensor.clone()
    except torch.cuda.OutOfMemoryError:
        return tensor.cpu()
