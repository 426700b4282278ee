"""Sets `headrace bench` beside fio and real runs, and measures what the counters cost."""

import argparse
import tempfile
from pathlib import Path

from ..models import decoder, write_model
from ..trial import describe_node
from . import counters, survey


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tools", description=__doc__)
    parser.add_argument("--folder", default="/var/tmp", help="on the drive to measure")
    parser.add_argument("--layers", type=int, default=16, help="of half a GB each")
    parser.add_argument("--repeats", type=int, default=3, help="of the survey and the real runs")
    parser.add_argument("--pairs", type=int, default=100, help="of engines, with counters and not")
    arguments = parser.parse_args()
    print(describe_node(), end="\n\n")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        model = write_model(Path(folder) / "model", decoder(arguments.layers), 1)
        if arguments.pairs:
            print(counters.measure(model, arguments.pairs), end="\n\n", flush=True)
        if arguments.repeats:
            print(survey.measure(Path(folder), model, arguments.layers, arguments.repeats))


if __name__ == "__main__":
    main()
