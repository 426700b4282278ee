"""Restoring a nested state in place. Everything is planned and checked before anything changes."""

import collections
import json
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any, TypeAlias

from .. import _frameworks
from .._errors import ArgumentError, FormatError, MismatchError, OutOfMemoryError
from .encode import child_path
from .kinds import (
    COLLECTIONS,
    LEAVES,
    MAPPINGS,
    Stateful,
    loaded_type,
    new_mapping,
    split,
    stateful,
)
from .objects import Owner, optimizer_casts, optimizer_mismatch, owners_in
from .targets import Targets

#: Returns a restored value. Call it once the targets are filled.
Finish: TypeAlias = Callable[[], Any]

_SEQUENCES = (list, tuple, collections.deque)


def check_restorable(state: Any) -> None:
    is_mutable_tensor = _frameworks.is_tensor(state) and _frameworks.owning(state).allocates
    if not (is_mutable_tensor or isinstance(state, MutableMapping | list) or stateful(state)):
        raise ArgumentError(f"a {type(state).__name__} cannot be restored in place; use a dict")


class StateRestorer:
    """Matches a state to its saved JSON. Call `plan`, fill `targets`, and call its result."""

    def __init__(
        self, source: str, stored: Iterable[tuple[str, str, list[int]]], stream: object = None
    ) -> None:
        self._source = source
        self.targets = Targets(stored, stream)
        self._is_planned = False
        self.modules: list[Any] = []  #: The PyTorch modules in the state, once it is planned.

    def plan(self, state: Any, text: str) -> Finish:
        node = self._decode(json.loads, text)
        if state is not None and not stateful(state):
            self._check_kind(state, node["object"] if split(node)[0] == "object" else node, "")
        finish = self._plan(state, node, "", Owner.USER)
        self._is_planned = True
        return finish

    def _decode(self, decode: Callable[[Any], Any], payload: Any) -> Any:
        try:
            return decode(payload)
        except (LookupError, TypeError, ValueError) as error:
            raise FormatError(f"{self._source}: its state cannot be read: {error!r}") from error
        except MemoryError:
            raise OutOfMemoryError(f"{self._source}: its state does not fit in memory") from None

    def _mismatch(self, where: str, cause: object) -> MismatchError:
        what = repr(where) if where else "the state"
        return MismatchError(f"{self._source}: {what} cannot be restored: {cause}")

    def _check_kind(self, current: Any, node: Any, where: str) -> None:
        kind, _ = split(node)
        if isinstance(current, Mapping):
            fits = kind in MAPPINGS
        elif isinstance(current, list | tuple):
            fits = kind == ("list" if isinstance(current, list) else "tuple")
        else:
            fits = kind == "tensor" or not _frameworks.is_tensor(current)
        if not fits:
            raise self._mismatch(
                where, f"it is a {type(current).__name__}, but was saved as a {kind}"
            )

    def _check_dropped(self, current: Any, where: str, owner: Owner) -> None:
        if owner.is_strict and _holds_state(current):
            raise self._mismatch(where, "the checkpoint lacks it")

    def _plan(self, current: Any, node: Any, where: str, owner: Owner) -> Finish:
        kind, payload = split(node)
        if accessor := stateful(current):
            return self._object(current, accessor, payload if kind == "object" else node, where)
        if kind == "object":
            if owner is not Owner.USER:
                raise self._mismatch(
                    where, "an object was saved there, and there is none to restore"
                )
            return self._plan(current, payload, where, owner)
        if kind == "tensor":
            if not _frameworks.is_tensor(current):
                self._check_dropped(current, where, owner)
            try:
                return self.targets.plan(current, node, owner)
            except (ArgumentError, MismatchError) as error:
                raise self._mismatch(where, error) from None
        if kind in MAPPINGS:
            return self._mapping(current, node, where, owner, lambda _: owner)
        if kind == "list" or kind in COLLECTIONS:
            return self._sequence(current, node, where, owner)
        # A tensor such as the best loss so far may have been None at that step.
        if kind != "jax_key" and not (node is None and _frameworks.is_tensor(current)):
            self._check_dropped(current, where, owner)
        value = self._decode(lambda each: LEAVES[kind](each), payload)
        return lambda: value

    def _object(self, current: Any, accessor: Stateful, node: Any, where: str) -> Finish:
        if isinstance(current, loaded_type("torch.nn", "Module")):
            self.modules.append(current)
        state, owner_of = accessor.get(), owners_in(current)
        self._check_kind(state, node, where)
        if isinstance(state, Mapping) and not stateful(state):
            finish = self._mapping(state, node, where, Owner.OBJECT, owner_of)
        else:
            finish = self._plan(state, node, where, owner_of(None))
        if owner_of(None) is Owner.OPTIMIZER and (cause := optimizer_mismatch(current, finish())):
            raise self._mismatch(where, cause)
        if isinstance(current, loaded_type("torch.optim", "Optimizer")):
            for value, dtype in optimizer_casts(current, finish()):
                self.targets.expect_cast(value, dtype)

        def finish_object() -> Any:
            if self._is_planned:  # before that, a value is built only to be checked
                accessor.set(finish())
            return current

        return finish_object

    def _mapping(
        self, current: Any, node: Any, where: str, owner: Owner, owner_of: Callable[[Any], Owner]
    ) -> Finish:
        if not isinstance(current, Mapping):
            self._check_dropped(current, where, owner)
        old = current if isinstance(current, Mapping) else {}
        saved = {self._plan(None, key, where, owner)(): value for key, value in split(node)[1]}
        for key in (key for key in old if key not in saved):
            if not where and owner is Owner.USER:
                raise self._mismatch(str(key), "the checkpoint lacks it")
            self._check_dropped(old[key], child_path(where, key), owner_of(key))
        for key in (key for key in saved if key not in old and owner_of(key) is Owner.MODULE):
            raise self._mismatch(where, f"it lacks the saved {key!r}")
        planned = {
            key: self._plan(old.get(key), value, child_path(where, key), owner_of(key))
            for key, value in saved.items()
        }
        versions = self._plan(None, node.get("metadata"), where, Owner.OBJECT)()

        def finish() -> Any:
            values = {key: each() for key, each in planned.items()}
            in_place = owner is Owner.USER and isinstance(current, MutableMapping)
            mapping = current if in_place else new_mapping(node, current)
            mapping.clear()
            mapping.update(values)
            if versions is not None and isinstance(mapping, collections.OrderedDict):
                vars(mapping)["_metadata"] = versions
            return mapping

        return finish

    def _sequence(self, current: Any, node: Any, where: str, owner: Owner) -> Finish:
        kind, items = split(node)
        if not isinstance(current, _SEQUENCES):
            self._check_dropped(current, where, owner)
        old = list(current) if isinstance(current, _SEQUENCES) else []
        self._check_dropped(old[len(items) :], child_path(where, len(items)), owner)
        planned = [
            self._plan(old[at] if at < len(old) else None, item, child_path(where, at), owner)
            for at, item in enumerate(items)
        ]

        def finish() -> Any:
            values = [each() for each in planned]
            if kind == "list" and owner is Owner.USER and isinstance(current, list):
                current[:] = values
                return current
            if kind == "tuple" and hasattr(current, "_make") and len(old) == len(values):
                return current._make(values)
            if kind == "deque":
                return collections.deque(values, node["maxlen"])
            return COLLECTIONS.get(kind, list)(values)

        return finish


def _holds_state(value: Any) -> bool:
    if _frameworks.is_tensor(value) or stateful(value):
        return True
    if isinstance(value, Mapping):
        return any(map(_holds_state, value.values()))
    return isinstance(value, _SEQUENCES) and any(map(_holds_state, value))
