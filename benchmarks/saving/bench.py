"""What the parts of the benchmark share."""

import contextlib
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch

from ..models import decoder
from ..trial import take_turns


def timed(work: Callable[[], object]) -> float:
    """The seconds from an idle GPU until the work has returned and its stream is idle again."""
    torch.cuda.current_stream().synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.current_stream().synchronize()
    return time.perf_counter() - start


class Bench:
    def __init__(self, folder: Path, layers: int, repeats: int, has_peers: bool) -> None:
        self.state = {
            name: torch.randn(shape, dtype=torch.bfloat16, device="cuda")
            for name, shape in decoder(layers).items()
        }
        self.bytes = sum(tensor.nbytes for tensor in self.state.values())
        self.repeats = repeats
        self.has_peers = has_peers
        self._folder = folder

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        folder = tempfile.mkdtemp(dir=self._folder)
        try:
            yield Path(folder)
        finally:
            shutil.rmtree(folder)

    def medians(self, trials: Mapping[str, Callable[[], float]]) -> dict[str, float]:
        figures = take_turns(trials, self.repeats)
        return {name: statistics.median(each) for name, each in figures.items()}

    def check(self, tensors: Mapping[str, torch.Tensor]) -> None:
        if not all(torch.equal(tensors[name], each) for name, each in self.state.items()):
            raise ValueError("the tensors came back wrong")
