import dataclasses
import json
from typing import Any, TypedDict


class Reason(TypedDict):
    """Why something went as it did. `code` is for programs; the other two are for people."""

    code: str
    message: str
    fix: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """What a job did. docs/routes.md describes each field."""

    bytes: int
    storage_bytes: int
    seconds: float
    cpu_seconds: float
    device: str
    threads: int
    routes: dict[str, int]
    verified: bool
    not_direct: list[Reason]
    fallbacks: list[Reason]
    missing: list[str]
    unexpected: list[str]

    def to_dict(self) -> dict[str, Any]:
        """The same object that the command prints with --json."""
        return dataclasses.asdict(self)


def parse_report(text: str) -> Report:
    return Report(**json.loads(text))
