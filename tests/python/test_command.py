import json
import os
import pty
import subprocess

import pytest
from files import write

import headrace


@pytest.fixture
def model(path):
    return write(path, {"a": ("F32", [500, 100]), "b\x1b[2J": ("I8", [])}, {"note\x07": "\x9b31m"})


def test_load_gives_the_rate_the_routes_and_why_not_direct(run, model, device):
    text = run("load", model, "--device", device, "--require", "cached").stdout
    for part in ("2 tensors", "GB/s", "Route cached: 200.00 kB (100%)", "Not direct: The"):
        assert part in text


@pytest.mark.parametrize("dtype", ["f16", "bfloat16"])
def test_load_prints_the_same_report_as_python(run, model, device, dtype):
    report = json.loads(
        run("load", model, "--device", device, "--name=a", f"--dtype={dtype}", "--json").stdout
    )
    assert report.keys() == headrace.load(model, "cpu").report.to_dict().keys()
    assert (report["bytes"], report["device"]) == (100_000, device)


def test_inspect_lists_tensors_and_keeps_control_codes_off_the_terminal(run, model):
    text = run("inspect", model).stdout
    assert "[500, 100]" in text
    assert text.replace("\n", "").isprintable()
    listed = json.loads(run("inspect", model, "--json").stdout)
    assert [tensor["name"] for tensor in listed["tensors"]] == ["a", "b\x1b[2J"]


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["absent\x1b[2J"], 1),
        (["--device", "tpu"], 2),
        (["--fast"], 2),
        (["--require", "direct"], 3),
    ],
)
def test_the_status_tells_failures_apart(run, model, arguments, status):
    done = run("load", model, *arguments, "--json")
    assert done.returncode == json.loads(done.stdout)["status"] == status
    assert done.stderr.strip().isprintable()


def test_demo_cleans_up_after_itself(run, tmp_path, monkeypatch, device):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    report = json.loads(run("demo", "--size", "20MB", "--device", device, "--json").stdout)
    assert report["bytes"] == report["cold"]["bytes"] >= 20_000_000
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_progress_and_colour_unless_refused(command, run, monkeypatch, no_color):
    monkeypatch.setenv("NO_COLOR", no_color)
    reading, writing = pty.openpty()
    subprocess.run([command, "demo", "--size=1"], stdout=writing, stderr=writing, check=True)
    os.write(writing, b"END")
    shown = b""
    while not shown.endswith(b"END"):
        shown += os.read(reading, 1 << 16)
    os.close(reading)
    os.close(writing)
    assert b"Writing [" in shown
    assert (b"\x1b[" in shown) == (not no_color)
    assert run("demo", "--size=1").stderr == ""


def test_version_is_the_packages(run):
    assert json.loads(run("version", "--json").stdout)["version"] == headrace.__version__
