"""The drop-in libcufile and `headrace run`, with host memory. Each program checks itself."""

import importlib.metadata
import json
import os
import re
import signal
import subprocess

import pytest

START = """
import errno, random, sys
from cufile_client import *
path = sys.argv[1]
data = random.randbytes(3_000_000)
back = c.create_string_buffer(len(data))
"""


@pytest.mark.parametrize("flags", ["os.O_DIRECT", "0", "os.O_DSYNC"])
def test_synchronous_calls_move_the_bytes_and_are_reported(run_script, flags):
    script = f"""
handle = register(path, os.O_RDWR | os.O_CREAT | {flags})
assert lib.cuFileWrite(handle, data, len(data) - 5, 11, 5) == len(data) - 5
assert lib.cuFileRead(handle, back, len(data), 12, 6) == len(data) - 6
assert back.raw[6:] == data[6:]
assert lib.cuFileRead(handle, back, 9, 10**9, 0) == 0
halves = (size * 4)(c.addressof(back) + 4, 4, c.addressof(back), 4)
assert lib.cuFileReadv(handle, halves, 2, 11, 0) == 8
assert back.raw[:8] == data[9:13] + data[5:9]
assert lib.cuFileWritev(handle, halves, 2, 0, 0) == 8
assert open(path, "rb").read() == data[5:13] + bytes(3) + data[5:]
"""
    report = run_script(START + script)
    assert (report["read_bytes"], report["written_bytes"]) == (3_000_002, 3_000_003)
    assert sum(report["routes"].values()) == report["bytes"] == 6_000_005
    assert report["routes"].keys() <= {"staged", "cached"}
    assert report["not_direct"]


def test_deregistering_a_file_keeps_the_programs_lock_on_it(run_script):
    script = """
import fcntl
def is_locked():
    if os.fork() == 0:
        try:
            fcntl.lockf(os.open(path, os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os._exit(1)
        os._exit(0)
    return os.wait()[1] != 0
def descriptors_after_one_use():
    code, handle = try_register(fd)
    assert (code, lib.cuFileWrite(handle, data, 8192, 0, 0)) == (0, 8192)
    lib.cuFileHandleDeregister(handle)
    return len(os.listdir("/proc/self/fd"))
fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_DIRECT)
unlocked = descriptors_after_one_use()
fcntl.lockf(fd, fcntl.LOCK_EX)
assert len({descriptors_after_one_use() for _ in range(5)}) == 1
assert is_locked()
fcntl.lockf(fd, fcntl.LOCK_UN)
assert not is_locked()
assert descriptors_after_one_use() == unlocked
"""
    assert run_script(START + script)["written_bytes"] == 7 * 8192


def test_failures_follow_cufiles_conventions(run_script):
    script = """
fd = os.open(path, os.O_RDONLY | os.O_CREAT)
code, handle = try_register(fd)
assert (code, try_register(fd)[0], try_register(999)[0]) == (0, 5028, 5022)
assert try_register(os.open(".", os.O_RDONLY))[0] == 5018
assert try_register(os.open(path, os.O_WRONLY | os.O_APPEND))[0] == 5019
assert (lib.cuFileWrite(handle, data, 1, 0, 0), c.get_errno()) == (-1, errno.EBADF)
assert lib.cuFileRead(handle, None, 1, 0, 0) == lib.cuFileRead(handle, back, 1, -1, 0) == -5022
assert [lib.cuFileBufRegister(back, 10, 0) for _ in "ab"] == [0, 5023]
assert lib.cuFileRead(handle, back, 10, 0, 1) == -5017
assert [lib.cuFileBufDeregister(back) for _ in "ab"] == [0, 5024]
assert lib.cuFileSetParameterBool(1, False) == 0
assert lib.cuFileRead(handle, back, 1, 0, 0) == -5008
lib.cuFileHandleDeregister(handle)
assert lib.cuFileRead(handle, back, 1, 0, 0) == -5027
assert lib.cuFileGetBARSizeInKB(0, c.byref(size())) == 5007
"""
    assert run_script(START + script)["bytes"] == 0


def test_a_large_batch_ends_and_tells_each_entrys_outcome(run_script):
    script = """
handle, source = register(path), c.create_string_buffer(data, len(data))
def entries(buffer, writes):
    at = range(0, len(data), 10_000)
    return [Entry(1, c.addressof(buffer), n, n, 10_000, handle, writes, n) for n in at]
assert set(run_batch(entries(source, 1))) == {(0x10, 10_000)}
reads = entries(back, 0)
outcomes = run_batch([*reads, Entry(1, c.addressof(back), 0, 0, 1, 8, 0, 1)])
assert outcomes == [(0x10, 10_000)] * 300 + [(0x04, -5027)]
assert back.raw == data
"""
    assert run_script(START + script)["bytes"] == 6_000_000


def test_parameters_properties_and_counters(run_script, tmp_path, monkeypatch):
    config = tmp_path / "cufile.json"
    config.write_text('{ // a "comment\n"properties": {"io_batchsize": 77 /* another */}}')
    monkeypatch.setenv("CUFILE_ENV_PATH_JSON", str(config))
    script = """
value, properties, stats = size(), (c.c_uint * 14)(), (c.c_uint64 * 64)()
assert lib.cuFileGetParameterSizeT(9, c.byref(value)) == 0 and value.value == 77
assert lib.cuFileGetParameterSizeT(99, c.byref(value)) == 5022
assert [lib.cuFileDriverSetMaxCacheSize(size(kib)) for kib in (3, 8)] == [5003, 0]
assert lib.cuFileDriverOpen() == 0 and lib.cuFileUseCount() == 1
assert lib.cuFileDriverGetProperties(properties) == 0
assert (properties[0], properties[7], properties[9], properties[12]) == (0, 2, 8, 77)
assert lib.cuFileGetStatsL1(stats) == 5022
assert lib.cuFileSetStatsLevel(1) == lib.cuFileStatsStart() == 0
lib.cuFileWrite(register(path), data, 100, 0, 0)
assert lib.cuFileGetStatsL1(stats) == 0 and (stats[2], stats[13]) == (1, 100)
assert lib.cuFileDriverClose_v2() == 0 and lib.cuFileUseCount() == 0
"""
    run_script(START + script)


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ('{"properties": {"allow_compat_mode": false, "force_compat_mode": true}}', 5001),
        ("{", 5022),
    ],
)
def test_cufile_json_can_forbid_compat_mode(run_script, tmp_path, monkeypatch, text, code):
    (tmp_path / "cufile.json").write_text(text)
    monkeypatch.setenv("CUFILE_ENV_PATH_JSON", str(tmp_path / "cufile.json"))
    run_script(START + f"assert lib.cuFileDriverOpen() == try_register(0)[0] == {code}")


def test_the_calls_of_deepspeeds_gds_handle(run_script):
    script = """
os.environ["CUFILE_ENV_PATH_JSON"] = "$PWD/local_cufile.json"  # no shell expands it
source, part = c.create_string_buffer(data, len(data)), 1 << 20
for _ in range(2):  # the last handle closes the driver, and the next opens it again
    assert lib.cuFileDriverOpen() == lib.cuFileDriverSetMaxDirectIOSize(size(1024)) == 0
    for call, buffer, flags in (
        (lib.cuFileWrite, source, os.O_WRONLY | os.O_CREAT), (lib.cuFileRead, back, os.O_RDONLY)
    ):
        assert lib.cuFileBufRegister(buffer, len(data), 0) == 0
        pending = {at: register(path, flags | os.O_DIRECT) for at in (0, part)}
        for at, handle in pending.items():
            assert call(handle, buffer, part, at, at + 512) == part
            lib.cuFileHandleDeregister(handle)
        assert lib.cuFileBufDeregister(buffer) == 0
    assert lib.cuFileDriverClose_v2() == 0
assert open(path, "rb").read() == back.raw[512 : 2 * part + 512] == data[512 : 2 * part + 512]
"""
    assert run_script(START + script)["bytes"] == 8 << 20


@pytest.mark.parametrize("kind", ["Parquet", "ORC"])
def test_the_reads_of_cudf_as_kvikio_hands_them_to_cufile(run_script, path, kind):
    from benchmarks.clients import cudf_replay

    stored = cudf_replay.write_files(path.parent, 4 << 20)[kind].rename(path).read_bytes()
    every, some = (
        cudf_replay.RANGES[kind](lambda at, size: stored[at : at + size], len(stored), columns)
        for columns in cudf_replay.SELECTIONS.values()
    )
    assert sum(map(len, every)) > 0.98 * len(stored) > 2 * sum(map(len, some))
    assert len(some) > 2
    script = f"""
from concurrent.futures import ThreadPoolExecutor
handle, stored = register(path, os.O_RDONLY | os.O_DIRECT), open(path, "rb").read()
def read(each):
    buffer = c.create_string_buffer(len(each))
    assert lib.cuFileRead(handle, buffer, len(each), each.start, 0) == len(each)
    assert buffer.raw == stored[each.start : each.stop]
list(ThreadPoolExecutor(4).map(read, {every + some}))
"""
    assert run_script(START + script)["read_bytes"] == sum(map(len, every + some))


@pytest.fixture
def over_nvidias(fake_cufile, monkeypatch):
    monkeypatch.setenv("HEADRACE_CUFILE_LIBRARY", str(fake_cufile))
    monkeypatch.setenv("HEADRACE_FORCE_CUFILE", "1")


@pytest.mark.usefixtures("over_nvidias")
@pytest.mark.parametrize(
    ("variables", "routes", "reasons"),
    [
        ({}, {"direct": 4}, []),
        (
            {"FAKE_CUFILE_POSIX_FROM": "2"},
            {"direct": 2, "compat": 1, "cached": 1},
            ["cufile_fell_back"],
        ),
        ({"FAKE_CUFILE_REGISTER": "5027"}, {"cached": 4}, ["cufile_refused_file"]),
    ],
)
def test_calls_go_to_nvidia_while_the_counters_show_dma(
    run_script, monkeypatch, variables, routes, reasons
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    script = """
import mmap
open(path, "wb").write(data)
handle, memory = register(path), mmap.mmap(-1, 1 << 20)
for at in range(0, 4 * 4096, 4096):
    address = c.addressof(c.c_char.from_buffer(memory))
    assert lib.cuFileRead(handle, address, 1 << 20, at, 0) == 1 << 20
    assert memory[:] == data[at : at + (1 << 20)]
"""
    report = run_script(START + script)
    assert report["routes"] == {route: count << 20 for route, count in routes.items()}
    assert [reason["code"] for reason in report["not_direct"]] == reasons


@pytest.mark.usefixtures("over_nvidias")
def test_one_refused_descriptor_does_not_take_its_mount_from_nvidia(run_script):
    script = """
import mmap
open(path, "wb").write(data)
memory = mmap.mmap(-1, 1 << 20)
for flags in (os.O_RDONLY | os.O_NONBLOCK, os.O_RDONLY):
    address = c.addressof(c.c_char.from_buffer(memory))
    assert lib.cuFileRead(register(path, flags), address, 1 << 20, 0, 0) == 1 << 20
"""
    assert run_script(START + script)["routes"] == {"cached": 1 << 20, "direct": 1 << 20}


@pytest.mark.usefixtures("over_nvidias")
def test_a_bad_call_does_not_take_its_mount_from_nvidia(run_script):
    script = """
handle, reader = register(path), register(path, os.O_RDONLY)
assert (lib.cuFileWrite(reader, data, 4096, 0, 0), c.get_errno()) == (-1, errno.EBADF)
assert lib.cuFileWrite(handle, data, 4096, 0, 0) == 4096
"""
    report = run_script(START + script)
    assert (report["routes"], report["not_direct"]) == ({"direct": 4096}, [])


@pytest.mark.usefixtures("over_nvidias")
def test_a_call_that_only_nvidia_fails_is_served_and_ends_the_hand_over(run_script, monkeypatch):
    monkeypatch.setenv("FAKE_CUFILE_FAIL_AT", "1")
    script = """
handle = register(path, os.O_RDWR | os.O_CREAT)
for at in range(0, 3 * 4096, 4096):
    assert lib.cuFileWrite(handle, data, 4096, at, at) == 4096
assert open(path, "rb").read() == data[: 3 * 4096]
"""
    report = run_script(START + script)
    assert report["routes"] == {"direct": 4096, "cached": 2 * 4096}
    assert [reason["code"] for reason in report["not_direct"]] == ["cufile_failed"]


@pytest.mark.usefixtures("over_nvidias")
def test_nvidias_driver_is_open_when_the_program_has_opened_it(run_script):
    script = """
assert lib.cuFileSetStatsLevel(1) == 0
assert lib.cuFileStatsStart() == 5001
assert lib.cuFileDriverOpen() == 0
assert lib.cuFileStatsStart() == 0
"""
    run_script(START + script)


@pytest.mark.usefixtures("over_nvidias")
@pytest.mark.parametrize("opening", ["lib.cuFileDriverOpen()", "register(path)"])
def test_the_drop_in_answers_where_nvidias_driver_does_not_open(run_script, monkeypatch, opening):
    monkeypatch.setenv("FAKE_CUFILE_OPEN", "5007")
    run_script(
        START + f"{opening}\nassert lib.cuFileSetStatsLevel(1) == lib.cuFileStatsStart() == 0"
    )


@pytest.mark.usefixtures("over_nvidias")
@pytest.mark.parametrize(
    ("opening", "codes"),
    [
        ("", (0, 5008)),
        ("lib.cuFileDriverOpen()", (5026, 0)),
        ("lib.cuFileDriverOpen(); lib.cuFileGetVersion(back); lib.cuFileDriverClose()", (0, 5008)),
    ],
)
def test_a_setting_holds_only_if_nvidia_accepts_it(run_script, opening, codes):
    script = f"""
{opening}
forbidding = lib.cuFileSetParameterBool(1, False)
refused = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NONBLOCK)
assert (forbidding, try_register(refused)[0]) == {codes}
"""
    run_script(START + script)


def test_nvidias_library_is_found_where_pip_installed_it_with_a_target(
    run_script, fake_cufile, monkeypatch, tmp_path
):
    folder = tmp_path / "target/nvidia/cu13/lib"
    folder.mkdir(parents=True)
    (folder / "libcufile.so.0").symlink_to(fake_cufile)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "target"), prepend=os.pathsep)
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    monkeypatch.setenv("HEADRACE_FORCE_CUFILE", "1")
    script = """
open(path, "wb").write(data)
assert lib.cuFileRead(register(path), back, 4096, 0, 0) == 4096
"""
    assert run_script(START + script)["routes"] == {"direct": 4096}


def test_the_drop_in_has_every_function_of_nvidias_header(run_script):
    try:
        files = importlib.metadata.files("nvidia-cufile")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("nvidia-cufile is not installed")
    header = next(file for file in files if file.name == "cufile.h").read_text()
    names = re.findall(r"^\w+ (cuFile\w+)\(", header, re.MULTILINE)
    assert len(names) > 30
    run_script(START + f"for name in {names}: getattr(lib, name)")


def test_run_passes_on_arguments_output_and_status(command):
    program = ["sh", "-c", 'printf "%s|" "$@"; exit 7', "sh", "[a,b]", "--json", "--", ""]
    done = subprocess.run([command, "run", "--", *program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (7, "[a,b]|--json|--||")
    assert "read 0 B" in done.stderr


def test_run_adds_no_locale_and_ignores_no_signal(command):
    variables = {"LANG": "C", "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    # The first 28 signals. Two later ones are glibc's own.
    program = ["/bin/sh", "-c", "echo $LC_CTYPE; grep SigIgn /proc/self/status | tail -c 8"]
    wanted = subprocess.check_output(program, env=variables)
    assert subprocess.check_output([command, "run", "--", *program], env=variables) == wanted


def test_run_passes_a_signal_on_and_still_reports(command):
    program = ["sh", "-c", "echo; exec sleep 60"]
    with subprocess.Popen(
        [command, "run", "--json", "--", *program], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        process.terminate()
        assert json.load(process.stderr)["status"] == 128 + signal.SIGTERM
    assert process.returncode == -signal.SIGTERM


@pytest.mark.parametrize(("arguments", "status"), [([], 2), (["true"], 2), (["--", "/absent"], 1)])
def test_run_without_a_program_says_so(command, arguments, status):
    assert subprocess.run([command, "run", *arguments], capture_output=True).returncode == status


def test_preloading_brings_in_no_cpp_runtime(command):
    maps = subprocess.check_output([command, "run", "--", "cat", "/proc/self/maps"], text=True)
    assert "libcufile.so.0" in maps
    assert "libstdc++" not in maps
