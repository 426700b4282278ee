import functools
import importlib
import math
import operator
from typing import Any

from . import _frameworks, _native
from ._arguments import (
    Bounds,
    FrameworkName,
    Route,
    Source,
    Verify,
    bounds_of,
    check_backend,
    make_request,
    paths_of,
    text_of,
)
from ._engine import Engine
from ._errors import ArgumentError, BadIndexError
from ._progress import Job
from ._report import Report, report_from, warn_about
from ._table import gather


class safe_open:
    """Opens a source to read one tensor at a time, as safetensors.safe_open does.

    Any number of threads may use it at once. While tensors are asked for in the order of `keys`
    or `offset_keys`, the next ones are read ahead. With no `device`, tensors go where safetensors
    puts them: on the host, or on the default device of JAX or CuPy. `backend` has no effect. The
    other arguments are those of `load`.
    """

    def __init__(
        self,
        filename: Source,
        framework: FrameworkName,
        device: object = None,
        *,
        backend: str = "mmap",
        dtype: object = None,
        verify: Verify = "auto",
        require: Route | None = None,
        stream: object = None,
        engine: Engine | None = None,
    ) -> None:
        check_backend(backend)
        request = make_request(verify=verify, require=require, engine=engine)
        adapter = _frameworks.named(framework)
        self._adapter = adapter(adapter.usual_device() if device is None else device)
        self._adapter.prepare(request, dtype)
        self._request = request
        self._stream = stream
        self._paths = paths_of(filename)
        # Closing only drops this, so a read on another thread keeps the reader until it ends.
        self._state: _native.Reader | Report = _native.Reader(self._paths, request)
        warn_about(self.report)

    def __enter__(self) -> "safe_open":
        return self

    def __exit__(self, kind: object = None, *details: object) -> None:
        state, self._state = self._state, (report := self.report)
        if kind is None and not isinstance(state, Report):
            Job("load", self._paths).finish(report)

    @property
    def report(self) -> Report:
        """All that was read so far, read-ahead included. It stays readable after closing."""
        state = self._state
        return state if isinstance(state, Report) else report_from(state.report())

    def keys(self) -> list[str]:
        """The tensors' names, sorted."""
        return sorted(self.offset_keys())

    def offset_keys(self) -> list[str]:
        """The tensors' names, in file order."""
        return self._reader().names()

    def metadata(self) -> dict[str, str] | None:
        return self._reader().metadata()

    def get_tensor(self, name: str) -> Any:
        return self._read(self._reader(), text_of(name, "a name"), [])

    def get_tensors(self) -> dict[str, Any]:
        tensors = {}
        with Job("load", self._paths) as job:
            job.follow(self._reader(), ())
            for name in self.offset_keys():
                tensors[name] = self.get_tensor(name)
                job.update()
        return tensors

    def get_slice(self, name: str) -> "LazyTensor":
        return LazyTensor(self, text_of(name, "a name"))

    def _reader(self) -> _native.Reader:
        state = self._state
        if isinstance(state, Report):
            raise ArgumentError("the file is closed")
        return state

    def _read(self, reader: _native.Reader, name: str, bounds: list[Bounds]) -> Any:
        with self._adapter.on_stream(self._stream) as handle:
            return self._adapter.adopt(reader.read(name, bounds, handle))


class LazyTensor:
    """A stored tensor, of which indexing reads a slice. It works after its file is closed."""

    def __init__(self, file: safe_open, name: str) -> None:
        self._file = file
        self._reader = file._reader()
        self._name = name
        self._dtype, self._shape = self._reader.info(name)

    def get_shape(self) -> list[int]:
        return list(self._shape)

    def get_dtype(self) -> str:
        """The stored dtype's name in safetensors, such as "BF16"."""
        return self._dtype

    @functools.cached_property
    def _table(self) -> _native.Table:
        return _native.Table.of_reader(self._reader, self._name, self._file._request)

    def __getitem__(self, index: Any) -> Any:
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if _names_rows(first) and self._shape and _native.bit_width(self._dtype) >= 8:
            tensor = gather(self._table, self._file._adapter, first, None, self._file._stream)
            if not rest:
                return tensor
            # The rows' numbers take the index's place, so that it combines with the rest as before.
            shape = tensor.shape[: tensor.ndim - len(self._shape) + 1]
            tensor = tensor.reshape(math.prod(shape), *self._shape[1:])
            after = (_numbered(shape, tensor), *rest)
        else:
            bounds, after = _split_index(index, self._name, self._shape)
            tensor = self._file._read(self._reader, self._name, bounds)
        if isinstance(after, tuple) and not after:
            return tensor
        try:
            return tensor[after]
        except (IndexError, TypeError) as error:
            raise BadIndexError(f"tensor {self._name!r}: {error}") from None


def _names_rows(item: Any) -> bool:
    """Whether an item of an index is a flat list or a tensor of integers, and so not a mask."""
    if isinstance(item, range):
        return bool(item)
    if isinstance(item, list):
        return bool(item) and all(_is_basic(each) and hasattr(each, "__index__") for each in item)
    kind = str(getattr(item, "dtype", ""))
    # PyTorch takes a tensor of bytes for a mask.
    is_integer = "int" in kind and kind != "torch.uint8"
    return is_integer and _frameworks.is_tensor(item) and item.ndim > 0


def _numbered(shape: tuple[int, ...], like: Any) -> Any:
    """0, 1, 2 and so on in that shape, as a tensor that can index `like`."""
    library = importlib.import_module("torch" if hasattr(like, "is_cuda") else "numpy")
    return library.arange(math.prod(shape)).reshape(shape)


def _split_index(index: Any, name: str, shape: list[int]) -> tuple[list[Bounds], Any]:
    """Splits an index into the slices to read, and an index to apply afterwards or else ()."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(map(_is_basic, items)):
        return [], index  # masks, and lists after the first item, pick from the whole tensor

    spare = len(shape) - sum(item is not None and item is not Ellipsis for item in items)
    ellipses = [at for at, item in enumerate(items) if item is Ellipsis]
    if spare < 0 or len(ellipses) > 1:
        raise BadIndexError(f"tensor {name!r} has shape {shape}, so it cannot take {index!r}")
    if ellipses:
        items[ellipses[0] : ellipses[0] + 1] = [slice(None)] * spare

    bounds: list[Bounds] = []
    after: list[Any] = []
    for item in items:
        if item is None:
            after.append(None)
        elif isinstance(item, slice):
            bounds.append(bounds_of(item, name))
            after.append(slice(None))
        else:
            size, at = shape[len(bounds)], operator.index(item)
            if not -size <= at < size:
                raise BadIndexError(f"tensor {name!r} has shape {shape}, so {at} is out of range")
            bounds.append((at % size, at % size + 1, 1))
            after.append(0)
    if all(isinstance(item, slice) for item in after):
        return bounds, ()
    return bounds, (*after, ...)  # with the ellipsis NumPy gives an array, never a scalar


def _is_basic(item: Any) -> bool:
    if item is None or item is Ellipsis or isinstance(item, slice):
        return True
    # An array of one element has __index__ too, but keeps its dimensions.
    is_integer = hasattr(item, "__index__") and getattr(item, "ndim", 0) == 0
    return is_integer and "bool" not in str(getattr(item, "dtype", type(item)))
