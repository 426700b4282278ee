"""A TensorIndex that Python supplies, compared with NumPy's views of the same bytes."""

import os

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import headrace
from headrace import _native
from headrace._arguments import make_request
from headrace._frameworks.torch import Torch
from headrace._load_into import fill
from headrace._slices import SliceReader, from_native

HEADER = 5  # bytes before the storage, which leave it misaligned
STORAGE = numpy.arange(1 << 20, dtype=numpy.float32)
MATRIX = STORAGE.reshape(1024, 1024)
VIEWS = {
    "dense": MATRIX,
    "tied": MATRIX,
    "transposed": MATRIX.T,
    "rows": MATRIX[100:200],
    "columns": MATRIX[:, 3:900:7],
    "permuted": STORAGE.reshape(16, 32, 64, 32).transpose(2, 0, 3, 1),
    "expanded": numpy.broadcast_to(MATRIX[5, :50, None], (4, 50, 3)),
    "windows": numpy.lib.stride_tricks.sliding_window_view(STORAGE[:3000], 64)[::16],
    "empty": MATRIX[:0].T,
}


@pytest.fixture(scope="module")
def storage_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("supplied") / "storage"
    path.write_bytes(bytes(HEADER) + STORAGE.tobytes())
    return path


def request_for(**options):
    return make_request(**{"verify": "auto", "require": None, "engine": None} | options)


def entry_of(name, view, file=0):
    offset = view.ctypes.data - STORAGE.ctypes.data
    return name, "F32", view.shape, file, HEADER + offset, view.strides


def opened(paths, entries, **options):
    paths = list(map(os.fsencode, paths))
    return _native.ModelReader.from_index(paths, entries, {"k": "v"}, request_for(**options))


def model_of(path, views):
    return opened([path], [entry_of(*each) for each in views.items()])


def load(model, device="cpu", dtype=None, **options):
    request, tensors = request_for(**options), {}
    Torch(device).prepare(request, dtype)
    metadata, _ = model.load(request, tensors)
    assert metadata == {"k": "v"}
    return tensors


def assert_equal(tensors, views):
    assert tensors.keys() == views.keys()
    for name, view in views.items():
        numpy.testing.assert_array_equal(tensors[name].cpu().numpy(), view, name, strict=True)


def test_loads_slices_and_conversion(storage_file, device):
    model = model_of(storage_file, VIEWS)
    assert_equal(load(model, device), VIEWS)
    index = slice(1, None, 2), slice(2, -3)
    sliced = load(model, device, torch.float64, slices=dict.fromkeys(VIEWS, index))
    assert_equal(sliced, {name: view[index].astype("float64") for name, view in VIEWS.items()})


def test_strided_targets_and_reading_ahead(storage_file, device):
    model = model_of(storage_file, VIEWS)
    targets = {
        name: torch.zeros(view.shape[::-1], device=device).permute(*reversed(range(view.ndim)))
        for name, view in VIEWS.items()
    }
    request = request_for()
    fill(targets, request, None, lambda views: model.fill(views, request))
    assert_equal(targets, VIEWS)
    slices, adapter = from_native(model.select(request_for())), Torch(device)
    reader = SliceReader(model, slices, 10 << 20, None)
    assert_equal({each.name: reader.take(at, adapter) for at, each in enumerate(slices)}, VIEWS)


AXES = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 40) | st.just(9000)), max_size=7)


@given(layouts=st.lists(st.tuples(st.integers(0, 50), AXES), min_size=1, max_size=4))
def test_any_strides(storage_file, layouts):
    views = {
        f"t{number}": numpy.lib.stride_tricks.as_strided(
            STORAGE[start:], [size for size, _ in axes], [4 * step for _, step in axes]
        )
        for number, (start, axes) in enumerate(layouts)
    }
    assert_equal(load(model_of(storage_file, views)), views)


def test_several_files(storage_file, path):
    path.write_bytes(bytes(HEADER) + (-STORAGE).tobytes())
    model = opened([storage_file, path], [entry_of("b", MATRIX.T, 1), entry_of("a", MATRIX[3], 0)])
    assert_equal(load(model), {"a": MATRIX[3], "b": -MATRIX.T})


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (("F32", [1 << 20], 0, HEADER + 1, []), "storage: tensor 't' lies outside the file"),
        (("F32", [2, 2], 0, HEADER, [4 << 20, 4]), "lies outside the file: it spans 4194312 bytes"),
        (("F32", [0], 0, 1 << 30, []), "lies outside the file"),
        (("F32", [1 << 62, 4], 0, 0, [0, 0]), "whose size overflows"),
        (("F32", [2, 2], 0, 0, [4]), "one stride for each dimension"),
        (("F4", [2, 2], 0, 0, [1, 1]), "less than a byte"),
        (("F32", [2], 1, 0, []), "is in file number 1"),
    ],
)
def test_a_bad_index_is_an_error(storage_file, entry, message):
    with pytest.raises(headrace.FormatError, match=message):
        opened([storage_file], [("t", *entry)])


def test_it_cannot_be_verified(storage_file):
    with pytest.raises(headrace.FormatError, match="has no checksums"):
        opened([storage_file], [entry_of("t", MATRIX)], verify=True)
