"""Makes a library find "model.safetensors" in a folder that has only "model.safetensors.hrpack".

The modules that look for weights get an `os` of their own. The program's `os` does not change.
"""

import contextvars
import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .. import _native

#: Set by `from_pretrained`. Says whether a path that does not exist stands for a file at a URL.
other_files: contextvars.ContextVar[Callable[[str], bool] | None] = contextvars.ContextVar(
    "other_files", default=None
)


def packed_file(path: Any) -> str | None:
    """The packed file that the path names or stands for, if there is one."""
    if not isinstance(path, str | os.PathLike):
        return None
    name = os.fsdecode(path)
    if not os.path.exists(name):
        name += _native.PACKED_EXTENSION
    return name if os.path.isfile(name) and _native.is_packed_file(os.fsencode(name)) else None


def rivals_of(path: str) -> list[str]:
    """The files that a library loads when this safetensors file is missing. A packed file must not
    hide those, since they may hold newer weights."""
    folder, name = os.path.split(path)
    stem, dot, variant = name.removesuffix(".safetensors").partition(".")
    names = [f"{stem}.safetensors.index{dot}{variant}.json"]
    if other_files.get() is None:  # `from_pretrained`, like `load`, prefers packed files to pickles
        stem = "pytorch_model" if stem == "model" else stem
        names += [f"{stem}{dot}{variant}.bin", f"{stem}.bin.index{dot}{variant}.json"]
    return [os.path.join(folder, name) for name in names]


class _ModuleWith(ModuleType):
    """A module with some attributes replaced."""

    def __init__(self, module: ModuleType, **replaced: object) -> None:
        super().__init__(module.__name__)
        vars(self).update(replaced, __getattr__=functools.partial(getattr, module))


def _or_stands_in(exists: Callable[[Any], bool]) -> Callable[[Any], bool]:
    def test(path: Any) -> bool:
        if exists(path):
            return True
        if not isinstance(path, str | os.PathLike):
            return False
        name, is_other_file = os.fsdecode(path), other_files.get()
        if name.endswith(".safetensors") and packed_file(name) is not None:
            return not any(map(exists, rivals_of(name)))
        return is_other_file is not None and is_other_file(name)

    return test


def os_with_packed_files(original: ModuleType) -> ModuleType:
    tests = {name: _or_stands_in(getattr(original.path, name)) for name in ("exists", "isfile")}
    return _ModuleWith(original, path=_ModuleWith(original.path, **tests))
