"""The tensors that a restore fills."""

from collections.abc import Callable, Iterable
from typing import Any

from .. import _frameworks
from .._errors import ArgumentError, DeviceError, MismatchError, OutOfMemoryError
from .._frameworks.base import HOST, View


class Targets:
    def __init__(self, stored: Iterable[tuple[str, str, list[int]]], stream: object) -> None:
        #: One load fills each name once, so a name that has several targets takes several.
        self.rounds: list[dict[str, Any]] = []
        self._stored = {name: (dtype, shape) for name, dtype, shape in stored}
        self._stream = stream
        self._names: dict[str, str] = {}  # of the targets that exist, by identity
        self._gpus: list[int] = []  # that those are on
        self._new: dict[tuple[str, str], Any] = {}

    def plan(self, current: Any, node: dict[str, Any], must_fit: bool) -> Callable[[], Any]:
        """Takes `current` for a target, or else a new one. The result gives it once it is full."""
        name = node["tensor"]
        if _frameworks.is_tensor(current) and _frameworks.owning(current).allocates:
            try:
                self._fill(name, current, _frameworks.owning(current).view(current), must_fit)
                return lambda: current
            except (ArgumentError, MismatchError):
                if must_fit:
                    raise
        elif must_fit and _frameworks.is_tensor(current):
            self._check_shape(name, current.shape)
        framework = _frameworks.named(node["framework"])
        if (name, node["framework"]) not in self._new:
            self._new[name, node["framework"]] = self._allocate(name, node)
        new = self._new[name, node["framework"]]
        return lambda: framework.in_place_of(current, new)

    def _check_shape(self, name: str, shape: Iterable[int]) -> None:
        if list(shape) != (saved := self._stored[name][1]):
            raise MismatchError(f"it has shape {list(shape)}, but was saved with {saved}")

    def _fill(self, name: str, tensor: Any, view: View, converts: bool) -> None:
        self._check_shape(name, view.shape)
        dtypes = {view.dtype, self._stored[name][0]}
        if len(dtypes) > 1 and not (converts and dtypes <= {"F64", "F32", "F16", "BF16"}):
            raise MismatchError(f"it is {view.dtype}, but was saved as {self._stored[name][0]}")
        identity = view.identity()
        if 0 in view.shape or self._names.get(identity) == name:
            return
        if identity in self._names:
            raise MismatchError(f"it is tied to {self._names[identity]!r}, but was not when saved")
        self._names[identity] = name
        if view.ordinal != HOST and view.ordinal not in self._gpus:
            self._gpus.append(view.ordinal)
        self._add(name, tensor)

    def _add(self, name: str, tensor: Any) -> None:
        if all(name in targets for targets in self.rounds):
            self.rounds.append({})
        next(targets for targets in self.rounds if name not in targets)[name] = tensor

    def _allocate(self, name: str, node: dict[str, Any]) -> Any:
        dtype, shape = self._stored[name]
        framework = _frameworks.named(node["framework"])
        # Another rank may have saved it, so the GPUs in use now count for more than its number.
        gpu = node["gpu"] if node["gpu"] in self._gpus else next(iter(self._gpus), None)
        try:
            adapter = framework(gpu if node["gpu"] != HOST and framework.allocates else "cpu")
        except DeviceError:
            adapter = framework("cpu")
        native_dtype = adapter.native_dtype(dtype)
        maker = adapter if framework.allocates else _frameworks.named("np")(None)
        try:
            with maker.on_stream(self._stream):
                tensor, _ = maker.allocate(native_dtype, tuple(shape))
        except MemoryError:
            raise OutOfMemoryError(f"there is no room for a new tensor {name!r}") from None
        self._add(name, tensor)
        return tensor
