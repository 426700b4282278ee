"""Measures what a shuffle costs in accuracy and in speed, on records that are sorted by class.

A small MLP is trained for one epoch under each order, seed and number of classes. All the models
train side by side, and those of one seed start from the same weights.
"""

import argparse
import itertools
import json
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
from .shards import RECORD, Shards, write_shards

FEATURES, HIDDEN, SHARDS, TEST_RECORDS = 128, 256, 10, 100_000
SEPARATION = 3.1  # the length of a class's mean, in standard deviations of the noise
PERMUTATION, BLOCKS, DEFAULT = "a true permutation", "blocks of 220 KB", "the default"
ORDERS = (PERMUTATION, BLOCKS, DEFAULT)


def shuffled(
    order: str, files: list[str], batch: int, device: str, seed: int = 0
) -> headrace.Dataset:
    block = 220_000 if order == BLOCKS else None
    return headrace.Dataset(
        files, batch, device=device, shuffle=True, seed=seed, shuffle_block_bytes=block
    )


def record_numbers(
    folder: Path, records: int, arguments: argparse.Namespace
) -> dict[tuple[str, int], torch.Tensor]:
    """The numbers of the records in each order and for each seed.

    A dataset of full-size records, in a sparse file, decides the order. A dataset of the records'
    numbers then takes over that order through the first dataset's state.
    """
    sparse, numbered = [str(folder / "sparse.npy")], [str(folder / "numbers.npy")]
    numpy.lib.format.open_memmap(sparse[0], "w+", "u1", (records, arguments.record_bytes))
    numpy.save(numbered[0], numpy.arange(records))

    def numbers(run: tuple[str, int]) -> torch.Tensor:
        order, seed = run
        if order == PERMUTATION:
            return torch.as_tensor(numpy.random.default_rng(seed).permutation(records))
        state = shuffled(order, sparse, 1, "cpu", seed).state_dict()
        data = headrace.Dataset(numbered, 1 << 16, device="cpu", shuffle=True, seed=seed)
        data.load_state_dict(state | {"contents_checksum": data.state_dict()["contents_checksum"]})
        return torch.cat(list(data))

    return {run: numbers(run) for run in itertools.product(ORDERS, range(arguments.seeds))}


def sorted_samples(classes: int, count: int, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Features and labels. The means of the classes are the same in every call."""
    means = torch.randn(classes, FEATURES, generator=torch.Generator().manual_seed(0)).to(device)
    labels = torch.arange(count, device=device) * classes // count
    features = SEPARATION * torch.nn.functional.normalize(means)[labels]
    return features + torch.randn_like(features), labels


class Models:
    """One MLP for each number of classes and seed. Outputs beyond a model's classes are masked."""

    def __init__(self, runs: list[tuple[int, int]], device: str) -> None:
        def layer(inputs: int, outputs: int) -> list[torch.Tensor]:
            weights = [torch.randn(inputs, outputs, generator=each) for each in generators]
            return [torch.stack(weights) / inputs**0.5, torch.zeros(len(runs), 1, outputs)]

        generators = [torch.Generator().manual_seed(1 + seed) for _, seed in runs]
        parameters = layer(FEATURES, HIDDEN) + layer(HIDDEN, max(runs)[0])
        for biases, (classes, _) in zip(parameters[3], runs, strict=True):
            biases[:, classes:] = -1e9
        self.parameters = [each.to(device).requires_grad_() for each in parameters]
        self._optimizer = torch.optim.Adam(self.parameters, lr=1e-3, fused=True)

    def logits(self, features: torch.Tensor) -> torch.Tensor:
        first, first_biases, second, second_biases = self.parameters
        hidden = torch.baddbmm(first_biases, features, first).relu()
        return torch.baddbmm(second_biases, hidden, second)

    def step(self, features: torch.Tensor, labels: torch.Tensor) -> None:
        logits = self.logits(features).flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(logits, labels.flatten())
        self._optimizer.zero_grad()
        torch.autograd.backward(loss * len(labels))
        self._optimizer.step()


def quality_rows(
    folder: Path, records: int, arguments: argparse.Namespace
) -> Iterator[tuple[int, str, str, str]]:
    def samples(count: int) -> Iterator[torch.Tensor]:
        drawn = [sorted_samples(classes, count, device) for classes in arguments.classes]
        return map(torch.stack, zip(*drawn, strict=True))

    device, steps = arguments.device, records // arguments.batch
    orders = record_numbers(folder, records, arguments)
    runs = list(itertools.product(arguments.classes, orders))
    models = Models([(classes, seed) for classes, (_, seed) in runs], device)
    kinds = torch.tensor([[arguments.classes.index(each)] for each, _ in runs], device=device)
    numbers = torch.stack([each.to(device) for each in orders.values()])
    numbers = numbers[:, : steps * arguments.batch].repeat(len(arguments.classes), 1)

    features, labels = samples(records)
    labels = labels[kinds, numbers].view(len(runs), steps, -1)
    for step, batch in enumerate(numbers.view(len(runs), steps, -1).unbind(1)):
        models.step(features[kinds, batch], labels[:, step])
    in_batch = (1 + labels.sort().values.diff().count_nonzero(2)).float().mean(1)

    features, labels = samples(TEST_RECORDS)
    with torch.no_grad():
        hits = [
            models.logits(features[kinds, batch]).argmax(2) == labels[kinds, batch]
            for batch in torch.arange(TEST_RECORDS, device=device).chunk(20)
        ]
    accuracy = torch.cat(hits, 1).float().mean(1) * 100
    for (classes, order), counts, figures in zip(
        itertools.product(arguments.classes, ORDERS),
        in_batch.view(-1, arguments.seeds),
        accuracy.view(-1, arguments.seeds),
        strict=True,
    ):
        yield classes, order, f"{counts.mean():.1f}", spread(figures.tolist())


def rate(shards: Shards, order: str, is_cached: bool, device: str) -> float:
    """GB/s of one epoch in batches of 16 MiB, from making the dataset until the device is idle."""
    (page_cache.fill if is_cached else page_cache.drop)(shards.files)
    start = time.perf_counter()
    batches = shuffled(order, shards.files, (16 << 20) // RECORD, device)
    total = torch.stack([batch.view(torch.int64).sum() for batch in batches]).sum().cpu()
    seconds = time.perf_counter() - start
    shards.check(total)
    return shards.bytes / seconds / 1e9


def rate_rows(shards: Shards, arguments: argparse.Namespace) -> Iterator[tuple[str, str, str]]:
    rate(shards.first(1), DEFAULT, True, arguments.device)  # starts the engine
    for is_cached in (True, False):
        rates: dict[str, list[float]] = {BLOCKS: [], DEFAULT: []}
        for order in [*rates] * arguments.repeats:
            rates[order].append(rate(shards, order, is_cached, arguments.device))
        for order, figures in rates.items():
            yield order, "cached" if is_cached else "cold", spread(figures)


def logged(*row: object) -> tuple[object, ...]:
    print(json.dumps(row), file=sys.stderr, flush=True)
    return row


def spread(figures: list[float]) -> str:
    return f"{statistics.mean(figures):.2f} ({min(figures):.2f} to {max(figures):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.feeding.quality", description=__doc__)
    parser.add_argument("--folder", default="/var/tmp", help="on the drive to measure")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--gigabytes", nargs="*", type=float, default=[1.5, 15], help="to train on")
    parser.add_argument(
        "--record-bytes", type=int, default=RECORD, help="of the records to train on"
    )
    parser.add_argument("--classes", nargs="+", type=int, default=[100, 2000, 10_000])
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--rate-gigabytes", type=float, default=4, help="to read for each rate")
    parser.add_argument("--repeats", type=int, default=2, help="of each rate")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    qualities, rates = [], []
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        for gigabytes in arguments.gigabytes:
            records = int(gigabytes * 1e9) // arguments.record_bytes
            for row in quality_rows(Path(name), records, arguments):
                qualities.append(logged(gigabytes, *row))
        if arguments.repeats:
            gigabytes = arguments.rate_gigabytes
            shards = write_shards(Path(name), SHARDS, int(gigabytes * 1e9) // RECORD // SHARDS)
            rates = [logged(gigabytes, *each) for each in rate_rows(shards, arguments)]
    columns = ["GB", "classes", "order", "classes in a batch", "accuracy, %: mean (range)"]
    print(table(columns, qualities))
    print("", table(["GB", "order", "shards", "GB/s: mean (range)"], rates), sep="\n")


if __name__ == "__main__":
    main()
