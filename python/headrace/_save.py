"""Saving tensors as safetensors files."""

from collections.abc import Mapping
from typing import Any

from . import _frameworks, _native
from ._arguments import Path, Route, native_engine, path_of, size_of, text_of
from ._engine import Engine
from ._errors import ArgumentError
from ._frameworks.base import Framework, View, order_after_streams
from ._pending import Save
from ._progress import Job
from ._report import Report, report_from, warn_about


def save(
    tensors: Mapping[str, Any],
    path: Path,
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
    codec: str | None = None,
    require: Route | None = None,
    stream: object = None,
    engine: Engine | None = None,
) -> Report:
    """Writes safetensors with checksums, and returns when they are durable.

    Even after a crash, the path holds either all of the old tensors or all of the new ones.

    Args:
        tensors: PyTorch, NumPy, CuPy or JAX tensors. They may be strided, tied and on any devices.
        path: A file in a folder that exists; or, with `max_shard_size`, a folder.
        metadata: Strings to store with the tensors.
        max_shard_size: Bytes, or text such as "5GB". If given, writes shards and an index.
        codec: "ans", "zstd" or "lz4" packs the files, which then only Headrace can read.
        require: Sends every byte by this route, or fails. Partial blocks are exempt.
        stream: The tensors are read after the work queued on it. None means the current stream.
        engine: None means the shared engine.
    """
    request = make_save_request(engine, metadata, max_shard_size, codec, require)
    return warn_about(Sources.of(tensors).save(path, request, stream))


def save_async(
    tensors: Mapping[str, Any],
    path: Path,
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
    codec: str | None = None,
    require: Route | None = None,
    stream: object = None,
    engine: Engine | None = None,
) -> Save:
    """Like `save`, but copies the tensors into a snapshot and writes that in the background.

    Once it returns, the host and `stream` may change the tensors. It blocks until an earlier save
    to this path has ended, and while it writes any tensors that exceed the snapshot budgets.
    """
    request = make_save_request(engine, metadata, max_shard_size, codec, require)
    sources = Sources.of(tensors)
    is_ordered = sources.order(request, stream)
    with Job("save", path) as job:
        native = _native.save_async(sources.views, path_of(path), request)
    return Save(native, sources.held, is_ordered, job)


def make_save_request(
    engine: Engine | None,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
    codec: str | None = None,
    require: Route | None = None,
) -> _native.SaveRequest:
    request = _native.SaveRequest()
    if engine is not None:
        request.engine = native_engine(engine)
    if metadata is not None:
        if not isinstance(metadata, Mapping):
            raise ArgumentError(f"metadata must be a dict, not a {type(metadata).__name__}")
        request.metadata = {
            text_of(key, "a key of the metadata"): text_of(value, f"the metadata {key!r}")
            for key, value in metadata.items()
        }
    if max_shard_size is not None:
        request.max_shard_size = size_of(max_shard_size, "max_shard_size")
    if codec is not None:
        request.pack(text_of(codec, "codec"))
    if require is not None:
        request.require(text_of(require, "require"))
    return request


def source_of(tensor: Any, name: object) -> tuple[type[Framework], View, object]:
    """A tensor's framework, the view of its memory, and the object that keeps that alive."""
    try:
        framework = _frameworks.owning(tensor)
        return framework, *framework.source(tensor)
    except ArgumentError as error:
        raise type(error)(f"{name!r} cannot be saved: {error}") from None


class Sources:
    """The tensors of one save. `held` keeps the memory of `views` alive."""

    def __init__(self) -> None:
        self.views: dict[str, View] = {}
        self.held: list[object] = []
        self.places: set[tuple[type[Framework], int]] = set()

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
        self.places.add((framework, view.ordinal))

    def save(self, path: Path, request: _native.SaveRequest, stream: object) -> Report:
        self.order(request, stream)
        with Job("save", path) as job:
            report = _native.save(self.views, path_of(path), request)
        return job.finish(report_from(report))

    def order(self, request: _native.SaveRequest, stream: object) -> bool:
        """Orders the save after the work queued on the tensors.

        Returns whether later work on them is ordered after the save's snapshot too.
        """
        # An immutable framework has no stream to name, and may donate a buffer at any time.
        return order_after_streams(request, self.places, stream) and all(
            framework.allocates for framework, _ in self.places
        )
