"""Conversion on the way in, against PyTorch's own."""

import pytest
import safetensors.torch
import torch
from files import assert_same, write

import headrace

TARGETS = [
    torch.float64,
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
]


def hard_values():
    """Every value of each small type; and wide ones on, above and below every tie."""
    sixteen = torch.arange(-(2**15), 2**15).to(torch.int16)
    eight = torch.arange(256).to(torch.uint8)
    values = {str(t): sixteen.clone().view(t) for t in TARGETS[2:4]}
    values |= {str(t): eight.clone().view(t) for t in [*TARGETS[4:], torch.float8_e8m0fnu]}
    ties = torch.arange(-(2**31), 2**31, 2**12)
    single = torch.cat([ties - 1, ties, ties + 1]).to(torch.int32).view(torch.float32)
    double = ties.to(torch.int32).view(torch.float32).double().view(torch.int64)
    double = torch.cat([double - 1, double, double + 1]).view(torch.float64)
    return values | {"single": single, "double": double}


def pytorch_rounds_twice():
    return torch.tensor(1 + 2**-8 + 2**-40, dtype=torch.float64).bfloat16() == 1


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path, values = tmp_path_factory.mktemp("values") / "values", hard_values()
    safetensors.torch.save_file(values, path)
    return path, values


@pytest.mark.parametrize("dtype", TARGETS, ids=str)
def test_rounds_as_pytorch_does(stored, device, dtype):
    path, values = stored
    loaded = headrace.load(path, device, dtype=dtype)
    for name, value in values.items():
        if name == "double" and dtype.itemsize < 4 and pytorch_rounds_twice():
            value = values["single"]  # on the same side of every tie
        if dtype == torch.float8_e4m3fn and value.dtype != dtype:
            value = value.double().clamp(-448, 448)  # older versions overflow to NaN instead
        actual, wanted = loaded[name].cpu(), value.to(dtype)
        assert actual.dtype == dtype
        nan = wanted.double().isnan()
        assert torch.equal(actual.double().isnan(), nan), name
        assert_same({name: actual.double()[~nan]}, {name: wanted.double()[~nan]})


def test_leaves_other_types_alone(path, device):
    write(path, {"i": ("I64", [9]), "b": ("BOOL", [9]), "c": ("C64", [9]), "u": ("U8", [9])})
    assert_same(headrace.load(path, device, dtype="bfloat16"), safetensors.torch.load_file(path))


@pytest.mark.parametrize("dtype", [torch.int8, "float128", 3])
def test_refuses_other_targets(path, dtype):
    with pytest.raises(headrace.ArgumentError, match="dtype"):
        headrace.load(write(path, {"w": ("F32", [2])}), "cpu", dtype=dtype)
