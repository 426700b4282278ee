"""What a distributed checkpoint keeps in its manifest's metadata, beside the tensors."""

import base64
import io
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .._errors import ArgumentError, FormatError
from .._state.encode import EncodedState
from .._state.restore import StateRestorer

_PLANNER = "dcp.planner"
_VALUE = "dcp.value."
_WRAPPED = "dcp.wrapped"


class WrappedChunk(NamedTuple):
    """One rank's part of a complex128 tensor or a tensor subclass, which is stored as a state."""

    offsets: list[int]
    sizes: list[int]
    text: str  #: The state's JSON.
    names: list[str]  #: The stored tensors that the JSON names.


class WrappedTensor(NamedTuple):
    dtype: str
    shape: list[int]
    chunks: list[WrappedChunk]


def to_metadata(
    values: Mapping[str, bytes], wrapped: Mapping[str, WrappedTensor], planner_data: Any
) -> dict[str, str]:
    planner = EncodedState(planner_data)
    if planner.sources.views:
        raise ArgumentError("the planner's own data holds tensors, which cannot be saved")
    encoded = {_VALUE + name: base64.b64encode(data).decode() for name, data in values.items()}
    return {_PLANNER: planner.text} | encoded | ({_WRAPPED: json.dumps(wrapped)} if wrapped else {})


def wrapped_in(metadata: Mapping[str, str]) -> dict[str, WrappedTensor]:
    return {
        name: WrappedTensor(dtype, shape, [WrappedChunk(*each) for each in chunks])
        for name, (dtype, shape, chunks) in json.loads(metadata.get(_WRAPPED, "{}")).items()
    }


def values_in(metadata: Mapping[str, str]) -> dict[str, bytes]:
    return {
        key.removeprefix(_VALUE): base64.b64decode(text)
        for key, text in metadata.items()
        if key.startswith(_VALUE)
    }


def without_code(data: bytes, name: str, source: str) -> bytes:
    """Decodes a value under PyTorch's weights-only rules, and encodes it again.

    A planner unpickles without those rules, so it must never get the stored bytes themselves.
    """
    try:
        value = torch.load(io.BytesIO(data), weights_only=True)
    except Exception as error:  # unpickling bad bytes can raise almost anything
        raise FormatError(
            f"{source}: the value {name!r} cannot be read under PyTorch's weights-only rules; "
            "allow its types with torch.serialization.add_safe_globals, or give the Reader "
            f"weights_only=False if you trust the checkpoint to run code. PyTorch says: {error}"
        ) from error
    torch.save(value, encoded := io.BytesIO())
    return encoded.getvalue()


def planner_data_in(metadata: Mapping[str, str], source: str) -> Any:
    return StateRestorer(source, []).plan(None, metadata.get(_PLANNER, "null"))()
