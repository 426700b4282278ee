"""What each rank does under torchrun: python group_ranks.py FOLDER DEVICE BACKEND. It writes the
names of the scenarios that passed to a file of its own."""

import os
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from files import assert_same
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from training_ranks import join_group, own_device

import headrace
from headrace._group import plan

FOLDER, DEVICE, BACKEND = Path(sys.argv[1]), *sys.argv[2:]
PLAIN, CHECKED, PACKED = (FOLDER / name for name in ("plain", "checked", "packed"))
WHOLE = load_file(PLAIN)
SIZE = sum(each.nbytes for each in WHOLE.values())
join_group(BACKEND, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
RANK, WORLD, ALL = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)


def expect(loaded, wanted, report, size=SIZE, group=ALL):
    assert {str(each.device) for each in loaded.values()} <= {DEVICE}
    assert_same({name: each.cpu() for name, each in loaded.items()}, wanted)
    assert report.bytes == sum(report.routes.values()) == sum(t.nbytes for t in wanted.values())
    read = [0] * dist.get_world_size(group)
    dist.all_gather_object(read, report.storage_bytes, group)
    assert size <= sum(read) <= 1.05 * size, (read, size)
    return read


def part_of(tensor, dim):
    each = -(-tensor.shape[dim] // WORLD)
    return (slice(None),) * dim + (slice(RANK * each, (RANK + 1) * each),)


@scenario
def every_rank_gets_all():
    for source in (PLAIN, CHECKED, PACKED):
        loaded = headrace.load(source, DEVICE, group=ALL)
        size = PACKED.stat().st_size - 30_000 if source == PACKED else SIZE
        read = expect(loaded, WHOLE, loaded.report, size)
        assert max(read) < 1.3 * min(read)
        assert loaded.report.routes["relayed"] > 0.4 * SIZE
        if source == PLAIN:  # each byte has a route from storage on exactly one rank
            own = torch.tensor(loaded.report.bytes - loaded.report.routes["relayed"]).to(
                own_device()
            )
            dist.all_reduce(own)
            assert own == SIZE
        assert loaded.report.verified == (source != PLAIN)
        assert list(loaded) == sorted(WHOLE)
        assert loaded.metadata == {"format": "pt"}


@scenario
def tensor_parallel_parts():
    slices = {
        name: part_of(each, int("down" in name)) for name, each in WHOLE.items() if each.ndim == 2
    }
    for source in (PLAIN, CHECKED):
        loaded = headrace.load(source, DEVICE, slices=slices, dtype=torch.float32, group=ALL)
        wanted = {name: each[slices.get(name, ...)] for name, each in WHOLE.items()}
        wanted = {k: v.float() if v.is_floating_point() else v for k, v in wanted.items()}
        expect(loaded, wanted, loaded.report)


@scenario
def experts_and_layers_by_name():
    def is_own(name):
        return not name.startswith("layers") or int(name.split(".")[1]) % WORLD == RANK

    loaded = headrace.load(PLAIN, DEVICE, names=is_own, group=ALL)
    expect(loaded, {name: each for name, each in WHOLE.items() if is_own(name)}, loaded.report)
    some = headrace.load(PLAIN, DEVICE, names="steps" if RANK else [], group=ALL)
    assert list(some) == (["steps"] if RANK else [])


@scenario
def dtensors_and_strided_targets():
    mesh = init_device_mesh(DEVICE.split(":")[0], (2, WORLD // 2))
    ways = [[Shard(0), Shard(1)], [Replicate(), Shard(0)], [Shard(1), Replicate()]]
    for group in (ALL, None):
        targets = {name: torch.zeros_like(each, device=DEVICE) for name, each in WHOLE.items()}
        targets["embed"] = targets["embed"].T.contiguous().T
        layers = sorted(name for name in WHOLE if name.endswith(("up", "down")))
        for number, name in enumerate(layers):
            targets[name] = distribute_tensor(
                targets[name], mesh, ways[number % 3], src_data_rank=None
            )
        report = headrace.load_into(targets, CHECKED, group=group)
        wanted = dict(WHOLE)
        for name in layers:
            whole = WHOLE[name].to(DEVICE)
            part = distribute_tensor(whole, mesh, targets[name].placements, src_data_rank=None)
            targets[name], wanted[name] = targets[name].to_local(), part.to_local().cpu()
        expect(
            targets, wanted, report, report.storage_bytes if group is None else SIZE, group or ALONE
        )

    line = init_device_mesh(DEVICE.split(":")[0], (WORLD,))
    short = distribute_tensor(torch.zeros(8, 1024), line, [Shard(0)], src_data_rank=None)
    partial = DTensor.from_local(torch.zeros(1024), line, [Partial()])
    with pytest.raises(headrace.MismatchError, match=r"but its target has \[8, 1024\]"):
        headrace.load_into({"embed": short}, PLAIN, strict=False, group=ALL)
    with pytest.raises(headrace.ArgumentError, match="partial DTensor"):
        headrace.load_into({"layers.0.norm": partial}, PLAIN, strict=False)


@scenario
def a_module_under_fsdp_and_tensor_parallelism():
    def make(seed):
        torch.manual_seed(seed)
        layers = [torch.nn.Linear(*sizes) for sizes in [(7, 12), (12, 1), (12, 1)]]
        layers[2].weight = layers[1].weight  # tied, with too few rows for every rank
        return torch.nn.Sequential(*layers)

    if RANK == 0:
        headrace.torch.save_model(make(0), FOLDER / "module")
    dist.barrier()
    mesh = init_device_mesh(own_device(), (2, WORLD // 2), mesh_dim_names=("dp", "tp"))
    for device in (own_device(), "meta"):
        with torch.device(device):
            model = make(1)
        fully_shard(
            parallelize_module(model, mesh["tp"], {"0": ColwiseParallel()}), mesh=mesh["dp"]
        )
        headrace.load_into(model, FOLDER / "module", group=ALL)
        got = {name: each.full_tensor().cpu() for name, each in model.state_dict().items()}
        assert_same(got, make(0).state_dict())


@scenario
def a_subgroup_loads_while_the_others_do_not():
    members = [1, WORLD - 1] if WORLD > 2 else [1]
    group = dist.new_group(members)
    if RANK in members:
        loaded = headrace.load(PLAIN, DEVICE, group=group)
        expect(loaded, WHOLE, loaded.report, group=group)
    else:
        with pytest.raises(headrace.ArgumentError, match="that this rank is in"):
            headrace.load(PLAIN, DEVICE, group=group)
        assert "relayed" not in headrace.load(PLAIN, DEVICE).report.routes


@scenario
def one_ranks_failure_reaches_all():
    blamed = "" if RANK == 1 else "rank 1 failed: "
    for changed, kind, cause in [
        ({"source": FOLDER / "absent"}, FileNotFoundError, ".*absent"),
        ({"names": "unknown"}, headrace.ArgumentError, ".*no tensor matches"),
        ({"device": "tpu"}, headrace.ArgumentError, ".*tpu"),
        ({"names": lambda _: 1 / 0}, (ZeroDivisionError, headrace.Error), ".*division by zero"),
    ]:
        with pytest.raises(kind, match=f"^{blamed}{cause}"):
            headrace.load(
                **{"source": PLAIN, "device": DEVICE} | (changed if RANK == 1 else {}), group=ALL
            )
    with pytest.raises(headrace.MismatchError, match=r"ranks \[1\] have another source"):
        headrace.load(FOLDER / "other" if RANK == 1 else PLAIN, DEVICE, group=ALL)
    with pytest.raises(headrace.ChecksumError, match=r"tensor '.*' is damaged"):
        headrace.load(FOLDER / "damaged", DEVICE, group=ALL)
    loaded = headrace.load(PLAIN, DEVICE, group=ALL)
    expect(loaded, WHOLE, loaded.report)


@scenario
def a_stalled_rank_hears_of_anothers_failure():
    url = f"{os.environ['TESTS_SERVER']}/{'refuses' if RANK == 1 else 'stalls'}"
    start = time.monotonic()
    with pytest.raises(PermissionError, match="403"):
        headrace.load(url, DEVICE, group=ALL)
    assert time.monotonic() - start < 30, "it waited for the server's stall to end"


plan.ROUND_BYTES, plan.MIN_TASK_BYTES = 16 << 20, 1 << 20  # so that a small model takes many rounds
ALONE = [dist.new_group([rank]) for rank in range(WORLD)][RANK]
for each in SCENARIOS:
    each()
    dist.barrier()
(FOLDER / f"passed-{RANK}").write_text(" ".join(each.__name__ for each in SCENARIOS))
if BACKEND != "gloo":  # PyTorch ends the ranks that NCCL leaves waiting
    dist.destroy_process_group()
elif RANK != 1:
    with pytest.raises(headrace.Error, match="the group broke off"):
        headrace.load(PLAIN, DEVICE, group=ALL)
os._exit(0)
