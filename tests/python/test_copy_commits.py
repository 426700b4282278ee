"""cp, pack and unpack over an older model, when they are interrupted or their source changes."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import threading

import numpy
import pytest
import safetensors.numpy
from files import contents
from native import build_library
from servers import when

import headrace
from headrace._command import PROGRAM

MARKER = "headrace-copy-unfinished.txt"
INDEX = "model.safetensors.index.json"


def weights(version):
    return {name: numpy.full(100, version, numpy.uint8) for name in "ab"}


def write_model(folder, version, layout="index"):
    """Shards keep their names from one version to the next, as other tools write them."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(str(version))
    if layout == "whole":
        return headrace.save(weights(version), folder / "model.safetensors")
    if layout == "own shards":
        return headrace.save(weights(version), folder, max_shard_size=100)
    for name, tensor in weights(version).items():
        headrace.save({name: tensor}, folder / f"{name}.safetensors")
    if layout == "index":
        weight_map = {name: f"{name}.safetensors" for name in "ab"}
        (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return None


def version_at(source):
    """The one version that loads, or "refused"."""
    try:
        tensors = headrace.load(source, framework="np")
    except headrace.FormatError as error:
        if "has not finished" not in str(error):
            raise
        return "refused"
    assert sorted(tensors) == ["a", "b"]
    (version,) = {int(value) for tensor in tensors.values() for value in tensor}
    return version


def run(*arguments, **variables):
    return subprocess.run(
        [PROGRAM, *map(str, arguments)], capture_output=True, text=True, env=os.environ | variables
    )


def succeed(*arguments):
    done = run(*arguments)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def run_killed(tmp_path_factory):
    """Runs the command with a kill before its Nth change to a file, and says whether it ended."""
    library = build_library("watched_calls.cpp", tmp_path_factory.mktemp("preload") / "calls.so")

    def run_killed(call, *arguments):
        done = run(*arguments, LD_PRELOAD=str(library), KILL_AT_CALL=str(call))
        assert done.returncode in (0, -signal.SIGKILL), done.stderr
        return done.returncode == 0

    return run_killed


@pytest.mark.parametrize(
    ("job", "old_layout", "new_layout"),
    [
        ("cp", "index", "index"),
        ("cp", "no index", "no index"),
        ("cp", "whole", "index"),
        ("cp", "index", "whole"),
        ("cp", "whole", "own shards"),
        ("pack", "index", "index"),
        ("unpack", "index", "index"),
        ("unpack", "no index", "no index"),
    ],
)
def test_a_kill_anywhere_leaves_all_old_all_new_or_a_refusal(
    run_killed, tmp_path, job, old_layout, new_layout
):
    old, new, out = tmp_path / "old", tmp_path / "new", tmp_path / "out"
    write_model(old, 1, old_layout)
    write_model(new, 2, new_layout)
    if job == "pack":
        succeed("pack", old, old := tmp_path / "packed")
    if job == "unpack":
        succeed("pack", new, new := tmp_path / "packed")
    seen = []
    for call in itertools.count(1):
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(old, out)
        has_ended = run_killed(call, job, new, out)
        seen.append(version_at(out))
        if seen[-1] != "refused":
            assert (out / "config.json").read_text() == str(seen[-1])
        elif old_layout == new_layout == "index" and (out / INDEX).exists():
            # Other tools read no marker, and go by the index.
            shards = [shard for shard in out.iterdir() if shard.name[0] in "ab"]
            assert len({int(each[0]) for shard in shards for each in load_one(shard)}) == 1
        if has_ended:
            break
        if seen[-1] == "refused":
            succeed(job, new, out)
            assert version_at(out) == 2
            assert not list(out.glob(".headrace*"))
    assert [version for version, _ in itertools.groupby(seen)] == [1, "refused", 2]


def load_one(shard):
    return headrace.load(shard, framework="np").values()


def test_a_failure_in_any_request_leaves_no_mix_in_a_bucket(bucket, gateway, tmp_path):
    write_model(tmp_path / "old", 1)
    write_model(tmp_path / "new", 2)
    seen = []
    for fatal in itertools.count():
        gateway.script = lambda request: False
        succeed("cp", tmp_path / "old", bucket.url)
        writes = itertools.count()
        gateway.script = when(
            lambda request, writes=writes, fatal=fatal: (
                request.command != "GET" and next(writes) >= fatal
            ),
            lambda request: request.answer(403),
        )
        has_ended = run("cp", tmp_path / "new", bucket.url).returncode == 0
        seen.append(version_at(bucket.url))
        if has_ended:
            break
    assert [version for version, _ in itertools.groupby(seen)] == [1, "refused", 2]
    assert MARKER not in bucket.listed()


def test_a_source_that_cannot_be_read_changes_nothing(tmp_path):
    write_model(tmp_path / "out", 1)
    write_model(tmp_path / "new", 2)
    (tmp_path / "new/z").symlink_to("nowhere")
    before = contents(tmp_path / "out")
    assert run("cp", tmp_path / "new", tmp_path / "out").returncode == 1
    assert contents(tmp_path / "out") == before


@pytest.fixture
def mixed(run_killed, tmp_path):
    """A folder with a new shard and an old one."""
    write_model(tmp_path / "new", 2, "no index")
    for call in itertools.count(1):
        shutil.rmtree(folder := tmp_path / "mixed", ignore_errors=True)
        write_model(folder, 1, "no index")
        assert not run_killed(call, "cp", tmp_path / "new", folder)
        if next(iter(load_one(folder / "a.safetensors")))[0] == 2:
            break
    return folder


def test_no_job_passes_a_mixed_folder_on(mixed, tmp_path):
    for job in ("cp", "pack"):
        assert "has not finished" in run(job, mixed, tmp_path / "other").stderr
    assert "has not finished" in run("verify", mixed).stderr
    assert version_at(sorted(mixed.glob("*.safetensors"))) == "refused"
    (mixed / INDEX).write_text(json.dumps({"weight_map": {n: f"{n}.safetensors" for n in "ab"}}))
    assert version_at(mixed / INDEX) == "refused"
    for shards in (mixed, mixed / "*.safetensors"):
        with pytest.raises(headrace.FormatError, match="has not finished"):
            headrace.Dataset(shards, 1, framework="np")


def test_only_a_whole_model_ends_the_refusal(mixed, tmp_path):
    (tmp_path / "notes").mkdir()
    for name in ("config.json", "README.md"):
        (tmp_path / "notes" / name).write_text("text")
    succeed("cp", tmp_path / "notes", mixed)
    assert version_at(mixed) == "refused"
    headrace.save(weights(3), mixed, max_shard_size=100)
    assert version_at(mixed) == 3


def test_a_packed_copy_retires_the_older_plain_shards(tmp_path):
    write_model(tmp_path / "out", 1)
    write_model(tmp_path / "new", 2)
    succeed("pack", tmp_path / "new", tmp_path / "packed")
    succeed("cp", tmp_path / "packed", tmp_path / "out")
    assert version_at(tmp_path / "out") == 2
    # Plain shards that hold the same tensors stay, for the tools that read no packed file.
    succeed("cp", tmp_path / "packed", tmp_path / "new")
    assert (tmp_path / "new/a.safetensors").exists()


@pytest.mark.parametrize(
    ("new", "old"),
    [
        ("pytorch_model.bin", "model.safetensors"),
        ("pytorch_model.bin.index.json", "model.safetensors.index.json"),
        ("pytorch_model.bin.index.json", "pytorch_model.bin"),
        ("unet/diffusion_pytorch_model.bin", "unet/diffusion_pytorch_model.safetensors"),
        ("adapter_model.bin", "adapter_model.safetensors"),
    ],
)
def test_a_copy_that_older_weights_would_hide_is_refused(tmp_path, new, old):
    for file in (tmp_path / "new" / new, tmp_path / "old" / old):
        file.parent.mkdir(parents=True)
        file.write_text("{}")
    refused = run("cp", tmp_path / "new", tmp_path / "old")
    assert refused.returncode != 0
    assert f"{old}: would be loaded in place of" in refused.stderr
    assert not (tmp_path / "old" / new).exists()
    (tmp_path / "new" / old).write_text("{ }")
    succeed("cp", tmp_path / "new", tmp_path / "old")


def rotate_on_download(gateway, saver, count):
    """Makes the run save `count` steps, each when the first shard of its newest step is fetched."""
    steps = iter(range(3, 3 + count))
    newest = [2]

    def script(request):
        is_fetch = request.command == "GET" and "list-type" not in request.path
        is_newest = f"step-{newest[0]:09}/state-" in request.path
        if is_fetch and is_newest and (step := next(steps, None)) is not None:
            newest[0] = step
            saver.save(step, weights(step)).result()

    gateway.script = script


@pytest.mark.parametrize(("keep", "saves", "copied"), [(2, 1, [2]), (1, 2, [4])])
def test_a_run_that_rotates_during_the_copy_stays_restorable(
    bucket, gateway, tmp_path, keep, saves, copied
):
    saver = headrace.Checkpoints(f"{bucket.url}/run", keep)
    for step in (1, 2):
        saver.save(step, weights(step)).result()
    rotate_on_download(gateway, saver, saves)
    succeed("cp", f"{bucket.url}/run", tmp_path / "copy")
    copy, state = headrace.Checkpoints(tmp_path / "copy"), weights(0)
    assert copy.steps() == copied
    assert copy.restore(state).step == state["a"][0] == copied[-1]


def test_steps_are_committed_one_by_one_from_the_last_saved(run_killed, tmp_path):
    saver = headrace.Checkpoints(tmp_path / "run")
    for step in (1, 3, 2):
        saver.save(step, weights(step)).result()
    seen = []
    for call in itertools.count(1):
        shutil.rmtree(tmp_path / "copy", ignore_errors=True)
        has_ended = run_killed(call, "cp", tmp_path / "run", tmp_path / "copy")
        seen.append(headrace.Checkpoints(tmp_path / "copy").steps())
        if has_ended:
            break
    assert [steps for steps, _ in itertools.groupby(seen)] == [[], [2], [2, 3], [1, 2, 3]]


@pytest.mark.parametrize("command", ["cp", "pack"])
def test_a_model_that_is_replaced_during_its_copy_is_not_mixed(bucket, gateway, tmp_path, command):
    for version in (1, 2):
        write_model(folder := tmp_path / str(version), version)
        for name in "ab":
            tensor = numpy.full(1 << 20, version, numpy.uint8)
            safetensors.numpy.save_file({name: tensor}, folder / f"{name}.safetensors")
    succeed("cp", tmp_path / "1", f"{bucket.url}/model")
    reads = itertools.count()

    def script(request):
        """The first shard's data has gone out when the second's begins, or when it is opened."""
        is_data = not request.headers.get("Range", "bytes=0-").startswith("bytes=0-")
        if "a.safetensors" in request.path and is_data:
            has_begun.set()
        if "b.safetensors" in request.path and has_begun.is_set() and next(reads) == 0:
            succeed("cp", tmp_path / "2", f"{bucket.url}/model")

    has_begun, gateway.script = threading.Event(), script
    succeed(command, f"{bucket.url}/model", tmp_path / "copy")
    assert version_at(tmp_path / "copy") == 2


def test_a_file_that_is_empty_when_its_copy_starts_is_copied_whole(bucket, gateway, tmp_path):
    write_model(source := tmp_path / "model", 1)
    shard = (source / "b.safetensors").read_bytes()
    (source / "b.safetensors").write_bytes(b"")
    uploads = itertools.count()

    def script(request):
        if request.command == "PUT" and next(uploads) == 0:
            (source / "b.safetensors").write_bytes(shard)

    gateway.script = script
    succeed("cp", source, f"{bucket.url}/model")
    assert version_at(f"{bucket.url}/model") == 1
