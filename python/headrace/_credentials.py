"""Credentials for S3 and the hub. The extension calls these on a thread of its own."""

import contextlib
import datetime
import importlib.util
import logging  # noqa: F401
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from ._errors import ArgumentError, Error

Callback: TypeAlias = Callable[[], Mapping[str, Any]]
# The key's id, its secret, the session's token, and when they expire.
_Fields: TypeAlias = tuple[str, str, str, float | None]

_LATEST = 2.0**32
_FORK_PATIENCE_SECONDS = 10

# botocore's credentials, by process and environment. They refresh themselves, and finding them may
# be slow.
_found: dict[tuple[object, ...], Any] = {}
_fetching: set[int] = set()  # threads


@contextlib.contextmanager
def _delaying_forks() -> Iterator[None]:
    """A child that is forked during a fetch would inherit half-imported modules and held locks."""
    _fetching.add(threading.get_ident())
    try:
        yield
    finally:
        _fetching.discard(threading.get_ident())


def _wait_for_fetches() -> None:
    end = time.monotonic() + _FORK_PATIENCE_SECONDS
    while _fetching - {threading.get_ident()} and time.monotonic() < end:
        time.sleep(0.005)


# logging holds its lock across a fork, and botocore needs that lock. The hook that is registered
# last runs first, which is why logging is imported above.
os.register_at_fork(before=_wait_for_fetches, after_in_child=_fetching.clear)


def _seconds_of(when: object) -> float | None:
    if isinstance(when, str):
        when = datetime.datetime.fromisoformat(when.replace("Z", "+00:00"))
    if isinstance(when, datetime.datetime):
        when = (when if when.tzinfo else when.replace(tzinfo=datetime.timezone.utc)).timestamp()
    if when is None or isinstance(when, int | float):
        return None if when is None else max(0.0, min(when, _LATEST))
    raise ValueError


@_delaying_forks()
def from_callback(callback: Callback) -> _Fields:
    try:
        given = callback()
    except Exception as error:
        raise Error(f"the credentials callback raised {type(error).__name__}: {error}") from None
    try:
        key_id, secret = given["AccessKeyId"], given["SecretAccessKey"]
        token = given.get("SessionToken") or ""
        if all(isinstance(field, str) for field in (key_id, secret, token)):
            return key_id, secret, token, _seconds_of(given.get("Expiration"))
    except (AttributeError, LookupError, TypeError, ValueError):
        pass
    raise ArgumentError(
        "the credentials callback must return a mapping with the strings 'AccessKeyId' and "
        "'SecretAccessKey', and may add 'SessionToken' and a time as 'Expiration'"
    )


def _botocore_session() -> Any:
    import botocore.session

    # botocore does not read AWS_REGION, and needs a region for any STS endpoint but AWS's own.
    session = botocore.session.Session()
    region = os.environ.get("AWS_REGION") or session.get_config_variable("region")
    session.set_config_variable("region", region or "us-east-1")
    return session


@_delaying_forks()
def from_botocore() -> _Fields | None:
    """Returns None if botocore is not installed, and empty keys if it finds no credentials."""
    if importlib.util.find_spec("botocore") is None:
        return None
    import botocore.credentials

    key = (os.getpid(), *(item for item in os.environ.copy().items() if item[0].startswith("AWS_")))
    try:
        credentials = _found.get(key) or _botocore_session().get_credentials()
        if credentials is None:
            return "", "", "", None
        frozen = credentials.get_frozen_credentials()
    except Exception as error:
        raise Error(f"botocore cannot get credentials: {type(error).__name__}: {error}") from None
    _found.clear()
    if isinstance(credentials, botocore.credentials.RefreshableCredentials):
        _found[key] = credentials
    return frozen.access_key, frozen.secret_key, frozen.token or "", None


@_delaying_forks()
def from_huggingface_hub() -> _Fields | None:
    """The hub's token, refreshed and saved if it expires soon. None without huggingface_hub."""
    if importlib.util.find_spec("huggingface_hub") is None:
        return None
    import huggingface_hub

    try:
        return "", "", huggingface_hub.get_token() or "", None
    except Exception as error:
        raise Error(
            f"huggingface_hub cannot get a token: {type(error).__name__}: {error}"
        ) from None
