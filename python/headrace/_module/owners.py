"""Finds the modules behind a dict of tensors, such as a `state_dict()`.

A tensor has no reference to its module, so this searches the objects that the garbage collector
tracks. That takes tens of milliseconds, so it is done only for tensors that look like a module's
uninitialized weights, and only once for each of them.
"""

import collections
import contextlib
import functools
import gc
import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from .._frameworks.torch import is_plain, storage_of
from .emptied import WATCHED_FLAG, is_marked, modules_with_unset_buffers
from .evidence import is_uninitialized, local_part, may_be_uninitialized

_SAMPLED_TARGETS = 8

_checked: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def uninitialized_owners(targets: Iterable[Any], known: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """The outermost uninitialized modules that have any of the targets for a weight.

    Weights of the `known` modules do not count. Once the caller has come back for the next module,
    the previous one counts as checked, and later calls leave it out.
    """
    tensors = [each for each in targets if isinstance(each, torch.Tensor)]
    tensors = list(itertools.filterfalse(nn.parameter.is_lazy, tensors))
    known = list(known)
    if emptied := modules_with_unset_buffers():
        given = _storages(tensors).keys() - _owned_by(known).keys()
        yield from (each for each in emptied if not given.isdisjoint(_owned_by([each])))
    suspects = [each for each in tensors if may_be_uninitialized(each) and _may_be_weight(each)]
    # Ordinary modules have vectors that were never written in place, such as a norm's ones.
    if suspects and max(map(torch.Tensor.dim, suspects)) < 2 <= max(t.ndim for t in tensors):
        suspects = []
    # Unpickling counts as a write. Reading a GPU's memory takes time, so only a few are read.
    sampled = tensors[:: len(tensors) // _SAMPLED_TARGETS + 1]
    written_once = [each for each in sampled if not each.is_inference() and each._version == 1]
    suspects += [each for each in written_once if _may_be_weight(each) and is_marked(each)]
    if not suspects:
        return
    owned = _owned_by(known)
    wanted = {k: v for k, v in _storages(suspects).items() if k not in owned and v not in _checked}
    if not wanted:
        return
    holders, left = _holders_of(wanted)
    while left:
        module = left.pop()
        if WATCHED_FLAG in vars(module) or is_uninitialized(module):
            yield module
            _checked.update(_storages(module.parameters()).values())
        else:
            left += [holders.pop(id(each)) for each in module.children() if id(each) in holders]
    _checked.update(wanted.values())


def _may_be_weight(tensor: torch.Tensor) -> bool:
    """A state_dict's tensor shares its storage with the module's tensor, but is no view of it."""
    if type(tensor) is not torch.Tensor:  # such as a Parameter or a DTensor
        return True
    is_whole = tensor.layout == torch.strided and tensor._base is None
    return is_whole and _users_of(tensor) > _users_of_unshared()


def _users_of(tensor: torch.Tensor) -> int:
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata))


@functools.cache
def _users_of_unshared() -> int:
    return _users_of(torch.empty(1, device="cpu"))


def _storages(tensors: Iterable[torch.Tensor]) -> dict[object, torch.UntypedStorage]:
    plain = (each for each in map(local_part, tensors) if is_plain(each) and not each.is_meta)
    return {storage_of(each): each.untyped_storage() for each in plain if each.numel()}


def _owned_by(modules: Iterable[nn.Module]) -> dict[object, torch.UntypedStorage]:
    return _storages(each for one in modules for each in (*one.parameters(), *one.buffers()))


def _holders_of(storages: dict[object, Any]) -> tuple[dict[int, nn.Module], list[nn.Module]]:
    """The modules that contain any of these storages, by id; and the outermost ones."""
    parents = collections.defaultdict(list)
    left = []
    for module in _all_modules():
        for child in _members(module, "_modules"):
            parents[id(child)].append(module)
        # Other modules may hold tensors that have no storage, such as fake ones.
        with contextlib.suppress(RuntimeError):
            if not storages.keys().isdisjoint(_storages(_members(module, "_parameters"))):
                left.append(module)
    holders = {}
    while left:
        if id(module := left.pop()) not in holders:
            holders[id(module)] = module
            left += parents[id(module)]
    return holders, [each for key, each in holders.items() if not parents[key]]


def _all_modules() -> list[nn.Module]:
    # No Python code runs here, so no other thread finds that its half-built objects are shared.
    objects = gc.get_objects()
    is_module = map(nn.Module.__subclasscheck__, map(type, objects))
    return list(itertools.compress(objects, is_module))


def _members(module: nn.Module, table: str) -> list[Any]:
    """Runs none of the module's code, since the module may be anyone's, and half built."""
    return [each for each in list(vars(module).get(table, {}).values()) if each is not None]
