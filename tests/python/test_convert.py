"""`headrace convert`. The command starts a Python for a pickle, so most sources here have none."""

import json
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from files import assert_same, contents, write, write_sparse
from test_gguf import write_gguf
from test_torch_files import VIEWS, saved

import headrace


def convert(run, *arguments):
    done = run("convert", *arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_training_checkpoint_becomes_a_model(tmp_path, run):
    large = torch.arange(2 * 3000 * 3000, dtype=torch.int32).reshape(2, 3000, 3000).mT
    model = VIEWS | {"large": large}
    source = saved(tmp_path / "last.ckpt", {"state_dict": model, "optimizer": [torch.ones(1)]})
    options = "--name", "state_dict.*", "--strip-prefix", "state_dict.", "--dtype", "float16"
    report = convert(run, source, f"{tmp_path}/new/", *options)
    wanted = {name: v.half() if v.is_floating_point() else v for name, v in model.items()}
    assert_same(safetensors.torch.load_file(tmp_path / "new/model.safetensors"), wanted)
    loaded = headrace.load(tmp_path / "new", "cpu", verify=True)
    assert (loaded.metadata, loaded.report.bytes) == ({"format": "pt"}, report["bytes"])


def test_gguf_keeps_its_types_and_metadata(tmp_path, run, bucket):
    source = write_gguf(tmp_path / "a.gguf", split_max_tensors=20)[0]
    wanted = headrace.load(source, "cpu")
    for out, *options in [
        (tmp_path / "one.safetensors",),
        (tmp_path / "shards", "--max-shard-size", "10kB"),
        (f"{bucket.url}/shards", "--max-shard-size", "10kB"),
    ]:
        convert(run, source, out, *options)
        loaded = headrace.load(out, "cpu", verify=True)
        assert_same(loaded, wanted)
        assert loaded.metadata == wanted.metadata
    assert len(contents(tmp_path / "shards")) > 3


def test_memory_does_not_grow_with_a_tensor(path, tmp_path, command):
    size = 500_000_000
    # A child's peak starts at its parent's size, so a small process is the parent.
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    words = [command, "convert", write_sparse(path, size), tmp_path / "out"]
    printed = subprocess.check_output([sys.executable, "-c", script, *words], text=True)
    assert int(printed.split()[-1]) * 1024 < size * 0.7
    assert (tmp_path / "out").stat().st_size > size


def test_a_damaged_source_leaves_the_old_file(path, tmp_path, run):
    headrace.save({"w": torch.ones(10_000)}, path)
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    write(tmp_path / "out", {"old": ("U8", [1])})
    before = contents(tmp_path)
    done = run("convert", path, tmp_path / "out")
    assert (done.returncode, contents(tmp_path)) == (1, before)
    assert "tensor 'w' is damaged" in done.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["model.safetensors"], "replaced by its own conversion"),
        ([".", "--max-shard-size", "1GB"], "replaced by its own conversion"),
        (["out", "--strip-prefix", "x."], "no tensor's name starts with 'x.'"),
        (["out", "--strip-prefix", "a."], "two tensors would be named 'w'"),
        (["out.gguf"], "named for another format"),
        (["new/out.PT"], "named for another format"),
        (["pytorch_model.bin"], "named for another format"),
        (["out", "--dtype", "I8"], "cannot convert to I8"),
        (["out", "--name", "x"], "no tensor matches"),
    ],
)
def test_wrong_usage_writes_nothing(path, run, monkeypatch, words, cause):
    monkeypatch.chdir(write(path, {"w": ("U8", [1]), "a.w": ("U8", [1])}).parent)
    before = contents(path.parent)
    done = run("convert", path, *words)
    assert (done.returncode, contents(path.parent)) == (2, before)
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("prefix", "names"), [("net", ["net_ema.w", "w"]), ("net_", ["ema.w", "net.w"])]
)
def test_a_prefix_takes_its_dot_along(path, tmp_path, run, prefix, names):
    write(path, {"net.w": ("U8", [1]), "net_ema.w": ("U8", [1])})
    convert(run, path, tmp_path / "out", "--strip-prefix", prefix)
    assert list(headrace.load(tmp_path / "out", "cpu")) == names
