"""hf:// follows huggingface_hub's settings: its cache, its offline mode and its logins."""

import json
import os
import pathlib
import shutil
import time

import numpy
import pytest
from files import assert_same
from servers import FIRST, SECOND, engine, when

import headrace

BELOW = f"hf://org/repo@{SECOND}/below/x.safetensors"


@pytest.fixture
def home(hub):
    folder = pathlib.Path(os.environ["HF_HOME"])
    folder.mkdir(parents=True)
    return folder


@pytest.fixture
def downloaded(home, web):
    """The repository's folder in the hub's cache, which holds the commit FIRST as `main`."""
    folder = home / "hub/models--org--repo"
    shutil.copytree(web.folder / FIRST, folder / "blobs")
    (folder / "snapshots" / FIRST).mkdir(parents=True)
    for blob in (folder / "blobs").iterdir():
        (folder / "snapshots" / FIRST / blob.name).symlink_to(f"../../blobs/{blob.name}")
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text(FIRST)
    return folder


def load(url="hf://org/repo", device="cpu", **options):
    return headrace.load(url, device, engine=engine(), **options)


def test_a_downloaded_file_is_not_downloaded_again(web, model, downloaded, device):
    for route in (None, "cached", "staged"):
        assert_same(load(device=device, require=route), model.tensors)
    assert not web.seen
    loaded = load(device=device, require="remote")
    assert_same(loaded, model.tensors)
    assert sum(web.counts) >= loaded.report.bytes
    max((downloaded / "blobs").glob("*.safetensors")).unlink()
    assert_same(load(device=device), model.tensors)


def test_the_hub_decides_the_revision_while_it_is_online(hub, downloaded):
    hub.revisions["main"] = SECOND
    assert list(load("hf://org/repo/below")) == ["x"]


@pytest.mark.parametrize("variable", ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
def test_offline_only_the_hubs_cache_is_read(hub, model, downloaded, monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(downloaded.parent.rename(hub.folder / "moved")))
    assert_same(load(), model.tensors)
    for url in ("hf://org/other", "hf://org/repo@v2", BELOW):
        with pytest.raises(FileNotFoundError, match=r"HF_HUB_OFFLINE is set.*moved"):
            load(url)
    assert not hub.seen


def test_offline_a_partial_download_is_no_dataset(hub, home, monkeypatch):
    folder = home / "hub/datasets--org--repo"
    (snapshot := folder / "snapshots" / FIRST).mkdir(parents=True)
    numpy.save(snapshot / "a.npy", numpy.ones((2, 4), "int32"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "true")

    def count():
        return len(headrace.Dataset(f"hf://datasets/org/repo@{FIRST}/", 1, device="cpu"))

    with pytest.raises(headrace.ArgumentError, match="has no listing"):
        count()
    (folder / "trees").mkdir()
    listing = {"format_version": 1, "files": {"a.npy": {}, "b.npy": {}}}
    (folder / f"trees/{FIRST}.json").write_text(json.dumps(listing))
    with pytest.raises(FileNotFoundError, match=r"b\.npy: HF_HUB_OFFLINE"):
        count()
    shutil.copy(snapshot / "a.npy", snapshot / "b.npy")
    assert count() == 4


def test_what_huggingface_hub_downloads_is_copied_offline(
    hub, web, python, run, tmp_path, monkeypatch
):
    hub.links_to = hub.url
    web.url = web.url.replace("127.0.0.1", "localhost")  # or version 1 takes it for the hub
    python("import huggingface_hub; huggingface_hub.snapshot_download('org/repo')")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hub.seen.clear()
    assert run("cp", "hf://org/repo", tmp_path / "copy").returncode == 0
    assert sorted(os.listdir(tmp_path / "copy")) == sorted(os.listdir(web.folder / FIRST))
    assert not hub.seen


def test_a_profile_comes_before_every_other_token(hub, home, monkeypatch):
    (home / "stored_tokens").write_text(
        "[oauth-work]\nhf_token = working\n[other]\nhf_token = no\n"
    )
    hub.tokens = {"working"}
    monkeypatch.setenv("HF_PROFILE", "work")
    assert load(BELOW)
    shutil.rmtree(home / "hub")
    monkeypatch.setenv("HF_PROFILE", "play")
    with pytest.raises(PermissionError, match="HF_PROFILE is 'play', which is not in"):
        load(BELOW)
    assert "Authorization" not in hub.seen[-1].headers


def test_no_token_is_sent_where_that_is_disabled(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    with pytest.raises(PermissionError, match="unset HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        load(BELOW)
    assert not any("Authorization" in request.headers for request in hub.seen)


def test_a_token_that_is_replaced_in_mid_load_is_read_again(hub, web, home, model, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    (home / "token").write_text("hush-hush")
    with headrace.safe_open("hf://org/repo", "pt", "cpu", engine=engine()) as file:
        (home / "token").write_text("rotated")
        hub.tokens = {"rotated"}
        hub.seen.clear()
        web.script = when(
            lambda _: (
                not any(each.headers["Authorization"].endswith("rotated") for each in hub.seen)
            ),
            lambda request: request.answer(403),
        )
        assert_same({"": file.get_tensor("rows")}, {"": model.tensors["rows"]})


def test_python_has_an_expired_token_refreshed(hub, home, python, run, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    (home / "token").write_text("expired")
    fields = f"hf_token = expired\nrefresh_token = again\nexpires_at = {int(time.time()) - 9}"
    (home / "stored_tokens").write_text(f"[oauth-me]\n{fields}\n")
    assert "token has expired: 'hf auth whoami'" in run("inspect", BELOW).stderr
    fresh = json.dumps({"access_token": "hush-hush", "expires_in": 10**6}).encode()
    refresh = when(lambda request: request.command == "POST", lambda r: r.answer(200, fresh))
    usual = hub.script
    hub.script = lambda request: refresh(request) or usual(request)
    script = "import sys, headrace; print(*headrace.load(sys.argv[1], framework='np'))"
    assert python(script, BELOW) == "x"
    shutil.rmtree(home / "hub")
    assert run("inspect", BELOW).returncode == 0


def test_python_has_an_oidc_token_exchanged(hub, home, run, monkeypatch):
    monkeypatch.setenv("HF_OIDC_RESOURCE", "org/repo")
    monkeypatch.setattr("huggingface_hub.get_token", lambda: "exchanged")
    hub.tokens = {"exchanged"}
    assert load(BELOW)
    shutil.rmtree(home / "hub")
    assert "only Python with huggingface_hub" in run("inspect", BELOW).stderr
