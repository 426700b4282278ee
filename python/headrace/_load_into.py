from collections.abc import Mapping
from typing import Any

from . import _frameworks, _native
from ._arguments import Names, Slices, Source, Verify, make_request, paths_of, text_of
from ._engine import Engine
from ._errors import ArgumentError, NotFoundError
from ._frameworks.base import HOST, Framework, View, named_stream
from ._report import Report, parse_report


def load_into(
    module_or_dict: Any,
    source: Source,
    *,
    strict: bool = True,
    names: Names | None = None,
    slices: Slices | None = None,
    verify: Verify = "auto",
    require: str | None = None,
    stream: object = None,
    engine: Engine | None = None,
) -> Report:
    """Fills a torch module, or a dict of PyTorch, NumPy or CuPy tensors, in place.

    Targets may be strided, tied, and on any devices. Floating-point tensors are converted to their
    target's dtype. With `strict`, a missing or unexpected name is an error; without, the report
    lists them. Names, shapes and dtypes are checked before any target is written. The other
    arguments are those of `load`.
    """
    paths = paths_of(source)
    request = make_request(
        verify=verify, require=require, engine=engine, names=names, slices=slices
    )
    views: dict[str, View] = {}
    groups: dict[tuple[type[Framework], int], list[Any]] = {}
    for name, target in _targets_of(module_or_dict).items():
        try:
            framework = _frameworks.owning(target)
            view = framework.view(target)
        except ArgumentError as error:
            raise ArgumentError(f"the target {name!r} cannot be filled: {error}") from None
        views[text_of(name, "a target's name")] = view
        groups.setdefault((framework, view.ordinal), []).append(target)

    on_gpus = [framework(ordinal) for framework, ordinal in groups if ordinal != HOST]
    if len(on_gpus) == 1:
        with on_gpus[0].on_stream(stream) as handle:
            request.order_after(handle)
    else:
        # The engine follows one stream, so where there are several the host waits for them.
        for adapter in on_gpus:
            adapter.synchronize()
        if not on_gpus and stream is not None:
            request.order_after(named_stream(stream))

    try:
        return parse_report(_native.load_into(views, paths, request, bool(strict)))
    except (ValueError, NotFoundError):
        groups.clear()  # these come before any target is written
        raise
    finally:
        for (framework, _), targets in groups.items():
            framework.mark_changed(targets)


def _targets_of(module_or_dict: Any) -> Mapping[str, Any]:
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
