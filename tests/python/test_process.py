"""Imports, signals, forks and exit, each in an interpreter of its own."""

import pytest
from files import assert_same, write, write_sparse

import headrace


def test_importing_brings_in_no_framework_and_no_driver(python):
    script = """
import sys, headrace
maps = open("/proc/self/maps").read()
print({"torch", "numpy", "jax", "cupy"} & set(sys.modules), "libcuda.so" in maps)
"""
    assert python(script) == "set() False"


def test_with_no_gpu_the_default_device_is_a_clear_error(python, path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script = """
import sys, headrace
try:
    headrace.load(sys.argv[1])
except headrace.DeviceError as error:
    print(error)
"""
    assert "no GPU can be used" in python(script, write(path, {"w": ("U8", [1])}))


# Starts a load of a gibibyte, which can fill its target only slowly.
SLOW_LOAD = """
import os, signal, sys, threading, time, numpy, headrace
engine = headrace.Engine(headrace.Options(threads=1))
target = numpy.ones(2**31, "uint8")[::2]
def load():
    headrace.load_into({"huge": target}, sys.argv[1], engine=engine)
def wait_until_begun():
    while target[0]:
        time.sleep(0.001)
"""


def test_ctrl_c_stops_a_load_and_the_engine_goes_on(python, path):
    script = """
threading.Thread(target=lambda: (wait_until_begun(), os.kill(os.getpid(), signal.SIGINT))).start()
try:
    load()
except KeyboardInterrupt:
    print("stopped early" if target[-1] else "ran to the end")
print(headrace.load(sys.argv[1], framework="np", slices={"huge": slice(2)}, engine=engine)["huge"])
"""
    assert python(SLOW_LOAD + script, write_sparse(path, 2**30)) == "stopped early\n[0 0]"


def test_exit_in_the_middle_of_a_daemon_threads_load_is_clean(python, path):
    script = """
threading.Thread(target=load, daemon=True).start()
wait_until_begun()
print("leaving")
"""
    assert python(SLOW_LOAD + script, write_sparse(path, 2**30)) == "leaving"


def test_exit_waits_until_a_daemon_thread_has_dropped_what_it_held(python, path):
    script = """
class Tensor:
    def __del__(self):
        time.sleep(0.5)  # lets go of the GIL, as PyTorch does to free one
        os.write(1, b"dropped")
def hold_and_load():
    held = Tensor()
    load()
    threading.Event().wait()
threading.Thread(target=hold_and_load, daemon=True).start()
wait_until_begun()
"""
    assert python(SLOW_LOAD + script, write_sparse(path, 2**30)) == "dropped"


def test_a_forked_child_loads_to_the_host_and_is_told_about_the_gpu(python, path, device):
    script = """
import os, sys, headrace
path, device = sys.argv[1:]
wanted = headrace.load(path, framework="np")
headrace.load(path, device)
file = headrace.safe_open(path, "np")
for name in file.keys()[:5]:
    file.get_tensor(name)
if os.fork() == 0:
    print(all((file.get_tensor(name) == wanted[name]).all() for name in file.keys()[5:]))
    try:
        print(len(headrace.load(path, device)), flush=True)
    except headrace.DeviceError as error:
        print("spawn" in str(error), flush=True)
    del file
    os._exit(0)
print(os.wait()[1])
"""
    write(path, {f"t{i}": ("U8", [100_000]) for i in range(10)})
    assert python(script, path, device).split() == [
        "True",
        "10" if device == "cpu" else "True",
        "0",
    ]


@pytest.mark.gpu
def test_exit_with_an_engine_and_reads_ahead_alive_is_clean(python, path):
    script = """
import sys, headrace
file = headrace.safe_open(sys.argv[1], "pt", "cuda", engine=headrace.Engine())
print(sum(len(file.get_tensor(name)) for name in file.keys()[:5]))
"""
    assert python(script, write(path, {f"t{i}": ("U8", [10**6]) for i in range(10)})) == "5000000"


def test_spawned_children_load_to_the_device_of_a_parent_that_uses_it(python, path, device):
    script = """
import multiprocessing, sys, headrace
path, device = sys.argv[1:]
wanted = headrace.load(path, device)["w"].cpu()
with multiprocessing.get_context("spawn").Pool(2) as pool:
    code = f"__import__('headrace').load({path!r}, {device!r})['w'].tolist()"
    print(pool.map(eval, [code] * 2) == [wanted.tolist()] * 2)
"""
    assert python(script, write(path, {"w": ("U8", [1000])}), device) == "True"


def test_exit_with_every_kind_of_job_in_flight_is_clean(python, path, device):
    # PyTorch itself may abort if a daemon thread frees a tensor, between jobs, as Python ends.
    script = """
import sys, threading, headrace
path, device = sys.argv[1:]
on = {"device": device, "framework": "np" if device == "cpu" else "pt"}
tensors, buffer = headrace.load(path, **on), headrace.load(path, **on)["w"]
file = headrace.open(path)
def repeat(job, begun):
    while True:
        job()
        begun.set()
for job in (lambda: headrace.load(path, **on), lambda: file.read(buffer).result(),
            lambda: list(headrace.Dataset(path, 4, **on))):
    threading.Thread(target=repeat, args=(job, begun := threading.Event()), daemon=True).start()
    begun.wait()
headrace.save_async(tensors, path + ".saved")
"""
    python(script, write(path, {"w": ("U8", [32, 1 << 20])}), device)
    saved = headrace.load(f"{path}.saved", "cpu", verify=True)
    assert_same(saved, headrace.load(path, "cpu"))
