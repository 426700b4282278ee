import gc
import os
import time

import numpy
import pytest
import torch
from files import assert_same, write
from servers import engine

import headrace

SPECS = {f"t{number:02}": ("F32", [250, 1000]) for number in reversed(range(30))}
SPECS |= {"large": ("F16", [4000, 1000]), "empty": ("I64", [0]), "scalar": ("U8", [])}


@pytest.mark.parametrize("read_ahead", [0, 3_500_000, "1GB"])
def test_it_gives_what_load_does(path, device, read_ahead):
    write(path, SPECS, {"a": "b"})
    for given in ({}, {"names": "t1*", "dtype": torch.float64, "slices": {"t10": slice(5, 9)}}):
        tensors = headrace.iter_tensors(path, device, read_ahead=read_ahead, **given)
        pairs, wanted = list(tensors), headrace.load(path, "cpu", **given)
        assert [name for name, _ in pairs] == list(wanted)
        assert {str(each.device) for _, each in pairs} == {device}
        assert_same({name: each.cpu() for name, each in pairs}, wanted)
        assert (tensors.report.bytes, tensors.metadata) == (wanted.report.bytes, {"a": "b"})


@pytest.mark.parametrize("framework", ["np", "jax"])
def test_other_frameworks_and_urls(model, framework):
    tensors = dict(
        headrace.iter_tensors(model.url, "cpu", framework=framework, names="rows", engine=engine())
    )
    assert numpy.asarray(tensors["rows"]).tobytes() == model.tensors["rows"].numpy().tobytes()


def test_it_reads_ahead_within_its_bound_and_frees_that(path, device):
    gc.collect()
    before = torch.cuda.memory_allocated()
    tensors = headrace.iter_tensors(write(path, SPECS), device, names="t*", read_ahead="4MB")
    for taken in range(1, 20):
        next(tensors)
        deadline = time.monotonic() + 30
        while tensors.report.bytes < (taken + 3) * 10**6:
            assert time.monotonic() < deadline, "it does not read ahead"
        assert tensors.report.bytes <= (taken + 4) * 10**6
        assert torch.cuda.memory_allocated() - before < 4.1e6
    tensors.close()
    assert torch.cuda.memory_allocated() == before
    assert list(tensors) == []


def test_damage_ends_it(path):
    headrace.save({name: torch.ones(50_000) for name in "abc"}, path)
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    tensors = headrace.iter_tensors(path, "cpu", read_ahead=0)
    assert [next(tensors)[0], next(tensors)[0]] == ["a", "b"]
    with pytest.raises(headrace.ChecksumError, match="tensor 'c' is damaged"):
        next(tensors)
    assert list(tensors) == []


def test_damage_in_a_tensor_read_ahead_is_raised_at_that_tensor(path):
    headrace.save({name: torch.ones(50_000) for name in "abc"}, path)
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    tensors = headrace.iter_tensors(path, "cpu")
    assert [next(tensors)[0], next(tensors)[0]] == ["a", "b"]
    with pytest.raises(headrace.ChecksumError, match="tensor 'c' is damaged"):
        next(tensors)


def test_taking_a_tensor_examines_only_its_own_shard(tmp_path):
    """Examining every shard for each tensor would be quadratic."""
    headrace.save({name: torch.ones(4) for name in "abc"}, tmp_path, max_shard_size=1)
    tensors = headrace.iter_tensors(tmp_path, "cpu")
    assert next(tensors)[0] == "a"
    os.utime(max(tmp_path.glob("*.safetensors")), ns=(0, 0))
    assert next(tensors)[0] == "b"
    with pytest.raises(headrace.StorageError, match="was changed"):
        next(tensors)
