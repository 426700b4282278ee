"""The hardware's own rates. Each function gives the bytes that it moved and the seconds."""

import collections
import itertools
import mmap
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from .models import Model

_BLOCK, _DEPTH = 4 << 20, 16


def link(model: Model) -> tuple[int, float]:
    """Pinned memory to the GPU, in copies of 1 GiB."""
    source = torch.ones(1 << 30, dtype=torch.uint8, pin_memory=True)
    target = source.cuda()
    copies = 8
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(copies):
        target.copy_(source, non_blocking=True)
    torch.cuda.synchronize()
    return copies * source.numel(), time.perf_counter() - start


def disk(model: Model) -> tuple[int, float]:
    return read_files(model.files, _DEPTH)


def disk_write(path: Path, size: int) -> tuple[int, float]:
    return write_files([path], size, _DEPTH)


def read_files(paths: list[str], depth: int) -> tuple[int, float]:
    """O_DIRECT reads of 4 MiB that go nowhere, `depth` at a time. The drives take turns."""
    descriptors = [os.open(path, os.O_RDONLY | os.O_DIRECT) for path in paths]
    try:
        by_drive = collections.defaultdict[int, list[tuple[int, int]]](list)
        for fd in descriptors:
            status = os.fstat(fd)
            by_drive[status.st_dev] += [(fd, at) for at in range(0, status.st_size, _BLOCK)]
        turns = itertools.zip_longest(*by_drive.values())
        return _at_depth(os.preadv, [read for turn in turns for read in turn if read], depth)
    finally:
        for fd in descriptors:
            os.close(fd)


def write_files(paths: list[Path], size: int, depth: int) -> tuple[int, float]:
    """The same with writes of `size` random bytes to each new file, with fallocate and fsync."""
    descriptors = [os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT) for path in paths]
    offsets = range(0, size, _BLOCK)

    def on_each(call: Callable[[int], None]) -> float:
        with ThreadPoolExecutor(len(descriptors)) as threads:
            return _seconds(lambda: list(threads.map(call, descriptors)))

    try:
        reserving = on_each(lambda fd: os.posix_fallocate(fd, 0, len(offsets) * _BLOCK))
        writes = [(fd, at) for at in offsets for fd in descriptors]
        total, writing = _at_depth(os.pwritev, writes, depth)
        return total, reserving + writing + on_each(os.fsync)
    finally:
        for fd in descriptors:
            os.close(fd)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _at_depth(
    move: Callable[[int, Any, int], int], places: list[tuple[int, int]], depth: int
) -> tuple[int, float]:
    buffers = [mmap.mmap(-1, _BLOCK, flags=mmap.MAP_PRIVATE) for _ in range(depth)]
    for buffer in buffers:
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(os.urandom(_BLOCK))
    left = iter(places)

    def move_some(buffer: mmap.mmap) -> int:
        return sum(move(fd, [buffer], offset) for fd, offset in left)

    start = time.perf_counter()
    with ThreadPoolExecutor(depth) as threads:
        total = sum(threads.map(move_some, buffers))
    return total, time.perf_counter() - start


CEILINGS = {"link": link, "disk": disk}
