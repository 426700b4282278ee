import collections
import dataclasses
import json
import warnings
from typing import TYPE_CHECKING, Any, TypedDict

from . import _native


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
    snapshot: dict[str, int]
    decoded: dict[str, int]

    def to_dict(self) -> dict[str, Any]:
        """The same object that the command prints with --json."""
        return dataclasses.asdict(self)

    def __getstate__(self) -> dict[str, Any]:
        return self.to_dict()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in self.__dataclass_fields__ and "_native" in self.__dict__:
                self.__dict__.update(json.loads(self._native.report()))
            return object.__getattribute__(self, name)


def lazy_report(native: _native.Transfer) -> Report:
    """Its fields are filled when one is first read, which takes longer than a small transfer."""
    report = Report.__new__(Report)
    report.__dict__["_native"] = native
    return report


def parse_report(text: str) -> Report:
    return Report(**json.loads(text))


def warn_about(report: Report) -> Report:
    """Warns the caller of a job of what must not go unread."""
    for reason in report.fallbacks:
        if reason["code"] in (
            "stale_checksums",
            "damaged_step",
            "stale_step",
            "foreign_checkpoint",
            "shadowed",
            "sweep_failed",
        ):
            warnings.warn(f"{reason['message']} {reason['fix']}".strip(), stacklevel=3)
    return report


def combined(reports: list[Report]) -> Report:
    """The report of a job that consisted of these, one after another.

    `snapshot` is not summed: the files of a job share one, and each reports all of it.
    """

    def totals(field: str) -> dict[str, int]:
        total: collections.Counter[str] = collections.Counter()
        for report in reports:
            total.update(getattr(report, field))
        return dict(total)

    def reasons(field: str) -> list[Reason]:
        every = (reason for report in reports for reason in getattr(report, field))
        return list({reason["message"]: reason for reason in every}.values())

    devices = (device for report in reports for device in report.device.split(",") if device)
    return dataclasses.replace(
        reports[-1],
        bytes=sum(report.bytes for report in reports),
        storage_bytes=sum(report.storage_bytes for report in reports),
        seconds=sum(report.seconds for report in reports),
        cpu_seconds=sum(report.cpu_seconds for report in reports),
        device=",".join(dict.fromkeys(devices)),
        routes=totals("routes"),
        decoded=totals("decoded"),
        verified=all(report.verified for report in reports),
        not_direct=reasons("not_direct"),
        fallbacks=reasons("fallbacks"),
        unexpected=[],
    )
