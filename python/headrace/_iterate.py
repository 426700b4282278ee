from collections.abc import Iterator
from typing import Any

from . import _cutouts, _frameworks, _native
from ._ahead import Form, ReadAhead
from ._arguments import Names, Slices, Source, Verify, make_request, paths_of, size_of
from ._engine import Engine
from ._report import Report, parse_report, warn_about


class iter_tensors:
    """Gives (name, tensor) pairs in name order, and reads the next ones meanwhile.

    Each tensor is complete, and the caller's to keep or drop. Beyond those, it holds at most
    `read_ahead` bytes; a larger tensor is read when its turn comes. The other arguments are those
    of `load`. Closing it or dropping it frees what it holds, and so does an error.
    """

    def __init__(
        self,
        source: Source,
        device: object = None,
        *,
        framework: str = "pt",
        dtype: object = None,
        names: Names | None = None,
        slices: Slices | None = None,
        read_ahead: int | str = "256MiB",
        verify: Verify = "auto",
        require: str | None = None,
        stream: object = None,
        engine: Engine | None = None,
    ) -> None:
        budget = size_of(read_ahead, "read_ahead")
        request = make_request(
            verify=verify, require=require, engine=engine, names=names, slices=slices
        )
        adapter = self._adapter = _frameworks.named(framework)(device)
        adapter.prepare(request, dtype)
        opened = _native.OpenSource(paths_of(source), request)
        cutouts = sorted(_cutouts.from_native(opened.select(request)), key=lambda each: each.name)
        self._left = enumerate(cutouts)
        self._ahead: ReadAhead | None = ReadAhead(
            opened, cutouts, lambda cutout: Form(adapter, cutout.dtype), budget, stream
        )
        self._state: _native.OpenSource | Report = opened
        self.metadata: dict[str, str] = opened.metadata()
        warn_about(self.report)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return self

    def __next__(self) -> tuple[str, Any]:
        if self._ahead is None:
            raise StopIteration
        try:
            place, cutout = next(self._left)
            return cutout.name, self._ahead.take(place, Form(self._adapter, cutout.dtype))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._ahead is not None:
            self._ahead.close()
        self._ahead, self._state = None, self.report

    @property
    def report(self) -> Report:
        """All that was read so far, read-ahead included."""
        state = self._state
        return state if isinstance(state, Report) else parse_report(state.report())
