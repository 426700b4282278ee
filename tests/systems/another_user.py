"""Root writes files on a new file system, and another user then reads and replaces them.

python another_user.py KIND MOUNT_POINT
"""

import contextlib
import multiprocessing
import os
import pathlib
import sys

import mounts
import numpy
import pytest

import headrace

OLD = {name: numpy.arange(1 << 20) * (number + 1) for number, name in enumerate("abc")}
NEW = {name: -array for name, array in OLD.items()}
SHARDS = {"max_shard_size": 1 << 23}


def fill(top):
    """The models are root's alone, in folders that all may write. The table is for all."""
    (folder := top / "shared").mkdir()
    headrace.save(OLD, folder / "one.safetensors")
    headrace.save(OLD, folder / "sharded", **SHARDS)
    headrace.Checkpoints(folder / "run").save(1, OLD).result()
    numpy.save(folder / "rows.npy", OLD["a"].reshape(-1, 1024))
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o777 if path.is_dir() else 0o666 if path.suffix == ".npy" else 0o644)


def check(path, wanted, **options):
    engine = headrace.Engine(headrace.Options(**options))
    loaded = headrace.load(path, framework="np", verify=True, engine=engine)
    numpy.testing.assert_equal(dict(loaded), wanted)


def replace_all(folder):
    for path, options in ((folder / "one.safetensors", {}), (folder / "sharded", SHARDS)):
        for mode in ("bypass", "fill", "auto"):
            check(path, OLD, page_cache=mode)
        with headrace.safe_open(path, "np") as opened:
            headrace.save(NEW, path, **options)
            numpy.testing.assert_equal(opened.get_tensor("c"), OLD["c"])
        check(path, NEW)
    assert len(list(folder.glob("sharded/model*"))) == len(NEW) + 1

    run = headrace.Checkpoints(folder / "run", keep=1)
    state = {name: numpy.zeros_like(array) for name, array in OLD.items()}
    run.restore(state)
    numpy.testing.assert_equal(state, OLD)
    run.save(2, NEW).result()
    assert os.listdir(folder / "run") == ["step-000000002"]

    reader = headrace.Table(folder / "rows.npy", framework="np")
    numpy.testing.assert_equal(reader.gather([1]), OLD["a"][None, 1024:2048])
    rows = numpy.full((1, 1024), 7)
    headrace.Table(folder / "rows.npy", framework="np", mode="r+").scatter([1], rows)
    numpy.testing.assert_equal(reader.gather([1]), rows)
    numpy.testing.assert_equal(reader.gather([0, 1])[1:], rows)  # several may come from a mapping
    assert not list(folder.rglob(".headrace*"))


def start(function, argument):
    child = multiprocessing.get_context("fork").Process(target=function, args=[argument])
    child.start()
    return child


def save_for_ever(path):
    while True:
        headrace.save(OLD, path)


def kill_a_save(path):
    def is_saving():
        with contextlib.suppress(FileNotFoundError):
            return any(path.parent.glob(".headrace-draft-*/lock"))

    while not is_saving():
        saver = start(save_for_ever, path)
        while not is_saving():
            assert saver.is_alive()
        saver.kill()
        saver.join()


def as_nobody(folder):
    os.setgroups([])
    os.setgid(mounts.NOBODY)
    os.setuid(mounts.NOBODY)
    replace_all(folder)
    with pytest.raises(PermissionError, match="another user's save"):
        headrace.save(NEW, folder.parent / "held.safetensors")


def main(kind, point):
    os.umask(0o022)
    mounts.enter_own_namespace()
    mounts.show_to_all_users(point, sys.prefix, sys.base_prefix)
    with mounts.mounted(kind, point, fill):
        kill_a_save(point / "held.safetensors")
        (other := start(as_nobody, point / "shared")).join()
        assert other.exitcode == 0


main(sys.argv[1], pathlib.Path(sys.argv[2]))
