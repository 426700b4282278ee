import dataclasses
import json
import os
from typing import Any, TypedDict

from . import _native
from ._arguments import path_of
from ._command import PROGRAM


class Finding(TypedDict):
    """`severity` is "blocker", "warning" or "unknown"."""

    code: str
    severity: str
    message: str
    fix: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Verdict:
    """The doctor's result. None means unknown. docs/doctor.md describes each field."""

    direct: bool | None
    pays: bool | None
    summary: str
    findings: list[Finding]
    pairs: list[dict[str, str]]
    _json: str = dataclasses.field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """The same object that the command prints with --json."""
        fields: dict[str, Any] = json.loads(self._json)
        return fields

    def __str__(self) -> str:
        return self.summary.rstrip()


def doctor(path: str | os.PathLike[str] = ".") -> Verdict:
    """Whether the bytes under `path` can go to a GPU by DMA, why not, and whether that would pay.

    The node is examined in another process, so this one does not start CUDA.
    """
    text = _native.doctor(path_of(path), os.fsencode(PROGRAM))
    fields = json.loads(text)
    kept = (field.name for field in dataclasses.fields(Verdict) if field.repr)
    return Verdict(**{name: fields[name] for name in kept}, _json=text)
