"""What a step records of a PEFT model: its adapter's config, and the tensors of an export.

PEFT chooses and names those tensors from the live model, which an export lacks. So a save asks
PEFT, and records the answer in the module's node.
"""

import contextlib
import copy
import json
import re
import warnings
import weakref
from typing import Any

from .._errors import ArgumentError
from .kinds import loaded_type, split, without_wrappers

#: By model: what its last description depended on, and that description. PEFT is slow to ask.
_known: weakref.WeakKeyDictionary[Any, tuple[object, dict[str, Any]]] = weakref.WeakKeyDictionary()
#: The settings that do not change what an adapter computes from its restored tensors, or whose
#: change shows in the tensors' names or shapes.
_HARMLESS = re.compile(
    r"base_model_name_or_path|revision|inference_mode|task_type|auto_mapping|peft_version"
    r"|r|rank_pattern|bias|target_.*|.*_modules|modules_to_save|layers_to_transform|layers_pattern"
    r"|.*dropout|init_.*|prompt_tuning_init.*|tokenizer_.*|(runtime|loftq|eva|corda|lora_ga)_config"
    r"|tinit|tfinal|total_step|deltaT|beta[12]|orth_reg_weight"  # AdaLoRA's schedule
)
#: These values of `init_lora_weights` subtract the new adapter from the base model's weights. The
#: first kind depends on data or on random numbers, so a restart cannot repeat it.
_UNREPEATABLE_INITS = ("pissa_niter", "corda", "lora_ga")
_SUBTRACTING_INITS = (*_UNREPEATABLE_INITS, "pissa", "olora", "loftq")


def is_peft_model(value: Any) -> bool:
    return isinstance(value, loaded_type("peft.peft_model", "PeftModel"))


def adapter_description(model: Any) -> dict[str, Any]:
    """The name of the active "adapter", and either the cause of a "refusal" to export it, or its
    "files", its "tensors" as {name in the file: key in the module}, and the "optional" names."""
    try:
        files = {"adapter_config.json": _config_text(model)}
        layout = [(n, each.shape, each.requires_grad) for n, each in model.named_parameters()]
        facts = (model.active_adapter, [*model.active_adapters], files, layout)
        if model not in _known or _known[model][0] != facts:
            _known[model] = facts, _choose_tensors(model)
        described = {"files": files} | _known[model][1]
    except Exception as error:  # what only an export needs fails no save
        described = {"refusal": f"its adapter could not be described ({error!r})"}
    return {"adapter": model.active_adapter} | described


def adapter_mismatch(value: Any, node: dict[str, Any]) -> str | None:
    """Why the tensors in this node would mean something else to the object, if it is PEFT's."""
    text = node.get("files", {}).get("adapter_config.json")
    if not (text and is_peft_model(value) and node["adapter"] in value.peft_config):
        return None
    config = value.peft_config[node["adapter"]].to_dict()
    now, saved = json.loads(json.dumps(config, default=sorted)), json.loads(text)
    keys = [key for key in saved if key in now and not _HARMLESS.fullmatch(key)]
    inits = (str(each.get("init_lora_weights")) for each in (now, saved))
    if any(each.startswith(_SUBTRACTING_INITS) for each in inits) and any(
        name.endswith(".base_layer.weight") and "omitted" in each
        for name, each in split(node["object"])[1]
    ):
        keys.append("init_lora_weights")
    for key in keys:
        own, then = now.get(key), saved.get(key)
        # The order within a pattern counts, since its first match wins.
        if own != then or (key.endswith("_pattern") and [*(own or ())] != [*(then or ())]):
            return f"its adapter has {key}={own!r}, and was saved with {key}={then!r}"
    return None


def unrepeatable_weights(value: Any) -> list[Any]:
    """The weights of a PEFT model's base that loading that base again would not give."""
    configs = value.peft_config.values() if is_peft_model(value) else ()
    inits = (str(getattr(each, "init_lora_weights", "")) for each in configs)
    if not any(each.startswith(_UNREPEATABLE_INITS) for each in inits):
        return []
    return [each for name, each in value.named_parameters() if name.endswith(".base_layer.weight")]


def adapter_entries(node: dict[str, Any], entries: dict[str, Any], key: str) -> dict[str, Any]:
    """The nodes to export, by their new names. `entries` has all the nodes of the module."""
    if "tensors" not in node:
        cause = node.get("refusal", "the step does not record which tensors its adapter needs")
        raise ArgumentError(
            f"{key!r} cannot be exported: {cause}; restore the step, and save the model with PEFT"
        )
    entries = {without_wrappers(name): each for name, each in entries.items()}
    return {
        name: entries[own]
        for name, own in node["tensors"].items()
        if not (name in node["optional"] and "omitted" in entries[own])
    }


def _config_text(model: Any) -> str:
    config = model.active_peft_config.to_dict() | {"inference_mode": True}
    if config["task_type"] is None:  # AutoPeftModel then needs the class
        base = type(model.get_base_model())
        config["auto_mapping"] = {
            "base_model_class": base.__name__,
            "parent_library": base.__module__,
        }
    return json.dumps(config, default=sorted, indent=2)


def _choose_tensors(model: Any) -> dict[str, Any]:
    if len(model.active_adapters) > 1:
        return {"refusal": "several adapters are active"}
    state = {without_wrappers(n): each for n, each in model.state_dict(keep_vars=True).items()}
    tensors = _ask_peft(model, state)
    if computed := [name for name, own in tensors.items() if not own]:
        return {"refusal": f"PEFT computes {computed[0]!r}, which the step does not hold"}

    # The base model has the embeddings, unless they were resized or trained.
    is_resized, optional = _is_resized(model), []
    for own in _embedding_keys(model, state):
        if is_resized or state[own].requires_grad:
            tensors[own] = own
        elif is_resized is None or own in tensors:
            tensors[own] = own
            optional.append(own)

    # `names=` may know a tied tensor only by its first key, as `named_parameters()` does.
    first_keys = {id(each): own for own, each in reversed(state.items())}
    tensors = {name: first_keys[id(state[own])] for name, own in tensors.items()}
    exported = {id(state[own]) for own in tensors.values()}
    others = set(model.peft_config) - {model.active_adapter}
    for own, each in state.items():
        if id(each) in exported:
            continue
        if own.startswith(f"prompt_encoder.{model.active_adapter}."):
            return {"refusal": f"PEFT computes the prompt with {own!r}"}
        if getattr(each, "requires_grad", False) and others.isdisjoint(own.split(".")):
            cause = f"{own!r} is trained outside the adapter, so only a merged model keeps it"
            return {"refusal": cause}
    return {"tensors": tensors, "optional": optional}


def _ask_peft(model: Any, state: dict[str, Any]) -> dict[str, str]:
    """The names that `save_pretrained` writes, each with its key in `state`, or else ""."""
    import peft
    import torch

    # PEFT gathers or copies nothing of these.
    stand_ins = {
        own: torch.empty(each.shape, dtype=each.dtype, device="meta")
        for own, each in state.items()
        if isinstance(each, torch.Tensor)
    }
    keys = {id(each): own for tensors in (state, stand_ins) for own, each in tensors.items()}
    adapter, config = model.active_adapter, model.active_peft_config
    # With this config, PEFT runs no prompt encoder and asks no server about the base model.
    model.peft_config[adapter] = quiet = copy.copy(config)
    quiet.inference_mode, quiet.base_model_name_or_path = True, None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            chosen = peft.get_peft_model_state_dict(model, stand_ins, adapter)
    finally:
        model.peft_config[adapter] = config
    return {name: keys.get(id(each), "") for name, each in chosen.items()}


def _embedding_keys(model: Any, state: dict[str, Any]) -> list[str]:
    """The keys of the input and output embeddings, except those that the adapter replaces."""
    layers = []
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        with contextlib.suppress(AttributeError, NotImplementedError):
            layers.append(getattr(model, getter)())
    keys = (
        without_wrappers(f"{name}.{inner}{tensor}")
        for name, module in model.named_modules()
        if module in layers
        for inner in ("", "base_layer.", "token_adapter.base_layer.")
        for tensor in ("weight", "bias")
    )
    return [own for own in keys if own in state]


def _is_resized(model: Any) -> bool | None:
    """Whether the vocabulary differs from the base model's. None if that is not on this node."""
    source = model.active_peft_config.base_model_name_or_path
    if not source:
        return False
    try:
        config = model.get_base_model().config
        base = type(config).from_pretrained(source, local_files_only=True)
        return bool(base.get_text_config().vocab_size != config.get_text_config().vocab_size)
    except (AttributeError, OSError, ValueError):
        return None
