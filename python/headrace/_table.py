"""Reads and writes scattered rows of a stored tensor."""

import array
import contextlib
import functools
import weakref
from collections.abc import Iterable
from typing import Any, Literal

from . import _frameworks, _native
from ._arguments import (
    FrameworkName,
    Route,
    Source,
    Verify,
    count_of,
    make_request,
    paths_of,
    text_of,
)
from ._dataset_arguments import shape_of
from ._engine import Engine
from ._errors import ArgumentError, BadIndexError, Error
from ._frameworks.base import HOST, Framework, View
from ._frameworks.dtypes import can_fill, stored_name
from ._outstanding import OutstandingTransfers
from ._report import Report, report_from, warn_about


class Table:
    """A stored tensor whose rows are read and written by an index; see docs/tables.md.

    Any number of threads may use it at once. It can be pickled.

    Args:
        source: A .npy file, a raw file, or anything that `load` takes. It may be a URL.
        name: The tensor of a model. It may be left out if the source has only one.
        device: Where new rows go, as for `load`. So are `framework`, `verify`, `require`, `engine`.
        dtype: Converts floating-point rows to it.
        mode: "r+" allows `scatter`, which needs a local file without checksums.
        row_shape: Cuts a raw file into rows.
        stored_dtype: What a raw file holds. None means `dtype`.
        header: The bytes before the first row of a raw file.
    """

    def __init__(
        self,
        source: Source,
        name: str | None = None,
        *,
        device: object = None,
        framework: FrameworkName = "pt",
        dtype: object = None,
        mode: Literal["r", "r+"] = "r",
        row_shape: int | Iterable[int] | None = None,
        stored_dtype: object = None,
        header: int = 0,
        verify: Verify = "auto",
        require: Route | None = None,
        engine: Engine | None = None,
    ) -> None:
        arguments = locals().copy()
        if mode not in ("r", "r+"):
            raise ArgumentError(f"unknown mode {mode!r}; use 'r' or 'r+'")
        raw = None
        if row_shape is not None:
            if stored_dtype is None and dtype is None:
                raise ArgumentError("a raw file needs its dtype beside row_shape")
            stored = stored_name(dtype if stored_dtype is None else stored_dtype)
            raw = shape_of(row_shape, "row_shape"), stored, count_of(header, "header")
        elif stored_dtype is not None or header:
            raise ArgumentError("stored_dtype and header need a row_shape")
        request = make_request(verify=verify, require=require, engine=engine)
        self._adapter = _frameworks.named(framework)(device)
        # Without `stored_dtype`, `dtype` only says what a raw file holds.
        self._adapter.prepare(request, None if raw and stored_dtype is None else dtype)
        name = None if name is None else text_of(name, "the name")
        paths = paths_of(source)
        native = _native.Table(paths, name, request, mode == "r+", raw)
        del arguments["self"]
        arguments.update(source=paths, row_shape=raw and raw[0])
        self._arguments = arguments
        self._state: _native.Table | Report = native
        self._stored, self._shape = native.info()
        self._outstanding = OutstandingTransfers()
        weakref.finalize(self, self._outstanding.wait_for_dropped_file)
        warn_about(self.report)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of rows, and then the shape of one."""
        return self._shape

    def __len__(self) -> int:
        return self._shape[0]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy opens the source again."""
        self._opened()
        return functools.partial(Table, **self._arguments), ()

    @property
    def report(self) -> Report:
        """All that was moved so far. It stays readable after closing."""
        state = self._state
        return state if isinstance(state, Report) else report_from(state.report())

    def gather(
        self, index: Any, out: Any = None, *, stream: object = None, ordered: bool = False
    ) -> Any:
        """Returns `table[index]`, as NumPy would.

        Args:
            index: Integers in any shape: a number, a list, or any framework's tensor on any device.
            out: A tensor to fill and return, which may be strided; or a list of such tensors.
            stream: No byte moves before its queued work ends. None means the current one.
            ordered: Returns at once, and makes later work on the stream wait for the rows.
                `result` or `close` then raises any failure.
        """
        outstanding = self._outstanding if ordered else None
        return gather(self._opened(), self._adapter, index, out, stream, outstanding)

    def scatter(self, index: Any, rows: Any, *, stream: object = None) -> None:
        """Does `table[index] = rows`. `rows` may be what `gather` takes as `out`."""
        native = self._opened()
        tensors = _listed(rows)
        adapter = _adapter_of(tensors, self._adapter)
        with adapter.on_stream(stream) as handle:
            held = [adapter.source(self._as_stored(each, adapter)) for each in tensors]
            held.append(_index_view(index, adapter, native))
            native.move(True, held[-1][0], [view for view, _ in held[:-1]], handle)

    def result(self) -> Report:
        """Waits for the ordered gathers, and raises the first failure that nobody has seen."""
        self._outstanding.wait_all()
        return self.report

    def sync(self) -> None:
        """Waits and raises as `result` does, and makes the scattered rows durable."""
        native = self._opened()
        self._outstanding.wait_all()
        native.sync()

    def close(self) -> None:
        """Waits and raises as `result` does, and closes the files."""
        try:
            self._outstanding.wait_all()
        finally:
            self._state = self.report

    def __enter__(self) -> "Table":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with contextlib.suppress(*([] if kind is None else [Error])):
            self.close()

    def _opened(self) -> _native.Table:
        state = self._state
        if isinstance(state, Report):
            raise ArgumentError("the table is closed")
        return state

    def _as_stored(self, rows: Any, adapter: Framework) -> Any:
        given = stored_name(rows.dtype)
        if given == self._stored or not can_fill(self._stored, given):
            return rows
        cast = rows.astype if hasattr(rows, "astype") else rows.detach().to
        return cast(adapter.native_dtype(self._stored))


def gather(
    table: _native.Table,
    adapter: Framework,
    index: Any,
    out: Any,
    stream: object,
    outstanding: OutstandingTransfers | None = None,
) -> Any:
    """`adapter` makes new rows. With `outstanding`, the gather is ordered, and is tracked there."""
    tensors = [] if out is None else _listed(out)
    adapter = _adapter_of(tensors, adapter)
    with adapter.on_stream(stream) as handle:
        index_view, held = _index_view(index, adapter, table)
        if out is None:
            rows, view = table.allocate(index_view.shape)
            views = [view]
        else:
            rows, views = out, [adapter.view(each) for each in tensors]
            adapter.mark_changed(tensors)
        if outstanding is None or not adapter.allocates:  # JAX has no stream to order
            table.move(False, index_view, views, handle)
        else:
            outstanding.add(table.gather_ordered(index_view, views, handle, (held, rows, tensors)))
    return adapter.adopt(rows)


def _listed(rows: Any) -> list[Any]:
    return list(rows) if isinstance(rows, list | tuple) else [rows]


def _adapter_of(tensors: list[Any], default: Framework) -> Framework:
    if not tensors:
        return default
    frameworks = {_frameworks.owning(each) for each in tensors}
    if len(frameworks) > 1:
        raise ArgumentError("the tensors of the rows must be of one framework")
    framework = frameworks.pop()
    ordinal = framework.source(tensors[0])[0].ordinal
    if type(default) is framework and default.ordinal == ordinal:
        return default
    return framework("cpu" if ordinal == HOST else ordinal)


def _index_view(index: Any, of_rows: Framework, table: _native.Table) -> tuple[View, object]:
    """A dense View of the index, and what keeps that alive."""
    if not _frameworks.is_tensor(index):
        shape, values = _flattened(index, table.info()[1][0])
        strides = _dense_strides(shape, 8)
        return View(values.buffer_info()[0], "I64", shape, strides, HOST), values
    framework = _frameworks.owning(index)
    view, held = framework.source(index)
    dense = _dense_strides(view.shape, _native.bit_width(view.dtype) // 8)
    if list(view.strides) != dense and 0 not in view.shape:
        view, held = framework.source(
            index.contiguous() if hasattr(index, "contiguous") else index.copy()
        )
    if view.ordinal != HOST and (framework, view.ordinal) != (type(of_rows), of_rows.ordinal):
        framework(view.ordinal).synchronize()  # the index comes from another stream
    return view, held


def _dense_strides(shape: Any, width: int) -> list[int]:
    strides = [width] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return strides


def _flattened(index: Any, rows: int) -> tuple[list[int], "array.array[int]"]:
    """The shape and the values of an integer, or of nested sequences of integers."""
    shape: list[int] = []
    values: Any = [index]
    while values and not isinstance(values, range) and set(map(type, values)) != {int}:
        values = [_plain(each, rows) for each in values]
        if not all(isinstance(each, list | tuple | range) for each in values):
            if any(isinstance(each, bool) or not hasattr(each, "__index__") for each in values):
                raise ArgumentError("the index must hold integers")
            break
        if any(len(each) != len(values[0]) for each in values):
            raise ArgumentError("the index has lists of different lengths")
        shape.append(len(values[0]))
        values = values[0] if len(values) == 1 else [value for each in values for value in each]
    try:
        return shape, array.array("q", values)
    except OverflowError:
        raise BadIndexError("the index has a value that is out of range") from None


def _plain(item: Any, rows: int) -> Any:
    """An item of an index, with Python's numbers and lists in place of a framework's."""
    # A range is checked before it is expanded, since its values may not fit in memory.
    if isinstance(item, range) and item and not all(-rows <= item[i] < rows for i in (0, -1)):
        raise BadIndexError(f"the table has {rows} rows, so the index {item} is out of range")
    return item.tolist() if hasattr(item, "tolist") else item
