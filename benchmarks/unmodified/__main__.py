"""Times ordinary programs with and without `headrace.enable()`, and prints a Markdown table."""

import argparse
import dataclasses
import functools
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

from .. import ceilings, page_cache
from ..models import Model
from ..processes import fresh_process
from ..tables import table
from ..trial import describe_node, take_turns
from . import programs
from .files import Files
from .programs import Program


@dataclasses.dataclass(frozen=True)
class Case:
    program: Program
    model: str = "llama"
    #: The runs of one trial, each in a new process. See STAGES.
    stages: tuple[str, ...] = ("cached",)
    #: Runs in place of `program` with `enable()`, for a call of Headrace's own.
    own: Program | None = None


#: What happens to the files before a run.
STAGES: dict[str, Callable[[list[str]], object]] = {
    "cached": page_cache.fill,
    "cold": page_cache.drop,
    "second load": lambda files: None,
}
CASES = {
    "load_file": Case(programs.load_file_to_gpu, stages=("cold", "second load")),
    "to": Case(programs.load_file_then_to),
    "load_state_dict": Case(programs.load_state_dict),
    "transformers": Case(programs.transformers_with_device_map),
    "from_pretrained": Case(
        programs.transformers_with_device_map, own=programs.headrace_from_pretrained
    ),
    "save_file": Case(programs.save_file),
    "diffusers": Case(programs.diffusers_then_to, "flux"),
    "torch.load": Case(programs.torch_load, "llama.pt"),
    "torch.load mmap": Case(programs.torch_load_mapped, "llama.pt"),
    "checksums, to": Case(programs.load_file_then_to, "llama.safetensors"),
    "cpu": Case(programs.to_cpu),
    "10 MB, load_file": Case(programs.load_file_to_gpu, "tiny"),
    "10 MB, to": Case(programs.load_file_then_to, "tiny"),
    "10 MB, torch.load": Case(programs.torch_load, "tiny.pt"),
    "50,000, load_file": Case(programs.load_file_to_gpu, "small"),
    "50,000, to": Case(programs.load_file_then_to, "small"),
    "50,000, torch.load": Case(programs.torch_load, "small.pt"),
    "training": Case(programs.training_steps, "tiny"),
}
CASES |= {
    f"cold {name}": dataclasses.replace(CASES[name], stages=("cold",))
    for name in ("to", "load_state_dict", "transformers", "diffusers", "torch.load")
}
FORMATS = ("llama", "llama.pt", "llama.dcp", "llama.gguf")
SLOW_IMPORTS = (
    "headrace",
    "safetensors.torch",
    "transformers.models.llama.modeling_llama",
)
DIFFUSERS_IMPORT = "diffusers.models.transformers.transformer_flux"


def trial(
    prepare: Callable[[list[str]], object], program: Program, model: Model, is_enabled: bool
) -> float:
    prepare(model.files)
    with fresh_process() as process:
        return process.submit(programs.seconds_of, program, model, is_enabled).result()


def measure(name: str, case: Case, model: Model, repeats: int) -> list[list[str]]:
    ways = {"stock": (case.program, False), "enabled": (case.own or case.program, not case.own)}
    trials: dict[str, Callable[[], float]] = {
        f"{name}, {stage}, {way}": functools.partial(
            trial, STAGES[stage], program, model, is_enabled
        )
        for way, (program, is_enabled) in ways.items()
        for stage in case.stages
    }
    if name == "load_file":
        trials["disk"] = lambda: ceilings.disk(model)[1]
    times = {key: statistics.median(each) for key, each in take_turns(trials, repeats).items()}
    rows = []
    for stage in case.stages:
        stock, ours = (times[f"{name}, {stage}, {way}"] for way in ("stock", "enabled"))
        rows.append([name, stage, _cell(model, stock), _cell(model, ours), f"{stock / ours:.2f}"])
    if "disk" in times:
        rows.append(["the drive", "", _cell(model, times["disk"]), "", ""])
    return rows


def measure_formats(files: Files, repeats: int) -> str:
    trials = {
        kind: functools.partial(
            trial, page_cache.fill, programs.headrace_load, files.get(kind), False
        )
        for kind in FORMATS
    }
    times = {kind: statistics.median(each) for kind, each in take_turns(trials, repeats).items()}
    rows = [
        [kind, _cell(files.get(kind), seconds), f"{times['llama'] / seconds:.2f}"]
        for kind, seconds in times.items()
    ]
    return table(["`headrace.load`", "ms (GB/s)", "of safetensors"], rows)


def _cell(model: Model, seconds: float) -> str:
    return f"{1000 * seconds:.1f} ({model.bytes / seconds / 1e9:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.unmodified", description=__doc__)
    parser.add_argument("--folder", default="/var/tmp", help="on the drive to measure")
    parser.add_argument("--layers", type=int, default=16, help="of half a GB each")
    parser.add_argument("--repeats", type=int, default=3)
    names = [*CASES, "formats"]
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or importing diffusers would start CUDA
    needs_diffusers = any("diffusers" in name for name in arguments.cases)
    with fresh_process(*SLOW_IMPORTS, *[DIFFUSERS_IMPORT] * needs_diffusers) as process:
        print(process.submit(describe_node).result(), end="\n\n")
    rows = []
    with tempfile.TemporaryDirectory(dir=arguments.folder, prefix="headrace-bench-") as folder:
        files = Files(Path(folder), arguments.layers)
        for name in arguments.cases:
            if name == "formats":
                print(measure_formats(files, arguments.repeats), end="\n\n", flush=True)
            else:
                rows += measure(name, CASES[name], files.get(CASES[name].model), arguments.repeats)
    print(table(["program", "files", "stock, ms (GB/s)", "enabled", "times as fast"], rows))


if __name__ == "__main__":
    main()
