"""Published models, bit for bit against the reference loader."""

from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
from files import assert_same

import headrace

pytestmark = pytest.mark.hub


def download(*repositories):
    """The weights of the first that can be had. With HF_HUB_OFFLINE set, from the cache."""
    failures = []
    for repository in repositories:
        try:
            return Path(huggingface_hub.hf_hub_download(repository, "model.safetensors"))
        except OSError as error:
            failures.append(f"{repository}: {error}")
    return pytest.skip("; ".join(failures))


def test_a_language_model_on_the_host():
    path = download("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
    assert_same(headrace.load(path.parent, "cpu"), safetensors.torch.load_file(path))


def test_a_language_model_by_its_url(tmp_path, monkeypatch):
    path = download("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        pytest.skip("needs the hub")
    url = "hf://" + path.parents[2].name.removeprefix("models--").replace("--", "/")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "empty"))  # or the download would be read
    engine = headrace.Engine(headrace.Options(cache_dir=tmp_path))
    for is_first in (True, False):
        loaded = headrace.load(url, "cpu", engine=engine)
        assert_same(loaded, safetensors.torch.load_file(path))
        assert ("remote" in loaded.report.routes) == is_first


def test_a_language_model_packs_to_seven_tenths(run, tmp_path):
    path = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert run("pack", path, tmp_path / "packed").returncode == 0
    assert (tmp_path / "packed").stat().st_size <= 0.70 * path.stat().st_size
    assert_same(headrace.load(tmp_path / "packed", "cpu"), safetensors.torch.load_file(path))


def test_a_vision_model_by_every_route(device):
    path = download("timm/resnet18.a1_in1k")
    wanted = safetensors.torch.load_file(path)
    for route in (None, "staged", "cached", "mapped"):
        assert_same(headrace.load(path.parent, device, require=route), wanted)
    with headrace.safe_open(path, "pt", device) as file:
        assert_same(file.get_tensors(), wanted)
