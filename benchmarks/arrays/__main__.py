"""Measures loads, saves and datasets on several drives, and prints a Markdown table."""

import argparse
import contextlib
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import headrace

from ..tables import table
from ..trial import describe_node, take_turns
from . import cases, volumes


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.arrays", description=__doc__)
    parser.add_argument("--folders", nargs="+", help="on real drives; else loop devices are made")
    parser.add_argument("--layout", choices=volumes.LAYOUTS, default="separate")
    parser.add_argument("--drives", type=int, default=8, help="the number of loop devices")
    parser.add_argument("--gigabytes", type=float, default=8)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--cases", nargs="+", choices=list(cases.CASES), default=list(cases.CASES))
    parser.add_argument("--options", nargs="+", default=[], help="such as queue_depth=4,threads=8")
    parser.add_argument("--repeats", type=int, default=3)
    return parser.parse_args()


def engine_with(text: str) -> headrace.Engine:
    options = dict(pair.split("=") for pair in text.split(","))
    return headrace.Engine(headrace.Options(**options))  # type: ignore[arg-type]


def measure(array: cases.Array, case: str, repeats: int) -> Iterator[list[str]]:
    with cases.CASES[case](array) as trials:
        figures = take_turns(trials, repeats)
    rates = {name: statistics.median(each) for name, each in figures.items()}
    best = max((name for name in rates if name not in array.engines), key=rates.__getitem__)
    for name in (best, *array.engines):
        spread = f"{rates[name]:.2f} ({min(figures[name]):.2f} to {max(figures[name]):.2f})"
        yield [case, name, spread, f"{rates[name] / rates[best]:.2f}"]


def main() -> None:
    arguments = parse_arguments()
    size = int(arguments.gigabytes * 1e9)
    engines = {"Headrace": headrace.Engine()} | {
        text: engine_with(text) for text in arguments.options
    }
    with contextlib.ExitStack() as stack:
        mounts = arguments.folders or stack.enter_context(
            volumes.loop_drives(arguments.layout, arguments.drives, size * 5 // 4)
        )
        folders = [Path(stack.enter_context(tempfile.TemporaryDirectory(dir=at))) for at in mounts]
        array = cases.Array(folders, size, arguments.device, engines)
        # One file lies on one volume.
        chosen = [case for case in arguments.cases if case != "save" or len(folders) == 1]
        rows = [row for case in chosen for row in measure(array, case, arguments.repeats)]
    if arguments.device != "cpu":
        print(describe_node(), end="\n\n")
    print(table(["case", "way", "GB/s (range)", "of raw"], rows))


if __name__ == "__main__":
    main()
