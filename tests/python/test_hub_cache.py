"""What hf:// downloads becomes part of huggingface_hub's cache."""

import json
import os
import pathlib
import resource
import shutil
import subprocess

import numpy
import pytest
import safetensors.torch
import torch
from files import assert_same, write
from huggingface_hub import hf_hub_download, scan_cache_dir
from servers import FIRST, SECOND, MiB, engine, hub_hash

import headrace

FIRST_REQUEST = 65536
WHOLE = f"hf://org/repo@{SECOND}/whole.safetensors"


@pytest.fixture
def cache(hub, web, model):
    """The repository's folder in the hub's cache. The commit SECOND has the model in one file."""
    os.link(model.path, web.folder / SECOND / "whole.safetensors")
    return pathlib.Path(os.environ["HF_HOME"], "hub/models--org--repo")


def load(url="hf://org/repo", device="cpu", **options):
    return headrace.load(url, device, engine=engine(), **options)


def blobs(cache):
    return {each.name for each in cache.glob("blobs/*")}


def published(cache):
    return [each for each in cache.glob("snapshots/**/*") if each.is_symlink()]


def codes(loaded):
    return [reason["code"] for reason in loaded.report.fallbacks]


def test_a_load_fills_the_cache_with_one_download(hub, web, model, cache, device, monkeypatch):
    files = list((web.folder / FIRST).iterdir())
    loaded = load(device=device)
    assert_same(loaded, model.tensors)
    assert list(loaded.report.routes) == ["remote"]
    assert sum(web.counts) == sum(each.stat().st_size for each in files)
    assert blobs(cache) == {hub_hash(each).strip('"') for each in files}

    web.seen.clear()
    assert_same(load(device=device), model.tensors)
    for each in files:
        for offline in (True, False):
            where = {"endpoint": hub.url, "cache_dir": cache.parent, "local_files_only": offline}
            path = hf_hub_download("org/repo", each.name, **where)
            assert pathlib.Path(path).read_bytes() == each.read_bytes()
            assert os.readlink(path).startswith("../../blobs/")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert_same(load(device=device), model.tensors)
    assert {request.method for request in web.seen} <= {"HEAD"}  # which huggingface_hub may send
    scan = scan_cache_dir(cache.parent)
    assert (scan.warnings, [list(repo.refs) for repo in scan.repos]) == ([], [["main"]])


@pytest.mark.parametrize("kind", ["tiny", "long header", "packed"])
def test_a_file_of_any_name_and_form_loads_offline(hub, web, cache, monkeypatch, kind):
    path = web.folder / SECOND / "odd/any.safetensors"
    path.parent.mkdir()
    tensors = {"w": torch.randn(3 if kind == "tiny" else MiB)}
    if kind == "packed":
        headrace.save(tensors, path := path.with_suffix(".hrpack"), codec="ans")
    else:
        safetensors.torch.save_file(tensors, path, {"a": "x" * (1 if kind == "tiny" else 300_000)})
    assert list(load("hf://org/repo@refs/pr/1/odd").report.routes) == ["remote"]
    assert [each.read_bytes() for each in published(cache)] == [path.read_bytes()]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert_same(load("hf://org/repo@refs/pr/1/odd"), tensors)


def test_offline_half_of_a_model_is_an_error(web, cache, monkeypatch):
    write(web.folder / SECOND / "below/y.safetensors", {"y": ("U8", [MiB])})
    url = f"hf://org/repo@{SECOND}/below"
    load(url, names="x")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(FileNotFoundError, match=r"y\.safetensors: HF_HUB_OFFLINE"):
        load(url)


def test_a_partial_read_publishes_nothing_and_is_not_repeated(web, model, cache):
    headrace.safe_open(WHOLE, "pt", "cpu", engine=engine())
    assert not cache.exists()
    load(WHOLE, names="large")
    assert {name.rpartition(".")[2] for name in blobs(cache)} == {"incomplete"}
    assert (published(cache), scan_cache_dir(cache.parent).warnings) == ([], [])
    assert_same(load(WHOLE), model.tensors)
    assert sum(web.counts) <= model.size + 3 * FIRST_REQUEST
    assert blobs(cache) == {hub_hash(model.path).strip('"')}


def test_damage_to_an_incomplete_file_is_not_published(model, cache):
    load(WHOLE, names="rows")
    with max(cache.glob("blobs/*"), key=os.path.getsize).open("r+b") as file:
        file.write(bytes(model.size))
    assert_same(load(WHOLE), model.tensors)
    assert [each.read_bytes() for each in published(cache)] == [model.path.read_bytes()]


def test_a_download_with_another_hash_fails_and_is_not_kept(hub, model, cache):
    hub.hash_of = lambda path: "c" * 64
    with pytest.raises(headrace.ChecksumError, match=r"whole\.safetensors: .* hash that the hub"):
        load(WHOLE)
    assert (blobs(cache), published(cache)) == (set(), [])


@pytest.mark.parametrize("announced", ["", "../../elsewhere"])
def test_a_mirror_that_gives_no_hash_fills_the_cache(hub, model, cache, announced):
    hub.hash_of = lambda path: announced
    load(WHOLE)
    assert blobs(cache) == {hub_hash(model.path).strip('"')}


def test_a_new_commit_downloads_only_the_files_that_changed(hub, web, model, cache):
    load()
    shutil.copytree(web.folder / FIRST, web.folder / SECOND, dirs_exist_ok=True)
    hub.revisions["main"] = SECOND
    web.seen.clear()
    assert_same(load(), model.tensors)
    assert {request.headers["Range"] for request in web.seen} == {"bytes=0-65535"}
    assert (cache / "refs/main").read_text() == SECOND


def test_a_branch_keeps_its_commit_until_the_new_one_has_a_file(hub, cache):
    load()
    hub.revisions["main"] = SECOND
    load("hf://org/repo/whole.safetensors", names="odd")
    assert (cache / "refs/main").read_text() == FIRST


def test_ranks_share_one_download(web, model, cache, command):
    with headrace.safe_open(WHOLE, "pt", "cpu", engine=engine()) as late:
        web.rate, web.latency = 16e6, 0.05
        loaders = [subprocess.Popen([command, "load", WHOLE]) for _ in range(4)]
        assert [loader.wait(120) for loader in loaders] == [0] * 4
        assert_same(late.get_tensors(), model.tensors)
    assert sum(web.counts) <= model.size + 5 * FIRST_REQUEST
    assert [each.read_bytes() for each in published(cache)] == [model.path.read_bytes()]
    assert len(blobs(cache)) == 1


def test_a_cache_that_cannot_be_written_fails_no_load(model, cache, command, monkeypatch):
    load(WHOLE, names="odd")
    done = subprocess.run(
        [command, "load", "--json", WHOLE],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (MiB, MiB)),
        capture_output=True,
        check=True,
    )
    assert "cache_full" in [reason["code"] for reason in json.loads(done.stdout)["fallbacks"]]
    assert not blobs(cache)
    monkeypatch.setenv("HF_HUB_CACHE", str(model.path / "folder"))
    assert_same(loaded := load(), model.tensors)
    assert "cache_unusable" in codes(loaded)


def test_the_nodes_cache_and_a_dataset_leave_the_hubs_cache_alone(web, cache, tmp_path):
    for is_first in (True, False):
        loaded = headrace.load(WHOLE, "cpu", engine=engine(cache_dir=tmp_path / "node"))
        assert ("remote" in loaded.report.routes) == is_first
    numpy.save(web.folder / SECOND / "a.npy", numpy.ones((2, 4), "int32"))
    url = f"hf://datasets/org/repo@{SECOND}/a.npy"
    assert len(list(headrace.Dataset(url, 1, device="cpu", engine=engine()))) == 2
    assert not cache.parent.exists()


def test_variables_in_the_caches_path_are_expanded(cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SCRATCH", str(tmp_path / "scratch"))
    monkeypatch.setenv("TEAM", "red")
    monkeypatch.setenv("HF_HUB_CACHE", "$SCRATCH/${TEAM}_$NOT_SET$")
    load(WHOLE)
    assert published(tmp_path / "scratch/red_$NOT_SET$/models--org--repo")
