"""The models that the programs load. The Llama has the same tensors in every format."""

import dataclasses
import functools
import json
import os
import warnings
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import headrace

from ..models import Model, decoder, write_llama, write_model
from ..processes import fresh_process

_GGUF_TOKENS = 150_000


class Files:
    """Writes each model when it is first asked for."""

    def __init__(self, folder: Path, layers: int) -> None:
        self._folder, self._layers = folder, layers
        self.get = functools.cache(self._write)

    def _write(self, kind: str) -> Model:
        stem = self._folder / kind
        if kind == "llama":
            return write_llama(stem, self._layers)
        if kind == "flux":
            return _write_flux(stem, self._layers // 2)
        if kind == "tiny":
            shapes = {
                name: (rows // 24 // 4 * 4, *(size // 4 for size in rest))
                for name, (rows, *rest) in decoder(2).items()
            }
            return write_model(stem, shapes, 1)
        if kind == "small":
            return write_model(stem, {f"experts.{i}.weight": (128, 256) for i in range(50_000)}, 1)
        name, _, saved_as = kind.partition(".")
        source = self.get(name)
        with fresh_process() as process:
            process.submit(_save_as, source.files, saved_as, stem).result()
        os.sync()
        files = sorted(map(str, stem.iterdir())) if stem.is_dir() else [str(stem)]
        return dataclasses.replace(source, files=files)


def _save_as(files: list[str], kind: str, path: Path) -> None:
    """Saves with each format's own library."""
    tensors = {k: v for file in files for k, v in safetensors.torch.load_file(file).items()}
    if kind == "pt":
        torch.serialization.set_crc32_options(False)  # no loader checks them
        torch.save(tensors, path)
    elif kind == "dcp":
        from torch.distributed.checkpoint.state_dict_saver import save

        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        torch.serialization.set_crc32_options(False)
        save(tensors, checkpoint_id=path)
    elif kind == "gguf":
        _save_gguf(tensors, path)
    else:
        headrace.save(tensors, path)


def _save_gguf(tensors: dict[str, Any], path: Path) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list([f"token{number}" for number in range(_GGUF_TOKENS)])
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _write_flux(folder: Path, layers: int) -> Model:
    import diffusers

    with torch.device("meta"):
        module = diffusers.FluxTransformer2DModel(num_layers=layers, num_single_layers=layers)
    module.save_config(folder)
    shapes = {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
    model = write_model(folder / "model", shapes, 2)
    places: dict[str, str] = {}
    for file in model.files:
        with headrace.safe_open(file, "np") as opened:
            places |= dict.fromkeys(opened.keys(), Path(file).name)
    index = {"metadata": {"total_size": model.bytes}, "weight_map": places}
    (folder / "diffusion_pytorch_model.safetensors.index.json").write_text(json.dumps(index))
    return model
