"""The Report of a job, made from the extension's native value."""

import dataclasses
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from . import _native
from ._arguments import Route
from ._log import warn

#: A route that a report can name.
ReportedRoute = Route | Literal["compat", "unconfirmed", "relayed"]


class Reason(TypedDict):
    """An explanation in a report. `code` is for programs; `message` and `fix` are for people."""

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
    routes: dict[ReportedRoute, int]
    verified: bool
    not_direct: list[Reason]
    fallbacks: list[Reason]
    missing: list[str]
    unexpected: list[str]
    snapshot: dict[str, int]
    decoded: dict[str, int]
    page_cache: list[Reason]

    def to_dict(self) -> dict[str, Any]:
        """The same object that the command prints with --json."""
        return dataclasses.asdict(self)

    def __getstate__(self) -> dict[str, Any]:
        return self.to_dict()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in self.__dataclass_fields__ and "_native" in self.__dict__:
                self.__dict__.update(self._native.report().fields())
            return object.__getattribute__(self, name)


def lazy_report(native: _native.Transfer) -> Report:
    """A report that fills its fields on first use, which takes longer than a small transfer."""
    report = Report.__new__(Report)
    report.__dict__["_native"] = native
    return report


def report_from(native: _native.Report) -> Report:
    return Report(**native.fields())


#: The fallbacks that a job's caller must not overlook.
WARNED_CODES = {
    "stale_checksums",
    "damaged_step",
    "stale_step",
    "foreign_checkpoint",
    "mirror_failed",
    "other_adapter",
    "other_world_size",
    "shadowed",
    "sweep_failed",
}


def warn_about(report: Report) -> Report:
    """Issues a warning for each fallback that the job's caller must not overlook."""
    for reason in report.fallbacks:
        if reason["code"] in WARNED_CODES:
            warn(f"{reason['message']} {reason['fix']}".strip())
    return report


def merge_reports(reports: list[Report]) -> Report:
    """The report of a job that consisted of these steps, by the rules of C++'s Report::merge.

    There must be at least one, and none may have the route "relayed", which only Python knows.
    """
    total, *rest = (_native.Report(report.to_dict()) for report in reports)
    for step in rest:
        total.merge(step)
    return report_from(total)
