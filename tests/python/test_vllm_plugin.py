"""The plug-in's choice of weights, against a stand-in for vLLM. tests/vllm uses the real one."""

import dataclasses
import fnmatch
import importlib
import shutil
import sys
import types

import pytest
import torch

import headrace


class DefaultModelLoader:
    @dataclasses.dataclass
    class Source:
        model_or_path: str
        revision: str | None
        subfolder: str | None = None
        prefix: str = ""
        fall_back_to_pt: bool = True
        allow_patterns_overrides: list[str] | None = None
        is_unused_weight: object = None

    def __init__(self, load_config):
        self.local_expert_ids = None

    def load_model(self, vllm_config, model_config, prefix=""):
        return "tied" if model_config.hf_config.tie_word_embeddings else "untied"


class Server:
    """Makes a new loader for each load, and changes its config for a reload, as vLLM 0.36 does."""

    def __init__(self, plugin, model, runner_type="generate", **extra):
        self.plugin = plugin
        self.load_config = types.SimpleNamespace(
            model_loader_extra_config=extra,
            download_dir=None,
            release_weight_page_cache=False,
            use_tqdm_on_load=False,
        )
        self.config = types.SimpleNamespace(
            model=model, model_weights="", revision=None, quantization=None, runner_type=runner_type
        )

    def load(self, weights_path=None):
        if weights_path is not None:
            self.config.model, self.config.model_weights = weights_path, ""
        weights = dict(self.plugin.Loader(self.load_config).get_all_weights(self.config, None))
        return int(weights["w"])


@pytest.fixture
def plugin(monkeypatch):
    members = {
        "vllm": {"distributed": types.SimpleNamespace(model_parallel_is_initialized=bool)},
        "vllm.config": {"get_current_vllm_config_or_none": lambda: None},
        "vllm.model_executor": {"model_loader": None},
        "vllm.model_executor.model_loader": {"weight_utils": Downloads(None)},
        "vllm.model_executor.model_loader.default_loader": {
            "DefaultModelLoader": DefaultModelLoader
        },
        "vllm.model_executor.model_loader.ep_weight_filter": {
            "should_skip_weight": lambda *_: False
        },
    }
    for name, attributes in members.items():
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
        vars(sys.modules[name]).update(attributes)
    yield importlib.import_module("headrace.vllm")
    del sys.modules["headrace.vllm"], headrace.vllm


@pytest.fixture
def policy(tmp_path):
    def save(value):
        (tmp_path / str(value)).mkdir(exist_ok=True)
        headrace.save({"w": torch.tensor(value)}, tmp_path / str(value) / "model.safetensors")
        return str(tmp_path / str(value))

    return save


def test_a_reload_reads_the_path_that_it_names(plugin, policy):
    server = Server(plugin, policy(0), source=policy(1))
    assert (server.load(), server.load()) == (1, 1)
    assert (server.load(policy(2)), server.load()) == (2, 2)
    assert (server.load(policy(0)), server.load()) == (0, 0)


def test_a_reload_may_name_the_folder_of_the_config(plugin, policy):
    server = Server(plugin, policy(0), source=policy(1))
    assert (server.load(), server.load(policy(0))) == (1, 0)


def test_a_reload_may_bring_another_config(plugin, policy):
    server = Server(plugin, policy(0), source=policy(1))
    assert server.load() == 1
    server.config = Server(plugin, policy(2)).config
    assert server.load() == 2


def test_each_server_starts_from_its_own_source_and_a_draft_from_its_own_model(plugin, policy):
    for value in (1, 2):
        assert Server(plugin, policy(value + 10), source=policy(value)).load() == value
    assert Server(plugin, policy(0), "draft", source=policy(1)).load() == 0


def test_one_whole_file_comes_before_an_index(plugin, policy, tmp_path):
    headrace.save({"w": torch.tensor(5), "v": torch.ones(9)}, tmp_path / "both", max_shard_size=8)
    policy(1)
    (tmp_path / "1/model.safetensors").rename(tmp_path / "both/model.safetensors")
    assert Server(plugin, str(tmp_path / "both")).load() == 1


@pytest.mark.parametrize(("name", "built"), [("lm_head.weight", "untied"), ("other", "tied")])
def test_a_head_that_the_source_stores_is_not_tied(plugin, policy, tmp_path, name, built):
    headrace.save({name: torch.ones(2), "w": torch.ones(2)}, tmp_path / "source", max_shard_size=8)
    server = Server(plugin, policy(0), source=str(tmp_path / "source"))
    config = server.config.hf_config = types.SimpleNamespace(tie_word_embeddings=True)
    config.get_text_config = lambda: config
    loader = plugin.Loader(server.load_config)
    assert loader.load_model(vllm_config=None, model_config=server.config) == built


class Downloads:
    """vLLM's two download functions, for a repository that is a folder."""

    _BAR_FORMAT, enable_tqdm = "", bool

    def __init__(self, repository):
        self.repository, self.revisions = repository, []

    def download_weights_from_hf(
        self, name, cache_dir, allow_patterns, revision, subfolder, ignore_patterns=None
    ):
        assert name == "org/repo"
        self.revisions.append(revision)
        (snapshot := cache_dir / "commit").mkdir(parents=True, exist_ok=True)
        for file in self.repository.iterdir():
            if fnmatch.fnmatch(file.name, *allow_patterns):
                shutil.copy(file, snapshot)
        return str(snapshot)

    def download_safetensors_index_file_from_hf(self, name, file, cache_dir, subfolder, revision):
        self.download_weights_from_hf(name, cache_dir, [file], revision, subfolder)


@pytest.mark.parametrize("codec", [None, "ans", "bin"])
def test_vllm_downloads_a_name_into_its_own_folder_from_one_commit(plugin, tmp_path, codec):
    tensors = {"w": torch.tensor(5), "v": torch.ones(9)}
    if codec == "bin":
        (tmp_path / "repo").mkdir()
        torch.save(tensors, tmp_path / "repo/pytorch_model.bin")
    else:
        headrace.save(tensors, tmp_path / "repo", max_shard_size=8, codec=codec)
    plugin.weight_utils = downloads = Downloads(tmp_path / "repo")
    server = Server(plugin, "org/repo")
    server.config.revision = "v2"
    server.load_config.download_dir, server.load_config.ignore_patterns = tmp_path / "cache", []
    assert server.load() == 5
    assert (downloads.revisions[0], set(downloads.revisions[1:])) == ("v2", {"commit"})
