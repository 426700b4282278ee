"""The rate from tensors on the GPU to files that have been synced."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch.distributed.checkpoint.state_dict_saver import save as dcp_save

import headrace

from .. import ceilings
from ..tables import table
from .bench import Bench, timed

Saver = Callable[[dict[str, Any], Path], object]


def then_sync(save: Saver) -> Saver:
    def durable(state: dict[str, Any], path: Path) -> None:
        save(state, path)
        with path.open("rb") as file:
            os.fsync(file.fileno())

    return durable


OURS: dict[str, Saver] = {
    "`headrace.save`": headrace.save,
    "`dcp.save`, with `headrace.dcp.Writer`": lambda state, path: dcp_save(
        state, storage_writer=headrace.dcp.Writer(path)
    ),
}
PEERS: dict[str, Saver] = {
    "safetensors, and fsync": then_sync(safetensors.torch.save_file),
    "`torch.save`, and fsync": then_sync(torch.save),
    "`dcp.save`": lambda state, path: dcp_save(state, checkpoint_id=path),
}


def measure(bench: Bench) -> str:
    def ceiling() -> float:
        with bench.scratch() as folder:
            moved, seconds = ceilings.disk_write(folder / "file", bench.bytes)
        return moved / seconds / 1e9

    def rate(name: str, save: Saver) -> float:
        with bench.scratch() as folder:
            seconds = timed(lambda: save(bench.state, folder / "saved"))
            if name in OURS and name not in checked:
                checked.add(name)
                bench.check(headrace.load(folder / "saved", verify=True))
        return bench.bytes / seconds / 1e9

    checked: set[str] = set()
    savers = OURS | (PEERS if bench.has_peers else {})
    trials = {name: partial(rate, name, save) for name, save in savers.items()}
    rates = bench.medians({"disk": ceiling, **trials})
    rows = [[name, f"{each:.2f}", f"{each / rates['disk']:.2f}"] for name, each in rates.items()]
    return table(["durable save", "GB/s", "of disk"], rows)
