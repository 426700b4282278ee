"""The values of a distributed checkpoint that are not tensors cannot run code."""

import argparse
import base64
import io
import os
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp

import headrace
from headrace.dcp import Reader, Writer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class LeavesTrace:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


class RawPickles(dcp.DefaultSavePlanner):
    def transform_object(self, item, value):
        return io.BytesIO(pickle.dumps(value, protocol=2))


class OwnLoadPlanner(dcp.DefaultLoadPlanner):
    def load_bytes(self, item, value):
        super().load_bytes(item, value)


def failure_of(state, reader, **options):
    with pytest.raises(dcp.CheckpointException) as caught:
        dcp.load(state, storage_reader=reader, **options)
    return caught.value.failures[0][0]


@pytest.mark.parametrize("saver", [None, RawPickles])
@pytest.mark.parametrize("loader", [dcp.DefaultLoadPlanner, OwnLoadPlanner])
def test_a_value_that_would_run_code_is_refused_before_anything_changes(saver, loader, tmp_path):
    saved = {"value": LeavesTrace(tmp_path / "trace")} | ({} if saver else {"t": torch.ones(2)})
    dcp.save(saved, storage_writer=Writer(tmp_path / "step"), planner=saver and saver())
    state = {"value": 0, "t": torch.zeros(2)}
    error = failure_of(state, Reader(tmp_path / "step"), planner=loader(allow_partial_load=True))
    assert isinstance(error, headrace.FormatError)
    assert "'value'" in str(error)
    assert (state["value"], state["t"].any(), (tmp_path / "trace").exists()) == (0, False, False)


def test_plain_values_load_and_others_need_the_callers_consent(tmp_path):
    plain = {"step": 7, "betas": (0.9, 0.99), "name": "a", "none": None, "dtype": torch.int8}
    saved = plain | {"arguments": argparse.Namespace(lr=0.1)}
    dcp.save(saved, storage_writer=Writer(tmp_path))
    dcp.load(state := dict.fromkeys(plain, 0), storage_reader=Reader(tmp_path))
    assert state == plain
    assert "weights_only=False" in str(failure_of(dict.fromkeys(saved, 0), Reader(tmp_path)))
    dcp.load(state := dict.fromkeys(saved, 0), storage_reader=Reader(tmp_path, weights_only=False))
    assert state == saved
    with torch.serialization.safe_globals([argparse.Namespace]):
        dcp.load(state := dict.fromkeys(saved, 0), storage_reader=Reader(tmp_path))
    assert state == saved
    with pytest.raises(headrace.ArgumentError, match="weights_only"):
        Reader(tmp_path, weights_only=None)


@pytest.mark.parametrize("weights_only", [True, False])
def test_a_model_file_gives_no_values(weights_only, path):
    torch.save(LeavesTrace(path.parent / "trace"), pickled := io.BytesIO())
    metadata = {"dcp.value.step": base64.b64encode(pickled.getvalue()).decode(), "dcp.planner": "{"}
    headrace.save({"t": torch.ones(2)}, path, metadata=metadata)
    for source in (path, path.parent):
        reader = Reader(source, weights_only=weights_only)
        assert "Missing key" in str(failure_of({"step": 0}, reader))
        dcp.load(state := {"t": torch.zeros(2)}, storage_reader=reader)
        assert state["t"].all()
    assert not (path.parent / "trace").exists()


def test_a_value_never_replaces_a_tensor(tmp_path):
    dcp.save({"layer": {"bias": 3}}, storage_writer=Writer(tmp_path))
    state = {"layer": {"bias": (bias := torch.zeros(2))}}
    assert isinstance(failure_of(state, Reader(tmp_path)), headrace.MismatchError)
    assert state["layer"]["bias"] is bias


def test_a_model_file_in_a_checkpoints_folder_does_not_hide_it(tmp_path):
    dcp.save({"t": torch.ones(2), "step": 7}, storage_writer=Writer(tmp_path / "step"))
    headrace.save({"t": torch.zeros(2)}, tmp_path / "other")
    (tmp_path / "other").rename(tmp_path / "step/model.safetensors")
    dcp.load(state := {"t": torch.zeros(2), "step": 0}, storage_reader=Reader(tmp_path / "step"))
    assert (state["t"].tolist(), state["step"]) == ([1, 1], 7)
