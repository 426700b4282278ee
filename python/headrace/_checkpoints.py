import dataclasses
import os
from collections.abc import Iterable
from typing import Any

from . import _native
from ._arguments import Path, count_of, make_request, native_engine, path_of, paths_of
from ._engine import Engine
from ._errors import FormatError
from ._load_into import fill
from ._pending import Save
from ._report import Report, combined, parse_report, warn_about
from ._save import make_save_request
from ._state.merge import Merge, check_restorable
from ._state.pack import pack


@dataclasses.dataclass(frozen=True, kw_only=True)
class Restored:
    step: int
    report: Report


class Checkpoints:
    """The numbered steps of a training run, in one folder. See docs/checkpoints.md.

    Args:
        folder: A path or an s3:// URL. The first save makes it.
        keep: How many steps stay after a save. Stale and damaged steps do not count, and steps
            with a higher number than the saved one always stay. None keeps all.
        drives: Folders to spread each step's tensors over, one on each drive.
        codec: Packs the steps that it saves, as in `save`. It restores packed ones either way.
        engine: For the calls that name none.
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
        self._native = _native.Checkpoints(path_of(folder), kept, paths_of(drives))
        make_save_request(None, codec=codec)  # a wrong name must not wait for the first save
        self._codec = codec
        self._engine = engine

    def save(
        self, step: int, state: Any, *, stream: object = None, engine: Engine | None = None
    ) -> Save:
        """Saves the state as it is now, as `save_async` does, once the last save has ended.

        It may nest dicts, lists and tuples of tensors, plain values, random generators, and objects
        that have `state_dict` and `load_state_dict`.
        """
        number = count_of(step, "the step")
        text, sources = pack(state)
        request = make_save_request(engine or self._engine, {"state": text}, codec=self._codec)
        is_ordered = sources.order(request, stream)
        return Save(self._native.save(number, sources.views, request), sources.held, is_ordered)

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
        """Makes the state, in place, what it was at that step, or else at the last one committed.

        All of the step is verified before anything changes, and a damaged step is passed over with
        a warning. None means that nothing in the folder looks like a checkpoint.
        """
        check_restorable(state)
        request = make_request(verify=True, require=None, engine=engine or self._engine)
        found = self._native.find(None if step is None else count_of(step, "the step"), request)
        if found is None:
            return None
        number, folder, metadata, verified = found.checked()
        reports = [warn_about(parse_report(verified))]
        if "state" not in metadata:
            raise FormatError(f"{os.fsdecode(folder)}: holds only tensors; use headrace.load_into")
        merge = Merge(os.fsdecode(folder), found.tensors(), stream)
        finish = merge.plan(state, metadata["state"])
        found.check_ranges(merge.conversions, request)
        for module in merge.modules:
            from ._module.prepare import Preparation, refuse_lost_ties  # it imports PyTorch

            if len(merge.rounds) > 1:  # a stored tensor has several targets
                refuse_lost_ties(module)
            Preparation(module).check_buffers()
        for targets in merge.rounds:
            reports.append(fill(targets, request, stream, lambda views: found.fill(views, request)))
        finish()
        return Restored(step=number, report=combined(reports))
