"""A local folder that stands for a model which transformers cannot read where it is stored."""

import os
import pathlib

from . import _native
from ._arguments import path_of
from ._errors import NotFoundError

_USUAL_WEIGHTS = "model.safetensors"
_OTHER_WEIGHTS = (".bin", ".gguf")


class Mirror:
    """Fetches each small file, such as a config, into `folder` when it is first looked for. Weights
    are never fetched: `source_of` says where the engine finds them.

    `source` is a folder, or a file of weights in one. All files come from one revision of it.
    """

    def __init__(self, source: str, folder: str, request: _native.Request) -> None:
        self._files = _native.PretrainedFolder(path_of(source), request)
        self.source, self.folder = source, folder

    def has(self, path: str) -> bool:
        name = self._name_of(path)
        if name is None or name.endswith(_OTHER_WEIGHTS):
            return False
        if name.endswith(".safetensors"):
            try:
                self.source_of(path)
            except NotFoundError:
                return False
            return True
        if (text := self._files.read(name)) is None:
            return False
        pathlib.Path(path).parent.mkdir(parents=True, exist_ok=True)
        pathlib.Path(path).write_bytes(text.removeprefix(b"\xef\xbb\xbf"))
        return True

    def source_of(self, path: str) -> str | None:
        """None for a path outside the folder. The usual name stands for the whole model, whatever
        files and format it has."""
        if (name := self._name_of(path)) is None:
            return None
        return os.fsdecode(self._files.weights(None if name == _USUAL_WEIGHTS else name))

    def _name_of(self, path: str) -> str | None:
        name = os.path.relpath(os.path.abspath(path), self.folder)
        return None if name.split(os.sep)[0] in (os.pardir, os.curdir) else name
