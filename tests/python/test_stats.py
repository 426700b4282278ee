import collections
import json
import os
import pathlib
import shutil
import subprocess
import sys
import sysconfig
import threading

import numpy as np
import pytest
import torch
from files import write
from native import ROOT, build_library
from servers import hold_data

import headrace

SIZE = 12_000_000
ODD = "a\"b\\c\nd'<é>"


@pytest.fixture
def model(path):
    headrace.save({"weight": torch.rand(SIZE // 4)}, path)
    return path


@pytest.fixture(scope="module")
def promtool():
    found = shutil.which("promtool", path=f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}")
    if not found:
        pytest.skip("needs promtool")

    def run(*arguments, text=None):
        done = subprocess.run([found, *arguments], input=text, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return run


def test_a_load_shows_by_route_device_and_reason(model, device):
    before = headrace.stats()
    report = headrace.load(model, device).report
    after = headrace.stats()

    def rise(field):
        return collections.Counter(getattr(after, field)) - collections.Counter(
            getattr(before, field)
        )

    assert rise("routes") == report.routes
    assert rise("devices") == {device: SIZE}
    assert rise("not_direct").total() == SIZE - report.routes.get("direct", 0)
    assert after.not_direct_share == pytest.approx(sum(after.not_direct.values()) / after.bytes)
    mounts = {traffic["mount"] for traffic in after.traffic if traffic not in before.traffic}
    assert [os.path.ismount(mount) for mount in mounts] == [True]
    assert json.loads(json.dumps(after.to_dict()))["bytes"] == after.bytes


def test_a_load_that_waits_shows_for_its_caller_and_stream(model, web, device):
    # Left alone, a load can end while its caller is off its core, and then nobody has waited.
    is_waiting = threading.Event()
    model.rename(web.folder / model.name)
    web.script = hold_data(is_waiting, is_waiting.set)
    before = headrace.stats()
    headrace.load(f"{web.url}/{model.name}", device)
    after = headrace.stats()
    assert is_waiting.is_set()
    assert after.caller_wait_seconds > before.caller_wait_seconds
    assert (after.stream_wait_seconds > before.stream_wait_seconds) == (device != "cpu")


def test_cpu_time_is_that_of_the_engines_threads_and_outlives_them(model):
    def cpu():
        now = headrace.stats()
        return now.user_seconds + now.system_seconds

    before = cpu()
    engine = headrace.Engine()
    for _ in range(20):
        headrace.load(model, "cpu", engine=engine, dtype=torch.float16)
    while_alive = cpu()
    del engine
    assert before < cpu() >= while_alive


def test_a_new_or_forked_process_starts_from_nothing(python, model):
    script = """
import os, sys, headrace
print(headrace.stats().bytes, headrace.stats().not_direct_share)
headrace.load(sys.argv[1], framework="np")
sys.stdout.flush()
if os.fork() == 0:
    print(headrace.stats().bytes, headrace.stats().pools, flush=True)
    os._exit(0)
os.wait()
print(headrace.stats().bytes, headrace.stats().not_direct_share)
"""
    assert python(script, model).splitlines() == ["0 0.0", "0 []", f"{SIZE} 1.0"]


def test_no_byte_is_lost_while_threads_read_and_look(model):
    before = headrace.stats().bytes

    def read():
        with headrace.open(model) as file:
            for i in range(300):
                file.read(np.empty(1000, np.uint8), i).result()

    threads = [threading.Thread(target=read) for _ in range(8)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        assert headrace.stats().bytes >= before
    assert headrace.stats().bytes - before == 8 * 300 * 1000


def test_small_reads_one_at_a_time_are_diagnosed(python, model):
    script = """
import sys, numpy, headrace
with headrace.open(sys.argv[1]) as file:
    for i in range(1000):
        file.read(numpy.empty(4096, "u1"), 4096 * i, require="staged").result()
print(*(found["code"] for found in headrace.stats().diagnoses))
"""
    assert python(script, model).split() == ["tiny_reads", "queue_starved"]


def test_promtool_accepts_the_text(promtool, model):
    headrace.load(model, "cpu")
    with pytest.raises(headrace.RouteError):
        headrace.load(model, "cpu", require="direct")
    text = headrace.stats().to_prometheus()
    assert 'headrace_errors_total{kind="route"}' in text
    promtool("check", "metrics", text=text)


def test_an_odd_mount_stays_text_in_its_label(own_mounts, promtool, tmp_path):
    mount = tmp_path / ODD
    mount.mkdir()
    script = """
import subprocess, sys, numpy, headrace
subprocess.run(["mount", "-t", "tmpfs", "none", sys.argv[1]], check=True)
headrace.save({"a": numpy.ones(5)}, sys.argv[1] + "/file")
print(headrace.stats().to_prometheus())
"""
    text = subprocess.check_output([*own_mounts, sys.executable, "-c", script, mount], text=True)
    assert '/a\\"b\\\\c\\\\u000ad\'<é>",direction=' in text
    promtool("check", "metrics", text=text)


def test_the_example_alert_fires_on_fallbacks_alone(promtool, tmp_path):
    def series(name, mount, more, step):
        labels = f'instance="node",device="cuda:0",mount="{mount}"{more}'
        return {"series": f"headrace_{name}_total{{{labels}}}", "values": f"0+{step}x30"}

    summary = (
        "20% of the bytes between /bad and the GPUs should go by DMA, and do not. "
        "Run 'headrace doctor' on that mount."
    )
    alert = {
        "exp_labels": {"instance": "node", "mount": "/bad", "severity": "warning"},
        "exp_annotations": {"summary": summary},
    }
    case = {
        "interval": "1m",
        "input_series": [
            series("bytes", "/bad", "", 100),
            series("not_direct_bytes", "/bad", ',reason="cufile_fell_back"', 20),
            series("bytes", "/warm", "", 100),
            series("not_direct_bytes", "/warm", ',reason="in_page_cache"', 100),
        ],
        "alert_rule_test": [
            {"eval_time": "25m", "alertname": "HeadraceFallsBack", "exp_alerts": [alert]}
        ],
    }
    cases = tmp_path / "cases.json"
    rules = str(ROOT / "examples/alerts.yml")
    cases.write_text(json.dumps({"rule_files": [rules], "tests": [case]}))
    promtool("test", "rules", cases)


def spans_in(trace):
    return [event for event in json.loads(trace.read_text()) if event["ph"] == "X"]


def test_a_trace_shows_every_read_copy_and_kernel(model, tmp_path, device):
    model = model.rename(tmp_path / ODD)
    trace = tmp_path / "trace.json"
    trace.write_text('[{"args":{"name":"Headrace"}}' + ",{}" * 100_000 + "]")
    engine = headrace.Engine(headrace.Options(trace=trace))
    loaded = headrace.load(model, device, engine=engine, dtype=torch.float16, require="staged")
    assert torch.equal(loaded["weight"].cpu(), headrace.load(model, "cpu")["weight"].half())

    spans = spans_in(trace)
    kernels = {"scatter kernel", "checksum kernel"} if device != "cpu" else set()
    assert {span["name"] for span in spans} == {"read", "copy", *kernels}
    reads = [span for span in spans if span["name"] == "read"]
    assert sum(span["args"]["bytes"] for span in reads) == SIZE // 2
    assert reads[0]["args"]["file"].endswith(ODD.replace("\n", "\\u000a"))
    first_read = min(span["ts"] + span["dur"] for span in reads)
    last = min(span["ts"] for span in reads) + loaded.report.seconds * 1e6
    assert all(first_read <= span["ts"] <= last for span in spans if span not in reads)
    ends = {}
    for span in spans:
        assert span["ts"] >= ends.get(span["tid"], 0) - 0.002, "spans overlap in one lane"
        ends[span["tid"]] = span["ts"] + span["dur"]


def test_processes_that_run_together_share_a_trace(python, model, tmp_path, monkeypatch):
    monkeypatch.setenv("HEADRACE_TRACE", str(tmp_path / "trace.json"))
    script = """
import os, sys, headrace
headrace.load(sys.argv[1], framework="np")
is_child = os.fork() == 0
for _ in range(10):
    headrace.load(sys.argv[1], framework="np")
os._exit(0) if is_child else os.wait()
"""
    python(script, model)
    reads = [span for span in spans_in(tmp_path / "trace.json") if span["name"] == "read"]
    assert len({span["pid"] for span in reads}) == 2
    assert sum(span["args"]["bytes"] for span in reads) == 21 * SIZE


def test_a_trace_that_cannot_be_opened_is_an_error(model, tmp_path):
    engine = headrace.Engine(headrace.Options(trace=tmp_path / "absent/trace.json"))
    with pytest.raises(FileNotFoundError, match="the option 'trace'"):
        headrace.load(model, "cpu", engine=engine)


def test_a_trace_replaces_no_other_file(model):
    content = model.read_bytes()
    with pytest.raises(headrace.ArgumentError, match="is not a trace"):
        headrace.load(model, "cpu", engine=headrace.Engine(headrace.Options(trace=model)))
    assert model.read_bytes() == content


def test_a_trace_that_is_removed_or_emptied_starts_again(model, tmp_path):
    trace = tmp_path / "trace.json"
    engine = headrace.Engine(headrace.Options(trace=trace))
    for clear in (trace.unlink, lambda: trace.write_text(""), trace.unlink):
        headrace.load(model, "cpu", engine=engine)
        assert sum(span["args"]["bytes"] for span in spans_in(trace)) == 2 * SIZE
        clear()


def test_a_trace_that_cannot_grow_stays_whole_and_fails_no_load(python, model, tmp_path):
    script = """
import resource, sys, headrace
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
engine = headrace.Engine(headrace.Options(trace=sys.argv[2]))
report = headrace.load(sys.argv[1], framework="np", engine=engine).report
print(*(reason["code"] for reason in report.fallbacks))
"""
    assert "trace_failed" in python(script, model, tmp_path / "trace.json")
    assert json.loads((tmp_path / "trace.json").read_text())


def test_a_profiler_gets_nvtx_ranges_that_all_end(command, path, tmp_path, device):
    nvcc = shutil.which("nvcc")
    if not nvcc:
        pytest.skip("needs the CUDA toolkit")
    include = pathlib.Path(nvcc).resolve().parents[1] / "include"
    tool = build_library("nvtx_tool.cpp", tmp_path / "tool.so", f"-I{include}")
    done = subprocess.run(
        [command, "load", write(path, {"a": ("U8", [SIZE])}), "--device", device],
        env=os.environ | {"NVTX_INJECTION64_PATH": str(tool)},
        capture_output=True,
        text=True,
        check=True,
    )
    calls = [line.split() for line in done.stderr.splitlines()]
    assert ["domain", "0", "Headrace"] in calls
    started = {range_: name for call, range_, name in calls if call == "start"}
    assert {"read", "map"} & set(started.values())
    assert sorted(range_ for call, range_, _ in calls if call == "end") == sorted(started)
