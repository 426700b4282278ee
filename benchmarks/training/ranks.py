"""The rate at which four ranks of one node make a replicated state durable."""

import argparse
import json
import os
import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict_saver import async_save

import headrace

from .. import ceilings
from ..tables import table
from .loop import build

_RANKS = 4


def _run_rank(rank: int, folder: Path, arguments: argparse.Namespace) -> None:
    os.environ.update(LOCAL_WORLD_SIZE=str(_RANKS), GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=_RANKS)
    torch.manual_seed(0)
    state = build(arguments.width, arguments.device)
    for parameter in state["model"].parameters():
        parameter.grad = torch.randn_like(parameter)
    state["optimizer"].step()
    size = 3 * sum(each.nbytes for each in state["model"].parameters())
    run = headrace.Checkpoints(folder / "saved", group=dist.group.WORLD)
    run.restore(state)

    def rate(save: Callable[[], object]) -> float:
        dist.barrier()
        start = time.perf_counter()
        save()
        dist.barrier()
        seconds = time.perf_counter() - start
        if rank == 0:
            shutil.rmtree(folder / "saved")
        return size / seconds / 1e9

    def by_pytorch() -> None:
        tensors = {key: each.state_dict() for key, each in state.items()}
        async_save(tensors, checkpoint_id=folder / "saved").result()  # type: ignore[union-attr]

    rates: dict[str, list[float]] = {"disk": [], "`Checkpoints.save`": []}
    for step in range(arguments.repeats):
        if rank == 0:
            moved, seconds = ceilings.disk_write(folder / "file", size)
            rates["disk"].append(moved / seconds / 1e9)
            (folder / "file").unlink(missing_ok=True)
        rates["`Checkpoints.save`"].append(rate(lambda step=step: run.save(step, state).result()))  # type: ignore[misc]
    if not arguments.no_peers:
        rates["`dcp.async_save`"] = [rate(by_pytorch)]
    if rank == 0:
        (folder / "rates").write_text(json.dumps(rates))
    dist.destroy_process_group()


def measure(folder: Path, arguments: argparse.Namespace) -> str:
    torch.cuda.empty_cache()
    torch.multiprocessing.spawn(_run_rank, (folder, arguments), _RANKS)  # type: ignore[attr-defined,no-untyped-call]
    trials = json.loads((folder / "rates").read_text())
    rates = {name: statistics.median(each) for name, each in trials.items()}
    rows = [[name, f"{each:.2f}", f"{each / rates['disk']:.2f}"] for name, each in rates.items()]
    return table([f"durable save by {_RANKS} ranks", "GB/s", "of disk"], rows)
