"""headrace pack and headrace unpack"""

import importlib.metadata
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import torch
from files import assert_same, contents
from test_packed import mixed, weights

import headrace
from headrace._command import PROGRAM


@pytest.fixture
def folder(tmp_path):
    """A sharded model as another tool saves it."""
    folder, names = tmp_path / "model é", {}
    (folder / ".git").mkdir(parents=True)
    for number, (name, tensor) in enumerate(mixed().items(), 1):
        names[name] = f"model-{number:05}-of-00005.safetensors"
        safetensors.torch.save_file({name: tensor.contiguous()}, folder / names[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    (folder / "config.json").write_bytes(b"\xef\xbb\xbf{}\r\n")
    (folder / "._model-00001-of-00005.safetensors").write_text("a resource fork")
    return folder


def report_of(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_folder_comes_back_whole(folder, run, tmp_path):
    wanted = contents(folder)
    (folder / ".git/large.safetensors").write_text("no part of the model")
    (folder / ".git/link").symlink_to(tmp_path)
    packed = report_of(run("pack", "--json", folder, tmp_path / "packed"))
    shards = list(tmp_path.glob("packed/*.hrpack"))
    assert packed["packed_bytes"] == sum(each.stat().st_size for each in shards)
    assert packed["original_bytes"] == sum(each.stat().st_size for each in folder.glob("model-*"))
    assert len(shards) == 5
    assert_same(headrace.load(tmp_path / "packed", "cpu"), mixed())
    unpacked = report_of(run("unpack", "--json", tmp_path / "packed", tmp_path / "back"))
    assert contents(tmp_path / "back") == wanted
    for key in ("original_bytes", "packed_bytes"):
        assert packed[key] == unpacked[key]


@pytest.mark.parametrize("subfolder", ["", "unet"])
def test_of_a_hugging_face_cache_only_the_main_snapshot_is_taken(subfolder, run, tmp_path):
    repository = tmp_path / "models--org--name"
    for part in ("blobs", "refs"):
        (repository / part).mkdir(parents=True)
    for revision, tensors in {"abc": mixed(), "old": {"w": torch.ones(3)}}.items():
        headrace.save(tensors, repository / "blobs" / f"{revision}.safetensors")
        link = repository / "snapshots" / revision / subfolder / "model.safetensors"
        link.parent.mkdir(parents=True)
        link.symlink_to(repository / "blobs" / f"{revision}.safetensors")
    (repository / "refs/main").write_text("abc")
    report_of(run("pack", "--json", repository, tmp_path / "packed"))
    packed = tmp_path / "packed" / subfolder / "model.safetensors.hrpack"
    assert [each for each in tmp_path.glob("packed/**/*") if each.is_file()] == [packed]
    assert_same(headrace.load(packed, "cpu"), mixed())


def test_the_other_commands_take_it(folder, run, tmp_path):
    packed = tmp_path / "packed"
    assert "Packed 6 files" in run("pack", folder / "model.safetensors.index.json", packed).stdout
    listings = [report_of(run("inspect", "--json", each))["tensors"] for each in (folder, packed)]
    assert [[each["shape"] for each in listing] for listing in listings] == 2 * [
        [list(each.shape) for each in mixed().values()]
    ]
    assert report_of(run("verify", "--json", packed))["verified"]
    assert "Decoded on cpu" in run("load", "--cold", "--device", "cpu", packed).stdout
    (packed / "model.safetensors.index.json").unlink()
    assert_same(headrace.load(packed, "cpu"), mixed())
    next(packed.glob("model-00002*")).unlink()
    assert "model-00002-of-00005" in run("load", packed).stderr


def test_to_a_bucket_and_back(folder, bucket, run, tmp_path):
    report_of(run("pack", "--json", folder, f"{bucket.url}/ans"))
    report_of(run("pack", "--json", "--codec", "lz4", f"{bucket.url}/ans", f"{bucket.url}/lz4"))
    assert_same(headrace.load(f"{bucket.url}/lz4", "cpu"), mixed())
    report_of(run("unpack", "--json", f"{bucket.url}/lz4", f"{bucket.url}/plain"))
    assert run("cp", f"{bucket.url}/plain", tmp_path / "back").returncode == 0
    assert contents(tmp_path / "back") == contents(folder)


def test_a_web_servers_folder_is_found_by_the_usual_name(web, model, run):
    assert run("pack", model.url, web.folder / "file").returncode == 0
    assert run("pack", model.url, f"{web.folder}/packed/").returncode == 0
    for name in ("file", "packed", "packed/model.safetensors.hrpack"):
        assert_same(headrace.load(f"{web.url}/{name}", "cpu"), model.tensors)


def test_a_run_stays_a_run(run, tmp_path, monkeypatch):
    headrace.Checkpoints(tmp_path / "run").save(4, mixed()).result()
    assert run("pack", tmp_path / "run", tmp_path / "packed").returncode == 0
    state = {}
    assert headrace.Checkpoints(tmp_path / "packed").restore(state).step == 4
    assert_same(state, mixed())
    manifest = next(tmp_path.glob("packed/*/headrace.json"))
    monkeypatch.chdir(manifest.parent)
    assert run("unpack", manifest.name, tmp_path / "step").returncode == 0
    assert contents(tmp_path / "step") == contents(tmp_path / "run" / manifest.parent.name)


def test_a_file_may_replace_itself(path, run):
    headrace.save(mixed(), path)
    original = path.read_bytes()
    assert run("pack", path, path).returncode == 0
    assert path.stat().st_size < 0.7 * len(original)
    assert run("unpack", path, path).returncode == 0
    is_same = path.read_bytes() == original
    assert is_same


def test_a_folder_may_change_its_codec_in_place(run, tmp_path):
    headrace.save(mixed(), tmp_path / "m.hrpack", codec="zstd")
    size = (tmp_path / "m.hrpack").stat().st_size
    report_of(run("pack", "--json", "--codec", "lz4", tmp_path, tmp_path))
    assert [each.stat().st_size > size for each in tmp_path.iterdir()] == [True]
    assert_same(headrace.load(tmp_path, "cpu"), mixed())


@pytest.mark.parametrize(
    ("action", "source", "out"),
    [
        ("pack", "run", "run"),
        ("pack", "step", "step"),
        ("pack", "index", "step"),
        ("unpack", "shard", "shard"),
    ],
)
def test_a_link_to_a_drive_is_not_replaced(action, source, out, run, tmp_path):
    drive = tmp_path / "drive"
    steps = headrace.Checkpoints(tmp_path / "run", keep=1, drives=[drive], codec="zstd")
    steps.save(1, mixed()).result()
    (shard,) = tmp_path.glob("run/*/*.hrpack")
    paths = {
        "run": tmp_path / "run",
        "step": shard.parent,
        "shard": shard,
        "index": shard.with_name("i.index.json"),
    }
    paths["index"].write_text(json.dumps({"weight_map": dict.fromkeys(mixed(), shard.stem)}))
    done = run(action, paths[source], paths[out])
    assert (done.returncode, "is a link" in done.stderr) == (2, True), done.stderr
    steps.save(2, mixed()).result()
    assert len(list(drive.iterdir())) == 1


def test_links_that_are_only_read_do_not_stop_unpacking_in_place(run, tmp_path):
    folder = tmp_path / "folder"
    folder.mkdir()
    for name, codec in (("a.safetensors", None), ("b.safetensors.hrpack", "zstd")):
        headrace.save({name[0]: torch.ones(3)}, tmp_path / name, codec=codec)
        (folder / name).symlink_to(tmp_path / name)
    report_of(run("unpack", "--json", folder, folder))
    assert [each.name for each in folder.iterdir() if not each.is_symlink()] == ["b.safetensors"]


def test_no_file_is_written_over_another(run, tmp_path):
    both, nested = tmp_path / "both", tmp_path / "a"
    (nested / "a").mkdir(parents=True)
    both.mkdir()
    files = [both / "m.hrpack", both / "m.safetensors.hrpack"]
    for number, file in enumerate([*files, nested / "m.hrpack", nested / "a/m.hrpack"]):
        headrace.save({f"t{number}": torch.ones(3)}, file, codec="zstd")
    before = [file.read_bytes() for file in sorted(tmp_path.rglob("*.hrpack"))]
    for arguments, message in [
        (["unpack", both, tmp_path / "out"], "would both be written to"),
        (["pack", both, both], "would be loaded along with"),
        (["pack", nested, tmp_path], "would be replaced by"),
    ]:
        done = run(*arguments)
        assert (done.returncode in (1, 2), message in done.stderr) == (True, True), done.stderr
    assert [file.read_bytes() for file in sorted(tmp_path.rglob("*.hrpack"))] == before
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("shard", "codec"), [("a.bin", None), ("a.hrpack", "lz4")])
def test_shards_keep_the_names_that_an_index_gives(shard, codec, run, tmp_path):
    source, packed, back = (tmp_path / name for name in ("source", "packed", "back"))
    source.mkdir()
    headrace.save(mixed(), source / shard, codec=codec)
    index = {"weight_map": dict.fromkeys(mixed(), shard)}
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    report_of(run("pack", "--json", source, packed))
    report_of(run("unpack", "--json", packed, back))
    assert contents(back).keys() == contents(source).keys()
    for each in (packed, back):
        assert_same(headrace.load(each, "cpu"), mixed())


def test_a_packed_file_that_is_left_out_is_named(run, tmp_path):
    headrace.save(mixed(), tmp_path / "m.hrpack", codec="zstd")
    headrace.save({"plain": torch.ones(1)}, tmp_path / "m.safetensors")
    done = run("pack", tmp_path, tmp_path / "out")
    assert "'m.hrpack'" in done.stdout + done.stderr
    assert list(headrace.load(tmp_path / "out", "cpu")) == ["plain"]


@pytest.mark.parametrize("action", ["pack", "cp"])
def test_a_destination_within_the_source_is_not_taken_again(action, folder, run):
    for _ in range(2):
        report_of(run(action, "--json", folder, f"{folder}/out/"))
    assert_same(headrace.load(folder / "out", "cpu"), mixed())
    assert not (folder / "out/out").exists()


def test_damage_is_not_packed_in(path, run, tmp_path):
    headrace.save({"w": weights(100_000)}, path)
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    (tmp_path / "out").write_text("old")
    done = run("pack", path, tmp_path / "out")
    assert (done.returncode, "tensor 'w' is damaged" in done.stderr) == (1, True)
    assert sorted(each.name for each in tmp_path.iterdir()) == [path.name, "out"]
    assert (tmp_path / "out").read_text() == "old"


def test_what_cannot_be_done_is_named(folder, run, tmp_path):
    before, out = contents(folder), tmp_path / "out"
    (tmp_path / "other").mkdir()
    (tmp_path / "other/notes.txt").write_text("no model here")
    for arguments, message in [
        (["pack", folder, folder], "would be loaded in place of its packed form"),
        (["pack", folder], "needs OUT"),
        (["pack", "--codec", "zip", folder, out], "unknown codec"),
        (["pack", tmp_path / "other", out], "holds no safetensors"),
        (["pack", tmp_path / "other/notes.txt", out], "notes.txt"),
        (["pack", tmp_path / "absent", out], "absent"),
        (["pack", "--estimate", "--storage-rate", "fast", folder], "--storage-rate"),
        (["unpack", folder, out], "is not packed"),
    ]:
        done = run(*arguments)
        assert (done.returncode in (1, 2), message in done.stderr) == (True, True), done.stderr
    assert (contents(folder), out.exists()) == (before, False)


@pytest.fixture
def run_alone(path, tmp_path):
    """Runs the command away from Python's packages. `path` is a model that needs nvCOMP."""
    shutil.copy(Path(__file__).parent / "golden/v1/packed/gdeflate.hrpack", path)
    alone = shutil.copy(PROGRAM, tmp_path)

    def run(*arguments, **variables):
        return subprocess.run([alone, *arguments], capture_output=True, text=True, env=variables)

    if run("pack", "--trust-gdeflate", path, tmp_path / "out").returncode == 0:
        pytest.skip("nvCOMP is installed for the whole system")
    return run


def test_gdeflate_names_what_it_needs(run_alone, path, tmp_path):
    done = run_alone("pack", "--trust-gdeflate", path, tmp_path / "out")
    assert "pip install nvidia-libnvcomp" in done.stderr
    assert run_alone("inspect", path).returncode == 0


def test_nvcomp_is_found_where_pip_installed_it_with_a_target(run_alone, path, tmp_path):
    target = tmp_path / "my tárget"
    target.mkdir()
    package = importlib.metadata.distribution("nvidia-libnvcomp-cu13")
    (target / "nvidia").symlink_to(package.locate_file("nvidia"))
    done = run_alone(
        "unpack",
        "--trust-gdeflate",
        path,
        tmp_path / "out",
        PYTHONPATH=f"{tmp_path}/absent::{target}",
    )
    assert done.returncode == 0, done.stderr


def test_the_estimate(path, run, tmp_path):
    def estimate(rate):
        return report_of(run("pack", "--estimate", "--json", "--storage-rate", rate, path))

    noise = torch.frombuffer(bytearray(os.urandom(9_000_000)), dtype=torch.bfloat16)
    headrace.save({"weights": weights(20_000_000), "noise": noise} | mixed(), path)
    sizes = report_of(run("pack", "--json", path, tmp_path / "packed"))
    slow = estimate("1MB/s")
    assert slow["ratio"] == pytest.approx(sizes["packed_bytes"] / sizes["original_bytes"], abs=0.01)
    assert slow["load_rate"] == pytest.approx(1e6 / slow["ratio"])
    fast = estimate("900TB/s")
    assert fast["load_rate"] == fast["max_load_rate"] < 900e12
    assert slow["decoder"] == ("cpu" if slow["device"] == "cpu" else "gpu")
    assert slow["sampled_bytes"] < slow["bytes"]
    assert slow["pays"]
    assert fast["device"] != "cpu" or not fast["pays"]
    headrace.save({"noise": noise}, path)
    assert (estimate("1MB/s")["pays"], estimate("1MB/s")["ratio"]) == (False, 1)
    assert run("pack", "--estimate", path).stdout.startswith("Packing does not pay")
