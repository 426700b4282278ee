import collections
import io
import os
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from .. import _native
from .._arguments import Path, Slices, Verify, make_request, path_of
from .._engine import Engine
from .._errors import Error
from .._frameworks.torch import Torch, native_sizes, stored_sizes
from .._load_into import fill
from .._report import Report, combined, warn_about
from . import _manifest


class Reader(StorageReader):
    """Reads what `Writer` wrote, or any other source of `headrace.load`, at any world size.

    The other arguments are those of `headrace.load`.
    """

    def __init__(
        self,
        path: Path,
        *,
        verify: Verify = "auto",
        stream: object = None,
        engine: Engine | None = None,
    ) -> None:
        self._source = path_of(path)
        self._verify: Verify = verify
        self._stream = stream
        self._engine = engine
        self._values: dict[str, bytes] = {}
        self._failure: Error | None = None
        self._opened: _native.OpenSource | None = None  # from its description until it is read
        #: What this rank read in its last load.
        self.report: Report | None = None

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return True

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            self._source, self._opened = path_of(checkpoint_id), None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        # PyTorch swallows a failure here, and asks again with a rank. The next step raises it.
        if "rank" in kwargs and self._failure is not None:
            return Metadata({}, planner_data={})
        self._failure = None
        try:
            return self._describe()
        except Error as error:
            self._failure = error
            raise

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_opened": None}

    def _request(self, slices: Slices | None = None) -> _native.Request:
        return make_request(verify=self._verify, require=None, engine=self._engine, slices=slices)

    def _open(self) -> _native.OpenSource:
        return _native.OpenSource([self._source], self._request())

    def _describe(self) -> Metadata:
        source = self._opened = self._open()
        tensors, metadata = source.tensors(), source.metadata()
        self._values = _manifest.values_in(metadata)
        entries: dict[str, Any] = {name: BytesStorageMetadata() for name in self._values}
        host = Torch("cpu")
        for name, stored, shape in tensors:
            dtype = host.native_dtype(stored)
            size = torch.Size(native_sizes(shape, dtype))
            # As one chunk: the engine finds the pieces that a box needs, faster than the planner.
            whole = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
            entries[name] = TensorStorageMetadata(TensorProperties(dtype), size, [whole])
        paths = _manifest.planner_data_in(metadata, os.fsdecode(_native.shown(self._source)))
        return Metadata(entries, planner_data=paths)

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        self.report = None
        if self._failure is not None:
            raise self._failure

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        source, self._opened = self._opened or self._open(), None
        # Another planner may hand out one buffer for every item.
        batches = all(
            getattr(type(planner), method) is getattr(DefaultLoadPlanner, method)
            for method in ("resolve_tensor", "commit_tensor")
        )
        rounds: dict[int, list[ReadItem]] = collections.defaultdict(list)
        boxes: collections.Counter[str] = collections.Counter()
        for item in plan.items:
            if item.type != LoadItemType.BYTE_IO:
                rounds[boxes[item.storage_index.fqn] if batches else len(rounds)].append(item)
                boxes[item.storage_index.fqn] += 1
        for items in rounds.values():
            self._read(source, items, planner)
        for item in plan.items:
            if item.type == LoadItemType.BYTE_IO:
                planner.load_bytes(item, io.BytesIO(self._values[item.storage_index.fqn]))
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _read(
        self, source: _native.OpenSource, items: list[ReadItem], planner: LoadPlanner
    ) -> None:
        targets = {item.storage_index.fqn: planner.resolve_tensor(item).detach() for item in items}
        slices = {}
        for item, (name, target) in zip(items, targets.items(), strict=True):
            starts = stored_sizes(item.storage_offsets, target.dtype)
            lengths = stored_sizes(item.lengths, target.dtype)
            slices[name] = [slice(at, at + size) for at, size in zip(starts, lengths, strict=True)]
        request = self._request(slices)
        report = warn_about(
            fill(targets, request, self._stream, lambda views: source.fill(views, request))
        )
        self.report = combined([report] if self.report is None else [self.report, report])
        for item, target in zip(items, targets.values(), strict=True):
            planner.commit_tensor(item, target)
