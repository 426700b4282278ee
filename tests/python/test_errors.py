"""Headrace's errors in place of those of safetensors."""

import pickle

import numpy
import pytest
import safetensors
import torch

import headrace
from headrace._native import ErrorCause


def test_errors_of_the_replacements_are_caught_as_before_and_as_those_of_safetensors(path):
    headrace.save({"w": numpy.ones(3)}, path)
    file, bad = headrace.safe_open(path, "np"), path.with_name("bad")
    bad.write_bytes(b"not a model")
    for kind, fail in [
        (ValueError, lambda: file.get_tensor("absent")),
        (ValueError, lambda: file.get_slice("absent")),
        (IndexError, lambda: file.get_slice("w")[5]),
        (ValueError, lambda: headrace.safe_open(path, "unknown")),
        (FileNotFoundError, lambda: headrace.numpy.load_file(path.with_name("absent"))),
        (ValueError, lambda: headrace.numpy.save_file({"w": numpy.array(["text"])}, path)),
        (ValueError, lambda: headrace.torch.load_file(bad)),
        (OSError, lambda: headrace.torch.save_file({}, bad / "below")),
        (RuntimeError, lambda: headrace.torch.load_model(torch.nn.Linear(1, 1), path)),
    ]:
        with pytest.raises(safetensors.SafetensorError) as caught:
            fail()
        copy = pickle.loads(pickle.dumps(caught.value))
        assert (type(copy), str(copy)) == (caught.type, str(caught.value))
        assert isinstance(copy, kind)
        assert isinstance(copy, headrace.SafetensorError)


def test_an_error_has_a_typed_cause_that_survives_pickling(path):
    path.write_bytes(b"")
    with pytest.raises(headrace.StorageError) as caught:
        headrace.open(path / "below")
    assert pickle.loads(pickle.dumps(caught.value))._cause is ErrorCause.not_a_folder
    assert headrace.ArgumentError("raised in Python")._cause is ErrorCause.none


def test_safetensors_may_be_imported_later(python):
    script = """
import headrace, safetensors
print(issubclass(headrace.FormatError, safetensors.SafetensorError))
"""
    assert python(script) == "True"


def test_safetensors_need_not_be_installed(python, path):
    script = """
import sys
sys.modules["safetensors"] = None
import headrace
try:
    headrace.safe_open(sys.argv[1], "np")
except headrace.SafetensorError as error:
    print(type(error).__name__)
"""
    assert python(script, path) == "NotFoundError"
