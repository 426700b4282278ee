"""Each loader, as its own manual says to call it.

A function here imports what it needs, and returns the call to be timed.
"""

import functools
import json
import os
from collections.abc import Callable
from typing import Any

import torch

Tensors = dict[str, Any]
Load = Callable[[list[str]], Tensors]
GPU = "cuda:0"


def headrace_load(**arguments: Any) -> Load:
    import headrace

    return lambda files: headrace.load(files, **arguments)


def headrace_loop() -> Load:
    import headrace

    def load(files: list[str]) -> Tensors:
        tensors = {}
        for path in files:
            with headrace.safe_open(path, "pt", GPU) as file:
                for name in file.keys():  # noqa: SIM118
                    tensors[name] = file.get_tensor(name)
        return tensors

    return load


def pretrained(with_headrace: bool) -> Load:
    import transformers

    import headrace.transformers

    auto = transformers.AutoModelForCausalLM
    transformers.logging.disable_progress_bar()
    auto._model_mapping[transformers.LlamaConfig]  # imports the model's code

    def load(files: list[str]) -> Tensors:
        folder = os.path.dirname(files[0])
        if with_headrace:
            model = headrace.transformers.from_pretrained(auto, folder, device=GPU)
        else:
            model = auto.from_pretrained(folder, device_map=GPU)
        return {name: each.detach() for name, each in model.named_parameters()}

    return load


def each_file(load_file: Callable[[str], Tensors]) -> Load:
    return lambda files: {name: value for path in files for name, value in load_file(path).items()}


def safetensors_torch(**arguments: Any) -> Load:
    from safetensors.torch import load_file

    return each_file(lambda path: load_file(path, GPU, **arguments))


def safetensors_numpy() -> Load:
    from safetensors.numpy import load_file

    return each_file(load_file)


def fastsafetensors(**arguments: Any) -> Load:
    from fastsafetensors import SafeTensorsFileLoader

    def load(files: list[str]) -> Tensors:
        loader = SafeTensorsFileLoader(None, GPU, nogds=True)
        loader.add_filenames({0: files})
        buffers = loader.copy_files_to_device(**arguments)
        return {name: buffers.get_tensor(name) for name in loader.get_keys()}

    return load


def instanttensor(backend: str | None = None, **arguments: Any) -> Load:
    from instanttensor import Backend, safe_open

    def load(files: list[str]) -> Tensors:
        with safe_open(files, "pt", GPU, backend=backend and Backend[backend], **arguments) as file:
            return dict(file.tensors())

    return load


def runai() -> Load:
    from runai_model_streamer import SafetensorsStreamer

    def load(files: list[str]) -> Tensors:
        with SafetensorsStreamer() as streamer:
            streamer.stream_files(files, device=GPU)
            return {name: tensor.to(GPU) for name, tensor in streamer.get_tensors()}

    return load


def kvikio() -> Load:
    """It knows no format, so this reads the headers for it. The models are all of F16."""
    from kvikio import CuFile

    def load(files: list[str]) -> Tensors:
        tensors, reads, opened = {}, [], []
        for path in files:
            with open(path, "rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                start = file.tell()
            opened.append(CuFile(path))
            for name, entry in header.items():
                tensors[name] = torch.empty(entry["shape"], dtype=torch.float16, device=GPU)
                offset = start + entry["data_offsets"][0]
                reads.append(opened[-1].pread(tensors[name], file_offset=offset))
        for read in reads:
            read.get()
        return tensors

    return load


def configured(loader: Callable[[], Load], **variables: str) -> Load:
    os.environ.update(variables)
    return loader()


LOADERS: dict[str, Callable[[], Load]] = {
    "Headrace": headrace_load,
    "Headrace, NumPy": functools.partial(headrace_load, framework="np"),
    "Headrace, to BF16": functools.partial(headrace_load, dtype=torch.bfloat16),
    "Headrace, to F16": functools.partial(headrace_load, dtype=torch.float16),
    "Headrace, safe_open": headrace_loop,
    "Headrace, from_pretrained": functools.partial(pretrained, True),
    "transformers": functools.partial(pretrained, False),
    "safetensors": safetensors_torch,
    "safetensors, pread": functools.partial(safetensors_torch, backend="pread"),
    "safetensors, NumPy": safetensors_numpy,
    "fastsafetensors": fastsafetensors,
    "fastsafetensors, 64 MiB blocks": functools.partial(
        fastsafetensors, max_copy_block_size=64 << 20
    ),
    "fastsafetensors, buffered": functools.partial(
        configured, fastsafetensors, FASTSAFETENSORS_ODIRECT="0"
    ),
    "InstantTensor": instanttensor,
    "InstantTensor, depth 16": functools.partial(instanttensor, io_depth=16),
    "InstantTensor, mmap": functools.partial(instanttensor, "MMAP"),
    "Run:ai streamer": runai,
    "Run:ai streamer, buffered": functools.partial(
        configured, runai, RUNAI_STREAMER_FS_STRATEGY="sync_buffered"
    ),
    "Run:ai streamer, 32 readers": functools.partial(
        configured, runai, RUNAI_STREAMER_CONCURRENCY="32"
    ),
    "KvikIO": kvikio,
    "KvikIO, 16 threads": functools.partial(configured, kvikio, KVIKIO_NTHREADS="16"),
    "KvikIO, 16 threads, no cuFile": functools.partial(
        configured, kvikio, KVIKIO_NTHREADS="16", KVIKIO_COMPAT_MODE="ON"
    ),
    "KvikIO, 16 threads, O_DIRECT": functools.partial(
        configured, kvikio, KVIKIO_NTHREADS="16", KVIKIO_AUTO_DIRECT_IO_READ="1"
    ),
}
