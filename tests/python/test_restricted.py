"""Few descriptors, no privileges, no io_uring, little memory to lock, and a full GPU."""

import os
import subprocess
import sys
import tempfile

import pytest
import restricted
from files import write


@pytest.mark.parametrize("restrictions", ["user", "io_uring", "memlock user"])
def test_every_job_works_under(restrictions, device):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.chmod(folder, 0o777)
        command = [sys.executable, restricted.__file__, folder, device, *restrictions.split()]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert restrictions != "io_uring" or "io_uring_refused" in done.stdout.split()


@pytest.mark.parametrize("restriction", ["user", "process_vm_writev"])
def test_a_file_on_tmpfs_loads_under(restriction, python, device):
    script = f"""
import os, sys, torch, headrace
sys.path.append({os.path.dirname(restricted.__file__)!r})
from restricted import RESTRICTIONS
path, device, restriction = sys.argv[1:]
wanted = torch.randn(8_000_001).to(device)
headrace.save({{"w": wanted}}, path)
headrace.load(path, device)
RESTRICTIONS[restriction]()
loaded = headrace.load(path, device, engine=headrace.Engine(headrace.Options(chunk_size="512KiB")))
assert torch.equal(loaded["w"], wanted)
print(*(reason["code"] for reason in loaded.report.fallbacks))
"""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        os.chmod(folder, 0o777)
        codes = python(script, f"{folder}/model.safetensors", device, restriction).split()
    assert ("mapping_refused" in codes) == (restriction == "process_vm_writev")


FEW_DESCRIPTORS = """
import os, resource, subprocess, sys, torch, headrace
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
folder, device, *rest = sys.argv[1:]
wanted = {f"t{i:04}": torch.full([9000], i) for i in range(1000)}
def check(tensors):
    assert tensors.keys() == wanted.keys()
    assert all(torch.equal(tensors[name].cpu(), wanted[name]) for name in wanted)
headrace.save(wanted, folder, max_shard_size=1)
assert len(os.listdir(folder)) == 1001
"""


def test_a_thousand_shards_load_under_256_descriptors(python, tmp_path, device, command):
    script = """
for route in ("cached", "mapped", "staged"):
    check(headrace.load(folder, device, require=route, verify=True))
deep = headrace.Engine(headrace.Options(queue_depth=256, chunk_size="128KiB"))
check(headrace.load(folder, device, require="staged", engine=deep))
check(dict(headrace.iter_tensors(folder, device)))
os.chdir(folder)
with headrace.safe_open(".", "pt", device) as file:
    os.chdir("/")
    check({name: file.get_tensor(name) for name in file.keys()})
for words in (["verify", folder], ["pack", folder, folder + "/.packed"]):
    subprocess.run([*rest, *words], check=True, capture_output=True)
check(headrace.load(folder + "/.packed", device))
print("loaded")
"""
    assert python(FEW_DESCRIPTORS + script, tmp_path / "model", device, command) == "loaded"


def test_a_shard_that_is_replaced_while_it_is_closed_is_an_error(python, tmp_path):
    script = """
file = headrace.safe_open(folder, "pt", device, verify=False)
shard = os.path.join(folder, sorted(os.listdir(folder))[500])
before, content = os.stat(shard), open(shard, "rb").read()
os.remove(shard)  # the next file may get its number
open(shard, "wb").write(content[:-1] + b"x")
os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
try:
    file.get_tensor("t0500")
except headrace.StorageError as error:
    print(error)
"""
    assert "was changed" in python(FEW_DESCRIPTORS + script, tmp_path / "model", "cpu")


def test_a_thousand_urls_load_through_the_cache_under_256_descriptors(
    python, web, nginx, tmp_path, monkeypatch
):
    monkeypatch.setenv("HEADRACE_CACHE_DIR", str(tmp_path))
    script = """
for _ in range(2):
    check(tensors := headrace.load(rest[0], device))
assert tensors.report.routes.keys() == {"cached", "remote"}
print(*(reason["message"] for reason in tensors.report.fallbacks))
"""
    printed = python(FEW_DESCRIPTORS + script, web.folder / "many", "cpu", f"{nginx.url}/many/")
    assert "ulimit -n" in printed
    assert all(entry.stat().st_size for entry in tmp_path.glob("objects-v1/" + "?" * 64))


def test_filling_the_cache_may_take_all_the_descriptors_of_the_hard_limit(
    web, command, tmp_path, monkeypatch
):
    monkeypatch.setenv("HEADRACE_CACHE_DIR", str(tmp_path / "cache"))
    urls = [f"{web.url}/{write(web.folder / str(i), {'w': ('U8', [9])}).name}" for i in range(60)]

    def fill(limits):
        words = ["prlimit", f"--nofile={limits}", command, "cache", "fill", *urls]
        return subprocess.run(words, capture_output=True, text=True, timeout=120)

    assert "ulimit -n" in fill("128:128").stderr
    assert fill("128:1024").returncode == 0


@pytest.mark.gpu(fills=True)
def test_a_full_gpu_is_an_error_and_the_engine_goes_on(python, path):
    script = """
import sys, torch, headrace
path = sys.argv[1]
state = {"w": torch.arange(1 << 25, device="cuda")}
headrace.save({"w": state["w"].cpu()}, path)
engine = headrace.Engine(headrace.Options(snapshot_gpu_budget="1GB"))
ballast = torch.empty(torch.cuda.mem_get_info()[0] - (100 << 20), dtype=torch.uint8, device="cuda")
for job in (lambda: headrace.load(path, engine=engine),
            lambda: next(iter(headrace.Dataset(path, 1024, engine=engine)))):
    try:
        job()
    except headrace.OutOfMemoryError:
        print("refused")
print(headrace.save_async(state, path, engine=engine).result().snapshot.get("gpu", 0) < 1 << 28)
del ballast
torch.cuda.empty_cache()
print(torch.equal(headrace.load(path, engine=engine)["w"], state["w"]))
"""
    assert python(script, path).split() == ["refused", "refused", "True", "True"]


def test_a_glob_does_not_enter_a_folder_that_it_cannot_match(python):
    script = f"""
import os, sys, numpy, headrace
sys.path.append({os.path.dirname(restricted.__file__)!r})
from restricted import as_ordinary_user
os.chdir(sys.argv[1])
os.mkdir("lost+found", 0)
os.mkdir("train-0")
numpy.save("train-0/a.npy", numpy.arange(3))
list(headrace.Dataset("train-0", 3, framework="np"))
as_ordinary_user()
print(*headrace.Dataset("train-*/*.npy", 3, framework="np"))
"""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.chmod(folder, 0o777)
        assert python(script, folder) == "[0 1 2]"
