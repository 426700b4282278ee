"""Ways to load a model from a server. Each measurement has a process to itself."""

import os
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch

from ..models import Model

Tensors = Mapping[str, Any]
Load = Callable[[list[str]], Tensors]

DEVICE = "cuda:0" if os.path.exists("/dev/nvidiactl") else "cpu"


def adopt(variables: dict[str, str]) -> None:
    os.environ.update(variables)


def with_headrace() -> Load:
    import headrace

    return lambda urls: headrace.load(urls, DEVICE)


def with_single_reads() -> Load:
    import headrace

    def load(urls: list[str]) -> Tensors:
        with headrace.safe_open(urls, "pt", DEVICE) as model:
            names = model.keys()
            return {name: model.get_tensor(name) for name in names}

    return load


def with_runai() -> Load:
    from runai_model_streamer import SafetensorsStreamer

    def load(urls: list[str]) -> Tensors:
        with SafetensorsStreamer() as streamer:
            streamer.stream_files(urls, device=DEVICE)
            # Its tensors are views of a buffer that it fills again.
            return {name: each.to(DEVICE, copy=True) for name, each in streamer.get_tensors()}

    return load


def with_runai_views() -> Load:
    """Its best case on the host: a buffer for the whole model, and no copy out of that."""
    from runai_model_streamer import SafetensorsStreamer

    os.environ["RUNAI_STREAMER_MEMORY_LIMIT"] = "-1"

    def load(urls: list[str]) -> Tensors:
        with SafetensorsStreamer() as streamer:
            streamer.stream_files(urls, device=DEVICE)
            return {name: each.to(DEVICE) for name, each in streamer.get_tensors()}

    return load


def with_boto3() -> Load:
    import boto3
    import safetensors.torch

    client = boto3.client("s3")

    def load(urls: list[str]) -> Tensors:
        tensors: dict[str, Any] = {}
        with tempfile.TemporaryDirectory() as folder:
            for number, url in enumerate(urls):
                client.download_file(*url.removeprefix("s3://").split("/", 1), f"{folder}/{number}")
                tensors |= safetensors.torch.load_file(f"{folder}/{number}", DEVICE)
        return tensors

    return load


def _wake_memory(size: int) -> None:
    """A virtual machine gives idle memory back to its host, and its first use then takes many times
    as long as the copy into it. Memory that was freed a moment ago is still there."""
    numpy.ones(size, numpy.uint8)


def rate_of(
    loader: Callable[[], Load], urls: list[str], model: Model, variables: dict[str, str]
) -> float:
    """In GB/s. The bytes are checked afterwards."""
    os.environ.update(variables)
    load = loader()
    torch.zeros(1, device=DEVICE)
    _wake_memory(3 * model.bytes)
    start = time.perf_counter()
    tensors = load(urls)
    if DEVICE != "cpu":
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    model.check(tensors, DEVICE)
    return model.bytes / seconds / 1e9


def saving_rate(model: Model, url: str, uses_boto3: bool) -> float:
    import boto3
    import safetensors.torch

    import headrace

    tensors, client = headrace.load(model.files, DEVICE), boto3.client("s3")
    _wake_memory(3 * model.bytes)
    start = time.perf_counter()
    if uses_boto3:
        with tempfile.NamedTemporaryFile() as file:
            safetensors.torch.save_file(tensors, file.name)
            client.upload_file(file.name, *url.removeprefix("s3://").split("/", 1))
    else:
        headrace.save(tensors, url)
    seconds = time.perf_counter() - start
    del tensors
    model.check(headrace.load(url, DEVICE), DEVICE)
    return model.bytes / seconds / 1e9


def extra_memory(
    urls: list[str], model: Model, variables: dict[str, str], is_first: bool = True
) -> float:
    """The MiB by which the peak of host memory passes the tensors, in a load that needs slots."""
    import headrace

    def resident(field: str) -> int:
        with open("/proc/self/status") as status:
            return int(status.read().partition(f"{field}:")[2].split()[0]) << 10

    os.environ.update(variables)
    targets = {
        name: torch.zeros_like(each, dtype=torch.bfloat16)
        for name, each in headrace.load(model.files, DEVICE, engine=headrace.Engine()).items()
    }
    if not is_first:
        # Another engine brings in the code of libcurl and OpenSSL, which a process loads once.
        headrace.load_into(targets, urls, engine=headrace.Engine())
        for target in targets.values():
            target.zero_()
    with open("/proc/self/clear_refs", "w") as counters:
        counters.write("5")  # forgets the peak so far
    before = resident("VmRSS")
    headrace.load_into(targets, urls)
    extra = resident("VmHWM") - before
    model.check(targets, DEVICE)
    return extra / 2**20
