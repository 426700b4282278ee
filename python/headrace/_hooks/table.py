"""Every hook, by the module whose import installs it."""

from . import copies, packed_names, safe_open, save_file, torch_load, transformers
from .patching import Hook, replace, replace_everywhere

_see_packed_files = replace("os", packed_names.os_with_packed_files)

HOOKS: dict[str, list[Hook]] = {
    "torch": [copies.divert_methods],
    "torch._dynamo": [copies.hide_from_compiler],
    "torch.serialization": [
        replace("_open_zipfile_reader", torch_load.hook_opening),
        replace("_get_restore_location", torch_load.hook_restoring),
    ],
    "safetensors": [replace_everywhere("safe_open", safe_open.hook)],
    "safetensors.torch": [replace_everywhere("save_file", save_file.hook)],
    "transformers.core_model_loading": [
        replace("_materialize_copy", transformers.hook_materialize)
    ],
    "transformers.modeling_utils": [
        _see_packed_files,
        replace("get_checkpoint_shard_files", transformers.hook_shard_files),
    ],
    "transformers.utils.hub": [
        _see_packed_files,
        replace("cached_files", transformers.hook_cached_files),
    ],
    "accelerate.utils.modeling": [_see_packed_files],
    "diffusers.utils.hub_utils": [_see_packed_files],
    "peft.utils.save_and_load": [_see_packed_files],
}
