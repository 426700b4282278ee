"""The programs. Each function prepares one, and returns the part that is timed."""

import os
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import safetensors.torch
import torch

import headrace

from ..loaders import GPU
from ..models import Model

Tensors: TypeAlias = Mapping[str, Any]
#: Returns the tensors to check, or a function that fetches them once the time has been taken.
Run: TypeAlias = Callable[[], Tensors | Callable[[], Tensors]]
Program: TypeAlias = Callable[[Model], Run]


def seconds_of(program: Program, model: Model, is_enabled: bool) -> float:
    """Runs in a new process, which cannot import a function of `__main__`."""
    if is_enabled:
        headrace.enable()
    torch.zeros(1, device=GPU)
    run = program(model)
    torch.cuda.synchronize()
    start = time.perf_counter()
    tensors = run()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    if program is not training_steps:
        model.check(tensors() if callable(tensors) else tensors)
    return seconds


def _load_files(model: Model, device: str = "cpu") -> dict[str, Any]:
    load_file = safetensors.torch.load_file
    return {name: each for file in model.files for name, each in load_file(file, device).items()}


def load_file_to_gpu(model: Model) -> Run:
    return lambda: _load_files(model, GPU)


def load_file_then_to(model: Model) -> Run:
    return lambda: {name: each.to(GPU) for name, each in _load_files(model).items()}


def load_state_dict(model: Model) -> Run:
    module = torch.nn.Module()
    for file in model.files:
        with headrace.safe_open(file, "pt") as opened:
            for name in opened.keys():  # noqa: SIM118
                *path, leaf = name.split(".")
                owner = module
                for word in path:
                    if word not in owner._modules:
                        owner.add_module(word, torch.nn.Module())
                    owner = owner.get_submodule(word)
                shape = opened.get_slice(name).get_shape()
                empty = torch.zeros(shape, dtype=torch.float16, device=GPU)
                owner.register_parameter(leaf, torch.nn.Parameter(empty))

    def run() -> Tensors:
        module.load_state_dict(_load_files(model))
        return module.state_dict()

    return run


def transformers_with_device_map(model: Model) -> Run:
    return _transformers_by(
        lambda kind, folder: kind.from_pretrained(folder, device_map=GPU), model
    )


def headrace_from_pretrained(model: Model) -> Run:
    load = headrace.transformers.from_pretrained
    return _transformers_by(lambda kind, folder: load(kind, folder, device=GPU), model)


def _transformers_by(load: Callable[[Any, str], Any], model: Model) -> Run:
    import transformers

    transformers.logging.disable_progress_bar()
    folder = os.path.dirname(model.files[0])

    def run() -> Tensors:
        loaded = load(transformers.LlamaForCausalLM, folder)
        return {name: each.detach() for name, each in loaded.named_parameters()}

    return run


def diffusers_then_to(model: Model) -> Run:
    import diffusers

    diffusers.logging.disable_progress_bar()
    load, folder = diffusers.FluxTransformer2DModel.from_pretrained, os.path.dirname(model.files[0])
    return lambda: load(folder, torch_dtype=torch.float16).to(GPU).state_dict()


def torch_load(model: Model) -> Run:
    return lambda: torch.load(model.files[0], map_location=GPU)


def torch_load_mapped(model: Model) -> Run:
    return lambda: torch.load(model.files[0], map_location=GPU, mmap=True)


def headrace_load(model: Model) -> Run:
    source = os.path.dirname(model.files[0]) if len(model.files) > 1 else model.files[0]
    return lambda: headrace.load(source, GPU)


def training_steps(model: Model) -> Run:
    """200 steps of a small transformer, whose time goes to Python and to launches. Each step moves
    a batch of 8 MiB from pageable memory, and casts its activations."""
    layer = torch.nn.TransformerEncoderLayer(512, 8, batch_first=True)
    network = torch.nn.TransformerEncoder(layer, 4).to(GPU, torch.bfloat16)
    optimizer, batch = torch.optim.AdamW(network.parameters()), torch.randn(32, 128, 512)

    def steps(count: int) -> Tensors:
        for _ in range(count):
            hidden = batch.to(GPU)
            for each in network.layers:
                hidden = each(hidden.to(torch.bfloat16)).to(torch.float32)
            loss = hidden.square().mean()
            torch.autograd.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            loss.cpu()
        return {}

    steps(3)
    return lambda: steps(200)


def to_cpu(model: Model) -> Run:
    tensors = headrace.load(model.files, GPU, engine=headrace.Engine())
    return lambda: {name: each.cpu() for name, each in tensors.items()}


def save_file(model: Model) -> Run:
    """From the GPU. safetensors returns while the file is still in the page cache, and Headrace
    when it is on the drive."""
    tensors = headrace.load(model.files, GPU, engine=headrace.Engine())
    path = os.path.join(os.path.dirname(model.files[0]), os.pardir, "saved.safetensors")

    def read_back() -> Tensors:
        saved = headrace.load(path, GPU)
        os.remove(path)
        return saved

    def run() -> Callable[[], Tensors]:
        safetensors.torch.save_file(dict(tensors), path)
        return read_back

    return run
