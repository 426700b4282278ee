"""Each case gives its trials by name, the ceiling's first. A trial returns GB/s."""

import contextlib
import dataclasses
import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Literal

import torch

import headrace

from .. import ceilings, page_cache
from ..feeding.shards import RECORD, write_shards

Trials = dict[str, Callable[[], float]]
# Raw transfers run at each of these numbers of 4 MiB requests, and the fastest is the ceiling.
DEPTHS = (8, 16, 32, 64)


@dataclasses.dataclass
class Array:
    folders: list[Path]  #: Empty ones, each on its own drive.
    size: int
    device: str
    engines: dict[str, headrace.Engine]

    def __post_init__(self) -> None:
        shape = (self.size // 64 // 8,)
        self.state = {
            f"tensor{number}": torch.randint(1 << 62, shape, device=self.device)
            for number in range(64)
        }

    def rate(self, work: Callable[[], object]) -> float:
        self._synchronize()
        start = time.perf_counter()
        work()
        self._synchronize()
        return self.size / (time.perf_counter() - start) / 1e9

    def _synchronize(self) -> None:
        if self.device != "cpu":
            torch.cuda.synchronize(self.device)

    def run(self, engine: headrace.Engine | None = None) -> headrace.Checkpoints:
        drives = [folder / "shards" for folder in self.folders]
        return headrace.Checkpoints(self.folders[0] / "run", drives=drives, engine=engine)

    def clear(self) -> None:
        for folder in self.folders:
            shutil.rmtree(folder)
            folder.mkdir()


def _raw(move: Callable[[int], tuple[int, float]]) -> Trials:
    def rate(depth: int) -> float:
        moved, seconds = move(depth)
        return moved / seconds / 1e9

    return {f"raw, depth {depth}": partial(rate, depth) for depth in DEPTHS}


@contextlib.contextmanager
def loads(array: Array) -> Iterator[Trials]:
    array.run().save(0, array.state).result()
    step = Path(array.run().path(0))
    files = [str(path) for path in step.glob("*.safetensors")]

    def load(engine: headrace.Engine) -> float:
        page_cache.drop(files)
        loaded: dict[str, torch.Tensor] = {}
        rate = array.rate(lambda: loaded.update(headrace.load(step, array.device, engine=engine)))
        if not all(torch.equal(loaded[name], each) for name, each in array.state.items()):
            raise ValueError("the tensors came back wrong")
        return rate

    own = {name: partial(load, engine) for name, engine in array.engines.items()}
    yield _raw(partial(ceilings.read_files, files)) | own
    array.clear()


def _save_step(array: Array, engine: headrace.Engine) -> object:
    """The time includes the snapshot, which ends before the first write."""
    return array.run(engine).save(0, array.state).result()


def _save_file(array: Array, engine: headrace.Engine) -> object:
    return headrace.save(array.state, array.folders[0] / "state.safetensors", engine=engine)


@contextlib.contextmanager
def _saves(call: Callable[[Array, headrace.Engine], object], array: Array) -> Iterator[Trials]:
    def write(depth: int) -> tuple[int, float]:
        paths = [folder / "raw" for folder in array.folders]
        measured = ceilings.write_files(paths, array.size // len(paths), depth)
        array.clear()
        return measured

    def save(engine: headrace.Engine) -> float:
        rate = array.rate(lambda: call(array, engine))
        array.clear()
        return rate

    yield _raw(write) | {name: partial(save, engine) for name, engine in array.engines.items()}


@contextlib.contextmanager
def _dataset(shuffle: bool | Literal["full"], array: Array) -> Iterator[Trials]:
    # Consecutive shards lie on different drives.
    each = 64 // len(array.folders)
    records = array.size // RECORD // each // len(array.folders)
    written = [write_shards(folder, each, records) for folder in array.folders]
    files = [
        file for row in zip(*(shards.files for shards in written), strict=True) for file in row
    ]
    expected = sum(sum(shards.sums) for shards in written)

    def epoch(engine: headrace.Engine) -> float:
        page_cache.drop(files)
        data = headrace.Dataset(files, 4096, device=array.device, shuffle=shuffle, engine=engine)
        sums: list[torch.Tensor] = []
        rate = array.rate(lambda: sums.extend(batch.view(torch.int64).sum() for batch in data))
        if (sum(map(int, sums)) - expected) % 2**64:
            raise ValueError("the dataset delivered wrong bytes")
        return rate

    own = {name: partial(epoch, engine) for name, engine in array.engines.items()}
    yield _raw(partial(ceilings.read_files, files)) | own
    array.clear()


CASES: dict[str, Callable[[Array], contextlib.AbstractContextManager[Trials]]] = {
    "load": loads,
    "checkpoint": partial(_saves, _save_step),
    "save": partial(_saves, _save_file),
    "dataset": partial(_dataset, False),
    "shuffled": partial(_dataset, True),
}
