"""`load` and `load_into`, with a group, a map of devices, DTensors or meta tensors."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .. import _frameworks, _native
from .._arguments import Source, make_request, paths_of
from .._cutouts import Cutout, from_native
from .._errors import ArgumentError, MismatchError
from .._frameworks.dtypes import stored_name
from .._frameworks.torch import Torch
from .._load_into import targets_of, views_of
from .._module.prepare import Preparation
from .._report import Report, parse_report
from . import plan
from .places import DeviceMap, allocate, local_part
from .relay import Relay, Target
from .team import Team


@dataclasses.dataclass
class _Share:
    """What one rank brings to a load."""

    source: _native.OpenSource
    cutouts: list[Cutout]
    tensors: Mapping[str, torch.Tensor]
    missing: list[str] = dataclasses.field(default_factory=list)
    unexpected: list[str] = dataclasses.field(default_factory=list)


def load(
    source: Source,
    device: object,
    framework: str,
    dtype: object,
    group: Any,
    stream: object,
    **asked: Any,
) -> tuple[dict[str, Any], dict[str, str], Report]:
    def prepare(team: Team, streams: contextlib.ExitStack) -> _Share:
        if _frameworks.named(framework) is not Torch:
            raise ArgumentError("a group or a map of devices needs framework='pt'")
        devices = DeviceMap(device)
        team.gpu = devices.first_gpu()
        request = make_request(**asked)
        if dtype is not None:
            request.convert_to(stored_name(dtype))
        opened = _native.OpenSource(paths_of(source), request)
        cutouts = from_native(opened.select(request))
        adapters = devices.place([cutout.name for cutout in cutouts])
        _switch_stream(streams, {each.ordinal for each in adapters}, stream)
        tensors = {
            each.name: allocate(on, each) for on, each in zip(adapters, cutouts, strict=True)
        }
        return _Share(opened, cutouts, tensors)

    share, report = _run(Team(group), prepare, stream)
    return dict(sorted(share.tensors.items())), share.source.metadata(), report


def load_into(
    module_or_dict: Any,
    source: Source,
    strict: bool,
    device: object,
    group: Any,
    stream: object,
    **asked: Any,
) -> Report:
    def prepare(team: Team, streams: contextlib.ExitStack) -> _Share:
        targets = dict(targets_of(module_or_dict))
        for name, target in targets.items():
            if not isinstance(target, torch.Tensor):
                raise ArgumentError(f"the target {name!r} must be PyTorch's, as the load is")
            team.gpu = team.gpu or (target.device if target.is_cuda else None)
        if isinstance(asked["names"], Iterator):  # two requests take them
            asked["names"] = list(asked["names"])
        opened = _native.OpenSource(paths_of(source), make_request(**asked))
        slices = dict(asked["slices"] or {})
        shapes = {name: shape for name, _, shape in opened.tensors()}
        if not isinstance(module_or_dict, Mapping):
            selected = {name for name, _, _ in opened.select(make_request(**asked))}
            preparation = changes.enter_context(Preparation(module_or_dict))
            targets = preparation.complete(targets, shapes, selected, device, stream)
            for name, target in targets.items():
                team.gpu = team.gpu or (target.device if target.is_cuda else None)
                if target.is_meta and name not in selected:
                    targets[name] = torch.empty(0, device="cpu")  # it only counts as missing
        filled = {id(target) for name, target in targets.items() if name in shapes}
        # A rank's part of a tied DTensor may be empty, and then has no memory to show the tie.
        targets = {k: v for k, v in targets.items() if k in shapes or id(v) not in filled}
        for name in [name for name, target in targets.items() if _frameworks.is_dtensor(target)]:
            if name in slices:
                raise ArgumentError(f"the target {name!r} is a DTensor, which has its own slice")
            targets[name], part = local_part(name, targets[name], shapes.get(name))
            slices |= {name: part} if name in shapes else {}
        views, _ = views_of(targets)
        asked["slices"] = slices
        cutouts, missing, unexpected = opened.match(views, make_request(**asked), bool(strict))
        _switch_stream(streams, {view.ordinal for view in views.values()}, stream)
        return _Share(opened, from_native(cutouts), targets, missing, unexpected)

    with contextlib.ExitStack() as changes:
        return _run(Team(group), prepare, stream)[1]


def _switch_stream(streams: contextlib.ExitStack, ordinals: set[int], stream: object) -> None:
    gpus = [ordinal for ordinal in ordinals if ordinal >= 0]
    if len(gpus) > 1 and stream is not None:
        raise ArgumentError(f"a stream belongs to one GPU, but the tensors are on {len(gpus)}")
    for ordinal in gpus:
        streams.enter_context(Torch(ordinal).on_stream(stream))


def _run(
    team: Team, prepare: Callable[[Team, contextlib.ExitStack], _Share], stream: object
) -> tuple[_Share, Report]:
    with contextlib.ExitStack() as streams:
        own = None
        with team.attempt():
            share = prepare(team, streams)
            own = share.source.fingerprint() if team.size > 1 else 0, share.cutouts
        fingerprints, wants = zip(*team.gather(own), strict=True)
        if len(set(fingerprints)) > 1:
            others = [rank for rank, each in enumerate(fingerprints) if each != fingerprints[0]]
            raise MismatchError(
                f"the group's ranks {others} have another source than its rank 0; all must load "
                "the same files, and at the same paths unless those have checksums"
            )
        Torch.mark_changed([share.tensors[cutout.name] for cutout in share.cutouts])
        targets = {
            name: Target(share.tensors[name].detach(), box) for name, _, box in share.cutouts
        }
        relay = Relay(share.source, targets, team, stream)
        relay.run(_rounds(share, wants))
    return share, _report(share, relay.received)


def _rounds(share: _Share, wants: Any) -> Iterator[list[plan.Parcel]]:
    names = [name for name, _, _ in share.source.tensors()]
    # One rank starts all at once, so that its devices fill side by side.
    return plan.rounds(wants, names, plan.ROUND_BYTES if len(wants) > 1 else sys.maxsize)


def _report(share: _Share, received: int) -> Report:
    """What this rank read for itself is counted to the routes as all that it read was."""
    report = parse_report(share.source.report())
    delivered = sum(cutout.bytes for cutout in share.cutouts)

    def scaled(counts: dict[str, int]) -> dict[str, int]:
        result, before, total = {}, 0, 0
        for key, count in counts.items():
            total += count
            reached = total * (delivered - received) // report.bytes
            result[key], before = reached - before, reached
        return {key: count for key, count in result.items() if count}

    devices = {str(share.tensors[cutout.name].device) for cutout in share.cutouts}
    return dataclasses.replace(
        report,
        bytes=delivered,
        routes=scaled(report.routes) | ({"relayed": received} if received else {}),
        decoded=scaled(report.decoded),
        device=",".join(sorted(devices)),
        missing=share.missing,
        unexpected=share.unexpected,
    )
