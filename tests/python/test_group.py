"""Loads that ranks share, and loads onto several devices."""

import collections
import datetime
import itertools
import os
import pathlib
import signal
import subprocess
import sys
import threading

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from files import assert_same, write
from hypothesis import given
from hypothesis import strategies as st
from training_ranks import launch

import headrace
from benchmarks.servers.process import free_port
from headrace._group import plan
from headrace._group.collectives import Collectives
from headrace._slices import TensorSlice


def generated():
    random = torch.Generator().manual_seed(0)
    shapes = {"embed": (9001, 1024), "scale": (), "nothing": (0, 4)}
    for layer in range(4):
        parts = {"up": (3001, 1024), "down": (1024, 3001), "norm": (1024,)}
        shapes |= {f"layers.{layer}.{part}": shape for part, shape in parts.items()}
    tensors = {
        name: torch.randn(shape, generator=random).bfloat16() for name, shape in shapes.items()
    }
    return tensors | {"steps": torch.arange(7), "mask": torch.tensor([True, False, True])}


@pytest.mark.parametrize(
    ("where", "backend"),
    [
        ("cpu", "gloo"),
        *(
            pytest.param("cuda:0", backend, marks=pytest.mark.gpu)
            for backend in ("gloo", "nccl", "cpu:gloo,cuda:nccl")
        ),
    ],
)
def test_ranks_under_torchrun(web, world, where, backend):
    folder, tensors, metadata = web.folder, generated(), {"format": "pt"}
    safetensors.torch.save_file(tensors, folder / "plain", metadata)
    other = tensors | {"layers.1.norm": -tensors["layers.1.norm"]}
    safetensors.torch.save_file(other, folder / "other", metadata)
    headrace.save(tensors, folder / "checked", metadata=metadata)
    headrace.save(tensors, folder / "packed", metadata=metadata, codec="ans")
    damaged = bytearray((folder / "checked").read_bytes())
    damaged[-5_000_000] ^= 1
    (folder / "damaged").write_bytes(damaged)
    for name in ("refuses", "stalls"):
        (folder / name).symlink_to("checked")
    over = threading.Event()

    def misbehave(handler):
        begin, end = map(int, handler.headers["Range"].removeprefix("bytes=").split("-"))
        if begin > 0 and end - begin > 500_000:
            handler.answer(403) if handler.path == "/refuses" else over.wait(200)
            return True
        return False

    web.script = misbehave
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={world}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command += [pathlib.Path(__file__).with_name("group_ranks.py"), folder, where, backend]
    variables = os.environ | {"TESTS_SERVER": web.url}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=400)
    over.set()
    assert done.returncode == 0, done.stderr
    for rank in range(world):
        assert len((folder / f"passed-{rank}").read_text().split()) == 8


def lose_a_rank_while_loading(folder, device):
    group = dist.new_group(timeout=datetime.timedelta(seconds=20))
    plan.ROUND_BYTES, plan.MIN_TASK_BYTES = 1 << 20, 1 << 18
    headrace.load(folder / "model", device, group=group)
    (folder / f"loaded-{dist.get_rank()}").touch()
    exchange, calls = Collectives.exchange, itertools.count()

    def die_in_the_second(*arguments):
        if next(calls) and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        exchange(*arguments)

    Collectives.exchange = die_in_the_second
    with pytest.raises(headrace.Error, match="the group broke off"):
        headrace.load(folder / "model", device, group=group)
    os._exit(0)


def test_no_rank_hangs_or_succeeds_when_one_is_killed(world, device, tmp_path):
    headrace.save({"t": torch.randn(4096, 1024)}, tmp_path / "model")
    statuses = launch(lose_a_rank_while_loading, world, tmp_path, device, device=device)
    assert len(list(tmp_path.glob("loaded-*"))) == world
    assert statuses.pop(1) == -signal.SIGKILL
    # By default, PyTorch's watchdog aborts a process whose NCCL call has failed or timed out.
    assert set(statuses) <= ({0} if device == "cpu" else {0, -signal.SIGABRT})


def axes(size):
    return st.builds(
        lambda a, b, step: range(min(a, b), max(a, b), step),
        *[st.integers(0, size)] * 2,
        st.sampled_from([1, 1, 2, 3]),
    ) | st.just(range(size))


@given(st.lists(st.tuples(axes(12), axes(5)), min_size=1, max_size=6), st.integers(1, 80))
def test_a_plan_reads_each_element_once_and_gives_each_rank_its_own(boxes, round_bytes):
    stored = torch.arange(60).view(12, 5)
    whole, read = (range(12), range(5)), collections.Counter()
    got = [torch.full(tuple(map(len, box)), -1) for box in boxes]
    for tasks in plan.rounds([[TensorSlice("t", "U8", box)] for box in boxes], ["t"], round_bytes):
        for tensor_slice, receivers, reader in tasks:
            buffer = stored[plan.index_within(tensor_slice.box, whole)]
            read.update(buffer.flatten().tolist())
            assert reader in itertools.chain(*receivers.values())
            for box, ranks in receivers.items():
                for rank in ranks:
                    got[rank][plan.index_within(box, boxes[rank])] = buffer[
                        plan.index_within(box, tensor_slice.box)
                    ]
    assert set(read.values()) <= {1}
    for box, tensor in zip(boxes, got, strict=True):
        assert tensor.tolist() == [[5 * row + column for column in box[1]] for row in box[0]]


def test_a_plan_keeps_every_rank_reading_and_bounds_what_each_sends():
    def rows(name, count):
        return TensorSlice(name, "U8", (range(count), range(1 << 20)))

    layers = [f"layer {rank}" for rank in range(16)]
    wants = [
        [rows(name, 600 + 400 * bool(rank)), rows("head", 500)] for rank, name in enumerate(layers)
    ]
    rounds = list(plan.rounds(wants, [*layers, "head"]))
    assert {each.reader for each in rounds[0]} == set(range(16))
    for tasks in rounds:
        read, sent = collections.Counter(), collections.Counter()
        for each in tasks:
            read[each.reader] += each.tensor_slice.bytes
            sent[each.reader] += 15 * each.tensor_slice.bytes * (not each.is_private)
        assert max(*read.values(), *sent.values()) <= plan.ROUND_BYTES


def test_a_map_of_devices(path, device):
    specs = {
        "a.1.w": ("F32", [9, 9]),
        "a.10.w": ("F16", [3]),
        "a.1.b": ("F4", [4]),
        "z": ("I8", []),
    }
    whole = headrace.load(write(path, specs, {"k": "v"}), "cpu")
    loaded = headrace.load(path, {"": "cpu", "a.1": device, "a.*.b": "cpu", "z": device})
    places = {"a.1.b": "cpu", "a.1.w": device, "a.10.w": "cpu", "z": device}
    assert {name: str(each.device) for name, each in loaded.items()} == places
    assert_same({name: each.cpu() for name, each in loaded.items()}, whole)
    assert loaded.report.device == ",".join(sorted({"cpu", device}))
    assert (loaded.metadata, loaded.report.bytes) == ({"k": "v"}, whole.report.bytes)
    with pytest.raises(headrace.ArgumentError, match="gives tensor 'z' no device"):
        headrace.load(path, {"a": "cpu"})
    with pytest.raises(headrace.ArgumentError, match="needs framework='pt'"):
        headrace.load(path, {"": "cpu"}, framework="np")
    with pytest.raises(headrace.ArgumentError, match="group must be"):
        headrace.load(path, "cpu", group=True)


def test_names_may_come_from_a_generator(path, tmp_path, python):
    script = """
import os, sys, torch, torch.distributed as dist, headrace
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=0, world_size=1)
targets = {"a": torch.zeros(3)}
headrace.load_into(targets, sys.argv[1], names=iter("a"), group=dist.group.WORLD)
print(targets["a"].tolist())
dist.destroy_process_group()
"""
    headrace.save({"a": torch.ones(3), "b": torch.ones(3)}, path)
    assert python(script, path, tmp_path / "meeting") == "[1.0, 1.0, 1.0]"
