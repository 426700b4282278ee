from collections.abc import Mapping
from typing import Any

from . import _frameworks, _native
from ._arguments import text_of
from ._errors import ArgumentError
from ._frameworks.base import Framework, View
from ._streams import order_after_streams


def source_of(tensor: Any, name: object) -> tuple[type[Framework], View, object]:
    """Its framework, where its values lie, and what keeps those alive."""
    try:
        framework = _frameworks.owning(tensor)
        return framework, *framework.source(tensor)
    except ArgumentError as error:
        raise ArgumentError(f"{name!r} cannot be saved: {error}") from None


class Sources:
    """The tensors of one save."""

    def __init__(self) -> None:
        self.views: dict[str, View] = {}
        self.held: list[object] = []
        self._places: set[tuple[type[Framework], int]] = set()

    @classmethod
    def of(cls, tensors: Mapping[str, Any]) -> "Sources":
        if not isinstance(tensors, Mapping):
            raise ArgumentError(f"the tensors must be a dict, not a {type(tensors).__name__}")
        sources = cls()
        for name, tensor in tensors.items():
            sources.add(text_of(name, "a tensor's name"), *source_of(tensor, name))
        return sources

    def add(self, name: str, framework: type[Framework], view: View, owner: object) -> None:
        self.views[name] = view
        self.held.append(owner)
        self._places.add((framework, view.ordinal))

    def order(self, request: _native.SaveRequest, stream: object) -> bool:
        """Makes the save follow their work, and says whether their later work follows it too."""
        # An immutable framework has no stream to name, and may give a buffer away at any time.
        return order_after_streams(request, self._places, stream) and all(
            framework.allocates for framework, _ in self._places
        )
