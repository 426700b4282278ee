"""What a training loop loses to a save in the background."""

import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict_saver import async_save

import headrace

from ..tables import table
from .bench import Bench, timed

#: Starts a save, and gives something that has `done` and `result`.
Starter = Callable[[Path], Any]


class Loop:
    """Steps of matrix products, each of which waits for the GPU as reading a loss does."""

    def __init__(self) -> None:
        self._matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")

    def _step(self) -> None:
        for _ in range(32):
            torch.mm(self._matrix, self._matrix)

    def run(self, until: Callable[[int], bool]) -> list[float]:
        seconds = [timed(self._step)]
        while not until(len(seconds)):
            seconds.append(timed(self._step))
        return seconds


def starters(bench: Bench) -> dict[str, Starter]:
    spare = headrace.Engine(headrace.Options(snapshot_gpu_budget=bench.bytes + (128 << 20)))

    def by_dcp(engine: headrace.Engine | None, path: Path) -> Any:
        return async_save(bench.state, storage_writer=headrace.dcp.Writer(path, engine=engine))

    ours: dict[str, Starter] = {
        "`save_async`, spare GPU memory": partial(headrace.save_async, bench.state, engine=spare),
        "`save_async`, pinned": partial(headrace.save_async, bench.state),
        "`Checkpoints`, spare GPU memory": lambda path: headrace.Checkpoints(path).save(
            1, bench.state, engine=spare
        ),
        "`dcp.async_save` with our writer, spare GPU memory": partial(by_dcp, spare),
    }
    peers: dict[str, Starter] = {
        "`dcp.async_save`": lambda path: async_save(bench.state, checkpoint_id=path)
    }
    return ours | (peers if bench.has_peers else {})


def bare_copy(bench: Bench) -> Callable[[], float]:
    """One copy for each tensor, into pinned memory that exists."""
    pinned = torch.empty(bench.bytes // 2, dtype=torch.bfloat16, pin_memory=True)
    sources = [tensor.view(-1) for tensor in bench.state.values()]
    targets = pinned.split([len(source) for source in sources])  # type: ignore[no-untyped-call]

    def copy() -> None:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking=True)

    return partial(timed, copy)


def measure(bench: Bench) -> str:
    loop = Loop()
    slowdowns: dict[str, list[float]] = defaultdict(list)

    def stall(name: str, start: Starter) -> float:
        started: list[Any] = []
        with bench.scratch() as folder:
            before = loop.run(lambda steps: steps == 24)[8:]
            seconds = timed(lambda: started.append(start(folder / "saved")))
            during = loop.run(lambda _: started[0].done())
            started[0].result()
            alone = before + loop.run(lambda steps: steps == 16)
        slowdowns[name].append(statistics.mean(during) / statistics.mean(alone) - 1)
        print(name, "slowdown", slowdowns[name][-1], file=sys.stderr)
        return seconds

    saves = starters(bench)
    # These two make the memory that all later saves reuse.
    firsts = {name: stall(name, saves[name]) for name in list(saves)[:2]}
    slowdowns.clear()
    trials = {name: partial(stall, name, start) for name, start in saves.items()}
    seconds = bench.medians({"the bare copy to pinned memory": bare_copy(bench), **trials})
    rows = [
        [
            name,
            f"{1000 * each:.1f}",
            f"{1000 * firsts[name]:.0f}" if name in firsts else "",
            f"{statistics.median(slowdowns[name]):.1%}" if name in saves else "",
        ]
        for name, each in seconds.items()
    ]
    return table(["in the background", "stall, ms", "first save, ms", "slowdown"], rows)
