"""Credentials for S3 and the hub. The extension calls these on a thread of its own."""

import datetime
import importlib.util
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from ._errors import ArgumentError, Error

Callback: TypeAlias = Callable[[], Mapping[str, Any]]
# The key's id, its secret, the session's token, and when they expire.
_Fields: TypeAlias = tuple[str, str, str, float | None]

_LATEST = 2.0**32

# botocore's credentials, by process and environment. They refresh themselves, and finding them may
# be slow.
_found: dict[tuple[object, ...], Any] = {}


def _seconds_of(time: object) -> float | None:
    if isinstance(time, str):
        time = datetime.datetime.fromisoformat(time.replace("Z", "+00:00"))
    if isinstance(time, datetime.datetime):
        time = (time if time.tzinfo else time.replace(tzinfo=datetime.timezone.utc)).timestamp()
    if time is None or isinstance(time, int | float):
        return None if time is None else max(0.0, min(time, _LATEST))
    raise ValueError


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


def from_botocore() -> _Fields | None:
    """Returns None if botocore is not installed, and empty keys if it finds no credentials."""
    if importlib.util.find_spec("botocore") is None:
        return None
    import botocore.credentials
    import botocore.session

    key = (os.getpid(), *(item for item in os.environ.copy().items() if item[0].startswith("AWS_")))
    try:
        credentials = _found.get(key) or botocore.session.Session().get_credentials()
        if credentials is None:
            return "", "", "", None
        frozen = credentials.get_frozen_credentials()
    except Exception as error:
        raise Error(f"botocore cannot get credentials: {type(error).__name__}: {error}") from None
    _found.clear()
    if isinstance(credentials, botocore.credentials.RefreshableCredentials):
        _found[key] = credentials
    return frozen.access_key, frozen.secret_key, frozen.token or "", None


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
