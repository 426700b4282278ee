"""load_into, and headrace.torch.load_model on top of it."""

import io
import re

import numpy
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from files import assert_same
from hypothesis import given, settings
from hypothesis import strategies as st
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
        (torch.empty(4, device="meta"), "meta"),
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


class Derived(nn.Sequential):
    """It swaps its weights as it loads them, and then caches their sum."""

    def __init__(self):
        super().__init__(nn.Linear(2, 2), nn.Linear(2, 2))
        self.register_load_state_dict_post_hook(
            lambda module, _: vars(module).update(total=module[0].weight + module[1].weight)
        )

    def _load_from_state_dict(self, state, *others):
        if "0.weight" in state:
            state["0.weight"], state["1.weight"] = state["1.weight"], 2 * state["0.weight"]
        super()._load_from_state_dict(state, *others)


def test_load_into_gives_what_a_modules_own_load_code_gives(path, device):
    saved, ours, theirs = (Derived().to(device) for _ in range(3))
    headrace.save(saved.state_dict(), path)
    theirs.load_state_dict(saved.state_dict())
    weight = ours[0].weight
    headrace.load_into(ours, path)
    headrace.load_into(ours, path, names="*.bias")  # must not swap the weights again
    assert_same(ours.state_dict(), theirs.state_dict())
    assert ours[0].weight is weight
    assert torch.equal(ours.total, theirs.total)
    headrace.load_into(ours.state_dict(), path)
    assert_same(ours.state_dict(), saved.state_dict())


SAVERS = pytest.mark.parametrize("save", [headrace.save, safetensors.torch.save_file])
LOADERS = pytest.mark.parametrize("load", [headrace.load_into, headrace.torch.load_model])


def cloned(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def with_hook(model):
    model.register_load_state_dict_pre_hook(lambda *_: None)
    return model


@SAVERS
@LOADERS
@pytest.mark.parametrize("strict", [True, False])
def test_different_tensors_do_not_go_into_tied_weights(path, device, save, load, strict):
    state = cloned(Tied())
    state["head.weight"][-1, -1] += 1
    save(state, path)
    for model in (Tied().to(device), with_hook(Tied().to(device))):
        before = cloned(model)
        with pytest.raises(headrace.MismatchError, match=r"'embed.weight', 'head.weight' are tied"):
            load(model, path, strict=strict)
        assert_same(model.state_dict(), before)


@SAVERS
@LOADERS
def test_equal_tensors_go_into_tied_weights(path, device, save, load):
    state = cloned(Tied())
    save(state, path)
    for model in (Tied().to(device), with_hook(Tied().to(device))):
        load(model, path)
        assert_same(model.state_dict(), state)
        assert model.head.weight is model.embed.weight


def test_load_model_lists_the_second_name_of_a_tie_as_the_reference_does(path):
    safetensors.torch.save_file(cloned(Tied()), path)
    answer = headrace.torch.load_model(Tied(), path, strict=False)
    assert answer == safetensors.torch.load_model(Tied(), path, strict=False)
    assert answer == (set(), ["head.weight"])


def test_tied_targets_are_compared_as_they_would_be_filled(path):
    values, tied = torch.randn(2, 8), torch.zeros(1, 8, dtype=torch.bfloat16)
    headrace.save({"a": values, "b": values.bfloat16(), "c": values}, path)
    rows = {"a": slice(1, 2), "b": slice(1, 2), "c": slice(0, 1)}
    headrace.load_into({"a": tied, "b": tied}, path, strict=False, slices=rows)
    assert torch.equal(tied, values[1:].bfloat16())
    with pytest.raises(headrace.MismatchError, match="are tied"):
        headrace.load_into({"a": tied, "c": tied}, path, strict=False, slices=rows)
    headrace.load_into({"a": tied, "c": tied}, path, names="c", slices=rows)
    assert torch.equal(tied, values[:1].bfloat16())


def test_only_tensors_that_share_memory_and_lack_checksums_are_read_again(path):
    def extra_bytes(targets):
        report = headrace.load_into(targets, path, require="cached")
        return report.storage_bytes - report.bytes

    ones, fused = torch.ones(256, 256), torch.zeros(256, 512)
    headrace.save({"a": ones, "b": ones}, path)
    assert extra_bytes(dict.fromkeys("ab", torch.zeros(256, 256))) == 0
    safetensors.torch.save_file({"a": ones, "b": ones.clone()}, path)
    assert extra_bytes(dict.fromkeys("ab", torch.zeros(256, 256))) >= 2 * ones.nbytes
    assert extra_bytes({"a": fused[:, :256], "b": fused[:, 256:]}) == 0
    assert extra_bytes({"a": fused[:, ::2], "b": fused[:, 1::2]}) == 0


@st.composite
def views(draw):
    """A function that gives a strided view of an array of shape (4, 5, 6)."""
    index = tuple(draw(st.slices(size)) for size in (4, 5, 6))
    order = draw(st.permutations(range(3)))
    return lambda array: array[index].transpose(order)


@settings(max_examples=300)
@given(st.lists(views(), min_size=2, max_size=4), st.integers(0, 119))
def test_overlapping_views_load_exactly_where_they_agree(path, cuts, changed):
    whole = numpy.arange(120, dtype="i2").reshape(4, 5, 6)
    other = numpy.where(whole == changed, -1, whole).astype("i2")
    stored = {str(i): cut(whole if i else other).copy() for i, cut in enumerate(cuts)}
    path.write_bytes(safetensors.numpy.save(stored))
    memory = numpy.zeros_like(whole)
    targets = {str(i): cut(memory) for i, cut in enumerate(cuts)}
    if -1 in stored["0"] and any(changed in each for each in stored.values()):
        with pytest.raises(headrace.MismatchError, match=r"'0'.* are tied"):
            headrace.load_into(targets, path)
        assert not memory.any()
    else:
        headrace.load_into(targets, path)
        assert_same(targets, stored)


@pytest.mark.parametrize("cut", [lambda a: a, lambda a: a[::-1].T, lambda a: a.reshape(-1)[7:]])
def test_large_overlapping_targets_are_compared_to_their_ends(path, cut):
    whole = numpy.arange(1700 * 3001, dtype="i4").reshape(1700, 3001)
    memory = numpy.zeros_like(whole)
    targets = {"a": memory, "b": cut(memory)}
    for changed in (7, (2 << 20) - 1, 2 << 20, whole.size - 1, None):
        other = numpy.where(whole == changed, -1, whole).astype("i4")
        path.write_bytes(safetensors.numpy.save({"a": whole, "b": cut(other).copy()}))
        if changed is not None:
            with pytest.raises(headrace.MismatchError, match="are tied"):
                headrace.load_into(targets, path)
    headrace.load_into(targets, path)
    assert numpy.array_equal(memory, whole)


@LOADERS
@pytest.mark.parametrize(
    ("stored", "wrapper", "hint"),
    [
        ("model.", None, "source's names have the extra prefix 'model.'"),
        ("", "module", "targets' names have the extra prefix 'module.'"),
        ("a.b.", "net", "prefix 'a.b.' where the targets' have 'net.'"),
    ],
)
def test_a_lenient_load_that_matches_nothing_names_the_prefix(path, load, stored, wrapper, hint):
    headrace.save({stored + name: each for name, each in cloned(Tied()).items()}, path)
    for model in (Tied(), with_hook(Tied())):
        with pytest.raises(headrace.MismatchError, match=f"no tensor matches.*{re.escape(hint)}"):
            load(nn.ModuleDict({wrapper: model}) if wrapper else model, path, strict=False)


def test_a_strict_load_names_the_prefix_too(path):
    headrace.save({"model.weight": torch.ones(1, 1), "model.bias": torch.ones(1)}, path)
    with pytest.raises(headrace.MismatchError, match=r"extra prefix 'model\.'"):
        headrace.load_into(nn.Linear(1, 1), path)


def test_a_hook_may_supply_the_only_match(path):
    def rename(module, state, *_):
        state["weight"] = state.pop("old")

    headrace.save({"old": torch.ones(1, 1)}, path)
    model = nn.Linear(1, 1)
    model.register_load_state_dict_pre_hook(rename)
    assert headrace.torch.load_model(model, path, strict=False) == ({"bias"}, [])
    assert model.weight == 1


@pytest.mark.usefixtures("saved")
def test_asking_for_nothing_is_no_error(path):
    assert "conv.bias" in headrace.load_into({}, path, strict=False).unexpected
    assert headrace.load_into(Tied(), path, strict=False, names=[]).bytes == 0


def test_selecting_by_a_prefix_names_the_prefix(path):
    wanted, model = nn.Linear(2, 2), nn.Linear(2, 2)
    torch.save({"state_dict": wanted.state_dict(), "moments": torch.ones(1)}, path)
    with pytest.raises(headrace.MismatchError, match=r"extra prefix 'state_dict\.'"):
        headrace.load_into(model, path, names="state_dict.*")
    with pytest.raises(headrace.MismatchError, match=r"no name matches$"):
        headrace.load_into({"other": torch.ones(1)}, path)
    headrace.load_into(model.state_dict(prefix="state_dict."), path, names="state_dict.*")
    assert_same(model.state_dict(), wanted.state_dict())


def test_an_open_file_is_no_source(path):
    headrace.save({"w": torch.ones(1)}, path)
    with path.open("rb") as file:
        for source in (file, io.BytesIO(path.read_bytes())):
            for load in (headrace.load, lambda each: headrace.load_into({}, each)):
                with pytest.raises(headrace.ArgumentError, match=r"open file.*torch\.load"):
                    load(source)
