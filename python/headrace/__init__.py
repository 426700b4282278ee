"""Moves data between storage and GPU memory, and says which way it went.

Importing it imports no framework and does not start CUDA.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from . import _native
from ._bytes import TensorSpec, serialize, serialize_file
from ._checkpoints import Checkpoints, Restored
from ._dataset import Dataset, DatasetReport
from ._doctor import Verdict, doctor
from ._engine import Engine, Options
from ._errors import (
    ArgumentError,
    ChecksumError,
    DeviceError,
    Error,
    FormatError,
    MismatchError,
    NotFoundError,
    OutOfMemoryError,
    RouteError,
    SafetensorError,
    StorageError,
)
from ._file import File, FileTransfer, open
from ._hooks import disable, enable
from ._iterate import iter_tensors
from ._load import Tensors, load
from ._load_into import load_into
from ._module.emptied import watch_to_empty as _watch_to_empty
from ._pending import Save
from ._prepare import prepare
from ._report import Report
from ._safe_open import safe_open
from ._save import save, save_async
from ._state.kinds import PerRank
from ._stats import Stats, stats
from ._table import Table

__all__ = [
    "ArgumentError",
    "Checkpoints",
    "ChecksumError",
    "Dataset",
    "DatasetReport",
    "DeviceError",
    "Engine",
    "Error",
    "File",
    "FileTransfer",
    "FormatError",
    "MismatchError",
    "NotFoundError",
    "Options",
    "OutOfMemoryError",
    "PerRank",
    "Report",
    "Restored",
    "RouteError",
    "SafetensorError",
    "Save",
    "Stats",
    "StorageError",
    "Table",
    "TensorSpec",
    "Tensors",
    "Verdict",
    "disable",
    "doctor",
    "enable",
    "iter_tensors",
    "load",
    "load_into",
    "open",
    "prepare",
    "safe_open",
    "save",
    "save_async",
    "serialize",
    "serialize_file",
    "stats",
]

__version__: str = _native.version()
_watch_to_empty()

if TYPE_CHECKING:
    from . import dcp as dcp
    from . import flax as flax
    from . import lightning as lightning
    from . import numpy as numpy
    from . import torch as torch
    from . import transformers as transformers
else:

    def __getattr__(name: str) -> ModuleType:
        if name in ("dcp", "flax", "lightning", "numpy", "torch", "transformers"):
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
