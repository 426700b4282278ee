"""Installs hooks in other libraries' modules, now or when those are imported, and removes them."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeAlias

Undo: TypeAlias = Callable[[], None]
#: Changes a module. The second argument says that other modules may have imported from it already.
Hook: TypeAlias = Callable[[ModuleType, bool], Undo | None]


class Patcher:
    """Applies a table of hooks, by the name of each module. It is also the import system's finder
    for the modules that are not loaded yet."""

    def __init__(self, hooks: Mapping[str, Sequence[Hook]]) -> None:
        self._hooks = hooks
        self._undos: list[Undo] = []

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        for name in [name for name in self._hooks if sys.modules.get(name) is not None]:
            self.apply(name, sys.modules[name], True)

    def uninstall(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        while self._undos:
            self._undos.pop()()

    def apply(self, name: str, module: ModuleType, is_in_use: bool) -> None:
        if self in sys.meta_path:  # another thread may have uninstalled it during an import
            self._undos.extend(
                filter(None, (hook(module, is_in_use) for hook in self._hooks[name]))
            )

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._hooks:
            return None
        later = [
            each
            for each in sys.meta_path[sys.meta_path.index(self) + 1 :]
            if hasattr(each, "find_spec")
        ]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec


def add(attribute: str, value: object, beside: str) -> Hook:
    """A hook that hides a built-in name in a module, if the module has the attribute `beside`."""

    def hook(module: ModuleType, is_in_use: bool) -> Undo | None:
        if beside not in vars(module):
            return None
        setattr(module, attribute, value)
        return lambda: delattr(module, attribute)

    return hook


def replace(attribute: str, make: Callable[[Any], Any]) -> Hook:
    """A hook that replaces a module's attribute by `make(original)`, if the module has it."""

    def hook(module: ModuleType, is_in_use: bool) -> Undo | None:
        names = vars(module)
        if attribute not in names:
            return None
        original = names[attribute]
        replacement = names[attribute] = make(original)
        return lambda: _swap(replacement, original, [names])

    return hook


def replace_everywhere(attribute: str, make: Callable[[Any], Any]) -> Hook:
    """Like `replace`, and also in every module that imported the attribute, under any name."""

    def hook(module: ModuleType, is_in_use: bool) -> Undo:
        original = getattr(module, attribute)
        replacement = make(original)
        _swap(original, replacement, _all_namespaces() if is_in_use else [vars(module)])
        return lambda: _swap(replacement, original, _all_namespaces())

    return hook


def _swap(old: object, new: object, namespaces: Iterable[dict[str, Any]]) -> None:
    for names in namespaces:
        for key, value in names.copy().items():
            if value is old:
                names[key] = new


def _all_namespaces() -> Iterator[dict[str, Any]]:
    """Those of every loaded module, but for the modules that define the hooks."""
    for name, module in list(sys.modules.items()):
        # isinstance and vars would make a lazy module load itself.
        if issubclass(type(module), ModuleType) and not name.startswith(f"{__package__}."):
            yield ModuleType.__getattribute__(module, "__dict__")


class _Loader:
    """Runs a module by its own loader, and then applies the module's hooks."""

    def __init__(self, loader: Any, patcher: Patcher) -> None:
        self._loader, self._patcher = loader, patcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._patcher.apply(name, module, False)
