"""The node's cache of URLs."""

import json
import os
import pathlib
import resource
import shutil
import signal
import subprocess
import time

import pytest
import torch
from files import assert_same
from servers import MiB, engine, when

import headrace

FIRST_REQUEST = 65536


@pytest.fixture
def cache(tmp_path, monkeypatch):
    # The shared engine reads its settings once, and must not keep this cache for later tests.
    headrace.open(__file__).close()
    monkeypatch.setenv("HEADRACE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache/objects-v1"


@pytest.fixture
def listed(run):
    return lambda: json.loads(run("cache", "ls", "--json").stdout)["objects"]


def entries(cache):
    return sorted(cache.glob("?" * 64))


def load(model, device="cpu", url=None, **options):
    loaded = headrace.load(url or model.url, device, engine=engine(**options))
    assert_same(loaded, model.tensors)
    return loaded.report


def codes(report):
    return [reason["code"] for reason in report.fallbacks]


def test_a_second_load_takes_the_local_routes(web, model, cache, device, listed):
    assert list(load(model, device).routes) == ["remote"]
    assert [(each["url"], each["cached_bytes"]) for each in listed()] == [(model.url, model.size)]
    web.counts.clear()
    assert "remote" not in load(model, device).routes
    for route in ("cached", "staged"):
        loaded = headrace.load(model.url, device, require=route, engine=engine())
        assert_same(loaded, model.tensors)
        assert list(loaded.report.routes) == [route]
    assert sum(web.counts) == 3 * FIRST_REQUEST
    insisted = headrace.load(model.url, device, require="remote", engine=engine())
    assert sum(web.counts) > insisted.report.routes["remote"] == insisted.report.bytes


def test_the_command_can_load_a_cached_object_cold(model, cache, run, monkeypatch):
    monkeypatch.setenv("HEADRACE_PAGE_CACHE", "bypass")

    def routes(*flags):
        return list(json.loads(run("load", "--json", *flags, model.url).stdout)["routes"])

    assert (routes(), routes(), routes("--cold")) == (["remote"], ["cached"], ["staged"])


def test_a_slice_fills_only_its_blocks_and_a_header_none(web, model, cache, listed):
    headrace.safe_open(model.url, "pt", "cpu", engine=engine())
    assert listed() == []
    wanted = {"names": "rows", "slices": {"rows": slice(10, 500)}, "dtype": torch.float16}
    for _ in range(2):
        loaded = headrace.load(model.url, "cpu", engine=engine(), **wanted)
        assert_same(loaded, headrace.load(model.path, "cpu", **wanted))
    assert "remote" not in loaded.report.routes
    assert listed()[0]["cached_bytes"] < 490 * 6000 + 4 * 65536
    load(model)
    assert sum(web.counts) < model.size + 8 * 65536


def test_the_key_is_the_url_without_its_signature_and_the_version(web, model, cache):
    load(model, url=f"{model.url}?v=1&X-Amz-Signature=one")
    assert "remote" not in load(model, url=f"{model.url}?v=1&X-Amz-Signature=two").routes
    assert list(load(model, url=f"{model.url}?v=2").routes) == ["remote"]
    model.tensors["rows"].view(torch.uint8)[-1, -1] = 7
    with model.path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\7")
    assert list(load(model, url=f"{model.url}?v=2").routes) == ["remote"]


@pytest.mark.parametrize(
    "name", ["st", "sp", "se", "sig", "policy", "expires", "signature", "x-amz-meta", "x-goog-id"]
)
def test_every_parameter_of_an_unsigned_url_is_in_the_key(model, cache, name):
    for value in (1, 2):
        assert list(load(model, url=f"{model.url}?{name}={value}").routes) == ["remote"]


@pytest.mark.parametrize(
    "signature",
    [
        "X-Amz-Date={0}&X-Amz-Signature={0}",
        "X-Goog-Date={0}&X-Goog-Signature={0}",
        "AWSAccessKeyId={0}&Expires={0}&Signature={0}&x-amz-security-token={0}",
        "GoogleAccessId={0}&Expires={0}&Signature={0}",
        "Policy={0}&Signature={0}&Key-Pair-Id={0}",
        "sv=1&se={0}&sig={0}",
    ],
)
def test_a_url_that_is_signed_again_finds_its_entry(model, cache, signature):
    load(model, url=f"{model.url}?{signature.format(1)}")
    assert "remote" not in load(model, url=f"{model.url}?{signature.format(2)}").routes


def test_a_signature_drops_only_the_parameters_of_its_own_scheme(model, cache):
    for value in (1, 2):
        url = f"{model.url}?st={value}&X-Amz-Signature=one"
        assert list(load(model, url=url).routes) == ["remote"]


def test_an_entry_of_the_first_release_is_still_read(web, cache, listed, monkeypatch):
    shutil.copytree(pathlib.Path(__file__).parent / "golden/cache", cache.parent)
    content = bytes(i % 251 for i in range(70_000))
    (web.folder / "object.bin").write_bytes(content)

    def as_proxy(request):
        request.path = "/object.bin"
        request.serve(ETag='"one"')

    # The key holds the URL. The proxy answers by itself, so nothing connects to that port.
    web.script = when(bool, as_proxy)
    monkeypatch.setenv("http_proxy", web.url)
    assert [each["cached_bytes"] for each in listed()] == [len(content)]
    url, got = "http://127.0.0.1:9/object.bin?v=1&X-Amz-Signature=new", bytearray(len(content))
    headrace.open(url, engine=engine()).read(got, 0).result()
    assert (got, len(web.seen)) == (content, 1)


def test_a_cached_object_still_needs_the_servers_permission(web, model, cache):
    load(model)
    web.script = when(bool, lambda request: request.answer(403))
    with pytest.raises(PermissionError):
        load(model)


@pytest.mark.parametrize("cold", [False, True])
@pytest.mark.parametrize("damage", ["bit", "hole", "records", "cut", "gone"])
def test_damage_costs_a_download_and_is_repaired(model, cache, device, damage, cold):
    load(model)
    with entries(cache)[0].open("r+b", buffering=0) as file:
        if damage == "cut":
            file.truncate(MiB)
        elif damage == "gone":
            shutil.rmtree(cache.parent)
        elif damage == "records":
            file.seek(-8192, os.SEEK_END)
            file.write(os.urandom(8192))
        else:
            flipped = bytes([os.pread(file.fileno(), 1, 5 * MiB)[0] ^ 1])
            os.pwrite(file.fileno(), flipped if damage == "bit" else bytes(6 * MiB), 5 * MiB)
        if cold:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    report = load(model, device)
    assert "remote" in report.routes
    assert ("cache_damaged" in codes(report)) == (damage in ("bit", "hole"))
    assert "remote" not in load(model, device).routes


def test_reads_that_share_blocks_repair_all_their_damage(model, cache, web):
    def read_all():
        with headrace.open(model.url, engine=engine(threads=16)) as file:
            reads = [file.read(bytearray(MiB), at) for at in range(MiB + 999, 16 * MiB, MiB)]
            return {route for read in reads for route in read.result().routes}

    load(model)
    web.latency = 0.01  # so that the downloads overlap
    for _ in range(10):
        with entries(cache)[0].open("r+b", buffering=0) as file:
            os.pwrite(file.fileno(), bytes(15 * MiB), MiB)
        assert "remote" in read_all()
        assert "remote" not in read_all()


def test_the_least_recently_used_goes_first_unless_it_is_in_use(model, cache, listed):
    def held():
        assert sum(each.stat().st_blocks * 512 for each in entries(cache)) <= 40 * MiB
        return [each["url"][-1] for each in listed()]

    urls = {name: f"{model.url}.{name}" for name in "abc"}
    for name in urls:
        os.link(model.path, f"{model.path}.{name}")
    for name in "abac":
        load(model, url=urls[name], cache_size="40MiB")
    assert held() == ["c", "a"]
    with headrace.safe_open(urls["a"], "pt", "cpu", engine=engine()) as file:
        file.get_tensor("rows")
        for name in "cb":
            load(model, url=urls[name], cache_size="40MiB")
        assert held() == ["b", "a"]


def test_a_cache_that_cannot_take_it_fails_no_load(model, cache, command):
    assert "cache_full" in codes(load(model, cache_size="1MiB"))
    assert "cache_unusable" in codes(load(model, cache_dir=model.path / "folder"))
    assert not entries(cache)
    headrace.load(model.url, "cpu", names="odd", engine=engine())
    done = subprocess.run(
        [command, "load", "--json", model.url],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (MiB, MiB)),
        capture_output=True,
        check=True,
    )
    assert "cache_full" in [reason["code"] for reason in json.loads(done.stdout)["fallbacks"]]
    load(model)


def test_eight_loaders_cause_one_download(web, model, cache, command):
    web.rate, web.latency = 8e6, 0.1
    loaders = [
        subprocess.Popen([command, "cp", model.url, cache.parent / f"copy-{i}"]) for i in range(8)
    ]
    assert [loader.wait(120) for loader in loaders] == [0] * 8
    assert sum(web.counts) <= model.size + 8 * FIRST_REQUEST
    assert {each.read_bytes() for each in cache.parent.glob("copy-*")} == {model.path.read_bytes()}


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_loader_that_dies_or_stops_does_not_hold_up_the_next(web, model, cache, command, fate):
    web.script = when(lambda request: request.number in (2, 3), lambda request: request.stall())
    with subprocess.Popen([command, "load", model.url]) as loader:
        try:
            while len(web.seen) < 4 and loader.poll() is None:
                time.sleep(0.01)
            loader.send_signal(fate)
            load(model, retry_seconds=3 if fate == signal.SIGSTOP else 3600)
        finally:
            loader.kill()
    assert "remote" not in load(model).routes


def test_the_command_fills_lists_and_prunes(web, model, cache, run, listed, monkeypatch):
    headrace.save(model.tensors, web.folder / "sharded", max_shard_size="7MB")
    (web.folder / "odd \033name.bin").write_bytes(os.urandom(100_000))
    urls = [f"{web.url}/sharded/", f"{web.url}/odd \033name.bin", model.url]
    assert "Cached" in run("cache", "fill", *urls).stdout
    assert "remote" not in load(model, url=f"{web.url}/sharded/").routes
    assert all(each["cached_bytes"] == each["size"] for each in listed())
    assert "100%" in run("cache", "ls").stdout
    assert "odd \\u001bname" in run("cache", "ls").stdout

    (cache / "mine.txt").write_text("not an entry")
    count = len(listed())
    assert json.loads(run("cache", "prune", "--json").stdout)["removed"] == []
    assert (
        0 < json.loads(run("cache", "prune", "--json", "--size=25MB").stdout)["disk_bytes"] < 25e6
    )
    assert 0 < len(listed()) < count
    run("cache", "prune", "--size", "0")
    assert sorted(each.name for each in cache.iterdir()) == ["lock", "mine.txt"]

    monkeypatch.setenv("HEADRACE_CACHE_SIZE", "1MB")
    done = run("cache", "fill", model.url)
    assert (done.returncode, "cache_size" in done.stderr) == (1, True)
    monkeypatch.delenv("HEADRACE_CACHE_DIR")
    done = run("cache", "fill", model.url)
    assert (done.returncode, "HEADRACE_CACHE_DIR" in done.stderr) == (2, True)


def test_a_broken_model_does_not_fill_as_its_index_alone(web, model, cache, run):
    headrace.save(model.tensors, web.folder / "sharded", max_shard_size="7MB")
    shard = max(web.folder.glob("sharded/*.safetensors"))
    os.truncate(shard, shard.stat().st_size - 1)
    done = run("cache", "fill", f"{web.url}/sharded/model.safetensors.index.json")
    assert (done.returncode, shard.name in done.stderr) == (1, True)
