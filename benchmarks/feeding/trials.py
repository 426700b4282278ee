"""One pass each. The consumer sums every batch on the GPU, which also checks the bytes."""

import statistics
import time
from collections.abc import Callable, Iterable
from typing import Literal

import torch

import headrace

from .. import page_cache
from ..trial import memory_in_use
from .shards import DEVICE, RECORD, Shards, with_dataloader

Figures = dict[str, float]


def consume(batches: Iterable[torch.Tensor], step: Callable[[], object]) -> torch.Tensor:
    total = torch.zeros((), dtype=torch.int64, device=DEVICE)
    for batch in batches:
        total += batch.view(torch.int64).sum()
        step()
    torch.cuda.synchronize()
    return total


def epoch(
    shards: Shards,
    batch: int,
    step: Callable[[], object] = tuple,
    require: Literal["cached"] | None = None,
) -> Figures:
    """From making the dataset until the GPU is idle."""
    start, cpu_start = time.perf_counter(), time.process_time()
    data = headrace.Dataset(shards.files, batch, device=DEVICE, shuffle=True, require=require)
    total = consume(data, step)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    shards.check(total)
    return {
        "GB/s": shards.bytes / seconds / 1e9,
        "CPU s/GB": cpu_seconds / shards.bytes * 1e9,
        "overlap, as reported": data.report.overlap_factor,
    }


def dataloader(shards: Shards, batch: int, workers: int, seconds: float = 2) -> Figures:
    """For a few seconds, after each worker's first batch, so that their start does not count."""
    batches, count = with_dataloader(shards, batch, workers), 0
    for _ in range(workers):
        next(batches)
    start = time.perf_counter()
    for each in batches:
        count += len(each)
        if time.perf_counter() - start > seconds:
            break
    torch.cuda.synchronize()
    return {"GB/s": count * RECORD / (time.perf_counter() - start) / 1e9}


def overlapped(shards: Shards, batch: int, io_seconds: float) -> Figures:
    """A cold epoch, with matrix products that take as long as such an epoch took alone."""
    matrix = torch.randn(4096, 4096, dtype=torch.bfloat16, device=DEVICE)
    steps = -(-shards.bytes // (batch * RECORD))

    def seconds_for(products: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(products):
            matrix @ matrix
        torch.cuda.synchronize()
        return time.perf_counter() - start

    seconds_for(1000)
    products = max(1, round(io_seconds / steps / (seconds_for(1000) / 1000)))
    compute = seconds_for(products * steps)
    page_cache.drop(shards.files)
    figures = epoch(shards, batch, lambda: [matrix @ matrix for _ in range(products)])
    wall = shards.bytes / figures["GB/s"] / 1e9
    return {
        "overlap, as reported": figures["overlap, as reported"],
        "overlap, from three runs": (compute + io_seconds - wall) / min(compute, io_seconds),
        "compute over I/O": compute / io_seconds,
    }


def handover(shards: Shards) -> Figures:
    """Of batches of 8 records, all of which have been read."""
    batches = iter(headrace.Dataset(shards.files, 8, device=DEVICE, shuffle=True))
    next(batches)
    time.sleep(0.2)
    costs = []
    for _ in range(3000):
        start = time.perf_counter()
        next(batches)
        costs.append(time.perf_counter() - start)
    return {"µs, mean": statistics.mean(costs) * 1e6, "µs, median": statistics.median(costs) * 1e6}


def memory(shards: Shards, batch: int) -> Figures:
    """The most that a new process takes during an epoch, beyond CUDA's context."""
    consume([torch.zeros(8, dtype=torch.int16, device=DEVICE)], tuple)
    before, during = memory_in_use(), []
    epoch(shards, batch, lambda: during.append(memory_in_use()))
    host, gpu = (max(each) - start for *each, start in zip(*during, before, strict=True))
    return {
        "MiB of the host": host / 2**20,
        "MiB of the GPU": (gpu + torch.cuda.max_memory_reserved()) / 2**20,
    }
