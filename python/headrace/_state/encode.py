"""Encoding a nested state as JSON and a dict of tensors."""

import collections
import json
from collections.abc import Mapping
from typing import Any

from .. import _frameworks
from .._errors import ArgumentError
from .._save import Sources, source_of
from .kinds import COLLECTIONS, FACTORIES, MAPPINGS, encode_leaf, stateful


def encode_state(state: Any) -> tuple[str, Sources]:
    """Returns the state's JSON, and the tensors that the JSON names."""
    encoder = _Encoder()
    try:
        node = encoder.node(state, "")
    except RecursionError:
        raise ArgumentError("the state holds itself, or nests too deep") from None
    try:
        return json.dumps(node, separators=(",", ":")), encoder.sources
    except (RecursionError, ValueError) as error:
        raise ArgumentError(f"the state cannot be saved: {error}") from None


def child_path(where: str, key: object) -> str:
    return f"{where}.{key}" if where else str(key)


class _Encoder:
    def __init__(self) -> None:
        self.sources = Sources()
        self._names: dict[str, str] = {}  # by identity, so that tied tensors are stored once

    def node(self, value: Any, where: str) -> Any:
        if (leaf := encode_leaf(value)) is not NotImplemented:
            return leaf
        if _frameworks.is_tensor(value):
            return self._tensor(value, where)
        if accessor := stateful(value):
            return {"object": self.node(accessor.get(), where)}
        if isinstance(value, list):
            return self._items(value, where)
        for kind, collection in COLLECTIONS.items():
            if isinstance(value, collection):
                limit = {"maxlen": value.maxlen} if kind == "deque" else {}
                return {kind: self._items(value, where)} | limit
        if isinstance(value, Mapping):
            return self._mapping(value, where)
        raise ArgumentError(
            f"{where or 'the state'!r} is of type {type(value).__name__}, which cannot be saved "
            "without pickle; convert it to plain values, or give it state_dict and load_state_dict"
        )

    def _items(self, values: Any, where: str) -> list[Any]:
        return [self.node(value, child_path(where, at)) for at, value in enumerate(values)]

    def _mapping(self, mapping: Mapping[Any, Any], where: str) -> dict[str, Any]:
        kind = next(
            (name for name, type_ in MAPPINGS.items() if isinstance(mapping, type_)), "dict"
        )
        pairs = [
            [
                key if type(key) is str else self._key(key, where),
                self.node(value, child_path(where, key)),
            ]
            for key, value in mapping.items()
        ]
        node: dict[str, Any] = {kind: pairs}
        if isinstance(mapping, collections.defaultdict):
            is_known = mapping.default_factory in FACTORIES.values()
            node["factory"] = getattr(mapping.default_factory, "__name__", "") if is_known else None
        # In a PyTorch module's state, `_metadata` records the version of each layer.
        if kind == "ordered_dict" and (versions := vars(mapping).get("_metadata")) is not None:
            node["metadata"] = self.node(versions, where)
        return node

    def _key(self, key: Any, where: str) -> Any:
        if _frameworks.is_tensor(key) or stateful(key):
            raise ArgumentError(f"{where or 'the state'!r} has a {type(key).__name__} for a key")
        return self.node(key, child_path(where, key))

    def _tensor(self, tensor: Any, where: str) -> dict[str, Any]:
        framework, view, owner = source_of(tensor, where)
        identity = view.identity()
        name = self._names.get(identity)
        if name is None:
            name = where.encode(errors="backslashreplace").decode()
            while name in self.sources.views or name == "__metadata__":
                name += "_"
            self._names[identity] = name
            self.sources.add(name, framework, view, owner)
        node = {"tensor": name, "framework": framework.__name__.lower(), "gpu": view.ordinal}
        return node | ({"weak": True} if getattr(tensor, "weak_type", False) else {})
