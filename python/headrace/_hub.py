"""Finds a model as transformers and vLLM name it."""

import os
import re
from typing import Any

from ._errors import NotFoundError

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")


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


def weights_in(location: str, subfolder: str | None = None) -> str:
    """Passes over the other safetensors files that a repository's folder may hold."""
    if subfolder:
        location = os.path.join(location, subfolder)
    paths = (os.path.join(location, name) for name in _WEIGHTS)
    return next(filter(os.path.isfile, paths), location)
