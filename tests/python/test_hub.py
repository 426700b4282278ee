"""hf:// against a scripted hub: revisions, redirects and listings."""

import numpy
import pytest
from files import assert_same
from servers import FIRST, SECOND, engine, when

import headrace


@pytest.mark.parametrize("has_api", [True, False])
@pytest.mark.parametrize("ending", ["", "@main/", "/model.safetensors.index.json"])
def test_a_model_keeps_to_one_commit_and_its_token_to_the_hub(hub, web, model, ending, has_api):
    hub.has_api, hub.main_moves = has_api, True
    assert_same(
        headrace.load(f"hf://org/repo{ending}", "cpu", engine=headrace.Engine()), model.tensors
    )
    assert sum("/main" in request.path for request in hub.seen) == (1 if has_api else 2)
    assert not any("Authorization" in request.headers for request in web.seen)


def test_a_list_of_files_keeps_to_one_commit(hub, web, model):
    hub.main_moves = True
    urls = [f"hf://org/repo/{each.name}" for each in web.folder.glob(f"{FIRST}/*.safetensors")]
    assert_same(headrace.load(urls, "cpu", engine=engine()), model.tensors)
    for name in "ab":
        numpy.save(web.folder / FIRST / f"{name}.npy", numpy.ones((1, 4), "int32"))
    hub.revisions["main"] = FIRST
    urls = [f"hf://datasets/org/repo/{name}" for name in ("a.npy", "b*.npy")]
    assert len(headrace.Dataset(urls, 1, device="cpu", engine=engine())) == 2
    assert sum("/main" in request.path for request in hub.seen) == 2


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


@pytest.mark.parametrize("as_https", [False, True])
def test_a_file_is_resolved_once_and_with_no_range(hub, web, model, as_https):
    (web.folder / SECOND / "whole").symlink_to(model.path)
    url = f"{hub.url}/org/repo/resolve/{SECOND}" if as_https else f"hf://org/repo@{SECOND}"
    hub.tokens.add(None)
    loaded = headrace.load(f"{url}/whole", "cpu", engine=engine(chunk_size="128KiB"))
    assert_same(loaded, model.tensors)
    assert [request.headers["Range"] for request in hub.seen] == [None]


def test_any_server_that_signs_the_range_into_its_redirect_can_be_read(hub, web, model):
    def redirect(request):
        request.answer(302, Location=f"{model.url}?range={request.headers['Range']}")

    hub.script = when(bool, redirect)
    loaded = headrace.load(f"{hub.url}/file", "cpu", engine=engine(chunk_size="128KiB"))
    assert_same(loaded, model.tensors)


def test_a_mirror_that_serves_files_itself_is_read_in_ranges(hub, model):
    def serve(request):
        request.path = "/model.safetensors"

    hub.script = serve
    assert_same(headrace.load(f"hf://org/repo@{FIRST}/a", "cpu", engine=engine()), model.tensors)
    ranges = [request.headers["Range"] for request in hub.seen]
    assert (ranges[:2], ranges.count(None)) == ([None, "bytes=0-65535"], 1)


def test_a_refusal_after_the_redirect_is_not_blamed_on_the_token(hub, web):
    web.script = when(bool, lambda request: request.answer(403))
    with pytest.raises(PermissionError, match=f"403 from {web.url}.*redirected") as caught:
        headrace.load("hf://org/repo/model.safetensors.index.json", "cpu")
    assert "HF_TOKEN" not in str(caught.value)


@pytest.fixture
def corpus(hub, web):
    for number in range(11):
        folder = web.folder / SECOND / "my data" / str(number % 2)
        folder.mkdir(parents=True, exist_ok=True)
        numpy.save(folder / f"part{chr(97 + number)}.npy", numpy.full((1, 4), number, "int32"))
    return f"hf://datasets/org/repo@{SECOND}/my data"


def test_every_page_of_a_listing_is_read(hub, web, corpus, run, tmp_path):
    hub.most_siblings = 3
    batches = headrace.Dataset(f"{corpus}/*/*.npy", 1, device="cpu", engine=engine())
    assert sorted(int(batch[0, 0]) for batch in batches) == list(range(11))
    assert run("cp", corpus, tmp_path / "copy").returncode == 0
    assert len(list(tmp_path.glob("copy/*/*.npy"))) == 11
    # The links to further pages name this other server.
    assert not [request for request in web.seen if "/api/" in request.path]


def test_a_listing_that_breaks_off_is_an_error(hub, corpus):
    usual = hub.script
    lose_page = when(lambda request: "cursor=4" in request.path, lambda r: r.answer(404))
    hub.script = lambda request: lose_page(request) or usual(request)
    with pytest.raises(headrace.StorageError, match="a page of the listing is missing"):
        headrace.Dataset(f"{corpus}/*/*.npy", 1, device="cpu", engine=engine())


def test_siblings_stand_in_for_the_tree_only_in_a_small_repository(hub, web, corpus):
    hub.has_tree = False
    assert len(headrace.Dataset(f"{corpus}/*/*.npy", 1, device="cpu", engine=engine())) == 11
    for number in range(1000):
        (web.folder / SECOND / f"{number}.txt").touch()
    with pytest.raises(headrace.ArgumentError, match="does not list"):
        headrace.Dataset(f"{corpus}/*/*.npy", 1, device="cpu", engine=engine())
