import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from crashes import scenarios
from native import build_library

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def watched_calls(tmp_path_factory):
    return build_library("watched_calls.cpp", tmp_path_factory.mktemp("preload") / "calls.so")


@pytest.mark.parametrize("scenario", scenarios.ALL)
def test_a_save_that_is_cut_short_anywhere_leaves_all_old_or_all_new(
    scenario, watched_calls, tmp_path
):
    # With io_uring, the writes would not pass through the preloaded library.
    settings = {
        "LD_PRELOAD": watched_calls,
        "HEADRACE_IO_URING": "0",
        "HEADRACE_CHUNK_SIZE": "1MiB",
    }
    done = subprocess.run(
        [sys.executable, "-m", "crashes", scenario, tmp_path / "root"],
        env=os.environ | settings,
        cwd=HERE,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    found = json.loads(done.stdout)
    assert all(set(versions) == {1, 2} for versions in found.values()), found
    assert len(found["kill"]) > 10
    assert found["kill"] == sorted(found["kill"])


RACER = """
import sys, headrace
from crashes import scenarios
from pathlib import Path
scenario = scenarios.ALL[sys.argv[1]](Path(sys.argv[2]))
for _ in range(15):
    scenario.save(int(sys.argv[3]))
"""


@pytest.mark.parametrize("name", ["OneFile", "Sharded", "SameStep"])
def test_racing_savers_leave_one_whole_result(name, tmp_path):
    scenario = scenarios.ALL[name](tmp_path)
    scenario.set_up()
    racers = [
        subprocess.Popen([sys.executable, "-c", RACER, name, tmp_path, version], cwd=HERE)
        for version in "23"
    ]
    while name != "SameStep" and any(racer.poll() is None for racer in racers):
        assert scenario.found() in (1, 2, 3)
    assert [racer.wait(120) for racer in racers] == [0, 0]
    assert scenario.found() in (2, 3)
    assert sum(path.is_file() for path in tmp_path.rglob("*")) == scenario.files
