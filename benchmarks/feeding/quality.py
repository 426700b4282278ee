"""Measures what a shuffle costs in accuracy and in speed, on records that are sorted by class.

A small MLP is trained for one epoch under each order and seed. All the models train side by side,
and those of one seed start from the same weights.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy
import torch

import headrace

from .. import page_cache
from ..tables import table

FEATURES, HIDDEN, SHARDS, TEST_RECORDS = 128, 256, 10, 100_000
SEPARATION = 3.1  # the length of a class's mean, in standard deviations of the noise
PERMUTATION, VERSION_1, DEFAULT = "a true permutation", "version 1 states", "the default"


class SortedData:
    """Shards of float32 records: features, then the label, then random padding."""

    def __init__(self, folder: Path, gigabytes: float, arguments: argparse.Namespace) -> None:
        self.device, self.classes = arguments.device, arguments.classes
        self.record_bytes = arguments.record_bytes
        self.records = int(gigabytes * 1e9) // self.record_bytes
        torch.manual_seed(0)
        means = torch.randn(self.classes, FEATURES, device=self.device)
        self._means = SEPARATION * torch.nn.functional.normalize(means)
        numbers = torch.arange(self.records, device=self.device)
        self.rows = self._draw(numbers * self.classes // self.records)
        self.test = self._draw(torch.arange(TEST_RECORDS, device=self.device) % self.classes)
        self.files = [str(folder / f"{number}.npy") for number in range(SHARDS)]
        for path, rows in zip(self.files, self.rows.chunk(SHARDS), strict=True):
            padded = torch.rand(len(rows), self.record_bytes // 4, device=self.device)
            padded[:, : FEATURES + 1] = rows
            with open(path, "wb") as file:
                numpy.save(file, padded.cpu().numpy())
                os.fsync(file.fileno())

    def _draw(self, labels: torch.Tensor) -> torch.Tensor:
        features = self._means[labels] + torch.randn(len(labels), FEATURES, device=self.device)
        return torch.cat([features, labels[:, None]], 1)

    def batches(self, order: str, size: int, seed: int = 0) -> Iterator[torch.Tensor]:
        if order == PERMUTATION:
            numbers = torch.as_tensor(numpy.random.default_rng(seed).permutation(self.records))
            return (self.rows[each] for each in torch.split(numbers.to(self.device), size))
        data = headrace.Dataset(self.files, size, device=self.device, shuffle=True, seed=seed)
        if order == VERSION_1:
            block = max(1, min(4_000_000 // self.record_bytes, self.records // 1024))
            old = {"version": 1, "shuffle": 1, "block_records": block}
            data.load_state_dict(data.state_dict() | old)
        return iter(data)


def train(data: SortedData, runs: list[tuple[str, int]], size: int) -> list[tuple[float, float]]:
    """For each order and seed, the mean number of classes in a batch and the accuracy in %."""

    def layer(inputs: int, outputs: int) -> list[torch.Tensor]:
        generators = [torch.Generator().manual_seed(seed) for _, seed in runs]
        weights = torch.stack([torch.randn(inputs, outputs, generator=each) for each in generators])
        biases = torch.zeros(len(runs), 1, outputs)
        return [each.to(data.device).requires_grad_() for each in (weights / inputs**0.5, biases)]

    def logits(rows: torch.Tensor) -> torch.Tensor:
        hidden = torch.baddbmm(first[1], rows[..., :FEATURES], first[0]).relu()
        return torch.baddbmm(second[1], hidden, second[0])

    first, second = layer(FEATURES, HIDDEN), layer(HIDDEN, data.classes)
    optimizer = torch.optim.Adam(first + second, lr=1e-3, fused=True)
    classes, steps = torch.zeros(len(runs), device=data.device), data.records // size
    loaders = [data.batches(order, size, seed) for order, seed in runs]
    for _ in range(steps):
        rows = torch.stack([next(loader)[:, : FEATURES + 1] for loader in loaders])
        labels = rows[..., FEATURES].long()
        classes += 1 + labels.sort().values.diff().count_nonzero(1)
        loss = torch.nn.functional.cross_entropy(logits(rows).flatten(0, 1), labels.flatten())
        optimizer.zero_grad()
        torch.autograd.backward(loss * len(runs))
        optimizer.step()
    with torch.no_grad():
        hits = [
            logits(rows.expand(len(runs), -1, -1)).argmax(2) == rows[:, FEATURES]
            for rows in torch.split(data.test, 10_000)
        ]
    accuracy = torch.cat(hits, 1).float().mean(1) * 100
    return list(zip((classes / steps).tolist(), accuracy.tolist(), strict=True))


def rate(data: SortedData, order: str, is_cached: bool) -> float:
    """GB/s of one epoch in batches of 16 MiB, from making the dataset until the device is idle."""
    (page_cache.fill if is_cached else page_cache.drop)(data.files)
    start = time.perf_counter()
    batches = data.batches(order, (16 << 20) // data.record_bytes)
    labels = int(sum(batch[:, FEATURES].long().sum() for batch in batches))
    seconds = time.perf_counter() - start
    if labels != int(data.rows[:, FEATURES].long().sum()):
        raise ValueError("the dataset delivered wrong records")
    return float(data.records * data.record_bytes / seconds / 1e9)


def logged(*row: object) -> tuple[object, ...]:
    print(json.dumps(row), file=sys.stderr, flush=True)
    return row


def spread(figures: list[float]) -> str:
    return f"{statistics.mean(figures):.2f} ({min(figures):.2f} to {max(figures):.2f})"


def quality_rows(data: SortedData, seeds: int, batch: int) -> Iterator[tuple[str, str, str]]:
    orders = (PERMUTATION, VERSION_1, DEFAULT)
    page_cache.fill(data.files)
    results = train(data, [(order, seed) for order in orders for seed in range(seeds)], batch)
    for number, order in enumerate(orders):
        classes, accuracy = zip(*results[number * seeds : (number + 1) * seeds], strict=True)
        yield order, f"{statistics.mean(classes):.1f}", spread(list(accuracy))


def rate_rows(data: SortedData, repeats: int) -> Iterator[tuple[str, str, str]]:
    for is_cached in (True, False):
        rates: dict[str, list[float]] = {VERSION_1: [], DEFAULT: []}
        for order in [*rates] * repeats:
            rates[order].append(rate(data, order, is_cached))
        for order, figures in rates.items():
            yield order, "cached" if is_cached else "cold", spread(figures)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.feeding.quality", description=__doc__)
    parser.add_argument("--folder", default="/var/tmp", help="on the drive to measure")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--gigabytes", nargs="+", type=float, default=[1.5, 15])
    parser.add_argument("--record-bytes", type=int, default=4096, help="at least 516")
    parser.add_argument("--classes", type=int, default=100)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=3, help="of each rate, at the last size")
    arguments = parser.parse_args()
    qualities, rates = [], []
    for gigabytes in arguments.gigabytes:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            data = SortedData(Path(folder), gigabytes, arguments)
            for row in quality_rows(data, arguments.seeds, arguments.batch):
                qualities.append(logged(gigabytes, *row))
            if gigabytes == arguments.gigabytes[-1] and arguments.repeats:
                rates = [logged(gigabytes, *row) for row in rate_rows(data, arguments.repeats)]
    print(table(["GB", "order", "classes in a batch", "accuracy, %: mean (range)"], qualities))
    print("", table(["GB", "order", "shards", "GB/s: mean (range)"], rates), sep="\n")


if __name__ == "__main__":
    main()
