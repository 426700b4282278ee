"""Reads and gathers that are work on a stream."""

import os
import threading

import numpy
import pytest
import torch
from servers import engine

import headrace

BYTES = numpy.random.default_rng(0).integers(0, 256, 40_000_000, "u1")


@pytest.fixture
def stored(tmp_path):
    BYTES.tofile(tmp_path / "bytes.bin")
    return tmp_path / "bytes.bin"


def test_later_work_sees_the_bytes_of_any_ranges(stored, device):
    whole = torch.zeros(len(BYTES) + 99, dtype=torch.uint8, device=device)
    parts, on_host = torch.zeros(20_000, 3, dtype=torch.uint8, device=device), bytearray(9)
    with headrace.open(stored) as file:
        transfer = file.read(whole[3:], 5, ordered=True)
        ranges = [(part, 7 * number) for number, part in enumerate(parts)]
        file.readv([*ranges, (on_host, 1)], ordered=True)
        seen, seen_parts = whole.clone(), parts.clone()
        assert transfer.counts == [len(BYTES) - 5]
        report = transfer.result()
    assert (report.bytes, report.device, transfer.done()) == (len(BYTES) - 5, device, True)
    assert (seen.cpu().numpy() == numpy.pad(BYTES[5:], (3, 101))).all()
    assert (seen_parts.cpu().numpy() == BYTES[:140_000].reshape(-1, 7)[:, :3]).all()
    assert on_host == BYTES[1:10].tobytes()


@pytest.fixture
def served(web):
    numpy.save(web.folder / "rows.npy", BYTES[:4_000_000].reshape(-1, 100))
    return f"{web.url}/rows.npy"


def test_a_failure_lets_the_stream_go_on_and_is_raised_later(served, web, device):
    file = headrace.open(served, engine=engine())
    table = headrace.Table(served, device=device, engine=engine())
    web.script = lambda request: request.answer(403) or True
    buffer = torch.ones(2, 100, dtype=torch.uint8, device=device)
    first = file.read(buffer, 2_000_000, ordered=True)
    file.read(buffer, 3_000_000, ordered=True)
    table.gather([30_000, 20_000], buffer, ordered=True)
    assert buffer.sum() == 200
    for raises in (first.result, file.close, table.close):
        with pytest.raises(headrace.StorageError, match="403"):
            raises()


@pytest.mark.gpu
def test_the_host_does_not_wait_and_the_stream_does(served, web):
    file, table = headrace.open(served, engine=engine()), headrace.Table(served, engine=engine())
    stream, release = torch.cuda.Stream(), threading.Event()
    buffer, rows = torch.zeros(2, 100, dtype=torch.uint8, device="cuda")
    pinned, index = torch.zeros(100, dtype=torch.uint8).pin_memory(), torch.tensor(0).cuda()

    def queue(row):
        with torch.cuda.stream(stream):
            transfer = file.read(buffer, 128 + 100 * row, ordered=True)
            file.read(pinned, 128 + 100 * row, stream=stream, ordered=True)
            table.gather(index + row, rows, ordered=True)
            return transfer, torch.stack([buffer, rows, pinned.cuda(non_blocking=True)])

    queue(1)  # loading a kernel for the first time may wait for the stream
    stream.synchronize()
    web.script = lambda request: release.wait(60) and None
    transfer, seen = queue(30_000)
    assert (transfer.done(), stream.query()) == (False, False)
    release.set()
    torch.cuda.empty_cache()  # cudaFree holds the driver's lock while it waits for the stream
    stream.synchronize()
    assert (seen.cpu().numpy() == BYTES[3_000_000:3_000_100]).all()
    file.close(), table.close()


@pytest.mark.gpu
def test_an_index_on_the_gpu_is_checked_when_the_stream_reaches_it(stored):
    table = headrace.Table(stored, dtype="uint8", row_shape=100)
    rows = torch.zeros(2, 100, dtype=torch.uint8, device="cuda")
    table.gather(torch.tensor([1, len(table)]).cuda(), rows, ordered=True)
    assert not rows.any()
    with pytest.raises(headrace.ArgumentError, match="out of range"):
        table.result()
    table.close()


@pytest.mark.gpu
def test_a_file_that_shrinks_before_the_stream_reaches_the_read_is_an_error(served, stored, web):
    release, buffer = threading.Event(), torch.zeros(1000, dtype=torch.uint8, device="cuda")
    with headrace.open(served, engine=engine()) as slow, headrace.open(stored) as file:
        slow.read(buffer, 0, ordered=True).result()
        web.script = lambda request: release.wait(60) and None
        slow.read(buffer, 2_000_000, ordered=True)
        transfer = file.read(buffer, 0, ordered=True)
        os.truncate(stored, 10)
        release.set()
        with pytest.raises(headrace.StorageError, match="truncated"):
            transfer.result()
