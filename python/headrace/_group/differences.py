"""Finding the plain tensors that differ between ranks. Each rank makes a *fingerprint* of each."""

from typing import Any

from .. import _native
from .._frameworks.base import HOST
from .._state.encode import EncodedState


def fingerprints_of(state: EncodedState, request: _native.SaveRequest) -> dict[str, Any]:
    """Waits for the GPU if one of the tensors is there. Those known to differ are not read."""
    views = state.sources.views
    read = {name: views[name] for name in state.plain if name not in state.differing}
    gpus = sorted({ordinal for _, ordinal in state.sources.places} - {HOST})
    return dict.fromkeys(sorted(state.differing)) | _native.fingerprints_of(read, gpus, request)


def differing_in(everyone: list[dict[str, Any]]) -> set[str]:
    """The tensors that all ranks have, but with other fingerprints."""
    return {
        name
        for name, first in everyone[0].items()
        if all(name in each for each in everyone) and any(each[name] != first for each in everyone)
    }
