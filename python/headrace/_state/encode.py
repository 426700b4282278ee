"""Encoding a nested state as JSON and a dict of tensors."""

import collections
import contextlib
import enum
import json
import math
from collections.abc import Collection, Mapping
from typing import Any

from .. import _frameworks
from .._arguments import Names
from .._errors import ArgumentError
from .._save import Sources, source_of
from .export import description_of
from .identity import Identities
from .kinds import (
    COLLECTIONS,
    FACTORIES,
    MAPPINGS,
    PerRank,
    Stateful,
    child_path,
    class_name,
    encode_leaf,
    fields_of,
    is_generator,
    loaded_type,
    stateful,
    unwrapped,
)
from .objects import has_flat_shards
from .selection import Selection, Unmatched
from .wrapped import as_real, is_complex128, is_subclass

#: The size from which a tensor counts as data, and not as a counter or a statistic.
LARGE_BYTES = 16 << 10


class EncodedState:
    """A state's JSON, the tensors that the JSON names, and what a save must know of those.

    `root` is the path of the state itself. `rank` goes into the names of the tensors in `own`.
    The tensors named in `differing` are added to `own` if they are `plain`.
    """

    def __init__(
        self,
        state: Any,
        names: Names | None = None,
        rank: int = 0,
        root: str = "",
        differing: Collection[str] = (),
    ) -> None:
        self.sources = Sources()
        self.own: set[str] = set()  #: The tensors that differ between ranks.
        self.dtensors: dict[str, Any] = {}  #: The view of each is that of this rank's shard.
        self.specs: dict[str, Any] = {}  #: The shape, mesh and placements of each DTensor.
        self.modules: list[Any] = []
        self.optimizers: list[Any] = []
        self.has_objects = False
        self._selection = None if names is None else Selection(names, state)
        self._identities = Identities(state)
        self._torch_tensor = loaded_type("torch", "Tensor")
        self._dtensor = loaded_type("torch.distributed.tensor", "DTensor")
        self._names_at: dict[object, list[str]] = {}  # so that tied tensors are stored once
        self._tensor_nodes: list[dict[str, Any]] = []
        self._of_optimizers: set[str] = set()
        # These three describe the place of the value that is being encoded.
        self._is_own = False
        self._is_whole = False  # `names` leaves out nothing here
        self._module_path: str | None = None
        try:
            node = self._node(state, root)
        except RecursionError:
            raise ArgumentError("the state holds itself, or nests too deep") from None
        if self._selection:
            self._add_needed(self._selection)
        #: The tensors that are neither DTensors nor per rank by their place in the state.
        self.plain = self.sources.views.keys() - self.own - self.dtensors.keys()
        self.differing = self.plain.intersection(differing)
        self.own |= self.differing
        self._mark_differing()
        if rank:
            self._rename_own(f"@{rank}")
        try:
            self.text = json.dumps(node, separators=(",", ":"), check_circular=False)
        except (RecursionError, ValueError) as error:
            raise ArgumentError(f"the state cannot be saved: {error}") from None

    def trained(self) -> set[str]:
        """The tensors that only an optimizer's step changes: its parameters and its state."""
        from .._frameworks.torch import plain_parts

        groups = [group["params"] for each in self.optimizers for group in each.param_groups] or [
            [each for each in module.parameters() if each.requires_grad] for module in self.modules
        ]
        addresses = {
            part.data_ptr() for group in groups for each in group for part in plain_parts(each)
        }
        return {
            name
            for name, view in self.sources.views.items()
            # An optimizer's scalars include its learning rate, which a scheduler changes.
            if view.address in addresses
            or (name in self._of_optimizers and math.prod(view.shape) > 1)
        }

    def _add_needed(self, selection: Selection) -> None:
        self._selection = None
        for each in selection.needed(self.modules, self.optimizers):
            self._is_own, self._module_path = each.is_own, each.module
            each.node.clear()
            each.node.update(node := self._tensor(each.tensor, each.path))
            if "tensor" in node:
                self._tensor_nodes.append(each.node)

    def _mark_differing(self) -> None:
        """Marks the differing tensors that a restore at another world size must report."""
        if not self.differing:
            return
        buffers = {
            each.data_ptr()
            for module in self.modules
            for each in module.buffers()
            if type(each) is self._torch_tensor
        }
        for node in self._tensor_nodes:
            if node["tensor"] in self.differing:
                view = self.sources.views[node["tensor"]]
                is_minor = view.address in buffers or math.prod(view.shape) <= 1
                if not is_minor or view.size() >= LARGE_BYTES:
                    node["differs"] = True

    def _rename_own(self, suffix: str) -> None:
        for node in self._tensor_nodes:
            if node["tensor"] in self.own:
                node["tensor"] += suffix
        for name in self.own:
            self.sources.views[name + suffix] = self.sources.views.pop(name)
        self._of_optimizers |= {name + suffix for name in self.own & self._of_optimizers}
        self.own = {name + suffix for name in self.own}

    def _node(self, value: Any, where: str) -> Any:
        if isinstance(value, self._torch_tensor):
            return self._selected(value, where)
        if type(value) is dict:
            return self._mapping(value, where)
        if (leaf := encode_leaf(value)) is not NotImplemented:
            return leaf
        if _frameworks.is_tensor(value):
            return self._selected(value, where)
        if isinstance(value, PerRank):
            return {"per_rank": self._within(value.value, where, _is_own=True)}
        if isinstance(value, enum.Enum):
            return {
                "enum": [value.name, self._node(value.value, where)],
                "class": class_name(value),
            }
        if accessor := stateful(value := unwrapped(value)):
            if not self._is_own and has_flat_shards(value):
                return self._node(PerRank(value), where)
            return self._object(value, accessor, where)
        return self._container(value, where)

    def _container(self, value: Any, where: str) -> Any:
        if isinstance(value, list):
            return self._items(value, where)
        for kind, collection in COLLECTIONS.items():
            if isinstance(value, collection):
                limit = {"maxlen": value.maxlen} if kind == "deque" else {}
                return {kind: self._items(value, where)} | limit
        if isinstance(value, Mapping):
            return self._mapping(value, where)
        if (fields := fields_of(value)) is not None:
            return {"record": self._mapping(fields, where), "class": class_name(value)}
        raise ArgumentError(
            f"{where or 'the state'!r} is of type {type(value).__name__}, which cannot be saved "
            "without pickle; convert it to plain values, or give it state_dict and load_state_dict"
        )

    def _within(self, value: Any, where: str, **place: object) -> Any:
        """Encodes a value with those attributes of its place changed."""
        outer = {name: vars(self)[name] for name in place}
        vars(self).update(place)
        node = self._node(value, where)
        vars(self).update(outer)
        return node

    def _object(self, value: Any, accessor: Stateful, where: str) -> dict[str, Any]:
        self.has_objects = True
        if isinstance(value, loaded_type("torch.nn", "Module")):
            self.modules.append(value)
            node = self._within(accessor.get(), where, _module_path=where)
            return {"object": node} | description_of(value)
        before = len(self._tensor_nodes)
        is_own = self._is_own or is_generator(value)
        node = self._within(accessor.get(), where, _is_whole=True, _is_own=is_own)
        if isinstance(value, loaded_type("torch.optim", "Optimizer")):
            self.optimizers.append(value)
            self._of_optimizers.update(each["tensor"] for each in self._tensor_nodes[before:])
        return {"object": node} | self._identities.describe(value)

    def _items(self, values: Any, where: str) -> list[Any]:
        return [self._node(value, child_path(where, at)) for at, value in enumerate(values)]

    def _mapping(self, mapping: Mapping[Any, Any], where: str) -> dict[str, Any]:
        kind = next(
            (name for name, type_ in MAPPINGS.items() if isinstance(mapping, type_)), "dict"
        )
        pairs = [
            [
                key if type(key) is str else self._key(key, where),
                self._node(value, child_path(where, key)),
            ]
            for key, value in mapping.items()
        ]
        node: dict[str, Any] = {kind: pairs}
        if isinstance(mapping, collections.defaultdict):
            is_known = mapping.default_factory in FACTORIES.values()
            node["factory"] = getattr(mapping.default_factory, "__name__", "") if is_known else None
        # In a PyTorch module's state, `_metadata` records the version of each layer.
        if kind == "ordered_dict" and (versions := vars(mapping).get("_metadata")) is not None:
            node["metadata"] = self._node(versions, where)
        return node

    def _key(self, key: Any, where: str) -> Any:
        if _frameworks.is_tensor(key) or stateful(key):
            raise ArgumentError(f"{where or 'the state'!r} has a {type(key).__name__} for a key")
        return self._node(key, child_path(where, key))

    def _selected(self, tensor: Any, where: str) -> dict[str, Any]:
        path = where.replace("_orig_mod.", "")
        if not path.isascii():
            path = path.encode(errors="backslashreplace").decode()
        if selection := self._selection:
            module = self._module_path
            if not (selection.matches(path, module) or self._is_whole):
                node = {"omitted": None}
                selection.unmatched.append(Unmatched(tensor, path, module, self._is_own, node))
                return node
        return self._tensor(tensor, path)

    def _tensor(self, tensor: Any, path: str) -> dict[str, Any]:
        if type(tensor) is self._torch_tensor and not tensor.is_complex():
            return self._stored(tensor, path)
        if is_complex128(tensor):
            return {"complex128": self._tensor(as_real(tensor), path)}
        if isinstance(tensor, self._dtensor):
            local = tensor._local_tensor
            if not (self._is_own or is_subclass(local)):
                return self._stored(local, path, tensor) | {"sharded": True}
            # Nothing tells where the inner tensors of a subclass lie in the whole.
            return {"local": self._within(local, path, _is_own=True, _selection=None)}
        return self._subclass(tensor, path) if is_subclass(tensor) else self._stored(tensor, path)

    def _subclass(self, tensor: Any, path: str) -> dict[str, Any]:
        from .._frameworks.torch import inner_tensors

        inner = inner_tensors(tensor)
        node = {
            "subclass": {key: self._tensor(each, f"{path}.{key}") for key, each in inner.items()},
            "class": class_name(tensor),
            "shape": list(tensor.shape),
            "strides": tensor.stride(),
        }
        return node | context_of(tensor)

    def _stored(self, tensor: Any, path: str, whole: Any = None) -> dict[str, Any]:
        framework, view, owner = source_of(tensor, path)
        views = self.sources.views
        # An empty shard has no address, and must be tied only where the other ranks' shards are.
        place = view.address or (view.identity() if whole is None else tensor.untyped_storage())
        names = self._names_at.setdefault((place, whole is None), [])
        name = (
            next((n for n in names if views[n].identity() == view.identity()), None)
            if names
            else None
        )
        if name is None:
            name = path
            while name in views or name == "__metadata__":
                name += "_"
            names.append(name)
            self.sources.add(name, framework, view, owner)
            if whole is not None:
                self.dtensors[name], self.specs[name] = whole, whole._spec
        if self._is_own:
            self.own.add(name)
        node = {"tensor": name, "framework": framework.__name__.lower(), "gpu": view.ordinal}
        if not framework.allocates and tensor.weak_type:
            node["weak"] = True
        self._tensor_nodes.append(node)
        return node


def context_of(tensor: Any) -> dict[str, Any]:
    """What a subclass has besides its inner tensors, as "context", if that is plain values."""
    with contextlib.suppress(ArgumentError):
        context = EncodedState(tensor.__tensor_flatten__()[1])
        if not (context.sources.views or context.has_objects):
            return {"context": json.loads(context.text)}
    return {}
