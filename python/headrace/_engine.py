import os

from . import _native
from ._credentials import Callback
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
        decode_gpu_budget: int | str | None = None,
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
        connections: int | None = None,
        retry_seconds: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | str | None = None,
        s3_endpoint: str | None = None,
        s3_region: str | None = None,
        s3_path_style: bool | None = None,
        credentials: Callback | None = None,
        **unknown: object,
    ) -> None:
        known = {
            "threads": threads,
            "pinned_budget": pinned_budget,
            "scratch_budget": scratch_budget,
            "decode_gpu_budget": decode_gpu_budget,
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
            "connections": connections,
            "retry_seconds": retry_seconds,
            "cache_dir": cache_dir,
            "cache_size": cache_size,
            "s3_endpoint": s3_endpoint,
            "s3_region": s3_region,
            "s3_path_style": s3_path_style,
        }
        if credentials is not None and not callable(credentials):
            raise ArgumentError("the option credentials must be a function that returns them")
        self._credentials = credentials
        self._given = {key: value for key, value in known.items() if value is not None} | unknown
        self._to_native()

    def _to_native(self) -> _native.Options:
        options = _native.Options()
        for key, value in self._given.items():
            text = os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)
            options.set(key, text.encode(errors="backslashreplace").decode())
        if self._credentials is not None:
            options.set_credentials(self._credentials)
        return options

    def __repr__(self) -> str:
        given = dict(self._given)
        if "s3_endpoint" in given:  # it may hold a password
            given["s3_endpoint"] = os.fsdecode(
                _native.redacted(os.fsencode(str(given["s3_endpoint"])))
            )
        return f"Options({', '.join(f'{key}={value!r}' for key, value in given.items())})"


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
