"""Which tensors of an object a restore may fill in place, and which states the object refuses."""

import enum
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .kinds import loaded_type

_PARAMETER_SHAPED = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum")
#: Settings that tell PyTorch's optimizers apart, and that every release of PyTorch saves.
_TELLING_SETTINGS = (
    *("betas", "momentum", "alpha", "rho", "lr_decay", "etas", "max_iter"),
    *("beta2_decay", "dampening", "lambd", "momentum_decay"),
)


class Owner(enum.Enum):
    """Whose state a value belongs to, which decides how the value is restored."""

    USER = enum.auto()  # its containers change in place, and each tensor must be filled
    MODULE = enum.auto()  # it must have the saved keys, and each tensor must be filled
    OPTIMIZER = enum.auto()  # its tensors are filled where they fit
    HOOKED_MODULE = enum.auto()  # it gets new tensors, which it copies into its own
    # Any other object gets new tensors: its loader may clear its own first, or they may be shared.
    OBJECT = enum.auto()

    @property
    def is_strict(self) -> bool:
        return self in (Owner.USER, Owner.MODULE)


def owners_in(current: Any) -> Callable[[Any], Owner]:
    """The owner of each key of an object's state, or for None of a state that has no keys."""
    if isinstance(current, loaded_type("torch.nn", "Module")):
        from .._frameworks.torch import editing_prefixes

        edited = tuple(editing_prefixes(current))
        return lambda key: (
            Owner.OBJECT
            if str(key).endswith("_extra_state")
            else Owner.HOOKED_MODULE
            if str(key).startswith(edited)
            else Owner.MODULE
        )
    if isinstance(current, loaded_type("torch", "Generator")):
        return lambda _: Owner.MODULE
    is_plain = (
        isinstance(current, loaded_type("torch.optim", "Optimizer"))
        and _has_stock_loader(current)
        and not getattr(current, "_optimizer_load_state_dict_pre_hooks", None)
    )
    return lambda _: Owner.OPTIMIZER if is_plain else Owner.OBJECT


def has_flat_shards(value: Any) -> bool:
    """Whether it is an optimizer under FSDP1, whose shards look like replicated plain tensors."""
    return isinstance(value, loaded_type("torch.optim", "Optimizer")) and any(
        hasattr(each, "_fsdp_flattened") for group in value.param_groups for each in group["params"]
    )


def is_stock(name: str) -> bool:
    """Whether a module, or a class named as `MODULE:NAME`, is part of torch.optim."""
    return name.partition(":")[0].split(".")[:2] == ["torch", "optim"]


def _has_stock_loader(optimizer: Any) -> bool:
    return is_stock(optimizer.load_state_dict.__module__)


def optimizer_casts(optimizer: Any, saved: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Each saved value that PyTorch's `load_state_dict` casts to a parameter's dtype, with that
    dtype. The state's tensors need not be filled yet."""
    preserves = getattr(sys.modules["torch.optim.optimizer"], "_preserve_state_dtype_on_load", None)
    if not _has_stock_loader(optimizer) or (preserves and preserves.get()):
        return
    for group, saved_group in zip(
        optimizer.param_groups, saved.get("param_groups", ()), strict=False
    ):
        for parameter, number in zip(group["params"], saved_group.get("params", ()), strict=False):
            if parameter.is_floating_point():
                for name, value in saved.get("state", {}).get(number, {}).items():
                    if name != "step":
                        yield from ((each, parameter.dtype) for each in _leaves(value))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(each)
    else:
        yield value


def group_mismatch(optimizer: Any, saved_groups: Any) -> str | None:
    now = [len(group["params"]) for group in optimizer.param_groups]
    then = [len(group.get("params", ())) for group in saved_groups]
    if now != then:
        return f"its groups have {now} parameters, but had {then}"
    names, saved_names = (
        [name for group in groups for name in group.get("param_names", ())]
        for groups in (optimizer.param_groups, saved_groups)
    )
    if names != saved_names and sorted(names) == sorted(saved_names):
        return "its parameters were saved in another order"
    if is_stock(type(optimizer).__module__):
        for name in _TELLING_SETTINGS:
            if name in optimizer.defaults and any(name not in each for each in saved_groups):
                return f"the step has another kind of optimizer, without the setting {name!r}"
    return None


def optimizer_mismatch(optimizer: Any, saved: Mapping[str, Any]) -> str | None:
    """Why a stock optimizer cannot take this state, whose tensors need not be filled yet."""
    groups = [group["params"] for group in optimizer.param_groups]
    numbers = [group.get("params", ()) for group in saved.get("param_groups", ())]
    if cause := group_mismatch(optimizer, saved.get("param_groups", ())):
        return cause
    if not is_stock(type(optimizer).__module__):
        return None
    for group, group_numbers in zip(groups, numbers, strict=True):
        for parameter, number in zip(group, group_numbers, strict=True):
            if isinstance(parameter, loaded_type("torch.nn", "UninitializedParameter")):
                continue
            for name in _PARAMETER_SHAPED:
                shape = getattr(saved["state"].get(number, {}).get(name), "shape", parameter.shape)
                if shape != parameter.shape:
                    return f"parameter {number} has shape {[*parameter.shape]}, but had {[*shape]}"
    return None
