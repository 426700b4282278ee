"""Measures the codec `ans` on a GPU beside plain files, and prints Markdown tables.

Loads in fresh processes are among the cases of `python -m benchmarks`.
"""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import headrace

from . import ceilings, page_cache
from .models import Model
from .saving.bench import Bench, timed
from .tables import table
from .trial import take_turns

State = dict[str, torch.Tensor]
CODECS = {"plain": None, "packed": "ans"}
_SHAPE = (4096, 8192)


def weights(dtype: torch.dtype, size: int) -> State:
    """From N(0, 0.02). FP8 is scaled to its range, as quantizers do."""
    scale = 80 if dtype == torch.float8_e4m3fn else 0.02
    count = size // (_SHAPE[0] * _SHAPE[1] * dtype.itemsize)
    return {f"{i}": (torch.randn(_SHAPE, device="cuda") * scale).to(dtype) for i in range(count)}


def adam_state(size: int) -> State:
    """Both FP32 moments of a transformer, after 20 steps on noise."""
    layer = torch.nn.TransformerEncoderLayer(1024, 16, 4096, device="cuda", batch_first=True)
    layers = size // (2 * sum(each.nbytes for each in layer.parameters()))
    model = torch.nn.TransformerEncoder(layer, layers)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for _ in range(20):
        inputs = torch.randn(4, 128, 1024, device="cuda")
        (model(inputs) - inputs.roll(1, 1)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    moments = [each[key] for each in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
    return {f"{i}": moment for i, moment in enumerate(moments)}


def token_ids(size: int) -> State:
    """From a vocabulary of 128,000, by Zipf's law."""
    return {"ids": (128_000 ** torch.rand(size // 4, device="cuda")).int()}


KINDS: dict[str, Callable[[int], State]] = {
    "BF16": functools.partial(weights, torch.bfloat16),
    "F16": functools.partial(weights, torch.float16),
    "F32": functools.partial(weights, torch.float32),
    "F8_E4M3": functools.partial(weights, torch.float8_e4m3fn),
    "Adam state": adam_state,
    "token ids, I32": token_ids,
}


def stall(state: State, path: Path, codec: str | None) -> tuple[float, headrace.Report]:
    saves = []
    seconds = timed(lambda: saves.append(headrace.save_async(state, path, codec=codec)))
    return seconds, saves[0].result()


def by_kind(name: str, state: State, in_memory: Path, repeats: int) -> list[object]:
    targets = {key: torch.empty_like(each) for key, each in state.items()}
    size = sum(each.nbytes for each in state.values())

    def load(form: str) -> float:
        for each in targets.values():
            each.view(torch.uint8).zero_()
        seconds = timed(lambda: headrace.load_into(targets, in_memory / form))
        for key, each in state.items():
            if not torch.equal(each.view(torch.uint8), targets[key].view(torch.uint8)):
                raise ValueError("the tensors came back wrong")
        return size / seconds / 1e9

    def snapshot(form: str) -> float:
        return size / stall(state, in_memory / form, CODECS[form])[0] / 1e9

    trials = {
        f"{name}, {job.__name__}, {form}": functools.partial(job, form)
        for job in (load, snapshot)
        for form in CODECS
    }
    for form in CODECS:  # pins the snapshot's memory, and starts the decoder
        snapshot(form)
        load(form)
    rates = [f"{statistics.median(each):.1f}" for each in take_turns(trials, repeats).values()]
    return [name, f"{(in_memory / 'packed').stat().st_size / size:.3f}", *rates]


def saves(bench: Bench) -> str:
    costs: dict[str, list[float]] = {form: [] for form in CODECS}

    def save(form: str) -> float:
        with bench.scratch() as folder:
            cpu = time.process_time()
            seconds = timed(lambda: headrace.save(bench.state, folder / "m", codec=CODECS[form]))
            costs[form].append((time.process_time() - cpu) / bench.bytes * 1e9)
        return bench.bytes / seconds / 1e9

    def disk() -> float:
        with bench.scratch() as folder:
            size, seconds = ceilings.disk_write(folder / "raw", bench.bytes // 2)
        return size / seconds / 1e9

    rates = bench.medians({"disk": disk} | {form: functools.partial(save, form) for form in CODECS})
    rows = [
        [
            form,
            f"{rate:.2f}",
            f"{rate / rates['plain']:.2f}",
            f"{statistics.median(costs[form]):.3f}" if form in costs else "",
        ]
        for form, rate in rates.items()
    ]
    return table(["durable save", "GB/s", "of plain", "CPU s/GB"], rows)


def cold_loads(bench: Bench) -> str:
    def load(path: Path) -> float:
        page_cache.drop([str(path)])
        loaded: State = {}
        seconds = timed(lambda: loaded.update(headrace.load(path, "cuda")))
        bench.check(loaded)
        return bench.bytes / seconds / 1e9

    with bench.scratch() as folder:
        for form, codec in CODECS.items():
            headrace.save(bench.state, folder / form, codec=codec)
        rates = bench.medians({form: functools.partial(load, folder / form) for form in CODECS})
    rows = [[form, f"{rate:.2f}", f"{rate / rates['plain']:.2f}"] for form, rate in rates.items()]
    return table(["cold load", "GB/s", "of plain"], rows)


def stalls(bench: Bench, in_memory: Path) -> str:
    held = {"bare copy": bench.bytes}

    def snapshot(form: str) -> float:
        seconds, report = stall(bench.state, in_memory / "m", CODECS[form])
        held[form] = sum(report.snapshot.values())
        return seconds

    pinned = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)
    source = pinned.cuda()

    def bare() -> float:
        seconds = timed(lambda: [pinned.copy_(source, non_blocking=True) for _ in range(8)])
        return seconds * bench.bytes / (8 * len(pinned))

    snapshot("plain")  # pins the memory
    times = bench.medians(
        {"bare copy": bare} | {form: functools.partial(snapshot, form) for form in CODECS}
    )
    rows = [
        [
            form,
            f"{seconds * 1e3:.0f}",
            f"{seconds / times['bare copy']:.2f}",
            f"{held[form] / bench.bytes:.3f}",
        ]
        for form, seconds in times.items()
    ]
    return table(["stall", "ms", "of the bare copy", "memory, of the tensors"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_codec", description=__doc__)
    parts = ["kinds", "stalls", "saves", "cold"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--folder", type=Path, default="/var/tmp", help="on a drive")
    parser.add_argument("--layers", type=int, default=16, help="of half a GB each")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    moved, seconds = ceilings.link(Model([], 0, {}))
    print(f"{torch.cuda.get_device_name()}, link {moved / seconds / 1e9:.1f} GB/s", end="\n\n")
    bench = Bench(arguments.folder, arguments.layers, arguments.repeats, has_peers=False)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as in_memory:
        if "kinds" in arguments.parts:
            rows = [
                by_kind(name, make(bench.bytes // 4), Path(in_memory), arguments.repeats)
                for name, make in KINDS.items()
            ]
            columns = [f"{job}, {form}" for job in ("load", "snapshot") for form in CODECS]
            print(table(["GB/s", "packed size", *columns], rows), end="\n\n")
        if "stalls" in arguments.parts:
            print(stalls(bench, Path(in_memory)), end="\n\n")
    if "saves" in arguments.parts:
        print(saves(bench), end="\n\n")
    if "cold" in arguments.parts:
        print(cold_loads(bench))


if __name__ == "__main__":
    main()
