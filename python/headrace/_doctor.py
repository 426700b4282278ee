import dataclasses
import importlib.metadata
import json
import os
import pathlib
from collections.abc import Iterator
from typing import Any, TypedDict

from . import _native
from ._arguments import path_of


class Finding(TypedDict):
    """`severity` is "blocker", "warning" or "unknown"."""

    code: str
    severity: str
    message: str
    fix: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Verdict:
    """What the doctor found. None is unknown. docs/doctor.md describes each field."""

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


def _places_of_command() -> Iterator[pathlib.Path]:
    """The command that was installed with this package need not be on the PATH."""
    site = pathlib.Path(__file__).parents[1]
    yield site / "bin/headrace"  # by pip's --target
    for package in importlib.metadata.distributions(name="headrace", path=[str(site)]):
        yield from (site / file for file in package.files or () if file.name == "headrace")


def doctor(path: str | os.PathLike[str] = ".") -> Verdict:
    """Whether the bytes under `path` can go to a GPU by DMA, why not, and whether that would pay.

    The node is examined in another process, so this one does not start CUDA.
    """
    command = next((place for place in _places_of_command() if place.is_file()), "headrace")
    text = _native.doctor(path_of(path), os.fsencode(command))
    fields = json.loads(text)
    kept = (field.name for field in dataclasses.fields(Verdict) if field.repr)
    return Verdict(**{name: fields[name] for name in kept}, _json=text)
