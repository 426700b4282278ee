"""Each way to move blocks of a file. Calling one runs a case, and gives its GB/s."""

import contextlib
import dataclasses
import json
import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypeAlias

import torch


@dataclasses.dataclass(frozen=True)
class Case:
    writes: bool
    direct: bool  #: Past the page cache, which is then empty; or else through a full one.
    size: int
    threads: int
    path: str
    seconds: float


Mover: TypeAlias = Callable[[Case], float]
Move: TypeAlias = Callable[[torch.Tensor, int], object]


class Client:
    """The C++ program, on a libcufile or on raw io_uring."""

    def __init__(self, *command: str) -> None:
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"CUFILE_LOGFILE_PATH": os.devnull},
        )

    def ask(self, *words: object) -> float:
        assert self._process.stdin
        assert self._process.stdout
        print(*words, file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            raise OSError(f"{self._process.args!r} failed")
        return float(answer)

    def __call__(self, case: Case) -> float:
        verb, path = "write" if case.writes else "read", json.dumps(case.path)
        return self.ask(verb, int(case.direct), path, case.size, case.threads, case.seconds)

    def close(self) -> None:
        self._process.communicate()


def _measure(case: Case, move: Move) -> float:
    """As the C++ program does."""
    blocks = os.path.getsize(case.path) // case.size
    memory = torch.randint(256, (case.threads, case.size), dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    ready = threading.Barrier(case.threads)

    def run(thread: int) -> tuple[float, int, int]:
        buffer = memory[thread]
        torch.cuda.set_device(0)
        ready.wait()
        start, made = time.perf_counter(), 0
        while made == 0 or time.perf_counter() - start < case.seconds:
            offset = (blocks * thread // case.threads + made) % blocks * case.size
            move(buffer, offset)
            made += 1
        return start, made, offset

    with ThreadPoolExecutor(case.threads) as threads:
        starts, calls, offsets = zip(*threads.map(run, range(case.threads)), strict=True)
    seconds = time.perf_counter() - min(starts)
    if not case.writes or blocks >= case.threads * (max(calls) + 1):  # no other wrote there
        with open(case.path, "rb") as file:
            stored = os.pread(file.fileno(), 4096, offsets[0] + case.size - 4096)
        if stored != memory[0, -4096:].cpu().numpy().tobytes():
            raise ValueError("the wrong bytes were moved")
    return float(sum(calls) * case.size / seconds / 1e9)


def headrace_open(case: Case) -> float:
    import headrace

    with headrace.open(case.path, "r+") as file:
        if not case.writes:
            return _measure(case, lambda buffer, at: file.read(buffer, at).result())
        route: Literal["staged", "cached"] = "staged" if case.direct else "cached"
        return _measure(case, lambda buffer, at: file.write(buffer, at, require=route).result())


@contextlib.contextmanager
def _kvikio_file(case: Case, pool: int) -> Iterator[Any]:
    import kvikio
    import kvikio.defaults

    kvikio.defaults.set(
        {
            "compat_mode": kvikio.CompatMode.ON,
            "num_threads": pool,
            "auto_direct_io_read": case.direct,
            "auto_direct_io_write": case.direct,
        }
    )
    with kvikio.CuFile(case.path, "r+") as file:
        yield file


def kvikio_file(pool: int) -> Mover:
    """With 0, each call runs on its caller's thread."""

    def run(case: Case) -> float:
        with _kvikio_file(case, pool or 1) as file:
            call = getattr(file, ("" if pool else "raw_") + ("write" if case.writes else "read"))
            return _measure(case, lambda buffer, at: call(buffer, file_offset=at))

    return run
