"""Measures headrace.Dataset beside the ceilings and a DataLoader, and prints a Markdown table."""

import argparse
import collections
import gc
import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .. import ceilings, page_cache
from ..models import Model
from ..processes import fresh_process
from ..tables import table
from ..trial import describe_node
from . import trials
from .shards import RECORD, Shards, write_shards

Rounds = Iterator[tuple[str, trials.Figures]]
COLD_BATCH, WARM_BATCH = (4 << 20) // RECORD, (16 << 20) // RECORD


def ceiling(name: str, shards: Shards) -> trials.Figures:
    moved, seconds = ceilings.CEILINGS[name](Model(shards.files, shards.bytes, {}))
    return {"GB/s": moved / seconds / 1e9}


def drop(shards: Shards) -> None:
    gc.collect()  # of a DataLoader, whose mappings would keep their pages
    page_cache.drop(shards.files)


def cold(shards: Shards, workers: list[int]) -> Rounds:
    drop(shards)
    yield "disk", ceiling("disk", shards)
    yield "Headrace", (alone := trials.epoch(shards, COLD_BATCH))
    io_seconds = shards.bytes / alone["GB/s"] / 1e9
    yield "Headrace, with compute", trials.overlapped(shards, WARM_BATCH, io_seconds)
    for count in workers[-1:]:
        yield f"DataLoader, {count} workers", trials.dataloader(shards, 256, count)


def filling(shards: Shards, workers: list[int]) -> Rounds:
    drop(shards)
    yield "disk", ceiling("disk", shards)
    yield "a cold epoch, by `cached`", trials.epoch(shards, WARM_BATCH, require="cached")
    yield "link", ceiling("link", shards)
    yield "the next epoch", trials.epoch(shards, WARM_BATCH)


def warm(shards: Shards, workers: list[int]) -> Rounds:
    page_cache.fill(shards.files)
    yield "link", ceiling("link", shards)
    yield "Headrace", trials.epoch(shards, WARM_BATCH)
    yield "a small ready batch", trials.handover(shards)
    for count in workers:
        yield f"DataLoader, {count} workers", trials.dataloader(shards, WARM_BATCH, count)


def memory(shards: Shards, workers: list[int]) -> Rounds:
    page_cache.fill(shards.files)
    for some in (shards.first(1), shards):
        with fresh_process() as process:
            yield (
                f"{some.bytes / 1e9:.1f} GB",
                process.submit(trials.memory, some, WARM_BATCH).result(),
            )


def main() -> None:
    parts = {part.__name__: part for part in (warm, memory, cold, filling)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.feeding", description=__doc__)
    parser.add_argument("--folder", default="/var/tmp", help="on the drive to measure")
    parser.add_argument("--records", type=int, default=200_000, help="in each of ten shards")
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--workers", nargs="*", type=int, default=[4, 8, 16])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    node = describe_node()
    found = collections.defaultdict(list)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        shards = write_shards(Path(folder), 10, arguments.records)
        trials.epoch(shards.first(1), WARM_BATCH)  # starts the engine, as a first epoch would
        for part in arguments.parts:
            for _ in range(1 if part == "memory" else arguments.repeats):
                for way, figures in parts[part](shards, arguments.workers):
                    print(json.dumps([part, way, figures]), file=sys.stderr, flush=True)
                    for unit, figure in figures.items():
                        found[part, way, unit].append(figure)
    rows = [
        [*what, f"{statistics.median(each):.3g} ({min(each):.3g} to {max(each):.3g})"]
        for what, each in found.items()
    ]
    print(node, table(["part", "way", "figure", "median (range)"], rows), sep="\n\n")


if __name__ == "__main__":
    main()
