"""Runs each client under `headrace run` and on NVIDIA's library, and prints Markdown tables."""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile

from ..servers.process import find_program
from ..tables import table

CLIENTS = ("deepspeed_gds", "cudf_replay")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.clients", description=__doc__)
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=CLIENTS)
    parser.add_argument("--folder", default="/var/tmp", help="on the drive to measure")
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    libraries = {"drop-in": [str(find_program("headrace")), "run", "--"], "NVIDIA's cuFile": []}
    for client in arguments.clients:
        runs: dict[str, list[dict[str, float]]] = {name: [] for name in libraries}
        for _, (name, prefix) in itertools.product(range(arguments.repeats), libraries.items()):
            with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
                program = [
                    "-m",
                    f"{__package__}.{client}",
                    folder,
                    str(arguments.mib),
                    arguments.device,
                ]
                done = subprocess.run(
                    [*prefix, sys.executable, *program],
                    env=os.environ
                    | {"KVIKIO_COMPAT_MODE": "OFF", "CUFILE_LOGFILE_PATH": os.devnull},
                    stdout=subprocess.PIPE,
                    timeout=600,
                    check=bool(prefix),  # NVIDIA's library fails on a drive with no udev data
                )
            if done.returncode == 0:
                runs[name].append(json.loads(done.stdout.splitlines()[-1]))
        rows = [
            [case, *(_median([run[case] for run in each]) for each in runs.values())]
            for case in runs["drop-in"][0]
        ]
        print(table([f"{client}, GB/s", *libraries], rows), end="\n\n", flush=True)


def _median(rates: list[float]) -> str:
    return f"{statistics.median(rates):.2f}" if rates else "failed"


main()
