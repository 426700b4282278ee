import os
from typing import Literal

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
        page_cache: Literal["auto", "fill", "bypass"] | None = None,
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
        trust_file_dates: bool | None = None,
        trust_server_dates: bool | None = None,
        s3_endpoint: str | None = None,
        s3_region: str | None = None,
        s3_path_style: bool | None = None,
        s3_requester_pays: bool | None = None,
        s3_encryption: Literal["AES256", "aws:kms", "aws:kms:dsse"] | None = None,
        s3_kms_key_id: str | None = None,
        s3_customer_key: str | None = None,
        credentials: Callback | None = None,
        **unknown: object,
    ) -> None:
        named = locals().copy()
        del named["self"], named["credentials"], named["unknown"]
        if credentials is not None and not callable(credentials):
            raise ArgumentError("the option credentials must be a function that returns them")
        self._credentials = credentials
        self._given = {key: value for key, value in named.items() if value is not None} | unknown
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
        if "s3_customer_key" in given:
            given["s3_customer_key"] = "..."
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
        self._options = options
        self._native = _native.Engine(options._to_native())

    def __reduce__(self) -> tuple[type["Engine"], tuple[Options]]:
        """A copy is a new engine with the same options."""
        return Engine, (self._options,)
