import json
import os
import stat
import subprocess
import sys

import files
import hypothesis
import numpy
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import headrace


def sample(device="cpu"):
    matrix = torch.randn(300, 1001, device=device)
    return {
        "matrix": matrix,
        "tied": matrix,
        "transposed": matrix.t(),
        "gapped": matrix[::2, 5:900:3],
        "expanded": matrix[:1].expand(7, -1),
        "odd": torch.arange(7, dtype=torch.uint8, device=device),
        "scalar": torch.tensor(3.5, dtype=torch.float64),
        "empty": torch.empty(0, 3, device=device),
        "parameter": torch.nn.Parameter(torch.randn(5, dtype=torch.bfloat16, device=device)),
        'a "name"\n\\ é': torch.tensor([True, False], device=device),
    }


@hypothesis.given(specs=files.specs(files.WHOLE_BYTE_DTYPES))
@hypothesis.settings(max_examples=40)
def test_the_reference_opens_what_is_saved(specs, path, device):
    tensors = headrace.load(files.write(path, specs), device)
    report = headrace.save(tensors, path)
    assert report.bytes == sum(report.routes.values()) == sum(t.nbytes for t in tensors.values())
    assert (path.stat().st_size - report.bytes) % 4096 == 0
    files.assert_same(safetensors.torch.load_file(path), tensors)
    assert headrace.load(path, device, verify=True).report.verified


@pytest.mark.parametrize("save", [headrace.save, lambda *a: headrace.save_async(*a).result()])
def test_views_and_ties_are_saved_as_their_values(save, path, device):
    tensors = sample(device)
    tensors["packed"] = tensors["odd"].view(torch.float4_e2m1fn_x2)
    save(tensors, path)
    loaded = safetensors.torch.load_file(path)
    assert torch.equal(
        loaded.pop("packed").view(torch.uint8), tensors.pop("packed").view(torch.uint8).cpu()
    )
    files.assert_same(loaded, tensors)


def test_numpy_arrays_of_any_order_and_byte_order(path):
    base = numpy.arange(24, dtype=numpy.int32).reshape(4, 6)
    arrays = {
        "fortran": numpy.asfortranarray(base),
        "backward": base[::-1, ::-2],
        "read_only": numpy.broadcast_to(base[0], (3, 6)),
        "big_endian": base.astype(">f4"),
    }
    headrace.numpy.save_file(arrays, path)
    loaded = safetensors.numpy.load_file(path)
    assert all(numpy.array_equal(loaded[name], each) for name, each in arrays.items())


@pytest.mark.parametrize(
    ("framework", "where"),
    [
        ("jax", "cpu"),
        *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ("jax", "cupy")),
    ],
)
def test_other_frameworks(framework, where, path, tmp_path):
    files.write(path, {"a": ("F16", (300, 70)), "b": ("I32", ()), "c": ("U8", (0,))})
    tensors = headrace.load(path, where, framework=framework)
    report = headrace.save_async(tensors, tmp_path / "copy").result()
    assert where in report.device
    files.assert_same(
        safetensors.torch.load_file(tmp_path / "copy"), safetensors.torch.load_file(path)
    )


def test_metadata_comes_back_unchanged(path):
    metadata = {
        "format": "pt",
        "": "",
        "é\n\x00": '"headrace.digest":"00000000"',
        "headrace.x": "y",
    }
    headrace.torch.save_file(sample(), path, metadata)
    assert headrace.load(path, "cpu", verify=True).metadata == metadata
    with safetensors.safe_open(path, "pt") as file:
        carried = file.metadata()
    assert carried.items() > metadata.items()
    headrace.save({"other": torch.ones(3)}, path, metadata=carried)
    assert headrace.load(path, "cpu", verify=True).metadata == metadata
    headrace.save({}, path)
    assert headrace.safe_open(path, "pt", verify=True).metadata() is None


def test_a_sharded_overwrite_leaves_other_files_alone(tmp_path):
    others = {"config.json": b"{}", "model-00001-of-00001.safetensors": b"theirs"}
    for name, content in others.items():
        (tmp_path / name).write_bytes(content)
    headrace.save({"gone": torch.ones(5), "big": torch.ones(900)}, tmp_path, max_shard_size=100)
    tensors = {f"t{i}": torch.randn(250) for i in range(5)} | {"large": torch.randn(3000)}
    headrace.save(tensors, tmp_path, max_shard_size="2.5KB")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    shards = set(index["weight_map"].values())
    assert (len(shards), index["metadata"]["total_size"]) == (4, 17000)
    assert set(os.listdir(tmp_path)) == {*others, *shards, "model.safetensors.index.json"}
    assert all((tmp_path / name).read_bytes() == content for name, content in others.items())
    for name, shard in index["weight_map"].items():
        assert torch.equal(safetensors.torch.load_file(tmp_path / shard)[name], tensors[name])
    files.assert_same(headrace.load(tmp_path, "cpu", verify=True), tensors)


def test_shards_stay_while_any_index_names_them(tmp_path):
    headrace.save({"t": torch.zeros(5)}, tmp_path, max_shard_size=100)
    kept = (tmp_path / "model.safetensors.index.json").rename(tmp_path / "best.json")
    (tmp_path / "search.index.json").write_text("not JSON")
    headrace.save({"t": torch.ones(5)}, tmp_path, max_shard_size=100)
    assert [headrace.load(source, "cpu")["t"].sum() for source in (kept, tmp_path)] == [0, 5]


def test_a_model_that_another_loader_would_take_is_mentioned(path):
    headrace.save({"t": torch.ones(1)}, path.parent, max_shard_size=100)
    with pytest.warns(UserWarning, match="also holds model.safetensors.index.json,"):
        headrace.save({"t": torch.ones(2)}, path)
    (path.parent / "pytorch_model.bin").touch()
    with pytest.warns(UserWarning, match="also holds pytorch_model.bin,"):
        headrace.save({"t": torch.ones(3)}, f"{path}.hrpack", codec="ans")


def test_the_umask_decides_and_a_link_is_replaced_not_followed(path, tmp_path):
    blob = tmp_path / "blob"
    blob.write_bytes(b"shared")
    path.symlink_to(blob)
    before = os.umask(0o027)
    try:
        headrace.save({"t": torch.ones(1)}, path)
    finally:
        os.umask(before)
    assert (stat.S_IMODE(path.lstat().st_mode), blob.read_bytes()) == (0o640, b"shared")


def test_save_model_writes_what_the_reference_does(path, tmp_path, device):
    def build():
        model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9))
        model[1].weight = model[0].weight
        return model.to(device)

    model, fresh = build(), build()
    headrace.torch.save_model(model, path, {"a": "b"})
    safetensors.torch.save_model(model, tmp_path / "theirs", {"a": "b"})
    ours, theirs = (headrace.load(each, "cpu") for each in (path, tmp_path / "theirs"))
    assert ours.metadata == theirs.metadata
    files.assert_same(ours, theirs)
    safetensors.torch.load_model(fresh, path)
    files.assert_same(fresh.state_dict(), model.state_dict())


def freed():
    tensor = torch.ones(5)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "options", "text"),
    [
        (lambda: [torch.ones(1)], {}, "must be a dict"),
        (lambda: {1: torch.ones(1)}, {}, "must be a string"),
        (lambda: {"t": 1.5}, {}, "'t' cannot be saved: it is a float"),
        (lambda: {"t": torch.ones(1, device="meta")}, {}, "device meta"),
        (lambda: {"t": torch.ones(2).to_sparse()}, {}, "not a plain tensor"),
        (lambda: {"t": torch.ones(2, dtype=torch.complex128)}, {}, "no dtype"),
        (lambda: {"t": numpy.array(["a"])}, {}, "no dtype"),
        (lambda: {"t": freed()}, {}, "freed"),
        (dict, {"metadata": {"step": 1}}, "'step' must be a string"),
        (dict, {"max_shard_size": 5}, "at least one tensor"),
        (sample, {"max_shard_size": "5 bananas"}, "not a size"),
        (sample, {"max_shard_size": 0}, "positive"),
    ],
)
def test_bad_arguments_change_nothing(make, options, text, tmp_path):
    for save in (headrace.save, headrace.save_async):
        with pytest.raises(headrace.ArgumentError, match=text):
            save(make(), tmp_path / "out", **options)
    assert not os.listdir(tmp_path)


def test_bad_paths(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, text in (("absent/file", "No such file"), ("pipe", "not a regular"), (".", "folder")):
        with pytest.raises(headrace.StorageError, match=text):
            headrace.save(sample(), tmp_path / name)
    with pytest.raises(headrace.RouteError):
        headrace.save(sample(), tmp_path / "file", require="direct")
    assert os.listdir(tmp_path) == ["pipe"]


@pytest.mark.parametrize("budget", [None, 0, "1MiB"])
def test_what_is_saved_is_the_state_at_the_call(budget, path, device):
    engine = headrace.Engine(headrace.Options(snapshot_host_budget=budget))
    tensors = {f"t{i}": torch.zeros(100_000, device=device) for i in range(30)}
    pending = headrace.save_async(tensors | {"host": (host := numpy.zeros(9))}, path, engine=engine)
    host += 1
    for tensor in tensors.values():
        tensor += 1
    report = pending.result()
    assert sum(report.snapshot.values()) == report.bytes
    assert ("streamed" in report.snapshot) == (budget is not None)
    assert not any(each.any() for each in headrace.load(path, "cpu").values())


@pytest.mark.gpu
@pytest.mark.parametrize(("budget", "place"), [(0, "pinned"), ("1GiB", "gpu")])
def test_a_snapshot_takes_its_place_in_a_busy_stream(budget, place, path):
    engine = headrace.Engine(headrace.Options(snapshot_gpu_budget=budget))
    matrix = torch.zeros(4096, 4096, device="cuda")
    tensors = {"matrix": matrix, "view": matrix.t(), "step": torch.zeros(())}
    matrix += 0  # loading a kernel waits for the GPU, as making the snapshot's memory may
    headrace.save_async(tensors, path, engine=engine).result()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(2_000_000_000)
        matrix += 1
        pending = headrace.save_async(tensors, path, engine=engine)
        matrix += 1
        assert not stream.query()
    assert pending.result().snapshot == {place: 2 * matrix.nbytes, "host": 4}
    loaded = headrace.load(path, "cuda")
    assert all((loaded[name] == 1).all() for name in ("matrix", "view"))


# Each has a process of its own: once JAX has started, a thread of its own breaks captures.
CAPTURING = """
import sys, torch, headrace
engine = headrace.Engine(headrace.Options(snapshot_gpu_budget="1GiB"))
path, counter = sys.argv[1], torch.zeros(1, device="cuda")
{before}
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    counter += 1
    {during}
graph.replay()
print(counter.item())
"""


@pytest.mark.gpu
def test_a_graph_can_be_captured_while_a_save_goes_on(python, path):
    before = """
tensor = torch.ones(200 << 20, device="cuda")
pending = headrace.save_async({"t": tensor}, path, engine=engine)
"""
    assert python(CAPTURING.format(before=before, during="pending.result()"), path) == "1.0"


@pytest.mark.gpu
@pytest.mark.parametrize("codec", [None, "ans"])
def test_an_engine_can_be_dropped_while_a_graph_is_captured(codec, python, path):
    before = f"""
tensor = torch.ones(4 << 20, device="cuda")
headrace.save_async(dict(t=tensor), path, codec={codec!r}, engine=engine).result()
headrace.load(path, "cuda", engine=engine)
"""
    assert python(CAPTURING.format(before=before, during="del engine"), path) == "1.0"


def test_a_failure_is_raised_at_the_result_or_by_the_next_save(path, tmp_path):
    bad = tmp_path / "absent" / "file"
    with pytest.raises(FileNotFoundError, match="absent/file"):
        headrace.save_async(sample(), bad).result()
    headrace.save_async(sample(), bad)
    with pytest.raises(FileNotFoundError, match=r"earlier one failed.*absent/file"):
        headrace.save(sample(), path)
    assert headrace.save(sample(), path).bytes > 0


EXITING = """
import multiprocessing, os, sys, torch, headrace
def work():
    headrace.save_async({"t": torch.ones(8 << 20, device=sys.argv[3])}, sys.argv[1])
    headrace.save_async({"t": torch.ones(1)}, sys.argv[1] + "-absent/file")
if sys.argv[2] == "main":
    work()
else:
    multiprocessing.get_context("fork").Process(target=work).start()
"""


@pytest.mark.parametrize("process", ["main", "child"])
def test_at_exit_a_save_finishes_and_a_failure_is_printed(process, path, device):
    command = [sys.executable, "-c", EXITING, path, process, device]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == (1 if process == "main" else 0)
    assert done.stderr.count("absent/file: the save failed") == 1
    assert headrace.load(path, "cpu", verify=True)["t"].sum() == 8 << 20


def test_the_writer_needs_no_gil(python, path):
    script = """
import ctypes, os, sys, numpy, headrace
headrace.save_async({"t": numpy.ones(1 << 22)}, sys.argv[1])
wait = f"for i in $(seq 600); do test -e '{sys.argv[1]}' && exit; sleep 0.1; done; exit 1"
print(ctypes.PyDLL(None).system(wait.encode()))  # PyDLL keeps the GIL
"""
    assert python(script, path) == "0"


@pytest.mark.gpu
@pytest.mark.parametrize("save", [headrace.save, lambda *a: headrace.save_async(*a).result()])
def test_a_pinned_tensor_that_the_stream_is_filling_is_waited_for(save, path):
    tensors = {"gpu": torch.ones(1000, device="cuda"), "host": torch.zeros(1000, pin_memory=True)}
    save(tensors, path)
    torch.cuda._sleep(1_000_000_000)
    tensors["host"].copy_(tensors["gpu"], non_blocking=True)
    save(tensors, path)
    assert headrace.load(path, "cpu")["host"].all()


def test_save_model_keeps_the_tensor_that_an_expanded_view_comes_from(path):
    model = torch.nn.Module()
    model.register_buffer("b", torch.arange(4.0))
    model.register_buffer("a", model.b[:1].expand(4))
    headrace.torch.save_model(model, path)
    assert headrace.load(path, "cpu")["b"].tolist() == [0, 1, 2, 3]


HOLDING = """
import contextlib, glob, os, signal, sys, numpy, headrace
path, tensors = sys.argv[1], {"t": numpy.ones(50 << 20, numpy.uint8)}
def drafts(): return glob.glob(os.path.dirname(path) + "/.headrace-draft-*/*.part")
"""


def test_a_forked_child_keeps_neither_the_lock_nor_the_files(python, path):
    script = """
def held():
    names = map(os.path.realpath, glob.glob("/proc/self/fd/*"))
    return sum(name.endswith((".part", "/lock")) for name in names)
def bytes_written():
    with open(drafts()[0], "rb") as file:
        return any(os.pread(file.fileno(), 1, 1 << 20))
engine = headrace.Engine(headrace.Options(chunk_size="128KiB", queue_depth=1))
pending = headrace.save_async(tensors, path, engine=engine)
with contextlib.suppress(IndexError, OSError):  # on a fast drive it may have ended
    while not pending.done() and not (drafts() and bytes_written()): pass
if os.fork() == 0:
    os._exit(held())
print(os.wait()[1], pending.result().bytes)
"""
    assert python(HOLDING + script, path).split() == ["0", str(50 << 20)]


def test_a_signals_handler_cannot_wait_for_its_own_thread(python, path):
    script = """
def handle(*_):
    if drafts():
        headrace.save({}, path + ".other")
        headrace.save({}, path)
    else:  # a repeating timer would enter this handler again in the middle of `glob`
        signal.setitimer(signal.ITIMER_REAL, 0.001)
headrace.save(tensors, path)
signal.signal(signal.SIGALRM, handle)
signal.setitimer(signal.ITIMER_REAL, 0.001)
try:
    for _ in range(100):  # on a fast drive a save may end between two looks at the signals
        headrace.save(tensors, path)
except headrace.ArgumentError as error:
    print(error)
"""
    assert "in the middle of a save" in python(HOLDING + script, path)
    assert len(os.listdir(path.parent)) == 2


@pytest.mark.parametrize(("ranks", "place"), [(1, "host"), (10**9, "streamed")])
def test_the_default_snapshot_budget_is_split_among_the_nodes_ranks(
    ranks, place, path, monkeypatch
):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    pending = headrace.save_async({"t": torch.ones(1 << 18)}, path, engine=headrace.Engine())
    assert pending.result().snapshot == {place: 1 << 20}
