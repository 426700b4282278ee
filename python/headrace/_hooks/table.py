"""Every hook, by the module whose import installs it."""

from functools import partial

from . import copies, packed_names, safe_open, save_file, torch_load, transformers
from .patching import Hook, Patcher, add, replace, replace_everywhere

_see_packed_files = replace("os", packed_names.os_with_packed_files)
_list_packed_files = replace("os", packed_names.os_that_lists_packed_files)
_see_packed_paths = replace("Path", packed_names.path_with_packed_files)
_see_named_packed_file = replace(
    "os", partial(packed_names.os_with_packed_files, rivals=packed_names.no_rivals)
)

HOOKS: dict[str, list[Hook]] = {
    "torch": [copies.divert_methods],
    "torch._dynamo": [copies.hide_from_compiler],
    "torch.serialization": [
        replace("_is_zipfile", torch_load.hook_zip_test),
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
        replace("_safe_load_bytes", transformers.hook_load_bytes),
        add("open", transformers.open_for_load_bytes, beside="_safe_load_bytes"),
    ],
    "transformers.utils.hub": [
        _see_packed_files,
        replace("cached_files", transformers.hook_cached_files),
    ],
    "transformers.trainer": [_see_packed_files],
    "accelerate.checkpointing": [_see_packed_paths],
    "accelerate.utils.modeling": [_list_packed_files],
    "diffusers.loaders.lora_base": [_list_packed_files],
    "diffusers.loaders.single_file_utils": [_see_named_packed_file],
    "diffusers.modular_pipelines.modular_pipeline": [_list_packed_files],
    "diffusers.utils.hub_utils": [_see_packed_files],
    "peft.utils.save_and_load": [_see_packed_files],
    "sentence_transformers.util.file_io": [_see_packed_paths],
    "timm.models._helpers": [_see_named_packed_file],
    "timm.models._hub": [
        replace(
            "Path", partial(packed_names.path_with_packed_files, rivals=packed_names.rivals_in_timm)
        )
    ],
}

PATCHER = Patcher(HOOKS)
