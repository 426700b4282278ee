"""The option page_cache: which cold reads leave their bytes in the page cache, and why."""

import json
import math
import resource

import numpy
import pytest
from files import write_sparse

import headrace
from benchmarks import page_cache

MIB = 1 << 20
RANDOM = numpy.random.default_rng(0)
TENSORS = {f"w{i}": RANDOM.integers(0, 16, (64, 64 << 10), "u1") for i in range(12)}
SIZE = 48 * MIB


def make_cold(path):
    try:
        page_cache.drop([str(path)])
    except OSError:
        pytest.skip("this file system cannot drop its cache")
    return path


@pytest.fixture
def cold(path):
    headrace.save(TENSORS, path)
    return make_cold(path)


def engine(mode):
    return headrace.Engine(headrace.Options(page_cache=mode))


def codes(report):
    return [reason["code"] for reason in report.page_cache]


def share(path):
    return page_cache.cached_share([str(path)])


def bytes_from_drives():
    return 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def by_load(path, **arguments):
    loaded = headrace.load(path, framework="np", **arguments)
    return loaded, loaded.report


def by_load_into(path, **arguments):
    targets = {name: numpy.empty_like(tensor) for name, tensor in TENSORS.items()}
    return targets, headrace.load_into(targets, path, **arguments)


def by_safe_open(path, **arguments):
    with headrace.safe_open(path, "np", **arguments) as file:
        return {name: file.get_tensor(name) for name in reversed(file.keys())}, file.report


def by_iter_tensors(path, **arguments):
    tensors = headrace.iter_tensors(path, framework="np", **arguments)
    return dict(tensors), tensors.report


@pytest.mark.parametrize("read", [by_load, by_load_into, by_safe_open, by_iter_tensors])
@pytest.mark.parametrize("codec", [None, "lz4"])
def test_a_cold_model_is_warm_the_next_time(tmp_path, read, codec):
    path = tmp_path / ("model.safetensors.hrpack" if codec else "model.safetensors")
    headrace.save(TENSORS, path, codec=codec)
    _, report = read(make_cold(path), engine=engine("bypass"))
    assert codes(report) == ["bypass_option"]
    assert share(path) < 0.05
    tensors, report = read(path)
    assert all(numpy.array_equal(tensors[name], TENSORS[name]) for name in TENSORS)
    assert (codes(report), report.routes) == (["fill_small_read"], {"cached": SIZE})
    assert share(path) > 0.99
    assert codes(read(path)[1]) == []


def test_a_load_to_a_device_fills_the_cache(cold, device):
    loaded = headrace.load(cold, device)
    assert all(numpy.array_equal(loaded[name].cpu(), TENSORS[name]) for name in TENSORS)
    assert loaded.report.routes == {"cached": SIZE}
    assert share(cold) > 0.99


def test_a_save_stays_out_of_the_cache(path):
    headrace.save(TENSORS, path, engine=engine("fill"))
    saved = share(path)
    make_cold(path)
    assert saved < 0.05


@pytest.mark.parametrize(
    ("mode", "route", "code"),
    [("fill", "staged", "bypass_required_route"), ("bypass", "cached", "fill_required_route")],
)
def test_a_required_route_outranks_the_option(cold, mode, route, code):
    _, report = by_load(cold, require=route, engine=engine(mode))
    assert (codes(report), report.routes) == ([code], {route: SIZE})
    assert round(share(cold), 1) == (route == "cached")


@pytest.mark.parametrize(("mode", "code"), [("auto", "bypass_scattered"), ("fill", "fill_option")])
def test_thin_slices_read_only_their_own_bytes(cold, mode, code):
    before = bytes_from_drives()
    slices = dict.fromkeys(TENSORS, slice(8, 16))
    _, report = by_load(cold, slices=slices, engine=engine(mode))
    assert codes(report) == [code]
    assert report.bytes <= bytes_from_drives() - before < 1.5 * report.bytes


def test_the_slices_of_ranks_on_one_node_fill_the_cache(cold, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    _, report = by_load(cold, slices=dict.fromkeys(TENSORS, slice(8, 16)))
    assert codes(report) == ["fill_small_read"]


def test_one_small_part_is_cached_alone(cold):
    before = bytes_from_drives()
    _, report = by_load(cold, names=["w5"], slices={"w5": slice(8, 16)})
    assert report.routes == {"cached": MIB // 2}
    assert bytes_from_drives() - before < MIB


@pytest.mark.parametrize(
    ("name", "size"), [("m.safetensors", 1 << 42), ("m-00001-of-60000.safetensors", 1 << 27)]
)
def test_a_model_that_does_not_fit_bypasses_the_cache(tmp_path, name, size):
    path = write_sparse(tmp_path / name, size)
    arguments = {"slices": {"huge": slice(8 * MIB, 16 * MIB)}}
    assert codes(by_load(path, **arguments)[1]) == ["bypass_low_memory"]
    assert codes(by_load(path, engine=engine("fill"), **arguments)[1]) == ["fill_option"]


@pytest.mark.parametrize(("mode", "code"), [("auto", "fill_reread"), ("bypass", "bypass_option")])
def test_a_restore_follows_the_option(tmp_path, mode, code):
    run = headrace.Checkpoints(tmp_path, engine=engine(mode))
    run.save(1, TENSORS).result()
    (shard,) = tmp_path.glob("*/*.safetensors")
    make_cold(shard)
    state = {name: numpy.empty_like(tensor) for name, tensor in TENSORS.items()}
    assert codes(run.restore(state).report) == [code]
    assert round(share(shard), 1) == (mode == "auto")


def test_the_command_takes_the_option_and_says_what_it_did(cold, run, tmp_path, monkeypatch):
    assert "Cold bytes fill the page cache: " in run("load", "--device", "cpu", cold).stdout
    (tmp_path / "config").write_text('{"page_cache": "bypass"}')
    monkeypatch.setenv("HEADRACE_CONFIG", str(tmp_path / "config"))

    def reasons():
        report = json.loads(run("load", "--device", "cpu", "--cold", "--json", cold).stdout)
        return [reason["code"] for reason in report["page_cache"]]

    assert reasons() == ["bypass_option"]
    monkeypatch.setenv("HEADRACE_PAGE_CACHE", "fill")
    assert reasons() == ["fill_option"]


def test_an_unknown_mode_is_refused():
    with pytest.raises(ValueError, match="unknown page_cache mode 'on'; use auto, fill or bypass"):
        headrace.Options(page_cache="on")


@pytest.mark.parametrize("budget", ["1MiB", "256MiB"])
@pytest.mark.parametrize("order", ["rz", "zr", "z", "rzr"])
def test_a_packed_save_takes_one_route(tmp_path, path, order, budget):
    """Zeros make batches that fill less than a block, and random bytes ones that fill a slot."""
    headrace.save({"w": TENSORS["w0"]}, path)
    make_cold(path).unlink()  # skips the test on tmpfs
    tensors = {
        f"w{i}": RANDOM.integers(0, 256 if kind == "r" else 1, 5 * MIB + 3, "u1")
        for i, kind in enumerate(order)
    }
    packed = tmp_path / "model.hrpack"
    options = headrace.Options(pinned_budget=budget)
    report = headrace.save(tensors, packed, codec="ans", engine=headrace.Engine(options))
    assert report.routes == {"staged": len(order) * (5 * MIB + 3)}
    header_size = packed.stat().st_size - report.storage_bytes
    assert 0 < header_size < 8192
    page = resource.getpagesize()
    cached_pages = round(share(packed) * math.ceil(packed.stat().st_size / page))
    assert (
        cached_pages <= math.ceil(header_size / page) + 1
    )  # the last page, which is cut, may be too
    loaded = headrace.load(packed, framework="np")
    assert all(numpy.array_equal(loaded[name], tensors[name]) for name in tensors)
