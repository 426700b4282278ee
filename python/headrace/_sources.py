"""The tensors that a save reads, as views of their memory."""

from collections.abc import Mapping
from typing import Any

from . import _frameworks, _native
from ._arguments import text_of
from ._errors import ArgumentError
from ._frameworks.base import Framework, View
from ._streams import order_after_streams


def source_of(tensor: Any, name: object) -> tuple[type[Framework], View, object]:
    """A tensor's framework, the view of its memory, and the object that keeps that alive."""
    try:
        framework = _frameworks.owning(tensor)
        return framework, *framework.source(tensor)
    except ArgumentError as error:
        raise ArgumentError(f"{name!r} cannot be saved: {error}") from None


class Sources:
    """The tensors of one save. `held` keeps the memory of `views` alive."""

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
        """Orders the save after the work queued on the tensors.

        Returns whether later work on them is ordered after the save's snapshot too.
        """
        # An immutable framework has no stream to name, and may donate a buffer at any time.
        return order_after_streams(request, self._places, stream) and all(
            framework.allocates for framework, _ in self._places
        )
