"""Loads from a FUSE mount, which hides what is cached and can fail a read with EAGAIN."""

import json
import os
import subprocess
import sys
import tempfile

import fuse_server
import numpy
import pytest

import headrace

START = """
import json, os, sys, numpy, headrace
original, path = sys.argv[1:]
wanted = headrace.load(original, framework="np")["w"]
def load(options=None, **arguments):
    loaded = headrace.load(path, framework="np", engine=headrace.Engine(options), **arguments)
    assert numpy.array_equal(loaded["w"], wanted)
    return loaded.report.routes
"""
SIZE = 32 << 20


@pytest.fixture
def on_fuse(path):
    """Runs a script beside a mount of a model, and gives the JSON that it printed."""
    headrace.save({"w": numpy.arange(SIZE // 4, dtype="i4")}, path)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as point:

        def run(failures, *program):
            server = [sys.executable, fuse_server.__file__, path, point, str(failures)]
            words = ["unshare", "--mount", *server, *program]
            return subprocess.run(words, capture_output=True, text=True, timeout=120)

        def run_script(script, failures=0):
            done = run(failures, sys.executable, "-c", START + script, path, f"{point}/file")
            assert done.returncode == 0, done.stderr
            return json.loads(done.stdout)

        if os.geteuid() != 0 or run(0, "true").returncode != 0:
            pytest.skip("needs root, and FUSE")
        yield run_script


def test_another_users_file_is_routed_by_what_is_cached(on_fuse):
    script = """
os.setuid(65534)
cold = load(headrace.Options(page_cache="bypass"))
open(path, "rb").read()
print(json.dumps([cold, load()]))
"""
    cold, warm = on_fuse(script)
    assert cold == {"staged": SIZE}
    # A probe that is preempted calls its range cold.
    assert warm["cached"] > SIZE / 2


@pytest.mark.parametrize("io_uring", [True, False])
def test_a_direct_read_that_gives_eagain_is_tried_again(on_fuse, io_uring):
    script = f"""
routes = load(headrace.Options(io_uring={io_uring}, queue_depth=1), require="staged")
print(json.dumps([routes, headrace.stats().retries]))
"""
    routes, retries = on_fuse(script, failures=6)
    assert routes == {"staged": SIZE}
    assert retries["would_block"] >= 6


def test_eagain_that_never_ends_is_an_error(on_fuse):
    script = """
try:
    load(headrace.Options(queue_depth=1), require="staged")
except headrace.StorageError as error:
    print(json.dumps(str(error)))
"""
    assert "file: cannot read at offset" in on_fuse(script, failures=10**9)
