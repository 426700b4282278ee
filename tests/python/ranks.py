"""What each rank does in the tests of distributed checkpoints."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import headrace


def place_of(folder, name):
    return f"{os.environ.get('TESTS_BUCKET', folder)}/{name}"


def whole_tensors():
    generator = torch.Generator().manual_seed(1)
    shapes = {
        "rows": (1001, 70),
        "columns": (9, 5001),
        "few": (2, 3),
        "grid": (11, 13),
        "same": (5,),
    }
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def distributed(tensors, world, device, dims):
    line = init_device_mesh(device, (world,))
    state = {
        name: distribute_tensor(tensors[name].to(device), line, [Shard(dim)])
        for name, dim in zip(("rows", "columns", "few"), dims, strict=True)
    }
    grid = init_device_mesh(device, (2, 2) if world == 4 else (1, world))
    state["grid"] = distribute_tensor(tensors["grid"].to(device), grid, [Shard(0), Shard(1)])
    state["same"] = distribute_tensor(tensors["same"].to(device), line, [Replicate()])
    return state


def sharded_trainer(seed, world, device):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(7, 10), torch.nn.Linear(10, 5)).to(device)
    fully_shard(model, mesh=init_device_mesh(device, (world,)))
    return model, torch.optim.Adam(model.parameters())


def gathered(model, optimizer):
    states = [
        each for parameter in model.parameters() for each in optimizer.state[parameter].values()
    ]
    tensors = [*model.parameters(), *states]
    return [
        (each.full_tensor() if isinstance(each, DTensor) else each).detach().cpu()
        for each in tensors
    ]


def save(folder, world, device):
    state = distributed(whole_tensors(), world, device, (0, 1, 0)) | {
        "plain": {"step": 7, "pair": (1, "a")}
    }
    pending = dcp.async_save(state, storage_writer=headrace.dcp.Writer(place_of(folder, "tensors")))
    state["plain"]["step"] = 8
    for name in whole_tensors():
        state[name].to_local().zero_()
    pending.result()

    model, optimizer = sharded_trainer(1, world, device)
    model(torch.ones(3, 7, device=device)).square().sum().backward()
    optimizer.step()
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, storage_writer=headrace.dcp.Writer(place_of(folder, "fsdp")))
    torch.save(gathered(model, optimizer), folder / f"gathered-{dist.get_rank()}")


def load(folder, world, device):
    wanted = whole_tensors()
    state = distributed({name: each * 0 for name, each in wanted.items()}, world, device, (1, 0, 1))
    state["plain"] = {"step": 0, "pair": ()}
    dcp.load(state, storage_reader=(reader := headrace.dcp.Reader(place_of(folder, "tensors"))))
    assert reader.report.verified
    assert state["plain"] == {"step": 7, "pair": (1, "a")}
    assert all(torch.equal(state[name].full_tensor().cpu(), each) for name, each in wanted.items())

    model, optimizer = sharded_trainer(2, world, device)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, storage_reader=headrace.dcp.Reader(place_of(folder, "fsdp")))
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    pairs = zip(gathered(model, optimizer), torch.load(folder / "gathered-0"), strict=True)
    assert all(torch.equal(*pair) for pair in pairs)


def fail_on_one_rank(folder, world, device):
    class Failing(headrace.dcp.Writer):
        def write_data(self, plan, planner):
            if dist.get_rank() == world - 1:
                raise OSError("this rank's drive has gone")
            return super().write_data(plan, planner)

    state = distributed(whole_tensors(), world, device, (1, 1, 1))
    with pytest.raises(dcp.CheckpointException, match="drive has gone"):
        dcp.save(state, storage_writer=Failing(folder / "failed"))


def lose_a_rank(folder, world, device):
    class Doomed(headrace.dcp.Writer):
        def write_data(self, plan, planner):
            written = super().write_data(plan, planner)
            dist.all_reduce(torch.zeros(1))  # a barrier that leaves no work on the GPU
            if dist.get_rank() == world - 1:
                os.kill(os.getpid(), signal.SIGKILL)
            return written

    dcp.save(
        distributed(whole_tensors(), world, device, (1, 1, 1)),
        storage_writer=Doomed(folder / "tensors"),
    )
