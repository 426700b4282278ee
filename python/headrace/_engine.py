import os

from . import _native
from ._errors import ArgumentError


class Options:
    """An engine's options; see docs/options.md. A size is bytes, or text such as "16MiB".

    One that is left out comes from its HEADRACE_* variable, else from the JSON file that
    HEADRACE_CONFIG names, else from the default.
    """

    def __init__(
        self,
        *,
        threads: int | None = None,
        pinned_budget: int | str | None = None,
        scratch_budget: int | str | None = None,
        chunk_size: int | str | None = None,
        queue_depth: int | None = None,
        snapshot_gpu_budget: int | str | None = None,
        snapshot_host_budget: int | str | None = None,
        io_uring: bool | None = None,
        mapped: bool | None = None,
        direct: bool | None = None,
        force_cufile: bool | None = None,
        cufile_library: str | os.PathLike[str] | None = None,
        counters: bool | None = None,
        trace: str | os.PathLike[str] | None = None,
        **unknown: object,
    ) -> None:
        known = {
            "threads": threads,
            "pinned_budget": pinned_budget,
            "scratch_budget": scratch_budget,
            "chunk_size": chunk_size,
            "queue_depth": queue_depth,
            "snapshot_gpu_budget": snapshot_gpu_budget,
            "snapshot_host_budget": snapshot_host_budget,
            "io_uring": io_uring,
            "mapped": mapped,
            "direct": direct,
            "force_cufile": force_cufile,
            "cufile_library": cufile_library,
            "counters": counters,
            "trace": trace,
        }
        self._given = {key: value for key, value in known.items() if value is not None} | unknown
        self._to_native()

    def _to_native(self) -> _native.Options:
        options = _native.Options()
        for key, value in self._given.items():
            options.set(key, str(value).encode(errors="backslashreplace").decode())
        return options

    def __repr__(self) -> str:
        return f"Options({', '.join(f'{key}={value!r}' for key, value in self._given.items())})"


class Engine:
    """Threads and a bounded pool of pinned memory, started on first use and freed with it.

    Any number of threads may use one at once. Jobs that name no engine share one.
    """

    def __init__(self, options: Options | None = None) -> None:
        if options is None:
            options = Options()
        if not isinstance(options, Options):
            raise ArgumentError(f"options must be a headrace.Options, not {type(options).__name__}")
        self._native = _native.Engine(options._to_native())
