"""One whole, current version or an error, whatever a server offers to tell versions apart."""

import base64
import contextlib
import email.utils
import functools
import hashlib
import http.server
import json
import os
import threading

import numpy
import pytest
import safetensors.numpy
from servers import MiB, engine, when

import headrace

REAL_DATE = "Mon, 01 Jan 2024 00:00:00 GMT"
FIXED_DATE = "Thu, 01 Jan 1970 00:00:01 GMT"
#: Headers that stay the same when the bytes change. Only REAL_DATE claims to follow changes.
USELESS = {
    "nothing": {"ETag": ""},
    "weak tag": {"ETag": 'W/"same"'},
    "fixed date": {"ETag": "", "Last_Modified": FIXED_DATE},
    "no date": {"ETag": "", "Last_Modified": "unknown"},
}
DATED = {
    "date": {"ETag": "", "Last_Modified": REAL_DATE},
    "weak tag and date": {"ETag": 'W/"same"', "Last_Modified": REAL_DATE},
}
STRAY_AT = 500_001
DATE = 1_704_067_200  # REAL_DATE
#: The headers for a file of a given size, from servers whose ETags follow only its date and size.
DATED_TAGS = {
    "nginx": lambda size: {"ETag": f'"{DATE:x}-{size:x}"'},
    "nginx with no date": lambda size: {"ETag": f'"{DATE:x}-{size:x}"', "Last_Modified": ""},
    "the date alone": lambda size: {"ETag": f'"{DATE}"'},
    "Werkzeug": lambda size: {"ETag": f'"{DATE}.25-{size}-77"'},
    "Starlette": lambda size: {"ETag": md5_tag(f"{DATE}.25-{size}"), "Server": "uvicorn"},
    "Starlette behind a proxy": lambda size: {"ETag": md5_tag(f"{DATE}.0-{size}")},
    "lighttpd": lambda size: {"ETag": '"2911803347"', "Server": "lighttpd/1.4.69"},
    "a fixed date": lambda size: {"ETag": '"same"', "Last_Modified": FIXED_DATE},
}


def md5_tag(text):
    return f'"{hashlib.md5(text.encode()).hexdigest()}"'


def tensors(*values):
    return {name: numpy.full(MiB, value, "u1") for name, value in zip("abc", values, strict=True)}


def values_of(loaded):
    return tuple(value for name in "abc" for value in numpy.unique(loaded[name]))


def load(url, **options):
    return headrace.load(url, framework="np", engine=engine(**options))


@pytest.fixture
def publish(web):
    """Replaces the file, and keeps its size. Returns its URL."""

    def publish(*values, date=None, save=safetensors.numpy.save_file, stray=0):
        """`stray` is added to one byte, far from the ends of the file and of any block."""
        content = tensors(*values)
        content["b"][STRAY_AT] += stray
        save(content, web.folder / "new")
        (web.folder / "new").chmod(0o644)
        if date is not None:
            os.utime(web.folder / "new", (date, date))
        os.replace(web.folder / "new", web.folder / "m.safetensors")
        return f"{web.url}/m.safetensors"

    return publish


def serving_with(headers, before=lambda request: None):
    def script(request):
        before(request)
        del request.headers["If-Match"]
        request.version_string = lambda: headers.get("Server", "tests")
        request.serve(**headers | {"Server": ""})
        return True

    return script


@pytest.mark.parametrize("kind", USELESS | DATED)
def test_the_cache_holds_nothing_that_has_no_strong_tag(web, publish, tmp_path, kind):
    web.script = serving_with((USELESS | DATED)[kind])
    for middle in (1, 2):
        loaded = load(publish(1, middle, 1), cache_dir=tmp_path / "cache")
        assert values_of(loaded) == (1, middle, 1)
    assert [reason["code"] for reason in loaded.report.fallbacks].count("unversioned") == 1
    assert not (tmp_path / "cache").exists()


def test_a_fill_of_what_cannot_be_cached_says_why(web, publish, run, tmp_path, monkeypatch):
    web.script = serving_with(DATED["date"])
    monkeypatch.setenv("HEADRACE_CACHE_DIR", str(tmp_path / "cache"))
    done = run("cache", "fill", publish(1, 1, 1))
    assert (done.returncode, "strong ETag" in done.stderr) == (1, True)


def test_an_entry_is_replaced_when_its_tag_hides_a_change(web, publish, tmp_path):
    web.script = serving_with({"ETag": '"same"'})
    load(publish(1, 1, 1), cache_dir=tmp_path / "cache")
    url = publish(2, 1, 1)
    for is_cached in (False, True):
        loaded = load(url, cache_dir=tmp_path / "cache")
        assert (values_of(loaded), "remote" not in loaded.report.routes) == ((2, 1, 1), is_cached)


@pytest.mark.parametrize("server", DATED_TAGS)
def test_a_tag_of_date_and_size_is_not_trusted(web, publish, tmp_path, server):
    for stray in (0, 1):
        url = publish(1, 1, 1, stray=stray)
        size = (web.folder / "m.safetensors").stat().st_size
        web.script = serving_with({"Last_Modified": REAL_DATE} | DATED_TAGS[server](size))
        loaded = load(url, cache_dir=tmp_path / "cache")
        assert loaded["b"][STRAY_AT] == 1 + stray
    (reason,) = [each for each in loaded.report.fallbacks if each["code"] == "unversioned"]
    assert ("date and size" in reason["message"], "packed" in reason["fix"]) == (True, True)


@pytest.mark.parametrize("proof", ["content tag", "old object", "digest", "digest alone"])
def test_a_server_that_vouches_for_the_content_is_cached(web, publish, tmp_path, proof):
    for stray in (0, 1):
        url, data = publish(1, 1, 1, stray=stray), (web.folder / "m.safetensors").read_bytes()
        tag = {"ETag": f'"{hashlib.md5(data).hexdigest()}"', "Last_Modified": REAL_DATE}
        digest = {
            "Repr_Digest": f"sha-256=:{base64.b64encode(hashlib.sha256(data).digest()).decode()}:"
        }
        headers = {
            "content tag": tag,
            "old object": tag | {"Last_Modified": FIXED_DATE, "x_amz_request_id": "1"},
            "digest": tag | DATED_TAGS["nginx"](len(data)) | digest,
            "digest alone": {"ETag": ""} | digest,
        }
        web.script = serving_with(headers[proof])
        for is_cached in (False, True):
            loaded = load(url, cache_dir=tmp_path / "cache")
            assert loaded["b"][STRAY_AT] == 1 + stray
            assert ("remote" not in loaded.report.routes) == is_cached


def save_with_carried_checksums(content, path):
    headrace.save(tensors(1, 1, 1), path)
    with safetensors.safe_open(path, "np") as file:
        metadata = sorted(file.metadata().items())
    data = safetensors.numpy.save(content)
    length = int.from_bytes(data[:8], "little")
    header = json.dumps({"__metadata__": dict(metadata)} | json.loads(data[8 : 8 + length]))
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode() + data[8 + length :])


SAVERS = {
    "safetensors": safetensors.numpy.save_file,
    "carried checksums": save_with_carried_checksums,
    "headrace": headrace.save,
    "packed": functools.partial(headrace.save, codec="ans"),
}


@pytest.mark.filterwarnings("ignore:The header of")
@pytest.mark.parametrize("date", [1, 1_700_000_000])
@pytest.mark.parametrize("saver", SAVERS)
def test_nginx_gives_new_bytes_under_an_old_date(nginx, web, tmp_path, date, saver):
    url, path = f"{nginx.url}/m.safetensors", web.folder / "m.safetensors"
    # Random bytes do not compress, so the packed file keeps its size too.
    content = {name: numpy.random.default_rng(0).integers(0, 256, MiB, "u1") for name in "abc"}
    is_cached = date > 1 and saver in ("headrace", "packed")
    sizes = set()
    for value in (1, 2):
        content["b"][STRAY_AT] = value
        SAVERS[saver](content, path)
        os.utime(path, (date, date))
        sizes.add(path.stat().st_size)
        for is_local in (False, is_cached):
            loaded = load(url, cache_dir=tmp_path / "cache")
            assert (loaded["b"][STRAY_AT], "remote" not in loaded.report.routes) == (
                value,
                is_local,
            )
    assert len(sizes) == 1


def test_an_entry_that_lost_its_header_is_not_trusted(nginx, publish, tmp_path):
    url, options = f"{nginx.url}/m.safetensors", {"cache_dir": tmp_path / "cache"}
    publish(1, 1, 1, date=DATE, save=headrace.save)
    load(url, **options)
    with next(tmp_path.glob("cache/*/" + "?" * 64)).open("r+b") as entry:
        entry.seek(-8192, os.SEEK_END)  # the first block's record
        entry.write(bytes(8))
    publish(1, 2, 1, date=DATE, save=headrace.save)
    assert values_of(load(url, **options)) == (1, 2, 1)


def test_an_entry_keeps_no_bytes_of_a_version_that_came_in_mid_load(nginx, publish, tmp_path):
    url, cached = f"{nginx.url}/m.safetensors", engine(cache_dir=tmp_path / "cache")
    publish(1, 1, 1, date=DATE, save=headrace.save)
    with headrace.safe_open(url, "np", engine=cached) as file:
        file.get_tensor("b")
        assert list(tmp_path.glob("cache/*/" + "?" * 64))
        publish(2, 2, 2, date=DATE, save=headrace.save)
        with pytest.raises(headrace.StorageError, match="was changed"):
            file.get_tensor("c")
    assert not list(tmp_path.glob("cache/*/" + "?" * 64))


def flip_last_byte(path):
    """Keeps the file's date, size and header. Returns the new byte."""
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        flipped = bytes([file.read(1)[0] ^ 1])
        file.seek(-1, os.SEEK_END)
        file.write(flipped)
    os.utime(path, (DATE, DATE))
    return flipped


def test_an_edit_in_place_gives_no_wrong_result(nginx, web, publish, run, tmp_path, monkeypatch):
    url, options = f"{nginx.url}/m.safetensors", {"cache_dir": tmp_path / "cache"}
    monkeypatch.setenv("HEADRACE_CACHE_DIR", str(options["cache_dir"]))
    publish(1, 2, 3, date=DATE, save=headrace.save)
    load(url, **options)
    flipped = flip_last_byte(web.folder / "m.safetensors")
    assert values_of(load(url, **options)) == (1, 2, 3)  # the only bytes that match the header
    with headrace.open(url, engine=engine(**options)) as file:
        file.read(last := bytearray(1), file.size - 1).result()
    assert last == flipped
    assert "is damaged" in run("verify", url).stderr


def test_damage_that_was_cached_does_not_outlast_a_repair(nginx, web, publish, tmp_path):
    url, options = f"{nginx.url}/m.safetensors", {"cache_dir": tmp_path / "cache"}
    publish(1, 2, 3, date=DATE, save=headrace.save)
    flip_last_byte(web.folder / "m.safetensors")
    with pytest.raises(headrace.ChecksumError):
        load(url, **options)
    flip_last_byte(web.folder / "m.safetensors")
    assert values_of(load(url, **options)) == (1, 2, 3)


def test_nginx_shows_a_change_that_follows_the_first_at_once(nginx, publish):
    publish(1, 1, 1)
    with headrace.safe_open(f"{nginx.url}/m.safetensors", "np") as file:
        publish(2, 2, 2)
        with pytest.raises(headrace.StorageError, match="was changed"):
            file.get_tensor("b")


def test_a_file_that_is_replaced_under_its_date_on_nginx_is_not_mixed(nginx, publish):
    publish(1, 1, 1, date=1_700_000_000)
    with headrace.safe_open(f"{nginx.url}/m.safetensors", "np") as file:
        assert set(file.get_tensor("b")) == {1}
        publish(2, 2, 2, date=1_700_000_000)
        with pytest.raises(headrace.StorageError, match="was changed"):
            file.get_tensor("c")


@pytest.mark.parametrize("kind", USELESS)
@pytest.mark.parametrize("request_number", [1, 2])
def test_an_object_with_no_validator_is_read_in_one_request(web, publish, kind, request_number):
    url = publish(1, 1, 1)
    change = when(lambda request: request.number == request_number, lambda _: publish(2, 2, 2))
    web.script = serving_with(USELESS[kind], change)
    wanted = (2, 2, 2) if request_number == 1 else (1, 1, 1)
    assert values_of(load(url, chunk_size="128KiB")) == wanted
    assert len(web.seen) == 2


def test_a_date_that_is_always_the_present_is_no_validator(web, publish):
    def script(request):
        date = email.utils.formatdate(2_000_000_000 + request.number, usegmt=True)
        request.date_time_string = lambda: date
        request.serve(ETag="", Last_Modified=date)

    web.script = when(bool, script)
    assert values_of(load(publish(1, 2, 3))) == (1, 2, 3)


def test_later_reads_keep_to_the_version_that_was_opened(web, publish):
    web.script = serving_with(USELESS["nothing"])
    url = publish(1, 1, 1)
    first = (web.folder / "m.safetensors").read_bytes()
    with headrace.safe_open(url, "np") as model, headrace.open(url) as file:
        publish(1, 2, 2)
        assert values_of(model.get_tensors()) == (1, 1, 1)
        file.read(got := bytearray(file.size), 0).result()
        assert got == first


def test_a_copy_starts_again_after_a_cut(web, publish, run, tmp_path):
    def script(request):
        request.serve(ETag="", most=MiB if request.number == 1 else None)

    def change(request):
        if request.number == 2:
            publish(2, 2, 2)

    web.script = when(lambda request: change(request) or True, script)
    assert run("cp", publish(1, 1, 1), tmp_path / "copy").returncode == 0
    assert values_of(safetensors.numpy.load_file(tmp_path / "copy")) == (2, 2, 2)


def test_a_dataset_notices_a_shard_that_changes_with_no_validator(web):
    web.script = serving_with(USELESS["nothing"])
    records = numpy.ones((4096, 64), "int32")
    numpy.save(web.folder / "a.npy", records)
    data = headrace.Dataset(f"{web.url}/a.npy", 4096, device="cpu", engine=engine())
    records[3000] = 2
    numpy.save(web.folder / "a.npy", records)
    with pytest.raises(headrace.StorageError, match="was changed"):
        list(data)


def test_an_object_that_cannot_be_downloaded_whole_is_named(web, publish, tmp_path, monkeypatch):
    url = publish(1, 1, 1)
    web.script = serving_with(
        USELESS["nothing"], lambda request: request.headers.replace_header("Range", "bytes=0-65535")
    )
    with pytest.raises(headrace.StorageError, match=r"only in parts.*send an ETag"):
        load(url)
    web.script = serving_with(USELESS["nothing"])
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    with pytest.raises(headrace.StorageError, match=r"temporary cannot hold it.*TMPDIR"):
        load(url)
    (tmp_path / "temporary").mkdir()
    with headrace.open(url):
        assert not list((tmp_path / "temporary").iterdir())


@pytest.mark.parametrize("kind", DATED)
def test_an_object_with_only_a_date_is_read_in_ranges_and_watched(web, publish, kind):
    web.script = serving_with(DATED[kind])
    with headrace.safe_open(publish(1, 1, 1), "np") as file:
        assert set(file.get_tensor("b")) == {1}
        assert sum(web.counts) < 3 * MiB
        publish(2, 2, 2)
        with pytest.raises(headrace.StorageError, match="was changed"):
            file.get_tensor("c")


def test_pythons_own_server_gives_the_current_version(web, publish, tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=web.folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        with contextlib.ExitStack() as stack:
            stack.callback(server.shutdown)
            url = f"http://127.0.0.1:{server.server_port}/m.safetensors"
            for middle in (1, 2):
                publish(1, middle, 1, date=1_700_000_000)
                assert values_of(load(url, cache_dir=tmp_path / "cache")) == (1, middle, 1)
