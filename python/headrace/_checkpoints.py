"""Checkpoints: saving and restoring the nested state of a training run."""

import contextlib
import dataclasses
import errno
import itertools
import os
import pathlib
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from . import _native
from ._arguments import (
    Bounds,
    Names,
    Path,
    absolute_path_of,
    count_of,
    make_request,
    native_engine,
    path_of,
    paths_of,
    text_of,
)
from ._engine import Engine
from ._errors import ArgumentError, FormatError, NotFoundError
from ._frameworks.base import HOST, View
from ._garbage import without_collections
from ._load_into import fill, modules_behind
from ._pending import Save
from ._progress import Job
from ._ranks import OneProcess, rank_in_job, ranks_of
from ._report import Reason, Report, report_from, warn_about
from ._save import make_save_request
from ._state.encode import EncodedState
from ._state.export import export
from ._state.restore import StateRestorer, Stored, check_restorable

_Slices = Mapping[str, list[Bounds]]
_MAX_LISTED = 20
_UNFITTING = "these per-rank values do not fit, and any that the state had are left as they were"
_OF_FIRST = "every rank gets rank 0's values of the tensors that differed between ranks"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Restored:
    """The result of `Checkpoints.restore`."""

    step: int
    report: Report


class Checkpoints:
    """The numbered steps of a training run, in one folder. See docs/checkpoints.md.

    Args:
        folder: A path or an s3:// URL. The first save creates the folder.
        keep: How many of the last steps stay after a save. Stale and damaged steps do not count,
            and steps with a higher number than the saved one always stay. None means 1 if
            `keep_every` or `keep_best` is given, and otherwise all.
        keep_every: Steps whose number is a multiple of this stay too.
        keep_best: This many steps with the lowest metrics stay too. While none has one, all stay.
        mirror: A second folder, which gets a copy of each committed step in the background.
        group: A torch.distributed group. All of its ranks must then call `save` and `restore`.
        drives: Folders to spread each step's tensors over, one on each drive.
        codec: Packs the saved steps, as in `headrace.save`. Restoring packed steps needs no codec.
        engine: The default engine of all the methods.
    """

    def __init__(
        self,
        folder: Path,
        keep: int | None = None,
        *,
        keep_every: int | None = None,
        keep_best: int | None = None,
        mirror: Path | None = None,
        group: Any = None,
        drives: Iterable[Path] = (),
        codec: str | None = None,
        engine: Engine | None = None,
    ) -> None:
        last, every, best = (
            None if count is None else count_of(count, name)
            for name, count in (
                ("keep", keep),
                ("keep_every", keep_every),
                ("keep_best", keep_best),
            )
        )
        self._folder, spread = path_of(folder), paths_of(drives)
        second = None if mirror is None else path_of(mirror)
        self._native = _native.Checkpoints(self._folder, last, every, best, spread, second)
        request = make_save_request(engine, codec=codec)  # rejects a wrong name before a save
        self._codec = codec
        self._engine = engine
        self._has_group = group is not None
        self._ranks = ranks_of(group)
        #: What the ranks of a group must agree on.
        self._place = f"{_name_of(absolute_path_of(folder))} (codec {codec}, {len(spread)} drives)"
        self._reservation = None
        # Where the ranks have no group, it is usually the first that saves.
        if "torch" in sys.modules and (self._has_group or not rank_in_job()):
            from ._overlap import Reservation

            self._reservation = Reservation(request, self._ranks.size)

    def save(
        self,
        step: int,
        state: Any,
        *,
        metric: Any = None,
        names: Names | None = None,
        overlap: bool = False,
        stream: object = None,
        engine: Engine | None = None,
    ) -> Save:
        """Saves the state as it is now, as `save_async` does, once the last save has been written.

        Args:
            state: It may nest dicts, lists, tuples, namespaces and dataclasses of tensors, plain
                values, random generators, and objects that have `state_dict` and `load_state_dict`.
            metric: A number that ranks the step for `keep_best`. The lowest is the best. Without
                one, a step that is saved again keeps its metric.
            names: Names, globs or a predicate that choose the weights to save of the modules
                that they match. The rest of the state is saved whole, so that training can resume.
            overlap: Copies parameters and optimizer state off the GPU while training goes on. The
                next optimizer step waits for the copy, and any other change fails the save.
        """
        asked = _native.StepRequest()
        self._reservation = None

        request, is_ordered = _native.SaveRequest(), False

        def encode(differing: Collection[str]) -> tuple[EncodedState, _native.SaveRequest]:
            nonlocal request, is_ordered
            asked.number = count_of(step, "the step")
            asked.metric = None if metric is None else _number_of(metric)
            # Describing a state makes thousands of objects. They could set off a full collection,
            # which in a process with PyTorch takes many times as long as the rest of the call.
            with without_collections():
                encoded = EncodedState(state, names, self._ranks.rank, differing=differing)
            request = make_save_request(engine or self._engine, codec=self._codec)
            request.metadata = {"state": encoded.text}
            if self._ranks.size > 1:  # so that all ranks hear of an earlier failure at this call
                self._native.wait_for_saves()
            is_ordered = encoded.sources.order(request, stream)
            return encoded, request

        encoded, views = self._ranks.plan_save(encode, asked, f"save step {step} to {self._place}")
        with contextlib.ExitStack() as stack:
            if overlap and "torch" in sys.modules:
                from ._overlap import overlapping

                stack.enter_context(overlapping(asked, encoded, stream))
            job = stack.enter_context(Job(f"save step {asked.number} to", self._folder))
            native = self._native.save(asked, views, request)
        pending = Save(native, encoded.sources.held, is_ordered, job)
        if self._ranks.size > 1 and not threading.main_thread().is_alive():
            pending.result()  # the ranks cannot talk once an exit handler has returned
        return pending

    def steps(self) -> list[int]:
        """The numbers of the committed steps, in the folder or the mirror, ascending.

        Raises if the mirror cannot be listed.
        """
        return self._native.steps(native_engine(self._engine))

    def path(self, step: int) -> Any:
        """A step's folder, as a `pathlib.Path` or a URL. It is the mirror's if only that has it."""
        path = os.fsdecode(self._path(step))
        return pathlib.Path(path) if os.path.isabs(path) else path

    def remove(self, step: int) -> None:
        """Removes a step from the folder and the mirror, once this run's saves have ended."""
        was_there = self._native.remove(count_of(step, "the step"), native_engine(self._engine))
        if not (was_there or self._has_group):  # another rank may have been first
            error = NotFoundError(f"{_name_of(self._folder)}: has no step {step}")
            error.errno = errno.ENOENT
            raise error

    def export(self, step: int, folder: Path, key: str) -> Report:
        """Writes the module at `key` of a step's state as a folder that transformers loads."""
        self._native.wait_for_saves()
        with Job(f"export step {step} to", folder) as job:
            report = export(self._path(step), path_of(folder), text_of(key, "key"), self._engine)
        return job.finish(report)

    def restore(
        self,
        state: Any,
        step: int | None = None,
        *,
        strict: bool = True,
        stream: object = None,
        engine: Engine | None = None,
    ) -> Restored | None:
        """Restores the state in place from that step, or else from the last committed step.

        All that is read is verified before anything changes, and a damaged step is skipped with a
        warning. Without `strict`, keys that only the state or only the step has are left alone, and
        listed in the report. Returns None if nothing in the folder looks like a checkpoint.
        """

        def check() -> tuple[_native.Request, int | None]:
            check_restorable(state)
            request = make_request(verify=True, require=None, engine=engine or self._engine)
            return request, None if step is None else count_of(step, "the step")

        request, number = self._ranks.together(check, f"restore step {step} from {self._place}")
        targets = _StateTargets(state, request, stream, bool(strict), self._ranks)
        with Job("restore", self._folder) as job:
            restored = self._native.restore(
                number, request, self._ranks.for_restore(), targets.plan, targets.supply
            )
        if restored is not None:
            self._ranks.together(targets.finish)
        if self._reservation:
            self._reservation.expect(state)
        if restored is None:
            return None
        job.action = f"restore step {restored[0]} from"
        return Restored(step=restored[0], report=job.finish(targets.complete(restored[1])))

    def _path(self, step: int) -> bytes:
        return self._native.path(count_of(step, "the step"), native_engine(self._engine))


def _name_of(location: bytes) -> str:
    return os.fsdecode(_native.redacted(location))


def _listed(names: list[str]) -> str:
    rest = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(map(repr, names[:_MAX_LISTED])) + rest


def _number_of(metric: Any) -> float:
    with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
        if not isinstance(metric, str | bytes):
            return float(metric.item() if hasattr(metric, "item") else metric)
    raise ArgumentError(f"metric must be one number, not {metric!r}")


class _StateTargets:
    """Supplies a state's tensors to the native restore, which calls `plan` and then `supply`."""

    def __init__(
        self, state: Any, request: _native.Request, stream: object, strict: bool, ranks: OneProcess
    ) -> None:
        self._state = state
        self._request = request
        self._stream = stream
        self._strict = strict
        self._ranks = ranks

    def plan(
        self, folder: bytes, metadata: dict[str, str], stored: Stored
    ) -> tuple[list[tuple[str, str]], _Slices, int]:
        """Matches the state to a step, and returns the conversions, reads and GPU for this."""
        if "state" not in metadata:
            raise FormatError(f"{os.fsdecode(folder)}: holds only tensors; use headrace.load_into")
        self._saved_by = metadata.get("headrace.ranks", "1")
        vars(self).pop("finish", None)  # frees the new tensors for a step that proved damaged
        self._restorer = StateRestorer(
            os.fsdecode(folder),
            stored,
            self._stream,
            strict=self._strict,
            has_same_ranks=self._saved_by == str(self._ranks.size),
        )
        #: Puts the restored values into the state, once the tensors are filled.
        self.finish: Callable[[], Any] = self._ranks.together(
            lambda: self._restorer.plan(self._state, metadata["state"])
        )
        targets = self._restorer.targets
        return sorted(targets.conversions), targets.reads, next(iter(targets.gpus), HOST)

    def supply(
        self,
        verification: _native.Report,
        fill_views: Callable[[dict[str, View], _Slices], _native.Report],
    ) -> None:
        def fill_all() -> None:
            for targets, slices in self._restorer.targets.rounds:
                fill(targets, self._request, self._stream, lambda v, s=slices: fill_views(v, s))  # type: ignore[misc]

        warn_about(self.complete(verification))
        self._ranks.together(self._check_modules)
        self._ranks.together(fill_all)

    def complete(self, native: _native.Report) -> Report:
        """Adds to a report what was left out of the state and of the step."""
        report, restorer = report_from(native), self._restorer
        for names, effect in (
            (restorer.unfitting, _UNFITTING),
            (restorer.of_first_rank, _OF_FIRST),
        ):
            if names:
                message = (
                    f"The step was saved by {self._saved_by} ranks and is restored by "
                    f"{self._ranks.size}, so {effect}: {_listed(names)}."
                )
                report.fallbacks.append(Reason(code="other_world_size", message=message, fix=""))
        report.fallbacks.extend(
            Reason(code="other_adapter", message=message, fix="")
            for message in restorer.other_adapters
        )
        return dataclasses.replace(report, missing=restorer.missing, unexpected=restorer.unexpected)

    def _check_modules(self) -> None:
        modules, tensors = self._restorer.modules, self._restorer.targets.current
        for module in itertools.chain(modules, modules_behind(tensors, modules)):
            from ._module.prepare import Preparation, refuse_lost_ties  # it imports PyTorch

            if len(self._restorer.targets.rounds) > 1:  # a stored tensor has several targets
                refuse_lost_ties(module)
            Preparation(module).check_buffers()
