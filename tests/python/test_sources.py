"""Shards, indexes and folders, and the accidents that befall them."""

import json
import os
import pickle

import pytest
import safetensors.torch
import torch
from files import assert_same, framed, write, write_sparse

import headrace

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"


def index_text(weight_map):
    return json.dumps({"metadata": {"total_size": 0}, "weight_map": weight_map}, indent=2)


@pytest.fixture
def wanted(tmp_path):
    """Writes two shards and their index."""
    first = write(tmp_path / SHARDS[0], {"a": ("F32", [5, 3]), "b": ("I8", [7])}, {"k": "v"})
    second = write(tmp_path / SHARDS[1], {"c": ("BF16", [4])})
    (tmp_path / INDEX).write_text(index_text({"a": SHARDS[0], "b": SHARDS[0], "c": SHARDS[1]}))
    return safetensors.torch.load_file(first) | safetensors.torch.load_file(second)


def test_every_form_of_source_gives_the_model(tmp_path, wanted):
    for source in (
        tmp_path,
        os.fsencode(tmp_path),
        tmp_path / INDEX,
        [tmp_path / s for s in SHARDS],
    ):
        loaded = headrace.load(source, "cpu")
        assert_same(loaded, wanted)
        assert loaded.metadata == {"k": "v"}
    (tmp_path / INDEX).unlink()
    (tmp_path / f"._{SHARDS[0]}").write_bytes(b"left by macOS")
    assert_same(headrace.load(tmp_path, "cpu"), wanted)


def test_with_an_index_only_the_shards_that_it_names_count(tmp_path, wanted):
    (tmp_path / INDEX).write_text(index_text({"b": SHARDS[0]}))
    (tmp_path / SHARDS[1]).write_bytes(b"broken")
    assert_same(headrace.load(tmp_path, "cpu"), {name: wanted[name] for name in "ab"})


def test_an_index_saved_on_windows_reads_the_same(tmp_path, wanted):
    index = tmp_path / INDEX
    index.write_text(index.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_same(headrace.load(tmp_path, "cpu"), wanted)
    text = index.read_text(encoding="utf-8-sig")
    for lead in ("", "\r\n "):
        index.write_text(lead + text, encoding="utf-16")
        with pytest.raises(headrace.FormatError, match="UTF-16"):
            headrace.load(tmp_path, "cpu")


def test_an_index_under_a_comment_is_told_for_what_it_is(tmp_path, wanted):
    (tmp_path / INDEX).write_text(f"// modifié\n{(tmp_path / INDEX).read_text()}")
    with pytest.raises(headrace.FormatError, match="as an index must"):
        headrace.load(tmp_path, "cpu")


def test_a_hugging_face_cache_is_followed_through_its_links(tmp_path, wanted):
    repository = tmp_path / "models--org--name"
    snapshot = repository / "snapshots/abc"
    for folder in (
        snapshot,
        repository / "snapshots/old",
        repository / "blobs",
        repository / "refs",
    ):
        folder.mkdir(parents=True)
    (repository / "refs/main").write_text("abc")
    for number, name in enumerate([*SHARDS, INDEX]):
        (tmp_path / name).rename(repository / f"blobs/{number}")
        (snapshot / name).symlink_to(f"../../blobs/{number}")
    for source in (repository, snapshot, snapshot / INDEX):
        assert_same(headrace.load(source, "cpu"), wanted)
    (repository / "blobs/1").unlink()
    with pytest.raises(FileNotFoundError, match="is a link to"):
        headrace.load(repository, "cpu")


@pytest.mark.usefixtures("wanted")
@pytest.mark.parametrize("lost", [[SHARDS[1]], [SHARDS[1], INDEX]])
def test_a_missing_shard_is_named(tmp_path, lost):
    for name in lost:
        (tmp_path / name).unlink()
    with pytest.raises(FileNotFoundError, match=SHARDS[1]):
        headrace.load(tmp_path, "cpu")


@pytest.mark.usefixtures("wanted")
@pytest.mark.parametrize(
    ("weight_map", "cause"),
    [
        ({"a": f"../{SHARDS[0]}"}, "outside the index's folder"),
        ({"a": "/model.safetensors"}, "outside the index's folder"),
        ({"a": 1}, "not a string"),
        ([], "weight_map"),
        ({}, "names no tensor"),
    ],
)
def test_a_bad_index_is_named(tmp_path, weight_map, cause):
    (tmp_path / INDEX).write_text(index_text(weight_map))
    with pytest.raises(headrace.FormatError, match=cause):
        headrace.load(tmp_path, "cpu")


def test_a_tensor_in_two_files_is_an_error(tmp_path):
    for name in ("one", "two"):
        write(tmp_path / f"{name}.safetensors", {"w": ("U8", [1])})
    with pytest.raises(headrace.FormatError, match="in both"):
        headrace.load(tmp_path, "cpu")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html>403</html>", "HTML"),
        (pickle.dumps({"w": 1}), "pickle"),
        (b"", "empty"),
        (b"// An index\n{}", "text"),
        (bytes(4096), "zeros"),
        (
            framed({"w": {"dtype": "U8", "shape": [900], "data_offsets": [0, 900]}}, b"x"),
            "899 bytes",
        ),
        ((10**8 + 1).to_bytes(8, "little") + b"{}", "100000000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_accident_is_named_with_its_file(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(headrace.FormatError, match=f"model.safetensors: .*{cause}"):
        headrace.load(path, "cpu")


def test_a_pipe_is_refused_and_not_waited_for(path):
    os.mkfifo(path)
    with pytest.raises(OSError, match="not a regular file"):
        headrace.load(path, "cpu")


def test_a_model_too_big_gives_what_is_needed_and_free(path, device):
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    if device != "cpu":
        total = torch.cuda.mem_get_info()[1]
    with pytest.raises(MemoryError, match=r"[\d.]+ [GT]B is needed and .* is free"):
        headrace.load(write_sparse(path, 2 * total), device)


def test_a_file_name_need_not_be_utf8(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9")
    with pytest.raises(headrace.NotFoundError, match=r"caf\\xe9"):
        headrace.load(path, "cpu")
    assert list(headrace.load(write(path, {"w": ("U8", [1])}), "cpu")) == ["w"]
