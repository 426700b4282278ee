"""load_into, and headrace.torch.load_model on top of it."""

import numpy
import pytest
import safetensors.torch
import torch
from files import assert_same
from torch import nn

import headrace


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 16)
        self.conv = nn.Conv2d(3, 4, 3)
        self.norm = nn.BatchNorm1d(16)
        self.head = nn.Linear(16, 50, bias=False)
        self.head.weight = self.embed.weight


@pytest.fixture
def saved(path):
    model = Tied()
    model.norm(torch.randn(8, 16))
    safetensors.torch.save_model(model, path)
    return model


def pointers(model):
    return [tensor.data_ptr() for tensor in model.state_dict().values()]


def test_a_module_keeps_its_memory_and_ties(path, saved, device):
    model = Tied().to(device, torch.bfloat16, memory_format=torch.channels_last)
    before = pointers(model)
    report = headrace.load_into(model, path)
    assert (report.missing, report.unexpected, pointers(model)) == ([], [], before)
    assert_same(model.state_dict(), saved.to(torch.bfloat16).state_dict())


def test_views_are_filled_and_their_surroundings_are_not(path, saved, device):
    fused = torch.zeros(40, 100, device=device)
    headrace.load_into({"embed.weight": fused[4:20, ::2].T}, path, names="embed.*")
    wanted = torch.zeros(40, 100)
    wanted[4:20, ::2] = saved.embed.weight.detach().T
    assert torch.equal(fused.cpu(), wanted)


def test_a_numpy_target_may_run_backwards_and_take_a_slice(path, saved):
    target = numpy.zeros((10, 16))
    slices = {"embed.weight": slice(20, 30)}
    report = headrace.load_into(
        {"embed.weight": target[::-1], "x": numpy.ones(1)}, path, strict=False, slices=slices
    )
    assert numpy.array_equal(target[::-1], saved.embed.weight.detach()[20:30].numpy())
    assert report.missing == ["x"]
    assert "conv.bias" in report.unexpected


@pytest.mark.usefixtures("saved")
def test_autograd_notices_the_change(path):
    model = Tied()
    loss = model.embed.weight.square().sum()
    headrace.load_into(model, path)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.usefixtures("saved")
@pytest.mark.parametrize(
    ("target", "cause"),
    [
        (torch.empty(4, device="meta"), "to_empty"),
        (torch.zeros(1).expand(4), "overlap"),
        (torch.zeros(4).to_sparse(), "plain"),
        (numpy.broadcast_to(numpy.float32(0), 4), "read-only"),
        (numpy.zeros(4, ">f4"), "dtype"),
        ([0.0] * 4, "list"),
        (torch.zeros(5), "shape"),
        (torch.zeros(4, dtype=torch.int32), "I32"),
    ],
)
def test_a_target_that_cannot_be_filled_is_named(path, target, cause):
    with pytest.raises(headrace.Error, match=f"'conv.bias'.*{cause}"):
        headrace.load_into({"conv.bias": target}, path, strict=False)


def test_load_model_answers_as_the_reference_does(path, saved, device):
    model = Tied().to(device)
    before = pointers(model)
    assert headrace.torch.load_model(model, path) == safetensors.torch.load_model(Tied(), path)
    assert_same(model.state_dict(), saved.state_dict())
    assert pointers(model) == before

    model.extra = nn.Linear(1, 1)
    del model.conv
    missing, unexpected = headrace.torch.load_model(model, path, strict=False)
    theirs = safetensors.torch.load_model(model, path, strict=False)
    assert (missing, sorted(unexpected)) == (theirs[0], sorted(theirs[1]))
    with pytest.raises(RuntimeError, match=r"Missing key.*extra\.bias"):
        headrace.torch.load_model(model, path)


def test_load_model_opens_its_source_once(path, saved):
    model = Tied()
    headrace.torch.load_model(model, path.parent.glob("*.safetensors"))
    assert_same(model.state_dict(), saved.state_dict())


class Scaled(nn.Linear):
    def __init__(self, scale):
        super().__init__(3, 3)
        self.scale = scale

    def get_extra_state(self):
        return torch.tensor(self.scale)

    def set_extra_state(self, state):
        self.scale = float(state)


def test_state_that_is_not_the_modules_memory_goes_through_its_hooks(path):
    saved, model = Scaled(2.0), Scaled(1.0)
    safetensors.torch.save_model(saved, path)
    with pytest.raises(headrace.ArgumentError, match="load_model"):
        headrace.load_into(model, path)
    headrace.torch.load_model(model, path)
    assert_same(model.state_dict(), saved.state_dict())


def test_load_model_materialises_a_lazy_module(path):
    saved, model = nn.Linear(3, 2), nn.LazyLinear(2)
    safetensors.torch.save_model(saved, path)
    headrace.torch.load_model(model, path)
    assert_same(model.state_dict(), saved.state_dict())


def test_a_hook_that_swaps_names_sees_the_stored_values(path):
    def swap(module, state, *_):
        state["0.weight"], state["1.weight"] = state["1.weight"], state["0.weight"]

    saved, ours, theirs = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(3))
    safetensors.torch.save_model(saved, path)
    for library, model in ((headrace, ours), (safetensors, theirs)):
        model.register_load_state_dict_pre_hook(swap)
        library.torch.load_model(model, path)
    assert_same(ours.state_dict(), theirs.state_dict())


def test_untied_weights_for_a_tied_model_are_unexpected(path):
    state = {name: torch.rand(t.shape).to(t.dtype) for name, t in Tied().state_dict().items()}
    safetensors.torch.save_file(state, path)
    ours, theirs = Tied(), Tied()
    answer = headrace.torch.load_model(ours, path, strict=False)
    assert answer == safetensors.torch.load_model(theirs, path, strict=False)
    assert answer == (set(), ["head.weight"])
    assert_same(ours.state_dict(), theirs.state_dict())
