"""Measures vLLM's load of a model with both loaders, and prints a Markdown table. It needs vLLM."""

import argparse
import collections
import contextlib
import itertools
import json
import os
import statistics
import sys
import tempfile
import uuid
from pathlib import Path

import torch

from .. import page_cache
from ..models import Model, decoder, write_model
from ..processes import fresh_process
from ..tables import table
from . import rank

_LOADERS = ("auto", "headrace")
_EXPERTS, _EXPERT_WIDTH = 32, 512


def write(folder: Path, kind: str, layers: int) -> Model:
    """14 layers make 8.2 GB when dense, and 8.9 GB with experts, whose tensors have 4 MiB each."""
    shapes, words = decoder(layers), 9216 * layers
    shapes |= dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], (words, 4096))
    shapes["model.norm.weight"] = (4096,)
    config: dict[str, object] = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "intermediate_size": 14336,
    }
    if kind == "moe":
        config = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
        config |= {"intermediate_size": _EXPERT_WIDTH, "num_local_experts": _EXPERTS}
        shapes = {name: shape for name, shape in shapes.items() if ".mlp." not in name}
        for block in (f"model.layers.{layer}.block_sparse_moe" for layer in range(layers)):
            shapes[f"{block}.gate.weight"] = _EXPERTS, 4096
            for expert, part in itertools.product(range(_EXPERTS), ("w1", "w2", "w3")):
                shape = (4096, _EXPERT_WIDTH) if part == "w2" else (_EXPERT_WIDTH, 4096)
                shapes[f"{block}.experts.{expert}.{part}.weight"] = shape
    config |= {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
    config |= {"num_hidden_layers": layers, "vocab_size": words, "dtype": "float16"}
    (folder / "config.json").write_text(json.dumps(config))
    return write_model(folder / "model", shapes, 4)


def trial(folder: str, loader: str, world: int) -> list[rank.Outcome]:
    meeting = f"file://{folder}/.meeting-{uuid.uuid4()}"
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(fresh_process("vllm.model_executor.model_loader")).submit(
                rank.load, folder, loader, meeting, number, world
            )
            for number in range(world)
        ]
        return [each.result() for each in ranks]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--folder", default="/var/tmp", help="on the drive to measure")
    parser.add_argument("--model", choices=["dense", "moe"], default="dense")
    parser.add_argument("--layers", type=int, default=14)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_LOGGING_LEVEL="ERROR")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(
        NCCL_IB_DISABLE="1", VLLM_ALLREDUCE_USE_SYMM_MEM="0", VLLM_ALLREDUCE_USE_FLASHINFER="0"
    )
    if not torch.cuda.is_available():
        os.environ["VLLM_TARGET_DEVICE"] = "cpu"
    results = collections.defaultdict(list)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        model = write(Path(folder), arguments.model, arguments.layers)
        for world, _, loader in itertools.product(
            arguments.ranks, range(arguments.repeats), _LOADERS
        ):
            page_cache.drop(model.files)
            for state in ("cold", "restart"):
                results[world, state, loader].append(found := trial(folder, loader, world))
                print(world, state, loader, [each[:4] for each in found], file=sys.stderr)
                wanted = results[world, "cold", "auto"][0]
                if [each.checksums for each in found] != [each.checksums for each in wanted]:
                    raise ValueError("the loaders gave different parameters")
    seconds = {
        case: statistics.median(max(each.seconds for each in ranks) for ranks in trials)
        for case, trials in results.items()
    }
    rows = []
    for (world, state, loader), trials in sorted(results.items()):
        every, own = list(itertools.chain(*trials)), seconds[world, state, loader]
        delivered = max(each.delivered_bytes for each in every) / model.bytes
        cells = [
            f"{own:.3f}",
            f"{seconds[world, state, 'auto'] / own:.2f}",
            f"{max(each.gpu_bytes for each in every) / 2**20:.0f}",
            f"{delivered:.2f}" if delivered else "",
            f"{sum(each.drive_bytes for each in every) / len(trials) / model.bytes:.2f}",
        ]
        rows.append([world, state, loader, *cells])
    place = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    print(f"{model.bytes / 1e9:.1f} GB, {arguments.model}, on {place}\n")
    head = ["ranks", "load", "loader", "seconds", "speed-up", "extra GPU MiB"]
    print(table([*head, "share to one rank", "share from the drive"], rows))


if __name__ == "__main__":
    main()
