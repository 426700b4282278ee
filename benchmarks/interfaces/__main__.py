"""Times each feature through Python, C++ and the command, and prints a Markdown table."""

import argparse
import itertools
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy
import torch

import headrace

from ..tables import table
from ..trial import describe_node

#: A model's number of tensors and their shape, and a table's rows. No other benchmark has these.
SIZES = {"small": (200, (152, 392), 8000), "large": (500, (1408, 2048), 700_000)}
_COLUMNS = 1536
Seconds = dict[str, float]


class Inputs(NamedTuple):
    device: str
    model: Path
    packed: Path
    rows: Path


def write_inputs(folder: Path, size: str, device: str) -> Inputs:
    count, shape, rows = SIZES[size]
    inputs = Inputs(device, folder / "m.safetensors", folder / "p.safetensors", folder / "t.npy")
    tensors = {f"{n}.w": (torch.randn(shape, device=device) / 50).bfloat16() for n in range(count)}
    headrace.save(tensors, inputs.model)
    headrace.save(tensors, inputs.packed, codec="ans")
    tokens = torch.randint(9999, (rows, _COLUMNS), dtype=torch.int16, device=device)
    numpy.save(inputs.rows, tokens.cpu().numpy())
    return inputs


def _second_call(call: Callable[[], object], device: str) -> float:
    """The first call starts threads and pins memory."""
    for _ in range(2):
        start = time.perf_counter()
        result = call()
        if device != "cpu":
            torch.cuda.synchronize(device)
        seconds = time.perf_counter() - start
        del result
    return seconds


def through_python(inputs: Inputs, folder: Path) -> Seconds:
    device, model, packed, rows = inputs
    tensors, numbers = dict(headrace.load(model, device)), itertools.count()
    files = (folder / f"{number}.safetensors" for number in numbers)
    run, stored = headrace.Checkpoints(folder / "run"), headrace.Table(rows, device=device)
    index = torch.randint(len(stored), (len(stored) // 8,))
    buffer = torch.empty(len(stored), _COLUMNS, dtype=torch.int16, device=device)
    with headrace.open(rows) as file:
        calls: dict[str, Callable[[], object]] = {
            "load": lambda: headrace.load(model, device),
            "packed load": lambda: headrace.load(packed, device),
            "save": lambda: headrace.save(tensors, next(files)),
            "packed save": lambda: headrace.save(tensors, next(files), codec="ans"),
            "checkpoint": lambda: run.save(next(numbers), tensors).result(),
            "restore": lambda: run.restore(tensors),
            "gather": lambda: stored.gather(index),
            "read": lambda: file.read(buffer, file.size - buffer.nbytes).result(),
            "shuffled epoch": lambda: sum(
                1 for _ in headrace.Dataset(rows, 1000, device=device, shuffle=True)
            ),
        }
        return {name: _second_call(call, device) for name, call in calls.items()}


def _output(*command: object) -> str:
    words = list(map(str, command))
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


def through_cpp(program: Path, inputs: Inputs, folder: Path) -> Seconds:
    lines = (line.rpartition(" ") for line in _output(program, *inputs, folder).splitlines())
    return {name: float(seconds) for name, _, seconds in lines}


def through_command(inputs: Inputs, folder: Path) -> Seconds:
    """The times that it reports, which leave out the start of the process and of CUDA."""
    commands = {
        "load": ("load", inputs.model, "--device", inputs.device),
        "packed load": ("load", inputs.packed, "--device", inputs.device),
        "save": ("cp", inputs.model, folder / "1.safetensors"),
        "packed save": ("pack", inputs.model, folder / "2.safetensors"),
    }
    found = {n: json.loads(_output("headrace", *each, "--json")) for n, each in commands.items()}
    return {name: each.get("report", each)["seconds"] for name, each in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.interfaces", description=__doc__)
    parser.add_argument("--folder", default="/dev/shm", help="a tmpfs keeps the drive out of it")
    parser.add_argument("--client", type=Path, default="build/release/interfaces_client")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--sizes", nargs="+", choices=list(SIZES), default=list(SIZES))
    arguments = parser.parse_args()
    ways: dict[str, Callable[[Inputs, Path], Seconds]] = {
        "Python": through_python,
        "C++": lambda inputs, folder: through_cpp(arguments.client, inputs, folder),
        "command": through_command,
    }
    columns = {}
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            inputs = write_inputs(Path(folder), size, arguments.device)
            for way, measure in ways.items():
                with tempfile.TemporaryDirectory(dir=folder) as empty:
                    columns[f"{size}: {way}"] = measure(inputs, Path(empty))
    rows = [
        [job, *(f"{1000 * each[job]:.1f}" if job in each else "" for each in columns.values())]
        for job in next(iter(columns.values()))
    ]
    if arguments.device != "cpu":
        print(describe_node(), end="\n\n")
    print(table(["ms", *columns], rows))


if __name__ == "__main__":
    main()
