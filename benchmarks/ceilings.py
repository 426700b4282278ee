"""The hardware's own rates. Each function gives the bytes that it moved and the seconds."""

import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from .models import Model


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
    block, depth = 4 << 20, 16
    descriptors = [os.open(path, os.O_RDONLY | os.O_DIRECT) for path in model.files]
    reads = iter([(fd, at) for fd in descriptors for at in range(0, os.fstat(fd).st_size, block)])
    buffers = [mmap.mmap(-1, block, flags=mmap.MAP_PRIVATE) for _ in range(depth)]
    for buffer in buffers:
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(bytes(block))

    def read_some(buffer: mmap.mmap) -> int:
        return sum(os.preadv(fd, [buffer], offset) for fd, offset in reads)

    start = time.perf_counter()
    with ThreadPoolExecutor(depth) as threads:
        total = sum(threads.map(read_some, buffers))
    return total, time.perf_counter() - start


CEILINGS = {"link": link, "disk": disk}
