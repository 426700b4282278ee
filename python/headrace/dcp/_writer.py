"""Writing a distributed checkpoint: each rank saves its files, and the coordinator commits them."""

import collections
import io
import os
import threading
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from .. import _native
from .._arguments import Path, absolute_path_of, text_of
from .._engine import Engine
from .._errors import ArgumentError
from .._frameworks.dtypes import stored_name
from .._frameworks.torch import stored_sizes
from .._group.save_plan import sharding_info
from .._report import Report, merge_reports, warn_about
from .._save import Sources, make_save_request
from .._state.encode import EncodedState
from .._state.wrapped import is_complex128, is_subclass
from . import _manifest
from ._future import watch_async_save
from ._snapshot import StateSnapshot


class Writer(StorageWriter):
    """Writes a checkpoint to a folder that all ranks see.

    A checkpoint that is there is an error, or with `overwrite` is replaced atomically. `codec`
    packs the files, as in `headrace.save`.

    It is also the stager of `async_save`, and takes a snapshot as `headrace.save_async` does. One
    writer makes one save at a time.
    """

    _synchronize_after_execute = True

    def __init__(
        self,
        path: Path,
        overwrite: bool = False,
        *,
        codec: str | None = None,
        stream: object = None,
        engine: Engine | None = None,
    ) -> None:
        make_save_request(engine, codec=codec)  # rejects a wrong name before the first save
        self._overwrite = bool(overwrite)
        self._codec = codec
        self._folder = absolute_path_of(path)
        self._stream = stream
        self._engine = engine
        self._snapshot: StateSnapshot | None = None
        self._is_snapshot_new = False
        #: The report of this rank's last save.
        self.report: Report | None = None

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return True

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if not self._is_snapshot_new:
            self.close()  # an earlier save must end in its own folder
        if checkpoint_id is not None:
            self._folder = absolute_path_of(checkpoint_id)

    @property
    def should_synchronize_after_execute(self) -> bool:
        return True

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        self.close()
        self._snapshot = StateSnapshot(state_dict, self._request(), self._stream)
        self._is_snapshot_new = True
        return self._snapshot.state

    def synchronize_staging(self) -> None:
        if self._snapshot is not None:
            self._snapshot.wait_until_reusable()

    def close(self) -> None:
        if self._snapshot is not None:
            self._snapshot.wait_until_saved()
            self._snapshot.release()
        self._snapshot = None

    def __getstate__(self) -> dict[str, Any]:
        watch_async_save(self._folder)  # a save in another process pickles its writer
        if self._snapshot is not None and self._is_snapshot_new:
            self._snapshot.release()
            raise ArgumentError("a snapshot cannot go to another process; save on a thread")
        return self.__dict__ | {"_snapshot": None}

    def storage_meta(self) -> None:
        """Every save calls this first, on its own thread."""
        watch_async_save(self._folder)
        if self._snapshot is not None and self._is_snapshot_new:
            self._is_snapshot_new = False
            self._snapshot.claim()
        else:
            self.close()

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self.report = None
        try:
            if not kwargs.get("use_collectives", True):
                raise ArgumentError("a commit needs word from every rank; leave use_collectives on")
            if is_coordinator:
                _native.check_vacant(self._folder, self._overwrite, self._request())
        except BaseException:
            if self._snapshot is not None:
                self._snapshot.release()
            raise

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        try:
            results = self._write(plan, planner)
        finally:
            if self._snapshot is not None:
                self._snapshot.release()
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def _request(self, metadata: dict[str, str] | None = None) -> _native.SaveRequest:
        request = make_save_request(self._engine, metadata, codec=self._codec)
        # Each check for Ctrl-C takes the GIL from the training loop, and only one thread gets it.
        if threading.current_thread() is not threading.main_thread():
            request.never_poll()
        return request

    def _write(self, plan: SavePlan, planner: SavePlanner) -> list[WriteResult]:
        flattens = getattr(planner, "flatten_state_dict", True)
        if self._snapshot is not None and self._snapshot.has_nested_tensors and not flattens:
            raise ArgumentError("nested tensors are staged only for a planner that flattens them")
        results = []
        # A file holds at most one tile of a tensor.
        files: dict[int, list[tuple[WriteItem, torch.Tensor]]] = collections.defaultdict(list)
        tiles: collections.Counter[str] = collections.Counter()
        for item in plan.items:
            data = planner.resolve_data(item)
            if isinstance(data, io.BytesIO):
                results.append(WriteResult(item.index, data.getbuffer().nbytes, data.getvalue()))
            elif data.numel() > 0 or (item.tensor_data and 0 in item.tensor_data.size):
                files[tiles[item.index.fqn]].append((item, data))
                tiles[item.index.fqn] += 1
        for file in files.values():
            results += self._write_file(file)
        return results

    def _write_file(self, file: list[tuple[WriteItem, torch.Tensor]]) -> list[WriteResult]:
        path = _native.new_rank_file(self._folder, self._request())
        tensors: dict[str, Any] = {}
        places: dict[str, Any] = {}
        results = []
        for item, tensor in file:
            name, chunk = text_of(item.index.fqn, "a name"), None
            assert item.tensor_data is not None
            offsets = list(item.tensor_data.chunk.offsets)
            if is_subclass(tensor) or is_complex128(tensor):
                state = EncodedState(tensor, root=f"{name}@{offsets}")
                parts = dict(zip(state.sources.views, state.sources.held, strict=True))
                chunk = _manifest.WrappedChunk(offsets, list(tensor.shape), state.text, list(parts))
                tensors |= parts
                places |= {
                    key: ([0] * len(v.shape), v.shape) for key, v in state.sources.views.items()
                }
            else:
                tensors[name] = tensor
                places[name] = [
                    stored_sizes(n, tensor.dtype) for n in (offsets, item.tensor_data.size)
                ]
            results.append(WriteResult(item.index, tensor.nbytes, (os.path.basename(path), chunk)))
        request = self._request({"format": "pt", "DCP_VERSION": "1.0"} | sharding_info(places))
        if self._snapshot is None:
            report = warn_about(Sources.of(tensors).save(path, request, self._stream))
        else:
            report = self._snapshot.save(tensors, path, request)
        self.report = report if self.report is None else merge_reports([self.report, report])
        return results

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        values: dict[str, bytes] = {}
        files: dict[str, None] = {}
        chunks = collections.defaultdict(list)
        for result in (result for of_rank in results for result in of_rank):
            if isinstance(result.storage_data, bytes):
                values[result.index.fqn] = result.storage_data
                continue
            file, chunk = result.storage_data
            files[file.decode()] = None
            if chunk:
                chunks[result.index.fqn].append(chunk)
        tensors, wrapped = [], {}
        for name, each in metadata.state_dict_metadata.items():
            if not isinstance(each, TensorStorageMetadata):
                continue
            dtype = each.properties.dtype
            if name in chunks:
                dtype_name = str(dtype).removeprefix("torch.")
                wrapped[name] = _manifest.WrappedTensor(dtype_name, list(each.size), chunks[name])
            else:
                tensors.append((name, stored_name(dtype), stored_sizes(each.size, dtype)))
        request = self._request(_manifest.to_metadata(values, wrapped, metadata.planner_data))
        _native.commit_ranks(self._folder, self._overwrite, list(files), tensors, request)
