"""Measures headrace.Table and the shuffles on one file, and prints a Markdown table."""

import argparse
import collections
import json
import statistics
import sys
import tempfile
from pathlib import Path

from ..tables import table
from ..trial import describe_node
from . import cases


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rows", description=__doc__)
    parser.add_argument("--folder", default="/var/tmp", help="on the drive to measure")
    parser.add_argument("--gigabytes", type=float, default=8)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--parts", nargs="+", choices=list(cases.PARTS), default=list(cases.PARTS))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    found = collections.defaultdict(list)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        bench = cases.Bench(Path(folder), int(arguments.gigabytes * 1e9), arguments.device)
        for part in arguments.parts:
            for _ in range(arguments.repeats):
                for case, way, figure in cases.PARTS[part](bench):
                    print(json.dumps([case, way, round(figure, 3)]), file=sys.stderr, flush=True)
                    found[case, way].append(figure)
    rows, own = [], dict[str, float]()
    for (case, way), figures in found.items():
        median = statistics.median(figures)
        spread = f"{median:.3g} ({min(figures):.3g} to {max(figures):.3g})"
        rows.append([case, way, spread, f"{own.setdefault(case, median) / median:.2f}"])
    if arguments.device != "cpu":
        print(describe_node(), end="\n\n")
    print(table(["case", "way", "median (range)", "the case's first way over this"], rows))


if __name__ == "__main__":
    main()
