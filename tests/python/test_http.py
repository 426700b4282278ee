"""Reading over HTTP, from nginx and from a server that counts what it sends."""

import json
import pathlib
import shutil
import subprocess

import numpy
import pytest
import torch
from files import assert_same, write
from servers import MiB, engine, when

import headrace


@pytest.mark.parametrize("secure", [False, True])
def test_a_model_from_nginx(nginx, model, device, secure, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", nginx.certificate)
    loaded = headrace.load(f"{nginx.secure_url if secure else nginx.url}/model.safetensors", device)
    assert_same(loaded, model.tensors)
    assert loaded.metadata == {"made": "here"}
    assert loaded.report.routes == {"remote": loaded.report.bytes}
    assert loaded.report.not_direct[0]["code"] == ("host_memory" if device == "cpu" else "url")


def test_a_certificate_is_checked_for_its_authority_and_its_name(nginx, model, monkeypatch):
    url = f"{nginx.secure_url}/model.safetensors"
    with pytest.raises(headrace.StorageError, match=rf"{url}.*not trusted.*CURL_CA_BUNDLE"):
        headrace.load(url, "cpu")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", nginx.certificate)
    with pytest.raises(headrace.StorageError, match="not trusted"):
        headrace.load(url.replace("127.0.0.1", "localhost"), "cpu")
    with pytest.raises(headrace.StorageError, match="less safe"):
        headrace.load(f"{nginx.secure_url}/insecure.safetensors", "cpu")


@pytest.mark.usefixtures("model")
@pytest.mark.parametrize(
    ("bundle", "is_found"),
    [
        ("/etc/ssl/certs/ca-certificates.crt", True),  # Debian
        ("/etc/pki/tls/certs/ca-bundle.crt", True),  # Red Hat
        ("/etc/ssl/ca-bundle.pem", True),  # SUSE
        ("/etc/ssl/cert.pem", True),  # Alpine
        ("/etc/elsewhere.pem", False),
    ],
)
def test_the_systems_certificates_are_found(
    own_mounts, command, nginx, bundle, is_found, monkeypatch
):
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    script = 'mount -t tmpfs none /etc && install -D "$1" "$2" && exec "$0" load --device cpu "$3"'
    words = [command, nginx.certificate, bundle, f"{nginx.secure_url}/model.safetensors"]
    done = subprocess.run([*own_mounts, "sh", "-c", script, *words], capture_output=True, text=True)
    assert (done.returncode == 0, "not trusted" in done.stderr) == (is_found, not is_found), done


@pytest.mark.parametrize("has_folder", [False, True])
def test_the_bundle_is_read_once_for_all_connections(
    nginx, model, tmp_path, monkeypatch, has_folder
):
    bundle = pathlib.Path(shutil.copy(nginx.certificate, tmp_path / "bundle.pem"))
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(bundle))
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path) if has_folder else "")
    one_thread, url = engine(threads=1), f"{nginx.secure_url}/closing/model.safetensors"
    headrace.open(url, engine=one_thread)
    bundle.write_text("")
    assert_same(headrace.load(url, "cpu", engine=one_thread), model.tensors)


def test_a_certificate_is_found_in_a_folder(nginx, model, tmp_path, monkeypatch):
    (folder := tmp_path / "authorities").mkdir()
    shutil.copy(nginx.certificate, folder)
    subprocess.run(["openssl", "rehash", folder], check=True, capture_output=True)
    monkeypatch.setenv("SSL_CERT_DIR", str(folder))
    url = f"{nginx.secure_url}/model.safetensors"
    assert_same(headrace.load(url, "cpu", engine=engine()), model.tensors)


def test_every_reader_takes_a_url(model, device):
    converted = headrace.load(model.url, device, dtype=torch.bfloat16, names="rows")
    assert_same(converted, headrace.load(model.path, "cpu", dtype=torch.bfloat16, names="rows"))
    targets = {name: torch.zeros_like(each, device=device) for name, each in model.tensors.items()}
    headrace.load_into(targets, model.url)
    assert_same(targets, model.tensors)
    with headrace.safe_open(model.url, "pt", device) as file:
        assert_same(file.get_tensors(), model.tensors)
        assert_same(
            {"": file.get_slice("rows")[5:900:7, 3:9]}, {"": model.tensors["rows"][5:900:7, 3:9]}
        )


def test_ranges_of_any_object(web, model):
    content = model.path.read_bytes()
    with headrace.open(model.url) as file:
        assert file.size == len(content)
        buffers = [numpy.zeros(size, "u1") for size in (1, 70_000, 9 * MiB, 100)]
        offsets = [0, 3, 100_001, len(content) - 10]
        transfer = file.readv(list(zip(buffers, offsets, strict=True)))
        transfer.result()
    for buffer, offset, count in zip(buffers, offsets, transfer.counts, strict=True):
        assert buffer[:count].tobytes() == content[offset : offset + len(buffer)]
    (web.folder / "empty").touch()
    assert headrace.open(f"{web.url}/empty").size == 0


def test_selections_fetch_only_their_bytes(web, model):
    loaded = headrace.load(model.url, "cpu", names="rows", slices={"rows": slice(100, 200)})
    assert_same(loaded, {"rows": model.tensors["rows"][100:200]})
    assert loaded.report.storage_bytes == 600_000
    assert sum(web.counts) == 600_000 + 65536


def test_requests_run_concurrently_on_kept_connections(web, model):
    web.latency = 0.02
    shared = engine(chunk_size="128KiB", connections=12)
    for _ in range(2):
        assert_same(headrace.load(model.url, "cpu", engine=shared), model.tensors)
    assert len(web.seen) > 250
    assert 12 <= len({request.port for request in web.seen}) <= 50


@pytest.mark.parametrize("ending", ["", "/", "/model.safetensors.index.json"])
def test_a_folder_is_found_without_a_listing_and_keeps_its_query(web, model, ending):
    headrace.save(model.tensors, web.folder / "my modèle", max_shard_size="1MB")
    loaded = headrace.load(f"{web.url}/my modèle{ending}?key=abc", "cpu")
    assert_same(loaded, model.tensors)
    assert loaded.report.verified
    assert all(request.path.endswith("?key=abc") for request in web.seen)


def test_a_folders_own_page_is_not_taken_for_a_file(nginx, web, model):
    headrace.save(model.tensors, web.folder / "shown", max_shard_size="1MB")
    (web.folder / "shown/index.html").write_text("<html>")
    assert_same(headrace.load(f"{nginx.url}/shown", "cpu"), model.tensors)


def test_a_mistyped_url_does_not_show_its_signature(model):
    for location in (f" {model.url}", f"'{model.url}", model.url.removeprefix("http://")):
        with pytest.raises(FileNotFoundError) as caught:
            headrace.load(f"{location}?X-Amz-Signature=hush", "cpu")
        assert "hush" not in str(caught.value)
    assert "hush" not in repr(headrace.Options(s3_endpoint="http://me:hush@127.0.0.1"))


def test_a_list_may_mix_urls_and_paths(model, path):
    local = headrace.load(write(path, {"more": ("U8", [5])}), "cpu")
    loaded = headrace.load([model.url, path], "cpu")
    assert_same(loaded, model.tensors | local)
    assert loaded.report.routes["remote"] == loaded.report.bytes - 5


def test_a_header_longer_than_the_first_request(web):
    path = write(web.folder / "many", {f"tensor.{i}": ("U8", [i % 7]) for i in range(3000)})
    assert_same(headrace.load(f"{web.url}/many", "cpu"), headrace.load(path, "cpu"))
    assert len(web.seen) <= 4


def test_a_route_can_be_required(model):
    assert_same(headrace.load(model.url, "cpu", require="remote"), model.tensors)
    for route in ("direct", "staged", "cached", "mapped"):
        with pytest.raises(headrace.RouteError, match=route):
            headrace.load(model.url, "cpu", require=route)
    with pytest.raises(headrace.RouteError, match="only URLs"):
        headrace.load(model.path, "cpu", require="remote")


def test_a_proxy_is_used_unless_the_host_is_exempt(web, model, start_server, monkeypatch):
    proxy = start_server(web.url)
    monkeypatch.setenv("http_proxy", proxy.url)
    assert_same(headrace.load(model.url, "cpu"), model.tensors)
    assert [request.path for request in proxy.seen] == [model.url] * len(web.seen)
    proxy.seen.clear()
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert_same(headrace.load(model.url, "cpu"), model.tensors)
    assert not proxy.seen


def test_a_redirect_is_followed_once_and_again_when_it_expires(web, model, start_server):
    front, valid = start_server(), ["first"]
    front.script = when(bool, lambda r: r.answer(302, Location=f"{model.url}?sig={valid[0]}"))
    web.script = when(lambda r: not r.path.endswith(valid[0]), lambda r: r.answer(403))
    with headrace.safe_open(front.url.replace("//", "//me:word@") + "/a", "pt", "cpu") as file:
        assert_same({"": file.get_tensor("large")}, {"": model.tensors["large"]})
        assert len(front.seen) == 1
        valid[0] = "second"
        assert_same({"": file.get_tensor("rows")}, {"": model.tensors["rows"]})
    assert all("Authorization" in request.headers for request in front.seen)
    assert not any("Authorization" in request.headers for request in web.seen)


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("gs://bucket/key", "gs:// is not supported"),
        (pathlib.Path("s3://bucket/key"), "as a string"),
        ("s3://id:hush/hush@bucket/key", "no port, user or password"),
        ("s3://id:hush@bucket/key", "no port, user or password"),
        ("http:///file", "no host"),
        ("hf://org/repo@", "not of the form"),
    ],
)
def test_a_bad_url_is_named(own_network, location, cause):
    with pytest.raises(headrace.ArgumentError, match=cause) as caught:
        headrace.load(location, "cpu")
    assert "hush" not in str(caught.value)


def test_what_cannot_be_done_with_a_url_is_refused_before_any_request(web, model):
    with pytest.raises(headrace.ArgumentError, match="cannot be written"):
        headrace.save_async(model.tensors, model.url)
    with pytest.raises(headrace.ArgumentError, match="cannot be written in ranges"):
        headrace.open(model.url, "w")
    with pytest.raises(headrace.ArgumentError, match="does not list"):
        headrace.Checkpoints(web.url).steps()
    with pytest.raises(headrace.ArgumentError, match="is a URL"):
        headrace.doctor(model.url)
    assert not web.seen


def test_no_output_holds_a_signed_query(web, model, run, tmp_path, monkeypatch):
    headrace.Checkpoints(web.folder).save(1, model.tensors).result()
    shutil.copy(web.folder / "step-000000001/headrace.json", web.folder / "lost.json")
    monkeypatch.setenv("HEADRACE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("HEADRACE_TRACE", str(tmp_path / "trace.json"))
    host = web.url.replace("//", "//me:hush-hush@")
    outputs = []
    for name, status in [("step-000000001/", 0), ("lost.json", 1), ("nothing/", 1)]:
        url = f"{host}/{name}?X-Amz-Signature=hush-hush"
        for command in (["load"], ["inspect", "--json"], ["verify"], ["cache", "fill"]):
            outputs.append(run(*command, url))
            assert outputs[-1].returncode == status, outputs[-1].stderr
            assert b"hush" not in (tmp_path / "trace.json").read_bytes()
        outputs += [run("cp", url, tmp_path / "copy"), run("cp", url, url), run("version", url)]
    outputs.append(run("cache", "ls", "--json"))
    assert json.loads(outputs[-1].stdout)["objects"]
    assert not [done for done in outputs if "hush" in done.stdout + done.stderr]
    for entry in (tmp_path / "cache").glob("*/*"):
        assert b"hush" not in entry.name.encode() + entry.read_bytes()


def test_traffic_is_counted_under_the_server(web, model):
    loaded = headrace.load(model.url, "cpu", engine=engine())
    traffic = [each for each in headrace.stats().traffic if each["mount"] in (web.url, "other")]
    assert (
        sum(each["bytes"] for each in traffic if each["route"] == "remote") >= loaded.report.bytes
    )


def test_memory_does_not_grow_with_the_object(web, python):
    with (web.folder / "huge").open("wb") as file:
        file.truncate(640 * MiB)
    script = """
import os, resource, subprocess, sys, sysconfig
os.environ["HEADRACE_PINNED_BUDGET"] = "64MiB"
subprocess.run([sysconfig.get_path("scripts") + "/headrace", "cp", *sys.argv[1:]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)
"""
    peak = int(python(script, f"{web.url}/huge", web.folder / "copy").split()[-1])
    assert (web.folder / "copy").stat().st_size == 640 * MiB
    assert peak < 64 + 40


def test_a_forked_child_has_connections_of_its_own(model, python):
    script = """
import os, sys, headrace
file = headrace.safe_open(sys.argv[1], "np")
wanted = file.get_tensor("odd").sum()
if os.fork() == 0:
    anew = headrace.load(sys.argv[1], framework="np")["odd"].sum()
    os._exit(0 if file.get_tensor("odd").sum() == anew == wanted else 1)
print(os.wait()[1], file.get_tensor("odd").sum() == wanted)
"""
    assert python(script, model.url) == "0 True"
