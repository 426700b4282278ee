"""Shards of random records of 4 KiB, and PyTorch's way to read them."""

import dataclasses
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy
import torch

RECORD = 4096
DEVICE = "cuda:0"


@dataclasses.dataclass(frozen=True)
class Shards:
    files: list[str]
    records_each: int
    sums: list[int]  #: Of each file's 64-bit words.

    @property
    def bytes(self) -> int:
        return len(self.files) * self.records_each * RECORD

    def first(self, count: int) -> "Shards":
        return Shards(self.files[:count], self.records_each, self.sums[:count])

    def check(self, total: torch.Tensor) -> None:
        if (int(total) - sum(self.sums)) % 2**64:
            raise ValueError("the dataset delivered wrong bytes")


def write_shards(folder: Path, count: int, records_each: int) -> Shards:
    def write(path: str) -> int:
        words = numpy.random.SFC64().random_raw(records_each * RECORD // 8)
        with open(path, "wb") as file:
            numpy.save(file, words.view(numpy.int16).reshape(records_each, -1))
            os.fsync(file.fileno())
        return int(words.sum())

    files = [str(folder / f"{number}.npy") for number in range(count)]
    with ThreadPoolExecutor() as threads:
        return Shards(files, records_each, list(threads.map(write, files)))


class Mapped(torch.utils.data.Dataset[torch.Tensor]):
    """A whole batch at a time, which is many times faster than a record at a time."""

    def __init__(self, shards: Shards) -> None:
        self._arrays = [numpy.load(file, mmap_mode="r") for file in shards.files]
        self._each = shards.records_each

    def __getitem__(self, numbers: Any) -> torch.Tensor:
        shards, rows = numpy.divmod(numpy.sort(numbers), self._each)
        batch = numpy.empty((len(rows), RECORD // 2), numpy.int16)
        bounds = numpy.searchsorted(shards, numpy.arange(len(self._arrays) + 1))
        for array, begin, end in zip(self._arrays, bounds, bounds[1:], strict=False):
            array.take(rows[begin:end], axis=0, out=batch[begin:end], mode="clip")
        return torch.from_numpy(batch)


def with_dataloader(shards: Shards, batch: int, workers: int) -> Iterator[torch.Tensor]:
    order = numpy.random.permutation(shards.bytes // RECORD)
    sampler = numpy.split(order, range(batch, len(order), batch))
    loader = torch.utils.data.DataLoader(
        Mapped(shards), None, sampler=sampler, num_workers=workers, pin_memory=True
    )
    return (each.to(DEVICE, non_blocking=True) for each in loader)
