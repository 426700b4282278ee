"""Serves `safetensors.torch.save_file`, and so `save_model`, which calls it."""

import errno
import functools
import itertools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from .. import _native
from .._errors import Error
from .._progress import Job
from .._report import report_from
from .._save import Sources, make_save_request
from . import is_enabled, serving


def hook(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def save_file(tensors: Any, filename: Any, metadata: Any = None, **options: Any) -> None:
        if is_enabled():
            reason = "arguments" if options else _try_to_save(tensors, filename, metadata)
            if reason is None:
                return
            _native.count_unserved(reason, _size_if_known(tensors))
        original(tensors, filename, metadata, **options)

    return save_file


def _try_to_save(tensors: Any, filename: Any, metadata: Any) -> str | None:
    """Returns the reason if the file was not saved."""
    start = time.perf_counter()
    if reason := _why_not(tensors, filename, metadata):
        return reason
    try:
        request, sources = make_save_request(None, metadata), Sources.of(tensors)
        sources.order(request, None)
        path = os.fsencode(os.path.join(os.getcwd(), filename))
        with Job("save", filename) as job:
            report = report_from(_native.save_bare(sources.views, path, request))
    except Error as error:
        if _package_would_fail(error):
            raise
        return "error"
    _native.count_served("safetensors", report.bytes, time.perf_counter() - start)
    serving.record(job.finish(report), is_write=True)
    return None


def _package_would_fail(error: Error) -> bool:
    """safetensors 0.8 needs a rename too, and misses it only after writing the whole file."""
    version = tuple(map(int, sys.modules["safetensors"].__version__.split(".")[:2]))
    return isinstance(error, OSError) and error.errno == errno.ENOSYS and version >= (0, 8)


def _why_not(tensors: Any, filename: Any, metadata: Any) -> str | None:
    """Whatever the package would refuse is left to the package, which raises its own error."""
    torch = sys.modules["torch"]
    is_path = isinstance(filename, str | os.PathLike) and isinstance(os.fspath(filename), str)
    is_metadata = metadata is None or (isinstance(metadata, dict) and len(metadata) > 0)
    if not (is_path and is_metadata and isinstance(tensors, dict) and tensors):
        return "arguments"
    # The package replaces a link, where Headrace would write through it.
    if os.path.islink(filename) or (os.path.exists(filename) and not os.path.isfile(filename)):
        return "file"
    if serving.is_traced():
        return "traced"
    spans = []
    for tensor in tensors.values():
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            return "tensor_type"
        if tensor.is_nested or not tensor.is_contiguous():
            return "layout"
        if start := tensor.untyped_storage().data_ptr():
            start += tensor.storage_offset() * tensor.element_size()
            spans.append((start, start + max(1, tensor.nbytes)))
    overlaps = any(one[1] > other[0] for one, other in itertools.pairwise(sorted(spans)))
    return "tensor_type" if overlaps else None


def _size_if_known(tensors: Any) -> int:
    try:
        return serving.size_of(tensors)
    except RuntimeError:  # a sparse tensor has no size
        return 0
