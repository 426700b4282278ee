"""Which steps a run keeps besides its last ones, and its mirror."""

import shutil
import subprocess
import sys
import threading

import numpy
import pytest
import torch
from servers import when

import headrace

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(params=["drive", "bucket"])
def elsewhere(request, tmp_path):
    if request.param == "drive":
        return tmp_path / "elsewhere"
    return f"{request.getfixturevalue('bucket').url}/elsewhere"


def save(run, step, **options):
    return run.save(step, {"w": numpy.full(4, step)}, **options)


def restored_step(run, step=None):
    restored = run.restore(state := {}, step)
    assert state["w"].tolist() == [restored.step] * 4
    return restored.step


def damage(folder):
    (shard,) = folder.glob("*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x55")


def test_the_last_the_best_and_every_nth_step_stay(elsewhere):
    metrics = [5, torch.tensor(1.0), float("nan"), 2, None, numpy.float32(2), 9, 8, 7, 6, 6]
    for step, metric in enumerate(metrics, 1):
        run = headrace.Checkpoints(elsewhere, 2, keep_every=7, keep_best=2)
        save(run, step, metric=metric).result()
    assert run.steps() == [2, 4, 7, 10, 11]
    save(run, 12, metric=-1).result()
    assert run.steps() == [2, 7, 11, 12]
    assert headrace.load(run.path(12), "cpu").metadata["headrace.metric"] == "-1"


def test_without_keep_only_the_last_step_stays_beside_the_best(tmp_path):
    run = headrace.Checkpoints(tmp_path, keep_best=1)
    for step, metric in ((1, 3), (2, 1), (3, 2), (4, 2)):
        save(run, step, metric=metric).result()
    assert run.steps() == [2, 4]
    save(run, 2, metric=9).result()  # a step that is replaced gets its new metric
    save(run, 5, metric=5).result()
    assert run.steps() == [4, 5]


def test_a_step_that_is_saved_again_without_a_metric_stays_the_best(elsewhere):
    run = headrace.Checkpoints(elsewhere, 1, keep_best=1)
    for step, metric in ((1, 0.9), (2, 0.1), (2, None), (3, 0.8), (4, 0.85)):
        save(run, step, metric=metric).result()
    assert run.steps() == [2, 4]


def test_a_step_that_only_the_mirror_has_keeps_its_metric_too(elsewhere, tmp_path):
    save(headrace.Checkpoints(tmp_path / "old", mirror=elsewhere), 2, metric=0.1).result()
    run = headrace.Checkpoints(tmp_path / "new", keep_best=1, mirror=elsewhere)
    for step, metric in ((restored_step(run), None), (3, 0.8), (4, 0.85)):
        save(run, step, metric=metric).result()
    assert (headrace.Checkpoints(elsewhere).steps(), restored_step(run, 2)) == ([2, 4], 2)


def test_a_stale_step_passes_on_no_metric(tmp_path):
    run = headrace.Checkpoints(tmp_path)
    for step, metric in ((2, 0.1), (1, 0.5), (2, None)):
        save(run, step, metric=metric).result()
    assert "headrace.metric" not in headrace.load(run.path(2), "cpu").metadata


def test_keep_best_removes_nothing_until_a_step_has_a_metric(tmp_path):
    run = headrace.Checkpoints(tmp_path, keep_best=2)
    for step in (1, 2, 3, 4):
        save(run, step).result()
    assert run.steps() == [1, 2, 3, 4]
    for step, metric in ((5, 1), (6, None)):
        save(run, step, metric=metric).result()
    assert run.steps() == [5, 6]


def test_a_damaged_step_is_not_the_best(tmp_path):
    run = headrace.Checkpoints(tmp_path, 2, keep_best=1)
    for step in (1, 2):
        save(run, step, metric=step).result()
    damage(run.path(1))
    with pytest.raises(headrace.ChecksumError):
        run.restore({}, 1)
    for step in (3, 4):
        save(run, step, metric=step).result()
    assert run.steps() == [2, 3, 4]


@pytest.mark.parametrize("saves_meanwhile", [False, True])
def test_a_drive_that_was_away_for_one_start_costs_no_best_step(tmp_path, saves_meanwhile):
    run = headrace.Checkpoints(tmp_path / "run", 2, keep_best=1, drives=[tmp_path / "drive"])
    for step in (1, 2, 3):
        save(run, step, metric=step).result()
    (tmp_path / "drive").rename(tmp_path / "away")
    with pytest.raises(headrace.NotFoundError, match="mount its drive"):
        run.restore({})
    if saves_meanwhile:
        save(run, 4, metric=4).result()
    shutil.copytree(tmp_path / "away", tmp_path / "drive", dirs_exist_ok=True)
    for step in (5, 6):
        save(run, step, metric=step).result()
    assert run.steps() == [1, 5, 6]
    assert restored_step(run, 1) == 1


def test_bad_arguments_are_refused(tmp_path):
    for name in ("keep_every", "keep_best"):
        for value in (0, -1, "2"):
            with pytest.raises(headrace.ArgumentError, match=name):
                headrace.Checkpoints(tmp_path, **{name: value})
    for name, value in (("mirror", tmp_path), ("mirror", "http://127.0.0.1/a"), ("group", 2)):
        with pytest.raises(headrace.ArgumentError):
            headrace.Checkpoints(tmp_path, **{name: value})
    for metric in ("1", torch.ones(2), 1j):
        with pytest.raises(headrace.ArgumentError, match="metric"):
            save(headrace.Checkpoints(tmp_path), 1, metric=metric)


@pytest.mark.parametrize("codec", [None, "zstd"])
def test_a_mirror_has_the_same_steps_and_serves_a_new_node(elsewhere, codec, tmp_path):
    options = {"keep": 2, "keep_best": 1, "mirror": elsewhere, "codec": codec}
    run = headrace.Checkpoints(tmp_path / "run", drives=[tmp_path / "a", tmp_path / "b"], **options)
    last = [save(run, step, metric=step) for step in range(1, 7)][-1]
    last.result()
    mirror = headrace.Checkpoints(elsewhere)
    assert mirror.steps() == run.steps() == [1, 5, 6]
    assert run.path(6) == tmp_path / "run/step-000000006"

    run = headrace.Checkpoints(tmp_path / "new node", **options)
    assert (run.steps(), restored_step(run), restored_step(run, 1)) == ([1, 5, 6], 6, 1)
    assert str(run.path(6)) == f"{elsewhere}/step-000000006"
    for step in (7, 8, 9):
        save(run, step, metric=step).result()
    assert mirror.steps() == [1, 8, 9]
    run.remove(9)
    assert (mirror.steps(), run.steps(), restored_step(run)) == ([1, 8], [1, 7, 8], 8)
    with pytest.raises(headrace.NotFoundError, match="no step 9"):
        run.remove(9)


def test_the_newest_sound_step_of_the_two_is_restored(tmp_path):
    run = headrace.Checkpoints(tmp_path / "run", mirror=tmp_path / "mirror")
    mirror = headrace.Checkpoints(tmp_path / "mirror")
    for step in (1, 2, 3):
        save(run, step).result()
    shutil.rmtree(run.path(3))
    assert restored_step(run) == 3
    damage(mirror.path(3))
    damage(run.path(2))
    with pytest.warns(UserWarning, match="Step") as caught:
        assert (restored_step(run), len(caught)) == (2, 2)
    assert "Step 3 was passed over" in str(caught[0].message)
    assert f"Step 2 was restored from {mirror.path(2)}, because" in str(caught[1].message)
    save(headrace.Checkpoints(tmp_path / "run"), 4).result()
    assert restored_step(run) == 4


def test_a_save_follows_a_mirrored_step_from_a_clock_that_is_ahead(python, tmp_path):
    (folder := tmp_path / "mirror/step-000000000").mkdir(parents=True)
    (folder / "state-9000000000000-0123456789ab.damaged").touch()
    save(headrace.Checkpoints(tmp_path / "mirror"), 1).result()
    script = """
import sys, headrace
run = headrace.Checkpoints(sys.argv[1] + "/run", mirror=sys.argv[1] + "/mirror")
run.restore({})
run.save(2, {})
"""
    python(script, tmp_path)  # its exit waits for the mirror
    assert headrace.Checkpoints(tmp_path / "mirror").restore({}).step == 2


def test_a_stalled_mirror_holds_up_no_save(bucket, gateway, tmp_path):
    released = threading.Event()
    gateway.script = lambda request: not released.wait(60)
    run = headrace.Checkpoints(tmp_path, 2, mirror=f"{bucket.url}/run")
    try:
        saves = [save(run, step) for step in range(1, 6)]
        assert restored_step(headrace.Checkpoints(tmp_path), 4) == 4
        assert not saves[0].done()
    finally:
        released.set()
    for each in saves:
        each.result()
    assert headrace.Checkpoints(f"{bucket.url}/run").steps() == [4, 5]


@pytest.mark.filterwarnings("ignore:Step 2 was saved")
def test_a_failing_mirror_is_reported_and_catches_up(bucket, gateway, tmp_path):
    run = headrace.Checkpoints(tmp_path / "run", mirror=f"{bucket.url}/run")
    save(run, 1).result()
    gateway.script = when(lambda request: True, lambda request: request.answer(403))
    with pytest.warns(UserWarning, match="Step 2 was saved, but not copied.*403"):
        assert save(run, 2).result().fallbacks[-1]["code"] == "mirror_failed"
    with pytest.warns(UserWarning, match="mirror was not searched"):
        assert restored_step(run, 2) == 2
    with pytest.raises(headrace.StorageError, match="403"):  # and does not start afresh
        headrace.Checkpoints(tmp_path / "new node", mirror=f"{bucket.url}/run").restore({})
    gateway.script = lambda request: False
    save(run, 3).result()
    assert headrace.Checkpoints(f"{bucket.url}/run").steps() == [1, 2, 3]


def test_an_old_node_does_not_resume_without_the_mirror(bucket, gateway, tmp_path):
    old, new = (headrace.Checkpoints(tmp_path / n, 2, mirror=f"{bucket.url}/run") for n in "ab")
    save(old, 30).result()
    save(new, 70).result()
    gateway.script = when(lambda request: True, lambda request: request.answer(403))
    state = {}
    for call in (old.steps, lambda: old.restore(state)):
        with pytest.raises(headrace.StorageError, match=r"may hold newer steps.*403"):
            call()
    gateway.script = lambda request: False
    assert (state, restored_step(old)) == ({}, 70)


FAILING_MIRROR = """
import multiprocessing, os, sys, headrace
def train():
    open("file", "w").close()
    run = headrace.Checkpoints("run", mirror="file/mirror")
    for step in (1, 2):
        run.save(step, {}).result()
    if sys.argv[2] == "recovers":
        os.remove("file")
    run.save(3, {})
if sys.argv[1] == "main":
    train()
else:
    worker = multiprocessing.get_context("fork").Process(target=train)
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
"""


@pytest.mark.parametrize("process", ["main", "forked"])
@pytest.mark.parametrize(("mirror", "status"), [("fails", 1), ("recovers", 0)])
def test_a_mirror_that_is_behind_at_exit_fails_the_process(process, mirror, status, tmp_path):
    command = [sys.executable, "-c", FAILING_MIRROR, process, mirror]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr.count("headrace: Step")) == (status, status), done.stderr
    assert headrace.Checkpoints(tmp_path / "run").steps() == [1, 2, 3]


def test_a_mirror_that_has_vanished_is_reported(tmp_path):
    run = headrace.Checkpoints(tmp_path / "run", mirror=tmp_path / "mirror")
    assert run.restore({}) is None
    run.save(1, {"w": numpy.ones(3)}).result()
    shutil.rmtree(tmp_path / "mirror")
    with pytest.warns(UserWarning, match="mirror .* does not exist"):
        assert run.restore({}).step == 1


UNMOUNTED = """
import os, subprocess, sys, numpy, pytest, headrace
os.chdir(sys.argv[1])
subprocess.run(["mount", "--bind", "fstab", "/etc/fstab"], check=True)
state = {"w": numpy.ones(3)}
mirrored, alone = headrace.Checkpoints("run", mirror="my nfs/a/b"), headrace.Checkpoints("link/c")
for call in (mirrored.restore, alone.restore, lambda state: alone.save(1, state).result()):
    with pytest.raises(headrace.StorageError, match="which is not mounted"):
        call(state)
assert not os.listdir("my nfs")
subprocess.run(["mount", "-t", "tmpfs", "none", "my nfs"], check=True)
assert mirrored.restore(state) is None
mirrored.save(1, state).result()
subprocess.run(["umount", "my nfs"], check=True)
with pytest.warns(UserWarning, match="not copied.*not mounted"):
    mirrored.save(2, state).result()
os.mkdir("my nfs/c")
assert alone.restore(state) is None
mirrored.save(3, state).result()
"""


@pytest.mark.parametrize("point", [r"my\040nfs/", "link"])
def test_a_file_system_that_is_not_mounted_is_not_an_empty_run(point, own_mounts, tmp_path):
    (tmp_path / "my nfs").mkdir()
    (tmp_path / "link").symlink_to("my nfs")
    (tmp_path / "fstab").write_text(f"# a comment\nserver:/x\t{tmp_path}/{point} nfs rw 0 0\n")
    subprocess.run([*own_mounts, sys.executable, "-c", UNMOUNTED, tmp_path], check=True)


def test_a_fresh_start_without_the_mirror_does_not_roll_it_back(tmp_path):
    def start(node):
        run = headrace.Checkpoints(tmp_path / node, keep=1, mirror=tmp_path / "mirror")
        return run, run.restore({})

    start("first")[0].save(8, {"n": 8}).result()
    start("second")[0].save(9, {"n": 9}).result()
    (tmp_path / "mirror").rename(tmp_path / "unmounted")
    run, restored = start("third")
    assert restored is None
    run.save(1, {"n": 1}).result()
    shutil.rmtree(tmp_path / "mirror")
    (tmp_path / "unmounted").rename(tmp_path / "mirror")
    with pytest.warns(UserWarning, match="not copied.*fresh start"):
        run.save(2, {"n": 2}).result()
    with pytest.raises(headrace.StorageError, match=r"fresh start that did not see .*0009"):
        run.restore({})
    assert headrace.Checkpoints(tmp_path / "mirror").steps() == [9]
    run.restore(state := {}, 9)
    run.save(10, state).result()
    assert start("fourth")[1].step == 10
