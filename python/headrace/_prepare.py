"""Turns a column of Parquet or Arrow files into shards for a Dataset."""

import array
import errno
import fcntl
import glob
import hashlib
import io
import os
import pathlib
import shutil
import uuid
from collections.abc import Iterator
from typing import Any

from . import _native
from ._arguments import Path, Source, make_request, path_of, paths_of, text_of
from ._engine import Engine
from ._errors import ArgumentError, Error, FormatError
from ._file import File, open
from ._log import printable
from ._progress import Job
from ._safe_open import safe_open
from ._save import save

_SHARD_BYTES = 256 << 20
_BATCH_BYTES = 16 << 20
_KEY = "prepared_from"  # in each shard's metadata; src/dataset/record_file.cpp looks for it


def prepare(
    source: Source, folder: Path, *, column: str, engine: Engine | None = None
) -> pathlib.Path:
    """Writes a column of Parquet or Arrow files as checksummed shards, and returns the folder.

    If the folder already has the shards of that source, nothing is written. So every rank may call
    this: one does the work, and the others wait. It needs pyarrow.

    Args:
        source: A file, a folder, a glob, or a list of those; each may be a URL.
        folder: A local folder that is new or empty.
        column: Holds numbers, lists of numbers such as token ids, or nested lists of one shape.
    """
    column = text_of(column, "the column")
    if b"://" in path_of(folder):
        raise ArgumentError("the folder must be local; upload it afterwards with 'headrace cp'")
    target = pathlib.Path(os.fsdecode(path_of(folder)))
    request = make_request(verify="auto", require=None, engine=engine)
    files = _native.list_shards([_data_files(path) for path in paths_of(source)], request)
    fingerprint, total = _fingerprint(files, column, engine)
    if target.is_dir() and _is_prepared(target, fingerprint):  # the folder may be read-only
        return target
    _native.check_writable(os.fsencode(target))
    target.mkdir(parents=True, exist_ok=True)
    with (target / ".prepare.lock").open("a") as lock, Job("prepare", files) as job:
        # Without locks, every rank does the work in a folder of its own, with the same result.
        if _lock(lock.fileno()):
            for abandoned in target.glob(".preparing*"):
                shutil.rmtree(abandoned, ignore_errors=True)
        if _is_prepared(target, fingerprint):
            return target
        (staging := target / f".preparing-{uuid.uuid4().hex}").mkdir()
        try:
            shards, done = _Shards(staging, column, fingerprint, engine), 0
            for path in files:
                with open(path, engine=engine) as file:
                    for values, position in _batches(file, _name(path), column):
                        shards.add(values, _name(path))
                        job.update(done + position, total)
                    done += file.size
            shards.publish(target)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    return target


def _lock(descriptor: int) -> bool:
    """Waits for the lock. False if the file system has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
            raise
        return False
    return True


def _name(path: bytes) -> str:
    return printable(os.fsdecode(_native.redacted(path)))


def _data_files(path: bytes) -> bytes:
    """Narrows a folder to its data, since Hugging Face datasets keeps JSON and caches beside it."""
    for pattern in (b"data-*.arrow", b"*.parquet", b"*.arrow"):
        if glob.glob(os.path.join(glob.escape(path), pattern)):
            return os.path.join(path, pattern)
    return path


def _fingerprint(files: list[bytes], column: str, engine: Engine | None) -> tuple[str, int]:
    """A digest that tells sources apart, and the files' total size."""
    digest, total = hashlib.sha256(column.encode()), 0
    for path in files:
        with open(path, engine=engine) as file:
            file.read(end := bytearray(4096), max(0, file.size - 4096)).result()
            changed = os.stat(path).st_mtime_ns if os.path.exists(path) else 0
            digest.update(f" {file.size} {changed} ".encode() + end)
            total += file.size
    return digest.hexdigest(), total


def _is_prepared(folder: pathlib.Path, fingerprint: str) -> bool:
    """False if the folder is empty, or has only some of the shards. Raises for other content."""
    files = sorted(each for each in folder.iterdir() if not each.name.startswith("."))
    sources: set[str | None] = set()
    for each in files:
        if each.match("shard-*-of-*.safetensors"):
            with safe_open(each, "np") as shard:
                sources.add((shard.metadata() or {}).get(_KEY))
        else:
            sources.add(None)
        if None in sources:  # the user's own file, perhaps the source, so removal is bad advice
            raise ArgumentError(
                f"{_name(os.fsencode(each))}: is not from prepare; name a new or empty folder"
            )
    if sources - {fingerprint}:
        raise ArgumentError(
            f"{_name(os.fsencode(folder))}: was not prepared from this column of these files, as "
            "they are now; remove the folder, or name another"
        )
    return bool(files) and files[0].stem.endswith(f"-of-{len(files):05}")


class _Reader(io.RawIOBase):
    """A File as pyarrow reads one."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0
        self.bytes_read = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        transfer = self._file.read(buffer, self._position)
        transfer.result()
        self._position += transfer.counts[0]
        self.bytes_read += transfer.counts[0]
        return transfer.counts[0]


def _batches(file: File, name: str, column: str) -> Iterator[tuple[Any, int]]:
    """The column as Arrow arrays, each with about how many of the file's bytes have been read."""
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise ArgumentError(f"prepare needs pyarrow ({error}); install it") from None

    file.read(magic := bytearray(6)).result()
    reader = _Reader(file)
    try:
        if magic.startswith(b"PAR1"):
            parquet = pyarrow.parquet.ParquetFile(reader, buffer_size=4 << 20, pre_buffer=False)
            schema, sizes = parquet.schema_arrow, parquet.metadata
            size = sum(sizes.row_group(i).total_byte_size for i in range(sizes.num_row_groups))
            rows = min(4096, 1 + _BATCH_BYTES * sizes.num_rows // max(1, size))
            batches = parquet.iter_batches(rows, columns=[column], use_threads=False)
        elif magic == b"ARROW1":
            arrow = pyarrow.ipc.open_file(reader)
            schema, batches = arrow.schema, map(arrow.get_batch, range(arrow.num_record_batches))
        elif magic.startswith(b"\xff" * 4):
            batches = pyarrow.ipc.open_stream(reader)
            schema = batches.schema
        else:
            raise FormatError(f"{name}: is no Parquet or Arrow file")
        if column not in schema.names:
            raise ArgumentError(f"{name}: has no column {column!r}, only {schema.names}")
        for batch in batches:
            if batch.num_rows:
                yield batch.column(column), min(file.size, reader.bytes_read)
    except (pyarrow.ArrowException, OSError) as error:
        if isinstance(error, Error):
            raise
        raise FormatError(f"{name}: cannot be read: {printable(str(error))}") from None


def _unnested(values: Any, name: str) -> tuple[Any, list[Any]]:
    """An Arrow array's numbers, and for each level of lists their lengths, as NumPy arrays."""
    import pyarrow.compute

    lengths = []
    while True:
        values = getattr(values, "storage", values)  # of an extension type, such as Array2D
        if values.null_count:
            raise FormatError(f"{name}: the column has missing values; filter them out first")
        if "list" not in type(values).__name__.lower():
            break
        lengths.append(pyarrow.compute.list_value_length(values).to_numpy())
        values = values.flatten()
    kinds = pyarrow.types
    if not any(
        test(values.type) for test in (kinds.is_integer, kinds.is_floating, kinds.is_boolean)
    ):
        raise FormatError(
            f"{name}: the column holds {printable(str(values.type))}, not numbers; tokenize or "
            "decode it first"
        )
    return values.to_numpy(zero_copy_only=False), lengths


class _Shards:
    """Collects rows, and writes a numbered file whenever they fill a shard."""

    def __init__(
        self, folder: pathlib.Path, column: str, fingerprint: str, engine: Engine | None
    ) -> None:
        self._folder, self._column, self._engine = folder, column, engine
        self._metadata = {_KEY: fingerprint}
        self._files: list[pathlib.Path] = []
        self._data, self._lengths = bytearray(), array.array("q")
        # The dtype, and the shape of a row. That is None for a plain list, whose length may vary.
        self._kind: tuple[Any, tuple[int, ...] | None] | None = None

    def add(self, values: Any, name: str) -> None:
        numbers, lengths = _unnested(values, name)
        shapes = [set(each.tolist()) for each in lengths]
        is_list = len(lengths) == 1
        if not is_list and any(len(each) != 1 for each in shapes):
            raise FormatError(f"{name}: the column's nested lists differ in length")
        kind = numbers.dtype, None if is_list else tuple(each.pop() for each in shapes)
        if self._kind not in (None, kind):
            raise FormatError(f"{name}: the column's dtype or shape differs from earlier rows'")
        self._kind = kind
        if len(self._data) + 8 * len(self._lengths) >= _SHARD_BYTES:
            self._write()
        self._data += numbers.tobytes()
        if is_list:
            self._lengths.frombytes(lengths[0].astype("int64").tobytes())

    def _write(self) -> None:
        import numpy

        if not self._kind or not self._data:
            return
        dtype, shape = self._kind
        values, lengths = numpy.frombuffer(self._data, dtype), numpy.asarray(self._lengths)
        if shape is not None:
            tensors = {self._column: values.reshape(-1, *shape)}
        else:
            is_even = lengths.min() == lengths.max()
            tensors = {
                self._column: values.reshape(len(lengths), -1) if is_even else values,
                f"{self._column}.starts": lengths.cumsum() - lengths,
            }
        self._files.append(self._folder / f"{len(self._files)}.safetensors")
        save(tensors, self._files[-1], metadata=self._metadata, engine=self._engine)
        self._data, self._lengths = bytearray(), array.array("q")

    def publish(self, folder: pathlib.Path) -> None:
        """The names tell the total, and the first comes first, so a Dataset notices any gap."""
        self._write()
        if not self._files:
            raise FormatError(f"the column {self._column!r} has no values")
        for number, file in enumerate(self._files, 1):
            file.rename(folder / f"shard-{number:05}-of-{len(self._files):05}.safetensors")
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
