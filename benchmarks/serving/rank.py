"""One rank of one trial, in a fresh process. vLLM builds the model, and the load is measured."""

import logging
import os
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..models import checksum


class Outcome(NamedTuple):
    seconds: float
    gpu_bytes: float  #: Beyond the model's, at the peak.
    drive_bytes: int
    delivered_bytes: int  #: By Headrace. No more than that crosses the link.
    checksums: list[int]


def load(folder: str, load_format: str, meeting: str, rank: int, world: int) -> Outcome:
    gpus = torch.cuda.device_count()
    if world > gpus:  # NCCL lets ranks share a GPU if they seem to be on different nodes
        os.environ["NCCL_HOSTID"] = f"node-{rank}"
    from vllm import config, distributed, plugins
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.utils.torch_utils import set_default_torch_dtype

    plugins.load_general_plugins()
    device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
    settings = _settings(folder, load_format, world, device)
    delivered = []
    logger = logging.getLogger("vllm.headrace")
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda record: delivered.append(vars(record)["report"].bytes) or False)  # type: ignore[func-returns-value]
    with config.set_current_vllm_config(settings), set_default_torch_dtype(torch.float16):
        distributed.set_custom_all_reduce(False)
        backend = "nccl" if gpus else "gloo"
        distributed.init_distributed_environment(world, rank, meeting, device.index or 0, backend)
        distributed.initialize_model_parallel(world)
        barrier, loader = (
            distributed.get_world_group().barrier,
            get_model_loader(settings.load_config),
        )
        with device:
            model = loader.create_model(settings, settings.model_config)
        free, reserved, _ = _gpu_memory(barrier)
        read, start = _drive_bytes(), time.perf_counter()
        loader.load_weights(model, settings.model_config)
        if gpus:
            torch.cuda.synchronize()
        seconds, read = time.perf_counter() - start, _drive_bytes() - read
        free_after, _, peak = _gpu_memory(barrier)
    # The engine's own memory is not PyTorch's. It lasts, so the GPU's free memory shows it.
    extra = peak - reserved + (free - free_after) / -(-world // max(gpus, 1))
    return Outcome(
        seconds, extra, read, sum(delivered), [checksum(p.data) for p in model.parameters()]
    )


def _settings(folder: str, load_format: str, world: int, device: torch.device) -> Any:
    from vllm import config
    from vllm.platforms import current_platform

    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:  # the wheel for GPUs lacks what the CPU's platform would set up for inference
        platform: Any = type(current_platform)
        platform.check_and_update_config = classmethod(lambda *_: None)
    return config.VllmConfig(
        config.ModelConfig(folder, skip_tokenizer_init=True, enforce_eager=True, max_model_len=256),
        device_config=config.DeviceConfig(device.type),
        load_config=config.LoadConfig(load_format=load_format, use_tqdm_on_load=False),
        parallel_config=config.ParallelConfig(
            tensor_parallel_size=world,
            distributed_executor_backend="mp",
            disable_custom_all_reduce=True,
        ),
        # No compiled op of vLLM's is needed.
        attention_config=config.AttentionConfig(
            backend="TRITON_ATTN" if device.type == "cuda" else None
        ),
        compilation_config=config.CompilationConfig(custom_ops=["none"]),
    )


def _gpu_memory(barrier: Any) -> tuple[int, int, int]:
    """What is free, what PyTorch holds, and the most that PyTorch has held since the last call."""
    if not torch.cuda.is_available():
        barrier()
        return 0, 0, 0
    peak = torch.cuda.max_memory_reserved()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    barrier()
    free = torch.cuda.mem_get_info()[0]
    barrier()
    return free, torch.cuda.memory_reserved(), peak


def _drive_bytes() -> int:
    return int(re.findall(r"read_bytes: (\d+)", Path("/proc/self/io").read_text())[0])
