"""A server that tells versions apart only by date and size, and a replacement that keeps both."""

import functools
import itertools
import json
import math
import re
import shutil
import signal
import threading
import time

import numpy
import pytest
import safetensors.numpy
import torch
from servers import MiB, engine, when
from test_dataset_tokens import write_megatron
from test_http_versions import DATED, DATED_TAGS, REAL_DATE, SAVERS, STRAY_AT, load, serving_with
from torch.distributed import checkpoint as dcp

import headrace


class Replaced:
    """Serves the files that `write(folder, 0)` makes. Once `after` bytes have gone out, those of
    `write(folder, 1)` take their place."""

    def __init__(self, web, write, kind="nginx"):
        self.after, self._web, self._turn, self._kind = math.inf, web, threading.Lock(), kind
        for version in (0, 1):
            (folder := web.folder / str(version)).mkdir()
            name = write(folder, version)
        self.size = sum(path.stat().st_size for path in folder.iterdir())
        (web.folder / "0").rename(web.folder / "now")
        self.url = f"{web.url}/now/{name}"
        web.script = self._script

    def _script(self, request):
        folder = self._web.folder
        with self._turn:
            if sum(self._web.counts) >= self.after:
                self.after = math.inf
                shutil.rmtree(folder / "now")
                (folder / "1").rename(folder / "now")
            path = folder / request.path[1:]
            size = path.stat().st_size if path.exists() else 0
            headers = DATED.get(self._kind) or DATED_TAGS[self._kind](size)
            return serving_with({"Last_Modified": REAL_DATE} | headers)(request)


def layers(version, numbers=range(48)):
    """One byte of each layer tells the version."""
    (layer := numpy.zeros(MiB, "u1"))[STRAY_AT] = version
    return {f"{number:02}": layer for number in numbers}


def one_file(folder, version, save=safetensors.numpy.save_file):
    save(layers(version), folder / "m.safetensors")
    return "m.safetensors"


def shards(folder, version):
    weight_map = {}
    for first in range(0, 48, 6):
        part, name = layers(version, range(first, first + 6)), f"from-{first:02}.safetensors"
        safetensors.numpy.save_file(part, folder / name)
        weight_map |= dict.fromkeys(part, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return ""


def rows_of(version):
    """32 MiB. Outside the first 64 KiB and the dataset's samples, a column tells the version."""
    rows = numpy.zeros((2048, 4096), "i4")
    rows[:, 0] = numpy.arange(2048)
    rows[4:, 2000] = version
    return rows


def array(folder, version):
    numpy.save(folder / "a.npy", rows_of(version))
    return "a.npy"


def by_load(url, **options):
    return load(url, **options).values()


def by_iteration(url):
    return (each for _, each in headrace.iter_tensors(url, framework="np", engine=engine()))


def by_single_reads(url):
    with headrace.safe_open(url, "np", engine=engine()) as file:
        yield from map(file.get_tensor, file.keys())


def by_gathers(url):
    with headrace.safe_open(url, "np", engine=engine()) as file:
        for name in file.keys():  # noqa: SIM118 - it is no dict
            yield {STRAY_AT: file.get_slice(name)[[STRAY_AT]][0]}


def by_one_raw_read(url):
    with headrace.open(url, engine=engine()) as file:
        file.read(data := bytearray(file.size), 0).result()
    return safetensors.numpy.load(bytes(data)).values()


def by_raw_reads(url):
    with headrace.open(url, engine=engine()) as file:
        for offset in range(file.size % MiB, file.size, MiB):
            file.read(data := bytearray(MiB), offset).result()
            yield numpy.frombuffer(data, "u1")


def rows_by_table(url):
    table = headrace.Table(url, framework="np", engine=engine())
    for index in numpy.random.default_rng(0).permutation(2048).reshape(64, -1):
        yield from table.gather(index)


def rows_by_dataset(url, **options):
    options = {"memory_budget": "4MiB"} | options
    for batch in headrace.Dataset(url, 16, framework="np", engine=engine(), **options):
        yield from batch


def rows_by_shuffle(url, **options):
    return rows_by_dataset(url, shuffle=True, shuffle_window_bytes="1MiB", **options)


def rows_by_rank(url):
    return rows_by_shuffle(url, rank=1, world_size=2)


def until_changed(items):
    """What arrives, and whether a failure for a change ends it."""
    arrived = []
    try:
        for item in items():
            arrived.append(item)
    except headrace.StorageError as error:
        if not re.search("was changed.*bytes at offset", str(error)):
            raise
        return arrived, True
    return arrived, False


MODEL_READS = [by_load, by_iteration, by_single_reads]
READS = [(one_file, read) for read in (*MODEL_READS, by_one_raw_read, by_raw_reads)]
READS += [(shards, read) for read in MODEL_READS]


@pytest.mark.parametrize("kind", ["nginx", "date"])
@pytest.mark.parametrize(("write", "read"), READS)
@pytest.mark.parametrize("served", [3, 12, 40, 75, 100])
def test_a_replacement_under_the_old_date_is_never_mixed_in(web, kind, write, read, served):
    server = Replaced(web, write, kind)
    server.after = served * MiB
    arrived, has_failed = until_changed(lambda: read(server.url))
    assert len({layer[STRAY_AT] for layer in arrived}) <= 1
    assert len(arrived) == 48 or has_failed


@pytest.mark.parametrize("read", [rows_by_table, rows_by_dataset, rows_by_shuffle, rows_by_rank])
@pytest.mark.parametrize("served", [2, 9, 20, 35, 50])
def test_rows_and_records_are_of_one_version(web, read, served):
    server = Replaced(web, array)
    server.after = served * MiB
    arrived, has_failed = until_changed(lambda: read(server.url))
    assert len({row[2000] for row in arrived if row[0] >= 4}) <= 1
    assert len(arrived) == (1024 if read is rows_by_rank else 2048) or has_failed


@pytest.mark.parametrize("batches", [20, 128])
def test_a_later_pass_keeps_to_the_version_of_the_earlier_ones(web, batches):
    def write(folder, version):
        (rows := rows_of(0))[100:900, 2000] = version
        numpy.save(folder / "a.npy", rows)
        return "a.npy"

    server = Replaced(web, write)
    data = headrace.Dataset(server.url, 16, framework="np", engine=engine(), memory_budget="1MiB")
    assert len(list(itertools.islice(data, batches))) == batches
    server.after = 0
    for _ in range(2):
        data.load_state_dict(data.state_dict())
        with pytest.raises(headrace.StorageError, match="was changed"):
            list(itertools.chain(data, data))


@pytest.mark.parametrize("small_first", [False, True])
def test_a_shard_that_came_in_one_reply_belongs_to_the_version_too(web, small_first):
    def write(folder, version):
        safetensors.numpy.save_file(layers(version, [0]), folder / "large.safetensors")
        safetensors.numpy.save_file({"small": numpy.array([version])}, folder / "small.safetensors")
        return ""

    server = Replaced(web, write)
    urls = [f"{server.url}{name}.safetensors" for name in ("large", "small")]
    with headrace.safe_open(urls, "np", engine=engine()) as file:
        if small_first:
            assert file.get_tensor("small") == 0
        server.after = 0
        with pytest.raises(headrace.StorageError, match=r"small\.safetensors: was changed"):
            file.get_tensor("00")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_files_of_a_dcp_checkpoint_share_a_version(web):
    def write(folder, version):
        state = {name: torch.tensor(layer) for name, layer in layers(version, range(4)).items()}
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, single_file_per_rank=False))
        if version:
            shutil.copy(folder.parent / "0" / ".metadata", folder)
        return ""

    server = Replaced(web, write)
    with headrace.safe_open(server.url, "np", engine=engine()) as file:
        assert file.get_tensor("03")[STRAY_AT] == 0
        server.after = 0
        with pytest.raises(headrace.StorageError, match="was changed"):
            file.get_tensor("00")


def test_an_index_of_documents_belongs_to_the_version_of_its_tokens(web):
    def write(folder, version):
        index = write_megatron(folder / "a").with_suffix(".idx")
        data = bytearray(index.read_bytes())
        data[40] += version  # a sequence's length, which moves no document
        index.write_bytes(data)
        return "a.bin"

    server = Replaced(web, write)
    options = {"record_shape": [64], "documents": True, "memory_budget": "16KiB"}
    batches = iter(headrace.Dataset(server.url, 4, framework="np", engine=engine(), **options))
    next(batches)
    server.after = 0
    with pytest.raises(headrace.StorageError, match=r"a\.idx: was changed"):
        list(batches)


def test_gathers_from_one_open_file_are_of_one_version(web):
    rows = by_gathers((server := Replaced(web, one_file)).url)
    next(rows)
    server.after = 0
    with pytest.raises(headrace.StorageError, match="was changed"):
        next(rows)


def test_a_replaced_file_with_checksums_is_not_called_damaged(web):
    server = Replaced(web, functools.partial(one_file, save=headrace.save))
    server.after = 10 * MiB
    with pytest.raises(headrace.StorageError, match="was changed"):
        load(server.url)


def test_a_read_whose_second_read_was_interrupted_does_not_succeed(web):
    server, interrupted = Replaced(web, one_file), threading.Lock()
    serve = web.script

    def script(request):
        if sum(web.counts) >= server.size:
            if interrupted.acquire(blocking=False):
                signal.raise_signal(signal.SIGINT)
            time.sleep(1)
        return serve(request)

    web.script = script
    with headrace.open(server.url, engine=engine()) as file:
        transfer = file.read(bytearray(file.size), 0)
        with pytest.raises(KeyboardInterrupt):
            transfer.result()
        with pytest.raises(headrace.StorageError):
            transfer.result()


def test_a_copy_does_not_mix_a_replacement_in(web, run, tmp_path):
    server = Replaced(web, one_file)
    server.after = 20 * MiB
    assert "was changed" in run("cp", server.url, tmp_path / "copy").stderr
    assert not (tmp_path / "copy").exists()


@pytest.mark.parametrize("served", [8, 14, 30, 60])
def test_a_packed_copy_has_the_shards_of_one_version(web, run, tmp_path, served):
    server = Replaced(web, shards)
    server.after = served * MiB
    assert (
        run("pack", server.url + "model.safetensors.index.json", tmp_path / "copy").returncode == 0
    )
    assert [layer[STRAY_AT] for layer in by_load(tmp_path / "copy")] == [1] * 48


@pytest.mark.parametrize(("write", "read"), READS)
def test_the_second_read_takes_a_bounded_share(web, write, read):
    server = Replaced(web, write)
    assert sum(layer.size for layer in read(server.url)) == 48 * MiB
    assert (
        1.9 < sum(web.counts) / server.size < (2.1 if read in (by_load, by_one_raw_read) else 3.4)
    )


@pytest.mark.parametrize("read", [rows_by_table, rows_by_dataset, rows_by_shuffle])
def test_all_rows_take_a_bounded_share(web, read):
    server = Replaced(web, array)
    assert sorted(row[0] for row in read(server.url)) == list(range(2048))
    assert 1.9 < sum(web.counts) / server.size < 4


@pytest.mark.parametrize("read", [rows_by_dataset, rows_by_shuffle])
def test_a_rank_downloads_no_other_ranks_records(web, read):
    server = Replaced(web, array)
    rows = list(read(server.url, rank=3, world_size=8, memory_budget="2MiB"))
    assert len(rows) == 256
    assert sum(web.counts) < 0.5 * server.size


def test_a_ranks_epochs_come_to_cost_one_read_each(web):
    numpy.save(web.folder / "a.npy", numpy.zeros((8192, 1024), "i4"))
    web.script = serving_with(DATED["date"])
    options = {"shuffle": True, "rank": 0, "world_size": 16, "shuffle_window_bytes": "512KiB"}
    data = headrace.Dataset(f"{web.url}/a.npy", 16, framework="np", engine=engine(), **options)
    shares = []
    for _ in range(8):
        web.counts.clear()
        assert len(list(data)) == 32
        shares.append(sum(web.counts) / (2 * MiB))
    assert (shares[0] < 8, shares[-1] < 3) == (True, True), shares


def test_a_table_downloads_no_other_tensor(web):
    server = Replaced(web, shards)
    table = headrace.Table(server.url, "20", framework="np", engine=engine())
    for row in range(0, MiB, 8192):
        assert table.gather(numpy.array([row])) == 0
    assert sum(web.counts) < 6 * MiB


@pytest.mark.parametrize("cause", ["option", "checksums"])
def test_a_file_is_read_once_if_that_is_safe(web, cause):
    save = SAVERS["safetensors" if cause == "option" else "headrace"]
    server = Replaced(web, functools.partial(one_file, save=save))
    loaded = load(server.url, trust_server_dates=cause == "option")
    assert sum(web.counts) < 1.1 * server.size
    assert "unversioned" not in [reason["code"] for reason in loaded.report.fallbacks]


def test_a_second_read_survives_cuts_and_is_reported(web):
    web.script = when(bool, lambda request: request.serve(**DATED["date"], most=300_001))
    loaded = load(f"{web.url}/{one_file(web.folder, 1)}")
    assert [layer[STRAY_AT] for layer in loaded.values()] == [1] * 48
    assert any("read twice" in reason["message"] for reason in loaded.report.fallbacks)


def test_a_forked_child_waits_for_no_read_of_its_parent(web, python):
    server = Replaced(web, one_file)
    web.latency = 0.1
    script = """
import os, signal, sys, time, headrace
file = headrace.open(sys.argv[1])
pending = file.read(bytearray(1 << 20), 1 << 20)
time.sleep(0.03)
if os.fork() == 0:
    signal.alarm(20)
    file.read(bytearray(100), 5 << 20).result()
    os._exit(0)
print(os.wait()[1], pending.result().bytes)
"""
    assert python(script, server.url) == f"0 {MiB}"
