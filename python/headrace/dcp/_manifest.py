"""What a distributed checkpoint keeps in its manifest's metadata, beside the tensors."""

import base64
from collections.abc import Mapping
from typing import Any

from .._errors import ArgumentError
from .._state.merge import Merge
from .._state.pack import pack

_PLANNER = "dcp.planner"
_VALUE = "dcp.value."


def describe(values: Mapping[str, bytes], planner_data: Any) -> dict[str, str]:
    text, sources = pack(planner_data)
    if sources.views:
        raise ArgumentError("the planner's own data holds tensors, which cannot be saved")
    encoded = {_VALUE + name: base64.b64encode(data).decode() for name, data in values.items()}
    return {_PLANNER: text} | encoded


def values_in(metadata: Mapping[str, str]) -> dict[str, bytes]:
    return {
        key.removeprefix(_VALUE): base64.b64decode(text)
        for key, text in metadata.items()
        if key.startswith(_VALUE)
    }


def planner_data_in(metadata: Mapping[str, str], source: str) -> Any:
    return Merge(source, []).plan(None, metadata.get(_PLANNER, "null"))()
