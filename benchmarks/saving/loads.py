"""What checksums cost a load, and how fast a checkpoint comes back."""

import statistics
import time
from collections import defaultdict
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
    costs: dict[tuple[str, bool], list[float]] = defaultdict(list)  # in CPU s/GB

    def rate(name: str, folder: Path, cold: bool, load: Callable[[], object]) -> float:
        (page_cache.drop if cold else page_cache.fill)(files_in(folder))
        for target in targets.values():
            target.zero_()
        results: list[object] = []
        cpu_start = time.process_time()
        seconds = timed(lambda: results.append(load()))
        costs[name, cold].append((time.process_time() - cpu_start) / bench.bytes * 1e9)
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
        loads: dict[str, tuple[Path, Callable[[], object]]] = {
            "`load`, unverified": (folder, partial(headrace.load, folder, verify=False)),
            "`load`, verified": (folder, partial(headrace.load, folder, verify=True)),
            "`dcp.load`, with `headrace.dcp.Reader`": (
                folder,
                lambda: dcp_load(targets, storage_reader=headrace.dcp.Reader(folder)),
            ),
            # Its warm trials read the pages that its last cold one left.
            "`Checkpoints.restore`": (ours / "run", partial(run.restore, targets)),
        }
        headrace.load(folder, verify=True)  # starts the engine, and fills PyTorch's cache
        for cold, limit in ((True, "disk"), (False, "link")):
            if bench.has_peers and not cold:
                dcp_save(bench.state, checkpoint_id=stock)
                loads["`dcp.load`"] = (stock, partial(dcp_load, targets, checkpoint_id=stock))
            trials = {
                name: partial(rate, name, source, cold, load)
                for name, (source, load) in loads.items()
            }
            rates = bench.medians({limit: partial(ceiling, limit, folder), **trials})
            rows += [
                [
                    "cold" if cold else "warm",
                    name,
                    f"{each:.2f}",
                    f"{each / rates[limit]:.2f}",
                    f"{statistics.median(costs[name, cold]):.2g}" if name in loads else "",
                ]
                for name, each in rates.items()
            ]
    return table(["page cache", "load", "GB/s", "of the ceiling", "CPU s/GB"], rows)
