"""Saving to a real S3 server, also through one that fails on the way."""

import json
import time

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from files import assert_same
from servers import MiB, engine, when, xml_error

import headrace

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def state(seed, device="cpu", size=5 * MiB):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"a": (size + 1,), "b": (3, 5), "c": (700, 900)}
    tensors = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {
        name: each.to(device) for name, each in (tensors | {"c": tensors["c"].half().T}).items()
    }


def is_part(request):
    return "partNumber" in request.path


def is_completion(request):
    return request.command == "POST" and "uploadId" in request.path


@pytest.mark.parametrize("size", [0, 5 * MiB])
@pytest.mark.parametrize("later", [False, True])
def test_an_object_is_the_file_that_a_drive_gets(bucket, gateway, device, path, size, later):
    tensors, url = state(1, device, size), f"{bucket.url}/a b/model é.safetensors"
    report = headrace.save_async(tensors, url).result() if later else headrace.save(tensors, url)
    assert report.routes == {"remote": report.bytes}
    headrace.save(tensors, path)
    assert bucket.get("a b/model é.safetensors") == path.read_bytes()
    assert sum(map(is_part, gateway.seen)) == (3 if size else 0)
    assert headrace.load(url, device, verify=True).report.verified


def test_a_header_may_be_longer_than_a_part(bucket):
    metadata = {"long": "x" * (9 * MiB)}
    headrace.save(
        state(1), f"{bucket.url}/m", metadata=metadata, engine=engine(pinned_budget="1MiB")
    )
    assert_same(safetensors.torch.load(bucket.get("m")), state(1))


def test_shards_come_before_their_index_and_replace_the_last_ones(bucket, gateway):
    url = f"{bucket.url}/model"
    strangers = ["model/model-0123456789ab-00001-of-00001.safetensors", "model/logs.json/a"]
    for key in strangers:
        bucket.put(key, b"of another saver")
    for seed in (1, 2):
        headrace.save(state(seed), url, max_shard_size="1MB")
        writes = [each.path for each in gateway.seen if each.method in ("PUT", "POST")]
        assert writes[-1].endswith("index.json")
        assert_same(headrace.load(url, "cpu"), state(seed))
        assert len(bucket.listed()) == 4 + len(strangers)


def test_an_object_and_a_folder_cannot_share_a_name(bucket, run, path):
    file, folder = f"{bucket.url}/file", f"{bucket.url}/folder.safetensors"
    headrace.save(state(1, size=1), file)
    headrace.save(state(1, size=1), folder, max_shard_size="1MB")
    with pytest.raises(headrace.StorageError, match="would hide a folder"):
        headrace.save(state(2, size=1), file, max_shard_size="1MB")
    with pytest.raises(headrace.StorageError, match="it is a folder"):
        headrace.save(state(2, size=1), folder)
    assert "would hide a folder" in run("cp", folder, file).stderr
    headrace.save(state(2, size=1), path)
    assert "also holds model.safetensors.index.json" in run("cp", path, folder).stdout
    assert "folder.safetensors/model.safetensors" in bucket.listed()
    for url, version in ((file, 1), (folder, 2)):
        assert_same(headrace.load(url, "cpu"), state(version, size=1))


def test_a_folder_is_not_copied_onto_itself(bucket, run):
    for name in ("model.safetensors.index.json", "a.safetensors", "b.safetensors"):
        bucket.put(f"model/{name}", b"{}")
    before = bucket.listed()
    done = run("cp", f"{bucket.url}/model/", f"{bucket.url}/model")
    assert (done.returncode, "onto itself" in done.stderr, bucket.listed()) == (2, True, before)


def test_the_parts_of_many_shards_share_one_budget(bucket, gateway, python):
    def discard(request):
        time.sleep(0.05)
        step = "Complete" if "uploadId" in request.path else "Initiate"
        root = f"{step}MultipartUploadResult"
        request.answer(200, f"<{root}><UploadId>1</UploadId></{root}>".encode(), ETag='"1"')

    gateway.script = when(lambda request: "upload" in request.path, discard)
    script = """
import sys, numpy, headrace
peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
tensors = dict.fromkeys("abcdefgh", numpy.ones(96 << 20, "u1"))
before = peak()
engine = headrace.Engine(headrace.Options(pinned_budget="64MiB"))
headrace.save(tensors, sys.argv[1], max_shard_size=1, engine=engine)
print(peak() - before)
"""
    assert int(python(script, f"{bucket.url}/m")) < 2 * 64 + 8 * 16 + 40


def test_a_last_save_at_exit_finds_the_profile(bucket, minio, python, tmp_path, monkeypatch):
    keys = f"aws_access_key_id = {minio.key_id}\naws_secret_access_key = {minio.secret}"
    (tmp_path / "keys").write_text(f"[default]\n{keys}")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    script = """
import atexit, sys, numpy
atexit.register(lambda: headrace.save({"t": numpy.ones(3)}, sys.argv[1]))
import headrace
"""
    python(script, f"{bucket.url}/last")
    assert bucket.listed() == ["last"]


def test_shards_that_nothing_has_named_for_a_day_are_removed(bucket, gateway):
    orphan = "run/step-000000007/state-0123456789ab-00001-of-00001.safetensors"
    bucket.put(orphan, b"of a killed saver")
    run = headrace.Checkpoints(f"{bucket.url}/run")
    run.save(1, state(1, size=1)).result()
    assert orphan in bucket.listed()

    def a_century_later(request):
        request.date_time_string = lambda: "Mon, 25 Dec 2124 00:00:00 GMT"

    gateway.script = a_century_later
    run.save(2, state(2, size=1)).result()
    assert orphan not in bucket.listed()
    assert run.restore(state(0, size=1), 1).step == 1


@pytest.mark.parametrize(
    "fault",
    [
        when(lambda r: r.number % 3 == 0, lambda r: r.answer(503, xml_error("SlowDown"))),
        when(lambda r: is_part(r) and r.number < 5, lambda r: r.reset()),
        when(lambda r: r.number == 5, lambda r: r.answer(200, b"  " + xml_error("InternalError"))),
        when(lambda r: is_completion(r) and r.number == 5, lambda r: r.forward(False) or r.reset()),
    ],
    ids=["throttled", "reset", "late failure", "lost completion"],
)
def test_an_upload_outlasts_passing_faults(bucket, gateway, fault):
    gateway.script = fault
    headrace.save(state(1), f"{bucket.url}/m")
    assert len(gateway.seen) > 6
    assert_same(safetensors.torch.load(bucket.get("m")), state(1))
    assert not bucket.uploads()


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "1MB"}])
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (when(lambda r: "partNumber=2" in r.path, lambda r: r.answer(403)), "status 403"),
        (when(lambda r: "partNumber=1" in r.path, lambda r: r.answer(500)), "status 500"),
        (when(is_completion, lambda r: r.answer(200, xml_error("InvalidPart"))), "InvalidPart"),
        (when(is_completion, lambda r: r.answer(200, b" ")), "is no CompleteMultipart"),
    ],
)
def test_a_failed_save_is_aborted_and_leaves_the_last(bucket, gateway, fault, said, options):
    url = f"{bucket.url}/m"
    headrace.save(state(1), url, **options)
    before = bucket.listed()
    gateway.script = fault
    with pytest.raises(headrace.StorageError, match=f"{url}: the save failed.*{said}"):
        headrace.save(state(2), url, engine=engine(retry_seconds=2), **options)
    assert bucket.listed() == before
    assert not bucket.uploads()
    assert_same(headrace.load(url, "cpu"), state(1))


def test_a_manifest_whose_fate_is_unknown_keeps_its_shards(bucket, gateway):
    run = headrace.Checkpoints(f"{bucket.url}/run", engine=engine(retry_seconds=2))
    held = []

    def hold_back(request):
        held.append(request.body)
        request.answer(504)

    gateway.script = when(lambda r: r.command == "PUT" and r.path.endswith(".json"), hold_back)
    with pytest.raises(headrace.StorageError, match="504"):
        run.save(1, state(1)).result()
    assert run.steps() == []
    bucket.put("run/step-000000001/headrace.json", held[0])
    assert run.restore(state(0)).step == 1


def test_a_run_keeps_its_newest_steps_and_passes_over_a_damaged_one(bucket, device, run):
    url = f"{bucket.url}/run"
    checkpoints = headrace.Checkpoints(url + "/", keep=2)
    assert checkpoints.restore(state(0)) is None
    for step in (1, 2, 3, 3):
        checkpoints.save(step, {"model": state(step, device), "step": step}).result()
    assert checkpoints.steps() == [2, 3]
    assert len(bucket.listed()) == 4
    assert json.loads(run("verify", "--json", url).stdout)["bytes"] > 40 * MiB

    damaged = bytearray(bucket.get(bucket.listed()[-1]))
    damaged[-5] ^= 1
    bucket.put(bucket.listed()[-1], damaged)
    restored = {"model": state(0, device), "step": 0}
    with pytest.warns(UserWarning, match="Step 3 was passed over"):
        assert checkpoints.restore(restored).step == restored["step"] == 2
    assert_same(restored["model"], state(2))
    with pytest.raises(headrace.ArgumentError, match="drives are local"):
        headrace.Checkpoints(url, drives=["."])


def test_a_server_that_fails_is_no_reason_to_restore_an_older_step(bucket, gateway):
    run = headrace.Checkpoints(f"{bucket.url}/run", engine=engine(retry_seconds=2))
    for step in (1, 2):
        run.save(step, state(step, size=1)).result()
    gateway.script = when(lambda r: "000002/state" in r.path, lambda r: r.answer(500))
    with pytest.raises(headrace.StorageError, match="status 500"):
        run.restore(state(0, size=1))


@pytest.mark.parametrize("later", [False, True])
def test_a_distributed_checkpoint(bucket, device, later):
    url = f"{bucket.url}/step"
    saved, writer = state(1, device) | {"epoch": 4}, headrace.dcp.Writer(url)
    dcp.async_save(saved, storage_writer=writer).result() if later else dcp.save(
        saved, storage_writer=writer
    )
    loaded = state(0, device) | {"epoch": 0}
    dcp.load(loaded, storage_reader=headrace.dcp.Reader(url))
    assert loaded.pop("epoch") == 4
    assert_same(loaded, state(1))
    with pytest.raises(dcp.CheckpointException, match="already holds a checkpoint"):
        dcp.save(saved, storage_writer=headrace.dcp.Writer(url))
    assert len(bucket.listed()) == 2
