"""Which model a folder loads as, after saves of different layouts and by different savers."""

import json
import warnings

import numpy
import pytest
import safetensors.numpy
import torch
import torch.distributed.checkpoint as dcp
from servers import when

import headrace
import headrace.dcp

LAYOUTS = {
    "whole": ("/model.safetensors", {}),
    "packed": ("/model.safetensors.hrpack", {"codec": "ans"}),
    "sharded": ("", {"max_shard_size": 100}),
    "packed shards": ("", {"max_shard_size": 100, "codec": "ans"}),
}


def weights(version):
    return {name: numpy.full(100, version, numpy.uint8) for name in "ab"}


def save(version, folder, layout):
    name, options = LAYOUTS[layout]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*also holds model.safetensors.index.json")
        headrace.save(weights(version), f"{folder}{name}", **options)


def versions_at(folder):
    return {int(tensor[0]) for tensor in headrace.load(folder, framework="np").values()}


@pytest.fixture(params=["drive", "bucket"])
def folder(request, tmp_path):
    return tmp_path if request.param == "drive" else request.getfixturevalue("bucket").url + "/m"


@pytest.mark.filterwarnings("error")
def test_the_last_save_is_what_the_folder_loads_as(folder):
    changes = [layout for first in LAYOUTS for second in LAYOUTS for layout in (first, second)]
    for version, layout in enumerate(changes):
        save(version, folder, layout)
        assert versions_at(folder) == {version}, layout


def test_a_whole_file_comes_before_an_index_and_other_files(web):
    save(1, web.folder, "sharded")
    safetensors.numpy.save_file(weights(2), web.folder / "model.safetensors")
    safetensors.numpy.save_file(weights(3), web.folder / "model.fp16.safetensors")
    assert versions_at(web.folder) == versions_at(web.url + "/") == {2}
    assert versions_at(web.folder / "model.safetensors.index.json") == {1}


def test_a_packed_file_does_not_hide_what_transformers_saves_later(tmp_path):
    save(1, tmp_path, "packed")
    safetensors.numpy.save_file(weights(2), tmp_path / "part.safetensors")
    index = json.dumps({"weight_map": dict.fromkeys("ab", "part.safetensors")})
    (tmp_path / "model.safetensors.index.json").write_text(index)
    assert versions_at(tmp_path) == {2}


@pytest.mark.parametrize("job", ["save", "cp", "pack"])
def test_a_whole_file_retires_the_index_of_its_own_name(tmp_path, run, job):
    name = "model.safetensors" if job == "pack" else "unet.safetensors"
    save(1, out := tmp_path / "out", "sharded")
    (out / "model.safetensors.index.json").rename(out / f"{name}.index.json")
    headrace.save(weights(2), (out if job == "save" else tmp_path) / name)
    if job != "save":
        assert run(job, tmp_path / name, out).returncode == 0
    assert versions_at(out) == {2}


def test_a_folder_of_two_models_is_not_packed_into_the_other(tmp_path, run):
    save(1, tmp_path / "both", "sharded")
    save(2, tmp_path / "both", "whole")
    assert "holds two models" in run("pack", tmp_path / "both", tmp_path / "out").stderr


def test_a_save_beside_a_checkpoint_is_what_loads_and_removes_none_of_it(tmp_path):
    run = headrace.Checkpoints(tmp_path)
    run.save(1, weights(1)).result()
    save(2, tmp_path / "step-000000001", "sharded")
    assert versions_at(tmp_path / "step-000000001") == {2}
    run.restore(state := weights(0))
    assert state["a"][0] == 1


def test_a_packed_save_keeps_the_plain_file_of_the_same_tensors(tmp_path):
    save(1, tmp_path, "whole")
    save(1, tmp_path, "packed")
    assert (tmp_path / "model.safetensors").exists()


def test_a_sweep_keeps_just_the_shards_that_a_kept_index_names(tmp_path):
    save(1, tmp_path, "packed shards")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    (tmp_path / "kept.json").write_text(f"model-model-{index['weight_map']['a']} cut short")
    save(2, tmp_path, "sharded")
    packed = [shard.name for shard in tmp_path.glob("*.hrpack")]
    assert packed == [index["weight_map"]["a"] + ".hrpack"]


def save_with_dcp(version, folder, size=0):
    state = {"w": torch.full((4,), version), "padding": "x" * size}
    dcp.save(state, storage_writer=headrace.dcp.Writer(folder), no_dist=True)


def is_commit(request):
    is_last = request.command == "POST" and "uploadId" in request.path
    return "headrace.json" in request.path and (
        is_last or (request.command == "PUT" and "partNumber" not in request.path)
    )


# A manifest of over 8 MiB goes up in parts.
@pytest.mark.parametrize("size", [0, 7 << 20])
def test_of_two_writers_of_one_bucket_folder_only_one_succeeds(bucket, gateway, size):
    save_with_dcp(1, f"{bucket.url}/rival")
    rival = {key.replace("rival", "m"): bucket.get(key) for key in bucket.listed()}

    def commit_the_rival_first(request):
        if is_commit(request):
            for key, data in rival.items():
                bucket.put(key, data)

    gateway.script = commit_the_rival_first
    with pytest.raises(dcp.CheckpointException, match="already holds a checkpoint"):
        save_with_dcp(2, f"{bucket.url}/m", size)
    assert [key for key in bucket.listed() if key.startswith("m/")] == sorted(rival)
    assert versions_at(f"{bucket.url}/m") == {1}


@pytest.mark.parametrize("size", [0, 7 << 20])
def test_a_writer_whose_reply_was_lost_knows_its_own_commit(bucket, gateway, size):
    losses = iter([True])
    gateway.script = when(
        lambda request: is_commit(request) and next(losses, False),
        lambda request: (request.forward(answers=False), request.reset()),
    )
    save_with_dcp(2, f"{bucket.url}/m", size)
    assert next(losses, "lost") == "lost"
    assert versions_at(f"{bucket.url}/m") == {2}
