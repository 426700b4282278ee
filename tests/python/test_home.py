"""A path that begins with "~" lies in the home folder."""

import json
import os
import pwd

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp

import headrace
import headrace.dcp

TENSORS = {"a": torch.arange(8)}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    (tmp_path / "current").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "current")
    return tmp_path / "home"


def test_every_job_of_the_package(home):
    headrace.save(TENSORS, "~/m.safetensors")
    headrace.save_async(TENSORS, "~/sharded", max_shard_size=100).result()
    dcp.save(TENSORS, storage_writer=headrace.dcp.Writer("~/ranks"), no_dist=True)
    headrace.Checkpoints("~/run", drives=["~/drive"]).save(1, TENSORS).result()
    with headrace.open("~/raw", "w") as file:
        file.write(numpy.arange(8)).result()
    made = ["drive", "m.safetensors", "ranks", "raw", "run", "sharded"]
    assert (sorted(os.listdir(home)), os.listdir()) == (made, [])

    for source in ("~/m.safetensors", "~/sharded", "~/ranks"):
        assert headrace.load(source, "cpu")["a"].equal(TENSORS["a"])
    dcp.load(state := {"a": TENSORS["a"] * 0}, storage_reader=headrace.dcp.Reader("~/ranks"))
    assert state["a"].equal(TENSORS["a"])
    assert headrace.Checkpoints("~/run").restore({}).step == 1
    (batch,) = headrace.Dataset("~/r*w", 8, framework="np", stored_dtype="int64", record_shape=())
    assert batch.tolist() == list(range(8))


def test_the_command_and_the_options(home, run, monkeypatch):
    headrace.save(TENSORS, home / "m.safetensors")
    (home / "config.json").write_text(json.dumps({"trace": "~/trace.json"}))
    monkeypatch.setenv("HEADRACE_CONFIG", "~/config.json")
    for job, *paths in (["pack", "~/m.safetensors", "~/out/"], ["cp", "~/out", "~/copy"]):
        assert run(job, *paths).returncode == 0
    assert run("load", "--cold", "~/copy").returncode == 0
    assert (home / "trace.json").exists()
    assert os.listdir() == []


def test_a_users_name_after_the_tilde():
    user = pwd.getpwuid(os.getuid())
    with pytest.raises(FileNotFoundError, match=f"{user.pw_dir}/no such model"):
        headrace.load(f"~{user.pw_name}/no such model", "cpu")
    headrace.save(TENSORS, "~no such user")
    assert os.listdir() == ["~no such user"]


def test_a_run_in_a_folder_named_tilde_is_not_ignored():
    headrace.Checkpoints("./~/run").save(1, TENSORS).result()
    with pytest.raises(headrace.ArgumentError, match=r"\./~/run does"):
        headrace.Checkpoints("~/run").restore({})
    assert headrace.Checkpoints("./~/run").restore({}).step == 1
