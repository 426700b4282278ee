"""What identifies an optimizer or a scheduler besides its state: its class and its parameters.

PyTorch loads any such state into any such object, and matches parameters by position.
"""

import functools
from collections.abc import Mapping
from typing import Any

from .kinds import (
    WRAPPER_ATTRIBUTES,
    PerRank,
    child_path,
    fields_of,
    loaded_type,
    unwrapped,
    wrapper_types,
)
from .objects import is_stock

_BASES = ("Optimizer", "LRScheduler", "_LRScheduler")
_MAX_DEPTH = 8  # of wrappers, and of the containers in which parameters are looked for


class Identities:
    """Describes the optimizers and schedulers of one state, and compares them with saved ones."""

    def __init__(self, state: Any) -> None:
        self._state = state

    def describe(self, value: Any) -> dict[str, Any]:
        """The entries that the object's node has besides its state."""
        entries: dict[str, Any] = {"classes": classes} if (classes := _classes_of(value)) else {}
        if any(names := [self._paths.get(id(each), [None])[0] for each in _parameters_of(value)]):
            entries["parameters"] = names
        return entries

    def mismatch(self, value: Any, node: Mapping[str, Any], strict: bool) -> str | None:
        """Why the object cannot take the state that was saved in this node."""
        for now, then in zip(_classes_of(value), node.get("classes", ()), strict=False):
            if not _are_alike(now, then):
                return f"the step has another kind: it is a {now}, but was saved as a {then}"
        parameters, saved = _parameters_of(value), node.get("parameters", ())
        if not saved or len(parameters) != len(saved):
            return None
        known, saved_names = {path for each in self._paths.values() for path in each}, set(saved)
        for number, (parameter, then) in enumerate(zip(parameters, saved, strict=True)):
            paths = self._paths.get(id(parameter))
            if not paths or then in paths:
                continue
            # A strict restore accepts a name that is gone, which a load hook may have changed.
            if then in known or saved_names.intersection(paths) or (then and not strict):
                return (
                    f"it has other parameters, or another order: number {number} is "
                    f"{paths[0]!r}, but was {repr(then) if then else 'not in the state'}"
                )
        return None

    @functools.cached_property
    def _paths(self) -> dict[int, list[Any]]:
        """The paths in the state of each parameter, by its id. A tied one has several."""
        paths: dict[int, list[Any]] = {}
        tensor, module = loaded_type("torch", "Tensor"), loaded_type("torch.nn", "Module")
        wrappers = wrapper_types()

        # It takes a fraction of the time of `named_parameters`.
        def visit_module(value: Any, prefix: str) -> None:
            value = unwrapped(value) if isinstance(value, wrappers) else value
            for name, each in value._parameters.items():
                paths.setdefault(id(each), []).append(prefix + name)
            for name, each in value._modules.items():
                if each is not None:
                    visit_module(each, prefix if name in WRAPPER_ATTRIBUTES else f"{prefix}{name}.")

        def visit(value: Any, where: str, depth: int) -> None:
            if isinstance(value, tensor):
                paths.setdefault(id(value), []).append(where)
            elif isinstance(value, module):
                visit_module(value, child_path(where, ""))
            elif isinstance(value, PerRank):
                visit(value.value, where, depth)
            elif depth and isinstance(items := fields_of(value) or value, Mapping | list | tuple):
                for key, each in items.items() if isinstance(items, Mapping) else enumerate(items):
                    if not isinstance(each, int | float | str):
                        visit(each, child_path(where, key), depth - 1)

        visit(self._state, "", _MAX_DEPTH)
        return paths


def _parameters_of(value: Any) -> list[Any]:
    if not isinstance(value, loaded_type("torch.optim", "Optimizer")):
        return []
    return [each for group in value.param_groups for each in group["params"]]


def _classes_of(value: Any, depth: int = _MAX_DEPTH) -> list[str]:
    """The class of an optimizer or a scheduler, and then those of the schedulers that it chains.

    A wrapper counts as the optimizer that it holds, and a subclass as PyTorch's class.
    """
    optimizer = loaded_type("torch.optim", "Optimizer")
    if not isinstance(value, (optimizer, loaded_type("torch.optim.lr_scheduler", "LRScheduler"))):
        return []
    if isinstance(value, optimizer) and depth:
        for each in vars(value).values():
            if isinstance(each, optimizer):
                return _classes_of(each, depth - 1)
    bases = [each for each in type(value).__mro__ if each.__name__ not in _BASES]
    kind = next((each for each in bases if is_stock(each.__module__)), type(value))
    chained = [name for each in vars(value).get("_schedulers", ()) for name in _classes_of(each)]
    return [f"{kind.__module__}:{kind.__qualname__}", *chained]


def _are_alike(first: str, second: str) -> bool:
    """Another library's class is like PyTorch's if it has that name in its own, as FusedAdam has.

    Nothing is known about two classes of other libraries.
    """
    names = [each.rpartition(":")[2].lower().replace("adamw", "adam") for each in (first, second)]
    stock = [n for n, each in zip(names, (first, second), strict=True) if is_stock(each)]
    return all(name in other for name in stock for other in names)
