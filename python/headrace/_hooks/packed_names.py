"""Makes a library find "model.safetensors" in a folder that has only "model.safetensors.hrpack"
or "model.hrpack".

The modules that look for weights get an `os` or a `Path` of their own. The program's do not change.
"""

import contextvars
import functools
import os
import pathlib
import re
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TypeAlias

from .. import _native

#: Like `rivals_of`, for one library.
Rivals: TypeAlias = Callable[[str], list[str]]

#: Set by `from_pretrained`. Says whether a path that does not exist stands for a file at a URL.
other_files: contextvars.ContextVar[Callable[[str], bool] | None] = contextvars.ContextVar(
    "other_files", default=None
)


def packed_names_of(name: str) -> list[str]:
    """The names that a file's packed form may have, in order of preference."""
    stems = dict.fromkeys([name, name.removesuffix(".safetensors")])
    return [stem + _native.PACKED_EXTENSION for stem in stems]


def plain_name_of(packed: str) -> str:
    stem = packed.removesuffix(_native.PACKED_EXTENSION).removesuffix(".safetensors")
    return f"{stem}.safetensors"


def packed_file(path: Any) -> str | None:
    """The packed file that the path names or stands for, if there is one."""
    if not isinstance(path, str | os.PathLike):
        return None
    name = os.fsdecode(path)
    name = next(filter(os.path.exists, [name, *packed_names_of(name)]), name)
    return name if os.path.isfile(name) and _native.is_packed_file(os.fsencode(name)) else None


def rivals_of(path: str) -> list[str]:
    """The files that a library loads when this safetensors file is missing. A packed file must not
    hide those, since they may hold newer weights."""
    folder, name = os.path.split(path)
    stem, dot, variant = name.removesuffix(".safetensors").partition(".")
    names = [f"{stem}.safetensors.index{dot}{variant}.json"]
    if other_files.get() is None:  # `from_pretrained`, like `load`, prefers packed files to pickles
        stem = re.sub("^model(?=(_[0-9]+)?$)", "pytorch_model", stem)  # accelerate numbers models
        names += [f"{stem}{dot}{variant}.bin", f"{stem}.bin.index{dot}{variant}.json"]
    return [os.path.join(folder, name) for name in names]


def rivals_in_timm(path: str) -> list[str]:
    folder, name = os.path.split(path)
    stems = {name.removesuffix(".safetensors"), "pytorch_model", "open_clip_pytorch_model"}
    return [os.path.join(folder, stem + end) for stem in stems for end in (".bin", ".pth")]


def no_rivals(path: str) -> list[str]:
    """For a module that looks only for the file that its caller has named."""
    return []


class _ModuleWith(ModuleType):
    """A module with some attributes replaced."""

    def __init__(self, module: ModuleType, **replaced: object) -> None:
        super().__init__(module.__name__)
        vars(self).update(replaced, __getattr__=functools.partial(getattr, module))


def _is_stood_for(path: Any, rivals: Rivals) -> bool:
    """Whether a path that does not exist is to be taken for a file."""
    if not isinstance(path, str | os.PathLike):
        return False
    name, is_other_file = os.fsdecode(path), other_files.get()
    if name.endswith(".safetensors") and packed_file(name) is not None:
        return not any(map(os.path.exists, rivals(name)))
    return is_other_file is not None and is_other_file(name)


def _as_listed(folder: Any, name: Any, rivals: Rivals) -> Any:
    """The plain name of a packed file that stands in. Any other name is returned as it is."""
    if not isinstance(name, str) or not name.endswith(_native.PACKED_EXTENSION):
        return name
    path = os.path.join(folder, plain := plain_name_of(name))
    stands_in = packed_file(path) == os.path.join(folder, name) and _is_stood_for(path, rivals)
    return plain if stands_in else name


def os_with_packed_files(original: ModuleType, rivals: Rivals = rivals_of) -> ModuleType:
    def or_stood_for(exists: Callable[[Any], bool]) -> Callable[[Any], bool]:
        return lambda path: exists(path) or _is_stood_for(path, rivals)

    tests = {name: or_stood_for(getattr(original.path, name)) for name in ("exists", "isfile")}
    return _ModuleWith(original, path=_ModuleWith(original.path, **tests))


def os_that_lists_packed_files(original: ModuleType) -> ModuleType:
    """Only for modules that never remove or upload what they list."""

    def listdir(path: Any = os.curdir) -> list[Any]:
        return [_as_listed(path, name, rivals_of) for name in original.listdir(path)]

    return _ModuleWith(os_with_packed_files(original), listdir=listdir)


def path_with_packed_files(original: type, rivals: Rivals = rivals_of) -> type:
    class TakesAnyPath(type):
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, original)

    class Path(pathlib.PosixPath, metaclass=TakesAnyPath):
        def exists(self, **options: Any) -> bool:
            return super().exists(**options) or _is_stood_for(self, rivals)

        def glob(self, pattern: str, **options: Any) -> Iterator[Any]:  # type: ignore[override]
            yield from super().glob(pattern, **options)
            found: set[Any] = set()
            for each in packed_names_of(str(pattern)):
                found.update(super().glob(each, **options))
            for packed in sorted(found):
                if (name := _as_listed(packed.parent, packed.name, rivals)) != packed.name:
                    yield packed.with_name(name)

        def __reduce__(self) -> Any:
            return original, (os.fspath(self),)

    return Path
