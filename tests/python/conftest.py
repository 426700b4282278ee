import fcntl
import json
import os
import signal
import subprocess
import sys
import time

import hypothesis
import pytest
import torch
from native import ROOT, build_library

import headrace
from benchmarks.servers.process import find_program

# A shell starts a background job with Ctrl-C ignored, and children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
hypothesis.settings.register_profile(
    "tests",
    deadline=None,
    derandomize=True,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("tests")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        if "TESTS_NEED_GPU" in os.environ:
            pytest.fail("there is no GPU")
        pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Tests of other processes wait while one fills the GPU."""
    if not item.get_closest_marker("gpu"):
        return (yield)
    with open(__file__) as turn:
        fills = item.get_closest_marker("gpu").kwargs.get("fills")
        fcntl.flock(turn, fcntl.LOCK_EX if fills else fcntl.LOCK_SH)
        try:
            return (yield)
        finally:
            fcntl.flock(turn, fcntl.LOCK_UN)  # a child may have the file open too


@pytest.fixture(params=[2, 4])
def world(request):
    """A number of ranks. With `device`, they use gloo on the CPU and NCCL on the GPU."""
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def python():
    """Runs a script in a new interpreter, and gives what it printed."""

    def run(script, *arguments):
        command = [sys.executable, "-c", script, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture(scope="session")
def own_mounts():
    """The words before a command that may mount what it likes, unseen by others."""
    words = ["unshare", "--map-root-user", "--mount"]
    trial = subprocess.run([*words, "mount", "-t", "tmpfs", "none", ROOT], capture_output=True)
    if trial.returncode != 0:
        pytest.skip("needs mounts of its own")
    return words


@pytest.fixture
def kill_and_resume(tmp_path, device):
    """Runs an example in the folder "unbroken", and in "killed" with a kill after its first
    checkpoint. Both must end alike. It gives their last line."""

    def run(example, checkpoints="."):
        def command(folder):
            return [
                sys.executable,
                ROOT / "examples" / example,
                tmp_path / folder,
                "--device",
                device,
            ]

        unbroken = subprocess.run(command("unbroken"), capture_output=True, text=True, check=True)
        saved = headrace.Checkpoints(tmp_path / "killed" / checkpoints)
        with subprocess.Popen(command("killed"), stdout=subprocess.DEVNULL) as victim:
            while not saved.steps() and victim.poll() is None:
                time.sleep(0.005)
            victim.kill()
        assert victim.returncode == -signal.SIGKILL
        resumed = subprocess.run(command("killed"), capture_output=True, text=True, check=True)
        assert "resuming after step" in resumed.stdout
        assert resumed.stdout.splitlines()[-1] == unbroken.stdout.splitlines()[-1]
        return resumed.stdout.splitlines()[-1]

    return run


@pytest.fixture(scope="session")
def command():
    found = find_program("headrace")
    assert found, "the headrace command is not installed"
    return found


@pytest.fixture(scope="session")
def fake_cufile(tmp_path_factory):
    library = tmp_path_factory.mktemp("double") / "libcufile.so.0"
    flags = [f"-I{ROOT}/src", "-Wl,-soname,libcufile.so.0"]
    return build_library("fake_cufile.cpp", library, *flags)


@pytest.fixture
def run(command):
    return lambda *arguments: subprocess.run(
        [command, *map(str, arguments)], capture_output=True, text=True
    )


@pytest.fixture
def run_program(command, tmp_path):
    """Runs a program under `headrace run`, and gives what it printed and the report."""

    def run(*program):
        report = tmp_path / "report.json"
        done = subprocess.run(
            [command, "run", "--report", report, "--", *program],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=120,
            cwd=os.path.dirname(__file__),
        )
        assert done.returncode == 0, done.stdout
        return done.stdout, json.loads(report.read_text())

    return run


@pytest.fixture
def run_script(run_program, path):
    return lambda script: run_program(sys.executable, "-c", script, path)[1]
