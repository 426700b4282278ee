"""Every kind of job on one engine, from many threads, with cancellations, faults and busy streams.

python tests/python/soak.py FOLDER --device cuda:0 --seconds 600
"""

import argparse
import collections
import contextlib
import ctypes
import faulthandler
import gc
import itertools
import json
import os
import pathlib
import random
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import safetensors.torch
import torch

import headrace

MIB = 1 << 20
LARGEST_FILE = 48 * MIB
ROUNDS = 6


class Interrupt(BaseException):
    pass


class Node:
    """What the threads share."""

    def __init__(self, folder, device):
        self.folder, self.device = folder, device
        self.engine = headrace.Engine(
            headrace.Options(snapshot_gpu_budget="64MiB", snapshot_host_budget="64MiB")
        )
        sizes = [9 * MIB + 1, 3 * MIB, MIB - 3, *range(1, 40_000, 1999)]
        on_host = {f"t{i:02}": torch.randn(size).bfloat16() for i, size in enumerate(sizes)}
        self.tensors = {name: tensor.to(device) for name, tensor in on_host.items()}
        self.models = [folder / name for name in ("plain", "checked", "packed", "sharded")]
        safetensors.torch.save_file(on_host, self.models[0])
        headrace.save(on_host, self.models[1])
        headrace.save(on_host, self.models[2], codec="ans")
        headrace.save(on_host, self.models[3], max_shard_size="4MiB")
        self.content = self.models[1].read_bytes()
        self.bytes = torch.frombuffer(bytearray(self.content), dtype=torch.uint8).to(device)
        damaged = bytearray(self.content)
        damaged[len(damaged) // 2] ^= 1
        (folder / "damaged").write_bytes(damaged)
        records = numpy.arange(2048 * 1024, dtype="int64").reshape(2048, -1)
        for number, shard in enumerate(numpy.split(records, 8)):
            numpy.save(folder / f"{number}.npy", shard)
        self.records = torch.from_numpy(records).to(device)
        os.sync()


class Worker:
    """One thread's jobs. Each checks all that it is given."""

    def __init__(self, node, number):
        self.node, self.device, self.engine = node, node.device, node.engine
        self.random = random.Random(number)
        self.path = node.folder / f"own-{number}"
        self.run = headrace.Checkpoints(f"{self.path}-run", keep=2, engine=self.engine)
        self.steps = itertools.count()
        self.stream = None if node.device == "cpu" else torch.cuda.Stream(node.device)
        self.counts = collections.Counter()
        self.is_interruptible = False

    def work(self, end, jobs):
        with torch.cuda.stream(self.stream) if self.stream else contextlib.nullcontext():
            while time.monotonic() < end:
                job = self.random.choice(jobs)
                job(self)
                self.counts[job.__name__] += 1

    def lag(self):
        """Leaves the stream with work that writes late, to a block that is already free again."""
        if self.stream:
            torch.cuda._sleep(self.random.randrange(10**7))
        torch.empty(20 * MIB, dtype=torch.uint8, device=self.device).fill_(0xEE)

    def late_copy(self):
        self.lag()
        return {name: tensor.clone() for name, tensor in self.node.tensors.items()}

    def model(self):
        model = self.random.choice(self.node.models)
        if model.is_file() and self.random.random() < 0.3:
            with model.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self.lag()
        return model

    def route(self):
        return self.random.choice([None, None, "cached"])

    def check(self, tensors, is_whole=True):
        assert not is_whole or tensors.keys() == self.node.tensors.keys()
        for name, tensor in tensors.items():
            assert torch.equal(tensor.to(self.device, torch.bfloat16), self.node.tensors[name])

    def load(self):
        dtype = self.random.choice([None, None, torch.float32])
        self.check(
            headrace.load(
                self.model(), self.device, dtype=dtype, require=self.route(), engine=self.engine
            )
        )

    def load_into(self):
        self.lag()
        targets = {name: torch.zeros_like(tensor) for name, tensor in self.node.tensors.items()}
        headrace.load_into(targets, self.model(), require=self.route(), engine=self.engine)
        self.check(targets)

    def abandon_iteration(self):
        tensors = headrace.iter_tensors(self.model(), self.device, engine=self.engine)
        self.check(dict(itertools.islice(tensors, self.random.randrange(1, 5))), False)

    def save(self):
        tensors = self.late_copy()
        pending = headrace.save_async(tensors, self.path, engine=self.engine)
        for tensor in tensors.values():
            tensor.zero_()
        pending.result()
        self.check(safetensors.torch.load(self.path.read_bytes()))

    def checkpoint(self):
        state, step = self.late_copy(), next(self.steps)
        pending = self.run.save(step, state)
        for tensor in state.values():
            tensor.zero_()
        pending.result()
        assert self.run.restore(state).step == step
        self.check(state)

    def feed(self):
        data = headrace.Dataset(
            self.node.folder / "*.npy",
            96,
            device=self.device,
            shuffle=True,
            seed=self.random.randrange(1000),
            shuffle_block_bytes="256KiB",
            shuffle_window_bytes="1MiB",
            memory_budget="4MiB",
            engine=self.engine,
        )
        self.lag()
        most = self.random.choice([None, 3])
        taken = torch.cat(list(itertools.islice(data, most)))
        numbers = taken[:, 0] // taken.shape[1]
        assert torch.equal(taken, self.node.records[numbers])
        assert len(numbers.unique()) == (most * 96 if most else len(self.node.records))

    def cancel_and_read(self):
        offset = self.random.randrange(MIB)
        with headrace.open(self.node.models[1], engine=self.engine) as file:
            self.lag()
            buffer = torch.zeros_like(self.node.bytes[offset:])
            cancelled = file.read(buffer, 0)
            cancelled.cancel()
            with contextlib.suppress(headrace.StorageError):
                cancelled.result()
            file.read(buffer, offset, require=self.route()).result()
        assert torch.equal(buffer, self.node.bytes[offset:])

    def meet_damage(self):
        with pytest.raises(headrace.ChecksumError):
            headrace.load(self.node.folder / "damaged", self.device, engine=self.engine)

    def meet_truncation(self):
        path = self.path.with_suffix(".cut")
        path.write_bytes(self.node.content)

        def cut(name):
            os.truncate(path, len(self.node.content) // 2)
            return True

        with pytest.raises(headrace.StorageError, match="truncated"):
            headrace.load(path, self.device, names=cut, engine=self.engine)

    def meet_write_error(self):
        large = {"w": torch.ones(LARGEST_FILE + MIB, dtype=torch.uint8, device=self.device)}
        with pytest.raises(headrace.StorageError, match="too large"):
            headrace.save(large, self.path.with_suffix(".large"), engine=self.engine)
        assert not self.path.with_suffix(".large").exists()

    def interrupt(self, number, frame):
        # Only where the package waits, as Python's own code is not safe at every line.
        if self.is_interruptible and frame.f_code.co_name in ("load", "save"):
            raise Interrupt

    def be_interrupted(self):
        """As by Ctrl-C, so on the main thread."""
        model, tensors = self.model(), self.late_copy()
        signal.setitimer(signal.ITIMER_REAL, self.random.uniform(0.001, 0.1))
        try:
            self.is_interruptible = True
            self.check(headrace.load(model, self.device, engine=self.engine))
            headrace.save(tensors, self.path, engine=self.engine)
        except Interrupt:
            self.counts["interrupts"] += 1
        self.is_interruptible = False
        if self.path.exists():
            self.check(headrace.load(self.path, self.device, verify=True, engine=self.engine))


JOBS = [Worker.load] * 3 + [
    Worker.load_into,
    Worker.abandon_iteration,
    Worker.save,
    Worker.checkpoint,
    Worker.feed,
    Worker.cancel_and_read,
    Worker.meet_damage,
    Worker.meet_truncation,
    Worker.meet_write_error,
]


def in_use(device):
    gc.collect()
    gpu = 0
    if device != "cpu":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        gpu = total - free
    ctypes.CDLL(None).malloc_trim(0)
    status = pathlib.Path("/proc/self/status").read_text()
    return {
        "host_mib": int(status.partition("RssAnon:")[2].split()[0]) >> 10,
        "gpu_mib": gpu // MIB,
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--threads", type=int, default=12)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    node = Node(arguments.folder, arguments.device)
    resource.setrlimit(resource.RLIMIT_FSIZE, (LARGEST_FILE, LARGEST_FILE))
    own, *others = workers = [Worker(node, number) for number in range(arguments.threads)]
    signal.signal(signal.SIGALRM, own.interrupt)
    usage = []
    with ThreadPoolExecutor(len(others)) as threads:
        all_started = threading.Barrier(len(others))
        list(threads.map(lambda _: all_started.wait(), others))
        for _ in range(ROUNDS):
            seconds = arguments.seconds / ROUNDS
            faulthandler.dump_traceback_later(seconds + 120, exit=True)
            end = time.monotonic() + seconds
            running = [threads.submit(worker.work, end, JOBS) for worker in others]
            own.work(end, [Worker.be_interrupted])
            for each in running:
                each.result()
            usage.append(in_use(arguments.device))
    counts = sum((worker.counts for worker in workers), collections.Counter())
    print(json.dumps({"jobs": counts, "routes": headrace.stats().routes, "usage": usage}))
    # The first half fills the engine's pools. A leak stays, while malloc swings by 50 MiB.
    for what, slack in {"host_mib": 64, "gpu_mib": 64, "descriptors": 2, "threads": 2}.items():
        before = max(each[what] for each in usage[: ROUNDS // 2])
        assert min(each[what] for each in usage[-2:]) <= before + slack, f"{what} grew"


if __name__ == "__main__":
    main()
