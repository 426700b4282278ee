"""Finds a model as transformers and vLLM name it."""

import os
import re
from typing import Any

from . import _native
from ._arguments import path_of
from ._errors import NotFoundError


def locate(
    name: str, patterns: list[str] | None = None, subfolder: str | None = None, **hub: Any
) -> str:
    """A path or a URL is itself. A repository of the hub is downloaded into the hub's own cache."""
    if os.path.exists(name) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        return name
    import huggingface_hub

    wanted = patterns or ["model*.safetensors*", "*config.json"]
    patterns = [os.path.join(subfolder or "", each) for each in wanted]
    try:
        return str(huggingface_hub.snapshot_download(name, allow_patterns=patterns, **hub))
    except (OSError, ValueError) as error:
        raise NotFoundError(
            f"{name!r} is no path, and the hub does not give it: {error}"
        ) from error


def inside(folder: str, name: str | None) -> str:
    return os.fsdecode(_native.inside(path_of(folder), path_of(name))) if name else folder
