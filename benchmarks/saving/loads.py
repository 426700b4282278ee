"""What checksums cost a load, and how fast a checkpoint comes back."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch.distributed.checkpoint.state_dict_loader import load as dcp_load
from torch.distributed.checkpoint.state_dict_saver import save as dcp_save

import headrace

from .. import ceilings, page_cache
from ..models import Model
from ..tables import table
from .bench import Bench, timed


def files_in(folder: Path) -> list[str]:
    return [str(path) for path in folder.rglob("*") if path.is_file()]


def measure(bench: Bench) -> str:
    targets = {name: torch.empty_like(tensor) for name, tensor in bench.state.items()}

    def rate(folder: Path, cold: bool, load: Callable[[], object]) -> float:
        (page_cache.drop if cold else page_cache.fill)(files_in(folder))
        for target in targets.values():
            target.zero_()
        results: list[object] = []
        seconds = timed(lambda: results.append(load()))
        bench.check(results[0] if isinstance(results[0], headrace.Tensors) else targets)
        return bench.bytes / seconds / 1e9

    def ceiling(name: str, folder: Path) -> float:
        files = [path for path in files_in(folder) if path.endswith(".safetensors")]
        moved, seconds = ceilings.CEILINGS[name](Model(files, bench.bytes, {}))
        return moved / seconds / 1e9

    rows = []
    with bench.scratch() as ours, bench.scratch() as stock:
        folder, run = ours / "ranks", headrace.Checkpoints(ours / "run")
        dcp_save(bench.state, storage_writer=headrace.dcp.Writer(folder))
        run.save(1, bench.state).result()
        loads: dict[str, Callable[[], object]] = {
            "`load`, unverified": lambda: headrace.load(folder, verify=False),
            "`load`, verified": lambda: headrace.load(folder, verify=True),
            "`dcp.load`, with `headrace.dcp.Reader`": lambda: dcp_load(
                targets, storage_reader=headrace.dcp.Reader(folder)
            ),
        }
        loads["`load`, verified"]()  # starts the engine, and fills PyTorch's cache of blocks
        for cold, limit in ((True, "disk"), (False, "link")):
            trials: dict[str, Callable[[], float]] = {limit: partial(ceiling, limit, folder)}
            trials |= {name: partial(rate, folder, cold, load) for name, load in loads.items()}
            trials["`Checkpoints.restore`"] = partial(
                rate, ours / "run", cold, partial(run.restore, targets)
            )
            if bench.has_peers and not cold:
                dcp_save(bench.state, checkpoint_id=stock)
                load = partial(dcp_load, targets, checkpoint_id=stock)
                trials["`dcp.load`"] = partial(rate, stock, cold, load)
            rates = bench.medians(trials)
            rows += [
                ["cold" if cold else "warm", name, f"{each:.2f}", f"{each / rates[limit]:.2f}"]
                for name, each in rates.items()
            ]
    return table(["page cache", "load", "GB/s", "of the ceiling"], rows)
