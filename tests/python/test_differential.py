"""Headrace against the safetensors package, on generated files."""

import json

import numpy
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch
from files import BITS, WHOLE_BYTE_DTYPES, assert_same, framed, layout, specs, write
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace

NUMPY_DTYPES = [name for name in WHOLE_BYTE_DTYPES if not name.startswith(("F8", "BF"))]


@given(specs(WHOLE_BYTE_DTYPES), st.sampled_from([None, "cached", "mapped"]))
def test_torch_tensors_are_equal(path, device, tensors, route):
    write(path, tensors)
    loaded = headrace.load(path, device, require=route)
    assert_same(loaded, safetensors.torch.load_file(path))
    for tensor in loaded.values():
        assert str(tensor.device) == device
        assert tensor.data_ptr() % 64 == 0
    assert sum(loaded.report.routes.values()) == sum(t.nbytes for t in loaded.values())


@given(specs(NUMPY_DTYPES), st.dictionaries(st.text(), st.text(), max_size=3))
def test_numpy_arrays_names_and_metadata_are_equal(path, tensors, metadata):
    write(path, tensors, metadata)
    assert_same(headrace.numpy.load_file(path), safetensors.numpy.load_file(path))
    with headrace.safe_open(path, "np") as ours, safetensors.safe_open(path, "np") as theirs:
        assert ours.keys() == theirs.keys()
        assert ours.metadata() == theirs.metadata()
        assert_same(ours.get_tensors(), theirs.get_tensors())


def test_packed_fp4_is_equal(path, device):
    write(path, {"odd": ("U8", [3]), "fp4": ("F4", [3, 8])})
    loaded, wanted = headrace.load(path, device)["fp4"], safetensors.torch.load_file(path)["fp4"]
    assert (loaded.dtype, loaded.shape) == (wanted.dtype, wanted.shape)
    assert torch.equal(loaded.view(torch.uint8).cpu(), wanted.view(torch.uint8))


bounds = st.none() | st.integers(-8, 8)
index_parts = st.one_of(
    st.builds(slice, bounds, bounds, st.none() | st.integers(1, 4)),
    st.integers(-6, 6),
    st.sampled_from([Ellipsis, None, [0, 0], True]),
)


@settings(max_examples=400)
@given(
    st.lists(st.integers(1, 7), max_size=4),
    index_parts | st.lists(index_parts, max_size=4).filter(lambda p: p.count(...) < 2).map(tuple),
)
def test_get_slice_is_equal(path, device, shape, index):
    write(path, {"pad": ("U8", [1]), "w": ("I32", shape)})
    with (
        headrace.safe_open(path, "pt", device) as ours,
        safetensors.safe_open(path, "pt") as theirs,
    ):
        lazy, reference = ours.get_slice("w"), theirs.get_slice("w")
        assert (lazy.get_shape(), lazy.get_dtype()) == (
            reference.get_shape(),
            reference.get_dtype(),
        )
        try:
            wanted = reference[index]
        except (IndexError, safetensors.SafetensorError):
            with pytest.raises(IndexError):
                lazy[index]
        else:
            assert_same({"w": lazy[index]}, {"w": wanted})


def test_a_numpy_element_is_an_array(path):
    write(path, {"w": ("F32", [3, 4])})
    with headrace.safe_open(path, "np") as ours, safetensors.safe_open(path, "np") as theirs:
        element = ours.get_slice("w")[numpy.int64(1), -1]
        assert isinstance(element, numpy.ndarray)
        assert_same({"w": element}, {"w": theirs.get_slice("w")[1, -1]})


def verdict(library, path):
    try:
        with library.safe_open(path, "np") as file:
            lazy = {name: file.get_slice(name) for name in file.offset_keys()}
            return file.metadata(), {n: (t.get_dtype(), t.get_shape()) for n, t in lazy.items()}
    except library.SafetensorError:
        return "rejected"


def assert_same_verdict(path, content):
    path.write_bytes(content)
    assert verdict(headrace, path) == verdict(safetensors, path)


json_values = st.recursive(
    st.sampled_from([None, True, 0, 1, 2, 4, -1, 1.0, 2**32, 2**63, 2**64 - 1, 2**64, "", *BITS]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["F32", "k"]), inner)
    ),
    max_leaves=4,
)


@settings(max_examples=1000)
@given(specs(list(BITS)), st.data())
def test_verdicts_on_edited_values_are_equal(path, tensors, data):
    header, content = layout(tensors)
    holder = data.draw(st.sampled_from([header, *header.values()]))
    key = data.draw(st.sampled_from([*holder, "__metadata__", "extra"]))
    if isinstance(holder.get(key), list) and holder[key] and data.draw(st.booleans()):
        holder, key = holder[key], -1
    holder[key] = data.draw(json_values)
    assert_same_verdict(path, framed(header, content))


@settings(max_examples=1500)
@given(
    st.integers(0, 200), st.integers(0, 3), st.text('{}[]",:\\u0123456789eE-. \n\0é', max_size=3)
)
def test_verdicts_on_edited_text_are_equal(path, at, cut, inserted):
    header, content = layout({"a": ("F32", [2, 0]), "b": ("U8", [10])})
    text = json.dumps({"__metadata__": {"k": "v"}, **header}).encode()
    at %= len(text) + 1
    assert_same_verdict(path, framed(text[:at] + inserted.encode() + text[at + cut :], content))


ENTRY = b'"dtype":"U8","shape":[1],"data_offsets":[0,1]'


@pytest.mark.parametrize(
    "text",
    [
        b' \n{"a":{%s}}\t ',
        b'{"a":{%s}}\0',
        b'\xef\xbb\xbf{"a":{%s}}',
        b'{"a":{%s}}x',
        b'{"\xff":{%s}}',
        b'{"\\ud800":{%s}}',
        b'{"\\u0000":{%s}}',
        b'{"a":{"dtype":"I8","shape":[1],"data_offsets":[0,1]},"a":{%s}}',
        b'{"a":{%s,"shape":[1]}}',
        b'{"a":{%s,"x":1e999}}',
        b'{"a":{%s,"x":' + b"[" * 125 + b"]" * 125 + b"}}",
        b'{"a":{%s,"x":' + b"[" * 126 + b"]" * 126 + b"}}",
        b'{"a":{%s},"b":["U8",[0],[1,1]]}',
        b'{"a":{%s},"b":{"dtype":"U8","shape":[-0],"data_offsets":[1,1]}}',
        b'{"a":{%s},"b":{"dtype":"U8","shape":[0,18446744073709551615],"data_offsets":[0,0]}}',
        b'{"__metadata__":null,"a":{%s}}',
        b'{"__metadata__":{},"a":{%s},"__metadata__":{}}',
    ],
)
@pytest.mark.parametrize("data", [b"", b"x", b"xy"])
def test_verdicts_on_odd_headers_are_equal(path, text, data):
    assert_same_verdict(path, framed(text % ENTRY, data))
