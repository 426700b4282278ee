"""Replacements for the loaders of safetensors.torch."""

from typing import Any

import torch

from ._arguments import Source, check_backend
from ._errors import ArgumentError, MismatchError
from ._frameworks.torch import Torch, module_state
from ._load import Tensors, load
from ._load_into import load_into
from ._safe_open import LazyTensor, safe_open

__all__ = ["load_file", "load_model"]


def load_file(filename: Source, device: object = "cpu", *, backend: str = "mmap") -> Tensors:
    """Loads every tensor. `backend` has no effect."""
    check_backend(backend)
    return load(filename, "cpu" if device is None else device)


def load_model(
    model: torch.nn.Module,
    filename: Source,
    strict: bool = True,
    device: object = "cpu",
    *,
    backend: str = "mmap",
) -> tuple[set[str], list[str]]:
    """Loads a module's state, and returns the missing and the unexpected names.

    Tensors that fit are filled in place, wherever they are. Any others are loaded to `device`.
    All then pass through `load_state_dict`, so that the module's hooks run.
    """
    own, _ = module_state(model)
    with safe_open(filename, "pt", device, backend=backend) as file:
        stored = {name: file.get_slice(name) for name in file.offset_keys()}
        targets = {name: tensor for name, tensor in own.items() if _fits(tensor, stored.get(name))}
        state = {
            name: targets[name] if name in targets else file.get_tensor(name) for name in stored
        }
    tied = targets.keys() - stored.keys() - set(load_into(targets, filename, strict=False).missing)

    failure = f"Error(s) in loading state_dict for {type(model).__name__}:"
    try:
        result = model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise MismatchError(str(error)) from None
    missing, unexpected = set(result.missing_keys) - tied, list(result.unexpected_keys)
    if strict and (missing or unexpected):
        for kind, names in (("Missing", missing), ("Unexpected", unexpected)):
            if names:
                failure += (
                    f"\n    {kind} key(s) in state_dict: {', '.join(map(repr, sorted(names)))}"
                )
        raise MismatchError(failure)
    return missing, unexpected


def _fits(tensor: Any, stored: LazyTensor | None) -> bool:
    try:
        view = Torch.view(tensor)
    except ArgumentError:
        return False
    if stored is None:
        return True
    dtypes = {view.dtype, stored.get_dtype()}
    convertible = len(dtypes) == 1 or dtypes <= {"F64", "F32", "F16", "BF16"}
    return convertible and list(view.shape) == stored.get_shape()
