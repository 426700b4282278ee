"""Every kind of write, each into a folder of its own that holds an earlier version.

python mount_writes.py FOLDER BUCKET SOURCES URL COMMAND

It is run beside a mount of BUCKET at FOLDER, and prints what became of each write, as JSON.
"""

import json
import os
import pathlib
import subprocess
import sys
import warnings

import numpy
import pyarrow.parquet
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from files import assert_same

import headrace
import headrace.dcp

SIZE = 1 << 18
NEW = {"a": torch.arange(SIZE), "b": torch.arange(SIZE) * 2}
OLD = {name: -tensor for name, tensor in NEW.items()}
mount, bucket, sources = map(pathlib.Path, sys.argv[1:4])
url, program = sys.argv[4:]
WRITES = {}


def write(function):
    """The function writes `tensors` into `folder`, and returns a function that reads them."""
    WRITES[function.__name__] = function
    return function


def loader(path):
    return lambda: headrace.load(path, "cpu")


def restorer(folder):
    def restore():
        state = {name: torch.zeros_like(tensor) for name, tensor in NEW.items()}
        headrace.Checkpoints(folder).restore(state)
        return state

    return restore


def command(*words):
    done = subprocess.run([program, *words], capture_output=True, text=True)
    if done.returncode != 0:
        raise headrace.StorageError(done.stderr)


def source_of(tensors):
    headrace.save(tensors, sources / "model", max_shard_size=8 * SIZE)
    return sources / "model"


@write
def save(folder, tensors):
    headrace.save(tensors, folder / "model.safetensors")
    return loader(folder)


@write
def packed_save(folder, tensors):
    headrace.save(tensors, folder / "model.safetensors.hrpack", codec="lz4")
    return loader(folder)


@write
def sharded_save(folder, tensors):
    headrace.save(tensors, folder, max_shard_size=8 * SIZE)
    return loader(folder)


@write
def save_async(folder, tensors):
    headrace.save_async(tensors, folder / "model.safetensors").result()
    return loader(folder)


@write
def checkpoints(folder, tensors):
    headrace.Checkpoints(folder, keep=1).save(1 + (tensors is NEW), tensors).result()
    return restorer(folder)


@write
def mirror(folder, tensors):
    run = headrace.Checkpoints(sources / "run", keep=1, mirror=folder)
    run.save(1 + (tensors is NEW), tensors).result()
    return restorer(folder)


@write
def dcp_writer(folder, tensors):
    try:
        dcp.save(tensors, storage_writer=headrace.dcp.Writer(folder, overwrite=True))
    except dcp.CheckpointException as error:
        raise error.failures[0][0] from None
    return loader(folder)


@write
def cp(folder, tensors):
    command("cp", source_of(tensors), folder)
    return loader(folder)


@write
def pack(folder, tensors):
    command("pack", source_of(tensors), folder)
    return loader(folder)


@write
def convert(folder, tensors):
    command("convert", source_of(tensors), folder / "new/model.safetensors")
    return loader(folder / "new")


@write
def hooked_save_file(folder, tensors):
    headrace.enable()
    try:
        safetensors.torch.save_file(tensors, folder / "model.safetensors")
    finally:
        headrace.disable()
    return loader(folder)


@write
def prepare(folder, tensors):
    rows = torch.stack(list(tensors.values())).tolist()
    pyarrow.parquet.write_table(pyarrow.table({"rows": rows}), sources / "rows.parquet")
    target = headrace.prepare(sources / "rows.parquet", folder / str(tensors is NEW), column="rows")
    # A folder that is prepared already needs no write, so any mount will do.
    headrace.prepare(sources / "rows.parquet", mount / "prepare" / target.name, column="rows")
    shard = loader(next(target.glob("shard-*")))
    return lambda: dict(zip(tensors, shard()["rows"], strict=True))


@write
def file(folder, tensors):
    with headrace.open(folder / "raw", "w") as out:
        out.write(torch.stack(list(tensors.values())), 0).result()
    return lambda: rows_of(numpy.fromfile(folder / "raw", "i8"))


@write
def scatter(folder, tensors):
    if tensors is OLD:
        numpy.save(folder / "rows.npy", numpy.zeros((2, SIZE), "i8"))
    table = headrace.Table(folder / "rows.npy", device="cpu", mode="r+")
    table.scatter([0, 1], torch.stack(list(tensors.values())))
    return lambda: rows_of(numpy.load(folder / "rows.npy"))


def rows_of(array):
    return dict(zip(NEW, torch.from_numpy(array).reshape(2, SIZE), strict=True))


def files_in(folder):
    return {each: each.is_file() and each.read_bytes() for each in folder.rglob("*")}


def outcome_of(name, attempt):
    """`attempt` returns the text of a refusal, or None."""
    counter = pathlib.Path(f"{bucket}.written")
    before, written = files_in(bucket / name), counter.stat().st_size
    refusal = attempt()
    return {
        "refusal": refusal,
        "written": counter.stat().st_size - written,
        "is_unchanged": files_in(bucket / name) == before,
        "hidden": [each.name for each in (bucket / name).rglob(".*")],
    }


def replace(name):
    (bucket / name).mkdir()
    WRITES[name](bucket / name, OLD)

    def attempt():
        try:
            read = WRITES[name](mount / name, NEW)
        except (headrace.Error, safetensors.SafetensorError) as error:
            return str(error)
        assert_same(read(), NEW)
        return None

    return outcome_of(name, attempt)


def fill_cache(name, source, **options):
    (bucket / name).mkdir()

    def attempt():
        engine = headrace.Engine(headrace.Options(**options))
        loads = [headrace.load(source, "cpu", engine=engine) for _ in range(2)]
        for loaded in loads:
            assert_same(loaded, headrace.load(url, "cpu"))
        reasons = [each for each in loads[0].report.fallbacks if each["code"] == "cache_unusable"]
        assert reasons or "remote" not in loads[1].report.routes, name
        return reasons[0]["message"] if reasons else None

    return outcome_of(name, attempt)


def capture():
    try:
        command("doctor", sources, "--capture", mount / "capture/facts.json")
    except headrace.Error as error:
        return str(error)
    return command("doctor", "--from", mount / "capture/facts.json")


warnings.simplefilter("ignore")
os.environ["HF_HUB_CACHE"] = str(mount / "hub_cache")
outcomes = {name: replace(name) for name in WRITES}
outcomes["node_cache"] = fill_cache("node_cache", url, cache_dir=mount / "node_cache")
outcomes["hub_cache"] = fill_cache("hub_cache", "hf://org/repo")
(bucket / "capture").mkdir()
outcomes["capture"] = outcome_of("capture", capture)
print(json.dumps(outcomes))
