import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from . import _frameworks, _native
from ._arguments import FrameworkName, Names, Route, Slices, Source, Verify, make_request, paths_of
from ._engine import Engine
from ._progress import Job
from ._report import Report, report_from, warn_about


class Tensors(dict[str, Any]):
    """A dict of tensors in name order, with the source's metadata and the load's report.

    It pickles as an OrderedDict of the tensors, so that what torch.save wrote needs no Headrace.
    """

    metadata: dict[str, str]
    report: Report

    def __reduce__(self) -> Any:
        return collections.OrderedDict(self).__reduce__()


Read: TypeAlias = Callable[[_native.Request, Tensors], tuple[dict[str, str], _native.Report]]


@functools.cache
def _register_tensors_class(framework: type[_frameworks.base.Framework]) -> None:
    framework.treat_as_dict(Tensors)


def load(
    source: Source,
    device: object = None,
    *,
    framework: FrameworkName = "pt",
    dtype: object = None,
    names: Names | None = None,
    slices: Slices | None = None,
    verify: Verify = "auto",
    require: Route | None = None,
    stream: object = None,
    engine: Engine | None = None,
    group: Any = None,
) -> Tensors:
    """Loads tensors into new memory, and returns when every byte has been written.

    Args:
        source: A safetensors file, an index, a folder, a checkpoint, or a list of those.
        device: "cpu", "cuda", "cuda:N", N, or the framework's device. None means the current
            GPU, or the host for NumPy. A dict maps names, modules or globs to devices.
        framework: "pt", "np", "cupy" or "jax".
        dtype: Converts floating-point tensors to it, rounding as PyTorch does.
        names: Names or globs, each of which must match; or a predicate on names.
        slices: What to load of each tensor named here, as a slice for each leading dimension.
        verify: "auto" checks checksums where there are any, and True insists on them.
        require: Sends every byte by this route, or fails.
        stream: No byte is written before its queued work ends. None means the current one.
        engine: None means the shared one.
        group: A torch.distributed group, all of whose ranks call this. Each byte is then read once.
    """
    if group is not None or isinstance(device, Mapping):
        from ._group import jobs

        asked = {"names": names, "slices": slices, "verify": verify, "require": require}
        with Job("load", source) as job:
            filled, metadata, report = jobs.load(
                source, device, framework, dtype, group, stream, engine=engine, **asked
            )
        tensors = Tensors(filled)
        tensors.metadata, tensors.report = metadata, warn_about(job.finish(report))
        return tensors
    paths = paths_of(source)
    request = make_request(
        verify=verify, require=require, engine=engine, names=names, slices=slices
    )
    adapter = _frameworks.named(framework)(device)
    adapter.prepare(request, dtype)
    tensors = load_with(functools.partial(_native.load, paths), request, adapter, stream, paths)
    warn_about(tensors.report)
    return tensors


def load_with(
    read: Read,
    request: _native.Request,
    adapter: _frameworks.base.Framework,
    stream: object,
    subject: Source,
) -> Tensors:
    """Runs `read_with` as a job, which shows its progress and is logged."""
    with Job("load", subject) as job:
        tensors = read_with(read, request, adapter, stream)
    job.finish(tensors.report)
    return tensors


def read_with(
    read: Read, request: _native.Request, adapter: _frameworks.base.Framework, stream: object
) -> Tensors:
    """Runs one of the extension's loads, with a request that the adapter has prepared."""
    _register_tensors_class(type(adapter))
    tensors = Tensors()
    with adapter.on_stream(stream) as handle:
        request.order_after(handle)
        tensors.metadata, report = read(request, tensors)
    if not adapter.allocates:
        for name, filled in tensors.items():
            tensors[name] = adapter.adopt(filled)
    tensors.report = report_from(report)
    return tensors
