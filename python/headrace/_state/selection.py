"""Which tensors of a state the argument `names` of a save leaves out.

`names` chooses within *parts*. The parts of a state are its modules, or, if it has none, its
top-level entries, of which the bare tensors are together one part. A part in which `names` matches
nothing is saved whole, and so is whatever belongs to no part.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from .. import _native
from .._arguments import Names, text_of
from .._errors import ArgumentError
from .adapters import unrepeatable_weights
from .kinds import loaded_type, without_wrappers

#: A buffer that is a matrix of one of these holds quantized weights.
_QUANTIZED = ("torch.int8", "torch.uint8", "torch.int32")


class Unmatched(NamedTuple):
    """A tensor that `names` does not match."""

    tensor: Any
    path: str
    module: str | None  # the path of the module that holds it
    is_own: bool
    node: dict[str, Any]


class Selection:
    """Call `matches` for every tensor of the state, fill `unmatched`, and then call `needed`."""

    def __init__(self, names: Names, state: Any) -> None:
        self.unmatched: list[Unmatched] = []
        self._test = names if callable(names) else None
        several = isinstance(names, Iterable) and not isinstance(names, str | bytes)
        given: Any = () if callable(names) else names if several else [names]
        self._exact = {without_wrappers(text_of(name, "a name")) for name in given}
        self._globs = [name for name in self._exact if set(name) & set("*?[")]
        self._top_keys = set(map(str, state)) if isinstance(state, Mapping) else set()
        self._used_names: set[str] = set()
        self._matched: list[tuple[str, str | None]] = []  # the path and module of each tensor

    def matches(self, path: str, module: str | None) -> bool:
        if self._test:
            found = {path} if self._test(path) else set()
        else:
            key = path.removeprefix(f"{module or ''}.")
            both = {path, key}
            found = self._exact & {*both, f"module.{key}"}  # as DDP names it
            found.update(g for g in self._globs if any(_native.matches_glob(g, n) for n in both))
        if found:
            self._used_names |= found
            self._matched.append((path, module))
        return bool(found)

    def needed(self, modules: list[Any], optimizers: list[Any]) -> list[Unmatched]:
        """The unmatched tensors that are saved all the same, so that training can resume."""
        if (unused := self._exact - self._used_names) or not self._matched:
            which = repr(min(unused)) if unused else "names"
            raise ArgumentError(
                f"no tensor of the state matches {which}; a tensor is named by its path in the "
                "state, such as 'model.layers.0.weight'"
            )

        def part_of(path: str, module: str | None) -> str | None:
            if modules:
                return module
            return "" if path in self._top_keys or "." not in path else path.partition(".")[0]

        chosen = {part_of(*each) for each in self._matched} - {None}
        changing = {key for each in _changing(modules, optimizers) for key in _storages(each)}
        return [
            each
            for each in self.unmatched
            if part_of(each.path, each.module) not in chosen
            or "._extra_state" in f".{each.path}"
            or not changing.isdisjoint(_storages(each.tensor))
        ]


def _changing(modules: list[Any], optimizers: list[Any]) -> Iterator[Any]:
    """The parameters and buffers that training, or the start of it, may change."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            yield from (each for each in group["params"] if each.requires_grad)
    for module in modules:
        yield from unrepeatable_weights(module)
        yield from (b for b in module.buffers() if b.ndim < 2 or str(b.dtype) not in _QUANTIZED)


def _storages(tensor: Any) -> list[Any]:
    """Unlike an address, a storage also identifies an empty shard, so all ranks choose alike."""
    if not isinstance(tensor, loaded_type("torch", "Tensor")):
        return []
    from .._frameworks.torch import is_plain, plain_parts

    return [part.untyped_storage() for part in plain_parts(tensor) if is_plain(part)]
