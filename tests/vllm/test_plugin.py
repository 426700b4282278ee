"""The plug-in against the real vLLM, with no GPU. `make test-vllm` installs that."""

import contextlib
import json
import logging
import shutil
import subprocess
import sys
import types

import pytest
import torch
import transformers
from vllm.config import ModelConfig
from vllm.config.load import LoadConfig
from vllm.model_executor.model_loader import get_model_loader, weight_utils
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.plugins import load_general_plugins

import headrace

load_general_plugins()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 99}
    config = transformers.MixtralConfig(num_attention_heads=2, num_key_value_heads=2, **sizes)
    transformers.MixtralForCausalLM(config).bfloat16().save_pretrained(
        folder, max_shard_size="99KB"
    )
    headrace.save({"not.in.the.index": torch.ones(3)}, folder / "stray.safetensors")
    return folder


def config_of(model):
    return ModelConfig(str(model), skip_tokenizer_init=True)


def loader_for(load_format="headrace", **extra):
    return get_model_loader(LoadConfig(load_format=load_format, model_loader_extra_config=extra))


def weights(loader, model_config, model=None):
    pairs = list(loader.get_all_weights(model_config, model))
    found = {name: (t.dtype, t.shape, t.view(torch.uint8).numpy().tobytes()) for name, t in pairs}
    assert len(found) == len(pairs) > 0
    return found


def test_it_is_found_by_its_entry_point_and_starts_no_cuda():
    script = """
import sys, torch, vllm.plugins
from vllm.config.load import LoadConfig
from vllm.model_executor.model_loader import get_model_loader
assert "headrace" not in sys.modules
vllm.plugins.load_general_plugins()
sys.modules["headrace.vllm"].register()
loader = get_model_loader(LoadConfig(load_format="headrace"))
print(type(loader).__module__, torch.cuda.is_initialized())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split()[-2:] == ["headrace.vllm", "False"], done.stderr
    assert "already registered" not in done.stdout + done.stderr


def test_it_gives_the_default_loaders_names_and_bytes(folder):
    config, ours, default = config_of(folder), loader_for(), loader_for("auto")
    assert weights(ours, config) == weights(default, config)
    secondary = DefaultModelLoader.Source(
        str(folder), None, prefix="other.", allow_patterns_overrides=["stray*.safetensors"]
    )
    model = types.SimpleNamespace(secondary_weights=[secondary])
    ours.local_expert_ids = default.local_expert_ids = {1, 2}
    found = weights(ours, config, model)
    assert found == weights(default, config, model)
    assert "other.not.in.the.index" in found
    assert not any(".experts.0." in name for name in found)


def test_a_folder_with_no_index_gives_all_its_files(folder, tmp_path):
    shutil.copy(folder / "config.json", tmp_path)
    for name in ("model", "model_extra"):
        headrace.save({name: torch.ones(3)}, tmp_path / f"{name}.safetensors")
    config = config_of(tmp_path)
    wanted = weights(loader_for("auto"), config)
    assert set(wanted) == {"model", "model_extra"}
    for stale in ("model-00001-of-00002", "model.fp16", "consolidated"):
        headrace.save({"model": torch.zeros(3)}, tmp_path / f"{stale}.safetensors")
    assert weights(loader_for(), config) == wanted


@pytest.mark.parametrize(
    ("name", "is_needed"),
    [
        ("block.o_proj.weight", True),
        ("block.o_proj.weight_scale", True),
        ("block.lm_head.weight", False),
        ("block.rotary_emb.inv_freq", False),
        ("draft.o_proj.weight", False),
    ],
)
def test_a_weight_that_only_the_index_has_is_an_error(folder, tmp_path, name, is_needed):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    index = json.loads((path := tmp_path / "model.safetensors.index.json").read_text())
    index["weight_map"][name] = index["weight_map"]["lm_head.weight"]
    path.write_text(json.dumps(index))
    model = torch.nn.ModuleDict({"block": torch.nn.Module()})
    refused = pytest.raises(headrace.FormatError, match=f"lacks tensor '{name}'")
    with refused if is_needed else contextlib.nullcontext():
        assert name not in weights(loader_for(), config_of(tmp_path), model)


@pytest.mark.parametrize("extra", [{"source": ""}, {"source": 3}, {"options": "a"}])
def test_a_key_of_the_wrong_kind_is_named(extra):
    with pytest.raises(headrace.ArgumentError, match=f"{next(iter(extra))} must be"):
        loader_for(**extra)


def test_a_published_model_by_its_name():
    config = config_of("HuggingFaceTB/SmolLM2-135M-Instruct")
    loader_for().download_model(config)
    assert weights(loader_for(), config) == weights(loader_for("auto"), config)


def test_another_source_and_options(folder, tmp_path):
    headrace.save(headrace.load(folder, "cpu"), tmp_path / "packed", codec="ans")
    extra = {"source": str(tmp_path / "packed"), "verify": True, "options": {"threads": 1}}
    config = config_of(folder)
    assert weights(loader_for(**extra), config) == weights(loader_for("auto"), config)
    draft = ModelConfig(str(folder), runner="draft", skip_tokenizer_init=True)
    assert weights(loader_for(source="absent"), draft) == weights(loader_for("auto"), draft)
    with pytest.raises(ValueError, match="takes source, device"):
        loader_for(sorce="x")


def test_a_reload_that_names_a_path_ends_the_use_of_source(folder, tmp_path):
    headrace.save({"from.the.source": torch.ones(3)}, tmp_path / "model.safetensors")
    config, ours = config_of(folder), loader_for(source=str(tmp_path))
    assert list(weights(ours, config)) == ["from.the.source"]
    config.model, config.model_weights = str(folder), ""  # as vLLM's reload_weights does
    assert weights(get_model_loader(ours.load_config), config) == weights(
        loader_for("auto"), config
    )


def test_unused_weights_are_left_out_and_the_default_loaders_keys_are_taken(folder, monkeypatch):
    model = types.SimpleNamespace(is_unused_checkpoint_weight=lambda name: ".layers.1." in name)
    loader = loader_for(enable_weights_track=False, enable_multithread_load=True, num_threads=1)
    assert loader.enable_weights_track is False
    logger = logging.getLogger("vllm.headrace")
    monkeypatch.setattr(logger, "info", lambda *_, extra: reports.append(extra["report"]))
    reports = []
    found = weights(loader, config_of(folder), model)
    every = weights(loader_for("auto"), config_of(folder))
    assert (
        found == {name: each for name, each in every.items() if ".layers.1." not in name} != every
    )
    assert [report.threads for report in reports] == [1]
    with pytest.raises(ValueError, match="num_threads must be a positive integer"):
        loader_for(num_threads=0)


@pytest.mark.parametrize("is_shown", [True, False])
def test_progress_follows_vllms_setting(folder, capsys, is_shown):
    loader = get_model_loader(LoadConfig(load_format="headrace", use_tqdm_on_load=is_shown))
    weights(loader, config_of(folder))
    assert ("with Headrace: 100% Completed" in capsys.readouterr().err) == is_shown


def test_vllm_is_told_which_files_to_release_from_the_page_cache(folder, monkeypatch):
    monkeypatch.setattr(weight_utils, "_checkpoint_files", recorded := {})
    config = LoadConfig(load_format="headrace", release_weight_page_cache=True)
    weights(get_model_loader(config), config_of(folder))
    assert set(recorded) >= {str(each) for each in folder.glob("model-*.safetensors")} != set()
