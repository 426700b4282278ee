"""Starts groups of ranks, and has the training job that they run."""

import datetime
import multiprocessing
import os
import signal
import warnings

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import headrace

# A rank that is forked from a server with PyTorch imported starts in a fraction of the time.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["pytest", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"]
)
LAST_STEP = 6


def launch(job, world, folder, *arguments, device="cpu", gpu_backend="nccl"):
    """Runs `job(folder, *arguments)` on each rank, and gives the ranks' exit statuses."""
    meeting = f"file://{folder}/.meeting-{os.urandom(4).hex()}"
    backend = "gloo" if device == "cpu" else gpu_backend
    given = world, meeting, backend, dict(os.environ), job, folder, *arguments
    ranks = [PROCESSES.Process(target=run_rank, args=(rank, *given)) for rank in range(world)]
    try:
        for step in ("start", "join"):
            for rank in ranks:
                rank.start() if step == "start" else rank.join(150)
        return [rank.exitcode for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def succeed(job, world, *arguments, **options):
    assert launch(job, world, *arguments, **options) == [0] * world


def join_group(backend, rank, world, meeting="env://"):
    """Every rank uses GPU 0, which NCCL allows if they seem to be on different nodes."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ.update(NCCL_HOSTID=f"node-{rank}", TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="1000")
    if "nccl" in backend:
        torch.cuda.set_device(0)
    dist.init_process_group(backend, meeting, datetime.timedelta(seconds=100), world, rank)


def own_device():
    """The kind of device that this rank's group is for."""
    return "cuda" if "nccl" in dist.get_backend_config() else "cpu"


def run_rank(rank, world, meeting, backend, environment, job, *arguments):
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    join_group(backend, rank, world, meeting)
    warnings.filterwarnings("error", module="headrace|test_|training_")
    job(*arguments)
    dist.destroy_process_group()


def trainer(kind, device, seed=0):
    """Three rows leave the last of four ranks an empty shard. The buffers differ between ranks."""
    torch.manual_seed(seed)
    nn, kind_of_device = torch.nn, torch.device(device).type
    layers = [nn.Linear(8, 512), nn.Linear(512, 12), nn.BatchNorm1d(12), nn.Dropout()]
    model = nn.Sequential(*layers, nn.Linear(12, 3), nn.Linear(3, 3), nn.Linear(3, 3)).to(device)
    model[6].weight = model[5].weight
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if kind == "ddp":
        # Otherwise DDP regroups the gradients after its first step, which reorders their sums.
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    elif kind == "fsdp":
        fully_shard(model, mesh=init_device_mesh(kind_of_device, (world,)))
    elif kind == "fsdp and tp":
        mesh = init_device_mesh(kind_of_device, (world // 2, 2), mesh_dim_names=("dp", "tp"))
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        fully_shard(model, mesh=mesh["dp"])
        rank //= 2  # ranks that split a layer must feed it the same inputs
    torch.manual_seed(seed + 100 + rank)
    return {
        "model": model,
        "optimizer": torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False),
        "rng": [torch.default_generator, *torch.cuda.default_generators[:1]],
        "seen": headrace.PerRank(torch.zeros(8, device=device)),
        "loss": None,
    }


def take_step(state):
    inputs = torch.randn(16, 8, device=state["seen"].value.device)
    state["seen"].value += inputs.sum(0)
    state["optimizer"].zero_grad()
    (loss := state["model"](inputs).square().mean()).backward()
    state["optimizer"].step()
    state["loss"] = loss.item()


def whole_tensors(state):
    """The parameters and their optimizer state, gathered."""
    return {
        f"{number}.{key}": (each.full_tensor() if isinstance(each, DTensor) else each)
        .detach()
        .cpu()
        for number, parameter in enumerate(state["model"].parameters())
        for key, each in {"": parameter, **state["optimizer"].state[parameter]}.items()
    }


def train(folder, kind, device, fatal_step=None):
    """Resumes and ends a run. With `fatal_step`, the ranks are killed as they save that step."""
    state = trainer(kind, device)
    run = headrace.Checkpoints(folder / "run", 2, group=dist.group.WORLD)
    restored = run.restore(state)
    (folder / "resumed").write_text(str(restored and restored.step))
    for step in range(restored.step + 1 if restored else 1, LAST_STEP + 1):
        take_step(state)
        if step % 2 == 0:
            run.save(step, state, overlap=True)
        if step == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)
    own = {"seen": state["seen"].value.cpu(), "loss": torch.tensor(state["loss"])}
    torch.save(whole_tensors(state) | own, folder / f"end-{dist.get_rank()}")
