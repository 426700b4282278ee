"""Globs mean the same for paths, tensor names and device maps, and a name that exists is none."""

import fnmatch
import io
import os
import subprocess

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from servers import engine

import headrace
from headrace import _native
from headrace._group.places import DeviceMap

NAMES = ["w*", "w1", "w2", "w\\", "w^", "wab", "wé"]


def numbers(shards, **arguments):
    return [int(each[0]) for each in headrace.Dataset(shards, 1, framework="np", **arguments)]


def placed_by(key, names):
    *devices, rest = DeviceMap({key: "cpu", "": "cpu"}).place([*names, "other"])
    return [name for name, device in zip(names, devices, strict=True) if device is not rest]


@pytest.mark.parametrize(
    ("glob", "wanted"),
    [
        ("w?", ["w*", "w1", "w2", "w\\", "w^", "wé"]),
        ("w[!1-2*]", ["w\\", "w^", "wé"]),
        ("w[^1-2*]", ["w\\", "w^", "wé"]),
        ("w[[:digit:]é]", ["w1", "w2", "wé"]),
        ("w[*]", ["w*"]),
        ("?\\", ["w\\"]),
        ("*a*", ["wab"]),
    ],
)
def test_a_glob_selects_the_same_names_everywhere(tmp_path, path, glob, wanted):
    headrace.save({name: numpy.ones(1) for name in NAMES}, path)
    assert sorted(headrace.load(path, framework="np", names=glob)) == wanted

    (folder := tmp_path / "shards").mkdir()
    for number, name in enumerate(NAMES):
        with open(folder / name, "wb") as file:
            numpy.save(file, [number])
    assert [NAMES[number] for number in numbers(folder / glob)] == wanted

    assert placed_by(glob, NAMES) == wanted


def test_a_name_that_exists_is_no_glob_in_a_device_map():
    assert placed_by("w[1]", ["w1", "w2"]) == ["w1"]
    assert placed_by("w[1]", ["w1", "w[1]"]) == ["w[1]"]
    assert placed_by("w[1]", ["w1", "w[1].bias"]) == ["w[1].bias"]


def test_each_of_many_globs_selects_its_names(path):
    names = [f"layers.{layer}.{part}" for layer in range(30) for part in "qkv"]
    headrace.save({name: numpy.ones(1) for name in names}, path)
    globs = ["layers.2.*", "*9.v", "layers.1?.q", "layers.1.[kv]", "l*.0.k", "layers.29.q*"]
    wanted = {name for glob in globs for name in fnmatch.filter(names, glob)}
    assert set(headrace.load(path, framework="np", names=globs)) == wanted


def test_the_locale_does_not_change_a_glob(path, command):
    headrace.save({"wé": numpy.ones(1)}, path)
    line = [command, "load", path, "--device", "cpu", "--name", "w?"]
    subprocess.run(line, env=os.environ | {"LC_ALL": "C"}, check=True, capture_output=True)


@given(st.lists(st.sampled_from([*"ab*?é[", "[ab]", "[!a]", "[]a]", "[a-]"])), st.text("ab]-[é"))
def test_globs_agree_with_pythons_where_the_dialects_overlap(parts, text):
    glob = "".join(parts)
    assert _native.matches_glob(glob, text) == fnmatch.fnmatchcase(text, glob)


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_location_that_exists_is_no_pattern(request, tmp_path, is_remote):
    bucket = request.getfixturevalue("bucket") if is_remote else None
    names = ["top/data[1]/x.npy", "top/data1/x.npy", "a[1].npy", "a1.npy", "b*/x.npy", "bc/x.npy"]
    names += ["c*.npy", "cd.npy"]
    for number, name in enumerate(names):
        numpy.save(content := io.BytesIO(), [number])
        if bucket:
            bucket.put(name, content.getvalue())
        else:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.getvalue())
    for shards, wanted in [
        ("top/data[1]", [0]),
        ("top/data[1]/", [0]),
        ("top/data[1]/x.npy", [0]),
        ("top/data[1]/*.npy", [0]),
        ("*/data[1]/x.npy", [0]),
        ("top/data[12]/x.npy", [1]),
        ("a[1].npy", [2]),
        ("b*/x.npy", [4]),
        ("c*.npy", [6]),
        ("b?/x.npy", [4, 5]),
    ]:
        location = f"{bucket.url if bucket else tmp_path}/{shards}"
        assert numbers(location, engine=engine()) == wanted, shards
