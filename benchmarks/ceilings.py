"""The hardware's own rates. Each function gives the bytes that it moved and the seconds."""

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
    """O_DIRECT reads of the model's files, 4 MiB each and 16 at a time, that go nowhere."""
    descriptors = [os.open(path, os.O_RDONLY | os.O_DIRECT) for path in model.files]
    reads = [(fd, at) for fd in descriptors for at in range(0, os.fstat(fd).st_size, _BLOCK)]
    try:
        return _at_depth(os.preadv, reads)
    finally:
        for fd in descriptors:
            os.close(fd)


def disk_write(path: Path, size: int) -> tuple[int, float]:
    """The same with writes of random bytes to a new file, with its fallocate and its fsync."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    try:
        writes = [(fd, at) for at in range(0, size, _BLOCK)]
        reserving = _seconds(lambda: os.posix_fallocate(fd, 0, len(writes) * _BLOCK))
        total, writing = _at_depth(os.pwritev, writes)
        return total, reserving + writing + _seconds(lambda: os.fsync(fd))
    finally:
        os.close(fd)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _at_depth(
    move: Callable[[int, Any, int], int], places: list[tuple[int, int]]
) -> tuple[int, float]:
    buffers = [mmap.mmap(-1, _BLOCK, flags=mmap.MAP_PRIVATE) for _ in range(_DEPTH)]
    for buffer in buffers:
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(os.urandom(_BLOCK))
    left = iter(places)

    def move_some(buffer: mmap.mmap) -> int:
        return sum(move(fd, [buffer], offset) for fd, offset in left)

    start = time.perf_counter()
    with ThreadPoolExecutor(_DEPTH) as threads:
        total = sum(threads.map(move_some, buffers))
    return total, time.perf_counter() - start


CEILINGS = {"link": link, "disk": disk}
