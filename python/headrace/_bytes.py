"""Safetensors files as `bytes`, and tensors that are given by their address."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from . import _frameworks, _native
from ._arguments import FrameworkName, Path, count_of, make_request, text_of
from ._errors import ArgumentError, WrongTypeError
from ._frameworks.base import HOST, Framework, View
from ._frameworks.dtypes import stored_name
from ._load import load_with
from ._progress import Job
from ._report import report_from, warn_about
from ._save import Sources, make_save_request

_SUBJECT = "(bytes)"


def load(data: bytes, framework: FrameworkName) -> dict[str, Any]:
    """Loads every tensor into new memory, on the device that safetensors would choose."""
    try:
        data = data if isinstance(data, bytes) else memoryview(data).tobytes()
    except TypeError:
        kind = type(data).__name__
        raise WrongTypeError(
            f"the data must be bytes, not {kind}; load_file takes a path"
        ) from None
    request = make_request(verify="auto", require=None, engine=None)
    adapter_class = _frameworks.named(framework)
    adapter = adapter_class(adapter_class.usual_device())
    adapter.prepare(request, None)
    tensors = load_with(_native.open_bytes(data, request).load, request, adapter, None, _SUBJECT)
    warn_about(tensors.report)
    return dict(tensors)


def save(sources: Sources, metadata: Mapping[str, str] | None) -> bytes:
    request = make_save_request(None, metadata)
    sources.order(request, None)
    with Job("save", _SUBJECT) as job:
        data, report = _native.save_bytes(sources.views, request)
    job.finish(report_from(report))
    return data


class TensorSpec:
    """A contiguous tensor in host memory, as safetensors.TensorSpec describes one.

    The caller keeps the memory alive until `serialize` or `serialize_file` returns. The attributes
    `dtype` and `shape` are those of the file, so "float4_e2m1fn_x2" doubles the last dimension.
    """

    def __init__(self, *, dtype: str, shape: Sequence[int], data_ptr: int, data_len: int) -> None:
        self.dtype = stored_name(dtype)
        self.shape = [count_of(size, "a dimension") for size in shape]
        self.data_ptr = count_of(data_ptr, "data_ptr")
        self.data_len = count_of(data_len, "data_len")
        if self.dtype == "F4":
            self.shape[-1:] = [2 * math.prod(self.shape[-1:])]

    def _view(self, name: str) -> View:
        bits, shape = _native.bit_width(self.dtype), self.shape
        if math.prod(shape) * bits != 8 * self.data_len or (self.data_len and not self.data_ptr):
            raise ArgumentError(
                f"{name!r} cannot be saved: {self.data_len} bytes at address {self.data_ptr} are "
                f"not a {self.dtype} tensor of shape {shape}"
            )
        strides = [max(1, math.prod(shape[at + 1 :]) * bits // 8) for at in range(len(shape))]
        return View(self.data_ptr, self.dtype, shape, strides, HOST)


def serialize(
    tensor_dict: Mapping[str, TensorSpec], metadata: Mapping[str, str] | None = None
) -> bytes:
    """The bytes of the file that `serialize_file` would write."""
    return save(_sources_of(tensor_dict), metadata)


def serialize_file(
    tensor_dict: Mapping[str, TensorSpec], filename: Path, metadata: Mapping[str, str] | None = None
) -> None:
    """Like `headrace.save`, for tensors that belong to no framework."""
    warn_about(_sources_of(tensor_dict).save(filename, make_save_request(None, metadata), None))


def _sources_of(specs: Mapping[str, TensorSpec]) -> Sources:
    if not (isinstance(specs, Mapping) and all(isinstance(s, TensorSpec) for s in specs.values())):
        raise WrongTypeError("the tensors must be a dict of headrace.TensorSpec")
    sources = Sources()
    for name, spec in specs.items():
        # Host memory has no stream, so the abstract class is never instantiated.
        sources.add(text_of(name, "a tensor's name"), Framework, spec._view(name), spec)  # type: ignore[type-abstract]
    return sources
