"""hf:// against a scripted hub, which sends files on to a second server as the real one does."""

import json
import urllib.parse

import pytest
from files import assert_same, write

import headrace

FIRST, SECOND = "a" * 40, "b" * 40


@pytest.fixture
def hub(web, model, start_server, monkeypatch):
    hub = start_server()
    hub.revisions = {"main": FIRST, "refs/pr/1": SECOND, FIRST: FIRST, SECOND: SECOND}
    hub.has_api = True
    headrace.save(model.tensors, web.folder / FIRST, max_shard_size="1MB")
    write(web.folder / SECOND / "below/x.safetensors", {"x": ("U8", [3])})

    def script(request):
        parts = [urllib.parse.unquote(part) for part in request.path.split("/")[1:]]
        is_api = parts[0] == "api"
        commit = hub.revisions.get(parts[-1] if is_api else parts[3])
        if request.headers.get("Authorization") != "Bearer hush-hush":
            request.answer(401, X_Error_Message=f"No: {request.headers.get('Authorization')}")
        elif commit is None or (is_api and not hub.has_api):
            request.answer(404, X_Error_Code="RevisionNotFound")
        elif is_api:
            files = [each for each in (web.folder / commit).rglob("*") if each.is_file()]
            names = [{"rfilename": str(each.relative_to(web.folder / commit))} for each in files]
            request.answer(200, json.dumps({"sha": commit, "siblings": names}).encode())
        else:
            place = f"{web.url}/{commit}/{'/'.join(parts[4:])}?Signature=signed"
            request.answer(302, Location=place, X_Repo_Commit=commit)
        if hub.has_api or not is_api:
            hub.revisions["main"] = SECOND
        return True

    hub.script = script
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_TOKEN", "hush-hush")
    return hub


@pytest.mark.parametrize("has_api", [True, False])
@pytest.mark.parametrize("ending", ["", "@main/", "/model.safetensors.index.json"])
def test_a_model_keeps_to_one_commit_and_its_token_to_the_hub(hub, web, model, ending, has_api):
    hub.has_api = has_api
    assert_same(
        headrace.load(f"hf://org/repo{ending}", "cpu", engine=headrace.Engine()), model.tensors
    )
    assert sum("/main" in request.path for request in hub.seen) == (1 if has_api else 2)
    assert not any("Authorization" in request.headers for request in web.seen)


@pytest.mark.parametrize("revision", ["refs/pr/1", "refs%2Fpr%2F1", SECOND])
def test_a_revision_and_a_folder_in_it(hub, revision):
    assert list(headrace.load(f"hf://org/repo@{revision}/below", "cpu")) == ["x"]


def test_refusals_name_their_fix_and_no_token(hub, monkeypatch, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"org/repo@v9: .*404 .RevisionNotFound.*revision"):
        headrace.load("hf://org/repo@v9", "cpu")
    monkeypatch.setenv("HF_TOKEN", "hush-wrong")
    with pytest.raises(PermissionError, match=r"401 .No: Bearer \*\*\*.*HF_TOKEN is valid"):
        headrace.load("hf://org/repo", "cpu")
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(PermissionError, match="set HF_TOKEN"):
        headrace.load("hf://org/repo", "cpu")
    (tmp_path / "home/hub").mkdir(parents=True)
    (tmp_path / "home/hub/token").write_bytes(b"\xef\xbb\xbfhush-hush\r\n")
    monkeypatch.setenv("HF_HOME", "~/hub")
    assert headrace.load("hf://org/repo@refs/pr/1/below", "cpu")


def test_a_repository_is_copied_whole(hub, web, run, tmp_path):
    assert run("cp", "hf://org/repo", tmp_path / "copy").returncode == 0
    copied = {each.name: each.read_bytes() for each in (tmp_path / "copy").iterdir()}
    assert copied == {each.name: each.read_bytes() for each in (web.folder / FIRST).iterdir()}
