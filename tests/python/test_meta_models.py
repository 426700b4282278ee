"""Loading into modules that were built on the meta device, with or without to_empty()."""

import contextlib
import copy
import gc
import io
import pickle
import warnings

import accelerate
import pytest
import torch
import transformers
from files import assert_same
from torch import nn

import headrace
import headrace.torch

LOADERS = pytest.mark.parametrize("load", [headrace.load_into, headrace.torch.load_model])
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}
DECODER = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2}
MODELS = {
    "rotary": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER)),
    "tied and scaled": lambda: transformers.Gemma3ForCausalLM(
        transformers.Gemma3TextConfig(head_dim=16, **DECODER)
    ),
    "positions": lambda: transformers.BertModel(transformers.BertConfig(**DECODER)),
}


def everything(model):
    tensors = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())
    return {name: tensor.cpu() for name, tensor in tensors.items()}


unseen_to_empty = nn.Module.to_empty.__wrapped__  # as before `import headrace`


def on_meta(make):
    with torch.device("meta"):
        return make()


def reused(model, device="cpu", fill=None):
    """After to_empty(), with memory that held what `fill` writes, or else plausible numbers."""

    def plausible(each):
        return each.copy_(torch.linspace(1, 0.5, each.numel()).view_as(each))

    def empty_like(each, device, real=torch.empty_like):
        (fill or plausible)((new := real(each, device=device)).data)
        return new

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "empty_like", empty_like)
        return model.to_empty(device=device)


def with_real_buffers(make):
    with accelerate.init_empty_weights():
        return make()


def saved_from(make, path):
    model = make().eval()
    headrace.torch.save_model(model, path)
    return model


def assert_alike(model, wanted, device):
    assert {str(each.device) for each in (*model.parameters(), *model.buffers())} == {device}
    assert_same(everything(model), everything(wanted))
    assert len(list(model.parameters())) == len(list(wanted.parameters()))


@LOADERS
@pytest.mark.parametrize("build", [on_meta, with_real_buffers])
@pytest.mark.parametrize("kind", MODELS)
def test_a_meta_model_of_transformers_comes_out_whole(path, device, load, build, kind):
    wanted, model = saved_from(MODELS[kind], path), build(MODELS[kind]).eval()
    generator = torch.get_rng_state()
    load(model, path, device=device)
    assert torch.equal(torch.get_rng_state(), generator)
    assert_alike(model, wanted, device)
    tokens = torch.tensor([[5, 9, 2, 40, 7]], device=device)
    assert torch.equal(model(tokens)[0], wanted.to(device)(tokens)[0])


@LOADERS
@pytest.mark.parametrize("kind", MODELS)
def test_the_buffers_and_ties_that_to_empty_lost_come_back(path, device, load, kind):
    wanted = saved_from(MODELS[kind], path)
    for junk in (0, 7):
        model = reused(on_meta(MODELS[kind]), device, lambda each, junk=junk: each.fill_(junk))
        with pytest.warns(UserWarning, match="uninitialized"):
            load(model, path)
        assert_alike(model, wanted, device)


@LOADERS
@pytest.mark.parametrize("kind", ["rotary", "tied and scaled"])
def test_they_come_back_if_the_model_had_weights_before(path, load, kind):
    wanted = saved_from(MODELS[kind], path)
    for weights, buffers in ((0, 7), (None, 7), (None, None)):
        if weights is None and kind != "rotary":
            continue  # only a sorted table shows that it is stale beside plausible weights
        model = unseen_to_empty(MODELS[kind](), device="cpu")
        for tensors, junk in ((model.parameters(), weights), (model.buffers(), buffers)):
            for each in tensors:
                each.data.normal_() if junk is None else each.data.fill_(junk)
        with pytest.warns(UserWarning, match="buffers"):
            load(model, path)
        assert_same(everything(model), everything(wanted))


@LOADERS
@pytest.mark.parametrize("kind", ["rotary", "tied and scaled"])
def test_they_come_back_after_a_failed_attempt_too(path, load, kind):
    wanted, model = saved_from(MODELS[kind], path), reused(on_meta(MODELS[kind]))
    headrace.save(headrace.load(path, "cpu") | {"extra": torch.ones(1)}, path)
    with pytest.warns(UserWarning, match="uninit"), pytest.raises(headrace.MismatchError):
        load(model, path)
    load(model, path, strict=False)
    assert_alike(model, wanted, "cpu")


@LOADERS
@pytest.mark.filterwarnings("error::UserWarning")
def test_buffers_that_the_user_set_are_kept(path, load):
    make = MODELS["rotary"]
    own = saved_from(make, path).model.rotary_emb.inv_freq / 4
    built, emptied = make(), on_meta(make).to_empty(device="cpu")
    built.model.rotary_emb.inv_freq = own.clone()
    for buffer in emptied.buffers():
        buffer.copy_(own)
    for model in (copy.deepcopy(built), built, emptied):
        load(model, path)
        assert torch.equal(model.model.rotary_emb.inv_freq, own)


class Net(nn.Module):
    def __init__(self, table=None):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 9)
        self.norm, self.rnn = nn.BatchNorm1d(4), nn.GRU(4, 4)
        self.head.weight = self.embed.weight
        self.head.bias.requires_grad = False
        self.register_buffer("table", table, persistent=False)


def with_table():
    return Net(torch.arange(1.0, 5))


@LOADERS
def test_a_meta_module_gets_memory_and_keeps_its_ties(path, device, load):
    wanted, model = saved_from(Net, path), on_meta(Net)
    load(model, path, device=device)
    assert_alike(model, wanted, device)
    assert (model.embed.weight.requires_grad, model.head.bias.requires_grad) == (True, False)
    given = torch.ones(2, 4, device=device)
    assert torch.equal(model.rnn(given)[0], wanted.to(device).rnn(given)[0])


@LOADERS
def test_buffers_that_nothing_can_fill_are_named(path, load):
    wanted, meta = saved_from(with_table, path), on_meta(with_table)
    empty = reused(on_meta(with_table), fill=torch.Tensor.zero_)  # as new pages are
    empty.head.weight = empty.embed.weight
    for model in (meta, empty):
        with pytest.raises(headrace.MismatchError, match="buffers 'table' have no values"):
            load(model, path, device="cpu")
        model.table = wanted.table.clone()
        load(model, path, device="cpu")
        assert_same(model.state_dict(), wanted.state_dict())


@LOADERS
def test_a_buffer_of_zeros_is_no_reason_to_refuse_a_copied_module(path, load):
    wanted = saved_from(lambda: Net(torch.zeros(4)), path)
    model = copy.deepcopy(Net(torch.zeros(4))).double().float()
    load(model, path)
    assert_alike(model, wanted, "cpu")


@LOADERS
@pytest.mark.parametrize("has_hook", [False, True])
def test_what_is_not_loaded_stays_on_the_meta_device(path, load, has_hook):
    def real_names():
        return {name for name, each in model.state_dict().items() if not each.is_meta}

    headrace.save({"embed.weight": torch.ones(9, 4), "norm.bias": torch.ones(4)}, path)
    model = on_meta(Net)
    if has_hook:
        model.register_load_state_dict_pre_hook(lambda *_: None)
    with pytest.raises(headrace.MismatchError, match=r"head\.bias"):
        load(model, path, device="cpu")
    assert real_names() == set()
    load(model, path, strict=False, device="cpu")
    assert real_names() - {"norm.num_batches_tracked"} == {
        "embed.weight",
        "head.weight",
        "norm.bias",
    }
    assert model.norm.num_batches_tracked.is_meta or model.norm.num_batches_tracked == 0


def test_a_meta_module_may_be_loaded_in_parts(path):
    wanted, model = saved_from(Net, path), on_meta(Net)
    headrace.load_into(model, path, names="rnn.*", device="cpu")
    assert (model.rnn.bias_ih_l0.is_meta, model.embed.weight.is_meta) == (False, True)
    headrace.load_into(model, path)
    assert_alike(model, wanted, "cpu")


def test_a_restore_after_to_empty_computes_the_buffers(tmp_path, device):
    wanted, run = MODELS["rotary"](), headrace.Checkpoints(tmp_path)
    run.save(1, {"model": wanted}).result()
    model = reused(on_meta(MODELS["rotary"]), device, torch.Tensor.zero_)
    with pytest.warns(UserWarning, match="uninitialized"):
        run.restore({"model": model})
    assert_alike(model, wanted, device)


def test_a_restore_does_not_leave_weights_untied(tmp_path):
    run = headrace.Checkpoints(tmp_path)
    run.save(1, {"model": MODELS["tied and scaled"]()}).result()
    model = on_meta(MODELS["tied and scaled"]).to_empty(device="cpu")
    with pytest.raises(headrace.MismatchError, match="tie_weights"):
        run.restore({"model": model})


def restore(state, path):
    """Restores the tensors of the file at `path`, from a step that is made of them."""
    run = headrace.Checkpoints(path.parent / "run")
    run.save(1, {"model": headrace.load(path, "cpu")}).result()
    run.restore({"model": state})


class Wrapper:
    def __init__(self, model):
        self.state_dict, self.load_state_dict = model.state_dict, model.load_state_dict


def by_layer(model, path):
    for name, layer in model.named_children():
        state = layer.state_dict(prefix=f"{name}.")
        headrace.load_into(state, path, names=list(state))


WAYS = {
    "state_dict": lambda model, path: headrace.load_into(model.state_dict(), path),
    "plain dict": lambda model, path: headrace.load_into({**model.state_dict()}, path),
    "parameters": lambda model, path: headrace.load_into(dict(model.named_parameters()), path),
    "by layer": by_layer,
    "restored state_dict": lambda model, path: restore(model.state_dict(), path),
    "restored wrapper": lambda model, path: restore(Wrapper(model), path),
    "load_into": headrace.load_into,
    "load_model": headrace.torch.load_model,
    "restore": restore,
}
HISTORIES = pytest.mark.parametrize("history", ["unseen", "copied", "inference"])


def emptied(make, device, history, weights, buffers):
    """A module from to_empty(), whose memory held what the two functions fill it with. The call
    is not recorded, as if it had come before `import headrace`."""
    with torch.inference_mode(history == "inference"):
        model = unseen_to_empty(on_meta(make), device=device)
        for fill, tensors in ((weights, model.parameters()), (buffers, model.buffers())):
            for tensor in tensors:
                fill(tensor.data)
    return copy.deepcopy(model) if history == "copied" else model


def mode_of(history):
    return torch.inference_mode() if history == "inference" else contextlib.nullcontext()


@HISTORIES
@pytest.mark.parametrize("way", WAYS)
def test_stale_numbers_in_a_transformers_models_buffers_are_replaced(path, device, way, history):
    wanted = saved_from(MODELS["rotary"], path)
    model = emptied(MODELS["rotary"], device, history, torch.Tensor.normal_, torch.Tensor.normal_)
    with pytest.warns(UserWarning, match="inv_freq.*uninitialized"), mode_of(history):
        WAYS[way](model, path)
    assert_alike(model, wanted, device)


class Table(nn.Module):
    def __init__(self, table=None):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 9)
        self.register_buffer("table", torch.arange(1.0, 5) if table is None else table, False)


def pointers(tensor):
    address = torch.tensor([0x7F12_3456_7890]).view(torch.uint8)
    tensor.view(-1).view(torch.uint8).copy_(address.repeat(tensor.nbytes)[: tensor.nbytes])


@HISTORIES
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("junk", [torch.Tensor.zero_, pointers])
def test_lost_buffers_are_named_however_the_module_is_passed(path, way, history, junk):
    wanted, model = saved_from(Table, path), emptied(Table, "cpu", history, junk, junk)
    with mode_of(history):
        for _ in range(2):
            with pytest.raises(headrace.MismatchError, match="buffers 'table' have no values"):
                WAYS[way](model, path)
        model.table.copy_(wanted.table)
        WAYS[way](model, path)
    assert_alike(model, wanted, "cpu")


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


LATER_STEPS = {
    "none": lambda model: model,
    "cast": lambda model: model.double().float(),
    "copied": lambda model: copy.deepcopy(model),
    "pickled": lambda model: pickle.loads(pickle.dumps(model)),
    "saved": saved_and_loaded,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("had_weights", [False, True])
def test_a_lost_buffer_is_named_whatever_its_memory_holds(path, way, had_weights):
    wanted = saved_from(Table, path)
    for later in LATER_STEPS.values():
        model = later(reused(Table() if had_weights else on_meta(Table)))
        with pytest.raises(headrace.MismatchError, match="buffers 'table' have no values"):
            WAYS[way](model, path)
        model.table = wanted.table.clone()
        WAYS[way](model, path)
        assert_alike(model, wanted, "cpu")


@pytest.mark.parametrize("way", ["load_into", "state_dict", "load_model", "restore"])
def test_a_lost_buffer_is_computed_whatever_its_memory_holds(path, way):
    wanted, model = saved_from(MODELS["rotary"], path), reused(MODELS["rotary"]())
    with pytest.warns(UserWarning, match="inv_freq.*uninitialized"):
        WAYS[way](model, path)
    assert_alike(model, wanted, "cpu")


@pytest.mark.parametrize("later", LATER_STEPS.values(), ids=LATER_STEPS)
def test_a_buffer_that_was_set_after_to_empty_is_kept(path, later):
    wanted = saved_from(Table, path)
    for fill in (
        lambda model: model.table.copy_(wanted.table),
        lambda model: model.table.data.copy_(wanted.table),
        lambda model: setattr(model, "table", wanted.table.clone()),
        lambda model: setattr(model.table, "data", wanted.table.clone()),
        lambda model: model._buffers.update(table=wanted.table.clone()),
    ):
        fill(model := reused(on_meta(Table)))
        headrace.load_into(model := later(model), path)
        assert_alike(model, wanted, "cpu")


def test_a_lost_buffer_is_named_in_inference_mode(path, monkeypatch):
    wanted = saved_from(Table, path)
    with torch.inference_mode():
        with monkeypatch.context() as patch:
            patch.setattr(torch, "empty_like", lambda each, device: torch.rand(each.shape))
            model = on_meta(Table).to_empty(device="cpu")
        with pytest.raises(headrace.MismatchError, match="buffers 'table' have no values"):
            headrace.load_into(model, path)
        model.table.copy_(wanted.table)
        headrace.load_into(model, path)
    assert_alike(model, wanted, "cpu")


@pytest.mark.parametrize("later", LATER_STEPS.values(), ids=LATER_STEPS)
@pytest.mark.parametrize("way", ["load_into", "state_dict", "load_model", "restore"])
@pytest.mark.filterwarnings("error::UserWarning")
def test_own_frequencies_that_were_set_after_to_empty_are_kept(path, way, later):
    saved_from(MODELS["rotary"], path)
    for own in (torch.full([8], 0.5), torch.zeros(8), 0.25 ** torch.arange(8.0)):
        for put in (
            lambda rotary, key, own: setattr(rotary, key, own.clone()),
            lambda rotary, key, own: rotary.register_buffer(key, own.clone(), persistent=False),
            lambda rotary, key, own: getattr(rotary, key).copy_(own),
        ):
            model = reused(on_meta(MODELS["rotary"]), fill=torch.Tensor.zero_)
            for key in ("inv_freq", "original_inv_freq"):
                put(model.model.rotary_emb, key, own)
            WAYS[way](model := later(model), path)
            assert torch.equal(model.model.rotary_emb.inv_freq, own)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_layer_that_was_replaced_after_to_empty_is_kept(path):
    layer = saved_from(MODELS["rotary"], path).model.rotary_emb
    layer.inv_freq = torch.full([8], 0.5)
    model = reused(on_meta(MODELS["rotary"]))
    model.model.rotary_emb = layer
    for _ in range(2):
        headrace.load_into(model, path)
        assert layer.inv_freq.tolist() == [0.5] * 8


@LOADERS
@pytest.mark.parametrize("later", LATER_STEPS.values(), ids=LATER_STEPS)
def test_buffers_and_ties_come_back_after_later_steps(path, load, later):
    make = MODELS["tied and scaled"]
    wanted, model = saved_from(make, path), later(reused(on_meta(make)))
    with pytest.warns(UserWarning, match="uninitialized") as caught:
        load(model, path)
    assert [each.filename for each in caught] == [__file__]
    assert_alike(model, wanted, "cpu")


@pytest.mark.parametrize("shape", [(), (3,), (2, 40, 3, 5)])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float32", "complex64", "float8_e5m2"])
def test_a_lost_buffer_of_any_kind_is_named(path, device, dtype, shape):
    ones = torch.ones(shape).to(getattr(torch, dtype))
    saved_from(Table, path)
    model = reused(Table(ones), device, lambda each: each.fill_(1))
    if dtype == "float32":
        model.half().bfloat16().float().to(memory_format=torch.channels_last)
    with pytest.raises(headrace.MismatchError, match="'table'"):
        headrace.load_into(model := saved_and_loaded(model), path)
    model.table.copy_(ones)
    headrace.load_into(model, path)


def test_to_empty_takes_nothing_from_a_program_that_never_loads():
    model = nn.Linear(2, 2)
    model.register_buffer("cache", torch.ones(99, 99), persistent=False)
    reused(model, fill=torch.Tensor.zero_)
    assert model.cache.abs().sum() < 0.01  # new pages are still as good as zeros
    assert not hasattr(nn.Module._apply, "__wrapped__")
    torch.save(model, file := io.BytesIO())
    with torch.serialization.safe_globals([nn.Linear]):
        assert torch.equal(torch.load(io.BytesIO(file.getvalue())).cache, model.cache)
    with torch._subclasses.FakeTensorMode():
        fake = nn.Module()
        fake.register_buffer("table", torch.ones(4), persistent=False)
        assert fake.to_empty(device="cpu").table.shape == (4,)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        torch.compile(lambda: model.to_empty(device="cpu"), backend="eager")()


def test_to_empty_is_recorded_if_pytorch_is_imported_later(python):
    script = """
import headrace, torch
model = torch.nn.Module()
model.register_buffer("table", torch.ones(2), persistent=False)
print(headrace._module.emptied.is_marked(model.to_empty(device="cpu").table))
"""
    assert python(script) == "True"


def random_bits(tensor):
    tensor.copy_(torch.tensor([6e-4, 7e31, 3e-18, -5e-8]).repeat(2))


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.complex64, torch.float32])
def test_other_garbage_is_recognized(path, dtype):
    def make():
        return Table(torch.ones(8, dtype=dtype))

    saved_from(make, path)
    junk = random_bits if dtype == torch.float32 else pointers
    with pytest.raises(headrace.MismatchError, match="'table'"):
        headrace.load_into(emptied(make, "cpu", "unseen", torch.Tensor.zero_, junk), path)


def test_an_empty_module_is_found_inside_an_ordinary_one(path):
    saved_from(Table, path)
    student = emptied(Table, "cpu", "unseen", pointers, pointers)
    both = nn.ModuleDict({"teacher": nn.Linear(99, 99), "student": student})
    with pytest.raises(headrace.MismatchError, match="'table'"):
        headrace.load_into(both.student.state_dict(), path)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.filterwarnings("error::UserWarning")
def test_ordinary_modules_raise_no_alarm(path, way):
    def zero_initialized():
        model = Table(torch.zeros(4))
        nn.init.zeros_(model.first.weight)
        return model

    def own_frequencies():
        model = MODELS["rotary"]()
        model.model.rotary_emb.inv_freq = torch.zeros(8)
        return model

    def decaying():
        model = Table(torch.exp(-torch.arange(120.0)))  # it passes through the subnormal numbers
        model.second = copy.deepcopy(model.second)  # as in nn.TransformerEncoder
        return model

    for make in (zero_initialized, own_frequencies, decaying):
        wanted = saved_from(make, path)
        for history in ("plain", "copied", "inference"):
            with mode_of(history):
                model = copy.deepcopy(make()) if history == "copied" else make()
                WAYS[way](model, path)
            assert_alike(model, wanted, "cpu")


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_repaired_models_own_buffers_survive_in_its_copies(path):
    saved_from(MODELS["rotary"], path)
    model = emptied(MODELS["rotary"], "cpu", "unseen", torch.Tensor.zero_, torch.Tensor.zero_)
    with pytest.warns(UserWarning, match="uninitialized"):
        headrace.load_into(model, path)
    model.model.rotary_emb.inv_freq = own = torch.rand(8)
    headrace.load_into(twin := copy.deepcopy(model), path)
    assert torch.equal(twin.model.rotary_emb.inv_freq, own)


def test_modules_are_searched_for_only_behind_unwritten_weights_and_only_once(path, monkeypatch):
    searches = []
    monkeypatch.setattr(gc, "get_objects", lambda real=gc.get_objects: searches.append(1) or real())
    state = saved_from(Table, path).state_dict()
    for targets in (state, {name: torch.empty_like(each) for name, each in state.items()}):
        headrace.load_into(targets, path)
    restore(copy.deepcopy(Table()), path)
    assert not searches
    by_layer(copy.deepcopy(Table()), path)
    assert len(searches) == 1


def test_a_restore_into_a_state_dict_does_not_leave_weights_untied(tmp_path):
    run = headrace.Checkpoints(tmp_path)
    run.save(1, {"model": MODELS["tied and scaled"]().state_dict()}).result()
    model = on_meta(MODELS["tied and scaled"]).to_empty(device="cpu")
    with pytest.raises(headrace.MismatchError, match="tie_weights"):
        run.restore({"model": model.state_dict()})


@HISTORIES
@pytest.mark.parametrize("way", ["load_into", "state_dict", "load_model", "restore"])
@pytest.mark.parametrize("spoil", [torch.Tensor.bfloat16, torch.Tensor.half, lambda x: x * 1.002])
def test_nearly_right_stale_numbers_are_replaced(path, device, way, history, spoil):
    wanted = saved_from(MODELS["rotary"], path)
    stale = spoil(wanted.model.rotary_emb.inv_freq)
    model = emptied(
        MODELS["rotary"], device, history, torch.Tensor.normal_, lambda x: x.copy_(stale)
    )
    with pytest.warns(UserWarning, match="inv_freq.*uninitialized"), mode_of(history):
        WAYS[way](model, path)
    assert_alike(model, wanted, device)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", MODELS)
def test_a_cast_model_keeps_its_buffers(tmp_path, device, kind):
    with torch.device(device):
        built = MODELS[kind]()
    built.save_pretrained(tmp_path)
    for original in (built, type(built).from_pretrained(tmp_path)):
        for model in (copy.deepcopy(original), original):
            for dtype in (torch.float64, torch.bfloat16, torch.float32):
                model.to(dtype)
                for each in (copy.deepcopy(model).double().to(dtype), model):
                    before = {name: buffer.clone() for name, buffer in each.named_buffers()}
                    headrace.load_into(each, tmp_path)
                    assert_same(dict(each.named_buffers()), before)


@pytest.mark.parametrize("prefix", ["", "net."])
def test_a_dict_with_a_lost_tie_needs_both_weights(path, prefix):
    make = MODELS["tied and scaled"]
    state, model = make().state_dict(prefix=prefix), on_meta(make).to_empty(device="cpu")
    headrace.save({name: each for name, each in state.items() if "lm_head" not in name}, path)
    for strict in (True, False):
        with pytest.raises(headrace.MismatchError, match=rf"ties '{prefix}lm_head.*tie_weights"):
            headrace.load_into(model.state_dict(prefix=prefix), path, strict=strict)
    model.tie_weights()
    untied = on_meta(make).to_empty(device="cpu")
    for each in (model, untied):
        with pytest.warns(UserWarning, match="uninitialized"):
            headrace.load_into(each.state_dict(prefix=prefix), path)
        assert_same(each.state_dict(prefix=prefix), state)
        headrace.save(state, path)


def test_a_plain_modules_lost_tie_is_named(path):
    saved_from(Net, path)
    with pytest.raises(headrace.MismatchError, match=r"'head\.weight' was saved tied to 'embed"):
        headrace.load_into(on_meta(Net).to_empty(device="cpu"), path)
