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
from .kinds import MAPPINGS, loaded_type, split


def description_of(module: Any) -> dict[str, Any]:
    """What a module's node keeps for an export: the texts of "files", and the "adapter"'s name."""
    with contextlib.suppress(TypeError, ValueError):  # a config that is not JSON fails no save
        if isinstance(module, loaded_type("peft.peft_model", "PeftModel")):
            config = module.active_peft_config.to_dict()
            files = {"adapter_config.json": json.dumps(config, default=sorted, indent=2)}
            return {"files": files, "adapter": module.active_adapter}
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
    if adapter := node.get("adapter"):
        file, own = b"adapter_model.safetensors", rf"(\.modules_to_save)?\.{re.escape(adapter)}\b"
        entries = {re.sub(own, "", n): each for n, each in entries.items() if re.search(own, n)}
    new_names: dict[str, str] = {}  # a tied tensor keeps its first name, as transformers expects
    for name, each in entries.items():
        kind, stored = split(each)
        if kind == "tensor":
            new_names.setdefault(stored, name.replace("_orig_mod.", ""))
        elif not name.endswith("_extra_state"):
            cause = "names= left it out" if kind == "omitted" else "it is not a plain tensor"
            raise ArgumentError(f"{name!r} of {key!r} cannot be exported: {cause}")
    request.names = list(new_names)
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
