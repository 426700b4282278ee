"""Measures what checkpoints cost a training run, beside PyTorch's, and prints Markdown tables."""

import argparse
import tempfile
import warnings
from pathlib import Path

from ..trial import describe_node
from . import loop, planning, ranks

PARTS = {"loop": loop.measure, "ranks": ranks.measure, "planning": planning.measure}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("--folder", default="/var/tmp", help="on the drive to measure")
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--width", type=int, default=2048, help="2048 gives a state of 7.9 GB")
    parser.add_argument("--sequences", type=int, default=30, help="of width / 2 tokens, in a step")
    parser.add_argument("--early-loss", action="store_true", help="reads it before backward too")
    parser.add_argument("--only", default="", help="the loop's savers whose name has this text")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    if arguments.device != "cpu":
        print(describe_node(), end="\n\n")
    for part in arguments.parts:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            print(PARTS[part](Path(folder), arguments), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
