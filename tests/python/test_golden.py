"""What each released format version wrote must open for good. Never write these files again."""

import argparse
import collections
import http
import pathlib
import random
import shutil

import files
import jax
import numpy
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys
from torch.testing._internal.two_tensor import TwoTensor
from training_ranks import succeed

import headrace

VERSIONS = sorted((pathlib.Path(__file__).parent / "golden").glob("v*"))
GROUP_SAMPLES = VERSIONS[0].with_name("run-ranks")


def tensors():
    return {
        "two_blocks": (torch.arange(66_000) % 251).to(torch.uint8),
        "matrix": torch.arange(24.0).view(4, 6),
        "half": torch.tensor([1.5, -2], dtype=torch.bfloat16),
        "empty": torch.empty(0, 2),
    }


def small_tensors():
    return {name: each for name, each in tensors().items() if name != "two_blocks"}


def packed_tensors():
    ramp = torch.arange(40_000) % 251 / 8
    return small_tensors() | {
        "two_frames": ramp.bfloat16(),
        "four_planes": ramp[:3000].clone(),
        "eight_planes": ramp[:1500].double(),
    }


def packed_tensors_and_ids():
    return packed_tensors() | {"ids": torch.arange(5000, dtype=torch.int32) % 300}


def values():
    return [
        [None, True, 2**70, 0.1, float("-inf"), 1j, "é", b"\x00", bytearray(b"a")],
        {1: (2, {3}), "d": collections.deque([frozenset([4])], 2), "p": pathlib.Path("a")},
        [collections.OrderedDict(a=1), collections.Counter("a"), collections.defaultdict(list)],
        [numpy.float16(1), torch.int8, torch.device("cpu"), torch.Size([2])],
        [numpy.arange(2), jax.numpy.asarray(2.0), jax.random.key(3)],
    ]


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def golden(request):
    return request.param


def test_this_version_has_samples(path):
    headrace.save({}, path)
    assert f'"headrace.version":"{len(VERSIONS)}"'.encode() in path.read_bytes()


@pytest.mark.parametrize(
    ("name", "wanted"),
    [("model.safetensors", tensors), ("sharded", small_tensors), ("packed/sharded", small_tensors)]
    + [(f"packed/{codec}.hrpack", packed_tensors) for codec in ("zstd", "lz4")]
    + [("../packed-v2/ans.hrpack", packed_tensors_and_ids)],
)
def test_models(name, wanted, golden, device):
    loaded = headrace.load(golden / name, device, verify=True)
    assert loaded.metadata == {"note": "golden"}
    files.assert_same(loaded, wanted())


@pytest.mark.parametrize("action", ["pack", "unpack"])
def test_gdeflate_is_converted_only_on_request(action, run, tmp_path):
    stored, out = VERSIONS[0] / "packed/gdeflate.hrpack", tmp_path / "out"
    advice = "headrace pack SOURCE OUT --trust-gdeflate"
    with pytest.raises(headrace.Error, match=advice):
        headrace.load(stored, "cpu")
    assert (advice in run(action, stored, out).stderr, out.exists()) == (True, False)
    done = run(action, stored, out, "--trust-gdeflate")
    assert done.returncode == 0, done.stderr
    loaded = headrace.load(out, "cpu", verify=True)
    assert loaded.metadata == {"note": "golden"}
    files.assert_same(loaded, packed_tensors())


def test_a_gdeflate_run_is_not_taken_for_damaged_and_can_be_converted(run, tmp_path):
    folder = shutil.copytree(VERSIONS[0].with_name("run-gdeflate"), tmp_path / "run")
    before = sorted(folder.rglob("*"))
    with pytest.raises(headrace.Error, match="--trust-gdeflate"):
        headrace.Checkpoints(folder).restore({})
    assert sorted(folder.rglob("*")) == before
    done = run("pack", folder, folder, "--trust-gdeflate")
    assert done.returncode == 0, done.stderr
    assert headrace.Checkpoints(folder).restore(state := {}).step == 1
    assert torch.equal(state["w"], torch.arange(4000.0) % 7)


def test_a_run(golden):
    state = {"rng": random.Random(), "layer": torch.nn.Linear(2, 1)}
    assert headrace.Checkpoints(golden / "run").restore(state).step == 7
    files.assert_same(state["tensors"], small_tensors())
    assert repr(state["values"]) == repr(values())
    assert state["rng"].random() == random.Random(5).random()
    assert state["layer"].weight.tolist() == [[3, 3]]


def test_a_run_goes_on_from_its_old_steps(golden, tmp_path):
    run = headrace.Checkpoints(shutil.copytree(golden / "run", tmp_path / "run"), keep=2)
    run.save(8, {}).result()
    assert (run.steps(), run.restore({}).step) == ([7, 8], 8)
    run.save(9, {}).result()
    assert not (tmp_path / "run/step-000000007").exists()


def test_a_run_that_records_its_commit_order(tmp_path):
    """Steps 1, 3 and 2 were committed in that order. The save of step 4 was killed, and a restore
    had marked step 1 as damaged."""
    folder = shutil.copytree(VERSIONS[0].with_name("run-v2"), tmp_path / "run")
    run = headrace.Checkpoints(folder, keep=3)
    with pytest.warns(UserWarning, match="rolled back") as caught:
        assert run.restore(state := {}).step == 2
    assert (state["w"].tolist(), len(caught)) == ([2] * 4, 1)
    run.save(5, {}).result()
    assert sorted(path.name[-1] for path in folder.iterdir()) == list("1235")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_two_ranks(golden):
    state = _load_state_dict_from_keys(storage_reader=headrace.dcp.Reader(golden / "ranks"))
    assert state["nested"] == {"step": 7}
    assert torch.equal(state["matrix"], tensors()["matrix"])


def unusual_values():
    return [
        argparse.Namespace(status=http.HTTPStatus.OK),
        torch.tensor([1 + 2j], dtype=torch.complex128),
        TwoTensor(torch.ones(2), torch.zeros(2)),
    ]


def restore_own_values(folder):
    state = {"rng": random.Random(), "frozen": torch.zeros(1)}
    headrace.Checkpoints(GROUP_SAMPLES / "run", group=dist.group.WORLD).restore(state)
    rank = dist.get_rank()
    assert state["rng"].random() == random.Random(rank).random()
    assert (state["own"].value.tolist(), state["frozen"].tolist()) == ([rank], [0])
    assert torch.equal(state["matrix"], tensors()["matrix"])
    assert repr(state["values"]) == repr(unusual_values())


def test_a_step_of_a_group(device, tmp_path):
    succeed(restore_own_values, 2, tmp_path, device=device)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_unusual_tensors_of_the_dcp_writer_and_of_lightning():
    state = {"t": torch.zeros(1, dtype=torch.complex128)}
    dcp.load(state, storage_reader=headrace.dcp.Reader(GROUP_SAMPLES / "wrapped"))
    assert state["t"].tolist() == [1 + 2j]
    checkpoint = headrace.lightning.CheckpointIO().load_checkpoint(GROUP_SAMPLES / "lightning.ckpt")
    assert repr(checkpoint["values"]) == repr(unusual_values())
