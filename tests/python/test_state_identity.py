"""An optimizer or a scheduler takes only the state of its own kind and its own parameters."""

import copy
import json
import types

import pytest
import torch
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler

import headrace


@pytest.fixture
def run(tmp_path):
    return headrace.Checkpoints(tmp_path / "run")


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def stepped(model, optimizer):
    model(torch.ones(4)).square().sum().backward()
    optimizer.step()
    return optimizer


def assert_refused(run, state, key, cause, model):
    with torch.no_grad():
        model[0].bias.zero_()
    before = copy.deepcopy(state[key].state_dict())
    with pytest.raises(headrace.MismatchError, match=cause):
        run.restore(state)
    assert not model[0].bias.any()
    assert run.restore(state, strict=False).report.missing == [key]
    assert state[key].state_dict() == before


@pytest.mark.parametrize("groups", [[[1], [0]], [[1, 0]]])
@pytest.mark.parametrize("holder", [list, lambda each: types.SimpleNamespace(net=each[0])])
def test_parameters_in_another_order_are_refused(groups, holder, run, model):
    def build(groups):
        return optim.AdamW({"params": [model[at].weight for at in each]} for each in groups)

    saved = build(sorted(map(sorted, groups)))
    run.save(1, {"optimizer": stepped(model, saved), "nets": holder([model])})
    state = {"optimizer": build(groups), "nets": holder([model])}
    assert_refused(run, state, "optimizer", r"0 is 'nets.*1.weight', but was 'nets.*0.w", model)


def test_other_parameters_are_refused(run, model):
    run.save(1, {"model": model, "optimizer": optim.Adam(model[0].parameters())})
    state = {"model": model, "optimizer": optim.Adam(model[1].parameters())}
    assert_refused(run, state, "optimizer", "other parameters", model)
    free = nn.Parameter(torch.ones(4))
    run.save(2, {"model": model, "optimizer": optim.Adam([free, model[1].bias])})
    with pytest.raises(headrace.MismatchError, match="was not in the state"):
        run.restore({"model": model, "optimizer": optim.Adam([model[1].bias, free])})
    renamed = nn.ModuleDict({"new": model[0], "1": model[1]})
    state = {"model": renamed, "optimizer": optim.Adam(model[0].parameters())}
    assert "optimizer" in run.restore(state, 1, strict=False).report.missing


@pytest.mark.parametrize("strict", [True, False])
def test_wrappers_ties_and_absent_modules_do_not_change_the_order(strict, run, model):
    model[1].weight = model[0].weight
    parameters = [*model.parameters(), nn.Parameter(torch.ones(1))]
    saved = stepped(model, optim.Adam(parameters))
    wrapped = nn.Sequential(checkpoint_wrapper(model[0]), torch.compile(model[1]))
    run.save(1, {"model": nn.DataParallel(wrapped), "optimizer": saved})
    for state in ({"model": model}, {}):
        state["optimizer"] = fresh = optim.Adam(parameters)
        assert run.restore(state, strict=strict).report.missing == []
        assert torch.equal(*(each.state[model[1].bias]["exp_avg"] for each in (saved, fresh)))


class Lion(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "betas": (0.9, 0.99)})


class FusedAdam(Lion):
    pass


class Logged(optim.AdamW):
    pass


class Wrapper(optim.Optimizer):
    def __init__(self, parameters, kind=optim.AdamW):
        self.inner = kind(parameters)

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


@pytest.mark.parametrize(
    ("saved", "other"),
    [(optim.AdamW, each) for each in (optim.Adafactor, optim.Adamax, optim.RAdam, Lion)]
    + [
        (optim.RMSprop, optim.SGD),
        (optim.Adafactor, Lion),
        (optim.RAdam, Logged),
        (optim.RAdam, Wrapper),
    ],
)
def test_another_kind_of_optimizer_is_refused(saved, other, run, model):
    run.save(1, {"model": model, "optimizer": stepped(model, saved(model.parameters()))})
    state = {"model": model, "optimizer": other(model.parameters())}
    assert_refused(run, state, "optimizer", f"another kind.*:{saved.__name__}$", model)


def test_settings_tell_kinds_apart_in_a_step_without_classes(run, model):
    for saved, other in ((optim.AdamW, optim.Adafactor), (optim.RMSprop, optim.SGD)):
        run.save(1, [saved(model.parameters()).state_dict()])
        with pytest.raises(headrace.MismatchError, match="another kind"):
            run.restore([other(model.parameters())])


@pytest.mark.parametrize("other", [optim.Adam, FusedAdam, Logged, Wrapper])
def test_variants_of_an_optimizer_take_each_others_state(other, run, model):
    saved = stepped(model, optim.AdamW(model.parameters()))
    latest = saved
    for kind in (other, optim.AdamW):
        run.save(1, [model, latest])
        run.restore([model, latest := kind(model.parameters())])
        assert torch.equal(*(each.state[model[0].bias]["exp_avg"] for each in (saved, latest)))


@pytest.mark.parametrize("form", ["plain", "chained", "accelerate's"])
def test_another_kind_of_scheduler_is_refused(form, run, model):
    from accelerate.scheduler import AcceleratedScheduler

    def build(kind):
        scheduler = kind(optimizer := optim.SGD(model.parameters()), 10)
        if form == "chained":
            scheduler = lr_scheduler.ChainedScheduler([scheduler])
        elif form != "plain":
            scheduler = AcceleratedScheduler(scheduler, optimizer)
        return {"model": model, "scheduler": scheduler}

    run.save(1, build(lr_scheduler.CosineAnnealingLR))
    assert_refused(run, build(lr_scheduler.StepLR), "scheduler", "StepLR.*Cosine", model)
    run.restore(build(type("Mine", (lr_scheduler.CosineAnnealingLR,), {})))


def test_what_a_step_records_of_an_optimizer(run, model):
    optimizer = Logged([model[1].bias, nn.Parameter(torch.ones(1))])
    run.save(1, {"optimizer": optimizer, "model": model}).result()
    node = json.loads(headrace.load(run.path(1), "cpu").metadata["state"])["dict"][0][1]
    assert node["classes"] == ["torch.optim.adamw:AdamW"]
    assert node["parameters"] == ["model.1.bias", None]
