"""Downloads a model by its name on the hub, as transformers and vLLM give it.

huggingface_hub does the downloading, so that the files land in its cache, and the caller's token
and cache folder apply. The extension then picks the model's files from the hub snapshot, so this
module must download at least those that model_files_in (src/model/folder.hpp) would pick.
"""

import concurrent.futures
import glob
import json
import os
import pathlib
import re
from typing import Any

from . import _native
from ._arguments import path_of
from ._errors import FormatError, NotFoundError, OutOfMemoryError

# The entry files that can be requested by name. A manifest's shards are found only by a listing.
_ENTRY_NAMES = [name for name in _native.ENTRY_NAMES if name != _native.MANIFEST_NAME]
_ANY_INDEX = "*.safetensors.index.json"
_DOWNLOAD_THREADS = 8


def locate(
    name: str,
    patterns: list[str] | None = None,
    subfolder: str | None = None,
    *,
    with_configs: bool = True,
    **hub: Any,
) -> str:
    """Returns a path or a URL as it is. For a repository of the hub, it downloads the files that a
    load will read into the hub's own cache, and returns their hub snapshot.

    Args:
        patterns: The files to download, in place of the model's usual ones.
        with_configs: Also downloads transformers' configs, and follows `transformers_weights`.
        hub: Arguments for huggingface_hub's downloads.
    """
    if os.path.exists(name) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        return name
    download = _Download(name, subfolder or "", hub)
    try:
        if patterns:
            download.matching(patterns)
        else:
            download.weights(download.configs() if with_configs else None)
    except FormatError:
        raise
    except (OSError, ValueError) as error:
        raise NotFoundError(
            f"{name!r} is no path, and the hub does not give it: {download.outage or error}"
        ) from error
    return str(download.snapshot)


def _read_json(path: pathlib.Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path}: is not valid JSON: {error}") from None
    except MemoryError:
        limit = _native.host_memory_limit()
        raise OutOfMemoryError(f"{path}: out of host memory: {limit}") from None
    if not isinstance(content, dict):
        raise FormatError(f"{path}: must hold a JSON object")
    return content


class _Download:
    """Downloads files of one folder of a repository, all from the commit of the first. The usual
    files are requested by name, since a mirror may have no listings."""

    def __init__(self, repository: str, subfolder: str, hub: dict[str, Any]) -> None:
        self._repository, self._subfolder, self._hub = repository, subfolder, dict(hub)
        self.snapshot: pathlib.Path | None = None
        #: The first failure to reach the hub, after which only its cache is searched.
        self.outage: Exception | None = None

    def configs(self) -> str | None:
        """Returns the file of weights that the config names, if it names one."""
        config = self._first_of("config.json")
        self._first_of("generation_config.json")
        self._first_of("adapter_config.json")
        named = _read_json(config).get("transformers_weights") if config else None
        return named if isinstance(named, str) else None

    def weights(self, named: str | None) -> None:
        entry = self._plain_or_packed(named) if named else self._first_of(*_ENTRY_NAMES)
        if entry is None:
            indexes = list(self.matching([_ANY_INDEX], is_deep=False).glob(_ANY_INDEX))
            if not indexes:
                files = ["*.safetensors", f"*{_native.PACKED_EXTENSION}", _native.MANIFEST_NAME]
                self.matching(files, is_deep=False)
            if len(indexes) != 1:
                return
            entry = indexes[0]
        if entry.match(_ANY_INDEX):
            self._shards_of(entry, os.path.dirname(named or ""))

    def matching(self, patterns: list[str], is_deep: bool = True) -> pathlib.Path:
        """Downloads matching files, and returns their folder. `is_deep` includes subfolders."""
        import huggingface_hub

        prefix = os.path.join(glob.escape(self._subfolder), "")
        snapshot = huggingface_hub.snapshot_download(
            self._repository,
            allow_patterns=[prefix + pattern for pattern in patterns],
            ignore_patterns=None if is_deep else prefix + "*/*",
            **self._hub,
        )
        self._keep_to_commit(pathlib.Path(snapshot))
        return pathlib.Path(snapshot, self._subfolder)

    def _shards_of(self, index: pathlib.Path, folder: str) -> None:
        try:
            names = _native.shards_in_index(path_of(index))
        except FormatError as error:
            raise FormatError(f"the index has no weight_map that can be used: {error}") from None
        shards = [os.path.join(folder, name) for name in names]
        with concurrent.futures.ThreadPoolExecutor(_DOWNLOAD_THREADS) as threads:
            list(threads.map(self._plain_or_packed, shards))

    def _plain_or_packed(self, name: str) -> pathlib.Path:
        if file := self._first_of(name, name + _native.PACKED_EXTENSION):
            return file
        raise FileNotFoundError(f"it lacks {name!r}")

    def _first_of(self, *names: str) -> pathlib.Path | None:
        return next(filter(None, map(self._file, names)), None)

    def _file(self, name: str) -> pathlib.Path | None:
        import huggingface_hub
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        path = pathlib.PurePath(self._subfolder, name)
        try:
            file = huggingface_hub.hf_hub_download(self._repository, str(path), **self._hub)
        except (LocalEntryNotFoundError, ValueError) as error:
            # A mirror's refusal may lack the hub's code for a missing file.
            response = getattr(error.__cause__, "response", None)
            if response is not None and response.status_code in (403, 404):
                return None
            if isinstance(error, ValueError):
                raise
            # The hub did not answer, so the file may exist. No other is downloaded in its place.
            self._hub["local_files_only"] = True
            self.outage = self.outage or error
            return None
        except EntryNotFoundError:
            return None
        self._keep_to_commit(pathlib.Path(file).parents[len(path.parts) - 1])
        return pathlib.Path(file)

    def _keep_to_commit(self, snapshot: pathlib.Path) -> None:
        self.snapshot, self._hub["revision"] = snapshot, snapshot.name


def inside(folder: str, name: str | None) -> str:
    return os.fsdecode(_native.inside(path_of(folder), path_of(name))) if name else folder
