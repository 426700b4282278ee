"""The quick part of `make test-file-systems`, on XFS, btrfs, overlay and FUSE."""

import os
import subprocess
import sys
import tempfile

import pytest
from native import ROOT

SYSTEMS = ROOT / "tests/systems"
CPP_TESTS = ROOT / "build/release/tests/headrace_tests"


def run_script(name, *arguments):
    command = [sys.executable, SYSTEMS / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def run_cpp_suites(kind, *suites):
    only = ["--kinds", kind, "--users", "nobody", "--python"]
    return run_script("file_systems.py", CPP_TESTS, *only, "--cpp", *suites)


@pytest.fixture(scope="module", params=["xfs", "btrfs", "overlay", "fuse"])
def kind(request):
    if (trial := run_cpp_suites(request.param)).returncode != 0:
        pytest.skip(f"cannot mount {request.param}: {trial.stderr.splitlines()[-1]}")
    return request.param


def test_the_stores_conform_and_saves_commit(kind):
    if not CPP_TESTS.exists():
        pytest.skip("needs the C++ tests, in build/release")
    done = run_cpp_suites(kind, "For/StoreConformance", "On/Saving", "LocalBackend")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "[  PASSED  ] 0 tests" not in done.stdout


def test_another_user_reads_and_replaces_what_root_wrote(kind):
    with tempfile.TemporaryDirectory() as point:
        os.chmod(point, 0o755)
        done = run_script("another_user.py", kind, point)
    assert done.returncode == 0, done.stderr
