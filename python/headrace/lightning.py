"""A checkpoint plug-in for Lightning. See docs/trainers.md."""

import base64
import contextlib
import importlib
import importlib.util
import io
import os
import sys
from typing import TYPE_CHECKING, Any

import torch

from . import _native
from ._arguments import absolute_path_of, make_request
from ._engine import Engine
from ._errors import ArgumentError, FormatError
from ._progress import Job
from ._report import warn_about
from ._save import make_save_request
from ._state.encode import EncodedState
from ._state.restore import read_new

__all__ = ["CheckpointIO"]

#: The packages "lightning" and "pytorch_lightning" each have their own copy of the base classes.
_FABRICS = ("lightning.fabric", "lightning_fabric")
_PICKLED = "pickled"
_ZIP_MAGIC = b"PK\x03\x04"

if TYPE_CHECKING:
    from lightning.fabric.plugins.io import TorchCheckpointIO
else:
    _is_standalone = "pytorch_lightning" in sys.modules or not importlib.util.find_spec("lightning")
    _fabric = _FABRICS[1] if _is_standalone and _FABRICS[0] not in sys.modules else _FABRICS[0]
    TorchCheckpointIO = importlib.import_module(f"{_fabric}.plugins.io").TorchCheckpointIO


class CheckpointIO(TorchCheckpointIO):
    """Saves each of Lightning's checkpoints as one safetensors file, atomically and with checksums.

    `load_checkpoint` needs no Trainer, and also reads the files of Lightning's own plug-in. The
    arguments are those of `headrace.save`.
    """

    def __init__(self, *, codec: str | None = None, engine: Engine | None = None) -> None:
        make_save_request(engine, codec=codec)  # rejects a wrong name before the first save
        self._codec = codec
        self._engine = engine
        for fabric in _FABRICS:
            if module := sys.modules.get(f"{fabric}.plugins.io"):
                module.CheckpointIO.register(CheckpointIO)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        """Returns when the file is durable, since Lightning then removes the previous one."""
        if storage_options is not None:
            raise ArgumentError("headrace.lightning.CheckpointIO takes no storage_options")
        pickled = {key: each for key, each in checkpoint.items() if _needs_pickle(each)}
        state = EncodedState(checkpoint | dict.fromkeys(pickled))
        metadata = {"state": state.text}
        if pickled:
            torch.save(pickled, data := io.BytesIO())
            metadata[_PICKLED] = base64.b64encode(data.getvalue()).decode()
        if os.path.isabs(file := absolute_path_of(path)):
            os.makedirs(os.path.dirname(file), exist_ok=True)
        request = make_save_request(self._engine, metadata, codec=self._codec)
        warn_about(state.sources.save(file, request, None))

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """The checkpoint's dict. Its tensors are on the host, unless `map_location` is a device.

        Entries that needed pickle are read under PyTorch's weights-only rules, unless
        `weights_only` is False.
        """
        file = absolute_path_of(path)
        if _is_zip(file):
            return super().load_checkpoint(path, map_location or "cpu", weights_only)  # type: ignore[arg-type]
        request = make_request(verify=True, require=None, engine=self._engine)
        source, name = _native.ModelReader([file], request), os.fsdecode(_native.redacted(file))
        if "state" not in (metadata := source.metadata()):
            raise FormatError(f"{name}: holds only tensors, and is no checkpoint of Lightning")
        with Job("load", file):
            checkpoint, _ = read_new(source, name, source.tensors(), metadata["state"], request)
        if _PICKLED in metadata:
            data = io.BytesIO(base64.b64decode(metadata[_PICKLED]))
            checkpoint |= torch.load(data, "cpu", weights_only=weights_only is not False)
        if isinstance(map_location, str | torch.device):
            from lightning_utilities import apply_to_collection

            checkpoint = apply_to_collection(
                checkpoint, torch.Tensor, torch.Tensor.to, map_location
            )
        return checkpoint  # type: ignore[no-any-return]


def _is_zip(file: bytes) -> bool:
    with contextlib.suppress(OSError), open(file, "rb") as opened:
        return opened.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
    return False


def _needs_pickle(value: Any) -> bool:
    """Hyperparameters may be anything, and a load has no objects to restore into."""
    try:
        return EncodedState(value).has_objects
    except ArgumentError:
        return True
