"""One rank, on which vLLM builds models on the CPU and loads them with both loaders.

build_model.py FOLDER RANK WORLD reads FOLDER/cases.json, and writes FOLDER/RANK.json.
"""

import json
import logging
import re
import sys
import zlib
from pathlib import Path

import torch
from vllm.config import (
    DeviceConfig,
    ModelConfig,
    ParallelConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.config.load import LoadConfig
from vllm.distributed import (
    destroy_model_parallel,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.model_loader import get_model_loader
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype

folder, rank, world = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
load_general_plugins()
# The wheel for GPUs lacks what the CPU platform would set up for inference.
type(current_platform).check_and_update_config = classmethod(lambda *_: None)
# Its kernels for FP8 need AMX. They too are only chosen, and never run.
fp8.init_fp8_linear_kernel = fp8.expose_input_quant_key = lambda *_, **__: None
fp8.select_fp8_moe_backend = lambda **_: (Fp8MoeBackend.TRITON, None)
reports = []
logging.getLogger("vllm.headrace").setLevel(logging.INFO)
logging.getLogger("vllm.headrace").addFilter(lambda record: reports.append(record.report) or True)


def sums_of(model):
    return {
        name: zlib.crc32(each.detach().reshape(-1).view(torch.uint8).numpy())
        for name, each in model.named_parameters()
    }


def counter(file, name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self", file).read_text())[1])


def load(case, load_format):
    first, *later = (
        ModelConfig(model, skip_tokenizer_init=True, enforce_eager=True) for model in case["models"]
    )
    extra = case.get("extra", {}) if load_format == "headrace" else {}
    config = VllmConfig(
        first,
        device_config=DeviceConfig("cpu"),
        load_config=LoadConfig(load_format=load_format, model_loader_extra_config=extra),
        parallel_config=ParallelConfig(**case.get("parallel", {})),
    )
    with set_current_vllm_config(config), set_default_torch_dtype(first.dtype):
        if not torch.distributed.is_initialized():
            init_distributed_environment(world, rank, f"file://{folder}/store", rank, "gloo")
        parallel = config.parallel_config
        initialize_model_parallel(parallel.tensor_parallel_size, parallel.pipeline_parallel_size)
        loader = get_model_loader(config.load_config)
        # After a load, vLLM repacks all but a dense model's weights with compiled ops.
        model = (loader.load_model if later else loader.create_model)(config, first)
        for each in model.parameters():
            each.data.zero_()
        reports.clear()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = counter("status", "VmRSS"), counter("io", "read_bytes")
        loader.load_weights(model, first)
        found = {
            "extra_bytes": 1024 * (counter("status", "VmHWM") - before[0]),
            "drive_bytes": counter("io", "read_bytes") - before[1],
            "reports": [report.to_dict() for report in reports],
            "sums": [sums_of(model)],
        }
        for other in later:
            loader.reload_model(config, other, model)
            found["sums"].append(sums_of(model))
        torch.distributed.barrier()
        destroy_model_parallel()
    return found


results = {
    name: {load_format: load(case, load_format) for load_format in ("headrace", "auto")}
    for name, case in json.loads((folder / "cases.json").read_text()).items()
}
(folder / f"{rank}.json").write_text(json.dumps(results))
