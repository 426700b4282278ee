"""Measures the file API and the drop-in against cuFile and KvikIO, and prints Markdown tables."""

import argparse
import contextlib
import importlib.metadata
import itertools
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch

import headrace

from .. import ceilings, page_cache
from ..models import Model, write_model
from ..tables import table
from ..trial import describe_node
from .movers import Case, Client, Mover, headrace_open, kvikio_file

KINDS = {
    "cached-read": (False, False),
    "cold-read": (False, True),
    "buffered-write": (True, False),
    "direct-write": (True, True),
}
GIB = 1 << 30


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.files", description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build/release"))
    parser.add_argument("--folder", default="/var/tmp", help="on the drive to measure")
    parser.add_argument("--gib", type=int, default=2, help="the file's size")
    parser.add_argument("--kib", type=int, nargs="*", default=[4**n for n in range(1, 11)])
    parser.add_argument("--kinds", nargs="+", choices=list(KINDS), default=list(KINDS))
    parser.add_argument("--seconds", type=float, default=0.1, help="for each trial")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-ceilings", action="store_true")
    return parser.parse_args()


def nvidias_library() -> str:
    files = importlib.metadata.files("nvidia-cufile") or []
    return str(next(file for file in files if file.name == "libcufile.so.0").locate())


def prepare(path: str, cold: bool) -> None:
    with open(path, "rb") as file:
        os.fdatasync(file.fileno())
    (page_cache.drop if cold else page_cache.fill)([path])


def medians(
    trials: Mapping[str, Callable[[], float]], path: str, cold: bool, repeats: int
) -> dict[str, float]:
    rates: dict[str, list[float]] = {name: [] for name in trials}
    for _, (name, trial) in itertools.product(range(repeats), trials.items()):
        prepare(path, cold)
        rates[name].append(trial())
    return {name: statistics.median(each) for name, each in rates.items()}


def random_ranges(path: str, uring: Client) -> dict[str, Callable[[], float]]:
    blocks = random.sample(range(os.path.getsize(path) // 4096), 10_000)
    offsets = [4096 * block for block in blocks]
    buffers = torch.empty(len(offsets), 4096, dtype=torch.uint8, device="cuda").unbind()

    def readv() -> float:
        with headrace.open(path) as file:
            start = time.perf_counter()
            report = file.readv(zip(buffers, offsets, strict=True)).result()
            return report.bytes / (time.perf_counter() - start) / 1e9

    return {
        "ceiling": partial(uring.ask, json.dumps(path), len(offsets), *offsets),
        "Headrace": readv,
    }


def ceiling_table(model: Model, movers: dict[str, Mover], uring: Client, repeats: int) -> str:
    path, whole = model.files[0], model.bytes

    def against(ceiling: str, case: Case) -> dict[str, Callable[[], float]]:
        def rate() -> float:
            moved, seconds = ceilings.CEILINGS[ceiling](model)
            return moved / seconds / 1e9

        names = ("Headrace", "drop-in", "cuFile")
        return {"ceiling": rate} | {name: partial(movers[name], case) for name in names}

    rows = []
    for title, target, cold, trials in (
        ("cached, one call", 0.8, False, against("link", Case(False, False, whole, 1, path, 0))),
        ("cold, one call", 0.9, True, against("disk", Case(False, True, whole, 1, path, 0))),
        (
            "cold, 16 threads of 4 MiB",
            0.9,
            True,
            against("disk", Case(False, True, 4 << 20, 16, path, 0.7)),
        ),
        ("cold, 10,000 ranges of 4 KiB", 0.8, True, random_ranges(path, uring)),
    ):
        rates = medians(trials, path, cold, repeats)
        ceiling = rates.pop("ceiling")
        ratios = [f"{rate / ceiling:.2f}" for rate in rates.values()]
        rows.append([title, f"{ceiling:.2f}", target, *ratios, "", ""][:6])
    return table(["case", "ceiling, GB/s", "target", "`headrace.open`", "drop-in", "cuFile"], rows)


def size_table(
    path: str, kind: str, movers: dict[str, Mover], arguments: argparse.Namespace
) -> str:
    rows = []
    for kib, threads in itertools.product(arguments.kib, (1, 16)):
        case = Case(*KINDS[kind], kib << 10, threads, path, arguments.seconds)
        trials = {name: partial(mover, case) for name, mover in movers.items()}
        rates = medians(trials, path, case.direct, arguments.repeats)
        print(json.dumps([kind, kib, threads, rates]), file=sys.stderr)
        kvikio = max(rate for name, rate in rates.items() if name.startswith("KvikIO"))
        pairs = ((rates["drop-in"], rates["cuFile"]), (rates["Headrace"], kvikio))
        rows.append([kib, threads, *(f"{a:.3g} / {b:.3g} = {a / b:.2f}" for a, b in pairs)])
    return table([f"{kind}, KiB", "threads", "drop-in / cuFile", "`headrace.open` / KvikIO"], rows)


def main() -> None:
    arguments = parse_arguments()
    print(describe_node(), end="\n\n")
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=arguments.folder))
        model = write_model(Path(folder, "file"), {"data": (arguments.gib * GIB // 2,)}, 1)

        def client(*library: str) -> Client:
            program = str(arguments.build / "cufile_client")
            return stack.enter_context(contextlib.closing(Client(program, *library)))

        movers: dict[str, Mover] = {
            "drop-in": client(str(arguments.build / "dropin/libcufile.so.0")),
            "cuFile": client(nvidias_library()),
            "Headrace": headrace_open,
            "KvikIO": kvikio_file(0),
            "KvikIO, 16 threads": kvikio_file(16),
        }
        for mover in movers.values():  # so that each has its threads and pinned memory
            mover(Case(False, False, 4 << 20, 16, model.files[0], 0.1))
        if not arguments.no_ceilings:
            print(ceiling_table(model, movers, client(), arguments.repeats), end="\n\n", flush=True)
        for kind in arguments.kinds if arguments.kib else []:
            print(size_table(model.files[0], kind, movers, arguments), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
