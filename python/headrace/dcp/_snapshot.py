"""The snapshot behind `dcp.async_save`. PyTorch calls taking it "staging"."""

import copy
import threading
import time
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed._shard.sharded_tensor.api import ShardedTensor

from .. import _native
from .._errors import ArgumentError
from .._report import Report, report_from
from .._save import Sources, source_of
from .._state.encode import EncodedState
from .._state.wrapped import is_complex128, is_subclass

_SECONDS_TO_START = 30
_SECONDS_TO_PLAN = 600


class StateSnapshot:
    """A snapshot of a state, for one save on a thread of PyTorch's.

    The planner gets the live tensors, which it only describes and picks from. Each tensor that it
    picks is then found in the snapshot by its address and layout.
    """

    def __init__(
        self, state: Mapping[str, Any], request: _native.SaveRequest, stream: object
    ) -> None:
        self._sources = Sources()
        self.has_nested_tensors = False
        with torch.no_grad():
            self.state = {key: self._copy(value, key, False) for key, value in state.items()}
        is_ordered = self._sources.order(request, stream)
        native = _native.HeldSnapshot(self._sources.views, request)
        if not is_ordered:
            self._sources.order(request, stream)  # waits for the copies, as it did for the work
        self._native: _native.HeldSnapshot | None = native
        self._is_whole = native.is_whole()
        self._thread: threading.Thread | None = None
        self._is_writing = False
        self._claimed = threading.Event()
        self._released = threading.Event()

    def claim(self) -> None:
        """Records that this thread is the one that saves the snapshot."""
        self._thread = threading.current_thread()
        self._claimed.set()

    def save(self, tensors: Mapping[str, Any], path: bytes, request: _native.SaveRequest) -> Report:
        native = self._native
        if native is None:
            raise ArgumentError("the staged state was let go before it was saved")
        self._is_writing = True
        keys = {name: source_of(tensor, name)[1].identity() for name, tensor in tensors.items()}
        return report_from(native.save(keys, path, request))

    def release(self) -> None:
        """Frees the snapshot. Anything that has not been written by now is dropped."""
        self._native = None
        self._sources = Sources()
        self.state = {}
        self._claimed.set()
        self._released.set()

    def wait_until_reusable(self) -> None:
        """Returns when the tensors may change: at once, unless some did not fit in the snapshot."""
        try:
            if not self._claimed.wait(_SECONDS_TO_START):
                raise ArgumentError("this writer stages only the saves that it writes itself")
            deadline = time.monotonic() + _SECONDS_TO_PLAN
            while not self._is_whole and self._is_in_use() and not self._released.wait(0.05):
                if not (
                    self._is_writing or self._is_on_own_thread() or time.monotonic() < deadline
                ):
                    raise ArgumentError(
                        "the staged save has not begun to write, and may have failed"
                    )
        except BaseException:
            self.release()
            raise

    def wait_until_saved(self) -> None:
        if self._thread and self._is_on_own_thread() and self._is_in_use():
            self._thread.join()

    def _is_on_own_thread(self) -> bool:
        """Whether the saving thread ends with its save, the only sign of failure a writer gets."""
        return self._thread is not None and self._thread.name.startswith("AsyncCheckpoint")

    def _is_in_use(self) -> bool:
        thread = self._thread
        return thread is not None and thread is not threading.current_thread() and thread.is_alive()

    def _copy(self, value: Any, name: object, is_nested: bool) -> Any:
        if isinstance(value, Mapping):
            return {key: self._copy(each, f"{name}.{key}", True) for key, each in value.items()}
        if isinstance(value, list):
            return [self._copy(each, f"{name}.{at}", True) for at, each in enumerate(value)]
        if not isinstance(value, torch.Tensor):
            return copy.deepcopy(value)
        self.has_nested_tensors |= is_nested
        if type(value) in (torch.Tensor, torch.nn.Parameter):
            value = value.detach()  # keeps this memory if the original is given other memory
        for local in _local_tensors(value):
            is_wrapped = is_subclass(local) or is_complex128(local)
            for part in EncodedState(local, root=str(name)).sources.held if is_wrapped else [local]:
                framework, view, owner = source_of(part, name)
                self._sources.add(view.identity(), framework, view, owner)
        return value


def _local_tensors(tensor: Any) -> list[torch.Tensor]:
    if isinstance(tensor, ShardedTensor):
        return [shard.tensor for shard in tensor.local_shards()]
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return list(local.local_shards()) if hasattr(local, "local_shards") else [local]
