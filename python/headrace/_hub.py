"""Finds a model as transformers and vLLM name it."""

import contextlib
import json
import os
import pathlib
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
    allowed = [os.path.join(subfolder or "", each) for each in wanted]
    try:
        return str(huggingface_hub.snapshot_download(name, allow_patterns=allowed, **hub))
    except (OSError, ValueError) as error:
        if not patterns:
            with contextlib.suppress(OSError, ValueError, KeyError):
                return _download_by_name(name, subfolder or "", hub)
        raise NotFoundError(
            f"{name!r} is no path, and the hub does not give it: {error}"
        ) from error


def _download_by_name(name: str, subfolder: str, hub: dict[str, Any]) -> str:
    """For a mirror that lists no files. All come from the commit of the first."""
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError

    def download(file: str) -> pathlib.Path:
        path = os.path.join(subfolder, file)
        return pathlib.Path(huggingface_hub.hf_hub_download(name, path, **hub))

    snapshot = download("config.json").parents[len(pathlib.Path(subfolder).parts)]
    hub = hub | {"revision": snapshot.name}
    with contextlib.suppress(EntryNotFoundError):
        download("generation_config.json")
    try:
        download("model.safetensors")
    except EntryNotFoundError:
        index = json.loads(download("model.safetensors.index.json").read_bytes())
        for shard in set(index["weight_map"].values()):
            download(shard)
    return str(snapshot)


def inside(folder: str, name: str | None) -> str:
    return os.fsdecode(_native.inside(path_of(folder), path_of(name))) if name else folder
