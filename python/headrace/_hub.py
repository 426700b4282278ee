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

INDEX = "model.safetensors.index.json"
#: What stands for a model's weights in a folder, the most preferred first.
WEIGHTS = ("model.safetensors", INDEX, "model.safetensors.hrpack", "model.hrpack")


def locate(
    name: str, patterns: list[str] | None = None, subfolder: str | None = None, **hub: Any
) -> str:
    """A path or a URL is itself. A repository of the hub is downloaded into the hub's own cache."""
    if os.path.exists(name) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        return name
    import huggingface_hub

    wanted = patterns or ["model*.safetensors*", "model*.hrpack", "*config.json"]
    allowed = [os.path.join(subfolder or "", each) for each in wanted]
    try:
        with contextlib.suppress(*([] if patterns else [OSError, ValueError])):
            return str(huggingface_hub.snapshot_download(name, allow_patterns=allowed, **hub))
        return _download_by_name(name, subfolder or "", hub)
    except (OSError, ValueError, KeyError) as error:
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

    def download_first(usual: str, *others: str) -> pathlib.Path:
        try:
            return download(usual)
        except EntryNotFoundError:
            for file in others:
                with contextlib.suppress(EntryNotFoundError):
                    return download(file)
            raise

    snapshot = download("config.json").parents[len(pathlib.Path(subfolder).parts)]
    hub = hub | {"revision": snapshot.name}
    with contextlib.suppress(EntryNotFoundError):
        download("generation_config.json")
    if (weights := download_first(*WEIGHTS)).name == INDEX:
        for shard in set(json.loads(weights.read_bytes())["weight_map"].values()):
            download_first(shard, f"{shard}.hrpack")
    return str(snapshot)


def inside(folder: str, name: str | None) -> str:
    return os.fsdecode(_native.inside(path_of(folder), path_of(name))) if name else folder
