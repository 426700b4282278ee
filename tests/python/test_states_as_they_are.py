"""States that hold wrappers, records, enums and tensors of unusual types."""

import argparse
import dataclasses
import enum
import types

import files
import numpy
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.testing._internal.two_tensor import TwoTensor

import headrace

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture
def run(tmp_path):
    return headrace.Checkpoints(tmp_path / "run")


class Phase(enum.IntEnum):
    WARM = 1
    COOL = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Entry:
    loss: float
    phase: Phase


@dataclasses.dataclass
class Progress:
    best: torch.Tensor
    arguments: argparse.Namespace
    history: list


def test_prefixes_of_compile_and_ddp_do_not_matter(run):
    def forms():
        def build():
            return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))

        ddp, by_layer = torch.nn.parallel.DistributedDataParallel, build()
        by_layer[1] = torch.compile(by_layer[1])
        return [build(), torch.compile(ddp(build())), ddp(torch.compile(build())), by_layer]

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for saved in forms():
            for each in saved.state_dict().values():
                each += 3
            # A state_dict keeps the prefixes, as did the steps of earlier releases.
            for value in (saved.state_dict(), saved):
                run.save(1, {"model": value})
                for model in forms():
                    run.restore(state := {"model": model})
                    assert state["model"] is model
                    pairs = zip(*(m.state_dict().values() for m in (model, saved)), strict=True)
                    assert all(torch.equal(*pair) for pair in pairs)
            assert "model.1.running_mean" in headrace.load(run.path(1), "cpu")
    finally:
        dist.destroy_process_group()


def test_records_and_enums_restore_into_the_objects_given(run):
    class Local(enum.Flag):
        A, B = 1, 2

    history = [Entry(0.5, Phase.WARM), Entry(0.25, Phase.COOL)]
    extra = types.SimpleNamespace(flags=Local.A | Local.B, counts={Local.B: 2})
    run.save(1, Progress(torch.ones(2), argparse.Namespace(lr=0.1, extra=extra), history))
    best, first = torch.zeros(2), Entry(0, Phase.COOL)
    old = types.SimpleNamespace(flags=Local.A, counts={Local.A: 0})
    arguments = argparse.Namespace(lr=0, extra=old, added_since=True)
    run.restore(state := Progress(best, arguments, [first]))
    assert (state.best is best, state.arguments is arguments, state.history[0] is first) == (1,) * 3
    assert best.all()
    assert arguments == argparse.Namespace(lr=0.1, extra=extra, added_since=True)
    assert repr(state.history) == repr(history)


def test_a_class_that_a_step_names_is_made_only_if_it_is_a_record(run, monkeypatch):
    run.save(1, [Entry(0.5, Phase.WARM)])
    for name in ("Entry", "Phase"):
        monkeypatch.setitem(globals(), name, type(name, (), {"__new__": pytest.fail}))
    run.restore(state := [])
    assert repr(state) == "[namespace(loss=0.5, phase=1)]"


def test_a_field_that_a_dataclass_has_lost_is_a_mismatch(run):
    run.save(1, {"entry": Entry(0.5, Phase.WARM)})
    state = {"entry": dataclasses.make_dataclass("Shorter", ["loss"])(0)}
    with pytest.raises(headrace.MismatchError, match="lacks the saved 'phase'"):
        run.restore(state)
    assert run.restore(state, strict=False).report.unexpected == ["entry.phase"]
    assert vars(state["entry"]) == {"loss": 0.5}


def test_complex128(run, device):
    def build(seed):
        torch.manual_seed(seed)
        layer = torch.nn.Linear(3, 2, dtype=torch.complex128, device=device)
        array = torch.randn(3, 4, dtype=torch.complex128).numpy().T
        return {"layer": layer, "optimizer": torch.optim.Adam(layer.parameters()), "array": array}

    saved, state = build(1), build(2)
    saved["layer"](saved["layer"].weight).abs().sum().backward()
    saved["optimizer"].step()
    run.save(1, saved | {"scalar": numpy.array(1j), "conj": saved["layer"].bias.conj()})
    array = state["array"]
    run.restore(state)
    assert state["array"] is array
    assert (array.tolist(), state["scalar"]) == (saved["array"].tolist(), 1j)
    assert torch.equal(state["conj"], saved["layer"].bias.conj())
    assert torch.equal(state["layer"].weight, saved["layer"].weight)
    torch.testing.assert_close(
        *(s["optimizer"].state_dict() for s in (state, saved)), rtol=0, atol=0
    )
    with pytest.raises(headrace.MismatchError, match="saved as complex128"):
        run.restore({"array": numpy.zeros((4, 3))})


def eight_bit_adam(weight, seed=None):
    """With a seed, it has random state. A real step would have to compile its kernel."""
    from torchao.optim import Adam8bit

    optimizer = Adam8bit([weight])
    if seed is not None:
        torch.manual_seed(seed)
        moments = {name: optimizer._new_buffer(weight, True) for name in ("exp_avg", "exp_avg_sq")}
        for each in moments.values():
            local = getattr(each, "_local_tensor", each)
            local.codes.random_()
            local.scale.normal_()
        optimizer.state[weight] = moments | {"step": torch.tensor(float(seed))}
    return optimizer


def moment(optimizer):
    return next(iter(optimizer.state.values()))["exp_avg"]


def test_torchaos_optimizer_state(run, device):
    pytest.importorskip("torchao")
    weight = torch.nn.Parameter(torch.ones(64, 64, device=device))
    saved, used, fresh = (eight_bit_adam(weight, seed) for seed in (1, 2, None))
    run.save(1, saved, overlap=True)
    address = moment(used).codes.data_ptr()
    for optimizer in (used, fresh):
        run.restore(optimizer)
        assert type(moment(optimizer)) is type(moment(saved))
        assert torch.equal(moment(optimizer).dequantize(), moment(saved).dequantize())
    assert moment(used).codes.data_ptr() == address


def test_a_subclass_fills_only_its_own_kind(run):
    run.save(1, [TwoTensor(torch.ones(2), torch.full((2,), 2.0))])
    run.restore(state := [target := TwoTensor(torch.zeros(2), torch.zeros(2))])
    assert (state[0] is target, target.a.tolist(), target.b.tolist()) == (True, [1, 1], [2, 2])
    for other in (torch.zeros(2), TwoTensor(torch.zeros(3), torch.zeros(3))):
        with pytest.raises(headrace.MismatchError, match="TwoTensor"):
            run.restore([other])


@pytest.mark.parametrize("save", [dcp.save, lambda *a, **k: dcp.async_save(*a, **k).result()])
def test_the_dcp_writer_takes_complex128_and_subclasses(save, tmp_path, device):
    pytest.importorskip("torchao")

    def build(seed):
        quantized = moment(eight_bit_adam(torch.nn.Parameter(torch.ones(4096).to(device)), seed))
        return {"q": quantized, "c": torch.randn(2, 3, dtype=torch.cdouble), "t": torch.randn(2)}

    saved, state = build(1), build(2)
    save(saved, storage_writer=headrace.dcp.Writer(tmp_path))
    dcp.load(dict(state), storage_reader=headrace.dcp.Reader(tmp_path))
    assert torch.equal(state["c"], saved["c"])
    files.assert_same(*({"q": each["q"].dequantize(), "t": each["t"]} for each in (state, saved)))


def test_accelerates_optimizer_is_filled_in_place(run):
    import accelerate

    model = torch.nn.Linear(2, 2)
    optimizer = accelerate.Accelerator(cpu=True).prepare(torch.optim.Adam(model.parameters()))
    try:
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        run.save(1, state := {"optimizer": optimizer})
        average = optimizer.state[model.bias]["exp_avg"].zero_()
        run.restore(state)
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    assert state["optimizer"] is optimizer
    assert optimizer.state[model.bias]["exp_avg"] is average
    assert average.all()
