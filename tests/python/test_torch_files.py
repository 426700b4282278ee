"""Files of torch.save, compared with what torch.load gives."""

import argparse
import io
import json
import os
import pickle
import sys
import zipfile

import pytest
import torch
from files import assert_same, write
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace
from headrace import _native
from headrace._arguments import make_request
from headrace._formats import pickles
from headrace._frameworks.dtypes import COMMON_NAMES

BASE = torch.arange(96 * 200, dtype=torch.float32).reshape(96, 200)
VIEWS = {
    "dense": BASE,
    "tied": BASE,
    "transposed": BASE.T,
    "offset": BASE[5:, 3:150:7],
    "channels_last": BASE.reshape(8, 12, 10, 20).contiguous(memory_format=torch.channels_last),
    "rows": BASE[7].expand(300, 200),
    "columns": BASE[:, 2:3].expand(96, 70),
    "parameter": torch.nn.Parameter(BASE[:2].bfloat16()),
    "scalar": torch.tensor(7),
    "empty": BASE[96:],
}


def saved(path, value, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(value, path, **options)
    return path


def rezipped(path, compression=zipfile.ZIP_STORED, **replaced):
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in reversed(old.namelist())}
    with zipfile.ZipFile(path, "w", compression) as new:
        new.comment = b"." * 5000
        for name, data in members.items():
            new.writestr(name, replaced.get(name.partition("/")[2], data))
    return path


def sharded(folder):
    shard_of = {name: f"pytorch_model-{i % 2 + 1:05}-of-00002.bin" for i, name in enumerate(VIEWS)}
    for shard in set(shard_of.values()):
        saved(folder / shard, {name: VIEWS[name] for name in VIEWS if shard_of[name] == shard})
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shard_of}))
    return folder


WAYS = {
    "zip": lambda folder: saved(folder / "a.pt", VIEWS),
    "legacy": lambda folder: saved(folder / "a.pth", VIEWS, _use_new_zipfile_serialization=False),
    "protocol 3": lambda folder: saved(folder / "a.pt", VIEWS, pickle_protocol=3),
    "zipped again": lambda folder: rezipped(saved(folder / "a.ckpt", VIEWS)),
    "sharded": sharded,
}


@pytest.mark.parametrize("way", WAYS)
def test_views_load_whole_sliced_and_converted(way, tmp_path, device):
    source = WAYS[way](tmp_path)
    loaded = headrace.load(source, device)
    assert_same(loaded, VIEWS)
    assert not loaded.report.verified
    index = slice(1, None, 2), slice(2, -3)
    names = [name for name in VIEWS if name != "scalar"]
    slices = dict.fromkeys(names, index)
    sliced = headrace.load(source, device, dtype=torch.float64, names=names, slices=slices)
    assert_same(sliced, {name: VIEWS[name][index].double() for name in names})


def test_the_other_jobs(tmp_path, device):
    path = saved(tmp_path / "a.pt", VIEWS)
    assert_same(dict(headrace.iter_tensors(path, device)), VIEWS)
    with headrace.safe_open(path, "np") as file:
        assert file.get_slice("transposed")[3:9].tolist() == BASE.T[3:9].tolist()
    targets = {
        name: torch.zeros(v.shape, dtype=v.dtype, device=device) for name, v in VIEWS.items()
    }
    targets["tied"] = targets["dense"]
    headrace.load_into(targets, path)
    assert_same(targets, VIEWS)
    with pytest.raises(headrace.FormatError, match="has no checksums"):
        headrace.load(path, device, verify=True)


def test_every_dtype(tmp_path):
    raw = torch.arange(48, dtype=torch.uint8).reshape(3, 16) % 2
    tensors = {name: raw.clone().view(getattr(torch, name)) for name in COMMON_NAMES.values()}
    loaded = headrace.load(saved(tmp_path / "a.pt", tensors), "cpu")
    for name, tensor in tensors.items():
        assert (loaded[name].dtype, loaded[name].shape) == (tensor.dtype, tensor.shape)
        assert loaded[name].view(torch.uint8).equal(raw)


def test_an_expanded_tensor_is_read_once(tmp_path, device):
    tensors = {"a": torch.tensor(3.0).expand(1 << 20), "b": BASE[0].expand(5000, 200)}
    loaded = headrace.load(saved(tmp_path / "a.pt", tensors), device)
    assert_same(loaded, tensors)
    assert loaded.report.storage_bytes < 100_000


class Marked(torch.Tensor):
    pass


def test_a_training_checkpoint_has_dotted_names(tmp_path, monkeypatch):
    one, loop = torch.ones(2), []
    loop.append(loop)
    with_attribute = torch.ones(2)
    with_attribute.note = "kept apart"
    checkpoint = {
        "epoch": 3,
        "state_dict": torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False)).state_dict(),
        "optimizer_states": [{"state": {0: {"exp_avg": one}}, "param_groups": [{"lr": 0.1}]}],
        "callbacks": {"Checkpoint{'mode': 'min'}": {"best": with_attribute, "seen": {1, 2}}},
        "hyper_parameters": {
            "args": argparse.Namespace(mean=one.as_subclass(Marked)),
            "loop": loop,
        },
    }
    path = saved(tmp_path / "last.ckpt", checkpoint)
    with pytest.raises(headrace.FormatError, match=r"last.ckpt: .*argparse.Namespace, .*Marked"):
        headrace.load(path, "cpu")
    wanted = {
        "state_dict.0.weight": checkpoint["state_dict"]["0.weight"],
        "optimizer_states.0.state.0.exp_avg": one,
        "callbacks.Checkpoint{'mode': 'min'}.best": one,
        "hyper_parameters.args.mean": one,
    }
    with torch.serialization.safe_globals([argparse.Namespace, Marked]):
        assert_same(headrace.load(path, "cpu"), wanted)
    monkeypatch.setenv("HEADRACE_SAFE_GLOBALS", f"argparse.Namespace,{__name__}.Marked")
    assert_same(headrace.load(path, "cpu"), wanted)
    assert_same(headrace.load(saved(path, one), "cpu"), {"tensor": one})


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return make_folder, (self.path,)


def make_folder(path):
    os.mkdir(path)


def test_no_file_runs_code(tmp_path):
    path = saved(tmp_path / "a.pt", {"w": BASE, "code": MakesFolder(tmp_path / "trace")})
    with pytest.raises(headrace.FormatError, match=r"make_folder, which .* do not allow"):
        headrace.load(path, "cpu")
    with torch.serialization.safe_globals([make_folder]):
        assert list(headrace.load(path, "cpu")) == ["w"]
    assert not (tmp_path / "trace").exists()


def doubled(value, times):
    for _ in range(times):
        value = [value, value]
    return value


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: BASE.to_sparse(), "'w' is sparse"),
        (lambda: torch.quantize_per_tensor(BASE, 1.0, 0, torch.qint8), "'w' is quantized"),
        (lambda: BASE.to("meta"), "'w' was on the meta device"),
        (lambda: BASE.cfloat().conj(), "'w' has the conj or neg bit"),
        (lambda: BASE.cfloat().conj().imag, "'w' has the conj or neg bit"),
        (lambda: BASE.cdouble(), "'w' has the dtype 'torch.complex128'"),
        (lambda: BASE.untyped_storage(), "'w' is a bare storage"),
        (lambda: doubled(BASE, 60), "repeats too much"),
        (lambda: doubled(0, 130), "deeper than 127"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, make, cause):
    with pytest.raises(headrace.FormatError, match=f"a.pt: .*{cause}"):
        headrace.load(saved(tmp_path / "a.pt", {"w": make()}), "cpu")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_zip", [True, False])
def test_only_asking_for_an_unreadable_tensor_fails(tmp_path, device, is_zip):
    good = {f"good.{number}": BASE + number for number in range(6)}
    bad = {
        "good.3x": BASE.to_sparse(),
        "quantized": torch.quantize_per_tensor(BASE, 1.0, 0, torch.qint8),
        "meta": BASE.to("meta"),
        "conj": BASE.cfloat().conj(),
        "wide": BASE.cdouble(),
        "storage": BASE.clone().storage(),
    }
    path = saved(tmp_path / "a.pt", bad | good, _use_new_zipfile_serialization=is_zip)
    on_device = {name: each.to(device) for name, each in good.items()}
    for names in ("good.?", list(good), good.__contains__):
        assert_same(headrace.load(path, device, names=names), on_device)
        assert_same(headrace.load(path, {"": device}, names=names), on_device)
        assert_same(dict(headrace.iter_tensors(path, device, names=names)), on_device)
    targets = {name: torch.zeros_like(each) for name, each in on_device.items()}
    assert headrace.load_into(targets, path, strict=False).unexpected == sorted(bad)
    assert_same(targets, on_device)
    with pytest.raises(headrace.MismatchError, match="unexpected"):
        headrace.load_into(targets, path)
    with headrace.safe_open(path, "pt", device) as file:
        assert file.keys() == sorted(bad | good)
        assert_same({name: file.get_tensor(name) for name in good}, on_device)
        for name in bad:
            for ask in (
                file.get_tensor,
                file.get_slice,
                lambda name: headrace.load(path, device, names=[name[:-1] + "?"]),
                lambda name: headrace.iter_tensors(path, device, names=[name]),
                lambda name: headrace.load_into({name: torch.ones(0)}, path, strict=False),
            ):
                with pytest.raises(headrace.FormatError, match=f"a.pt: tensor '{name}' (is|.as) "):
                    ask(name)


@pytest.mark.parametrize("load", [headrace.load_into, headrace.torch.load_model])
@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_a_module_needs_only_its_own_tensors_to_be_readable(tmp_path, load, place):
    state, model = torch.nn.Linear(2, 2).state_dict(), torch.nn.Linear(2, 2, device=place)
    path = saved(tmp_path / "a.pt", state | {"bias": state["bias"].to_sparse()})
    with pytest.raises(headrace.FormatError, match="'bias' is sparse"):
        load(model, path, strict=False, device="cpu")
    path = saved(path, state | {"mask": BASE.to_sparse()})
    with pytest.raises(headrace.MismatchError, match=r"nexpected.*mask"):
        load(model, path, device="cpu")
    load(model, path, strict=False, device="cpu")
    assert_same(model.state_dict(), state)


def test_the_command_lists_an_unreadable_tensor_and_converts_the_others(tmp_path, run, path):
    source = saved(tmp_path / "a.pt", {"mask": BASE.to_sparse(), "w": BASE})
    listed = json.loads(run("inspect", source, "--json").stdout)["tensors"]
    assert listed[0] == {"name": "mask", "unreadable": "is sparse; save its to_dense()"}
    assert run("convert", source, path, "--name", "w").returncode == 0
    assert_same(headrace.load(path, "cpu"), {"w": BASE})


def cut(path, size):
    os.truncate(path, path.stat().st_size - size)


def write_zip(path, *names):
    with zipfile.ZipFile(path, "w") as archive:
        for name in names:
            archive.writestr(name, b".")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: cut(path, 100), "is truncated"),
        (lambda path: cut(saved(path, VIEWS, _use_new_zipfile_serialization=False), 9), "9 bytes"),
        (lambda path: saved(path, VIEWS, pickle_protocol=4), "not in protocol 2 or 3"),
        (lambda path: rezipped(path, zipfile.ZIP_DEFLATED), "is compressed"),
        (lambda path: rezipped(path, byteorder=b"big"), "big-endian"),
        (lambda path: rezipped(path, **{"data/0": b"1234"}), "lies outside its storage"),
        (lambda path: rezipped(path, **{"data.pkl": b"\x80\x02}q"}), "its pickle is damaged"),
        (lambda path: write_zip(path, "m/data.pkl", "m/constants.pkl"), "TorchScript"),
        (lambda path: write_zip(path, "w.npy"), "that torch.save did not write"),
        (lambda path: saved(path, {"a.b": BASE, "a": {"b": BASE}}), "two tensors named 'a.b'"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, damage, cause):
    path = saved(tmp_path / "a.pt", VIEWS)
    damage(path)
    with pytest.raises(headrace.FormatError, match=f"a.pt: .*{cause}"):
        headrace.load(path, "cpu")


@settings(max_examples=200)
@given(
    changes=st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), min_size=1, max_size=3)
)
def test_any_damage_to_a_pickle_gets_an_answer(changes):
    torch.save(
        {"a": [BASE[:1].clone()], "b": torch.nn.Parameter(BASE[0].half())}, file := io.BytesIO()
    )
    data = bytearray(zipfile.ZipFile(file).read("archive/data.pkl"))
    for at, byte in changes:
        data[at % len(data)] = byte
    assert json.loads(pickles.answer(b"A" + data)).keys() in ({"error"}, {"tensors", "storages"})


def test_a_folder_prefers_safetensors_and_leaves_out_training_state(tmp_path):
    for name in ("training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state_0.pth"):
        (tmp_path / name).write_bytes(pickle.dumps(name))
    with pytest.raises(FileNotFoundError, match="holds no safetensors file"):
        headrace.load(tmp_path, "cpu")
    saved(tmp_path / "upscaler.pth", {"only": BASE})
    assert list(headrace.load(tmp_path, "cpu")) == ["only"]
    saved(tmp_path / "last.ckpt", {"other": BASE})
    with pytest.raises(
        headrace.ArgumentError, match=r"several models, 'last.ckpt'.* 'upscaler.pth'"
    ):
        headrace.load(tmp_path, "cpu")
    assert headrace.load(sharded(tmp_path), "cpu").keys() == VIEWS.keys()
    saved(tmp_path / "pytorch_model.bin", {"whole": BASE})
    assert list(headrace.load(tmp_path, "cpu")) == ["whole"]
    write(tmp_path / "model.safetensors", {"safe": ("U8", [1])})
    assert list(headrace.load(tmp_path, "cpu")) == ["safe"]


@pytest.mark.parametrize("stem", ["pytorch_model", "diffusion_pytorch_model", None])
def test_a_model_comes_before_its_adapter(tmp_path, stem):
    saved(tmp_path / "adapter_model.bin", {"old": BASE})
    write(tmp_path / "adapter_model.safetensors", {"lora": ("U8", [1])})
    assert list(headrace.load(tmp_path, "cpu")) == ["lora"]
    saved(tmp_path / f"{stem}.bin", VIEWS) if stem else sharded(tmp_path)
    assert headrace.load(tmp_path, "cpu").keys() == VIEWS.keys()


def test_a_model_of_diffusers_prefers_safetensors(tmp_path):
    saved(tmp_path / "diffusion_pytorch_model.bin", {"old": BASE})
    write(tmp_path / "diffusion_pytorch_model.safetensors", {"safe": ("U8", [1])})
    assert list(headrace.load(tmp_path, "cpu")) == ["safe"]


def test_from_servers(web, hub, bucket):
    folder = sharded(web.folder / ("b" * 40) / "bin")
    for file in folder.iterdir():
        bucket.put(f"bin/{file.name}", file.read_bytes())
    for url in (f"{web.url}/{'b' * 40}/bin", f"{bucket.url}/bin", f"hf://org/repo@{'b' * 40}/bin"):
        assert_same(headrace.load(url, "cpu"), VIEWS)


def test_the_members_of_an_archive(tmp_path):
    path = saved(tmp_path / "a.pt", VIEWS)
    request = make_request(verify="auto", require=None, engine=None)
    data, members = path.read_bytes(), _native.zip_members(bytes(path), request)
    with zipfile.ZipFile(path) as archive:
        wanted = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    assert {name: data[at : at + size] for name, (at, size) in members.items()} == wanted


def test_the_command_says_that_it_needs_pytorch(tmp_path, run, monkeypatch):
    path = saved(tmp_path / "a.pt", VIEWS)
    bare = tmp_path / "bare"
    bare.write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    bare.chmod(0o755)
    # A module in the working directory must not be imported.
    (tmp_path / "json.py").write_text("open('trace', 'w')")
    monkeypatch.chdir(tmp_path)
    for python, cause in [
        (bare, "cannot import"),
        (tmp_path / "absent", "cannot be started"),
        ("false", "ended without an answer"),
    ]:
        monkeypatch.setenv("HEADRACE_PYTHON", str(python))
        done = run("inspect", path)
        assert done.returncode == 1
        assert all(word in done.stderr for word in ("a.pt", "PyTorch", cause, "HEADRACE_PYTHON"))
    assert not (tmp_path / "trace").exists()
