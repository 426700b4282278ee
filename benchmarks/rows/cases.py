"""Each part gives (case, way, figure), with Headrace first."""

import gc
import importlib.util
import itertools
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy
import torch

import headrace

from .. import ceilings, page_cache
from ..feeding import trials
from ..feeding.shards import RECORD, Shards
from ..models import Model

Figures = Iterator[tuple[str, str, float]]
HEADER = 128  # of a .npy file
LAYERS, PIECE = 32, 256 << 10
BLOCK = LAYERS * PIECE


class Bench:
    """One .npy file of random rows of 4 KiB, which is also read as rows of other sizes."""

    def __init__(self, folder: Path, size: int, device: str) -> None:
        self.folder, self.device, self.size = folder, device, size - size % BLOCK
        self.path = str(folder / "table.npy")
        numpy.lib.format.open_memmap(self.path, "w+", "i2", (self.size // RECORD, RECORD // 2))
        total = 0
        with headrace.open(self.path, "r+") as file:
            for at in range(0, self.size, 1 << 30):
                count = min(1 << 30, self.size - at) // 8
                words = torch.randint(-(2**63), 2**63 - 1, (count,), device=device)
                file.write(words, HEADER + at).result()
                total += int(words.sum())
            file.sync()
        self.shards = Shards([self.path], self.size // RECORD, [total])
        self.uring = folder / "uring"
        source = Path(__file__).with_name("uring.cpp")
        subprocess.run(["c++", "-std=c++20", "-O2", source, "-o", self.uring], check=True)

    def mapped(self, row: int) -> Any:
        return numpy.memmap(self.path, "i2", "r", HEADER, (self.size // row, row // 2))

    def drop(self) -> None:
        gc.collect()  # of mappings, which would keep their pages
        page_cache.drop([self.path])

    def seconds(self, work: Callable[..., object], *arguments: Any) -> float:
        start = time.perf_counter()
        work(*arguments)
        if self.device != "cpu":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def ceiling(self, name: str) -> float:
        """GB/s of the link, or of the drive for large reads."""
        if name == "link" and self.device == "cpu":
            return float("nan")
        moved, seconds = ceilings.CEILINGS[name](Model([self.path], self.size, {}))
        return moved / seconds / 1e9

    def random_reads(self, size: int) -> float:
        """Reads in a second by raw io_uring, at its best depth."""
        runs = ([self.uring, self.path, str(size), depth, "0.3"] for depth in ("32", "128", "512"))
        return max(float(subprocess.check_output(each)) for each in runs)

    def table(self, row: int) -> headrace.Table:
        """Rewrites the header for rows of `row` bytes, and opens the table."""
        shape = (self.size // row, row // 2)
        with open(self.path, "r+b") as file:
            numpy.lib.format.write_array_header_1_0(
                file, {"descr": "<i2", "fortran_order": False, "shape": shape}
            )
            file.flush()
            os.fsync(file.fileno())
        return headrace.Table(self.path, device=self.device, mode="r+")


def cached_rows(bench: Bench) -> Figures:
    page_cache.fill([bench.path])
    for count, row, calls in ((65536, 4096, 7), (65536, 256, 31), (64, 4096, 1001)):
        mapped, table = bench.mapped(row), bench.table(row)
        pinned = torch.empty(count, row // 2, dtype=torch.int16, pin_memory=bench.device != "cpu")

        def with_numpy(index: Any, mapped: Any = mapped, pinned: Any = pinned) -> torch.Tensor:
            mapped.take(index, axis=0, out=pinned.numpy(), mode="clip")
            return pinned.to(bench.device, non_blocking=True)  # type: ignore[no-any-return]

        indices = numpy.random.default_rng().integers(0, len(mapped), (calls + 1, count))
        assert torch.equal(table.gather(indices[0]), with_numpy(indices[0]))
        for way, gather in (("Headrace", table.gather), ("numpy.memmap, pinned", with_numpy)):
            seconds = statistics.median(bench.seconds(gather, each) for each in indices[1:])
            yield f"{count:,} rows of {row} B, cached, M rows/s", way, count / seconds / 1e6


def cold_rows(bench: Bench) -> Figures:
    case, table = "65,536 rows of 4096 B, cold, M rows/s", bench.table(RECORD)
    bench.drop()
    index = torch.randint(len(table), (65536,))
    yield case, "Headrace", len(index) / bench.seconds(table.gather, index) / 1e6
    yield case, "io_uring, 4 KiB", bench.random_reads(RECORD) / 1e6
    yield case, "io_uring, the 8 KiB that hold a row", bench.random_reads(2 * RECORD) / 1e6


def kv_blocks(bench: Bench) -> Figures:
    """A block is 32 rows of 256 KiB in the file, and a piece of each layer of a paged cache."""
    table, count = bench.table(PIECE), min(128, bench.size // BLOCK)
    cache = torch.zeros(LAYERS, 2 * count, PIECE // 2, dtype=torch.int16, device=bench.device)
    blocks = [cache[:, place] for place in torch.randperm(2 * count)[:count].tolist()]
    numbers = torch.randperm(bench.size // BLOCK)[:count]
    index = numbers[:, None] * LAYERS + torch.arange(LAYERS)

    def rate(work: Callable[..., object], *arguments: Any) -> float:
        return count * BLOCK / bench.seconds(work, *arguments) / 1e9

    def one_by_one() -> None:
        for rows, block in zip(index, blocks, strict=True):
            table.gather(rows, block)

    def store() -> None:
        table.scatter(index, blocks)
        table.sync()

    def with_kvikio() -> None:
        pieces = zip(itertools.chain(*blocks), index.flatten().tolist(), strict=True)
        with kvikio.CuFile(bench.path, "r") as file:
            for read in [file.pread(each, PIECE, HEADER + row * PIECE) for each, row in pieces]:
                read.get()

    page_cache.fill([bench.path])
    table.gather(index, blocks)
    assert (blocks[-1].cpu().numpy() == bench.mapped(PIECE)[index[-1].numpy()]).all()
    case = "KV blocks, restored, cached, GB/s"
    yield case, "Headrace", rate(table.gather, index, blocks)
    yield case, "Headrace, a call for each block", rate(one_by_one)
    yield case, "link", bench.ceiling("link")
    if importlib.util.find_spec("kvikio"):
        import kvikio.defaults

        for threads in (4, 16):
            settings = {"compat_mode": kvikio.CompatMode.ON, "auto_direct_io_read": False}
            kvikio.defaults.set(settings | {"num_threads": threads})
            yield case, f"KvikIO, {threads} threads", max(rate(with_kvikio) for _ in range(2))

    bench.drop()
    yield (case := "KV blocks, restored, cold, GB/s"), "Headrace", rate(table.gather, index, blocks)
    yield case, "Headrace, a call for each block", rate(one_by_one)
    yield case, "disk", bench.ceiling("disk")
    case = "KV blocks, stored and synced, GB/s"
    yield case, "Headrace", rate(store)
    moved, seconds = ceilings.disk_write(bench.folder / "ceiling", count * BLOCK)
    (bench.folder / "ceiling").unlink()
    yield case, "disk", moved / seconds / 1e9


def _epoch_rate(bench: Bench, limit: float, **arguments: Any) -> float:
    """GB/s from making the dataset until the device is idle, for an epoch or `limit` seconds."""
    start, size = time.perf_counter(), 0
    total = torch.zeros((), dtype=torch.int64, device=bench.device)
    for batch in headrace.Dataset(bench.path, 4096, device=bench.device, **arguments):
        total += batch.view(torch.int64).sum()
        size += batch.nbytes
        if time.perf_counter() - start > limit:
            break
    total = total.cpu()
    seconds = time.perf_counter() - start
    if size == bench.size:
        bench.shards.check(total)
    return size / seconds / 1e9


def cached_shuffles(bench: Bench) -> Figures:
    bench.table(RECORD)
    page_cache.fill([bench.path])
    yield (
        (case := "the full shuffle, cached, GB/s"),
        "Headrace",
        _epoch_rate(bench, 9, shuffle="full"),
    )
    if bench.device != "cpu":
        yield case, "DataLoader, 16 workers", trials.dataloader(bench.shards, 4096, 16, 1)["GB/s"]
    yield (
        (case := "the default shuffle, cached, GB/s"),
        "Headrace",
        _epoch_rate(bench, 9, shuffle=True),
    )
    yield case, "link", bench.ceiling("link")


def cold_shuffles(bench: Bench) -> Figures:
    bench.table(RECORD)
    bench.drop()
    yield (
        (case := "the full shuffle, cold, GB/s"),
        "Headrace",
        _epoch_rate(bench, 2.5, shuffle="full"),
    )
    yield case, "io_uring, 4 KiB", bench.random_reads(RECORD) * RECORD / 1e9
    yield case, "io_uring, the 8 KiB that hold a row", bench.random_reads(2 * RECORD) * RECORD / 1e9
    yield (
        (case := "the default shuffle, cold, GB/s"),
        "Headrace",
        _epoch_rate(bench, 9, shuffle=True),
    )
    yield case, "disk", bench.ceiling("disk")


PARTS = {
    part.__name__: part
    for part in (cached_rows, cached_shuffles, kv_blocks, cold_rows, cold_shuffles)
}
