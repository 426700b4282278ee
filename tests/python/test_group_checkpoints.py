"""Checkpoints with a group. Each function that takes a `folder` runs on every rank."""

import os
import signal
import time

import files
import numpy
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from training_ranks import (
    LAST_STEP,
    launch,
    own_device,
    succeed,
    take_step,
    train,
    trainer,
    whole_tensors,
)

import headrace
from headrace import PerRank


def in_group(folder, *arguments, **options):
    return headrace.Checkpoints(folder, *arguments, group=dist.group.WORLD, **options)


def mesh_of(*shape, **options):
    return init_device_mesh(own_device(), shape or (dist.get_world_size(),), **options)


def shards_of(whole, mesh, placements):
    return distribute_tensor(whole, mesh, placements, src_data_rank=None)


def from_all(value):
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_training_resumes_bit_for_bit_after_a_kill(kind, world, device, tmp_path):
    for name in ("unbroken", "killed"):
        (tmp_path / name).mkdir()
    unbroken, killed = tmp_path / "unbroken", tmp_path / "killed"
    succeed(train, world, unbroken, kind, device, device=device)
    assert -signal.SIGKILL in launch(train, world, killed, kind, device, 4, device=device)
    succeed(train, world, killed, kind, device, device=device)
    assert (killed / "resumed").read_text() in ("2", "4")
    ends = [torch.load(unbroken / f"end-{rank}") for rank in range(world)]
    assert not torch.equal(ends[0]["seen"], ends[1]["seen"])
    for rank, end in enumerate(ends):
        files.assert_same(torch.load(killed / f"end-{rank}"), end)
    # The last save was still under way when the ranks destroyed their group.
    assert headrace.Checkpoints(killed / "run").steps() == [4, LAST_STEP]


def restore_elsewhere(folder, kind, device="cpu"):
    state = trainer(kind, device, seed=1)
    run = (
        in_group(folder / "run") if dist.is_initialized() else headrace.Checkpoints(folder / "run")
    )
    random_state = torch.get_rng_state()
    with pytest.warns(UserWarning, match="saved by 4 ranks.*'rng'.*'seen'"):
        restored = run.restore(state)
    assert "other_world_size" in [reason["code"] for reason in restored.report.fallbacks]
    assert torch.equal(random_state, torch.get_rng_state())
    assert not state["seen"].value.any()
    wanted = torch.load(folder / "end-0")
    assert state["loss"] == wanted.pop("loss").item()
    del wanted["seen"]
    files.assert_same(whole_tensors(state), wanted)
    take_step(state)


@pytest.mark.parametrize("kind", ["fsdp", "fsdp and tp"])
def test_a_step_of_four_ranks_restores_on_two_and_in_one_process(kind, device, tmp_path):
    succeed(train, 4, tmp_path, kind, "cpu")
    succeed(restore_elsewhere, 2, tmp_path, "fsdp", device, device=device)
    restore_elsewhere(tmp_path, "plain", device)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["fsdp", "fsdp and tp"])
def test_a_step_of_four_nccl_ranks_restores_on_two(kind, tmp_path):
    succeed(train, 4, tmp_path, kind, "cuda:0", device="cuda:0")
    succeed(restore_elsewhere, 2, tmp_path, "fsdp", "cuda:0", device="cuda:0")


def replicas_are_written_once_and_shared(folder):
    world, device = dist.get_world_size(), own_device()
    torch.manual_seed(0)
    norm, huge = torch.nn.BatchNorm1d(8000).to(device), torch.randn(1001, 1000).to(device)
    saved = {"huge": huge, "many": list(torch.randn(30, 10_000)), "norm": norm}
    mesh = mesh_of(world // 2, 2)
    half = torch.randn(601, 2000)
    saved["hybrid"] = shards_of(half, mesh, [Replicate(), Shard(0)])
    saved["tp only"] = shards_of(
        half[:50], mesh_of(world // 2, 2, mesh_dim_names=("a", "b"))["b"], [Shard(1)]
    )
    pairs = torch.randn(5, 2, dtype=torch.cdouble)
    saved["complex"] = shards_of(pairs, mesh, [Shard(0)] * 2)
    saved["empty"] = shards_of(torch.ones(0, 3), mesh, [Replicate(), Shard(0)])
    norm.running_mean += 1
    run = in_group(folder / "shared")
    for step in (1, 2):
        sizes = from_all(run.save(step, saved).result().bytes)
        loaded = headrace.load(run.path(step), "cpu", verify=True)
        assert sum(sizes) == sum(each.nbytes for each in loaded.values())
        assert max(sizes) < 1.15 * min(sizes)
        assert torch.equal(loaded["huge"], saved["huge"].cpu())
        assert torch.equal(loaded["hybrid"], half)
        assert torch.equal(loaded["tp only"], half[:50])
        assert torch.equal(torch.view_as_complex(loaded["complex"]), pairs)
        assert (loaded["norm.running_mean"] == 1).all()
        saved["huge"] = torch.randn(1200, 1000).to(device)  # the next save needs a new plan

    target = shards_of(half * 0, mesh_of(), [Shard(0)])
    report = run.restore({"hybrid": target}, strict=False).report
    assert torch.equal(target.full_tensor().cpu(), half)
    assert report.storage_bytes < 2.4 * target.to_local().nbytes


def each_rank_gets_its_own_values(folder, **options):
    rank, device = dist.get_rank(), own_device()
    norm, same = torch.nn.BatchNorm1d(2).to(device), torch.arange(50_000, device=device)
    norm.running_mean += rank
    own = {"n": rank, "t": torch.full((rank + 1,), rank)} if rank != 2 else None
    saved = {"norm": norm, "again": PerRank(norm), "own": PerRank(own), "plain": f"rank {rank}"}
    run = in_group(folder, 1, keep_best=1, **options)
    for step in (1, 2, 3):
        run.save(step, saved | {"same": same}, metric=step).result()
    dist.barrier()  # only rank 0's result waits for the mirror
    assert run.steps() == [1, 3]
    state = {"norm": (fresh := torch.nn.BatchNorm1d(2).to(device)), "again": PerRank(fresh)}
    assert run.restore(state).step == 3
    assert (state["plain"], repr(state["own"].value)) == (f"rank {rank}", repr(own))
    assert (fresh.running_mean == rank).all()
    assert torch.equal(state["same"].cpu(), same.cpu())


class Loader:
    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)
        self.order = torch.randperm(10_000, generator=self.generator)

    def state_dict(self):
        return {"generator": self.generator.get_state(), "order": self.order}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])
        self.order = state["order"]


def loose_tensors_that_differ_are_kept_for_each_rank(folder):
    def build(seed, late):
        return {
            "rng": torch.Generator().manual_seed(seed).get_state(),
            "seen": torch.tensor(seed, device=own_device()),
            "column": torch.tensor([[0, 0], [0, seed]])[:, 1],
            "array": numpy.full(seed % 10, 1.0),
            "late": torch.tensor(late),
            "same": torch.ones(3),
            "loader": Loader(seed),
        }

    def tensors(state):
        found = state | state["loader"].state_dict()
        return {key: torch.as_tensor(each) for key, each in found.items() if key != "loader"}

    rank, run = dist.get_rank(), in_group(folder)
    for step, late in enumerate([7, rank, 7]):
        if step == 2 and rank == 1:
            run = in_group(folder)  # it knows nothing of the earlier saves
        run.save(step, saved := build(rank, late)).result()
        run.restore(state := build(10 + rank, -1))
        files.assert_same(tensors(state), tensors(saved))
        stored = headrace.load(run.path(step), "cpu")
        assert ("same@1" in stored, "late@1" in stored) == (False, step > 0)
    with pytest.warns(UserWarning, match="between ranks: 'rng', 'column', .*'loader.order'"):
        headrace.Checkpoints(folder).restore(state := {})
    assert state["seen"] == 0


def one_element_that_differs_is_kept_for_each_rank(folder):
    def build(mark):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.BatchNorm1d(300))
        model(torch.randn(4, 300)).sum().backward()
        optimizer = torch.optim.Adam(model.to(own_device()).parameters())
        optimizer.step()
        odd = {f"replay{n}": torch.zeros(2_000, device=own_device()).double() for n in range(20)}
        odd |= {
            "large": torch.zeros(1_300_000, device=own_device()),
            "transposed": torch.zeros(200, 300, device=own_device()).T,
            "reversed": numpy.zeros(30_000)[::-2],
        }
        inner = {
            "expert": model[0].weight.data,
            "moment": optimizer.state[model[0].weight]["exp_avg"],
            "mean": model[1].running_mean,
        }
        for each in (odd | inner).values():
            each[len(each) - 7] = mark
        same = torch.ones(100, 100, device=own_device()).T
        return {"model": model, "optimizer": optimizer, "same": same} | odd, odd | inner

    def tensors(found):
        return {key: torch.tensor(each.tolist()) for key, each in found.items()}

    rank, run = dist.get_rank(), in_group(folder)
    for step, mark in enumerate([0, rank]):
        saved, wanted = build(mark)
        run.save(step, saved, overlap=True).result()
        state, got = build(-1)
        run.restore(state)
        got["moment"] = state["optimizer"].state[state["model"][0].weight]["exp_avg"]
        files.assert_same(tensors(got), tensors(wanted))
        own = [name for name in headrace.load(run.path(step), "cpu") if name.endswith("@1")]
        assert len(own) == step * len(wanted)
    with pytest.warns(UserWarning, match="rank 0's values.*'model.0.weight'") as caught:
        headrace.Checkpoints(folder).restore(state)
    assert "running_mean" not in str(caught[0].message)
    assert not state["model"][0].weight[-7].any()
    with pytest.raises(headrace.ArgumentError, match=r"'0.weight'.*differed between the ranks"):
        run.export(1, folder / "exported", "model")


def names_choose_alike_among_empty_shards(folder):
    state = trainer("fsdp", own_device())
    state["model"][0].requires_grad_(False)
    take_step(state)
    (run := in_group(folder)).save(1, state, names="1.bias").result()
    run.restore(fresh := trainer("fsdp", own_device()))
    files.assert_same(whole_tensors(fresh), whole_tensors(state))
    assert "model.0.weight" not in headrace.load(run.path(1), "cpu")


def damage_that_one_rank_reads_turns_all_back(folder):
    mesh, run = mesh_of(), in_group(folder / "damaged")
    state = {"w": shards_of(torch.zeros(8, 100), mesh, [Shard(0)])}
    for step in (1, 2):
        state["w"] += 1
        run.save(step, state).result()
    if dist.get_rank() == 0:
        (shard,) = run.path(2).glob("*-00002-of-*")
        shard.write_bytes(shard.read_bytes()[:-1] + b"\x55")
    with pytest.warns(UserWarning, match="Step 2 was passed over: rank 1 failed"):
        assert run.restore(state).step == 1
    assert (state["w"].to_local() == 1).all()


def a_failure_on_one_rank_is_raised_on_all(folder):
    rank, run = dist.get_rank(), in_group(folder / "failing")
    last, device = dist.get_world_size() - 1, own_device()
    state = {"w": torch.ones(3, device=device)}
    partial = DTensor.from_local(torch.ones(2), mesh_of(), [Partial()])
    run.save(1, state).result()
    for step, odd, text in (
        (2, {"x": object()}, "'x' is of type object"),
        (2, {"x": torch.ones(1)}, f"ranks 0 and {last} differ in 'x'.*PerRank"),
        (2, {"x": partial}, "'x' cannot be saved: it is a partial DTensor"),
        (3, {}, f"rank 0 is to save step 2.*rank {last} to save step 3"),
    ):
        with pytest.raises(headrace.ArgumentError, match=text):
            run.save(step if rank == last else 2, state | (odd if rank == last else {}))
    with pytest.raises(
        headrace.ArgumentError, match="rank 1 failed"
    ):  # after the ranks have planned
        run.save(2, state | {"text": "x" * (100_000_001 if rank == 1 else 1)}).result()
    if rank == 0:
        (folder / "failing/step-000000002").symlink_to(folder)
    with pytest.raises(headrace.StorageError, match=r"rank 0 failed.*is a link"):
        run.save(2, state).result()
    if rank == 0:
        (folder / "failing/step-000000002").unlink()
    with pytest.raises(headrace.MismatchError, match=r"shape \[4\]"):
        run.restore(target := {"w": torch.zeros(4 if rank == 1 else 3, device=device)})
    assert not target["w"].any()
    run.save(5, state).result()
    assert sorted(os.listdir(folder / "failing")) == ["step-000000001", "step-000000005"]
    dist.barrier()
    run.remove(1)
    assert run.steps() == [5]


def ranks_without_a_group_are_told_of_it(folder):
    rank, run = dist.get_rank(), headrace.Checkpoints(f"{folder}/alone")
    dist.barrier()
    try:
        outcome = run.save(1, {"rank": rank}).result() and rank
    except headrace.ArgumentError as error:
        outcome = "group=" in str(error) and "told"
    outcomes = from_all(outcome)
    run.restore(state := {})
    assert [each for each in outcomes if each != "told"] == [state["rank"]]
    if state["rank"] == rank:
        run.save(1, {"rank": rank}).result()
    sharded = shards_of(torch.ones(8), mesh_of(), [Shard(0)])
    with pytest.raises(headrace.ArgumentError, match=r"'w' is a DTensor.*group="):
        run.save(2, {"w": sharded})


def other_optimizers_get_their_shards(folder):
    from test_states_as_they_are import eight_bit_adam

    run = in_group(folder / "optimizers")
    mesh = mesh_of()
    weight = torch.nn.Parameter(shards_of(torch.ones(256, 64), mesh, [Shard(0)]))
    saved, fresh = eight_bit_adam(weight, dist.get_rank()), eight_bit_adam(weight)
    factors = {"rows": (weight.sum(1, True), Shard(0)), "columns": (weight[:1], Replicate())}
    for name, (factor, placement) in factors.items():  # as Adafactor keeps them
        saved.state[weight][name] = factor.detach().redistribute(placements=[placement])
    run.save(2, [saved])
    run.restore([fresh])
    for name, (factor, placement) in factors.items():
        assert fresh.state[weight][name].placements == (placement,)
        assert torch.equal(fresh.state[weight][name].full_tensor(), factor.full_tensor())
    assert fresh.state[weight]["exp_avg"].placements == weight.placements
    assert torch.equal(*(each.state[weight]["exp_avg"].to_local().codes for each in (saved, fresh)))


def many_cases(folder):
    replicas_are_written_once_and_shared(folder)
    drives = [folder / "a", folder / "b"]
    each_rank_gets_its_own_values(folder / "own", codec="ans", drives=drives, mirror=folder / "2")
    each_rank_gets_its_own_values(folder / "plain")
    assert in_group(folder / "lost", mirror=folder / "2").restore(state := {}).step == 3
    assert state["plain"] == f"rank {dist.get_rank()}"
    loose_tensors_that_differ_are_kept_for_each_rank(folder / "loose")
    one_element_that_differs_is_kept_for_each_rank(folder / "one")
    names_choose_alike_among_empty_shards(folder / "names")
    damage_that_one_rank_reads_turns_all_back(folder)
    a_failure_on_one_rank_is_raised_on_all(folder)
    ranks_without_a_group_are_told_of_it(folder)


def test_what_ranks_do_together(world, device, tmp_path):
    succeed(many_cases, world, tmp_path, device=device)


def test_sharded_optimizer_state_of_other_shapes_and_types(world, device, tmp_path):
    pytest.importorskip("torchao")
    succeed(other_optimizers_get_their_shards, world, tmp_path, device=device)


def stepped(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(4.0, device=own_device())).square().sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def optimizers_of_plain_shards(folder):
    def flat(seed, **options):
        torch.manual_seed(seed)
        model = FullyShardedDataParallel(
            torch.nn.Linear(4, 4), device_id=torch.empty(0, device=own_device()).device, **options
        )
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    for name, original in (("flat", False), ("original", True)):
        saved, fresh = (flat(seed, use_orig_params=original) for seed in (0, 1))
        (run := in_group(folder / name)).save(1, stepped(**saved))
        run.restore(fresh)
        ends = [stepped(**each)["model"].state_dict() for each in (saved, fresh)]
        files.assert_same(*ends)
    torch.save(saved["model"].state_dict(), folder / f"end-{dist.get_rank()}")
    run.save(2, saved).result()

    models = [torch.nn.Linear(4, 4).to(own_device()) for _ in range(2)]
    pairs = [(m, ZeroRedundancyOptimizer(m.parameters(), torch.optim.Adam)) for m in models]
    saved, fresh = ({"model": m, "optimizer": PerRank(zero.optim)} for m, zero in pairs)
    stepped(*pairs[0])
    (run := in_group(folder / "zero")).save(1, saved)
    run.restore(fresh)
    files.assert_same(*(stepped(*each)["model"].state_dict() for each in pairs))


def test_optimizers_whose_shards_are_not_dtensors(world, device, tmp_path):
    succeed(optimizers_of_plain_shards, world, tmp_path, device=device)
    run, model = headrace.Checkpoints(tmp_path / "original"), torch.nn.Linear(4, 4)
    assert run.restore({"model": model}).report.unexpected == ["optimizer"]
    files.assert_same(model.state_dict(), torch.load(tmp_path / "end-0"))
    with pytest.warns(UserWarning, match=f"saved by {world} ranks.*'optimizer'"):
        run.restore({"model": model, "optimizer": torch.optim.Adam(model.parameters())})


def in_a_bucket(folder, url):
    each_rank_gets_its_own_values(f"{url}/own")
    ranks_without_a_group_are_told_of_it(url)


def test_ranks_save_to_a_bucket(bucket, world, device, tmp_path):
    succeed(in_a_bucket, world, tmp_path, bucket.url, device=device)
    assert sum(name.startswith("own/") for name in bucket.listed()) == 2 * (world + 1)


def lose_a_rank(folder, victim):
    """The others stay alive until all have raised, so that no exit can be what tells them."""
    from headrace._group.channels import channels_of

    rank, run = dist.get_rank(), in_group(folder / "run", 1)
    run.save(1, {"w": torch.ones(100_000, device=own_device())}).result()
    if rank == victim:
        channel, calls = channels_of(dist.group.WORLD).saves, []
        exchange = channel._exchange

        def die_after_writing(*arguments):
            if calls and arguments[1] == calls[0]:  # and not a longer round of the first message
                os.kill(os.getpid(), signal.SIGKILL)
            calls.append(arguments[1])
            return exchange(*arguments)

        channel._exchange = die_after_writing
    with pytest.raises(headrace.StorageError, match="broke off"):
        run.save(2, {"w": torch.zeros(100_000, device=own_device())}).result()
    (folder / f"raised-{rank}").touch()
    deadline = time.monotonic() + 60
    while len(list(folder.glob("raised-*"))) < dist.get_world_size() - 1:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    os._exit(0)  # NCCL cannot close a group that has lost a rank


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_leaves_the_earlier_step_and_the_others_raise(
    victim, world, device, tmp_path
):
    statuses = launch(lose_a_rank, world, tmp_path, victim, device=device)
    assert statuses == [-signal.SIGKILL * (rank == victim) for rank in range(world)]
    run = headrace.Checkpoints(tmp_path / "run", 1)
    state = {}
    assert run.restore(state).step == 1
    assert state["w"].all()
    run.save(3, state).result()
    assert os.listdir(tmp_path / "run") == ["step-000000003"]
