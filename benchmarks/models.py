"""Models of random F16 or of normal BF16, with a checksum of every tensor."""

import dataclasses
import json
import math
import os
import shutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy
import torch

import headrace

from .processes import fresh_process

Shapes = dict[str, tuple[int, ...]]
# Clears the low bits of each value, so that it is exact in BF16, and its top exponent bit, so
# that it is finite. One checksum then serves a load that converts.
_MASK = numpy.uint64(0xBFF8BFF8BFF8BFF8)


@dataclasses.dataclass(frozen=True)
class Model:
    files: list[str]
    bytes: int
    checksums: dict[str, int]

    def check(self, tensors: Mapping[str, Any], device: str = "cuda") -> None:
        on_device = {name: torch.as_tensor(each).to(device) for name, each in tensors.items()}
        if len({each.shape for each in on_device.values()}) == 1:  # many small ones, summed at once
            rows = torch.stack(list(on_device.values())).flatten(1)
            found = dict(zip(on_device, _row_checksums(rows), strict=True))
        else:
            found = {name: checksum(each) for name, each in on_device.items()}
        if found != self.checksums:
            raise ValueError("the loader delivered wrong bytes")


def checksum(tensor: Any) -> int:
    """The sum of the 64-bit words, each times an odd number that its position gives."""
    return _row_checksums(torch.as_tensor(tensor).reshape(1, -1))[0]


def _row_checksums(rows: torch.Tensor) -> list[int]:
    words = rows.to(torch.float16).view(torch.int64)
    totals = words.new_zeros(len(words))
    for number, part in enumerate(torch.split(words, 1 << 20, dim=1)):
        first = (number << 21) + 1
        totals += (
            part * torch.arange(first, first + 2 * part.shape[1], 2, device=part.device)
        ).sum(1)
    return [total % 2**64 for total in totals.tolist()]


def decoder(layers: int) -> Shapes:
    """The tensors of a model like Llama 3 8B."""
    width, hidden = 4096, 14336
    shapes: Shapes = {"model.embed_tokens.weight": (8016 * layers, width)}
    for layer in range(layers):
        parts = {
            "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
            "mlp.down_proj": (width, hidden),
            "mlp.gate_proj": (hidden, width),
            "mlp.up_proj": (hidden, width),
            "self_attn.k_proj": (1024, width),
            "self_attn.o_proj": (width, width),
            "self_attn.q_proj": (width, width),
            "self_attn.v_proj": (1024, width),
        }
        shapes |= {f"model.layers.{layer}.{part}.weight": shape for part, shape in parts.items()}
    return shapes


def write_file(path: Path, shapes: Shapes) -> dict[str, int]:
    header, end = {}, 0
    for name in sorted(shapes):
        begin, end = end, end + 2 * math.prod(shapes[name])
        header[name] = {"dtype": "F16", "shape": shapes[name], "data_offsets": [begin, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    random = numpy.random.SFC64()
    checksums = {}
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in header:
            words = random.random_raw(math.prod(shapes[name]) // 4)
            words &= _MASK
            checksums[name] = checksum(words.view(numpy.float16))
            file.write(words.data)
        file.flush()
        os.fsync(file.fileno())
    return checksums


def write_model(stem: Path, shapes: Shapes, shards: int) -> Model:
    names = list(shapes)
    each = math.ceil(len(names) / shards)
    parts = [
        {name: shapes[name] for name in names[at : at + each]} for at in range(0, len(names), each)
    ]
    files = [stem.with_suffix(f".{shard}.safetensors") for shard in range(shards)]
    with ThreadPoolExecutor() as threads:
        written = list(threads.map(write_file, files, parts))
    size = sum(2 * math.prod(shape) for shape in shapes.values())
    return Model(list(map(str, files)), size, {k: v for part in written for k, v in part.items()})


def write_weights(
    path: Path, shapes: Shapes, codec: str | None = None, device: str = "cpu"
) -> Model:
    """BF16 from N(0, 0.02), which packs as trained weights do."""
    tensors = {
        name: torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(0, 0.02)
        for name, shape in shapes.items()
    }
    checksums = {name: checksum(each) for name, each in tensors.items()}
    return Model([str(path)], headrace.save(tensors, path, codec=codec).bytes, checksums)


def write_llama(folder: Path, layers: int) -> Model:
    """As transformers would save it, with tied embeddings."""
    shapes = decoder(layers) | {"model.norm.weight": (4096,)}
    folder.mkdir()
    model = write_model(folder / "model", shapes, 2)
    places: dict[str, str] = {}
    for file in model.files:
        with headrace.safe_open(file, "np") as opened:
            places |= dict.fromkeys(opened.keys(), Path(file).name)
    config = {
        "model_type": "llama",
        "dtype": "float16",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": shapes["model.embed_tokens.weight"][0],
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config))
    index = {"metadata": {"total_size": model.bytes}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return model


class Models:
    """Writes each model when it is first asked for, and "new tmpfs" every time."""

    def __init__(self, on_disk: Path, in_memory: Path, layers: int) -> None:
        self._on_disk, self._in_memory, self._layers = on_disk, in_memory, layers
        self._written: dict[str, Model] = {}

    def get(self, kind: str) -> Model:
        if kind == "new tmpfs":
            self._written.pop("tmpfs", None)
            kind = "tmpfs"
        if kind not in self._written:
            self._written[kind] = self._write(kind)
        return self._written[kind]

    def remove_all_but(self, kinds: set[str]) -> None:
        if any("tmpfs" in kind for kind in kinds):
            kinds = kinds | {"large", "tmpfs"}
        for kind in self._written.keys() - kinds:
            for file in self._written.pop(kind).files:
                os.remove(file)

    def _write(self, kind: str) -> Model:
        stem = self._on_disk / kind
        if kind == "tmpfs":
            large = self.get("large")
            with ThreadPoolExecutor() as threads:
                copies = threads.map(lambda path: shutil.copy(path, self._in_memory), large.files)
            return dataclasses.replace(large, files=list(map(str, copies)))
        if kind == "llama":
            return write_llama(stem, self._layers)
        shapes = decoder(self._layers * (5 if kind.endswith("huge") else 1))
        if kind.endswith("small"):
            shapes = {f"experts.{i}.weight": (128, 256) for i in range(50_000)}
        if kind.startswith("packed"):
            with fresh_process() as process:  # this one keeps no memory on the GPU
                return process.submit(write_weights, stem, shapes, "ans", "cuda").result()
        if kind == "tenth":
            shapes = {name: (shape[0] // 40 * 4, *shape[1:]) for name, shape in shapes.items()}
        return write_model(stem, shapes, {"small": 1, "huge": 10}.get(kind, 2))
