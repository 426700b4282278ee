"""Draws Headrace beside its peers, from what `python -m benchmarks --json` wrote."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib.figure

from .cases import CASES, PEERS
from .tables import median
from .trial import Outcome


def draw(axes: Any, name: str, trials: dict[str, list[dict[str, Any]]]) -> None:
    case = CASES[name]
    rates = {
        loader: median([Outcome(**each) for each in outcomes], "rate")
        for loader, outcomes in trials.items()
        if outcomes
    }
    own = axes.barh(0, rates[case.subject], 0.6, color="#0b6bcb")
    axes.bar_label(own, fmt="%.3g", padding=2)
    for row, peer in enumerate(PEERS, 1):
        tuned = max(
            (rate for each, rate in rates.items() if each.startswith(f"{peer},")), default=0
        )
        for shift, rate, colour, label in (
            (-0.2, rates.get(peer, 0), "#c4c9cf", "default"),
            (0.2, tuned, "#6b7480", "tuned"),
        ):
            bar = axes.barh(row + shift, rate, 0.4, color=colour, label=label * (row == 1))
            axes.bar_label(bar, fmt="%.3g", padding=2, fontsize=8)
    axes.axvline(rates[case.baseline], color="black", linestyle=":")
    axes.set(title=case.title, xlabel=f"GB/s; the dotted line is the {case.baseline}")
    axes.set_yticks(range(len(PEERS) + 1), [case.subject, *PEERS])
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    names = [name for name in results if set(PEERS) <= set(CASES[name].peers)]
    if not names:
        parser.error("none of those cases has all the peers")
    figure = matplotlib.figure.Figure((11, 3.8), layout="constrained")
    panels = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    for axes, name in zip(panels, names, strict=True):
        draw(axes, name, results[name])
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower left", ncols=2)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(arguments.picture, metadata={"Creator": None, "Date": None})


if __name__ == "__main__":
    main()
