"""Reading a checkpoint for torch.distributed.checkpoint."""

import collections
import dataclasses
import io
import json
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
from .._errors import ArgumentError, Error, MismatchError
from .._frameworks.base import View
from .._frameworks.torch import Torch, native_sizes, stored_sizes
from .._load_into import fill
from .._progress import Job
from .._report import Report, merge_reports, report_from, warn_about
from .._slices import Box, TensorSlice, to_native
from .._state.kinds import LEAVES
from .._state.restore import read_new
from . import _manifest


class Reader(StorageReader):
    """Reads what `Writer` or PyTorch's writer wrote, or any other source, at any world size.

    Values that are not tensors come only from those two kinds of checkpoint, and are unpickled
    under PyTorch's weights-only rules. `weights_only=False` lifts those, so a value can run code.
    The other arguments are those of `headrace.load`.
    """

    def __init__(
        self,
        path: Path,
        *,
        weights_only: bool = True,
        verify: Verify = "auto",
        stream: object = None,
        engine: Engine | None = None,
    ) -> None:
        if not isinstance(weights_only, bool):
            raise ArgumentError(f"weights_only must be True or False, not {weights_only!r}")
        self._source = path_of(path)
        self._weights_only = weights_only
        self._verify: Verify = verify
        self._stream = stream
        self._engine = engine
        self._values: dict[str, bytes] = {}
        self._wrapped: dict[str, _manifest.WrappedTensor] = {}
        self._failure: Error | None = None
        self._opened: _native.ModelReader | None = None  # from read_metadata until read_data
        #: The report of this rank's last load.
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
        # Naming the tensors spares each read a pass over all of the checkpoint's.
        names = None if slices is None else list(slices)
        return make_request(
            verify=self._verify, require=None, engine=self._engine, names=names, slices=slices
        )

    def _name(self) -> str:
        return os.fsdecode(_native.redacted(self._source))

    def _open(self) -> tuple[_native.ModelReader, bool]:
        """The source, and whether it was opened by a manifest."""
        request = self._request()
        manifest = _native.find_manifest(self._source, request)
        return _native.ModelReader([manifest or self._source], request), manifest is not None

    def _describe(self) -> Metadata:
        source, has_manifest = self._open()
        self._opened = source
        tensors, metadata = source.tensors(), source.metadata() if has_manifest else {}
        self._values = _manifest.values_in(metadata)
        if stock := source.dcp_values():
            names, nested = stock[0], json.loads(stock[1])
            paths = nested and {name: tuple(path) for name, path in nested.items()}
        else:
            names, paths = list(self._values), _manifest.planner_data_in(metadata, self._name())
        entries: dict[str, Any] = {name: BytesStorageMetadata() for name in names}
        self._wrapped = _manifest.wrapped_in(metadata)
        for name, (dtype_name, shape, chunks) in self._wrapped.items():
            parts = [ChunkStorageMetadata(*map(torch.Size, chunk[:2])) for chunk in chunks]
            properties = TensorProperties(LEAVES["torch_dtype"](dtype_name))
            entries[name] = TensorStorageMetadata(properties, torch.Size(shape), parts)
        inner = {n for each in self._wrapped.values() for chunk in each.chunks for n in chunk.names}
        host = Torch("cpu")
        for name, stored, shape in (each for each in tensors if each[0] not in inner):
            dtype = host.native_dtype(stored)
            size = torch.Size(native_sizes(shape, dtype))
            # As one chunk: the engine finds the tiles that a box needs, faster than the planner.
            whole = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
            entries[name] = TensorStorageMetadata(TensorProperties(dtype), size, [whole])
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
        source, self._opened = self._opened or self._open()[0], None
        values = [
            (item, self._value_for(source, item, planner))
            for item in plan.items
            if item.type == LoadItemType.BYTE_IO
        ]
        # Another planner may hand out one buffer for every item.
        batches = all(
            getattr(type(planner), method) is getattr(DefaultLoadPlanner, method)
            for method in ("resolve_tensor", "commit_tensor")
        )
        items = [item for item in plan.items if item.type != LoadItemType.BYTE_IO]
        wrapped = [item for item in items if item.storage_index.fqn in self._wrapped]
        items = [item for item in items if item.storage_index.fqn not in self._wrapped]
        with Job("load", self._source) as job:
            if batches:
                self._read_in_rounds(source, items, planner)
            elif items:
                for item in items:
                    self._read_one(source, item, planner)
                self.report = warn_about(report_from(source.report()))
            if wrapped:
                self._read_wrapped(source, wrapped, planner)
        if self.report:
            job.finish(self.report)
        for item, value in values:
            planner.load_bytes(item, io.BytesIO(value))
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _value_for(
        self, source: _native.ModelReader, item: ReadItem, planner: LoadPlanner
    ) -> bytes:
        name = item.storage_index.fqn
        if isinstance(getattr(planner, "state_dict", {}).get(item.dest_index.fqn), torch.Tensor):
            raise MismatchError(
                f"{self._name()}: {name!r} is a tensor in the state, but was not saved as one"
            )
        data = self._values[name] if name in self._values else source.read_dcp_value(name)
        return _manifest.without_code(data, name, self._name()) if self._weights_only else data

    def _read_in_rounds(
        self, source: _native.ModelReader, items: list[ReadItem], planner: LoadPlanner
    ) -> None:
        """Reads the items in rounds, each of which has at most one box of each tensor."""
        rounds: dict[int, list[ReadItem]] = collections.defaultdict(list)
        boxes: collections.Counter[str] = collections.Counter()
        for item in items:
            rounds[boxes[item.storage_index.fqn]].append(item)
            boxes[item.storage_index.fqn] += 1
        for each in rounds.values():
            self._read_round(source, each, planner)

    def _read_round(
        self, source: _native.ModelReader, items: list[ReadItem], planner: LoadPlanner
    ) -> None:
        targets = {item.storage_index.fqn: planner.resolve_tensor(item).detach() for item in items}
        slices = {
            name: [slice(axis.start, axis.stop) for axis in _box_of(item, target)]
            for item, (name, target) in zip(items, targets.items(), strict=True)
        }
        request = self._request(slices)
        report = warn_about(
            fill(targets, request, self._stream, lambda views: source.fill(views, request))
        )
        self._add_report(report)
        for item, target in zip(items, targets.values(), strict=True):
            planner.commit_tensor(item, target)

    def _add_report(self, report: Report) -> None:
        report = dataclasses.replace(report, unexpected=[])  # other rounds and ranks read those
        self.report = report if self.report is None else merge_reports([self.report, report])

    def _read_wrapped(
        self, source: _native.ModelReader, items: list[ReadItem], planner: LoadPlanner
    ) -> None:
        """Makes each stored chunk on the host, and lets the target copy what it needs of that."""
        stored = {each[0]: each for each in source.tensors()}
        for item in items:
            chunks = self._wrapped[item.storage_index.fqn].chunks
            chunk = next(c for c in chunks if c.offsets == list(item.storage_index.offset or ()))
            request = self._request(dict.fromkeys(chunk.names, ()))
            infos = [stored[name] for name in chunk.names]
            value, reports = read_new(source, self._name(), infos, chunk.text, request)
            for report in reports:
                self._add_report(report)
            for dim, (at, size) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
                value = value if size == value.shape[dim] else value.narrow(dim, at, size)
            target = planner.resolve_tensor(item).detach()
            target.copy_(value.to(target.device))
            planner.commit_tensor(item, target)

    def _read_one(self, source: _native.ModelReader, item: ReadItem, planner: LoadPlanner) -> None:
        """Reads one item. Unlike a round, its cost does not grow with the number of tensors."""
        name, target = item.storage_index.fqn, planner.resolve_tensor(item).detach()
        request = self._request()

        def read(views: dict[str, View]) -> _native.Report:
            tensor_slice = TensorSlice(name, views[name].dtype, _box_of(item, target))
            source.start_into(to_native([tensor_slice]), [views[name]], request, target).wait()
            return source.report()

        fill({name: target}, request, self._stream, read)
        planner.commit_tensor(item, target)


def _box_of(item: ReadItem, target: torch.Tensor) -> Box:
    starts = stored_sizes(item.storage_offsets, target.dtype)
    lengths = stored_sizes(item.lengths, target.dtype)
    return tuple(range(at, at + size) for at, size in zip(starts, lengths, strict=True))
