import dataclasses
import json
from typing import Any

from . import _native
from ._report import Reason


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """Counts since the process started or was forked. docs/telemetry.md describes each field."""

    bytes: int
    operations: int
    routes: dict[str, int]
    devices: dict[str, int]
    not_direct: dict[str, int]
    not_direct_share: float
    traffic: list[dict[str, Any]]
    retries: dict[str, int]
    errors: dict[str, int]
    pools: list[dict[str, Any]]
    user_seconds: float
    system_seconds: float
    caller_wait_seconds: float
    stream_wait_seconds: float
    served: dict[str, int]
    unserved: dict[str, int]
    unserved_calls: dict[str, int]
    diagnoses: list[Reason]
    _prometheus: str = dataclasses.field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        del fields["_prometheus"]
        return fields

    def to_prometheus(self) -> str:
        """The same counts in Prometheus's text format."""
        return self._prometheus


def stats() -> Stats:
    """What every engine of this process has done. Any thread may call it, while transfers run."""
    fields, prometheus = _native.stats()
    return Stats(**json.loads(fields), _prometheus=prometheus)
