"""An index that disagrees with its shards."""

import json

import numpy
import pytest

import headrace

INDEX = "model.safetensors.index.json"
#: The names that each shard holds. A tensor's value is its shard's number.
SHARDS = {
    1: ["listed", "first", "second", "unlisted twice"],
    2: ["first", "second", "unlisted twice", "unlisted", "moved"],
}
LISTED = {"listed": 1, "first": 1, "second": 2, "moved": 1, "absent": 2}
WANTED = {"listed": 1, "first": 1, "second": 2, "unlisted twice": 2, "unlisted": 2, "moved": 2}


@pytest.fixture
def folder(web):
    for number, names in SHARDS.items():
        tensors = {name: numpy.full(1, number) for name in names}
        headrace.save(tensors, web.folder / f"{number}.safetensors")
    headrace.save({"stray": numpy.ones(1)}, web.folder / "3.safetensors")
    weight_map = {name: f"{number}.safetensors" for name, number in LISTED.items()}
    (web.folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return web.folder


def values(tensors):
    return {name: tensor.item() for name, tensor in dict(tensors).items()}


def test_every_job_gives_each_stored_tensor_and_the_index_decides_among_shards(
    folder, web, run, tmp_path
):
    assert run("pack", folder / INDEX, tmp_path / "packed").returncode == 0
    for source in (folder, f"{web.url}/{INDEX}", tmp_path / "packed"):
        targets = {name: numpy.zeros(1, int) for name in WANTED}
        assert headrace.load_into(targets, source).verified
        for tensors in (
            targets,
            headrace.load(source, framework="np"),
            headrace.load(source, {"": "cpu"}),
            headrace.iter_tensors(source, framework="np"),
            headrace.safe_open(source, "np").get_tensors(),
        ):
            assert values(tensors) == WANTED
        described = json.loads(run("inspect", source, "--json").stdout)["tensors"]
        assert sorted(each["name"] for each in described) == sorted(WANTED)


def test_a_listed_tensor_that_no_shard_holds_is_an_error_when_it_is_asked_for(folder):
    file = headrace.safe_open(folder, "np")
    for ask in (file.get_tensor, file.get_slice):
        with pytest.raises(headrace.FormatError, match=r"2\.safetensors: lacks tensor 'absent'"):
            ask("absent")
    with pytest.raises(headrace.Error, match="'absent'"):
        headrace.load(folder, "cpu", names="absent")
    targets = {name: numpy.zeros(1, int) for name in [*WANTED, "absent"]}
    with pytest.raises(headrace.MismatchError, match="missing from it: 'absent'"):
        headrace.load_into(targets, folder)
    assert headrace.load_into(targets, folder, strict=False).missing == ["absent"]


def test_verify_checks_the_copies_that_a_load_passes_over(folder, run):
    assert run("verify", folder).returncode == 0
    content = bytearray((folder / "1.safetensors").read_bytes())
    content[-1] ^= 1
    (folder / "1.safetensors").write_bytes(content)
    assert values(headrace.load(folder, "cpu")) == WANTED
    assert "'unlisted twice' is damaged" in run("verify", folder).stderr
