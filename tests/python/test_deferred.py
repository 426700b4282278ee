"""The tensors that vLLM's plug-in hands out, which read only what is copied from them."""

import contextlib
import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import headrace
from headrace import _native
from headrace._arguments import paths_of
from headrace._deferred.reader import DeferredReader
from headrace._slices import from_native, layer_order

MIB = 1 << 20


class Opened:
    """A model's deferred tensors, with counts of what the engine was asked to read."""

    def __init__(self, source, budget=16 * MIB, is_remote=False):
        self.model = _native.ModelReader(paths_of(source), _native.Request())
        self.reads, self.started_bytes, self.peak = [], 0, 0
        stored = from_native(self.model.select(_native.Request()))
        stored.sort(key=lambda each: layer_order(each.name))
        self.reader = DeferredReader(self, stored, budget, is_remote=is_remote)
        self.tensors = {each.name: self.reader.tensor(at) for at, each in enumerate(stored)}

    def start_into(self, slices, views, request, buffer):
        self.reads.append(slices[0])
        self.started_bytes += buffer.nbytes
        held = sum(each.nbytes for each, _ in self.reader._started.values())
        self.peak = max(self.peak, held + buffer.nbytes)
        return self.model.start_into(slices, views, request, buffer)

    def names_read(self):
        return {name for name, _, _ in self.reads}


@pytest.fixture(scope="module")
def cube(tmp_path_factory):
    path = tmp_path_factory.mktemp("cube") / "model.safetensors"
    headrace.save({"t": (whole := torch.arange(6 * 8 * 4, dtype=torch.int16).view(6, 8, 4))}, path)
    return path, whole


VIEWS = [
    lambda t: t[1:],
    lambda t: t[..., 1::2],
    lambda t: t[-1],
    lambda t: t[None],
    lambda t: t.transpose(0, -1),
    lambda t: t.chunk(2, t.ndim // 2)[-1],
    lambda t: t.view(-1),
    lambda t: t.reshape(2, -1),
    lambda t: t.unflatten(-1, (2, -1)),
    lambda t: t.view(torch.uint8),
    lambda t: t.view(torch.int32),
    lambda t: t.expand(2, *t.shape),
    lambda t: t.diagonal(),
    lambda t: t.unfold(0, 2, 1),
    lambda t: t.contiguous(),
    lambda t: t.data,
]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@given(st.lists(st.sampled_from(VIEWS), max_size=5), st.sampled_from([6, 40, MIB]), st.booleans())
def test_a_copy_of_any_view_has_its_values(cube, device, mode, views, part_bytes, is_remote):
    path, wanted = cube
    opened = Opened(path, is_remote=is_remote)
    opened.reader._part_bytes, tensor = part_bytes, opened.tensors["t"]
    with mode():
        for view in views:
            try:
                wanted = view(wanted)
            except (RuntimeError, IndexError):
                continue
            tensor = view(tensor)
        assert torch.equal(torch.empty_like(wanted, device=device).copy_(tensor).cpu(), wanted)


def changed_through_a_view(tensor):
    row = tensor[1]
    tensor[:, 0].mul_(2)
    tensor.t_()
    return torch.zeros(3).copy_(row) + torch.zeros(3, 2).copy_(tensor)[:, 0]


def set_as_items(tensor):
    target = torch.zeros(2, 3)
    target[0], target[1, 1] = tensor[1], tensor[0, 2]
    return target


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "use",
    [
        lambda t: t + 1,
        lambda t: torch.cat([t, t[:1]]),
        lambda t: t[[1, 0]],
        lambda t: t[:, 1:].to(torch.float16),
        lambda t: t.t().reshape(-1),
        lambda t: t[1, 1].item(),
        lambda t: t[1].tolist(),
        lambda t: t.numpy(),
        lambda t: torch.from_dlpack(t),
        lambda t: torch.nn.Parameter(t, requires_grad=False),
        lambda t: torch.empty(0).set_(t.untyped_storage()),
        lambda t: torch.nn.Parameter(torch.zeros(2, 3)).copy_(t[0]),
        lambda t: t[0].copy_(t[1]),
        lambda t: pickle.loads(pickle.dumps(t[1])),
        copy.deepcopy,
        changed_through_a_view,
        set_as_items,
    ],
)
def test_every_other_use_sees_the_stored_values(path, mode, use):
    headrace.save({"t": (whole := torch.rand(2, 3))}, path)
    with mode():
        got, wanted = use(Opened(path).tensors["t"]), use(whole.clone())
        assert torch.equal(torch.as_tensor(got), torch.as_tensor(wanted))


def test_code_that_evades_the_dispatcher_gets_no_unread_memory(cube):
    evader = torch.zeros(1, dtype=torch.int16)
    evader.data = Opened(cube[0]).tensors["t"]
    with pytest.raises(RuntimeError, match="data"):
        evader.flatten()[0].item()


def test_views_and_copies_to_meta_read_nothing(cube):
    opened = Opened(cube[0])
    view = opened.tensors["t"][1:, 2:4]
    torch.empty(view.shape, device="meta").copy_(view)
    assert (view.device.type, view.dtype, opened.reads) == ("cpu", torch.int16, [])


def test_pairs_of_four_bits_and_a_scalar(path, device):
    pairs = torch.randint(256, (4, 6), dtype=torch.uint8)
    headrace.save({"pairs": pairs.view(torch.float4_e2m1fn_x2), "one": torch.tensor(3.0)}, path)
    tensors = Opened(path).tensors
    assert torch.equal(
        tensors["pairs"].view(torch.uint8)[1:, 3:].to(device, copy=True).cpu(), pairs[1:, 3:]
    )
    assert tensors["one"].to(device, copy=True) == 3


@pytest.fixture(scope="module", params=[None, "ans"])
def layers(request, tmp_path_factory):
    shapes = {"embed": (20_000, 1024)}
    for layer in range(12):
        shapes |= {f"layers.{layer}.up": (512, 1024), f"layers.{layer}.down": (1024, 512)}
        shapes |= {f"layers.{layer}.experts.{each}.w": (64, 1024) for each in range(8)}
    whole = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    path = tmp_path_factory.mktemp("layers") / "model"
    headrace.save(whole, path, codec=request.param)
    return path, whole


def share_of(kind, name, tensor):
    """What the second of four ranks takes, or None."""
    words = name.split(".")
    if kind == "pipeline":
        return tensor if name == "embed" or 3 <= int(words[1]) < 9 else None
    if kind == "experts" and "experts" in name:
        return tensor if int(words[3]) // 2 == 1 else None
    if kind == "erratic" and name != "embed":
        return tensor.chunk(4)[random.Random(name).randrange(4)]
    return tensor.chunk(4, int("down" in name))[1]


@pytest.mark.parametrize("kind", ["tensor", "experts", "pipeline", "erratic", "shuffled"])
def test_a_rank_reads_little_more_than_its_share_in_bounded_memory(layers, device, kind):
    path, whole = layers
    opened, used, early, late = Opened(path, 4 * MIB), 0, 0, 0
    names = list(opened.tensors)
    if kind == "shuffled":
        random.Random(0).shuffle(names)
    for name in names:
        if (share := share_of(kind, name, opened.tensors[name])) is None:
            continue
        is_early = name in opened.names_read()
        early, late, used = early + is_early, late + (not is_early), used + share.nbytes
        target = torch.empty(share.shape, dtype=share.dtype, device=device).copy_(share)
        assert torch.equal(target.cpu(), share_of(kind, name, whole[name]))
    assert used <= opened.started_bytes <= used * 9 / 8
    assert opened.peak <= 4 * MIB < whole["embed"].nbytes / 4
    if kind not in ("erratic", "shuffled"):
        assert late <= 5 < early, "only the first tensor of each kind waits for its read"


@pytest.mark.gpu
def test_a_gpu_holds_only_the_budget_and_gets_no_columns_of_others(path):
    whole = torch.randint(100, (16384, 16384), dtype=torch.int16)
    headrace.save({"t": whole}, path)
    for dim in (0, 1):
        opened, wanted = Opened(path, 64 * MIB), whole.chunk(2, dim)[1]
        target = torch.empty(wanted.shape, dtype=torch.int16, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        target.copy_(opened.tensors["t"].chunk(2, dim)[1])
        extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        assert 0 < extra <= 64 * MIB if dim == 0 else extra == 0
        assert torch.equal(target.cpu(), wanted)


def test_threads_may_copy_at_once(layers, device):
    path, whole = layers
    tensors = Opened(path).tensors
    with ThreadPoolExecutor(4) as pool:
        copies = pool.map(lambda name: tensors[name].to(device, copy=True), tensors)
    assert all(
        torch.equal(got.cpu(), whole[name]) for name, got in zip(tensors, copies, strict=True)
    )


def test_damage_is_raised_by_the_copy_that_needs_the_bytes(path, device):
    whole = {f"layers.{layer}.w": torch.full((1000,), float(layer)) for layer in range(40)}
    headrace.save(whole, path)
    stored = bytearray(path.read_bytes())
    stored[stored.index(whole["layers.30.w"].numpy().tobytes())] ^= 1
    path.write_bytes(stored)
    for name, tensor in Opened(path).tensors.items():
        damaged = pytest.raises(headrace.ChecksumError, match=name)
        with damaged if name == "layers.30.w" else contextlib.nullcontext():
            assert torch.equal(tensor.to(device, copy=True).cpu(), whole[name])


def test_columns_of_a_url_take_few_requests(web, device):
    whole, requests = torch.randn(64, 32768), []
    headrace.save({"t": whole}, web.folder / "model.safetensors")
    tensor = Opened(f"{web.url}/model.safetensors", 256 * MIB, is_remote=True).tensors["t"]
    web.script = requests.append
    assert torch.equal(tensor[:, :1024].to(device, copy=True).cpu(), whole[:, :1024])
    assert 0 < len(requests) < 16
