"""The arguments, results and options of load and safe_open."""

import errno
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from files import assert_same, write

import headrace


@pytest.fixture
def wanted(path):
    write(path, {f"layers.{i}.{part}": ("F32", [64, 48]) for i in range(12) for part in "qk"})
    return safetensors.torch.load_file(path)


def test_names_select(path, wanted):
    def selected(names):
        return list(headrace.load(path, "cpu", names=names))

    assert selected("layers.1?.q") == ["layers.10.q", "layers.11.q"]
    assert selected(["*.0.k", "layers.3.q"]) == ["layers.0.k", "layers.3.q"]
    assert selected(lambda name: name.count("7")) == ["layers.7.k", "layers.7.q"]
    assert selected([]) == []
    with pytest.raises(ZeroDivisionError):
        selected(lambda name: 1 / 0)


def test_slices_and_dtype_combine(path, wanted, device):
    slices = {"layers.0.q": (slice(None), slice(5, 2**70, 2)), "layers.0.k": slice(-3, None)}
    loaded = headrace.load(path, device, names="layers.0.*", slices=slices, dtype=torch.float64)
    for name, index in slices.items():
        torch.testing.assert_close(
            loaded[name].cpu(), wanted[name][index].double(), rtol=0, atol=0, equal_nan=True
        )


def test_the_report_is_json_and_the_result_saves_as_a_dict(path, wanted, device):
    loaded = headrace.load(path, device)
    report = json.loads(json.dumps(loaded.report.to_dict()))
    assert report["routes"] == {"cached": report["bytes"]} or "mapped" in report["routes"]
    assert (report["bytes"], report["device"], report["verified"]) == (24 * 12288, device, False)
    assert report["not_direct"][0].keys() == {"code", "message", "fix"}
    torch.save(loaded, path.with_suffix(".pt"))
    assert_same(torch.load(path.with_suffix(".pt"), weights_only=True), wanted)
    assert type(headrace.torch.load_file(path)) is type(headrace.numpy.load_file(path)) is dict


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"source": 3}, ValueError, "path"),
        ({"source": []}, ValueError, "empty"),
        ({"source": "a\0b"}, ValueError, "NUL"),
        ({"device": "tpu"}, ValueError, "unknown device"),
        ({"device": -1}, ValueError, "-1"),
        ({"device": "cuda:99"}, headrace.DeviceError, "GPU"),
        ({"framework": "tf"}, ValueError, "unknown framework"),
        ({"framework": "np", "device": 0}, ValueError, "on the host"),
        ({"names": "absent*"}, ValueError, "no tensor matches"),
        ({"names": [1]}, ValueError, "string"),
        ({"names": "\ud800"}, ValueError, "Unicode"),
        ({"slices": {"absent": slice(1)}}, ValueError, "no tensor named"),
        ({"slices": {"layers.0.q": (0,)}}, ValueError, "not a slice"),
        ({"slices": {"layers.0.q": slice(None, None, -1)}}, ValueError, "positive"),
        ({"slices": {"layers.0.q": (slice(1),) * 3}}, ValueError, "3 slices"),
        ({"verify": True}, ValueError, "no checksums"),
        ({"verify": "yes"}, ValueError, "verify"),
        ({"require": "direct"}, headrace.RouteError, "host memory"),
        ({"require": "fast"}, ValueError, "unknown route"),
        ({"stream": "main"}, ValueError, "stream"),
        ({"engine": headrace.Options()}, ValueError, "Engine"),
    ],
)
@pytest.mark.usefixtures("wanted")
def test_a_bad_argument_is_named(path, arguments, error, cause):
    with pytest.raises(error, match=cause) as raised:
        headrace.load(**{"source": path, "device": "cpu", **arguments})
    assert isinstance(raised.value, headrace.Error)
    assert type(pickle.loads(pickle.dumps(raised.value))) is raised.type


def test_a_missing_file_has_its_errno(path):
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors") as raised:
        headrace.torch.load_file(path)
    assert raised.value.errno == errno.ENOENT


def test_one_open_file_serves_many_threads(path, wanted, device):
    with headrace.safe_open(path, "pt", device) as file, ThreadPoolExecutor(8) as threads:
        names = file.keys() * 10
        for name, tensor in zip(names, threads.map(file.get_tensor, names), strict=True):
            assert_same({name: tensor}, {name: wanted[name]})
        lazy = file.get_slice("layers.0.q")
    assert file.report.bytes >= 240 * 12288
    assert_same({"row": lazy[3]}, {"row": wanted["layers.0.q"][3]})
    with pytest.raises(headrace.Error, match="closed"):
        file.get_tensor("layers.0.q")


@pytest.mark.usefixtures("wanted")
def test_an_argument_beats_a_variable_which_beats_the_file(path, tmp_path, monkeypatch):
    def reads_with_uring(**options):
        engine = headrace.Engine(headrace.Options(**options))
        report = headrace.load(path, "cpu", require="staged", engine=engine).report
        return all(reason["code"] != "io_uring_disabled" for reason in report.fallbacks)

    config = tmp_path / "config.json"
    config.write_text('{"io_uring": false,\r\n "pinned_budget": "16 MiB"}', encoding="utf-8-sig")
    monkeypatch.setenv("HEADRACE_CONFIG", str(config))
    try:
        assert not reads_with_uring()
    except headrace.RouteError as error:
        pytest.skip(str(error))
    monkeypatch.setenv("HEADRACE_IO_URING", "1")
    assert reads_with_uring()
    assert not reads_with_uring(io_uring=False)


def test_a_bad_option_is_named(monkeypatch):
    with pytest.raises(ValueError, match="did you mean 'pinned_budget'"):
        headrace.Options(pined_budget=1)
    with pytest.raises(ValueError, match="from 1 to"):
        headrace.Options(threads=0)
    monkeypatch.setenv("HEADRACE_THREAD", "2")
    with pytest.raises(ValueError, match=r"HEADRACE_THREAD.*did you mean 'threads'"):
        headrace.Engine()


def test_an_option_that_is_a_path_may_be_any_kind_of_path(path, tmp_path, python):
    script = """
import os, sys, headrace
os.chdir(sys.argv[2])
(entry,) = (each for each in os.scandir() if each.name == "entry.json")
for trace in (entry, b"bytes.json"):
    headrace.load(sys.argv[1], "cpu", engine=headrace.Engine(headrace.Options(trace=trace)))
"""
    (folder := tmp_path / "traces").mkdir()
    (folder / "entry.json").touch()
    python(script, write(path, {"w": ("U8", [9])}), folder)
    assert sorted(each.name for each in folder.iterdir()) == ["bytes.json", "entry.json"]
