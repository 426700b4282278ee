"""The results as Markdown."""

import statistics
from collections.abc import Iterable, Sequence

from .cases import CASES
from .trial import Outcome

Results = dict[str, dict[str, list[Outcome]]]


def targets(results: Results) -> str:
    rows = []
    for name, outcomes in results.items():
        case = CASES[name]
        rates = [outcome.rate for outcome in outcomes[case.subject]]
        rate, baseline = statistics.median(rates), median(outcomes[case.baseline], "rate")
        spread = f"{rate:.2f} ({min(rates):.2f} to {max(rates):.2f})"
        against = f"{case.baseline}: {baseline:.2f}"
        rows.append([case.title, spread, against, f"{rate / baseline:.2f}", case.target or ""])
    return table(["case", "GB/s (range)", "against", "ratio", "target"], rows)


def loaders(results: Results) -> str:
    """Rates, for the cases that ran more than a subject and its baseline."""
    compared = {name: outcomes for name, outcomes in results.items() if len(outcomes) > 2}
    rows = []
    for loader in dict.fromkeys(loader for outcomes in compared.values() for loader in outcomes):
        runs = [outcomes.get(loader) for outcomes in compared.values()]
        cells = [
            "" if run is None else f"{median(run, 'rate'):.2f}" if run else "failed" for run in runs
        ]
        rows.append([loader, *cells])
    return table(["GB/s", *(CASES[name].title for name in compared)], rows) if rows else ""


def costs(results: Results) -> str:
    rows = []
    for name, outcomes in results.items():
        run = outcomes[CASES[name].subject]
        rows.append(
            [
                CASES[name].title,
                ", ".join([*run[-1].routes, *(f"{place} decoder" for place in run[-1].decoded)]),
                f"{median(run, 'cpu_per_gb'):.3f}",
                f"{median(run, 'host_bytes') / 2**20:.0f}",
                f"{median(run, 'gpu_bytes') / 2**20:.0f}",
                f"{median(run, 'peak_bytes') / 2**20:.0f}",
                f"{median(run, 'cached_share'):.2%}",
            ]
        )
    return table(
        [
            "case",
            "routes",
            "CPU s/GB",
            "host MiB",
            "GPU MiB",
            "PyTorch's peak MiB",
            "cached afterwards",
        ],
        rows,
    )


def median(outcomes: list[Outcome], field: str) -> float:
    return statistics.median(float(getattr(outcome, field)) for outcome in outcomes)


def table(head: list[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
