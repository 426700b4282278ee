from collections.abc import Iterator
from typing import Any

from . import _frameworks, _native
from ._arguments import (
    FrameworkName,
    Names,
    Route,
    Slices,
    Source,
    Verify,
    make_request,
    paths_of,
    size_of,
)
from ._engine import Engine
from ._progress import Job
from ._report import Report, report_from, warn_about
from ._slices import SliceReader, from_native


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
        framework: FrameworkName = "pt",
        dtype: object = None,
        names: Names | None = None,
        slices: Slices | None = None,
        read_ahead: int | str = "256MiB",
        verify: Verify = "auto",
        require: Route | None = None,
        stream: object = None,
        engine: Engine | None = None,
    ) -> None:
        budget = size_of(read_ahead, "read_ahead")
        request = make_request(
            verify=verify, require=require, engine=engine, names=names, slices=slices
        )
        adapter = self._adapter = _frameworks.named(framework)(device)
        adapter.prepare(request, dtype)
        paths = paths_of(source)
        self._job = Job("load", paths)
        opened = _native.ModelReader(paths, request)
        selected = sorted(from_native(opened.select(request)), key=lambda each: each.name)
        self._names = enumerate([each.name for each in selected])
        self._reader: SliceReader | None = SliceReader(opened, selected, budget, stream)
        self._job.follow(opened, selected)
        self._state: _native.ModelReader | Report = opened
        self.metadata: dict[str, str] = opened.metadata()
        warn_about(self.report)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return self

    def __next__(self) -> tuple[str, Any]:
        if self._reader is None:
            raise StopIteration
        try:
            number, name = next(self._names)
            self._job.update()
            return name, self._reader.take(number, self._adapter)
        except BaseException as error:
            self._end(has_failed=not isinstance(error, StopIteration))
            raise

    def close(self) -> None:
        self._end(has_failed=False)

    def _end(self, has_failed: bool) -> None:
        if self._reader is not None:
            self._reader.close()
            self._reader, self._state = None, self.report
            self._job.close()
            if not has_failed:
                self._job.finish(self._state)

    @property
    def report(self) -> Report:
        """All that was read so far, read-ahead included."""
        state = self._state
        return state if isinstance(state, Report) else report_from(state.report())
