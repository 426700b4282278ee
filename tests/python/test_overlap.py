"""Saves whose copies run while training goes on, and the memory that is pinned for them ahead."""

import copy
import re
import threading
from pathlib import Path

import files
import pytest
import torch

import headrace


@pytest.fixture
def run(tmp_path):
    return headrace.Checkpoints(tmp_path)


def trainer(device, width=300):
    torch.manual_seed(0)
    nn = torch.nn
    layers = [nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(3, width), nn.BatchNorm1d(width))
    model = model.append(nn.Linear(width, 2001)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=torch.tensor(0.1), fused=device != "cpu")
    state = {"model": model, "optimizer": optimizer, "average": copy.deepcopy(model)}
    take_step(state)
    return state


def take_step(state):
    model = state["model"]
    model(torch.randn(4, 2, 2, 2, device=model[0].weight.device)).square().sum().backward()
    with torch.no_grad():
        state["average"][4].weight.lerp_(model[4].weight, 0.5)
    state["optimizer"].param_groups[0]["lr"] *= 0.5
    state["optimizer"].step()


def hold_back_the_copies(device):
    """Keeps the side stream busy for about half a second, so that training gets ahead of it."""
    if device != "cpu":
        from headrace._overlap import _side_stream

        with torch.cuda.stream(_side_stream(0)):
            torch.cuda._sleep(10**9)


@pytest.mark.parametrize("codec", [None, "ans"])
@pytest.mark.parametrize("budget", [None, 0])
def test_an_overlapped_save_has_the_state_at_the_call(budget, codec, tmp_path, device):
    engine = headrace.Engine(headrace.Options(snapshot_host_budget=budget))
    run, state = headrace.Checkpoints(tmp_path, codec=codec, engine=engine), trainer(device)
    for step in (1, 3):
        plain = run.save(step, state).result()
        hold_back_the_copies(device)
        pending = run.save(step + 1, state, overlap=True)
        take_step(state)
        take_step(state)
        assert pending.result().snapshot == plain.snapshot or codec
        files.assert_same(*(headrace.load(run.path(each), "cpu") for each in (step, step + 1)))


@pytest.mark.gpu
def test_the_callers_stream_runs_on_and_only_the_step_waits(run):
    from headrace._overlap import _copied

    state, own = trainer("cuda"), torch.cuda.Stream()
    run.save(0, state, overlap=True).result()
    with torch.cuda.stream(own):
        hold_back_the_copies("cuda")
        pending = run.save(1, state, overlap=True)
        own.synchronize()
        assert not (copied := _copied[0]).query()
        state["optimizer"].step()
        own.synchronize()
    assert copied.query()
    pending.result()


CHANGES = {
    "in place": lambda weight: weight.detach().mul_(2),
    "unseen by autograd": lambda weight: weight.data[-1, -1].neg_(),
    "reordered": lambda weight: weight.data.copy_(weight.data.flip(0)),
}


@pytest.mark.gpu
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_another_change_fails_the_save(change, run):
    state = trainer("cuda")
    run.save(0, state, overlap=True).result()
    change(state["model"][4].weight)  # loading a kernel would wait for the side stream
    hold_back_the_copies("cuda")
    pending = run.save(1, state, overlap=True)
    change(state["model"][4].weight)
    with pytest.raises(headrace.ArgumentError, match=r"'model\.4\.weight' was changed"):
        pending.result()
    assert run.steps() == [0]

    hold_back_the_copies("cuda")
    (pending := run.save(2, state, overlap=True)).wait_staged()
    change(state["model"][4].weight)
    pending.result()


def test_a_parameter_may_be_given_other_memory(run, device):
    weight = (state := trainer(device))["model"][4].weight
    wanted = weight.detach().cpu().clone()
    hold_back_the_copies(device)
    pending = run.save(1, state, overlap=True)
    for _ in range(3):
        weight.data = torch.zeros_like(weight)
    pending.result()
    assert torch.equal(headrace.load(run.path(1), "cpu")["model.4.weight"], wanted)


def resident_bytes():
    for thread in threading.enumerate():
        if thread.name == "headrace-pin":
            thread.join()
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.gpu
@pytest.mark.parametrize("sign", ["restore", "step"])
def test_the_snapshots_memory_is_pinned_ahead(sign, tmp_path):
    state = trainer("cuda", 40_000)
    del state["average"]
    size = 3 * state["model"][4].weight.nbytes
    run = headrace.Checkpoints(tmp_path, engine=headrace.Engine(headrace.Options()))
    start = resident_bytes()
    run.restore({"model": state["model"]})  # as for evaluation
    assert resident_bytes() - start < size / 10
    run.restore(state) if sign == "restore" else state["optimizer"].step()
    assert size < (pinned := resident_bytes()) - start < 1.5 * size
    run.save(1, state, overlap=True).result()
    assert resident_bytes() - pinned < size / 4
