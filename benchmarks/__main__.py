"""Measures the ceilings, Headrace and its peers in one run, and prints Markdown tables."""

import argparse
import dataclasses
import json
import sys
import tempfile
from pathlib import Path

from . import page_cache, tables
from .cases import CASES, Case
from .models import Models
from .processes import fresh_process
from .trial import Outcome, describe_node, run_trial


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--folder", default="/var/tmp", help="on the drive to measure")
    parser.add_argument("--tmpfs", default="/dev/shm")
    parser.add_argument("--layers", type=int, default=16, help="16 make a model of 8 GB")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--peers", nargs="*", help="only these, or none, beside the baselines")
    parser.add_argument(
        "--variants", nargs="+", default=[], metavar="KEY=VALUE,...", help="other options to try"
    )
    parser.add_argument("--json", type=Path, help="write every trial here")
    return parser.parse_args()


def measure(
    case: Case, models: Models, loaders: list[str], repeats: int
) -> dict[str, list[Outcome]]:
    """Interleaves the loaders. A peer that fails gets no outcomes, and is not tried again."""
    outcomes: dict[str, list[Outcome]] = {loader: [] for loader in loaders}
    for repeat in range(repeats):
        for loader in (loader for loader in loaders if len(outcomes[loader]) == repeat):
            model = models.get(
                "large" if loader == "link" and "tmpfs" in case.model else case.model
            )
            (page_cache.drop if case.cold else page_cache.fill)(model.files)
            try:
                with fresh_process() as process:
                    outcome = process.submit(run_trial, case, loader, model).result()
            except Exception as error:
                if loader not in case.peers:
                    raise
                print(f"{case.title}: {loader} failed: {error!r}", file=sys.stderr)
                outcomes[loader].clear()
            else:
                print(f"{case.title}: {loader}: {outcome.rate:.2f} GB/s", file=sys.stderr)
                outcomes[loader].append(outcome)
    return outcomes


def main() -> None:
    arguments = parse_arguments()
    needs_llama = any(CASES[name].model == "llama" for name in arguments.cases)
    with fresh_process(*["transformers.models.llama.modeling_llama"] * needs_llama) as process:
        node = process.submit(describe_node).result()
    results: tables.Results = {}
    with (
        tempfile.TemporaryDirectory(dir=arguments.folder, prefix="headrace-bench-") as on_disk,
        tempfile.TemporaryDirectory(dir=arguments.tmpfs, prefix="headrace-bench-") as in_memory,
    ):
        models = Models(Path(on_disk), Path(in_memory), arguments.layers)
        for number, name in enumerate(arguments.cases):
            case = CASES[name]
            models.remove_all_but({CASES[later].model for later in arguments.cases[number:]})
            variants = [f"{case.subject.partition(':')[0]}:{each}" for each in arguments.variants]
            loaders = [case.baseline, case.subject, *variants]
            wanted = case.peers if arguments.peers is None else arguments.peers
            loaders += [peer for peer in case.peers if peer in wanted]
            results[name] = measure(case, models, loaders, arguments.repeats)
            if arguments.json:
                arguments.json.write_text(json.dumps(results, default=dataclasses.asdict))
    print(node, tables.targets(results), tables.loaders(results), tables.costs(results), sep="\n\n")


if __name__ == "__main__":
    main()
