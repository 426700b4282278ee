"""headrace.open. The engine's own cases are in tests/cpp/file_test.cpp."""

import array
import mmap
import os
import pickle
import random
import runpy
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest
import torch

import headrace
from headrace._report import merge_reports

CONTENT = random.Random(0).randbytes(3_000_001)
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def stored(path):
    path.write_bytes(CONTENT)
    return path


def bytes_of(tensor):
    return tensor.cpu().view(torch.uint8).numpy().tobytes()


class OnlyDLPack:
    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **arguments):
        return self.tensor.__dlpack__(**arguments)


def test_tensors_go_to_a_file_and_back(path, device):
    tensor = torch.randn(1000, 999, device=device).bfloat16()
    back = torch.zeros(2, 1000, 999, dtype=torch.bfloat16, device=device)
    with headrace.open(path, "w") as file, file.register_buffer(back):
        assert file.write(tensor, 7).result().bytes == tensor.nbytes
        file.sync()
        transfer = file.readv([(OnlyDLPack(back[0]), 7), (back[1], file.size - 4), (back[:0], 0)])
        report = transfer.result()
    assert transfer.counts == [tensor.nbytes, 4, 0]
    assert sum(report.routes.values()) == report.bytes == tensor.nbytes + 4
    assert pickle.loads(pickle.dumps(report)) == report
    assert torch.equal(back[0], tensor)
    assert path.read_bytes() == bytes(7) + bytes_of(tensor)


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(8000),
        lambda: memoryview(bytearray(8001))[1:],
        lambda: array.array("d", bytes(8000)),
        lambda: mmap.mmap(-1, 8000),
        lambda: numpy.zeros((10, 100), "int64"),
    ],
)
def test_any_host_buffer_is_filled(stored, make):
    buffer = make()
    with headrace.open(stored) as file:
        file.read(buffer, numpy.int64(5)).result()
    assert bytes(memoryview(buffer)) == CONTENT[5:8005]


def test_immutable_buffers_can_be_written(path, device):
    import jax

    where = jax.devices("cpu" if device == "cpu" else "gpu")[0]
    values = jax.device_put(jax.numpy.arange(9, dtype="bfloat16"), where) + 1
    with headrace.open(path, "wb") as file:
        file.writev([(values, 2), (b"ab", 0)])
        with pytest.raises(headrace.ArgumentError, match="immutable"):
            file.read(values)
    assert path.read_bytes() == b"ab" + numpy.asarray(values).tobytes()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda file: file.read(b"abc"), "writable"),
        (lambda file: file.read([1]), "buffer"),
        (lambda file: file.read(numpy.zeros((4, 4)).T), "contiguous"),
        (lambda file: file.read(numpy.zeros(4, object)), "objects"),
        (lambda file: file.read(torch.zeros(4)[::2]), "contiguous"),
        (lambda file: file.read(torch.zeros(4, device="meta")), "meta"),
        (lambda file: file.read(bytearray(1), -1), "offset"),
        (lambda file: file.read(bytearray(1), 1.0), "offset"),
        (lambda file: file.readv([bytearray(1)]), "pairs"),
        (lambda file: file.readv(None), "pairs"),
        (lambda file: file.readv([7]), "pairs"),
        (lambda file: file.read(bytearray(1), require="compat"), "outcome"),
        (lambda file: file.write(b"a"), "only for reading"),
        (lambda file: (file.close(), file.size), "closed"),
    ],
)
def test_a_bad_argument_is_named(stored, call, cause):
    with headrace.open(stored) as file, pytest.raises(headrace.ArgumentError, match=cause):
        call(file)
    assert stored.read_bytes() == CONTENT


@pytest.mark.parametrize(
    "view",
    [
        lambda base: base[3:],
        lambda base: base[7, 5:],
        lambda base: base[4:5].T,
        lambda base: base[2, 1],
        lambda base: base[1:].view(torch.bool),
        lambda base: base[1:].view(torch.float8_e4m3fn),
        lambda base: base[1:].view(torch.float4_e2m1fn_x2),
        lambda base: base[1:].view(torch.complex64),
        lambda base: torch.nn.Parameter(base[1:]),
    ],
)
def test_a_view_gets_its_own_bytes_and_no_others(stored, device, view):
    base = torch.zeros(8, 64, device=device)
    tensor = view(base)
    before = bytes(tensor.data_ptr() - base.data_ptr())
    with headrace.open(stored) as file:
        for offset, each in enumerate([tensor[None], tensor]):
            file.read(each, offset).result()
            expected = before + CONTENT[offset : offset + tensor.nbytes]
            assert bytes_of(base) == expected.ljust(base.nbytes, b"\0")


def test_a_plain_tensor_is_described_without_python(stored, device, monkeypatch):
    # Large, so that it does not lie at the low addresses of the heap.
    tensor = torch.zeros(1 << 26, dtype=torch.uint8, device=device)[:99]
    with headrace.open(stored) as file:
        file.read(tensor).result()
        monkeypatch.setattr("headrace._file.memory_of", lambda *_: pytest.fail("it was asked"))
        file.read(tensor, 1).result()
    assert bytes_of(tensor) == CONTENT[1:100]


@pytest.mark.parametrize(
    ("view", "cause"),
    [
        (lambda base: base.T, "contiguous"),
        (lambda base: base[:, :4], "contiguous"),
        (lambda base: base[:1].expand(8, 8), "contiguous"),
        (lambda base: base.to("meta"), "meta"),
        (lambda base: base.to_sparse(), "plain"),
        (lambda base: base.view(torch.complex64).conj(), "conjugated"),
        (lambda base: base.view(torch.complex64).conj().imag.as_strided((8,), (1,)), "negated"),
        (lambda base: (base[1:], base.untyped_storage().resize_(0))[0], "freed"),
    ],
)
def test_a_view_that_is_not_its_bytes_is_refused(path, device, view, cause):
    base = torch.ones(8, 8, device=device)
    with headrace.open(path, "w") as file:
        file.write(base).result()
        with pytest.raises(headrace.ArgumentError, match=cause):
            file.write(view(base))


def test_reports_merge_by_the_native_rules(stored):
    with headrace.open(stored) as file:
        first, second = (file.read(bytearray(size)).result() for size in (100, 2000))
    assert merge_reports([first]) == first
    both = merge_reports([first, second])
    assert (both.bytes, sum(both.routes.values()), both.device) == (2100, 2100, "cpu")
    assert both.not_direct == first.not_direct


def test_a_small_transfer_ends_though_nobody_waits(stored):
    buffer = bytearray(300_000)
    with headrace.open(stored) as file:
        for offset in range(50):
            # The caller runs chunks of these itself, which must not leave the workers asleep.
            for _ in range(10):
                file.read(buffer).result()
            transfer = file.read(buffer, offset)
            deadline = time.monotonic() + 60
            while not transfer.done():
                assert time.monotonic() < deadline
                time.sleep(0)
            assert buffer == CONTENT[offset : offset + len(buffer)]


def test_exit_while_a_daemon_thread_starts_transfers_is_clean(python, stored):
    script = """
import sys, threading, time, headrace
file, ranges = headrace.open(sys.argv[1]), [(bytearray(1), n) for n in range(100_000)]
def read():
    while True:
        file.readv(ranges).result()
threading.Thread(target=read, daemon=True).start()
time.sleep(0.05)
print("leaving")
"""
    assert [python(script, stored) for _ in range(5)] == ["leaving"] * 5


def test_opening_fails_clearly_and_the_umask_decides(path):
    with pytest.raises(FileNotFoundError):
        headrace.open(path, "r+")
    with pytest.raises(ValueError, match="mode"):
        headrace.open(path, "a")
    before = os.umask(0o027)
    headrace.open(path, "w").close()
    os.umask(before)
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_long_read_has_no_seams(path):
    content = numpy.arange(37_000_000)
    content.tofile(path)
    back = numpy.empty_like(content)
    with headrace.open(path) as file:
        assert file.read(back, 8).result().bytes == content.nbytes - 8
    assert numpy.array_equal(back[:-1], content[1:])


def test_a_required_direct_read_fails_before_any_byte_lands(stored):
    buffer = bytearray(9)
    with headrace.open(stored) as file, pytest.raises(headrace.RouteError, match="host memory"):
        file.read(buffer, require="direct")
    assert buffer == bytes(9)


def test_transfers_hold_their_buffers_only_while_they_must(path):
    with headrace.open(path, "w") as file:
        buffer = numpy.frombuffer(CONTENT, "uint8").copy()
        alive = weakref.ref(buffer)
        transfer = file.write(buffer)
        del buffer
        while not transfer.done():
            pass
        del transfer
        file.write(b"")
        assert alive() is None
    assert path.read_bytes() == CONTENT


def test_a_failure_that_nobody_asked_for_is_raised_on_closing(python, path):
    script = """
import resource, sys, headrace
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
try:
    with headrace.open(sys.argv[1], "w") as file:
        file.write(bytes(50), 200)
        file.write(bytes(50), 0).result()
except headrace.StorageError as error:
    print(error)
"""
    assert "cannot write at offset 200: File too large" in python(script, path)


def test_a_failure_in_a_dropped_file_is_printed_and_fails_the_process(path):
    script = """
import resource, sys, headrace
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
headrace.open(sys.argv[1], "w").write(bytes(500))
"""
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert (done.returncode, "File too large" in done.stderr) == (1, True)


def test_every_thread_that_syncs_waits_for_the_writes(path):
    with headrace.open(path, "w") as file, ThreadPoolExecutor(4) as threads:
        transfer = file.write(CONTENT * 40)
        assert all(threads.map(lambda _: (file.sync(), transfer.done())[1], range(4)))


def test_an_ended_transfer_holds_neither_its_buffer_nor_its_file(stored):
    with mmap.mmap(-1, 1 << 21) as memory, headrace.open(stored) as file:
        transfer = file.read(memory)
        transfer.result()
    assert transfer.result().bytes == 1 << 21
    assert stored not in [link.resolve() for link in Path("/proc/self/fd").iterdir()]


def test_a_forked_child_goes_on_with_an_open_file(python, stored):
    script = """
import os, sys, headrace
file = headrace.open(sys.argv[1])
file.read(bytearray(3_000_000))
if os.fork() == 0:
    print(file.read(bytearray(1 << 20)).result().bytes)
else:
    print(os.wait()[1])
"""
    assert python(script, stored).split() == [str(1 << 20), "0"]


def test_a_write_that_is_left_running_ends_before_the_process(python, path):
    script = "import sys, headrace; headrace.open(sys.argv[1], 'w').write(b'x' * 50_000_000)"
    python(script, path)
    assert path.read_bytes() == b"x" * 50_000_000


def test_the_parquet_example_fetches_only_its_columns(path, device):
    import pyarrow.parquet

    table = pyarrow.table({name: numpy.arange(9000) * n for n, name in enumerate("abc", 1)})
    pyarrow.parquet.write_table(table, path, row_group_size=3000, compression="none")
    chunks = runpy.run_path(EXAMPLES / "parquet_columns.py")["fetch"](path, ["b"], device)
    assert list(chunks) == [(0, "b"), (1, "b"), (2, "b")]
    assert (numpy.arange(3000, 6000) * 2).tobytes() in bytes_of(chunks[1, "b"])


@pytest.mark.gpu
def test_the_overlap_example_sums_every_byte(path):
    path.write_bytes(CONTENT * 50)
    assert runpy.run_path(EXAMPLES / "overlap.py")["sum_bytes"](path) == sum(CONTENT) * 50


@pytest.mark.gpu
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("default", [False, True])
def test_a_write_waits_for_the_work_that_makes_its_bytes(path, pinned, default):
    stream = torch.cuda.default_stream() if default else torch.cuda.Stream()
    host = torch.zeros(1 << 20, dtype=torch.uint8, pin_memory=True)
    with torch.cuda.stream(stream), headrace.open(path, "w") as file:
        tensor = torch.zeros_like(host, device="cuda")
        file.write(tensor).result()
        torch.cuda._sleep(300_000_000)
        host.copy_(tensor.fill_(7), non_blocking=True)
        file.write(host, stream=stream) if pinned else file.write(tensor)
    assert path.read_bytes() == bytes([7]) * (1 << 20)


@pytest.mark.gpu
def test_cupy_arrays_are_filled(stored):
    import cupy

    buffer = cupy.zeros((100, 50), "uint16")
    with headrace.open(stored) as file:
        file.read(buffer, 3).result()
        with pytest.raises(headrace.ArgumentError, match="contiguous"):
            file.read(buffer.T)
    assert buffer.get().tobytes() == CONTENT[3:10003]
