"""`load` and `load_into`, with a group, a map of devices, DTensors or meta tensors."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .. import _frameworks, _native
from .._arguments import Source, make_request, paths_of
from .._errors import ArgumentError, MismatchError
from .._frameworks.dtypes import stored_name
from .._frameworks.torch import Torch
from .._load_into import check_modules_behind, targets_of, views_of
from .._module.hooks import has_load_hooks, run_load_hooks
from .._module.prepare import Preparation
from .._progress import current_job
from .._report import Report, merge_reports, report_from
from .._slices import TensorSlice, from_native
from . import plan
from .collectives import Collectives
from .places import DeviceMap, allocate, local_shard
from .relay import Relay, Target


@dataclasses.dataclass
class _RankLoad:
    """One rank's source, the slices that it wants, and the tensors that they fill."""

    source: _native.ModelReader
    slices: list[TensorSlice]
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
    def prepare(collectives: Collectives, streams: contextlib.ExitStack) -> _RankLoad:
        if _frameworks.named(framework) is not Torch:
            raise ArgumentError("a group or a map of devices needs framework='pt'")
        devices = DeviceMap(device)
        collectives.gpu = devices.first_gpu()
        request = make_request(**asked)
        if dtype is not None:
            request.convert_to(stored_name(dtype))
        opened = _native.ModelReader(paths_of(source), request)
        slices = from_native(opened.select(request))
        adapters = devices.place([each.name for each in slices])
        _switch_stream(streams, {each.ordinal for each in adapters}, stream)
        tensors = {each.name: allocate(on, each) for on, each in zip(adapters, slices, strict=True)}
        return _RankLoad(opened, slices, tensors)

    rank_load, report = _run(Collectives(group), prepare, stream)
    return dict(sorted(rank_load.tensors.items())), rank_load.source.metadata(), report


def load_into(
    module_or_dict: Any,
    source: Source,
    strict: bool,
    device: object,
    group: Any,
    stream: object,
    **asked: Any,
) -> Report:
    def prepare(collectives: Collectives, streams: contextlib.ExitStack) -> _RankLoad:
        targets = dict(targets_of(module_or_dict))
        for name, target in targets.items():
            if not isinstance(target, torch.Tensor):
                raise ArgumentError(f"the target {name!r} must be PyTorch's, as the load is")
            collectives.gpu = collectives.gpu or (target.device if target.is_cuda else None)
        if device is not None and any(target.is_meta for target in targets.values()):
            collectives.gpu = collectives.gpu or DeviceMap(device).first_gpu()
        if isinstance(asked["names"], Iterator):  # two requests take them
            asked["names"] = list(asked["names"])
        opened = _native.ModelReader(paths_of(source), make_request(**asked))
        slices = dict(asked["slices"] or {})
        shapes = {name: shape for name, _, shape in opened.tensors()}
        if isinstance(module_or_dict, Mapping):
            check_modules_behind(targets, lambda: shapes)
        else:
            selected = {name for name, _, _ in opened.select(make_request(**asked), True)}
            preparation = changes.enter_context(Preparation(module_or_dict))
            targets = preparation.complete(targets, shapes, selected, device, stream)
            for name, target in targets.items():
                collectives.gpu = collectives.gpu or (target.device if target.is_cuda else None)
                if target.is_meta and name not in selected:
                    targets[name] = torch.empty(0, device="cpu")  # it only counts as missing
        filled = {id(target) for name, target in targets.items() if name in shapes}
        # A rank's shard of a tied DTensor may be empty, and then has no memory to show the tie.
        targets = {k: v for k, v in targets.items() if k in shapes or id(v) not in filled}
        for name in [name for name, target in targets.items() if _frameworks.is_dtensor(target)]:
            if name in slices:
                raise ArgumentError(f"the target {name!r} is a DTensor, which has its own slice")
            targets[name], shard = local_shard(name, targets[name], shapes.get(name))
            slices |= {name: shard} if name in shapes else {}
        views, _ = views_of(targets)
        asked["slices"] = slices
        matched, missing, unexpected = opened.match(views, make_request(**asked), bool(strict))
        _switch_stream(streams, {view.ordinal for view in views.values()}, stream)
        return _RankLoad(opened, from_native(matched), targets, missing, unexpected)

    with contextlib.ExitStack() as changes:
        rank_load, report = _run(Collectives(group), prepare, stream)
    if not isinstance(module_or_dict, Mapping) and has_load_hooks(module_or_dict):
        run_load_hooks(module_or_dict, [each.name for each in rank_load.slices])
    return report


def _switch_stream(streams: contextlib.ExitStack, ordinals: set[int], stream: object) -> None:
    gpus = [ordinal for ordinal in ordinals if ordinal >= 0]
    if len(gpus) > 1 and stream is not None:
        raise ArgumentError(f"a stream belongs to one GPU, but the tensors are on {len(gpus)}")
    for ordinal in gpus:
        streams.enter_context(Torch(ordinal).on_stream(stream))


def _run(
    collectives: Collectives,
    prepare: Callable[[Collectives, contextlib.ExitStack], _RankLoad],
    stream: object,
) -> tuple[_RankLoad, Report]:
    with contextlib.ExitStack() as streams:
        own = None
        with collectives.attempt():
            rank_load = prepare(collectives, streams)
            own = rank_load.source.fingerprint() if collectives.size > 1 else 0, rank_load.slices
        fingerprints, wanted_by_rank = zip(*collectives.gather(own), strict=True)
        if len(set(fingerprints)) > 1:
            others = [rank for rank, each in enumerate(fingerprints) if each != fingerprints[0]]
            raise MismatchError(
                f"the group's ranks {others} have another source than its rank 0; all must load "
                "the same files, and at the same paths unless those have checksums"
            )
        Torch.mark_changed([rank_load.tensors[each.name] for each in rank_load.slices])
        targets = {
            name: Target(rank_load.tensors[name].detach(), box) for name, _, box in rank_load.slices
        }
        relay = Relay(rank_load.source, targets, collectives, stream)
        current_job().follow(rank_load.source, rank_load.slices, lambda: relay.relayed_bytes)
        names = [name for name, _, _ in rank_load.source.tensors()]
        # One rank starts all at once, so that its devices fill in parallel.
        round_bytes = plan.ROUND_BYTES if collectives.size > 1 else sys.maxsize
        relay.run(plan.rounds(wanted_by_rank, names, round_bytes))
    return rank_load, _report(rank_load, relay)


def _report(rank_load: _RankLoad, relay: Relay) -> Report:
    # Reads that this rank keeps only a slice of count as relayed, not by their own routes. They add
    # their bytes from storage and their reasons, and ran during the same time as the others.
    sliced = dataclasses.replace(
        report_from(relay.sliced_reads.report()),
        bytes=0,
        routes={},
        decoded={},
        seconds=0.0,
        cpu_seconds=0.0,
        verified=True,
    )
    report = merge_reports([report_from(rank_load.source.report()), sliced])
    devices = {str(rank_load.tensors[each.name].device) for each in rank_load.slices}
    return dataclasses.replace(
        report,
        bytes=report.bytes + relay.relayed_bytes,
        routes=report.routes | ({"relayed": relay.relayed_bytes} if relay.relayed_bytes else {}),
        device=",".join(sorted(devices)),
        missing=rank_load.missing,
        unexpected=rank_load.unexpected,
    )
