"""Replacements for the functions of safetensors.torch."""

import collections
import contextlib
import dataclasses
import functools
import json
import sys
from collections.abc import Mapping
from typing import Any

import torch

from . import _bytes, _load, _native, _save
from ._arguments import Path, Source, check_backend, make_request, paths_of
from ._errors import ArgumentError, MismatchError
from ._frameworks.base import HOST, View
from ._frameworks.dtypes import can_fill
from ._frameworks.torch import Torch, editing_prefixes, is_plain, module_state, storage_of
from ._load_into import fill
from ._module.prepare import Preparation
from ._progress import Job
from ._report import merge_reports, report_from, warn_about
from ._slices import SliceReader, TensorSlice, from_native

__all__ = [
    "load",
    "load_file",
    "load_model",
    "save",
    "save_file",
    "save_model",
    "storage_ptr",
    "storage_size",
]


def load(data: bytes) -> dict[str, torch.Tensor]:
    """Loads every tensor from the bytes of a file, to the CPU."""
    return _bytes.load(data, "pt")


def load_file(
    filename: Source, device: object = "cpu", *, backend: str = "mmap"
) -> dict[str, torch.Tensor]:
    """Loads every tensor. `backend` has no effect."""
    check_backend(backend)
    return dict(_load.load(filename, "cpu" if device is None else device))


def load_model(
    model: torch.nn.Module,
    filename: Source,
    strict: bool = True,
    device: object = "cpu",
    *,
    backend: str = "mmap",
) -> tuple[set[str], list[str]]:
    """Loads a module's state, and returns the missing and the unexpected names.

    Tensors that fit are filled in place, wherever they are. Any others are loaded to `device`, as
    all are for a module that has its own way to load. All then pass through `load_state_dict`.
    Meta tensors get memory on `device`. As in `load_into`, some name must match, and tied tensors
    must get equal values.
    """
    check_backend(backend)
    own, copies = module_state(model)
    adapter = Torch("cpu" if device is None else device)
    request = make_request(verify="auto", require=None, engine=None)
    paths = paths_of(filename)
    source = _native.ModelReader(paths, request)
    warn_about(report_from(source.report()))
    stored = {each.name: each for each in from_native(source.select(request, only_readable=True))}
    unreadable = [name for name, _, _ in source.tensors() if name not in stored]
    metadata = functools.cache(source.metadata)
    has_hooks = bool(editing_prefixes(model))
    for name in unreadable:
        if has_hooks or name in own or name in copies:
            source.refuse_unreadable(name)
    # Batch norm layers never report this buffer as missing, but keep its value.
    counters = {name for name in own if name.endswith("num_batches_tracked")}
    with Job("load", paths) as job, Preparation(model) as preparation:
        # A hook may rename any stored tensor to any of the module's.
        selected = own.keys() if has_hooks else stored.keys() | counters
        own = preparation.complete(own, stored, selected, adapter.device, None)
        groups = _tied_groups(own)
        targets = {
            name: tensor
            for name, tensor in ({} if has_hooks else own).items()
            if name in stored and _fits(tensor, stored[name])
        }
        copied = stored.keys() - targets.keys()  # `fill` checks the ties among its own targets
        for name in () if has_hooks else copied & own.keys():
            if f"gguf.tensor_type.{name}" in metadata() and own[name].is_floating_point():
                # Raises the error of `load_into` for a quantized tensor.
                source.match({name: View(0, "F32", [0], [1], HOST)}, request, False)
        tied = {name for group in groups if group & copied for name in group}
        _check_ties(source, {name: own[name] for name in tied & stored.keys()}, stored, request)
        rest = [each for each in stored.values() if each.name not in targets]
        new = _load_new(source, rest, adapter, job)
        report = report_from(source.report())
        if targets:
            filled = fill(targets, request, None, lambda views: source.fill(views, request))
            report = merge_reports([report, filled])
        state = {name: targets[name] if name in targets else new[name] for name in stored}
        try:
            result = model.load_state_dict(state, strict=False)
        except RuntimeError as error:
            raise MismatchError(str(error)) from None

        missing, unexpected = set(result.missing_keys), [*result.unexpected_keys, *unreadable]
        names = {*own, *copies} - counters
        if not strict and names <= missing and (unexpected or not stored) and not targets:
            _refuse_no_match(source, names - stored.keys(), request)
        preparation.release(own, missing)
        repeated = []
        for group in groups:  # one name stands for each
            whole = {name for name in group if _is_whole(own[name])}
            others = (
                group - {min([name for name in whole if name in stored] or whole)}
                if whole
                else set()
            )
            repeated += sorted(others - missing)
            missing -= others
        if strict:
            _check_strictly(model, missing, unexpected)
    job.finish(dataclasses.replace(report, missing=sorted(missing), unexpected=unexpected))
    # As in safetensors, the second name of a tied tensor is unexpected; but it is no error.
    return missing, [] if strict else unexpected + repeated


def save(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None = None) -> bytes:
    """The bytes of the file that `save_file` would write."""
    return _bytes.save(_save.Sources.of(tensors), metadata)


def save_file(
    tensors: Mapping[str, torch.Tensor], filename: Path, metadata: Mapping[str, str] | None = None
) -> None:
    """Saves tensors, which may also be strided or share memory."""
    _save.save(tensors, filename, metadata=metadata)


def save_model(
    model: torch.nn.Module,
    filename: Path,
    metadata: Mapping[str, str] | None = None,
    force_contiguous: bool = True,
) -> None:
    """Saves a module's state. Without `force_contiguous`, a strided tensor is an error.

    Of tied tensors, one that spans their memory is saved, and the metadata maps the others to it.
    """
    state = model.state_dict()
    aliases: dict[str, str] = {}
    for group in _tied_groups({k: v for k, v in state.items() if isinstance(v, torch.Tensor)}):
        if whole := sorted(name for name in group if _is_whole(state[name])):
            aliases |= dict.fromkeys(group - {whole[0]}, whole[0])
    kept = {name: tensor for name, tensor in state.items() if name not in aliases}
    for name, tensor in () if force_contiguous else kept.items():
        if isinstance(tensor, torch.Tensor) and is_plain(tensor) and not tensor.is_contiguous():
            raise ArgumentError(
                f"{name!r} is not contiguous; use save_model(..., force_contiguous=True)"
            )
    _save.save(kept, filename, metadata={**aliases, **(metadata or {})})


def storage_ptr(tensor: torch.Tensor) -> int:
    """The address of the memory that a tensor views."""
    return tensor.untyped_storage().data_ptr()


def storage_size(tensor: torch.Tensor) -> int:
    """The size in bytes of the memory that a tensor views."""
    return tensor.untyped_storage().nbytes()


def _check_ties(
    source: _native.ModelReader,
    tied: Mapping[str, torch.Tensor],
    stored: Mapping[str, TensorSlice],
    request: _native.Request,
) -> None:
    """Raises if `load_state_dict` would copy different values into the memory that these share."""
    views = {}
    for name, tensor in tied.items():
        with contextlib.suppress(ArgumentError):
            if tuple((view := Torch.view(tensor)).shape) == stored[name].shape:
                views[name] = view
    if len(views) > 1:
        source.match(views, request, False)


def _refuse_no_match(
    source: _native.ModelReader, names: set[str], request: _native.Request
) -> None:
    """Raises the error of `load_into`, which names a differing prefix, for names that it lacks."""
    source.match(dict.fromkeys(names, View(0, "U8", [0], [1], HOST)), request, False)


def _check_strictly(model: torch.nn.Module, missing: set[str], unexpected: list[str]) -> None:
    faults = [
        f"\n    {kind} key(s) in state_dict: {', '.join(map(json.dumps, sorted(names)))}"
        for kind, names in (("Missing", missing), ("Unexpected", unexpected))
        if names
    ]
    if faults:
        raise MismatchError(
            f"Error(s) in loading state_dict for {type(model).__name__}:{''.join(faults)}"
        )


def _load_new(
    source: _native.ModelReader, slices: list[TensorSlice], adapter: Torch, job: Job
) -> dict[str, Any]:
    tensors = {}
    job.follow(source, slices)
    with contextlib.closing(SliceReader(source, slices, sys.maxsize, None)) as reader:
        for number, each in enumerate(slices):
            tensors[each.name] = reader.take(number, adapter)
            job.update()
    return tensors


def _fits(tensor: Any, stored: TensorSlice) -> bool:
    try:
        view = Torch.view(tensor)
    except ArgumentError:
        return False
    return can_fill(view.dtype, stored.dtype) and tuple(view.shape) == stored.shape


def _tied_groups(tensors: dict[str, torch.Tensor]) -> list[set[str]]:
    """The names whose tensors share a storage."""
    groups = collections.defaultdict(set)
    for name, tensor in tensors.items():
        groups[storage_of(tensor)].add(name)
    return [group for (_, address), group in groups.items() if address and len(group) > 1]


def _is_whole(tensor: torch.Tensor) -> bool:
    if not is_plain(tensor) or tensor.nbytes != tensor.untyped_storage().nbytes():
        return False
    return all(step or size < 2 for size, step in zip(tensor.shape, tensor.stride(), strict=True))
