"""What a default `headrace bench` says, beside fio and beside real loads and saves."""

import collections
import json
import shutil
import statistics
import subprocess
import sys
import sysconfig
import time
from pathlib import Path
from typing import Any

import headrace

from .. import page_cache
from ..cases import CASES
from ..models import Model
from ..processes import fresh_process
from ..saving.bench import Bench, timed
from ..tables import table
from ..trial import run_trial

COMMAND = shutil.which("headrace", path=sysconfig.get_path("scripts")) or "headrace"
HOPS = ("disk_write", "disk_write_small_pages", "disk_read", "disk_read_small_pages")
USUAL = (4 << 20, 16)


def measure(folder: Path, model: Model, layers: int, repeats: int) -> str:
    """fio runs before and after each survey, since a shared drive drifts."""
    figures: dict[str, list[tuple[float, float]]] = collections.defaultdict(list)
    durations = []
    for _ in range(repeats):
        before = {hop: _fio(folder / "fio", hop, USUAL) for hop in HOPS}
        start = time.perf_counter()
        said = _json_of(COMMAND, "bench", folder, "--model", model.files[0], "--json")
        durations.append(time.perf_counter() - start)
        for hop in reversed(HOPS):
            ceiling = said["ceilings"][hop]
            settings = ceiling["block"], ceiling["depth"]
            after = _fio(folder / "fio", hop, settings)
            real = (before[hop] + after) / 2 if settings == USUAL else after
            figures[f"{hop}, GB/s, beside fio"].append((ceiling["rate"] / 1e9, real / 1e9))
            figures[f"{hop}: fio before, beside after"].append((before[hop] / 1e9, after / 1e9))
        for job, seconds in _real_runs(folder, model, layers).items():
            predicted = said["jobs"][job.partition(",")[0]]["predicted_seconds"]
            figures[f"{job}, s"].append((predicted, seconds))
        print(json.dumps(figures), file=sys.stderr, flush=True)
    rows = []
    for name, pairs in figures.items():
        ours, theirs = map(statistics.median, zip(*pairs, strict=True))
        each = ", ".join(f"{a / b:.2f}" for a, b in pairs)
        rows.append([name, f"{ours:.3g}", f"{theirs:.3g}", f"{ours / theirs:.2f}", each])
    head = ["figure", "bench", "real", "ratio", "in each round"]
    return f"{table(head, rows)}\n\nThe longest survey took {max(durations):.0f} s."


def _json_of(*command: object) -> Any:
    return json.loads(subprocess.check_output(list(map(str, command))))


def _fio(path: Path, hop: str, settings: tuple[int, int]) -> float:
    """A write goes over blocks that exist, as the survey's does."""
    way = hop.split("_")[1]
    pages = f"GLIBC_TUNABLES=glibc.malloc.hugetlb={int('small_pages' not in hop)}"
    job = ["env", pages, "fio", "--name=ceiling", "--size=2G"]
    job += [f"--filename={path}", f"--rw={way}", f"--bs={settings[0]}", f"--iodepth={settings[1]}"]
    job += ["--ioengine=io_uring", "--direct=1", "--end_fsync=1", "--output-format=json"]
    if not path.exists():
        _json_of(*job)
    return float(_json_of(*job, "--time_based", "--runtime=2")["jobs"][0][way]["bw_bytes"])


def _real_runs(folder: Path, model: Model, layers: int) -> dict[str, float]:
    seconds = {}
    for job, case in (("cold_load", CASES["cold"]), ("warm_load", CASES["first"])):
        by_command, by_python = [], []
        for _ in range(1 if case.cold else 3):
            (page_cache.drop if case.cold else page_cache.fill)(model.files)
            by_command.append(_json_of(COMMAND, "load", *model.files, "--json")["seconds"])
            (page_cache.drop if case.cold else page_cache.fill)(model.files)
            with fresh_process() as process:
                rate = process.submit(run_trial, case, "Headrace", model).result().rate
            by_python.append(model.bytes / rate / 1e9)
        seconds[f"{job}, by the command"] = statistics.median(by_command)
        seconds[f"{job}, into PyTorch"] = statistics.median(by_python)
    with fresh_process() as process:
        seconds["save, from PyTorch"] = process.submit(_save, folder, layers).result()
    return seconds


def _save(folder: Path, layers: int) -> float:
    bench = Bench(folder, layers, repeats=1, has_peers=False)
    with bench.scratch() as scratch:
        return timed(lambda: headrace.save(bench.state, scratch / "saved"))
