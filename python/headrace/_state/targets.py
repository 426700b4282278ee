"""The tensors that a restore fills."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from .. import _frameworks
from .._errors import ArgumentError, DeviceError, MismatchError, OutOfMemoryError
from .._frameworks.base import HOST, Framework, View
from .._frameworks.dtypes import can_fill, stored_name
from .objects import Owner


class Targets:
    def __init__(self, stored: Iterable[tuple[str, str, list[int]]], stream: object) -> None:
        #: One load fills each name once, so a name that has several targets takes several.
        self.rounds: list[dict[str, Any]] = []
        self._stored = {name: (dtype, shape) for name, dtype, shape in stored}
        self._stream = stream
        self._names: dict[str, str] = {}  # of the targets that exist, by identity
        self._gpus: list[int] = []  # that those are on
        self._new: dict[tuple[str, type[Framework], str], Any] = {}

    def plan(self, current: Any, node: dict[str, Any], owner: Owner) -> Callable[[], Any]:
        """Takes `current` for a target, or else a new one. The result gives it once it is full."""
        name = node["tensor"]
        if name not in self._stored:
            raise MismatchError("the checkpoint lacks its tensor")
        dtype = self._stored[name][0]
        if _frameworks.is_tensor(current) and owner.is_strict:
            framework = _frameworks.owning(current)
            if framework.allocates:
                self._fill(name, current, framework.view(current), converts=True)
                return lambda: current
            dtype = stored_name(current.dtype)
            self._check(name, dtype, current.shape, converts=True)
        else:
            framework = _frameworks.named(node["framework"])
            if _frameworks.is_tensor(current) and owner is Owner.OPTIMIZER:
                with contextlib.suppress(ArgumentError, MismatchError):
                    self._fill(name, current, _frameworks.owning(current).view(current), False)
                    return lambda: current
        if (name, framework, dtype) not in self._new:
            self._new[name, framework, dtype] = self._allocate(name, framework, dtype, node["gpu"])
        new = self._new[name, framework, dtype]
        return lambda: framework.in_place_of(current, new, node.get("weak", False))

    def _check(self, name: str, dtype: str, shape: Iterable[int], converts: bool) -> None:
        saved_dtype, saved_shape = self._stored[name]
        if list(shape) != saved_shape:
            raise MismatchError(f"it has shape {list(shape)}, but was saved with {saved_shape}")
        if dtype != saved_dtype and not (converts and can_fill(dtype, saved_dtype)):
            raise MismatchError(f"it is {dtype}, but was saved as {saved_dtype}")

    def _fill(self, name: str, tensor: Any, view: View, converts: bool) -> None:
        self._check(name, view.dtype, view.shape, converts)
        identity = view.identity()
        if 0 in view.shape or self._names.get(identity) == name:
            return
        if identity in self._names:
            raise MismatchError(f"it is tied to {self._names[identity]!r}, but was not when saved")
        if any(n > 1 and step == 0 for n, step in zip(view.shape, view.strides, strict=True)):
            raise MismatchError("it is an expanded view, whose elements share their memory")
        self._names[identity] = name
        if view.ordinal != HOST and view.ordinal not in self._gpus:
            self._gpus.append(view.ordinal)
        self._add(name, tensor)

    def _add(self, name: str, tensor: Any) -> None:
        if all(name in targets for targets in self.rounds):
            self.rounds.append({})
        next(targets for targets in self.rounds if name not in targets)[name] = tensor

    def _allocate(self, name: str, framework: type[Framework], dtype: str, saved_on: int) -> Any:
        # Another rank may have saved it, so the GPUs in use now count for more than its number.
        gpu = saved_on if saved_on in self._gpus else next(iter(self._gpus), None)
        try:
            adapter = framework(gpu if saved_on != HOST and framework.allocates else "cpu")
        except DeviceError:
            adapter = framework("cpu")
        native_dtype = adapter.native_dtype(dtype)
        maker = adapter if framework.allocates else _frameworks.named("np")(None)
        try:
            with maker.on_stream(self._stream):
                tensor, _ = maker.allocate(native_dtype, tuple(self._stored[name][1]))
        except MemoryError:
            raise OutOfMemoryError(f"there is no room for a new tensor {name!r}") from None
        self._add(name, tensor)
        return tensor
