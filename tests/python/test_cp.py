"""headrace cp"""

import json
import os
import pty
import signal
import subprocess
import time

import numpy
import pytest
from files import contents
from servers import MiB, when

import headrace


@pytest.mark.parametrize("size", [0, 1, 8 * MiB, 21 * MiB + 3])
def test_a_file_goes_up_across_and_down(bucket, run, tmp_path, size, monkeypatch):
    monkeypatch.setenv("HEADRACE_PINNED_BUDGET", "4MiB")
    data = os.urandom(size)
    (tmp_path / "a b").write_bytes(data)
    places = [tmp_path / "a b", bucket.url, f"{bucket.url}/a b", f"{bucket.url}/c"]
    places += [f"{bucket.url}/c", f"{tmp_path}/new/", tmp_path / "new/c", tmp_path / "last"]
    for source, destination in zip(places[::2], places[1::2], strict=True):
        done = run("cp", "--json", source, destination)
        assert done.returncode == 0, done.stderr
        report = json.loads(done.stdout)
        assert report["bytes"] == sum(report["routes"].values()) == size
    assert bucket.get("a b") == (tmp_path / "last").read_bytes() == data


def test_a_folder_goes_whole_with_its_manifests_last(bucket, gateway, model, run, tmp_path):
    headrace.Checkpoints(tmp_path / "run").save(1, model.tensors).result()
    (tmp_path / "run/z.txt").symlink_to(model.path)
    assert "Copied 3 files" in run("cp", tmp_path / "run", f"{bucket.url}/run").stdout
    uploads = [each.path for each in gateway.seen if each.method != "GET" and "step-" in each.path]
    assert uploads[-1].endswith("headrace.json")
    assert run("cp", f"{bucket.url}/run", tmp_path / "back").returncode == 0
    assert contents(tmp_path / "back") == contents(tmp_path / "run")


def test_a_listed_name_cannot_leave_the_destination(bucket, gateway, run, tmp_path):
    page = b"<ListBucketResult><Contents><Key>a/../../x</Key></Contents></ListBucketResult>"
    gateway.script = when(bool, lambda request: request.answer(200, page))
    done = run("cp", f"{bucket.url}/a/", tmp_path / "deep/copy")
    assert (done.returncode, "no name for a file" in done.stderr) == (1, True)
    assert not (tmp_path / "deep").exists()


def test_a_failed_copy_leaves_the_destination_as_it_was(web, model, run, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/file").write_text("old")
    web.script = when(lambda request: request.number == 3, lambda request: request.answer(403))
    assert run("cp", model.url, tmp_path / "out/file").returncode == 1
    assert [(each.name, each.read_text()) for each in (tmp_path / "out").iterdir()] == [
        ("file", "old")
    ]


def test_ctrl_c_aborts_an_upload(bucket, gateway, model, command):
    gateway.script = when(lambda request: request.command == "PUT", lambda request: request.stall())
    terminal, its_end = pty.openpty()
    with subprocess.Popen([command, "cp", model.path, bucket.url], stderr=its_end) as process:
        try:
            while "PUT" not in [each.method for each in gateway.seen] and process.poll() is None:
                time.sleep(0.01)
            assert b"Copying [" in os.read(terminal, 1000)
            assert len(bucket.uploads()) == 1
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == -signal.SIGINT
        finally:
            process.kill()
    os.close(terminal)
    os.close(its_end)
    assert bucket.uploads() == bucket.listed() == []


@pytest.mark.parametrize("ending", ["/", "/."])
@pytest.mark.parametrize(("verb", "suffix"), [("cp", ""), ("pack", ".hrpack")])
def test_a_file_goes_into_a_new_folder(run, tmp_path, verb, suffix, ending):
    source = tmp_path / "m.safetensors"
    headrace.save({"a": numpy.arange(4)}, source)
    assert run(verb, source, f"{tmp_path}/new{ending}").returncode == 0
    loaded = headrace.load(tmp_path / f"new/m.safetensors{suffix}", framework="np")
    assert loaded["a"].tolist() == [0, 1, 2, 3]


def test_no_file_is_replaced_before_it_is_read(run, tmp_path):
    (tmp_path / "out/model/model").mkdir(parents=True)
    (tmp_path / "out/model/z").write_text("outer")
    (tmp_path / "out/model/model/z").write_text("inner")
    done = run("cp", tmp_path / "out/model", tmp_path / "out")
    assert (done.returncode, "would be replaced" in done.stderr) == (2, True)
    assert (tmp_path / "out/model/z").read_text() == "outer"


@pytest.mark.parametrize(
    ("source", "destination"), [("run", "run/"), ("run/.", "run"), ("run/link", "run")]
)
def test_a_copy_onto_itself_is_refused_and_links_stay(run, tmp_path, source, destination):
    (tmp_path / "run").mkdir()
    (tmp_path / "shard").write_text("bytes")
    (tmp_path / "run/link").symlink_to(tmp_path / "shard")
    done = run("cp", f"{tmp_path}/{source}", f"{tmp_path}/{destination}")
    assert (done.returncode, "onto itself" in done.stderr) == (2, True)
    assert (tmp_path / "run/link").is_symlink()
