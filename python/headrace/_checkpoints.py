"""Checkpoints: saving and restoring the nested state of a training run."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable
from typing import Any

from . import _native
from ._arguments import Path, count_of, make_request, native_engine, path_of, paths_of
from ._engine import Engine
from ._errors import FormatError
from ._frameworks.base import View
from ._load_into import fill, modules_behind
from ._pending import Save
from ._progress import Job
from ._report import Report, report_from, warn_about
from ._save import make_save_request
from ._state.encode import encode_state
from ._state.restore import StateRestorer, check_restorable


@dataclasses.dataclass(frozen=True, kw_only=True)
class Restored:
    """The result of `Checkpoints.restore`."""

    step: int
    report: Report


class Checkpoints:
    """The numbered steps of a training run, in one folder. See docs/checkpoints.md.

    Args:
        folder: A path or an s3:// URL. The first save creates the folder.
        keep: How many steps stay after a save. Stale and damaged steps do not count, and steps
            with a higher number than the saved one always stay. None keeps all.
        drives: Folders to spread each step's tensors over, one on each drive.
        codec: Packs the saved steps, as in `headrace.save`. Restoring packed steps needs no codec.
        engine: The default engine for `save`, `steps` and `restore`.
    """

    def __init__(
        self,
        folder: Path,
        keep: int | None = None,
        *,
        drives: Iterable[Path] = (),
        codec: str | None = None,
        engine: Engine | None = None,
    ) -> None:
        kept = None if keep is None else count_of(keep, "keep")
        self._folder = path_of(folder)
        self._native = _native.Checkpoints(self._folder, kept, paths_of(drives))
        make_save_request(None, codec=codec)  # rejects a wrong name before the first save
        self._codec = codec
        self._engine = engine

    def save(
        self, step: int, state: Any, *, stream: object = None, engine: Engine | None = None
    ) -> Save:
        """Saves the state as it is now, as `save_async` does, once the last save has ended.

        The state may nest dicts, lists and tuples of tensors, plain values, random generators, and
        objects that have `state_dict` and `load_state_dict`.
        """
        number = count_of(step, "the step")
        text, sources = encode_state(state)
        request = make_save_request(engine or self._engine, {"state": text}, codec=self._codec)
        is_ordered = sources.order(request, stream)
        with Job(f"save step {number} to", self._folder) as job:
            native = self._native.save(number, sources.views, request)
        return Save(native, sources.held, is_ordered, job)

    def steps(self) -> list[int]:
        """The numbers of the committed steps, ascending."""
        return self._native.steps(native_engine(self._engine))

    def restore(
        self,
        state: Any,
        step: int | None = None,
        *,
        stream: object = None,
        engine: Engine | None = None,
    ) -> Restored | None:
        """Restores the state in place from that step, or else from the last committed step.

        The whole step is verified before anything changes, and a damaged step is skipped with a
        warning. Returns None if nothing in the folder looks like a checkpoint.
        """
        check_restorable(state)
        request = make_request(verify=True, require=None, engine=engine or self._engine)
        number = None if step is None else count_of(step, "the step")
        targets = _StateTargets(state, request, stream)
        with Job("restore", self._folder) as job:
            restored = self._native.restore(number, request, targets.plan, targets.supply)
        if restored is None:
            return None
        targets.finish()
        job.action = f"restore step {restored[0]} from"
        return Restored(step=restored[0], report=job.finish(report_from(restored[1])))


class _StateTargets:
    """Supplies a state's tensors to the native restore, which calls `plan` and then `supply`."""

    def __init__(self, state: Any, request: _native.Request, stream: object) -> None:
        self._state = state
        self._request = request
        self._stream = stream

    def plan(
        self,
        folder: bytes,
        metadata: dict[str, str],
        stored: list[tuple[str, str, list[int]]],
        verification: _native.Report,
    ) -> list[tuple[str, str]]:
        """Matches the state to the verified step, and returns the conversions that this needs."""
        warn_about(report_from(verification), stacklevel=4)
        if "state" not in metadata:
            raise FormatError(f"{os.fsdecode(folder)}: holds only tensors; use headrace.load_into")
        self._restorer = StateRestorer(os.fsdecode(folder), stored, self._stream)
        #: Puts the restored values into the state, once the tensors are filled.
        self.finish = self._restorer.plan(self._state, metadata["state"])
        return sorted(self._restorer.targets.conversions)

    def supply(self, fill_views: Callable[[dict[str, View]], _native.Report]) -> None:
        modules, tensors = self._restorer.modules, self._restorer.targets.current
        for module in itertools.chain(modules, modules_behind(tensors, modules)):
            from ._module.prepare import Preparation, refuse_lost_ties  # it imports PyTorch

            if len(self._restorer.targets.rounds) > 1:  # a stored tensor has several targets
                refuse_lost_ties(module)
            Preparation(module).check_buffers()
        for targets in self._restorer.targets.rounds:
            fill(targets, self._request, self._stream, fill_views)
