"""Copies between the host and a GPU under headrace.enable(), beside PyTorch's own."""

import copy
import pickle
import threading

import pytest
import torch
from hooks import enabled, like_stock
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

GPU = "cuda:0"
SHAPE = (5, 13, 331, 229)
BYTES = 4 * 5 * 13 * 331 * 229


def large(device="cpu", seed=0):
    return torch.randn(SHAPE, generator=torch.Generator().manual_seed(seed)).to(device)


def fill(target, source, **options):
    version = target._version
    assert target.copy_(source, **options) is target
    return target, target._version - version


class Subclass(torch.Tensor):
    pass


def with_nan():
    tensor = large()
    tensor.view(torch.int32)[1, 2, 3, :2] = torch.tensor([0x7FA12345, -1], dtype=torch.int32)
    return tensor


def in_inference_mode():
    with torch.inference_mode():
        return large().to(GPU)


def without_grad(work):
    with torch.no_grad():
        return work()


def extremes():
    """Every float32 whose low half is one of a few patterns near a tie, but for NaN."""
    high = torch.arange(1 << 16, dtype=torch.int64)[:, None] << 16
    low = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF] * 4)
    values = (high | low).to(torch.int32).view(torch.float32)
    return values.nan_to_num(0, float("inf"), float("-inf"))


SERVED = {
    "to": lambda _: large().to(GPU),
    "to a number": lambda _: large().to(0),
    "to keywords": lambda _: large().to(device="cuda", dtype=None, non_blocking=True, copy=True),
    "to another": lambda on_gpu: large().to(on_gpu),
    "cuda": lambda _: large().cuda(),
    "cuda keywords": lambda _: large().cuda(0, non_blocking=True),
    "cpu": lambda on_gpu: on_gpu.cpu(),
    "to cpu": lambda on_gpu: on_gpu.permute(2, 0, 3, 1).to("cpu"),
    "channels last": lambda _: large().contiguous(memory_format=torch.channels_last).to(GPU),
    "an odd offset": lambda _: large().view(torch.uint8).flatten()[3:].to(GPU),
    "complex": lambda _: large().to(torch.complex128).to(GPU),
    "narrower": lambda _: extremes().to(GPU, torch.bfloat16),
    "half": lambda _: extremes().to(GPU, torch.float16),
    "wider": lambda _: extremes().half().to(GPU, torch.float32),
    "bfloat16 to half": lambda _: extremes().bfloat16().to(GPU, torch.float16),
    "copy in": lambda on_gpu: fill(torch.zeros_like(on_gpu), large(seed=1)),
    "copy out": lambda on_gpu: fill(torch.zeros(SHAPE), on_gpu, non_blocking=True),
    "copy to a view": lambda on_gpu: fill(torch.zeros_like(on_gpu)[1:4], large()[2:])[0]._base,
    "copy converting": lambda on_gpu: fill(torch.zeros_like(on_gpu), large().bfloat16()),
    "inference": lambda _: in_inference_mode(),
    "no grad": lambda _: without_grad(lambda: torch.nn.Parameter(large()).to(GPU)),
}
LEFT = {
    "pinned": lambda _: large().pin_memory().to(GPU),
    "pinned result": lambda on_gpu: (on_gpu.to("cpu", non_blocking=True), torch.cuda.synchronize()),
    "small": lambda on_gpu: on_gpu[:1].cpu(),
    "autograd": lambda _: large().requires_grad_().to(GPU),
    "autograd leaf": lambda on_gpu: on_gpu.clone().requires_grad_().copy_(large()),
    "layout gaps": lambda _: large()[..., ::2].to(GPU),
    "layout changed": lambda _: large().to(GPU, memory_format=torch.channels_last),
    "layout broadcast": lambda on_gpu: fill(torch.zeros_like(on_gpu), large()[0]),
    "layout mismatch": lambda on_gpu: fill(torch.zeros_like(on_gpu), large().flatten()),
    "layout expanded": lambda on_gpu: fill(on_gpu[:1].expand(SHAPE), large()),
    "conversion integer": lambda _: large().to(GPU, torch.int8),
    "conversion out": lambda on_gpu: on_gpu.to("cpu", torch.float16),
    "conversion NaN": lambda _: with_nan().to(GPU, torch.float16),
    "tensor_type subclass": lambda _: large().as_subclass(Subclass).to(GPU),
    "tensor_type conjugate": lambda _: large().to(torch.complex64).conj().to(GPU),
    "traced vmap": lambda _: torch.vmap(lambda each: each.to(GPU))(large()),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", SERVED)
def test_a_served_copy_is_pytorchs(name):
    on_gpu = large(GPU)
    counts = like_stock(lambda: SERVED[name](on_gpu))
    assert not counts.raised
    assert counts.served["copies"] >= BYTES // 4
    assert counts.routes == {"cached": counts.served["copies"]}


@pytest.mark.gpu
@pytest.mark.parametrize("name", LEFT)
def test_any_other_copy_is_left_to_pytorch_and_counted(name):
    on_gpu = large(GPU)
    assert like_stock(lambda: LEFT[name](on_gpu)).unserved_calls == {name.split()[0]: 1}


def test_bad_arguments_raise_pytorchs_errors(device):
    tensor = large(device)
    for work in (
        lambda: tensor.to("abacus"),
        lambda: tensor.to("cuda:99"),
        lambda: tensor.to(device, copy=1.5),
        lambda: tensor.to(device, unknown=1),
        lambda: tensor.cuda("cpu"),
        lambda: tensor.cuda(0, False, 3),
        lambda: tensor.cpu(3),
        lambda: tensor.copy_(),
        lambda: tensor.copy_("text"),
        lambda: tensor.copy_(large(), non_blocking="yes"),
    ):
        assert like_stock(work).raised


@pytest.mark.gpu
def test_modules_move_and_load_their_state():
    def work():
        torch.manual_seed(0)
        module = torch.nn.Linear(2048, 2048).to(GPU)
        module.load_state_dict(torch.nn.Linear(2048, 2048).state_dict())
        return module.cpu().state_dict()

    assert like_stock(work).served == {"copies": 3 << 24}


@pytest.mark.gpu
@pytest.mark.parametrize("size", [BYTES, 200 << 20])
def test_a_copy_follows_the_work_on_the_current_stream(size):
    source = torch.full((size,), 2, dtype=torch.uint8)
    with enabled() as counts, torch.cuda.stream(torch.cuda.Stream()):
        target = torch.empty_like(source, device=GPU)
        torch.cuda._sleep(10**8)
        target.fill_(1)
        target.copy_(source)
        torch.cuda._sleep(10**8)
        target.add_(1)
        result = target.cpu()
    assert result.min() == result.max() == 3
    assert counts.served == {"copies": 2 * size}


@pytest.mark.gpu
def test_threads_copy_at_once():
    def work(seed):
        source = large(seed=seed).repeat(seed + 1, 1, 1, 1)
        results.append(all(torch.equal(source.to(GPU).cpu(), source) for _ in range(5)))

    results, threads = [], [threading.Thread(target=work, args=[seed]) for seed in range(6)]
    with enabled():
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert results == [True] * 6


@pytest.mark.gpu
def test_a_cuda_graph_captures_the_copy():
    source, target, graph = large().pin_memory(), large(GPU), torch.cuda.CUDAGraph()
    with enabled() as counts, torch.cuda.graph(graph):
        target.copy_(source, non_blocking=True)
    source.fill_(4)
    graph.replay()
    assert target.min() == target.max() == 4
    assert counts.unserved_calls == {"traced": 1}


def test_torch_compile_sees_only_the_program(device):
    def whole(tensor):
        return tensor.to(device, torch.float16).cpu() + 1

    @torch.compiler.disable(recursive=False)
    def eager(tensor):
        return tensor.to(device, torch.float16)

    def backend(graph, inputs):
        graphs.append([node.target for node in graph.graph.nodes if "call" in node.op])
        return graph

    def work():
        torch.compiler.reset()
        graphs.clear()
        broken = torch.compile(lambda tensor: eager(tensor + 1) * 2, backend=backend)
        results = torch.compile(whole, backend=backend, fullgraph=True)(large()), broken(large())
        return results, [list(map(str, graph)) for graph in graphs]

    graphs = []
    assert not like_stock(work).raised
    assert len(graphs) == 3


@pytest.mark.parametrize("kind", [TorchFunctionMode, TorchDispatchMode])
def test_modes_see_the_same_calls(device, kind):
    class Recording(kind):
        def record(self, function, types, arguments=(), keywords=None):
            seen.append(function)
            return function(*arguments, **(keywords or {}))

    def work():
        seen.clear()
        with Recording():
            moved = tensor.to(device, torch.float16)
        return moved, list(seen)

    hook = "__torch_function__" if kind is TorchFunctionMode else "__torch_dispatch__"
    setattr(Recording, hook, Recording.record)
    seen, tensor = [], large()
    assert not like_stock(work).raised
    assert len(seen) == 1


def test_the_methods_stay_what_they_were(device):
    methods = [torch.Tensor.to, torch.Tensor.cuda, torch.Tensor.cpu, torch.Tensor.copy_]
    with enabled():
        assert methods == [getattr(torch.Tensor, method.__name__) for method in methods]
        assert pickle.loads(pickle.dumps(methods)) == methods
        lazy = torch.nn.LazyLinear(3).to(device)
        assert lazy(torch.ones(2, device=device)).shape == (3,)
        tensor = large(device)
        assert torch.equal(pickle.loads(pickle.dumps(tensor)), copy.deepcopy(tensor))
        bound = tensor.cpu
    assert torch.equal(bound(), large())
