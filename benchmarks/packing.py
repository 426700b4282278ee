"""Measures the packed size of bf16 weights, and the rates of packing and loading them.

It loads into host memory, and prints Markdown tables. `python -m benchmarks.gpu_codec` measures
the GPU.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import headrace

from . import ceilings, page_cache
from .models import Model, decoder, write_weights
from .real_tensors import real_tensors
from .servers.process import find_program
from .tables import table
from .trial import take_turns

CODECS = ("ans", "zstd", "lz4")


def command(*arguments: object, cores: int | None = None) -> Any:
    line = [find_program("headrace") or "headrace", *map(str, arguments), "--json"]
    if cores is not None:
        allowed = sorted(os.sched_getaffinity(0))[:cores]
        line = ["taskset", "--cpu-list", ",".join(map(str, allowed)), *line]
    return json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)


def sizes(files: dict[str, Path], out: Path) -> str:
    rows = []
    for name, file in files.items():
        packed = [command("pack", "--codec", codec, file, out) for codec in CODECS]
        rows.append([name, *(f"{p['packed_bytes'] / p['original_bytes']:.4f}" for p in packed)])
    return table(["packed size", *CODECS], rows)


def one_core(plain: Path, repeats: int) -> str:
    rows = []
    for codec in CODECS:
        line = ["pack", "--estimate", "--device", "cpu", "--codec", codec, plain]
        estimates = [command(*line) for _ in range(repeats)]
        rates = [[each[key] / 1e9 for each in estimates] for key in ("pack_rate", "decode_rate")]
        rows.append([codec, *map(spread, rates)])
    return table(["one core", "encodes, GB/s (range)", "decodes"], rows)


def by_cores(plain: Path, packed: Path, in_memory: Path, repeats: int) -> str:
    def rate(cores: int, job: str, source: Path, *outputs: Path) -> float:
        for old in outputs:
            old.unlink(missing_ok=True)
        page_cache.fill([str(source)])
        report = command(job, source, *outputs, cores=cores)
        return float(report["bytes"] / report["seconds"] / 1e9)

    most = len(os.sched_getaffinity(0))
    rows = []
    for cores in (count for count in (1, 2, 4, 8, 16) if count <= most):
        trials = {
            "pack": functools.partial(rate, cores, "pack", plain, in_memory / "packed"),
            "verify": functools.partial(rate, cores, "verify", packed),
        }
        rows.append([cores, *map(spread, take_turns(trials, repeats).values())])
    return table(["cores", "pack, GB/s (range)", "decode and verify"], rows)


def loads(model: Model, packed: Path, repeats: int) -> str:
    targets = headrace.load(model.files, "cpu")
    costs: dict[str, list[float]] = {}

    def load(name: str, file: str, is_warm: bool) -> float:
        for each in targets.values():
            each.zero_()
        page_cache.fill([file]) if is_warm else page_cache.drop([file])
        start = time.perf_counter()
        report = headrace.load_into(targets, file)
        seconds = time.perf_counter() - start
        model.check(targets, "cpu")
        costs.setdefault(name, []).append(report.cpu_seconds / model.bytes * 1e9)
        return model.bytes / seconds / 1e9

    def disk() -> float:
        size, seconds = ceilings.disk(model)
        return size / seconds / 1e9

    trials = {"disk": functools.partial(disk)}
    for form, file in {"plain": model.files[0], "packed": str(packed)}.items():
        for state in ("cold", "warm"):
            name = f"{form}, {state}"
            trials[name] = functools.partial(load, name, file, state == "warm")
    rates = take_turns(trials, repeats)
    rows = [
        [
            name,
            spread(each),
            f"{statistics.median(each) / statistics.median(rates['disk']):.2f}",
            f"{statistics.median(costs[name]):.2f}" if name in costs else "",
        ]
        for name, each in rates.items()
    ]
    return table(["load into host memory", "GB/s (range)", "of disk", "CPU s/GB"], rows)


def spread(figures: list[float]) -> str:
    return f"{statistics.median(figures):.2f} ({min(figures):.2f} to {max(figures):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.packing", description=__doc__)
    parser.add_argument("--folder", default="/var/tmp", help="on a drive")
    parser.add_argument("--layers", type=int, default=4, help="of half a GB each")
    parser.add_argument("--real", action="store_true", help="also sizes of models from the hub")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(dir=arguments.folder) as on_drive,
        tempfile.TemporaryDirectory(dir="/dev/shm") as in_memory,
    ):
        plain, noise, packed = (Path(on_drive, name) for name in ("plain", "noise", "packed"))
        model = write_weights(plain, decoder(arguments.layers))
        random_bytes = torch.randint(256, (1 << 28,), dtype=torch.uint8)
        headrace.save({"noise": random_bytes.view(torch.bfloat16)}, noise)
        files = {"N(0, 0.02)": plain, "random bits": noise}
        for name, tensors in real_tensors() if arguments.real else ():
            files[name] = Path(on_drive, f"{len(files)}")
            headrace.save(tensors, files[name])
        print(sizes(files, packed), end="\n\n")
        print(one_core(plain, arguments.repeats), end="\n\n")
        command("pack", plain, packed)
        print(by_cores(plain, packed, Path(in_memory), arguments.repeats), end="\n\n")
        print(loads(model, packed, arguments.repeats))


if __name__ == "__main__":
    main()
