"""Loading into modules that were built on the meta device, with or without to_empty()."""

import copy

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


def on_meta(make):
    with torch.device("meta"):
        return make()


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
        model = on_meta(MODELS[kind]).to_empty(device=device)
        for buffer in model.buffers():
            buffer.data.fill_(junk)
        with pytest.warns(UserWarning, match="uninitialized"):
            load(model, path)
        assert_alike(model, wanted, device)


@LOADERS
@pytest.mark.parametrize("kind", ["rotary", "tied and scaled"])
def test_they_come_back_after_a_failed_attempt_too(path, load, kind):
    wanted, model = saved_from(MODELS[kind], path), on_meta(MODELS[kind]).to_empty(device="cpu")
    headrace.save(headrace.load(path, "cpu") | {"extra": torch.ones(1)}, path)
    for buffer in model.buffers():
        buffer.data.fill_(7)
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
    empty = on_meta(with_table).to_empty(device="cpu")
    empty.head.weight = empty.embed.weight
    for tensor in (*empty.parameters(), empty.table):
        tensor.data.zero_()  # as new pages are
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
    model = on_meta(MODELS["rotary"]).to_empty(device=device)
    for buffer in model.buffers():
        buffer.data.zero_()
    with pytest.warns(UserWarning, match="uninitialized"):
        run.restore({"model": model})
    assert_alike(model, wanted, device)


def test_a_restore_does_not_leave_weights_untied(tmp_path):
    run = headrace.Checkpoints(tmp_path)
    run.save(1, {"model": MODELS["tied and scaled"]()}).result()
    model = on_meta(MODELS["tied and scaled"]).to_empty(device="cpu")
    with pytest.raises(headrace.MismatchError, match="tie_weights"):
        run.restore({"model": model})
