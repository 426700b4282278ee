"""Every job, in a folder whose name has spaces, accents and what a shell or a URL would read."""

import json
import unicodedata

import numpy
import pytest
import torch
from files import assert_same

import headrace

NAME = "mes modèles (v2) 模型 #1 100% $HOME's"


@pytest.fixture(params=["NFC", "NFD"])
def folder(request, tmp_path):
    (folder := tmp_path / unicodedata.normalize(request.param, NAME)).mkdir()
    return folder


def test_the_jobs_of_the_package(folder):
    tensors = {"a": torch.arange(1000), "b": torch.ones(5)}
    headrace.save(tensors, folder / folder.name, max_shard_size=100)
    assert_same(headrace.load(folder / folder.name, "cpu", verify=True), tensors)

    run = headrace.Checkpoints(folder / "run", drives=[folder / "disque à part"])
    run.save(1, tensors).result()
    run.restore(restored := {})
    assert_same(restored, tensors)

    numpy.save(folder / "première partie.npy", numpy.arange(10))
    (batch,) = headrace.Dataset(folder / "*.npy", 10, framework="np")
    assert batch.tolist() == list(range(10))


def test_the_command_and_the_files_that_it_is_told_of(folder, run, monkeypatch):
    model, config, trace = (folder / f"{folder.name}.{kind}" for kind in ("st", "json", "trace"))
    headrace.save({"a": torch.arange(1000)}, model)
    text = json.dumps({"threads": 1, "trace": str(trace)}, ensure_ascii=False, indent="\t")
    config.write_text(text, encoding="utf-8-sig", newline="\r\n")
    monkeypatch.setenv("HEADRACE_CONFIG", str(config))
    for job, source, out in (("pack", model, "à"), ("cp", "à", "é è"), ("unpack", "é è", "ü")):
        assert run(job, folder / source, folder / out).returncode == 0
    assert (folder / "ü").read_bytes() == model.read_bytes()
    assert json.loads(run("load", folder / "ü", "--json").stdout)["threads"] == 1
    assert folder.name in json.dumps(json.loads(trace.read_text()), ensure_ascii=False)
    assert f"{folder}/absent" in run("load", folder / "absent").stderr


@pytest.mark.parametrize(
    "job", [lambda path: headrace.load(path, "cpu"), headrace.open, headrace.Checkpoints]
)
def test_an_empty_path_is_refused(job):
    with pytest.raises(headrace.ArgumentError, match="the path is empty"):
        job("")


@pytest.mark.parametrize("ending", ["/", "/.", "/below/.."])
def test_one_file_is_not_saved_as_a_folder(tmp_path, ending):
    with pytest.raises(headrace.ArgumentError, match="names a folder"):
        headrace.save({"a": torch.ones(2)}, f"{tmp_path}/new{ending}")
    assert not list(tmp_path.iterdir())
