"""A warm load with and without the counters, so often that 1% shows."""

import math
import statistics

import headrace

from .. import page_cache
from ..models import Model
from ..saving.bench import timed
from ..tables import table

LOADS = 4


def measure(model: Model, engines: int) -> str:
    page_cache.fill(model.files)
    costs = []
    # An engine's speed depends a little on where its memory lies, so each pair is new.
    for pair in range(engines):
        order = (True, False) if pair % 2 else (False, True)
        made = {counts: headrace.Engine(headrace.Options(counters=counts)) for counts in order}
        times: dict[bool, list[float]] = {counts: [] for counts in order}
        for counts in (*order, *reversed(order)) * (LOADS // 2) + order:
            times[counts].append(_load(model, made[counts]))
        # The first load of each pins its slots.
        with_, without = (statistics.median(times[counts][1:]) for counts in (True, False))
        costs.append((with_ / without - 1, model.bytes / with_ / 1e9))
    shares, rates = zip(*costs, strict=True)
    margin = 2 * statistics.stdev(shares) / math.sqrt(len(shares))
    cost = f"{statistics.mean(shares):+.2%} ± {margin:.2%}"
    return table(
        ["warm load", "GB/s", "time added (mean ± 2 standard errors)"],
        [[f"with counters, {engines} pairs", f"{statistics.median(rates):.1f}", cost]],
    )


def _load(model: Model, engine: headrace.Engine) -> float:
    return timed(lambda: headrace.load(model.files, "cuda:0", engine=engine))
