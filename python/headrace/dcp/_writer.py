"""Writing a distributed checkpoint: each rank saves its files, and the coordinator commits them."""

import collections
import io
import json
import os
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from .. import _native
from .._arguments import Path, path_of, text_of
from .._engine import Engine
from .._errors import ArgumentError
from .._frameworks.dtypes import stored_name
from .._frameworks.torch import stored_sizes
from .._report import Report, merge_reports
from .._save import make_save_request, save
from . import _manifest
from ._future import watch_async_save
from ._snapshot import StateSnapshot


def _absolute(path: Path) -> bytes:
    """Makes a path absolute. Anything like a URL is left alone, for the engine to check."""
    location = path_of(path)
    is_url = b":/" in location[:7] or b"://" in location
    return location if is_url else os.path.abspath(os.path.expanduser(location))


class Writer(StorageWriter):
    """Writes a checkpoint to a folder that all ranks see, and that holds none yet.

    It is also the stager of `async_save`, and takes a snapshot as `headrace.save_async` does. One
    writer makes one save at a time.
    """

    _synchronize_after_execute = True

    def __init__(self, path: Path, *, stream: object = None, engine: Engine | None = None) -> None:
        self._folder = _absolute(path)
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
            self._folder = _absolute(checkpoint_id)

    @property
    def should_synchronize_after_execute(self) -> bool:
        return True

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        self.close()
        self._snapshot = StateSnapshot(state_dict, self._engine, self._stream)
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
                _native.check_vacant(self._folder, make_save_request(self._engine, None))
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
        tensors = {text_of(item.index.fqn, "a name"): tensor for item, tensor in file}
        corners = {
            item.index.fqn: stored_sizes(item.tensor_data.chunk.offsets, tensor.dtype)
            for item, tensor in file
            if item.tensor_data
        }
        sharding = json.dumps({name: {"saved_offsets": at} for name, at in corners.items()})
        metadata = {"format": "pt", "DCP_VERSION": "1.0", "DCP_SHARDING_INFO": sharding}
        path = _native.new_rank_file(self._folder)
        if self._snapshot is None:
            report = save(
                tensors, path, metadata=metadata, stream=self._stream, engine=self._engine
            )
        else:
            report = self._snapshot.save(tensors, path, make_save_request(self._engine, metadata))
        self.report = report if self.report is None else merge_reports([self.report, report])
        name = os.path.basename(path).decode()
        return [
            WriteResult(item.index, tensor.nbytes, (name, corners[item.index.fqn]))
            for item, tensor in file
        ]

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        values: dict[str, bytes] = {}
        files: dict[str, dict[str, list[int]]] = collections.defaultdict(dict)
        for result in (result for of_rank in results for result in of_rank):
            if isinstance(result.storage_data, bytes):
                values[result.index.fqn] = result.storage_data
            else:
                name, corner = result.storage_data
                files[name][result.index.fqn] = corner
        tensors = [
            (
                name,
                stored_name(each.properties.dtype),
                stored_sizes(each.size, each.properties.dtype),
            )
            for name, each in metadata.state_dict_metadata.items()
            if isinstance(each, TensorStorageMetadata)
        ]
        request = make_save_request(
            self._engine, _manifest.to_metadata(values, metadata.planner_data)
        )
        _native.commit_ranks(self._folder, list(files.items()), tensors, request)
