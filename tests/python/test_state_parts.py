"""Saving, restoring and exporting parts of a state."""

import copy

import files
import peft
import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import headrace


@pytest.fixture
def run(tmp_path):
    return headrace.Checkpoints(tmp_path / "run")


def llama(device="cpu", seed=0):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        hidden_size=64, intermediate_size=96, num_hidden_layers=2, vocab_size=99
    )
    config.num_attention_heads = config.num_key_value_heads = 4
    config.head_dim, config.tie_word_embeddings = 16, True
    return transformers.LlamaForCausalLM(config).to(device)


def with_optimizer(model):
    trained = [each for each in model.parameters() if each.requires_grad]
    return {"model": model, "optimizer": torch.optim.Adam(trained, lr=0.1)}


def with_lora(device, seed):
    model = llama(device)
    torch.manual_seed(seed)
    return with_optimizer(peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])))


def logits(model):
    return model(torch.arange(9, device=model.device)[None]).logits


def take_step(state):
    state["optimizer"].zero_grad()
    logits(state["model"]).square().mean().backward()
    state["optimizer"].step()


@pytest.mark.parametrize("form", ["glob", "predicate", "the module's own names"])
def test_a_step_of_trainable_weights_resumes_the_whole_module(form, run, device):
    state, other = with_lora(device, 1), with_lora(device, 2)
    take_step(state)
    trained = {n: each for n, each in state["model"].named_parameters() if each.requires_grad}
    names = {"glob": "model.*lora_*", "predicate": lambda name: "lora" in name}.get(form, trained)
    report = run.save(1, state, names=names).result()
    assert report.bytes == sum(3 * each.nbytes + 4 for each in trained.values())
    assert run.restore(other).report.missing == []
    for each in (state, other):
        take_step(each)
    files.assert_same(other["model"].state_dict(), state["model"].state_dict())
    run.restore(everything := {})
    assert everything["model"].keys() == trained.keys()


def stored_names(run, state, names):
    run.save(1, state, names=names).result()
    return set(headrace.load(run.path(1), "cpu"))


def test_names_never_leave_out_what_an_optimizer_trains(run):
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["model.norm"])
    state = with_optimizer(model := peft.get_peft_model(llama(), config))
    trained = {f"model.{n}" for n, each in model.named_parameters() if each.requires_grad}
    assert stored_names(run, state, "*lora_*") == trained
    assert stored_names(run, {"model": model}, "*lora_*") == {n for n in trained if "lora_" in n}


@pytest.mark.parametrize("names", [["1.weight", "1.bias"], "*1.*", lambda name: ".1." in name])
def test_names_lose_no_training_state(names, run, device):
    class Scaled(torch.nn.Identity):
        scale = torch.zeros(1)

        def get_extra_state(self):
            return {"scale": self.scale}

        def set_extra_state(self, state):
            self.scale = state["scale"]

    def build():
        torch.manual_seed(0)
        nn = torch.nn
        layers = nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2, affine=False), Scaled()
        model = nn.Sequential(*layers).to(device)
        model[0].requires_grad_(False).register_buffer("packed", torch.ones(2, 2).int())
        return with_optimizer(model) | {
            "ema": torch.optim.swa_utils.AveragedModel(model[1]),
            "head": nn.Linear(2, 2),
            "seen": torch.tensor(0),
            "position": headrace.PerRank(torch.tensor(0)),
            "rng": [torch.get_rng_state()],
        }

    def tensors(state):
        found = {"seen": state["seen"], "at": state["position"].value, "rng": state["rng"][0]}
        for key in ("model", "ema", "head"):
            found |= state[key].state_dict(prefix=f"{key}.")
        extra = found.pop("model.3._extra_state")
        return found | extra

    saved, state = build(), build()
    saved["model"][3].scale = torch.ones(1)
    frozen = {"model.0.weight", "model.0.bias", "model.0.packed"}
    for name, each in tensors(saved).items():
        each += name not in frozen
    assert not frozen & stored_names(run, saved, names)
    run.restore(state)
    files.assert_same(tensors(state), tensors(saved))


def test_names_in_a_state_without_modules(run):
    flat = {"a.lora": torch.ones(1), "b.weight": torch.ones(1), "c": torch.ones(1)}
    assert stored_names(run, flat, "*lora") == {"a.lora"}
    nested = {"weights": flat, "seen": torch.ones(1), "moments": [torch.ones(1)]}
    assert stored_names(run, nested, "*lora") == {"weights.a.lora", "seen", "moments.0"}


def test_names_may_be_those_of_a_wrapped_module(run):
    layers = [checkpoint_wrapper(torch.nn.Linear(2, 2)), torch.nn.Linear(2, 2)]
    model = torch.compile(torch.nn.DataParallel(torch.nn.Sequential(*layers)))
    run.save(1, {"model": model}, names=next(model.named_parameters())[0]).result()
    assert [*headrace.load(run.path(1), "cpu")] == ["model.0.weight"]


def test_an_optimizer_of_another_order_or_kind_is_refused(run):
    named = [(name, torch.nn.Parameter(torch.ones(2))) for name in "ab"]
    run.save(1, {"optimizer": torch.optim.Adam(named)})
    for other, cause in (
        (torch.optim.Adam(named[::-1]), "another order"),
        (torch.optim.SGD(named), "another kind"),
    ):
        with pytest.raises(headrace.MismatchError, match=cause):
            run.restore({"optimizer": other})
        assert run.restore({"optimizer": other}, strict=False).report.missing == ["optimizer"]
    renamed = torch.optim.AdamW([(f"module.{name}", each) for name, each in named])
    assert run.restore({"optimizer": renamed}).step == 1


def test_a_tensor_that_was_saved_as_a_number_is_named(run):
    run.save(1, {"best": 0.5})
    with pytest.raises(headrace.MismatchError, match=r"'best'.*saved as a plain value"):
        run.restore({"best": torch.ones(())})


def test_names_that_match_nothing_are_refused(run):
    for names in (["w", "lora*"], lambda name: False, []):
        with pytest.raises(headrace.ArgumentError, match="no tensor of the state matches"):
            run.save(1, {"w": torch.ones(1)}, names=names)


def test_restoring_only_the_model_reads_only_the_model(run, device):
    take_step(state := with_optimizer(model := llama(device)))
    run.save(1, state | {"seen": 7})
    report = run.restore(part := {"model": llama(device, 1)}).report
    files.assert_same(part["model"].state_dict(), model.state_dict())
    assert (part.keys(), report.unexpected) == ({"model", "seen"}, ["optimizer"])
    size = sum(each.nbytes for each in model.parameters())
    assert report.bytes == size
    assert report.storage_bytes < 2.2 * size  # once to verify it, and once to fill it


def test_a_lenient_restore_reports_new_and_missing_keys(run):
    def build(*names):
        model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2, bias=False) for name in names})
        return with_optimizer(model) | {"sums": {name: torch.randn(2) for name in names}}

    saved, state = build("a", "old") | {"gone": 1}, build("a", "new", "newer") | {"epoch": 5}
    before = copy.deepcopy(state["model"].new.weight)
    run.save(1, saved)
    with pytest.raises(headrace.MismatchError):
        run.restore(state)
    report = run.restore(state, strict=False).report
    assert sorted(report.unexpected) == ["gone", "model.old.weight", "sums.old"]
    assert sorted(report.missing) == [
        *("epoch", "model.new.weight", "model.newer.weight", "optimizer", "sums.new", "sums.newer")
    ]
    assert torch.equal(state["model"].a.weight, saved["model"].a.weight)
    assert torch.equal(state["sums"]["a"], saved["sums"]["a"])
    assert torch.equal(state["model"].new.weight, before)
    assert (state["epoch"], "gone" in state, len(state["sums"])) == (5, False, 3)
    for odd in ({"model": build("b")["model"]}, {"sums": {"a": torch.zeros(3)}}):
        with pytest.raises(headrace.MismatchError, match=r"none of the saved keys|shape"):
            run.restore(odd, strict=False)


def test_transformers_loads_an_export(run, tmp_path):
    model = llama().bfloat16()
    model.generation_config.max_length = 77
    state = {"first": model.lm_head.weight, "nets": {"lm": torch.compile(model)}, "n": 1}
    run.save(1, state)
    run.export(1, tmp_path / "out", "nets.lm")
    loaded, info = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(info.values())
    files.assert_same(loaded.state_dict(), model.state_dict())
    assert loaded.generation_config.max_length == 77
    for key in ("n", "absent"):
        with pytest.raises(headrace.ArgumentError, match=r"its keys are \['first', 'nets', 'n'\]"):
            run.export(1, tmp_path / "out", key)
    run.save(2, {"model": model}, names="*norm*")
    with pytest.raises(headrace.ArgumentError, match="names= left it out"):
        run.export(2, tmp_path / "out", "model")


def test_peft_loads_an_exported_adapter(run, tmp_path):
    take_step(state := with_lora("cpu", 1))
    run.save(1, state, names="*lora*")
    run.export(1, tmp_path / "out", "model")
    loaded = peft.PeftModel.from_pretrained(llama(), tmp_path / "out")
    assert torch.equal(logits(loaded), logits(state["model"]))
    assert not torch.equal(logits(loaded), logits(llama()))
