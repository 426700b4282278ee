import functools
import sys
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

from . import _frameworks, _native
from ._arguments import Names, Route, Slices, Source, Verify, make_request, paths_of, text_of
from ._engine import Engine
from ._errors import ArgumentError, ChecksumError, MismatchError, NotFoundError
from ._frameworks import is_dtensor
from ._frameworks.base import Framework, View, order_after_streams
from ._garbage import without_collections
from ._progress import Job
from ._report import Report, report_from, warn_about

Groups = dict[tuple[type[Framework], int], list[Any]]


def load_into(
    module_or_dict: Any,
    source: Source,
    *,
    strict: bool = True,
    device: object = None,
    names: Names | None = None,
    slices: Slices | None = None,
    verify: Verify = "auto",
    require: Route | None = None,
    stream: object = None,
    engine: Engine | None = None,
    group: Any = None,
) -> Report:
    """Fills a torch module, or a dict of PyTorch, NumPy or CuPy tensors, in place.

    Targets may be strided, tied, DTensors, and on any devices. Floating-point tensors are converted
    to their target's dtype. With `strict`, a missing or unexpected name is an error; without, the
    report lists them, but some name must match. Tied targets must get equal tensors. All that is
    checked before any target is written, and checksums afterwards.

    A module's meta tensors get memory on `device`. None means the device of its other parameters,
    or else the current GPU, or else the host. A module's own load hooks run once it is filled. The
    other arguments are those of `load`.
    """
    targets = None if group is not None else targets_of(module_or_dict)
    if targets is None or _depends_on_source(module_or_dict, targets):
        from ._group import jobs

        asked = {"names": names, "slices": slices, "verify": verify, "require": require}
        with Job("load", source) as job:
            report = jobs.load_into(
                module_or_dict, source, strict, device, group, stream, engine=engine, **asked
            )
        return warn_about(job.finish(report))
    paths = paths_of(source)
    request = make_request(
        verify=verify, require=require, engine=engine, names=names, slices=slices
    )
    if isinstance(module_or_dict, Mapping):
        check_modules_behind(
            targets, lambda: {name for name, _, _ in _native.ModelReader(paths, request).tensors()}
        )
    else:
        from ._module.prepare import Preparation

        Preparation(module_or_dict).check_buffers()
    with Job("load", paths) as job:
        report = fill(
            targets,
            request,
            stream,
            lambda views: _native.load_into(views, paths, request, bool(strict)),
        )
    return warn_about(job.finish(report))


def modules_behind(tensors: Iterable[Any], known: Iterable[Any] = ()) -> Iterable[Any]:
    """The uninitialized torch modules, other than those known, whose weights are among these."""
    if "torch" not in sys.modules:
        return ()
    from ._module.owners import uninitialized_owners

    return uninitialized_owners(tensors, known)


def check_modules_behind(targets: Mapping[str, Any], stored: Callable[[], Container[str]]) -> None:
    """Repairs the buffers that `to_empty()` lost, and raises for a loss that cannot be repaired.

    `stored` gives the source's names, and is called only if a tie was lost.
    """
    stored = functools.cache(stored)
    for module in modules_behind(targets.values()):
        from ._module.prepare import Preparation, refuse_unfilled_ties

        refuse_unfilled_ties(module, targets, stored)
        Preparation(module).check_buffers()


def _depends_on_source(module_or_dict: Any, targets: Mapping[str, Any]) -> bool:
    """Whether the source's header must be read to tell which memory is filled."""
    if any(map(is_dtensor, targets.values())):
        return True
    if isinstance(module_or_dict, Mapping):
        return False
    from ._module.hooks import has_load_hooks
    from ._module.prepare import needs_stored_names

    return needs_stored_names(module_or_dict, targets) or has_load_hooks(module_or_dict)


def fill(
    targets: Mapping[str, Any],
    request: _native.Request,
    stream: object,
    job: Callable[[dict[str, View]], _native.Report],
) -> Report:
    """Runs a job that fills the targets, after the work that is queued on their streams."""
    with without_collections():
        views, groups = views_of(targets)
    order_after_streams(request, groups, stream)
    try:
        return report_from(job(views))
    except (ValueError, NotFoundError) as error:
        # These two may come after targets were written, the second for a value that overflowed.
        if not isinstance(error, ChecksumError | MismatchError):
            groups.clear()
        raise
    finally:
        for (framework, _), changed in groups.items():
            framework.mark_changed(changed)


def views_of(targets: Mapping[str, Any]) -> tuple[dict[str, View], Groups]:
    """The memory of each target, and the targets grouped by their framework and device."""
    views: dict[str, View] = {}
    groups: Groups = {}
    for name, target in targets.items():
        try:
            framework = _frameworks.owning(target)
            view = framework.view(target)
        except ArgumentError as error:
            raise ArgumentError(f"the target {name!r} cannot be filled: {error}") from None
        views[text_of(name, "a target's name")] = view
        groups.setdefault((framework, view.ordinal), []).append(target)
    return views, groups


def targets_of(module_or_dict: Any) -> Mapping[str, Any]:
    if isinstance(module_or_dict, Mapping):
        return module_or_dict
    if not hasattr(module_or_dict, "named_parameters"):
        kind = type(module_or_dict).__name__
        raise ArgumentError(f"the targets must be a torch module or a dict of tensors, not {kind}")
    from ._frameworks.torch import module_state

    own, copies = module_state(module_or_dict)
    if copies:
        raise ArgumentError(
            f"the module's state_dict() makes {copies[0]!r} anew, so filling it would change "
            "nothing; use headrace.torch.load_model"
        )
    return own
