"""What the counters cost: in whole warm loads, and for one small read."""

import math
import statistics
from collections.abc import Callable

import torch

import headrace

from .. import page_cache
from ..models import Model
from ..saving.bench import timed
from ..tables import table

SMALL_READS = 5000


def measure(model: Model, pairs: int) -> str:
    page_cache.fill(model.files)
    buffer = torch.empty(4096, dtype=torch.uint8, device="cuda")

    def load(engine: headrace.Engine) -> float:
        return timed(lambda: headrace.load(model.files, "cuda:0", engine=engine))

    def read(engine: headrace.Engine) -> float:
        with headrace.open(model.files[0], engine=engine) as file:
            reads = (file.read(buffer, 0).result() is None for _ in range(SMALL_READS))
            return timed(lambda: sum(reads)) / SMALL_READS

    whole, whole_added, whole_margin = _compare(load, pairs)
    small, added, margin = _compare(read, 40)
    before = headrace.stats().operations
    load(headrace.Engine())
    chunks = headrace.stats().operations - before
    rows = [
        [
            f"a warm load of {model.bytes / 1e9:.1f} GB, {pairs} pairs",
            f"{whole * 1e3:.0f} ms",
            f"{whole_added / whole:+.2%} ± {whole_margin / whole:.2%}",
        ],
        ["a read of 4 KiB", f"{small * 1e6:.1f} µs", f"{added * 1e6:+.2f} ± {margin * 1e6:.2f} µs"],
        [f"that for each of the load's {chunks} chunks", "", f"{chunks * added / whole:+.2%}"],
    ]
    return table(["", "without counters", "added (mean ± 2 standard errors)"], rows)


def _compare(trial: Callable[[headrace.Engine], float], pairs: int) -> tuple[float, float, float]:
    """The time without counters, what they add, and the margin of that."""
    plain, added = [], []
    # An engine's speed depends a little on where its memory lies, so each pair is new.
    for pair in range(pairs):
        order = (True, False) if pair % 2 else (False, True)
        engines = {counts: headrace.Engine(headrace.Options(counters=counts)) for counts in order}
        for engine in engines.values():
            trial(engine)  # pins its slots
        times = dict.fromkeys(order, 0.0)
        for counts in (*order, *reversed(order)):
            times[counts] += trial(engines[counts]) / 2
        plain.append(times[False])
        added.append(times[True] - times[False])
    margin = 2 * statistics.stdev(added) / math.sqrt(pairs)
    return statistics.mean(plain), statistics.mean(added), margin
