"""The time that one of 64 ranks takes to plan a save of 5,000 tensors. The others are simulated."""

import argparse
import gc
import pickle
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from headrace._group.save_plan import SavePlanner
from headrace._state.encode import EncodedState

from ..tables import table

_RANKS, _TENSORS, _SHAPES = 64, 5000, 20


def _state(placements: list[Any]) -> dict[str, Any]:
    """The memory is never touched."""
    tensors = [torch.empty(64, 64 * (1 + number % _SHAPES)) for number in range(_TENSORS)]
    if placements:
        mesh = init_device_mesh("cpu", (_RANKS,) if len(placements) == 1 else (8, _RANKS // 8))
        tensors = [DTensor.from_local(each, mesh, placements) for each in tensors]
    return {f"layers.{number}.weight": each for number, each in enumerate(tensors)}


def _plan(planner: SavePlanner, state: dict[str, Any], shards: int) -> list[float]:
    """The seconds to describe the tensors, as a save without a group does too, and to plan."""
    start = time.perf_counter()
    encoded = EncodedState(state)
    described = time.perf_counter()
    digest, own = planner.summarize(encoded)
    messages = [
        pickle.dumps((digest, [(), *[(rank % shards,)] * (len(own) - 1)])) for rank in range(_RANKS)
    ]
    planner.share(encoded, list(map(pickle.loads, messages)), list)
    return [described - start, time.perf_counter() - described]


def measure(folder: Path, arguments: argparse.Namespace) -> str:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=_RANKS)
    layouts: dict[str, tuple[list[Any], int]] = {
        "replicated": ([], 1),
        "sharded": ([Shard(0)], _RANKS),
        "8 replicas of 8 shards": ([Replicate(), Shard(0)], 8),
    }
    rows = []
    for name, (placements, shards) in layouts.items():
        planner, state = SavePlanner(0), _state(placements)
        gc.collect()  # building the state has made a full collection due
        first, *later = (_plan(planner, state, shards) for _ in range(1 + arguments.repeats))
        describing, repeat = (sorted(each)[len(each) // 2] for each in zip(*later, strict=True))
        rows.append([name, *(f"{1000 * each:.1f}" for each in (first[1], repeat, describing))])
    dist.destroy_process_group()
    return table(["planning, ms", "first save", "a repeat", "describing the tensors"], rows)
