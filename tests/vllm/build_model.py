"""vLLM builds a model on the CPU, then loads and reloads it both ways: build_model.py FOLDER"""

import json
import sys
import zlib
from pathlib import Path

import torch
from vllm.config import DeviceConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.config.load import LoadConfig
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.model_executor.model_loader import get_model_loader
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

folder = Path(sys.argv[1])
load_general_plugins()
# With no GPU, vLLM has no backend of attention. One is named here, and never run.
type(current_platform).get_attn_backend_cls = classmethod(
    lambda *_, **__: "vllm.v1.attention.backends.cpu_attn.CPUAttentionBackend"
)
first, second = (
    ModelConfig(str(folder / name), skip_tokenizer_init=True, enforce_eager=True)
    for name in ("first", "second")
)


def sums_of(model):
    return {
        name: zlib.crc32(each.detach().contiguous().view(torch.uint8).numpy().tobytes())
        for name, each in model.named_parameters()
    }


sums = {}
for load_format in ("headrace", "auto"):
    config = VllmConfig(
        first, device_config=DeviceConfig("cpu"), load_config=LoadConfig(load_format=load_format)
    )
    with set_current_vllm_config(config):
        if not sums:
            init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            initialize_model_parallel()
        loader = get_model_loader(config.load_config)
        model = loader.load_model(vllm_config=config, model_config=first)
        sums[load_format] = [sums_of(model)]
        loader.reload_model(config, second, model)
        sums[load_format].append(sums_of(model))
(folder / "sums.json").write_text(json.dumps(sums))
