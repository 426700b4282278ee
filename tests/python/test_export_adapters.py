"""An exported PEFT adapter gives the model that was saved, or the export is refused."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import headrace

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

TOKENS = torch.arange(54, 64)[None]
PROMPT = {"num_virtual_tokens": 3, "task_type": "CAUSAL_LM"}
EMBEDDINGS = ("embed_tokens", "lm_head")


def lora(*targets, **options):
    return peft.LoraConfig(target_modules=["q_proj", *targets], **options)


CONFIGS = {
    "lora": lora,
    "dora": lambda: lora(use_dora=True),
    "biases": lambda: lora(bias="all"),
    "lora on one embedding": lambda: lora("embed_tokens"),
    "lora on both embeddings": lambda: lora(*EMBEDDINGS),
    "a saved head": lambda: lora(modules_to_save=["lm_head"]),
    "saved embeddings": lambda: lora(modules_to_save=[*EMBEDDINGS]),
    "saved and tied": lambda: lora(modules_to_save=[*EMBEDDINGS], ensure_weight_tying=True),
    "tied lora": lambda: lora(*EMBEDDINGS, ensure_weight_tying=True),
    "trainable tokens": lambda: lora(trainable_token_indices=[55, 56]),
    "ia3": lambda: peft.IA3Config(task_type="CAUSAL_LM"),
    "vera": lambda: peft.VeraConfig(r=4, target_modules=["q_proj", "v_proj"]),
    "prompt": lambda: peft.PromptTuningConfig(**PROMPT),
    "prefix": lambda: peft.PrefixTuningConfig(**PROMPT),
}


@pytest.fixture
def run(tmp_path):
    return headrace.Checkpoints(tmp_path / "run")


@pytest.fixture
def base(tmp_path):
    """Loads one base model. Each call gives a resized vocabulary other new rows."""

    def load(tied=False, resized=False):
        if not (folder := tmp_path / "base").exists():
            sizes = {"vocab_size": 60 if resized else 64, "hidden_size": 16, "intermediate_size": 8}
            config = transformers.LlamaConfig(
                num_hidden_layers=1,
                num_attention_heads=2,
                attention_bias=True,
                tie_word_embeddings=tied,
                **sizes,
            )
            transformers.LlamaForCausalLM(config).save_pretrained(folder)
        model = transformers.LlamaForCausalLM.from_pretrained(folder)
        if resized:
            model.resize_token_embeddings(64, mean_resizing=False)
        return model

    return load


def train(model):
    """Changes the trained parameters, and returns their names."""
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    for each in trained.values():
        each.data += torch.randn_like(each) / 10
    return list(trained)


def assert_exports(run, model, fresh_base, folder):
    run.export(1, folder, "model")
    loaded = peft.PeftModel.from_pretrained(fresh_base, folder)
    assert torch.equal(loaded(TOKENS).logits, model.eval()(TOKENS).logits)


@pytest.mark.parametrize("resized", [False, True], ids=["as it was", "resized"])
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("kind", CONFIGS)
def test_an_export_gives_the_saved_model(kind, tied, resized, base, run, tmp_path):
    model = peft.get_peft_model(base(tied, resized), CONFIGS[kind](), adapter_name="sft")
    trained = train(model)
    run.save(1, {"model": model}, names=None if resized or kind == "vera" else trained)
    assert_exports(run, model, base(tied, resized), tmp_path / "out")


@pytest.mark.parametrize("kind", CONFIGS)
def test_an_export_has_the_tensors_of_save_pretrained(kind, base, run, tmp_path):
    model = peft.get_peft_model(base(), CONFIGS[kind]())
    run.save(1, {"model": model})
    run.export(1, tmp_path / "ours", "model")
    model.save_pretrained(tmp_path / "theirs")
    ours, theirs = (
        (
            set(headrace.load(tmp_path / name / "adapter_model.safetensors", "cpu")),
            json.loads((tmp_path / name / "adapter_config.json").read_text())["auto_mapping"],
        )
        for name in ("ours", "theirs")
    )
    assert ours == theirs


def test_resized_embeddings_are_needed_unless_the_adapter_replaces_them(base, run, tmp_path):
    model = peft.get_peft_model(base(resized=True), lora())
    run.save(1, {"model": model}, names=train(model))
    with pytest.raises(headrace.ArgumentError, match=r"embed_tokens.*names= left it out"):
        run.export(1, tmp_path / "out", "model")
    model = peft.get_peft_model(base(resized=True), lora(modules_to_save=[*EMBEDDINGS]))
    run.save(1, {"model": model}, names=train(model))
    assert_exports(run, model, base(resized=True), tmp_path / "out")


def test_embeddings_are_exported_if_the_base_model_is_elsewhere(base, run, tmp_path):
    model, fresh = peft.get_peft_model(base(resized=True), lora()), base(resized=True)
    shutil.rmtree(tmp_path / "base")
    run.save(1, {"model": model})
    assert_exports(run, model, fresh, tmp_path / "out")


def test_an_export_follows_changes_to_the_model(base, run, tmp_path):
    model = peft.get_peft_model(base(), lora())
    run.save(1, {"model": model})
    model.add_adapter("other", lora("v_proj", modules_to_save=["norm"]))
    model.set_adapter("other")
    model.get_input_embeddings().requires_grad_()
    layers = model.get_base_model().model.layers
    layers[0] = checkpoint_wrapper(layers[0])
    layers[0].mlp.up_proj = torch.compile(layers[0].mlp.up_proj, backend="eager")
    train(model)
    run.save(1, {"model": model})
    assert_exports(run, model, base(), tmp_path / "out")


def with_trained_norm(base):
    model = peft.get_peft_model(base, lora())
    base.model.norm.requires_grad_()
    return model


def with_two_adapters(base):
    model = peft.get_peft_model(base, lora())
    model.add_adapter("other", lora())
    model.base_model.set_adapter(["default", "other"])
    return model


def with_injected_adapter(base):
    base.add_adapter(lora())
    return base


def with_projected_prefix(base):
    return peft.get_peft_model(base, peft.PrefixTuningConfig(prefix_projection=True, **PROMPT))


def with_top_weights(base):
    config = peft.VBLoRAConfig(
        target_modules=["q_proj"], vector_length=4, save_only_topk_weights=True
    )
    return peft.get_peft_model(base, config)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (with_trained_norm, "norm.weight' is trained"),
        (with_two_adapters, "several adapters"),
        (with_injected_adapter, "not a PeftModel"),
        (with_projected_prefix, "computes the prompt"),
        (with_top_weights, "computes .*topk"),
    ],
)
def test_what_no_export_can_give_is_saved_and_refused(build, cause, base, run, tmp_path):
    run.save(1, state := {"model": build(base())})
    with pytest.raises(headrace.ArgumentError, match=cause):
        run.export(1, tmp_path / "out", "model")
    assert not (tmp_path / "out").exists()
    assert run.restore(state).step == 1


def test_a_step_that_names_only_its_adapter_restores(base, run, tmp_path, monkeypatch):
    described = {"files": {"adapter_config.json": "{}"}, "adapter": "default"}
    monkeypatch.setattr("headrace._state.export.adapter_description", lambda _: described)
    run.save(1, state := {"model": peft.get_peft_model(base(), lora())})
    assert run.restore(state).step == 1
    with pytest.raises(headrace.ArgumentError, match="does not record"):
        run.export(1, tmp_path / "out", "model")


@pytest.mark.parametrize(
    "change",
    [
        {"lora_alpha": 32},
        {"use_rslora": True},
        {"alpha_pattern": {"q_proj": 2}},
        {"alora_invocation_tokens": [3]},
    ],
)
@pytest.mark.filterwarnings("ignore:aLoRA")
def test_an_adapter_with_another_meaning_is_not_restored_in_silence(change, base, run):
    train(saved := peft.get_peft_model(base(), lora()))
    run.save(1, {"model": saved})
    state = {"model": (model := peft.get_peft_model(base(), lora(**change)))}
    with pytest.raises(headrace.MismatchError, match=f"was saved with {next(iter(change))}="):
        run.restore(state)
    with pytest.warns(UserWarning, match="'model' was restored, but its adapter has"):
        run.restore(state, strict=False)
    assert all(map(torch.equal, model.parameters(), saved.parameters()))
    assert run.restore({"model": peft.get_peft_model(base(), lora(lora_dropout=0.1))}).step == 1


def test_a_restore_asks_peft_ahead_of_the_first_save(base, run, tmp_path, monkeypatch):
    model = peft.get_peft_model(base(), lora())
    run.restore(state := {"model": model, "optimizer": torch.optim.Adam(model.parameters())})
    monkeypatch.delattr(peft, "get_peft_model_state_dict")
    run.save(1, state)
    run.export(1, tmp_path / "out", "model")
    assert (tmp_path / "out/adapter_model.safetensors").exists()


@pytest.mark.parametrize("init", ["pissa", "pissa_niter_2"])
def test_an_initialization_that_changes_the_base_model_resumes(init, base, run):
    def build(seed, init):
        torch.manual_seed(seed)
        return peft.get_peft_model(base(), lora(r=4, init_lora_weights=init))

    run.save(1, {"model": (saved := build(1, init))}, names=train(saved))
    run.restore({"model": (model := build(2, init))})
    assert torch.equal(model(TOKENS).logits, saved(TOKENS).logits)
    if init == "pissa":
        with pytest.raises(headrace.MismatchError, match="init_lora_weights='pissa'"):
            run.restore({"model": build(2, True)})
