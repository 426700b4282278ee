"""Restoring a nested state in place. Everything is planned and checked before anything changes."""

import collections
import contextlib
import copy
import dataclasses
import enum
import json
import re
import sys
import types
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any, TypeAlias

from .. import _frameworks, _native
from .._errors import ArgumentError, FormatError, MismatchError, OutOfMemoryError
from .._load_into import fill
from .._report import Report
from .adapters import adapter_mismatch
from .encode import context_of
from .identity import Identities
from .kinds import (
    COLLECTIONS,
    LEAVES,
    MAPPINGS,
    PerRank,
    Stateful,
    child_path,
    class_name,
    fields_of,
    is_generator,
    is_record_type,
    loaded_class,
    loaded_type,
    new_mapping,
    split,
    stateful,
    unwrapped,
)
from .objects import Owner, group_mismatch, optimizer_casts, optimizer_mismatch, owners_in
from .targets import Targets
from .wrapped import as_complex, as_real, is_complex128, is_subclass

#: Returns a restored value. Call it once the targets are filled.
Finish: TypeAlias = Callable[[], Any]
Stored: TypeAlias = Iterable[tuple[str, str, list[int]]]

_SEQUENCES = (list, tuple, collections.deque)
_TENSOR_KINDS = ("tensor", "complex128", "subclass", "local")
_MODULE_OWNERS = (Owner.MODULE, Owner.HOOKED_MODULE)
#: What torch.compile and DDP put into the keys of a module's state.
_WRAPPER_NAMES = re.compile(r"(?<![^.])(_orig_mod|module)(\.|$)")


def check_restorable(state: Any) -> None:
    is_mutable_tensor = _frameworks.is_tensor(state) and _frameworks.owning(state).allocates
    is_container = isinstance(state, MutableMapping | list) or is_record_type(type(state))
    if not (is_mutable_tensor or is_container or stateful(state)):
        raise ArgumentError(f"a {type(state).__name__} cannot be restored in place; use a dict")


def read_new(
    source: _native.ModelReader, name: str, stored: Stored, text: str, request: _native.Request
) -> tuple[Any, list[Report]]:
    """Makes the value that `text` encodes, with new tensors on the host."""
    restorer = StateRestorer(name, stored, uses_gpus=False)
    finish = restorer.plan(None, text)
    reports = [
        fill(targets, request, None, lambda views: source.fill(views, request))
        for targets, _ in restorer.targets.rounds
    ]
    return finish(), reports


class StateRestorer:
    """Matches a state to its saved JSON. Call `plan`, fill `targets`, and call its result."""

    def __init__(
        self,
        source: str,
        stored: Stored,
        stream: object = None,
        *,
        strict: bool = True,
        has_same_ranks: bool = True,
        uses_gpus: bool = True,
    ) -> None:
        self._source = source
        self._strict = strict
        self._has_same_ranks = has_same_ranks
        self._is_planned = False
        self._parameters: dict[str, Any] = {}  # DTensors, by the path of their optimizer state
        self.targets = Targets(stored, stream, uses_gpus)
        self.modules: list[Any] = []  #: The PyTorch modules in the state, once it is planned.
        self.missing: list[str] = []  #: The paths that only the state has.
        self.unexpected: list[str] = []  #: The paths that only the step has, and are not read.
        self.unfitting: list[str] = []  #: The paths of values for another number of ranks.
        self.of_first_rank: list[str] = []  #: The tensors whose other ranks' values are lost.
        self.other_adapters: list[str] = []  #: What differs in the configs of PEFT adapters.

    def plan(self, state: Any, text: str) -> Finish:
        node = self._decode(json.loads, text)
        self._identities = Identities(state)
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
        elif is_record_type(type(current)):
            fits = kind == "record" or isinstance(current, PerRank)
        else:
            fits = kind in _TENSOR_KINDS or not _frameworks.is_tensor(current)
        if not fits:
            raise self._mismatch(
                where, f"it is a {type(current).__name__}, but was saved as a {kind}"
            )

    def _check_dropped(
        self, current: Any, where: str, owner: Owner, cause: str = "the checkpoint lacks it"
    ) -> None:
        if owner.is_strict and _holds_state(current):
            raise self._mismatch(where, cause)

    def _plan(self, current: Any, node: Any, where: str, owner: Owner) -> Finish:
        kind, payload = split(node)
        if kind == "omitted":
            return lambda: current
        if kind == "per_rank" or isinstance(current, PerRank):
            return self._per_rank(current, payload if kind == "per_rank" else node, where, owner)
        if not self._has_same_ranks and _is_generators(current):
            return self._per_rank(current, node, where, owner)
        if accessor := stateful(current):
            inner = unwrapped(current)
            if kind == "object" and (cause := self._identities.mismatch(inner, node, self._strict)):
                if self._strict:
                    raise self._mismatch(where, cause)
                self.missing.append(where)
                return lambda: current
            if kind == "object" and (cause := adapter_mismatch(inner, node)):
                if self._strict:
                    raise self._mismatch(where, cause)
                self.other_adapters.append(f"{where or 'The state'!r} was restored, but {cause}.")
            node = payload if kind == "object" else node
            finish = self._object(inner, stateful(inner) or accessor, node, where)
            return lambda: (finish(), current)[1]
        if kind == "object":
            if owner is not Owner.USER:
                raise self._mismatch(
                    where, "an object was saved there, and there is none to restore"
                )
            return self._plan(current, payload, where, owner)
        if kind in _TENSOR_KINDS:
            if not _frameworks.is_tensor(current):
                self._check_dropped(current, where, owner)
                current = None
            parameter = self._parameters.get(where.rpartition(".")[0])
            try:
                return self._tensor(current, node, owner, parameter)
            except (ArgumentError, MismatchError) as error:
                raise self._mismatch(where, error) from None
        if kind == "record":
            return self._record(current, node, where, owner)
        if kind in MAPPINGS:
            return self._mapping(current, node, where, owner, lambda _: owner)
        if kind == "list" or kind in COLLECTIONS:
            return self._sequence(current, node, where, owner)
        # A tensor such as the best loss so far may have been None at that step.
        if kind != "jax_key" and not (node is None and _frameworks.is_tensor(current)):
            self._check_dropped(current, where, owner, "it was saved as a plain value")
        if kind == "enum":
            value = self._decode(lambda each: self._enum(current, each, where), node)
        else:
            value = self._decode(lambda each: LEAVES[kind](each), payload)
        return lambda: value

    def _per_rank(self, current: Any, node: Any, where: str, owner: Owner) -> Finish:
        if not self._has_same_ranks:
            self.unfitting.append(where)
            if current is not None:
                return lambda: current
        if current is not None and not isinstance(current, PerRank):
            return self._plan(current, node, where, owner)
        holder = PerRank(None) if current is None else current
        finish = self._plan(holder.value, node, where, owner)

        def finish_holder() -> Any:
            holder.value = finish()
            return holder

        return finish_holder

    def _tensor(self, current: Any, node: Any, owner: Owner, like: Any) -> Finish:
        """`like` is a DTensor that a new tensor is distributed as, or None."""
        kind, payload = split(node)
        like = current if _frameworks.is_dtensor(current) else like
        if kind == "local":
            return self._local_shard(current, payload, owner, like)
        if kind == "subclass":
            return self._subclass(current, node, owner)
        if kind == "tensor":
            if node.get("differs") and not self._has_same_ranks:
                self.of_first_rank.append(payload)
            return self.targets.plan(current, node, owner, like)
        if current is not None and not is_complex128(current) and owner.is_strict:
            raise MismatchError(f"it is {current.dtype}, but was saved as complex128")
        pairs = as_real(current) if is_complex128(current) else None
        finish = self._tensor(pairs, payload, owner, as_real(like) if is_complex128(like) else None)
        is_view = not getattr(current, "is_conj", bool)()
        return lambda: current if (new := finish()) is pairs and is_view else as_complex(new)

    def _local_shard(self, current: Any, node: Any, owner: Owner, like: Any) -> Finish:
        if not self._has_same_ranks or like is None:
            raise MismatchError(
                "it was saved as one rank's shard, and so needs a DTensor and as many ranks"
            )
        local = getattr(current, "_local_tensor", None)
        finish = self._tensor(local, node, owner, None)

        def finish_shard() -> Any:
            if (new := finish()) is local:
                return current
            layout = {"shape": like.shape, "stride": like.stride(), "run_check": False}
            return type(like).from_local(new, like.device_mesh, like.placements, **layout)

        return finish_shard

    def _subclass(self, current: Any, node: Any, owner: Owner) -> Finish:
        from .._frameworks.torch import inner_tensors

        saved = node["class"], node["subclass"].keys(), node["shape"], node.get("context")
        old = inner_tensors(current) if is_subclass(current) else {}
        if old and saved == (
            class_name(current),
            old.keys(),
            list(current.shape),
            context_of(current).get("context"),
        ):
            kind, context = type(current), current.__tensor_flatten__()[1]
        elif current is not None and owner.is_strict:
            raise MismatchError(f"it was saved as a {node['class']} of another kind or shape")
        else:
            old, kind = {}, loaded_class(node["class"])
            if not (hasattr(kind, "__tensor_unflatten__") and "context" in node):
                raise MismatchError(f"a {node['class']} cannot be made; import it, or supply one")
            context = self._plan(None, node["context"], "", Owner.OBJECT)()
        planned = {
            key: self._tensor(old.get(key), each, owner, None)
            for key, each in node["subclass"].items()
        }

        def finish() -> Any:
            inner = {key: each() for key, each in planned.items()}
            if all(each is old.get(key) for key, each in inner.items()):
                return current
            shape = sys.modules["torch"].Size(node["shape"])
            return kind.__tensor_unflatten__(inner, context, shape, tuple(node["strides"]))

        return finish

    def _enum(self, current: Any, node: Any, where: str) -> Any:
        name, value = node["enum"]
        value = self._plan(None, value, where, Owner.OBJECT)()
        kind = _class_for(current, node, lambda kind: issubclass(kind, enum.Enum))
        if kind is None:
            return value
        with contextlib.suppress(ValueError):
            return kind[name] if name in kind.__members__ else kind(value)
        raise self._mismatch(where, f"{kind.__name__} has no member {name}")

    def _record(self, current: Any, node: Any, where: str, owner: Owner) -> Finish:
        old = fields_of(current)
        if old is None:
            self._check_dropped(current, where, owner)
        kind = _class_for(current, node, is_record_type) or types.SimpleNamespace
        pairs = node["record"]["dict"]
        if dataclasses.is_dataclass(kind):
            declared = {each.name for each in dataclasses.fields(kind)}
            for name in (name for name, _ in pairs if name not in declared):
                self._leave_unread(where, name, is_error=self._strict)
            pairs = [pair for pair in pairs if pair[0] in declared]
        finish = self._mapping(old, {"dict": pairs}, where, owner, lambda _: owner)

        def finish_record() -> Any:
            if old is None:
                record = kind.__new__(kind)
            else:
                record = current if owner is Owner.USER else copy.copy(current)
            for name, value in finish().items():
                object.__setattr__(record, name, value)  # a dataclass may be frozen
            return record

        return finish_record

    def _object(self, current: Any, accessor: Stateful, node: Any, where: str) -> Finish:
        if isinstance(current, loaded_type("torch.nn", "Module")):
            self.modules.append(current)
        state, owner_of = accessor.get(), owners_in(current)
        self._check_kind(state, node, where)
        is_optimizer = isinstance(current, loaded_type("torch.optim", "Optimizer"))
        if is_optimizer and not self._take_optimizer(current, node, where):
            self.missing.append(where)
            return lambda: None
        if isinstance(state, Mapping) and not stateful(state):
            finish = self._mapping(state, node, where, Owner.OBJECT, owner_of)
        else:
            finish = self._plan(state, node, where, owner_of(None))
        if owner_of(None) is Owner.OPTIMIZER and (cause := optimizer_mismatch(current, finish())):
            raise self._mismatch(where, cause)
        if is_optimizer:
            for value, dtype in optimizer_casts(current, finish()):
                self.targets.expect_cast(value, dtype)
        # A subclass may keep another state.
        if type(current) is loaded_type("headrace._dataset", "Dataset"):
            try:
                current._check_state_dict(finish())
            except MismatchError as error:
                raise self._mismatch(where, error) from None
        # Before the state is planned, a value is built only to be checked.
        return lambda: self._is_planned and accessor.set(finish())

    def _take_optimizer(self, optimizer: Any, node: Any, where: str) -> bool:
        """False if the optimizer has other parameters than were saved, and that is tolerated."""
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        for number, parameter in enumerate(parameters):
            if _frameworks.is_dtensor(parameter):
                self._parameters[child_path(where, f"state.{number}")] = parameter
        if self._strict:
            return True
        groups = next((each for key, each in split(node)[1] if key == "param_groups"), None)
        return not (
            groups and group_mismatch(optimizer, self._plan(None, groups, where, Owner.OBJECT)())
        )

    def _leave_unread(self, where: str, key: Any, is_error: bool) -> None:
        if is_error:
            raise self._mismatch(where, f"it lacks the saved {key!r}")
        self.unexpected.append(child_path(where, key))

    def _saved_entries(
        self, old: Mapping[Any, Any], node: Any, where: str, owner_of: Callable[[Any], Owner]
    ) -> dict[Any, Any]:
        """The nodes to restore into a mapping, by the keys that they have or get there."""
        example = next((key for key in old if isinstance(key, enum.Enum)), None)
        pairs = split(node)[1]
        saved = {self._plan(example, key, where, Owner.OBJECT)(): each for key, each in pairs}
        if absent := [key for key in old if key not in saved and _frameworks.is_tensor(old[key])]:
            by_bare = {_bare(key): key for key in absent}
            saved = {
                key if key in old else by_bare.pop(_bare(key), key): each
                for key, each in saved.items()
            }
        owner = owner_of("")
        is_top = not where and owner is Owner.USER
        for key in [key for key in saved if key not in old]:
            kind, payload = split(saved[key])
            if kind == "per_rank" and split(payload)[0] == "object":
                kind = "object"
            if self._strict:
                is_unread = owner_of(key) is Owner.MODULE or (is_top and old and kind == "object")
            else:
                is_part = owner is Owner.USER and (is_top or kind in (*_TENSOR_KINDS, "object"))
                is_unread = owner in _MODULE_OWNERS or (is_part and old)
            if is_unread and kind != "omitted":
                self._leave_unread(where, key, self._strict and not is_top)
            if is_unread or kind == "omitted":
                del saved[key]
        if pairs and old and not saved and not self._strict and (is_top or owner in _MODULE_OWNERS):
            raise self._mismatch(where, f"it has none of the saved keys, such as {pairs[0][0]!r}")
        return saved

    def _mapping(
        self, current: Any, node: Any, where: str, owner: Owner, owner_of: Callable[[Any], Owner]
    ) -> Finish:
        if not isinstance(current, Mapping):
            self._check_dropped(current, where, owner)
        old = current if isinstance(current, Mapping) else {}
        saved = self._saved_entries(old, node, where, owner_of)
        for key in [key for key in old if key not in saved]:
            if not self._strict and owner_of(key) is not Owner.OPTIMIZER:
                self.missing.append(child_path(where, key))
                saved[key] = {"omitted": None}
            elif not where and owner is Owner.USER:
                raise self._mismatch(str(key), "the checkpoint lacks it")
            else:
                self._check_dropped(old[key], child_path(where, key), owner_of(key))
        planned = {
            key: self._plan(old.get(key), value, child_path(where, key), owner_of(key))
            for key, value in saved.items()
        }
        versions = self._plan(None, node.get("metadata"), where, Owner.OBJECT)()
        now = getattr(old, "_metadata", None) if isinstance(old, collections.OrderedDict) else None
        if versions and now and now.keys() != versions.keys():
            by_bare = {_bare(key): each for key, each in versions.items()}
            versions |= {key: by_bare.get(_bare(key), each) for key, each in now.items()}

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
        if not self._strict and _holds_state(old[len(items) :]):
            self.missing += [child_path(where, at) for at in range(len(items), len(old))]
            items = items + [{"omitted": None}] * (len(old) - len(items))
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


def _bare(key: Any) -> Any:
    """A key of a module's state, as it is without torch.compile and DDP."""
    return _WRAPPER_NAMES.sub("", key).removesuffix(".") if isinstance(key, str) else key


def _class_for(current: Any, node: Any, fits: Callable[[type], bool]) -> Any:
    """The class of the current value if it fits, or else the saved class if that does, or None."""
    return next(filter(fits, (type(current), loaded_class(node["class"]))), None)


def _is_generators(value: Any) -> bool:
    """A list counts as one value, since its length may depend on the node's number of GPUs."""
    is_list = isinstance(value, list | tuple) and len(value) > 0
    return all(map(is_generator, value if is_list else [value]))


def _holds_state(value: Any) -> bool:
    if _frameworks.is_tensor(value) or stateful(value):
        return True
    if isinstance(value := fields_of(value) or value, Mapping):
        return any(map(_holds_state, value.values()))
    return isinstance(value, _SEQUENCES) and any(map(_holds_state, value))
