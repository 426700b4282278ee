"""The tensors that a restore fills."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .. import _frameworks
from .._arguments import Bounds
from .._errors import ArgumentError, DeviceError, MismatchError, OutOfMemoryError
from .._frameworks.base import HOST, Framework, View
from .._frameworks.dtypes import can_fill, stored_name
from .objects import Owner


class Targets:
    """Chooses a target for each saved tensor: the state's own tensor, or else a new one."""

    def __init__(
        self, stored: Iterable[tuple[str, str, list[int]]], stream: object, uses_gpus: bool
    ) -> None:
        #: One fill has one target for each name, so a name with several targets needs more rounds.
        #: Each round has its targets, and the slices of those that are shards of DTensors.
        self.rounds: list[tuple[dict[str, Any], dict[str, list[Bounds]]]] = []
        #: A slice of each stored tensor that covers its targets. An empty one is the whole tensor.
        self.reads: dict[str, list[Bounds]] = {}
        #: Each stored tensor that the fill or an object's loader will convert, with its new dtype.
        self.conversions: set[tuple[str, str]] = set()
        #: The state's own tensors that get values, in place or from an object's loader.
        self.current: list[Any] = []
        #: The GPUs of the tensors that are filled in place.
        self.gpus: list[int] = []
        self._stored = {name: (dtype, shape) for name, dtype, shape in stored}
        self._stream = stream
        self._uses_gpus = uses_gpus  # for new tensors
        self._corners: dict[Any, list[int] | None] = {}  # of DTensors' shards, by their spec
        self._uses: collections.Counter[str] = collections.Counter()  # targets for each name
        self._tied: dict[str, str] = {}  # the name for each of the state's tensors, by identity
        self._filled: set[str] = set()  # the identities of the tensors filled in place
        self._new: dict[tuple[str, type[Framework], str], Any] = {}
        self._sources: dict[int, str] = {}  # the name that fills each target, by the target's id

    def plan(
        self, current: Any, node: dict[str, Any], owner: Owner, like: Any = None
    ) -> Callable[[], Any]:
        """Makes `current` or a new tensor the target. The result returns it once it is filled.

        A new tensor is distributed as the DTensor `like` is, if there is one.
        """
        name = node["tensor"]
        if name not in self._stored:
            raise MismatchError("the checkpoint lacks its tensor")
        dtype = self._stored[name][0]
        if current is not None:
            self.current.append(current)
        if _frameworks.is_tensor(current) and owner.is_strict:
            framework = _frameworks.owning(current)
            if framework.allocates:
                self._fill(name, current, converts=True)
                return lambda: current
            dtype = stored_name(current.dtype)
            self._check(name, dtype, current.shape, converts=True)
        else:
            framework = _frameworks.named(node["framework"])
            if _frameworks.is_tensor(current) and owner is Owner.OPTIMIZER:
                with contextlib.suppress(ArgumentError, MismatchError):
                    self._fill(name, current, converts=False)
                    return lambda: current
            elif _frameworks.is_tensor(current):
                # The object's loader may copy the new tensor into this one.
                self._expect_conversion(name, current.dtype)
                if owner is Owner.HOOKED_MODULE:
                    with contextlib.suppress(ArgumentError):
                        view = _frameworks.owning(current).view(current)
                        self._check_tie(name, view, view.identity())
        if like is not None and (name, framework, dtype) not in self._new:
            self._distribute(name, framework, like, node.get("sharded", False))
        if (name, framework, dtype) not in self._new:
            self._new[name, framework, dtype] = self._allocate(name, framework, dtype, node["gpu"])
        new = self._new[name, framework, dtype]
        return lambda: framework.in_place_of(current, new, node.get("weak", False))

    def expect_cast(self, value: Any, dtype: object) -> None:
        """Notes that an object's loader will cast this value, if it is a target, to that dtype."""
        if id(value) in self._sources:
            self._expect_conversion(self._sources[id(value)], dtype)

    def _expect_conversion(self, name: str, dtype: object) -> None:
        with contextlib.suppress(ArgumentError):  # a dtype that cannot be stored
            if (target := stored_name(dtype)) != self._stored[name][0]:
                self.conversions.add((name, target))

    def _check_tie(self, name: str, view: View, identity: str) -> None:
        first = self._tied.setdefault(identity, name)
        if first != name and 0 not in view.shape:
            raise MismatchError(f"it is tied to {first!r}, but was not when saved")

    def _check(self, name: str, dtype: str, shape: Iterable[int], converts: bool) -> None:
        saved_dtype, saved_shape = self._stored[name]
        if list(shape) != saved_shape:
            raise MismatchError(f"it has shape {list(shape)}, but was saved with {saved_shape}")
        if dtype != saved_dtype and not (converts and can_fill(dtype, saved_dtype)):
            raise MismatchError(f"it is {dtype}, but was saved as {saved_dtype}")
        if dtype != saved_dtype:
            self.conversions.add((name, dtype))

    def _fill(self, name: str, whole: Any, converts: bool) -> None:
        is_sharded = _frameworks.is_dtensor(whole)
        tensor = whole._local_tensor if is_sharded else whole
        view = _frameworks.owning(tensor).view(tensor)
        corner, shape = self._place_of(whole) if is_sharded else ([], view.shape)
        self._check(name, view.dtype, shape, converts)
        identity = view.identity()
        self._check_tie(name, view, identity)
        if 0 in view.shape or identity in self._filled or corner is None:
            return
        if any(n > 1 and step == 0 for n, step in zip(view.shape, view.strides, strict=True)):
            raise MismatchError("it is an expanded view, whose elements share their memory")
        self._filled.add(identity)
        if view.ordinal != HOST and view.ordinal not in self.gpus:
            self.gpus.append(view.ordinal)
        pairs = zip(corner, view.shape, strict=True) if shape != view.shape else ()
        self._add(name, tensor, [(at, at + size, 1) for at, size in pairs])
        self._sources[id(whole)] = name

    def _place_of(self, whole: Any) -> tuple[list[int] | None, Sequence[int]]:
        """The corner of this rank's shard of a DTensor, and the stored shape of the whole."""
        from .._frameworks.torch import stored_sizes
        from .._group.places import corner_of

        if whole._spec not in self._corners:
            self._corners[whole._spec] = corner_of(whole)
        return self._corners[whole._spec], stored_sizes(whole.shape, whole.dtype)

    def _add(self, name: str, tensor: Any, bounds: list[Bounds]) -> None:
        if self._uses[name] == len(self.rounds):
            self.rounds.append(({}, {}))
        targets, slices = self.rounds[self._uses[name]]
        targets[name] = tensor
        if bounds:
            slices[name] = bounds
        self.reads[name] = bounds if self.reads.get(name, bounds) == bounds else []
        self._uses[name] += 1
        self._sources[id(tensor)] = name

    def _distribute(
        self, name: str, framework: type[Framework], like: Any, was_sharded: bool
    ) -> None:
        """Makes a new DTensor for a tensor that has the shape of `like`, or was a DTensor."""
        import torch
        from torch.distributed import tensor as distributed

        dtype, shape = self._stored[name]
        adapter = framework(like.device)
        native_dtype = adapter.native_dtype(dtype)
        with adapter.on_stream(self._stream):
            if shape and shape == list(like.shape):
                new = torch.empty_like(like, dtype=native_dtype)
            elif was_sharded:  # such as the means of rows that a factored optimizer keeps
                same = {d for d, size in enumerate(shape[: like.ndim]) if size == like.shape[d]}
                placements = [
                    each if getattr(each, "dim", None) in same else distributed.Replicate()
                    for each in like.placements
                ]
                new = distributed.empty(
                    shape, dtype=native_dtype, device_mesh=like.device_mesh, placements=placements
                )
            else:
                return
        self._fill(name, new, converts=False)
        self._new[name, framework, dtype] = new

    def _allocate(self, name: str, framework: type[Framework], dtype: str, saved_on: int) -> Any:
        # Another rank may have saved the tensor, so a GPU in use now is preferred to the saved one.
        gpu = saved_on if saved_on in self.gpus else next(iter(self.gpus), None)
        try:
            on_gpu = saved_on != HOST and framework.allocates and self._uses_gpus
            adapter = framework(gpu if on_gpu else "cpu")
        except DeviceError:
            adapter = framework("cpu")
        native_dtype = adapter.native_dtype(dtype)
        maker = adapter if framework.allocates else _frameworks.named("np")(None)
        try:
            with maker.on_stream(self._stream):
                tensor, _ = maker.allocate(native_dtype, tuple(self._stored[name][1]))
        except MemoryError:
            raise OutOfMemoryError(f"there is no room for a new tensor {name!r}") from None
        self._add(name, tensor, [])
        return tensor
