"""Measures loads and saves over loopback beside peers, and prints Markdown tables.

It loads to the GPU where there is one, and else into host memory.
"""

import argparse
import contextlib
import functools
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .. import page_cache
from ..models import Model, decoder, write_model, write_weights
from ..processes import fresh_process
from ..servers.minio import run_minio
from ..servers.nginx import run_nginx
from ..servers.process import find_program, free_port, serving
from ..tables import table
from ..trial import take_turns
from . import loaders
from .loaders import rate_of, with_headrace

Trials = Mapping[str, Callable[[], float]]


def alone(work: Callable[..., float], *arguments: Any) -> Callable[[], float]:
    def trial() -> float:
        with fresh_process() as process:
            process.submit(loaders.adopt, dict(os.environ)).result()
            return process.submit(work, *arguments).result()

    return trial


@contextlib.contextmanager
def web_server(model: Model, rate: float, latency: float) -> Iterator[list[str]]:
    folder, port = Path(model.files[0]).parent, free_port()
    command = [sys.executable, "-m", "benchmarks.servers.ranges", folder, port, rate, latency]
    with serving(list(map(str, command)), port, folder / "log"):
        yield [f"http://127.0.0.1:{port}/{Path(file).name}" for file in model.files]


def from_nginx(model: Model, urls: list[str]) -> Trials:
    ways = {"load": with_headrace, "safe_open": loaders.with_single_reads}
    settings = {"trusting the dates": {"HEADRACE_TRUST_SERVER_DATES": "1"}, "by default": {}}
    return {
        f"{way}, {setting}": alone(rate_of, loader, urls, model, variables)
        for way, loader in ways.items()
        for setting, variables in settings.items()
    }


def from_s3(model: Model, urls: list[str]) -> Trials:
    ways = {
        "Headrace": with_headrace,
        "Run:ai streamer": loaders.with_runai,
        "Run:ai streamer, one buffer and no copy": loaders.with_runai_views,
        "boto3, then safetensors": loaders.with_boto3,
    }
    return {name: alone(rate_of, way, urls, model, {}) for name, way in ways.items()}


def packed_from_s3(minio: Any, folder: Path, layers: int) -> Trials:
    trials = {}
    for form, codec in {"packed": "ans", "plain": None}.items():
        with fresh_process() as process:
            arguments = (folder / form, decoder(layers), codec, loaders.DEVICE)
            model = process.submit(write_weights, *arguments).result()
        minio.client().upload_file(model.files[0], "models", form)
        os.remove(model.files[0])
        trials[form] = alone(rate_of, with_headrace, [f"s3://models/{form}"], model, {})
    os.sync()
    return trials


def from_cache(model: Model, urls: list[str], folder: Path, is_warm: bool) -> Trials:
    cache = {"HEADRACE_CACHE_DIR": str(folder)}
    alone(rate_of, with_headrace, urls, model, cache)()
    os.sync()

    def trial(source: list[str], files: list[str]) -> float:
        page_cache.fill(files) if is_warm else page_cache.drop(files)
        return alone(rate_of, with_headrace, source, model, cache)()

    entries = [str(entry) for entry in folder.glob("*/" + "?" * 64)]
    return {
        "cache hit": functools.partial(trial, urls, entries),
        "local file": functools.partial(trial, model.files, model.files),
    }


def measure(folder: Path, layers: int) -> Iterator[tuple[str, Callable[[], Trials]]]:
    model = write_model(folder / "model", decoder(layers), 2)
    tight = {"HEADRACE_PINNED_BUDGET": "64MiB"}
    with web_server(model, 50e6, 0.05) as urls:
        yield (
            "slow connections",
            lambda: {
                "default options": alone(rate_of, with_headrace, urls, model, {}),
                "one connection": alone(
                    rate_of, with_headrace, urls, model, {"HEADRACE_CONNECTIONS": "1"}
                ),
            },
        )
        yield (
            "memory",
            lambda: {
                "MiB, default budget of 256": alone(loaders.extra_memory, urls, model, {}),
                "MiB, budget of 64": alone(loaders.extra_memory, urls, model, tight),
                "MiB, the same after another engine's load": alone(
                    loaders.extra_memory, urls, model, tight, False
                ),
            },
        )
    if program := find_program("nginx"):
        with run_nginx(program, free_port(), folder / "nginx", folder) as url:
            urls = [f"{url}/{Path(file).name}" for file in model.files]
            yield "nginx", lambda: from_nginx(model, urls)
    (folder / "s3").mkdir()
    with run_minio(find_program("minio") or "minio", folder / "s3") as minio:
        os.environ.update(minio.variables)
        minio.client().create_bucket(Bucket="models")
        for file in model.files:
            minio.client().upload_file(file, "models", Path(file).name)
        os.sync()
        urls = [f"s3://models/{Path(file).name}" for file in model.files]
        yield "S3", lambda: from_s3(model, urls)
        yield "packed, S3", lambda: packed_from_s3(minio, folder, layers)
        yield "cache, warm", lambda: from_cache(model, urls, folder / "cache", True)
        yield "cache, cold", lambda: from_cache(model, urls, folder / "cache", False)
        yield (
            "save",
            lambda: {
                "Headrace": alone(loaders.saving_rate, model, "s3://models/saved", False),
                "safetensors, then boto3": alone(
                    loaders.saving_rate, model, "s3://models/saved", True
                ),
            },
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.remote", description=__doc__)
    parser.add_argument("--folder", default="/var/tmp", help="on a drive")
    parser.add_argument("--layers", type=int, default=6, help="of half a GB each")
    parser.add_argument("--parts", nargs="+", default=[""], help="how their names begin")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        for part, trials in measure(Path(folder), arguments.layers):
            if not part.startswith(tuple(arguments.parts)):
                continue
            figures = take_turns(trials(), arguments.repeats)
            first = statistics.median(next(iter(figures.values())))
            for name, each in figures.items():
                median = statistics.median(each)
                spread = f"{median:.3g} ({min(each):.3g} to {max(each):.3g})"
                rows.append([part, name, spread, f"{first / median:.2f}"])
    print(f"To {loaders.DEVICE}, with {len(os.sched_getaffinity(0))} cores\n")
    print(table(["part", "way", "GB/s (range)", "the first, as a multiple"], rows))


if __name__ == "__main__":
    main()
