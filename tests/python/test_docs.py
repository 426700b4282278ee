"""Checks the manual: its examples run, its links resolve, and api.md lists every public name."""

import os
import re
import subprocess
import sys

import numpy
import pyarrow.parquet
import pytest
import torch
import torch.distributed as dist
import transformers
from native import ROOT
from test_gguf import write_gguf

import headrace
from headrace._frameworks.base import HOST

PAGES = {
    str(page.relative_to(ROOT)): page.read_text()
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
MODEL = "Llama-3-8B"


def blocks(page, languages):
    return re.findall(rf"^```({languages})\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)


@pytest.fixture
def model(tmp_path, monkeypatch, device):
    """A tiny Llama, saved under each name that the examples use, with their other input files."""
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    config = transformers.LlamaConfig(
        hidden_size=32, intermediate_size=48, num_hidden_layers=2, vocab_size=99
    )
    config.num_attention_heads = config.num_key_value_heads = 4
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(MODEL)
    os.symlink(MODEL, "Llama-3-70B")
    headrace.save(model.state_dict(), "model.safetensors")
    write_gguf(folder / "model.gguf")
    for name in ("tokens", "corpus", "images", "code", "tokenized"):
        os.mkdir(name)
    tokens = numpy.arange(50_000, dtype="uint16")
    numpy.save("tokens/0.npy", tokens.reshape(-1, 100))
    for name in ("corpus/0.bin", "table.bin"):
        tokens.tofile(name)
    images = {"image": numpy.ones((300, 8, 8, 3), "uint8"), "label": numpy.ones(300, "int32")}
    headrace.save(images, "images/0.safetensors")
    numpy.save("embeddings.npy", numpy.ones((10_000, 8), "float32"))
    numpy.save("code/0.npy", tokens.reshape(-1, 100))
    rows = pyarrow.table({"input_ids": tokens.reshape(-1, 100).tolist()})
    pyarrow.parquet.write_table(rows, "tokenized/0.parquet")
    (folder / "train.py").touch()
    return model.to(device)


@pytest.fixture
def servers(model, web, bucket, tmp_path):
    """Starts a fake hub and creates the buckets that the examples name. Returns the hub's URL."""
    os.symlink(tmp_path / "work" / MODEL / "model.safetensors", web.folder / "model.safetensors")

    def as_hub(request):
        if request.path.startswith("/api/"):
            tree = '[{"type": "file", "path": "model.safetensors"}]'
            listing = tree if "/tree/" in request.path else '{"sha": "%s"}' % ("a" * 40)
            request.answer(200, listing.encode())
            return True
        request.path = "/" + request.path.rpartition("/")[2]
        return False

    web.script = as_hub
    present = {each["Name"] for each in bucket.client.list_buckets()["Buckets"]}
    for name in {"bucket", "models", "runs"} - present:
        bucket.client.create_bucket(Bucket=name)
    headrace.save(model.state_dict(), "s3://models/llama-3-8b/", max_shard_size="1GB")
    return web.url


@pytest.fixture
def names(model, device, monkeypatch):
    """The global variables that the examples use without defining them."""
    if device == "cpu":
        monkeypatch.setattr("headrace._frameworks.torch.ordinal_of", lambda device: HOST)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    buffers = torch.zeros(4, 1000, device=device)
    yield {
        **dict(zip(["a", "b", "buffer", "gpu_buffer"], buffers, strict=True)),
        **dict.fromkeys(["model", "fsdp_model"], model),
        **dict.fromkeys(["train", "consume"], lambda *tensors: None),
        **dict.fromkeys(["step", "steps", "epochs"], 2),
        "AutoModelForCausalLM": transformers.AutoModelForCausalLM,
        "dist": dist,
        "headrace": headrace,
        "local_rank": 0,
        "optimizer": torch.optim.AdamW(model.parameters()),
        "own_slices": {"lm_head.weight": (slice(0, 10),)},
        "path": "saved.safetensors",
        "state": {"model": model.state_dict()},
        "tensors": model.state_dict(),
        "torch": torch,
        "transformers": transformers,
    }
    headrace.disable()
    dist.destroy_process_group()


def run_commands(block):
    """Runs a block's `headrace` commands. Skips build commands and those of other programs."""
    lines = [re.sub(r"\s+#.*", "", line) for line in block.splitlines()]
    for line in lines:
        if not re.match(r"(\w+=\S+ )?headrace ", line):
            continue
        if "gdsio" in line:
            line = line.partition("gdsio")[0] + "true"
        if line.startswith("headrace bench"):
            line += " --seconds 1 --size 32MiB"
        script = "\n".join([*(each for each in lines if each.startswith("export ")), line])
        done = subprocess.run(local(script), shell=True, capture_output=True, text=True)
        assert done.returncode in ((0, 3) if "--require" in line else (0,)), (line, done.stderr)


def local(example):
    return re.sub(r"/(data|nvme)\b", ".", example)


@pytest.mark.filterwarnings("ignore:.* also holds model.safetensors", "ignore:.* was rolled back")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python|sh")])
def test_the_examples_run(page, names, device, command, request, monkeypatch):
    examples = blocks(page, "python|sh")
    monkeypatch.setenv("PATH", f"{os.path.dirname(command)}:{os.path.dirname(sys.executable)}", ":")
    if any(re.search("(s3|hf)://", example) for _, example in examples):
        monkeypatch.setenv("HF_ENDPOINT", request.getfixturevalue("servers"))
    for language, example in examples:
        if language == "sh":
            run_commands(example)
        else:
            if "headrace.enable()" in PAGES[page] and device == "cpu":
                example = re.sub('"cuda(:0)?"', '"cpu"', example)
            exec(compile(local(example), page, "exec"), names)
            headrace.save({}, "last.safetensors")  # waits for the saves in the background


def test_the_cpp_example_compiles():
    ((_, example),) = blocks("docs/cpp.md", "cpp")
    includes, _, body = example.partition("\n\n")
    command = ["c++", "-std=c++20", "-fsyntax-only", f"-I{ROOT}/include", "-xc++", "-"]
    subprocess.run(command, input=f"{includes}\nint main() {{{body}}}", text=True, check=True)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        file = (ROOT / page).parent / target if target else ROOT / page
        assert file.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in titles]
            assert heading in anchors, (target, heading)


def test_the_api_page_names_all_that_is_public():
    modules = [headrace, headrace.torch, headrace.numpy, headrace.transformers, headrace.dcp]
    modules.append(headrace.lightning)
    public = {name for module in modules for name in module.__all__}
    public |= {header.name for header in ROOT.glob("include/headrace/*.hpp")}
    assert {name for name in public if not re.search(rf"\b{name}\b", PAGES["docs/api.md"])} == set()
