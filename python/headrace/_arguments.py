"""Checks the arguments that jobs share, and converts them for the extension."""

import contextlib
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeAlias

from . import _native
from ._engine import Engine
from ._errors import ArgumentError

Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Source: TypeAlias = Path | Iterable[Path]
Names: TypeAlias = str | Iterable[str] | Callable[[str], object]
Slices: TypeAlias = Mapping[str, slice | tuple[slice, ...] | list[slice]]
Verify: TypeAlias = bool | Literal["auto"]
#: A route that a job can require.
Route: TypeAlias = Literal["direct", "staged", "cached", "mapped", "remote"]
FrameworkName: TypeAlias = Literal["pt", "torch", "pytorch", "np", "numpy", "cupy", "jax", "flax"]
Bounds: TypeAlias = tuple[int | None, int | None, int]

_MAX_INT64 = 2**63 - 1


def paths_of(source: Source) -> list[bytes]:
    if hasattr(source, "read") and not isinstance(source, str | os.PathLike):
        raise ArgumentError(
            f"the source must be a path, not an open file ({type(source).__name__}); give the "
            "file's path, or pass the bytes of a safetensors file to headrace.torch.load"
        )
    try:
        paths = [source] if isinstance(source, str | bytes | os.PathLike) else list(source)
        return [os.fsencode(path) for path in paths]
    except (TypeError, UnicodeError) as error:
        raise ArgumentError(f"the source must be a path or a list of paths: {error}") from None


def path_of(path: Path) -> bytes:
    try:
        return os.fsencode(path)
    except (TypeError, UnicodeError) as error:
        raise ArgumentError(f"the path cannot be used: {error}") from None


def absolute_path_of(path: Path) -> bytes:
    """Anything like a URL is left alone, for the engine to check."""
    location = path_of(path)
    is_url = b":/" in location[:7] or b"://" in location
    return location if is_url else os.path.abspath(os.path.expanduser(location))


def count_of(value: Any, what: str) -> int:
    """A float such as 5e9 counts, if it is whole."""
    with contextlib.suppress(TypeError):
        is_whole = isinstance(value, float) and value.is_integer()
        count = int(value) if is_whole else operator.index(value)
        if not isinstance(value, bool) and 0 <= count <= _MAX_INT64:
            return count
    raise ArgumentError(f"{what} must be an integer, and not negative; it is {value!r}")


def size_of(value: object, what: str) -> int:
    """Bytes, or text such as "5GB"."""
    size = _native.parse_bytes(text_of(value, what)) if isinstance(value, str) else value
    if size is None:
        raise ArgumentError(f"{what} {value!r} is not a size such as '5GB'")
    return count_of(size, what)


def text_of(value: object, what: str) -> str:
    try:
        if isinstance(value, str):
            value.encode()
            return value
    except UnicodeError:
        pass
    raise ArgumentError(f"{what} must be a string of valid Unicode, not {value!r}")


def bounds_of(item: object, name: str) -> Bounds:
    def clipped(bound: Any) -> int:
        return max(-_MAX_INT64, min(operator.index(bound), _MAX_INT64))

    try:
        if isinstance(item, slice):
            return (
                None if item.start is None else clipped(item.start),
                None if item.stop is None else clipped(item.stop),
                1 if item.step is None else clipped(item.step),
            )
    except TypeError:
        pass
    raise ArgumentError(f"tensor {name!r}: {item!r} is not a slice of integers")


def check_backend(backend: str) -> None:
    """Accepts safetensors' choice of how to read, which the engine makes for itself."""
    if backend not in ("mmap", "pread"):
        raise ArgumentError(f"unknown backend {backend!r}; use 'mmap' or 'pread'")


def native_engine(engine: Engine | None) -> _native.Engine | None:
    if engine is not None and not isinstance(engine, Engine):
        raise ArgumentError(f"engine must be a headrace.Engine, not {type(engine).__name__}")
    return None if engine is None else engine._native


def make_request(
    *,
    verify: Verify,
    require: Route | None,
    engine: Engine | None,
    names: Names | None = None,
    slices: Slices | None = None,
) -> _native.Request:
    request = _native.Request()
    if isinstance(verify, bool):
        request.verify = _native.Verify.always if verify else _native.Verify.never
    elif verify != "auto":
        raise ArgumentError(f"verify must be 'auto', True or False, not {verify!r}")
    if require is not None:
        request.require(text_of(require, "require"))
    if engine is not None:
        request.engine = native_engine(engine)
    if names is not None:
        _select(request, names)
    if slices is not None:
        _slice(request, slices)
    return request


def _select(request: _native.Request, names: Names) -> None:
    if callable(names):
        request.filter = lambda name: bool(names(name))
    else:
        several = isinstance(names, Iterable) and not isinstance(names, str | bytes)
        request.names = [text_of(name, "a name") for name in (names if several else [names])]


def _slice(request: _native.Request, slices: Slices) -> None:
    if not isinstance(slices, Mapping):
        raise ArgumentError("slices must map names to tuples of slices")
    for name, index in slices.items():
        items = index if isinstance(index, tuple | list) else [index]
        request.slice(text_of(name, "a name"), [bounds_of(item, name) for item in items])
