"""A name on the hub downloads the files that a load of the repository's folder reads."""

import json
import pathlib

import pytest
from files import write
from servers import SECOND, when

import headrace
from headrace import _hub

INDEX = "model.safetensors.index.json"
#: A repository's files, with the shards of each index; and those that are downloaded.
LAYOUTS = {
    "any shard name": (
        {INDEX: ["layers-0.safetensors", "more/1.safetensors"], "consolidated.safetensors": []},
        {INDEX, "layers-0.safetensors", "more/1.safetensors"},
    ),
    "variants": (
        {"model.safetensors": [], "model.fp16.safetensors": []},
        {"model.safetensors"},
    ),
    "whole and sharded": (
        {"model.safetensors": [], INDEX: ["model-1.safetensors"]},
        {"model.safetensors"},
    ),
    "another name": (
        {"consolidated.safetensors": [], "original/other.safetensors": []},
        {"consolidated.safetensors"},
    ),
    "another index": (
        {"consolidated.safetensors.index.json": ["a.safetensors"], "b.safetensors": []},
        {"consolidated.safetensors.index.json", "a.safetensors"},
    ),
}


@pytest.fixture
def download(hub, tmp_path):
    hub.links_to = hub.url
    options = {"endpoint": hub.url, "cache_dir": tmp_path / "cache", "token": "hush-hush"}
    return lambda **more: pathlib.Path(_hub.locate("org/repo", revision=SECOND, **options, **more))


def publish(folder, files):
    for name, shards in files.items():
        for file in shards or [name]:
            write(folder / file, {file: ("U8", [3])})
        if shards:
            (folder / name).write_text(json.dumps({"weight_map": {each: each for each in shards}}))


def files_in(folder):
    return {str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_file()}


@pytest.mark.parametrize("subfolder", ["", "in[1]"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_files_of_one_model_are_downloaded(web, download, layout, subfolder):
    files, wanted = LAYOUTS[layout]
    publish(original := web.folder / SECOND / subfolder, files)
    folder = download(subfolder=subfolder) / subfolder
    assert files_in(folder) == wanted
    assert list(headrace.load(folder, "cpu")) == list(headrace.load(original, "cpu"))
    assert download(subfolder=subfolder, local_files_only=True) / subfolder == folder


def test_the_config_may_name_the_weights(web, download):
    named = "own/w.safetensors.index.json"
    publish(web.folder / SECOND / "own", {"w.safetensors.index.json": ["a.safetensors"]})
    publish(web.folder / SECOND, {"model.safetensors": []})
    (web.folder / SECOND / "config.json").write_text(json.dumps({"transformers_weights": named}))
    (web.folder / SECOND / "adapter_config.json").write_text("{}")
    assert files_in(download()) == {
        "config.json",
        "adapter_config.json",
        named,
        "own/a.safetensors",
    }


def test_a_missing_shard_and_a_bad_index_are_named(web, download):
    publish(web.folder / SECOND, {INDEX: ["a.safetensors"]})
    (web.folder / SECOND / "a.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"lacks 'a\.safetensors'"):
        download()
    (web.folder / SECOND / "below" / INDEX).write_text('{"weight_map": [1]}')
    with pytest.raises(headrace.FormatError, match="has no weight_map"):
        download(subfolder="below")


@pytest.mark.parametrize("status", [404, 400])
def test_an_index_replaces_the_whole_file_only_if_that_is_absent(hub, web, download, status):
    publish(web.folder / SECOND, {INDEX: ["a.safetensors"]})
    refuse = when(lambda r: r.path.endswith("/model.safetensors"), lambda r: r.answer(status))
    usual = hub.script
    hub.script = lambda request: refuse(request) or usual(request)
    if status == 404:
        assert INDEX in files_in(download())
    else:
        with pytest.raises(FileNotFoundError, match="check your connection"):
            download()
