"""The connections over which the ranks of a group agree on their checkpoints.

They are gloo groups that torch.distributed does not know of. So they never wait for a GPU, their
messages cannot come between the collectives of training, and a background save outlives
`destroy_process_group`.
"""

import datetime
import uuid
import weakref
from typing import Any

import torch
import torch.distributed as dist

from .. import _native
from .._errors import StorageError
from .collectives import BROKE_OFF, Collectives

_LENGTH_BYTES = 8
_USUAL_BYTES = 504  # longer messages take a second round


class Channel:
    """Gathers one message from each rank, for one thread at a time."""

    def __init__(self, group: Any, name: str, timeout: datetime.timedelta) -> None:
        self._rank, self._size = group.rank(), group.size()
        shared = dist.distributed_c10d._get_process_group_store(group)
        store = dist.PrefixStore(name, shared)  # type: ignore[attr-defined]
        self._gloo: Any = dist.ProcessGroupGloo(store, self._rank, self._size, timeout)
        self._cause = ""

    def gather(self, message: bytes) -> list[bytes]:
        width = _USUAL_BYTES
        while frames := self._exchange(message, width):
            lengths = [int.from_bytes(frame[:_LENGTH_BYTES], "little") for frame in frames]
            if max(lengths) <= width:
                pairs = zip(frames, lengths, strict=True)
                return [bytes(frame[_LENGTH_BYTES:][:length]) for frame, length in pairs]
            width = max(lengths)
        raise StorageError(f"{BROKE_OFF}: {self._cause}")

    def _exchange(self, message: bytes, width: int) -> list[bytearray] | None:
        if (gloo := self._gloo) is None:
            return None
        own = len(message).to_bytes(_LENGTH_BYTES, "little") + message[:width].ljust(width)
        frames = [bytearray(own) for _ in range(self._size + 1)]
        sent, *received = (torch.frombuffer(frame, dtype=torch.uint8) for frame in frames)
        try:
            gloo.allgather([received], [sent]).wait()
        except RuntimeError as error:
            # This closes the sockets, which is how ranks that wait for this one learn of the end.
            self._gloo, self._cause = None, str(error)
            return None
        return frames[1:]


class Channels:
    """One channel for the calling thread, and one for the background saves, which take turns."""

    def __init__(self, group: Any) -> None:
        name = Collectives(group).gather(f"headrace/{uuid.uuid4()}")[0]
        timeout = group._get_backend(group._device_types[0]).options._timeout
        self.calls, self.saves = (Channel(group, f"{name}/{each}", timeout) for each in "cs")
        self.native_calls, self.native_saves = (
            _native.rank_group(group.rank(), group.size(), each.gather)
            for each in (self.calls, self.saves)
        )


_opened: weakref.WeakKeyDictionary[Any, Channels] = weakref.WeakKeyDictionary()


def channels_of(group: Any) -> Channels:
    """The first call for a group is a collective of that group."""
    if group not in _opened:
        _opened[group] = Channels(group)
    return _opened[group]
