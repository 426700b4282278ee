"""A replay of what cuDF's Parquet and ORC readers ask of KvikIO. cuDF itself does not run.

Each reader opens a KvikIO handle, and reads the file's metadata into host memory. It then joins
the neighbouring ranges that it needs, starts one `pread` for each into GPU memory that is not
registered, and waits for all. Parquet's ranges are column chunks, and ORC's are a stripe's streams.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy
import pyarrow
import pyarrow.orc
import pyarrow.parquet
import torch

from .. import page_cache

Read = Callable[[int, int], bytes]  #: Takes an offset and a size.
COLUMNS = 8
SELECTIONS = {"every column": range(COLUMNS), "three columns": (1, 2, 6)}
_ORC_INDEX_KINDS = (6, 7, 8)


def write_files(folder: Path, size: int) -> dict[str, Path]:
    """Columns of different widths give ranges of unaligned offsets and sizes."""
    random, rows = numpy.random.default_rng(0), size // (5 * COLUMNS)
    table = pyarrow.table(
        {f"c{n}": random.integers(1 << 6 + 8 * n, size=rows) for n in range(COLUMNS)}
    )
    paths = {"Parquet": folder / "table.parquet", "ORC": folder / "table.orc"}
    pyarrow.parquet.write_table(table, paths["Parquet"], row_group_size=min(10**6, rows // 3))
    pyarrow.orc.write_table(table, paths["ORC"], stripe_size=min(64 << 20, size // 3))
    for path in paths.values():
        with path.open() as file:
            os.fsync(file.fileno())
    return paths


def parquet_ranges(read: Read, size: int, columns: Container[int]) -> list[range]:
    length = int.from_bytes(read(size - 8, 4), "little") + 8
    footer = pyarrow.BufferReader(read(0, 4) + read(size - length, length))
    metadata, ranges = pyarrow.parquet.read_metadata(footer), []
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in (group.column(n) for n in range(group.num_columns) if n in columns):
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            ranges.append(range(start, start + chunk.total_compressed_size))
    return _joined(ranges)


def orc_ranges(read: Read, size: int, columns: Container[int]) -> list[range]:
    """For a file with no compression. Fields go by their numbers in ORC's specification."""
    tail = read(size - 256, 256)
    length = dict(_fields(tail[-1 - tail[-1] : -1]))[1]
    footer, ranges = read(size - 1 - tail[-1] - length, length), []
    for stripe in (dict(_fields(value)) for number, value in _fields(footer) if number == 3):
        at, own = stripe[1], []
        listing = _fields(read(at + stripe[2] + stripe[3], stripe[4]))
        for stream in (dict(_fields(value)) for number, value in listing if number == 1):
            if stream[1] not in _ORC_INDEX_KINDS and stream[2] - 1 in columns:
                own.append(range(at, at + stream[3]))
            at += stream[3]
        if at != stripe[1] + stripe[2] + stripe[3]:
            raise ValueError("the streams do not fill their stripe")
        ranges += _joined(own)
    return ranges


RANGES = {"Parquet": parquet_ranges, "ORC": orc_ranges}


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """The fields of a protocol buffer that holds only integers and strings."""
    rest = iter(message)

    def integer(byte: int) -> int:
        return byte if byte < 128 else byte - 128 + (integer(next(rest)) << 7)

    for first in rest:
        tag = integer(first)
        value = integer(next(rest))
        yield tag >> 3, bytes(next(rest) for _ in range(value)) if tag & 7 == 2 else value


def _joined(ranges: Iterable[range]) -> list[range]:
    joined: list[range] = []
    for each in filter(None, ranges):
        is_next = joined and joined[-1].stop == each.start
        joined.append(range(joined.pop().start, each.stop) if is_next else each)
    return joined


def replay(path: Path, kind: str, columns: Container[int], device: str) -> float:
    """Returns the rate, in GB/s."""
    import kvikio

    def read(offset: int, size: int) -> bytes:
        file.pread(buffer := numpy.empty(size, numpy.uint8), size, offset).get()
        return buffer.tobytes()

    start = time.perf_counter()
    with kvikio.CuFile(path, "r") as file:
        ranges = RANGES[kind](read, path.stat().st_size, columns)
        buffers = [torch.empty(len(each), dtype=torch.uint8, device=device) for each in ranges]
        reads = [
            file.pread(buffer if buffer.is_cuda else buffer.numpy(), len(each), each.start)
            for buffer, each in zip(buffers, ranges, strict=True)
        ]
        count = sum(int(each.get()) for each in reads)
    seconds = time.perf_counter() - start
    stored = path.read_bytes()
    for buffer, each in zip(buffers, ranges, strict=True):
        if buffer.cpu().numpy().tobytes() != stored[each.start : each.stop]:
            raise ValueError(f"{path}: the read at {each.start} gave wrong bytes")
        buffer.zero_()[0].item()  # the next replay may get this memory
    return count / seconds / 1e9


def run(folder: Path, size: int, device: str) -> dict[str, float]:
    rates = {}
    for kind, path in write_files(folder, size).items():
        replay(path, kind, range(COLUMNS), device)  # starts the libraries
        for title, columns in SELECTIONS.items():
            for state, prepare in (("cold", page_cache.drop), ("cached", page_cache.fill)):
                prepare([str(path)])
                rates[f"{kind}, {title}, {state}"] = replay(path, kind, columns, device)
        path.unlink()
    return rates


if __name__ == "__main__":
    print(json.dumps(run(Path(sys.argv[1]), int(sys.argv[2]) << 20, sys.argv[3])))
