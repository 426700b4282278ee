"""Writing one key of a saved state as a folder that transformers or PEFT loads."""

import contextlib
import json
import os
import re
from typing import Any

from .. import _native
from .._arguments import make_request
from .._engine import Engine
from .._errors import ArgumentError
from .._report import Report, report_from
from .adapters import adapter_description, adapter_entries, is_peft_model
from .kinds import MAPPINGS, loaded_type, split


def description_of(module: Any) -> dict[str, Any]:
    """What a module's node keeps for an export: the texts of "files", and what adapters.py adds."""
    if is_peft_model(module):
        return adapter_description(module)
    with contextlib.suppress(TypeError, ValueError):  # a config that is not JSON fails no save
        if isinstance(module, loaded_type("transformers.modeling_utils", "PreTrainedModel")):
            config = json.loads(module.config.to_json_string(use_diff=False))
            config["architectures"] = [type(module).__name__.removeprefix("FSDP")]
            config["dtype"] = str(module.dtype).removeprefix("torch.")
            files = {"config.json": json.dumps(config, indent=2)}
            if generation := getattr(module, "generation_config", None):
                files["generation_config.json"] = generation.to_json_string()
            return {"files": files}
    return {}


def export(step: bytes, folder: bytes, key: str, engine: Engine | None) -> Report:
    request = make_request(verify=True, require=None, engine=engine)
    manifest = step + b"/" + os.fsencode(_native.MANIFEST_NAME)
    root = json.loads(_native.ModelReader([manifest], request).metadata().get("state", "null"))
    node = _find(root, key)
    if not (entries := _entries(node)):
        raise ArgumentError(
            f"the step has no module or tensors at {key!r}; its keys are {[*_entries(root)]}"
        )
    file = b"model.safetensors"
    if "adapter" in node:
        file, entries = b"adapter_model.safetensors", adapter_entries(node, entries, key)
    elif "files" in node and any(".base_layer." in name for name in entries):
        raise ArgumentError(
            f"{key!r} cannot be exported: it has an adapter's layers, but is not a PeftModel; "
            "restore the step, and call save_pretrained"
        )
    names_of: dict[str, list[str]] = {}
    for name, each in entries.items():
        kind, stored = split(each)
        if kind == "tensor" and each.get("differs"):
            raise ArgumentError(
                f"{name!r} of {key!r} cannot be exported: it differed between the ranks; to take "
                "rank 0's values, restore the step in one process, and save the model"
            )
        if kind == "tensor":
            names_of.setdefault(stored, []).append(name.replace("_orig_mod.", ""))
        elif not name.endswith("_extra_state"):
            cause = "names= left it out" if kind == "omitted" else "it is not a plain tensor"
            raise ArgumentError(f"{name!r} of {key!r} cannot be exported: {cause}")
    request.names = list(names_of)
    # transformers expects only the first name of a tied tensor, and PEFT all of them.
    count = None if "adapter" in node else 1
    new_names = [(stored, name) for stored, names in names_of.items() for name in names[:count]]
    files = {
        name: text
        for name, text in node.get("files", {}).items()
        if re.fullmatch(r"\w*config\.json", name)
    }
    return report_from(
        _native.export_tensors(manifest, os.path.join(folder, file), new_names, files, request)
    )


def _entries(node: Any) -> dict[str, Any]:
    kind, payload = split(node)
    if kind in ("object", "record", "per_rank"):
        return _entries(payload)
    pairs = enumerate(payload) if kind in ("list", "tuple") else payload if kind in MAPPINGS else ()
    return {str(key): value for key, value in pairs}


def _find(node: Any, path: str) -> Any:
    """The node at a path of keys that are joined by dots, or None."""
    if not path:
        return node if isinstance(node, dict) else None
    for key, child in _entries(node).items():
        if f"{path}.".startswith(f"{key}."):
            return _find(child, path[len(key) + 1 :])
    return None
