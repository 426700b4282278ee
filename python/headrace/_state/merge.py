"""Making a state what it was. All is planned, and so checked, before anything changes."""

import collections
import enum
import json
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any, TypeAlias

from .. import _frameworks
from .._errors import ArgumentError, Error, FormatError, MismatchError
from .kinds import COLLECTIONS, LEAVES, MAPPINGS, Stateful, loaded_type, stateful
from .pack import child_path
from .targets import Targets

#: Gives a value, once the targets are filled.
Finish: TypeAlias = Callable[[], Any]


class _Owner(enum.Enum):
    """Whose containers are being walked."""

    USER = enum.auto()  # they change in place, and every tensor in them must be restored
    MODULE = enum.auto()  # they are made anew, but must have the saved keys and shapes
    OBJECT = enum.auto()  # they are made anew, and their tensors are reused where they fit


def check_restorable(state: Any) -> None:
    in_place = isinstance(state, MutableMapping | list) or _frameworks.is_tensor(state)
    if not in_place and not stateful(state):
        raise ArgumentError(f"a {type(state).__name__} cannot be restored in place; use a dict")


class Merge:
    def __init__(
        self, source: str, stored: Iterable[tuple[str, str, list[int]]], stream: object = None
    ) -> None:
        self._source = source
        self._targets = Targets(stored, stream)

    @property
    def rounds(self) -> list[dict[str, Any]]:
        """The targets to fill before the plan is finished."""
        return self._targets.rounds

    def plan(self, state: Any, text: str) -> Finish:
        try:
            node = json.loads(text)
            if state is not None:
                self._check_root(state, node)
            return self._plan(state, node, "", _Owner.USER)
        except (LookupError, RecursionError, StopIteration, TypeError, ValueError) as error:
            if isinstance(error, Error):
                raise
            raise FormatError(f"{self._source}: its state cannot be read: {error!r}") from error

    def _misfit(self, where: str, cause: object) -> MismatchError:
        what = repr(where) if where else "the state"
        return MismatchError(f"{self._source}: {what} cannot be restored: {cause}")

    def _check_root(self, state: Any, node: Any) -> None:
        kind, _ = _split(node["object"] if _split(node)[0] == "object" else node)
        kinds = (
            MAPPINGS
            if isinstance(state, Mapping)
            else ["list" if isinstance(state, list) else "tensor"]
        )
        if kind not in kinds and not stateful(state):
            raise self._misfit("", f"it is a {type(state).__name__}, but was saved as a {kind}")

    def _plan(self, current: Any, node: Any, where: str, owner: _Owner) -> Finish:
        kind, payload = _split(node)
        if kind == "object":
            return self._plan(current, payload, where, owner)
        if current is not None and (accessor := stateful(current)):
            return self._object(current, accessor, node, where)
        if kind == "tensor":
            try:
                return self._targets.plan(current, node, owner is not _Owner.OBJECT)
            except (ArgumentError, MismatchError) as error:
                raise self._misfit(where, error) from None
        if kind in MAPPINGS:
            return self._mapping(current, node, where, owner)
        if kind == "list" or kind in COLLECTIONS:
            return self._sequence(current, node, where, owner)
        self._check_dropped(current, where, owner)
        value = LEAVES[kind](payload)
        return lambda: value

    def _check_dropped(self, current: Any, where: str, owner: _Owner) -> None:
        if owner is not _Owner.OBJECT and _holds_state(current):
            raise self._misfit(where, "the checkpoint lacks it")

    def _object(self, current: Any, accessor: Stateful, node: Any, where: str) -> Finish:
        owner = _Owner.OBJECT
        if isinstance(current, loaded_type("torch.nn", "Module")):
            from .._frameworks.torch import edits_state

            owner = _Owner.OBJECT if edits_state(current) else _Owner.MODULE
        state = accessor.get()
        if isinstance(state, Mapping) and _split(node)[0] not in MAPPINGS:
            raise self._misfit(where, "something else was saved there")
        finish = self._plan(state, node, where, owner)
        if owner is _Owner.MODULE and (
            extra := [key for key, _ in _split(node)[1] if key not in state]
        ):
            raise self._misfit(where, f"it lacks the saved {extra[0]!r}")
        if isinstance(current, loaded_type("torch.optim", "Optimizer")):
            now, saved = map(_group_sizes, (state, finish()))
            if now != saved:
                raise self._misfit(where, f"its groups have {now} parameters, but had {saved}")

        def finish_object() -> Any:
            accessor.set(finish())
            return current

        return finish_object

    def _mapping(self, current: Any, node: Any, where: str, owner: _Owner) -> Finish:
        kind, pairs = _split(node)
        if not isinstance(current, Mapping):
            self._check_dropped(current, where, owner)
        old = current if isinstance(current, Mapping) else {}
        saved = {self._plan(None, key, where, owner)(): value for key, value in pairs}
        for key in old:
            if key not in saved and not where and owner is _Owner.USER:
                raise self._misfit(str(key), "the checkpoint lacks it")
            if key not in saved:
                self._check_dropped(old[key], child_path(where, key), owner)
        planned = {
            key: self._plan(old.get(key), value, child_path(where, key), owner)
            for key, value in saved.items()
        }
        versions = (
            self._plan(None, node["metadata"], where, owner)() if "metadata" in node else None
        )

        def finish() -> Any:
            values = {key: each() for key, each in planned.items()}
            in_place = owner is _Owner.USER and isinstance(current, MutableMapping)
            mapping = current if in_place else MAPPINGS[kind]()
            mapping.clear()
            mapping.update(values)
            if versions is not None and isinstance(mapping, collections.OrderedDict):
                vars(mapping)["_metadata"] = versions
            return mapping

        return finish

    def _sequence(self, current: Any, node: Any, where: str, owner: _Owner) -> Finish:
        kind, items = _split(node)
        if not isinstance(current, list | tuple):
            self._check_dropped(current, where, owner)
        old = list(current) if isinstance(current, list | tuple) else []
        self._check_dropped(old[len(items) :], child_path(where, len(items)), owner)
        planned = [
            self._plan(old[at] if at < len(old) else None, item, child_path(where, at), owner)
            for at, item in enumerate(items)
        ]

        def finish() -> Any:
            values = [each() for each in planned]
            if kind == "list" and owner is _Owner.USER and isinstance(current, list):
                current[:] = values
                return current
            if kind == "tuple" and hasattr(current, "_make") and len(old) == len(values):
                return current._make(values)
            if kind == "deque":
                return collections.deque(values, node["maxlen"])
            return COLLECTIONS.get(kind, list)(values)

        return finish


def _split(node: Any) -> tuple[str, Any]:
    if isinstance(node, dict):
        return next(iter(node.items()))
    return ("list" if isinstance(node, list) else "scalar"), node


def _holds_state(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_state, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_holds_state, value))
    return value is not None and (_frameworks.is_tensor(value) or stateful(value) is not None)


def _group_sizes(state: Mapping[str, Any]) -> list[int]:
    return [len(group.get("params", ())) for group in state.get("param_groups", ())]
