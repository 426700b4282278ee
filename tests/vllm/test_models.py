"""vLLM's own models on the CPU, on one rank and on two, against `--load-format auto`."""

import json
import os
import pathlib
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import transformers

import headrace

MIB = 1 << 20
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "vocab_size": 1024,
}
TENSOR = {"tensor_parallel_size": 2}


def write(folder, config, change=lambda tensors: tensors):
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    path = folder / "model.safetensors"
    tensors = {name: each.clone() for name, each in safetensors.torch.load_file(path).items()}
    path.unlink()
    safetensors.torch.save_file(change(tensors), path)
    return str(folder)


def in_fp8(folder, config, block):
    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            tensors[name] = (tensors[name] * 100).to(torch.float8_e4m3fn)
            shape = [size // 128 for size in tensors[name].shape] if block else ()
            tensors[name + ("_scale_inv" if block else "_scale")] = torch.rand(shape)
        return tensors

    write(folder, config, quantize)
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    stored = json.loads((folder / "config.json").read_text())
    stored["quantization_config"] = settings | ({"weight_block_size": [128, 128]} if block else {})
    (folder / "config.json").write_text(json.dumps(stored))
    return str(folder)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root, llama = tmp_path_factory.mktemp("models"), transformers.LlamaConfig
    moe = transformers.Qwen3MoeConfig(
        num_experts=8, num_experts_per_tok=2, moe_intermediate_size=256, **SIZES
    )
    found = {name: write(root / name, llama(**SIZES)) for name in ("dense", "other", "bin")}
    found["wide"] = write(root / "wide", llama(**SIZES | {"vocab_size": 1 << 18}))
    found["moe"] = write(root / "moe", moe)
    found["gpt2"] = write(
        root / "gpt2",
        transformers.GPT2Config(
            n_embd=256, n_head=4, n_layer=8, vocab_size=1024, activation_function="relu"
        ),
    )
    found["fp8"] = in_fp8(root / "fp8", llama(**SIZES), block=False)
    found["fp8 moe"] = in_fp8(root / "fp8 moe", moe, block=True)
    torch.save(headrace.load(root / "bin", "cpu"), root / "bin/pytorch_model.bin")
    (root / "bin/model.safetensors").unlink()
    headrace.save(headrace.load(root / "dense", "cpu"), root / "packed", codec="ans")
    return found | {"packed": str(root / "packed")}


def weights_of(model):
    (path,) = pathlib.Path(model).glob("*model.[sb]*")
    return path


def drop_from_page_cache(model):
    with open(weights_of(model)) as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run(folder, world, cases):
    """For each case, what each rank found with each loader."""
    (folder / "cases.json").write_text(json.dumps(cases))
    script = pathlib.Path(__file__).with_name("build_model.py")
    command = [sys.executable, script, folder]
    ranks = [subprocess.Popen([*command, str(rank), str(world)]) for rank in range(world)]
    try:
        assert all(rank.wait(900) == 0 for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    results = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(world)]
    return {name: [each[name] for each in results] for name in cases}


def cases_of(models, parallel):
    cases = {name: {"models": [models[name]]} for name in ("moe", "fp8", "fp8 moe", "gpt2", "bin")}
    cases["dense"] = {"models": [models["dense"], models["other"]]}
    cases["packed"] = {
        "models": [models["dense"]],
        "extra": {"source": models["packed"], "verify": True},
    }
    cases["cold"] = cases["restart"] = {
        "models": [models["wide"]],
        "extra": {"read_ahead": "16MiB", "options": {"threads": 2}},
    }
    drop_from_page_cache(models["wide"])
    return {name: case | {"parallel": parallel} for name, case in cases.items()}


@pytest.fixture(scope="module")
def one_rank(models, tmp_path_factory):
    return run(tmp_path_factory.mktemp("one"), 1, cases_of(models, {}))


@pytest.fixture(scope="module")
def two_ranks(models, tmp_path_factory):
    cases = cases_of(models, TENSOR)
    cases["pipeline"] = {"models": [models["dense"]], "parallel": {"pipeline_parallel_size": 2}}
    cases["experts"] = {
        "models": [models["moe"]],
        "parallel": TENSOR | {"enable_expert_parallel": True},
    }
    return run(tmp_path_factory.mktemp("two"), 2, cases)


@pytest.fixture(params=["one_rank", "two_ranks"])
def results(request):
    return request.getfixturevalue(request.param)


def test_the_parameters_are_those_of_the_default_loader(results):
    for name, ranks in results.items():
        for found in ranks:
            assert found["headrace"]["sums"] == found["auto"]["sums"], name
    for found in results["dense"]:
        loaded, reloaded = found["headrace"]["sums"]
        assert all(loaded[name] != reloaded[name] for name in loaded if "norm" not in name)
    assert all(found["headrace"]["reports"][0]["verified"] for found in results["packed"])


def test_a_rank_reads_its_share_of_the_model(results, models):
    aliases = {
        "packed": "dense",
        "pipeline": "dense",
        "experts": "moe",
        "cold": "wide",
        "restart": "wide",
    }
    for name, ranks in results.items():
        size = weights_of(models[aliases.get(name, name)]).stat().st_size
        read = [found["headrace"]["reports"][0]["bytes"] for found in ranks]
        print(name, [round(each / size, 3) for each in read])
        assert 0.98 * size < sum(read), name
        assert max(read) <= 1.2 / len(ranks) * size, name


def test_a_large_tensor_takes_little_memory(results):
    """On the CPU the buffers are host memory. The embeddings and the head have 128 MiB each."""
    print([[each["extra_bytes"] >> 20 for each in found.values()] for found in results["restart"]])
    for found in results["restart"]:
        assert found["headrace"]["extra_bytes"] < 48 * MIB


def test_the_drive_gives_each_byte_once_and_a_restart_is_warm(results, models):
    size = weights_of(models["wide"]).stat().st_size
    cold, warm = (
        sum(found["headrace"]["drive_bytes"] for found in results[name])
        for name in ("cold", "restart")
    )
    print(cold / size, warm / size)
    if not cold:
        pytest.skip("the temporary folder is not on a drive")
    assert 0.95 * size < cold < 1.05 * size
    assert warm < 0.01 * size
