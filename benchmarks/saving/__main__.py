"""Measures saves, their stalls and verified loads beside peers, and prints Markdown tables."""

import argparse
import tempfile
import warnings
from pathlib import Path

from ..trial import describe_node
from . import durable, loads, stalls
from .bench import Bench

PARTS = {"durable": durable.measure, "stalls": stalls.measure, "loads": loads.measure}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.saving", description=__doc__)
    parser.add_argument("--folder", default="/var/tmp", help="on the drive to measure")
    parser.add_argument("--layers", type=int, default=16, help="of half a GB each")
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    print(describe_node(), end="\n\n")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        bench = Bench(Path(folder), arguments.layers, arguments.repeats, not arguments.no_peers)
        for part in arguments.parts:
            print(PARTS[part](bench), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
