"""The training time that one save takes from a transformer's training loop."""

import argparse
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import async_save

import headrace

from ..tables import table

_LAYERS = 13
_FIRST_STEPS = 5  # between a restore and the first save
_QUIET_STEPS = 3  # with no save under way, after each save


def build(width: int, device: str) -> dict[str, Any]:
    """A state in float32, whose optimizer has yet to take a step."""
    with torch.device(device):
        layers = [
            torch.nn.TransformerEncoderLayer(width, 16, 4 * width, 0, batch_first=True)
            for _ in range(_LAYERS)
        ]
    model = torch.nn.Sequential(*layers)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 1e-5)}


class Started(NamedTuple):
    save: Any  #: It has `done` and `result`.
    before_update: Callable[[], object] = int


#: Starts a save of the step with this number.
Saver = Callable[[int], Started]


class Loop:
    def __init__(self, arguments: argparse.Namespace) -> None:
        width, self._device = arguments.width, arguments.device
        self._reads_early = arguments.early_loss
        self.state = build(width, self._device)
        self._inputs = torch.randn(arguments.sequences, width // 2, width, device=self._device)

    def step(self, save: Callable[[], Started] | None = None) -> float:
        """The seconds of one step, and of the save before it. Reading the loss ends the step."""
        start = time.perf_counter()
        started = save() if save else Started(None)
        with torch.autocast(self._device, torch.bfloat16):
            loss = (self.state["model"](self._inputs) - self._inputs).square().mean()
        if self._reads_early:
            loss.item()
        loss.backward()
        started.before_update()
        self.state["optimizer"].step()
        self.state["optimizer"].zero_grad()
        loss.item()
        if save:
            self._pending = started.save
        return time.perf_counter() - start

    def losses(self, saver: Saver, saves: int) -> list[tuple[float, float, float]]:
        """For each save: the usual step, the time lost in its own step, and until it is durable."""
        found = []
        quiet = [self.step() for _ in range(_FIRST_STEPS)][-_QUIET_STEPS:]
        for number in range(saves):
            during = [self.step(lambda number=number: saver(number))]  # type: ignore[misc]
            while not self._pending.done():
                during.append(self.step())
            self._pending.result()
            before, quiet = quiet, [self.step() for _ in range(_QUIET_STEPS)]
            usual = statistics.median(before + quiet)
            found.append((usual, during[0] - usual, sum(during) - len(during) * usual))
            print([round(1000 * each) for each in before + during + quiet], file=sys.stderr)
        return found


def ours(state: dict[str, Any], folder: Path, overlap: bool) -> Saver:
    """A new engine has pinned no memory yet."""
    run = headrace.Checkpoints(folder, engine=headrace.Engine(headrace.Options()))
    run.restore(state)
    return lambda step: Started(run.save(step, state, overlap=overlap))


def pytorchs(state: dict[str, Any], folder: Path, is_tuned: bool) -> Saver:
    """The tuned stager copies to pinned memory that it keeps, on its own thread and stream."""
    has_gpu = torch.cuda.is_available()
    options = StagingOptions(has_gpu, use_shared_memory=False, use_non_blocking_copy=has_gpu)
    stager: Any = DefaultStager(options) if is_tuned else None
    if stager:  # PyTorch 2.11 closes this after each save, and then fails in the next
        stager._state_dict_stager.close = lambda: None

    def save(step: int) -> Started:
        tensors = {key: each.state_dict() for key, each in state.items()}
        started: Any = async_save(tensors, checkpoint_id=folder / str(step), async_stager=stager)
        if is_tuned:
            return Started(started.upload_completion, started.staging_completion.result)
        return Started(started)

    return save


def measure(folder: Path, arguments: argparse.Namespace) -> str:
    loop = Loop(arguments)
    savers = {
        "`Checkpoints.save`, `overlap=True`": (ours, True),
        "`Checkpoints.save`": (ours, False),
    }
    if not arguments.no_peers:
        savers["`dcp.async_save`"] = pytorchs, False  # type: ignore[assignment]
        savers["`dcp.async_save`, with its best stager"] = pytorchs, True  # type: ignore[assignment]
    savers = {name: each for name, each in savers.items() if arguments.only in name}
    rows = []
    for name, (make, option) in savers.items():
        saves = 1 + (arguments.repeats if make is ours else 1)
        first, *later = loop.losses(make(loop.state, folder / "run", option), saves)
        shutil.rmtree(folder / "run")
        usual, at_once, in_all = map(statistics.median, zip(*later, strict=True))
        figures = usual, first[1], at_once, first[2], in_all
        rows.append([name, *(f"{1000 * each:.0f}" for each in figures)])
        print(rows[-1], file=sys.stderr)
    columns = ["first save", "later", "until durable, first", "until durable, later"]
    return table(["training time lost, ms", "a step", *columns], rows)
