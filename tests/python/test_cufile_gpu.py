"""NVIDIA's own library under Headrace, and NVIDIA's clients on the drop-in."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from native import ROOT

pytestmark = pytest.mark.gpu


def test_the_real_library_forced_on_is_reported_as_it_ran(python, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = """
import json, os, sys, torch, headrace
engine = headrace.Engine(headrace.Options(force_cufile=True))
data = torch.randint(256, (40_000_003,), dtype=torch.uint8, device="cuda")
back = torch.zeros_like(data)
with headrace.open(sys.argv[1], "w", engine=engine) as file:
    reports = [file.write(data, 5).result(), file.read(back, 5).result()]
    assert torch.equal(back, data)
    with file.register_buffer(back.zero_()):
        reports.append(file.read(back, 4096).result())
    assert torch.equal(back[:-4091], data[4091:])
    for _ in range(2000):  # the level of statistics changes at each
        file.read(back[:8192], 8192).result()
    assert torch.equal(back[:8192], data[8187:16379])
    try:
        reports.append(file.read(back, require="direct").result())
    except headrace.RouteError:
        pass
print(json.dumps([os.getpid(), *(report.to_dict() for report in reports)]))
"""
    process, *reports = json.loads(python(script, path))
    segments = [line.split() for line in Path("/proc/sysvipc/shm").read_text().splitlines()]
    assert str(process) not in [segment[segments[0].index("cpid")] for segment in segments]
    assert list(tmp_path.iterdir()) == [path]
    routes = {route for report in reports for route in report["routes"]} - {"cached"}
    codes = {reason["code"] for report in reports for reason in report["not_direct"]}
    if len(reports) == 4:
        assert routes == {"direct"}
    elif "cufile_refused_file" in codes:
        assert routes == {"staged"}
        pytest.skip("the bytes are right, but cuFile refuses this drive, as it does without udev")
    else:
        assert (routes, codes) == ({"compat"}, {"cufile_fell_back"})


def test_the_drop_in_hands_gpu_memory_and_streams_to_the_real_library(run_script, monkeypatch):
    monkeypatch.setenv("HEADRACE_FORCE_CUFILE", "1")
    script = """
import sys, torch
from cufile_client import *
data = torch.randint(256, (8 << 20,), dtype=torch.uint8)
open(sys.argv[1], "wb").write(data.numpy())
handle, stream = register(sys.argv[1]), torch.cuda.Stream()
backs = torch.zeros(3, len(data), dtype=torch.uint8, device="cuda")
words = torch.tensor([len(data), 0, 0, 0]).pin_memory()
torch.cuda.synchronize()
arguments = [backs[0].data_ptr(), *(word.data_ptr() for word in words), stream.cuda_stream]
assert lib.cuFileReadAsync(handle, *arguments) == 0
stream.synchronize()
assert words[3] == len(data)
for back in backs[1:]:
    assert lib.cuFileRead(handle, back.data_ptr(), len(data), 0, 0) == len(data)
assert all(torch.equal(back.cpu(), data) for back in backs)
"""
    report = run_script(script)
    if "cufile_refused_file" in {reason["code"] for reason in report["not_direct"]}:
        pytest.skip("the bytes are right, but cuFile refuses this drive, as it does without udev")
    calls = {route: size / (8 << 20) for route, size in report["routes"].items()}
    assert calls.pop("unconfirmed") == 1
    assert calls in ({"direct": 2}, {"compat": 1, "cached": 1}, {"compat": 1, "staged": 1})


def test_pytorchs_gds_file(run_script):
    script = """
import os, sys, torch
data = torch.randn(5_000_001, device="cuda")
back = torch.zeros_like(data)
torch.cuda.synchronize()
torch.cuda.gds.gds_register_buffer(back.untyped_storage())
file = torch.cuda.gds.GdsFile(sys.argv[1], os.O_CREAT | os.O_RDWR)
file.save_storage(data.untyped_storage(), 100)
file.load_storage(back.untyped_storage(), 100)
assert torch.equal(back, data)
assert open(sys.argv[1], "rb").read()[100:] == data.cpu().numpy().tobytes()
"""
    assert run_script(script)["bytes"] == 8 * 5_000_001


def test_kvikio(run_script):
    if not importlib.util.find_spec("kvikio"):
        pytest.skip("KvikIO is not installed")
    script = """
import sys, cupy, kvikio
data = cupy.arange(5_000_001)
back, late = cupy.zeros_like(data), cupy.zeros_like(data)
stream = cupy.cuda.Stream()
with kvikio.CuFile(sys.argv[1], "w") as file:
    assert file.write(data) == data.nbytes
with kvikio.CuFile(sys.argv[1], "r") as file:
    assert file.read(back) == data.nbytes
    assert file.raw_read_async(late, stream.ptr).check_bytes_done() == data.nbytes
assert (back == data).all() and (late == data).all()
"""
    assert run_script(script)["bytes"] == 24 * 5_000_001


@pytest.mark.parametrize("mode", [0, 5, 6], ids=["synchronous", "stream", "batch"])
def test_gdsio(run_program, path, mode):
    if not shutil.which("gdsio"):
        pytest.skip("gdsio is not installed")
    for writes in (1, 0):
        options = f"-d 0 -w 4 -s 64M -i 1M -x {mode} -I {writes} -V".split()
        output, report = run_program("gdsio", "-f", path, *options)
        assert "Throughput" in output
        assert "fail" not in output.lower()
        assert report["written_bytes" if writes else "read_bytes"] >= 64 << 20


def test_stream_calls_keep_their_order_and_read_their_arguments_late(run_script):
    script = """
import sys, torch
from cufile_client import *
handle, count = register(sys.argv[1]), 17_000_003
streams = [torch.cuda.Stream() for _ in range(20)]
words = torch.zeros(len(streams), 3, 4, dtype=torch.int64, pin_memory=True)
host = torch.zeros(len(streams), 9, dtype=torch.uint8)
results = []
def queue(call, tensor, words, stream):
    assert call(handle, tensor.data_ptr(), *(w.data_ptr() for w in words), stream.cuda_stream) == 0
for n, stream in enumerate(streams):
    words[n] = torch.tensor([[count, n * count, 1, 0], [count + 9, 0, 0, 0], [9, n * count, 0, 0]])
    with torch.cuda.stream(stream):
        late = torch.tensor([count - 1, n * count, 2], device="cuda")
        torch.cuda._sleep(20_000_000)
        data = torch.randint(256, (count + 1,), dtype=torch.uint8, device="cuda")
        back = torch.zeros(count + 9, dtype=torch.uint8, device="cuda")
        queue(lib.cuFileWriteAsync, data, words[n, 0], stream)
        words[n, 1, :3].copy_(late, non_blocking=True)
        queue(lib.cuFileReadAsync, back, words[n, 1], stream)
        queue(lib.cuFileReadAsync, host[n], words[n, 2], stream)
        results.append((data, back.clone()))
torch.cuda.synchronize()
assert words[:, :, 3].tolist() == [[count, count - 1, 9]] * len(streams)
for n, (data, back) in enumerate(results):
    assert torch.equal(back[2:-8], data[1:-1]) and not back[:2].any() and not back[-8:].any()
    assert torch.equal(host[n], data[1:10].cpu())
"""
    assert run_script(script)["written_bytes"] == 20 * 17_000_003


def run_client(run_program, monkeypatch, name, folder):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    return run_program(sys.executable, "-m", f"benchmarks.clients.{name}", folder, "64", "cuda")[1]


def test_deepspeeds_gds_handle(run_program, monkeypatch, tmp_path):
    if not importlib.util.find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    # The first use compiles the op, which takes longer than `run_program` waits.
    build = "from deepspeed.ops.op_builder import GDSBuilder; GDSBuilder().load()"
    subprocess.run([sys.executable, "-c", build], check=True)
    report = run_client(run_program, monkeypatch, "deepspeed_gds", tmp_path)
    assert (report["written_bytes"], report["read_bytes"]) == (3 * (64 << 20), 4 * (64 << 20))


def test_a_replay_of_cudfs_readers_through_kvikio(run_program, monkeypatch, tmp_path):
    if not importlib.util.find_spec("kvikio"):
        pytest.skip("KvikIO is not installed")
    # Each of two files is read whole three times, and in part twice.
    assert run_client(run_program, monkeypatch, "cudf_replay", tmp_path)["read_bytes"] > 6 * (
        56 << 20
    )
