"""One measurement, which has a process to itself."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
import re
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from . import page_cache
from .cases import Case
from .ceilings import CEILINGS
from .loaders import GPU, LOADERS
from .models import Model


@dataclasses.dataclass(frozen=True)
class Outcome:
    rate: float  #: GB/s
    cpu_per_gb: float = 0
    cached_share: float = 0  #: Of the files, afterwards.
    host_bytes: int = 0  #: The growth of anonymous memory, which holds the pinned slots.
    gpu_bytes: int = 0  #: The growth of GPU memory that is not PyTorch's.
    peak_bytes: int = 0  #: By which PyTorch's GPU memory passed the model's size, at most.
    routes: dict[str, int] = dataclasses.field(default_factory=dict)
    decoded: dict[str, int] = dataclasses.field(default_factory=dict)


def take_turns(trials: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, list[float]]:
    """Every figure also goes to standard error."""
    figures: dict[str, list[float]] = {name: [] for name in trials}
    for _ in range(repeats):
        for name, trial in trials.items():
            figures[name].append(trial())
            print(json.dumps([name, figures[name][-1]]), file=sys.stderr, flush=True)
    return figures


def run_trial(case: Case, loader: str, model: Model) -> Outcome:
    if case.cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: case.cores])
    if loader in CEILINGS:
        moved, seconds = CEILINGS[loader](model)
        return Outcome(moved / seconds / 1e9)

    name, _, options = loader.partition(":") if loader not in LOADERS else (loader, "", "")
    for key, value in re.findall(r"(\w+)=([^,]+)", options):
        os.environ[f"HEADRACE_{key.upper()}"] = value
    load = LOADERS[name]()
    torch.zeros(1, device=GPU)
    host_before, gpu_before = memory_in_use()
    for _ in range(case.earlier_loads):
        load(model.files)
        if not case.reuse:
            torch.cuda.empty_cache()

    torch.cuda.synchronize()
    start, cpu_start = time.perf_counter(), time.process_time()
    tensors = load(model.files)
    torch.cuda.synchronize()
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start

    host_after, gpu_after = memory_in_use()
    cached_share = page_cache.cached_share(model.files)
    peak = torch.cuda.max_memory_reserved()
    model.check(tensors)
    return Outcome(
        rate=model.bytes / seconds / 1e9,
        cpu_per_gb=cpu_seconds / model.bytes * 1e9,
        cached_share=cached_share,
        host_bytes=host_after - host_before,
        gpu_bytes=gpu_after - gpu_before,
        peak_bytes=max(0, peak - model.bytes),
        routes=tensors.report.routes if hasattr(tensors, "report") else {},
        decoded=tensors.report.decoded if hasattr(tensors, "report") else {},
    )


def memory_in_use() -> tuple[int, int]:
    status = Path("/proc/self/status").read_text()
    free, total = torch.cuda.mem_get_info()
    host = int(status.partition("RssAnon:")[2].split()[0]) * 1024
    return host, total - free - torch.cuda.memory_reserved()


def describe_node() -> str:
    if not torch.cuda.is_available():
        raise SystemExit("the benchmarks need a GPU that PyTorch can use")
    versions = []
    for package in (
        "torch",
        "safetensors",
        "transformers",
        "fastsafetensors",
        "instanttensor",
        "runai-model-streamer",
        "nvidia-cufile",
        "kvikio-cu13",
    ):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    cores = len(os.sched_getaffinity(0))
    node = f"{torch.cuda.get_device_name()}, {cores} cores, Linux {platform.release()}"
    return f"{node}; {', '.join(versions)}"
