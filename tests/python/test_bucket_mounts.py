"""On a mounted bucket, each kind of write works, or is refused before any data is written."""

import json
import os
import pathlib
import subprocess
import sys

import bucket_mount
import pytest

WRITES = pathlib.Path(__file__).with_name("mount_writes.py")


@pytest.fixture
def write_everything(tmp_path, hub, model, command):
    def write(name):
        bucket, point, sources = folders = [tmp_path / each for each in ("bucket", "mount", "in")]
        for folder in folders:
            folder.mkdir()
        mount = ["unshare", "--mount", sys.executable, bucket_mount.__file__, name, bucket, point]
        if os.geteuid() != 0 or subprocess.run([*mount, "true"], capture_output=True).returncode:
            pytest.skip("needs root, and FUSE")
        program = [sys.executable, WRITES, point, bucket, sources, model.url, command]
        done = subprocess.run([*mount, *program], capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return write


@pytest.mark.parametrize(
    ("name", "lack"),
    [
        ("mountpoint", "cannot rename"),
        ("mountpoint-deletes", "cannot rename"),
        ("staging-without-rename", "cannot rename"),
        ("sequential", "writes only in sequence"),
    ],
)
def test_a_refused_write_names_s3_and_changes_nothing(write_everything, name, lack):
    outcomes = write_everything(name)
    if name == "sequential":  # the hook leaves the file to safetensors, which fails to size it
        assert outcomes.pop("hooked_save_file")["is_unchanged"]
    for write, outcome in outcomes.items():
        assert lack in (outcome["refusal"] or ""), write
        assert "s3://" in outcome["refusal"], write
        assert (outcome["written"], outcome["is_unchanged"]) == (0, True), write


def test_every_write_works_with_only_renames_and_writes_at_any_offset(write_everything):
    outcomes = write_everything("staging")
    # The hub's cache is made of links, so it only keeps the files.
    assert "cannot make the link" in outcomes.pop("hub_cache")["refusal"]
    assert outcomes["prepare"]["hidden"] == [".prepare.lock"] * 2
    for write, outcome in outcomes.items():
        assert (outcome["refusal"], outcome["is_unchanged"]) == (None, False), write
        assert write == "prepare" or outcome["hidden"] == [], write
