"""Safetensors files as bytes, headrace.flax, and the low-level names of safetensors."""

import json
import os

import files
import hypothesis
import jax.numpy as jnp
import numpy
import pytest
import safetensors
import safetensors.flax
import safetensors.numpy
import safetensors.torch
import torch

import headrace
import headrace.flax
import headrace.numpy
import headrace.torch

MAKERS = {"torch": torch.tensor, "numpy": numpy.array, "flax": jnp.array}


@pytest.mark.parametrize("module", MAKERS)
def test_either_library_reads_what_the_other_wrote(module, path):
    ours, theirs, make = getattr(headrace, module), getattr(safetensors, module), MAKERS[module]
    values = {"matrix": [[1.5, -2.0], [3.0, 4.0]], "flags": [True, False], "one": 0.5, "none": [[]]}
    tensors = {name: make(value) for name, value in values.items()}
    ours.save_file(tensors, path, {"note": "é"})
    data = ours.save(tensors, {"note": "é"})
    assert (type(data), data) == (bytes, path.read_bytes())
    for loaded in (theirs.load(data), ours.load(theirs.save({**tensors})), ours.load_file(path)):
        assert type(loaded) is dict
        assert {name: each.tolist() for name, each in loaded.items()} == values
        assert all(type(each) is type(tensors[name]) for name, each in loaded.items())
        assert all(each.dtype == tensors[name].dtype for name, each in loaded.items())
    assert ours.load(ours.save({})) == {}


@hypothesis.given(specs=files.specs(files.WHOLE_BYTE_DTYPES))
@hypothesis.settings(max_examples=20)
def test_bytes_load_as_their_file_does(specs, path):
    files.write(path, specs)
    files.assert_same(headrace.torch.load(path.read_bytes()), headrace.torch.load_file(path))


def test_large_strided_and_tied_tensors_are_saved_from_any_device(device):
    matrix = torch.randn(3000, 1001, device=device)
    tensors = {"matrix": matrix, "tied": matrix, "columns": matrix.t()[::3], "host": torch.ones(3)}
    data = headrace.torch.save(tensors)
    wanted = {name: each.cpu().contiguous() for name, each in tensors.items()}
    files.assert_same(safetensors.torch.load(data), wanted)
    files.assert_same(headrace.torch.load(data), wanted)


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_loaded_tensors_own_their_memory(kind):
    saved = headrace.numpy.save({"w": numpy.arange(3)})
    headrace.numpy.load(data := kind(saved))["w"][:] = 7
    assert headrace.numpy.load(data)["w"].tolist() == [0, 1, 2]


def test_damaged_and_truncated_bytes_are_refused():
    data = headrace.numpy.save({"weight": numpy.arange(9)})
    for damaged in (data[:-1] + b"\1", data.replace(b"weight", b"height")):
        with pytest.raises(headrace.ChecksumError):
            headrace.numpy.load(damaged)
    for size in (0, 1, 7, 8, 9, 100, 4096, len(data) - 1):
        with pytest.raises(headrace.FormatError):
            headrace.numpy.load(data[:size])


def test_bytes_never_make_a_load_open_a_file(path, monkeypatch):
    headrace.save({"w": numpy.ones(1)}, path)
    monkeypatch.chdir(path.parent)
    index = json.dumps({"weight_map": {"w": path.name}}).encode()
    for data in (index, os.fsencode(path)):
        with pytest.raises(headrace.FormatError):
            headrace.numpy.load(data)
    with pytest.raises(TypeError, match="load_file"):
        headrace.numpy.load(str(path))


def spec_of(library, tensor, **changes):
    dtype = str(tensor.dtype).removeprefix("torch.")
    fields = {"shape": tensor.shape, "data_ptr": tensor.data_ptr(), "data_len": tensor.nbytes}
    return library.TensorSpec(dtype=dtype, **fields | changes)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float4_e2m1fn_x2])
def test_memory_is_serialized_as_safetensors_does_it(dtype, path):
    tensor = torch.arange(24, dtype=torch.uint8).view(2, 3, 4).view(dtype)
    ours, theirs = spec_of(headrace, tensor), spec_of(safetensors, tensor)
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    data = headrace.serialize({"w": ours}, {"a": "b"})
    assert safetensors.deserialize(data) == safetensors.deserialize(
        safetensors.serialize({"w": theirs})
    )
    headrace.serialize_file({"w": ours}, path, {"a": "b"})
    assert path.read_bytes() == data


def test_a_spec_that_does_not_fit_its_memory_is_refused():
    tensor = torch.ones(4)
    for changes in ({"shape": [5]}, {"data_len": 17}, {"data_ptr": 0}, {"shape": [-4, -1]}):
        with pytest.raises(headrace.ArgumentError):
            headrace.serialize({"w": spec_of(headrace, tensor, **changes)})
    with pytest.raises(headrace.SafetensorError, match="no dtype"):
        headrace.TensorSpec(dtype="float3", shape=[], data_ptr=0, data_len=0)
    with pytest.raises(TypeError, match="TensorSpec"):
        headrace.serialize({"w": tensor})


@pytest.mark.parametrize("module", [headrace.torch, safetensors.torch])
def test_the_smaller_names_of_safetensors_torch_agree(module, path):
    layer = torch.nn.Linear(3, 2)
    row = layer.weight[1]
    assert (module.storage_ptr(row), module.storage_size(row)) == (layer.weight.data_ptr(), 24)
    with pytest.raises(RuntimeError, match="meta"):
        module.save({"w": torch.empty(2, device="meta")})
    module.save_model(layer, path, force_contiguous=False)
    layer.weight = torch.nn.Parameter(torch.ones(3, 2).t())
    with pytest.raises(ValueError, match="force_contiguous=True"):
        module.save_model(layer, path, force_contiguous=False)
