"""NumPy, JAX and CuPy, and PyTorch's streams and allocator."""

import contextlib
import types

import numpy
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from files import assert_same, write

import headrace
from headrace import _frameworks

PLAIN = {"f": ("F32", [7, 5]), "scalar": ("I8", []), "none": ("F16", [0, 3]), "b": ("BOOL", [3])}


def test_jax_takes_the_filled_memory(path, device):
    import jax

    write(path, PLAIN | {"half": ("BF16", [9]), "eight": ("F8_E4M3", [9])})
    loaded = headrace.load(path, device, framework="jax")
    for array in loaded.values():
        assert isinstance(array, jax.Array)
        assert array.device.platform == ("cpu" if device == "cpu" else "gpu")
    assert jax.jit(lambda tree: tree["f"].size)(loaded) == 35
    wanted = headrace.load(path, framework="np")
    assert_same({name: numpy.asarray(array) for name, array in loaded.items()}, wanted)
    with headrace.safe_open(path, "flax") as file:
        assert_same({"f": numpy.asarray(file.get_slice("f")[2, 1:])}, {"f": wanted["f"][2, 1:]})


def test_numpy_has_bfloat16_through_ml_dtypes(path):
    array = headrace.load(write(path, {"w": ("BF16", [9])}), framework="np")["w"]
    assert array.dtype.name == "bfloat16"
    assert array.tobytes() == path.read_bytes()[-18:]


@pytest.mark.parametrize(
    ("framework", "dtype", "shape"),
    [
        ("np", "F4", [2]),
        ("np", "U8", [1] * 100),
        ("pt", "F6_E2M3", [4]),
        ("pt", "F4", [2, 3]),
        ("pt", "U8", [0, 2**63]),
        ("jax", "I64", [2]),
    ],
)
def test_what_a_framework_cannot_hold_is_named_and_spares_the_rest(path, framework, dtype, shape):
    write(path, {f"t{i}": ("U8", [900]) for i in range(8)} | {"t5": (dtype, shape)})
    with pytest.raises(headrace.ArgumentError, match="'t5'"):
        headrace.load(path, "cpu", framework=framework)
    with headrace.safe_open(path, framework) as file:
        assert [file.get_tensor(f"t{i}").shape for i in range(5)] == [(900,)] * 5


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_a_tensor_with_no_memory_is_refused(path):
    write(path, {"w": ("F32", [5])})
    with torch._subclasses.FakeTensorMode(), pytest.raises(headrace.ArgumentError, match="'w'"):
        headrace.load(path, "cpu", dtype="float16")


@pytest.mark.parametrize("device", [None, "cuda", torch.device("cuda")])
def test_the_current_gpu_is_pytorchs(monkeypatch, device):
    """PyTorch can hold a current device that it has not yet told the CUDA runtime."""
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    adapter = _frameworks.named("pt")
    assert (adapter(device).ordinal, adapter(device).device) == (3, torch.device("cuda:3"))
    assert adapter("cuda:1").ordinal == 1


@pytest.mark.parametrize(("default", "wanted"), [(0, 2), (1, 5), (None, 2)])
def test_the_current_gpu_of_jax_is_its_default_or_else_its_first(monkeypatch, default, wanted):
    import jax

    gpus = [types.SimpleNamespace(local_hardware_id=ordinal) for ordinal in (2, 5)]
    usual = jax.devices("cpu")[0] if default is None else gpus[default]
    adapter = _frameworks.named("jax")
    monkeypatch.setattr(jax, "local_devices", lambda backend: gpus)
    monkeypatch.setattr(adapter, "usual_device", lambda _: usual)
    assert (adapter(None).ordinal, adapter("cuda").ordinal) == (wanted, wanted)


def test_autograd_notices_a_file_read_into_a_tensor_that_it_needs(path, device):
    path.write_bytes(bytes(16))
    weight = torch.ones(4, device=device, requires_grad=True)
    with torch.inference_mode():
        untracked = torch.ones(4, device=device)
    with headrace.open(path, "r+") as file:
        file.read(untracked).result()
        batch = torch.ones(4, device=device)
        loss = (weight * batch).sum()
        file.write(batch).result()
        loss.backward(retain_graph=True)
        file.read(batch).result()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.gpu
def test_cupy_loads_and_is_filled(path):
    import cupy

    wanted = safetensors.numpy.load_file(write(path, PLAIN))
    for stream in (None, cupy.cuda.Stream(non_blocking=True), torch.cuda.Stream()):
        loaded = headrace.load(path, framework="cupy", stream=stream)
        assert_same({name: array.get() for name, array in loaded.items()}, wanted)
    targets = {"f": cupy.zeros((5, 7), "float32").T, "b": torch.zeros(3, dtype=torch.bool).cuda()}
    headrace.load_into(targets, path, strict=False)
    assert_same({"f": targets["f"].get()}, {"f": wanted["f"]})
    assert targets["b"].tolist() == wanted["b"].tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["default", "current", "argument", "handle"])
def test_a_block_that_queued_kernels_still_write_is_filled_after_them(path, how):
    wanted = safetensors.torch.load_file(write(path, {"w": ("U8", [30 << 20])}))
    headrace.load(path)
    stream = torch.cuda.default_stream() if how == "default" else torch.cuda.Stream()
    with torch.cuda.stream(stream):
        block = torch.ones(30 << 20, dtype=torch.uint8, device="cuda")
        address = block.data_ptr()
        torch.cuda._sleep(500_000_000)
        block.fill_(7)
        del block
    with torch.cuda.stream(stream) if how == "current" else contextlib.nullcontext():
        loaded = headrace.load(
            path, stream={"argument": stream, "handle": stream.cuda_stream}.get(how)
        )
    assert loaded["w"].data_ptr() == address
    torch.cuda.synchronize()
    assert_same(loaded, wanted)


@pytest.mark.gpu
def test_tensors_are_pytorchs_and_are_freed_one_by_one(path):
    write(path, {"a": ("U8", [1 << 20]), "b": ("U8", [1 << 20])})
    before = torch.cuda.memory_allocated()
    loaded = headrace.load(path)
    assert torch.cuda.memory_allocated() - before == 2 << 20
    del loaded["a"]
    assert torch.cuda.memory_allocated() - before == 1 << 20


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("setting", "most_segments"),
    [
        ("", 6),
        ("max_split_size_mb:32", 40),
        ("expandable_segments:True", 40),
        ("backend:cudaMallocAsync", 40),
    ],
)
def test_large_tensors_share_segments_and_waste_none(
    python, path, monkeypatch, setting, most_segments
):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", setting)
    script = """
import sys, torch, headrace
wanted = {f"w{i}": torch.full(((16 << 20) - 3,), i, dtype=torch.uint8) for i in range(40)}
headrace.save(wanted, sys.argv[1])
for _ in range(2):
    loaded = None
    loaded = headrace.load(sys.argv[1])
    assert all(torch.equal(loaded[name].cpu(), wanted[name]) for name in wanted)
print(torch.cuda.memory_stats()["segment.all.allocated"], torch.cuda.max_memory_reserved())
"""
    segments, reserved = map(int, python(script, path).split())
    assert segments <= most_segments
    assert reserved <= 41 * (16 << 20)


@pytest.mark.gpu
def test_pytorchs_own_limit_is_a_memory_error(path):
    write(path, {"w": ("U8", [200 << 20])})
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-4)
    try:
        with pytest.raises(headrace.OutOfMemoryError, match="needed"):
            headrace.load(path)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
