"""`from_pretrained` of transformers 5, with Headrace reading the weights."""

import contextlib
import functools
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from . import _hub, _native
from ._arguments import Verify, make_request, path_of, text_of
from ._engine import Engine
from ._errors import ArgumentError, NotFoundError
from ._frameworks.dtypes import can_fill, stored_name
from ._frameworks.torch import Torch
from ._report import report_from, warn_about
from ._slices import SliceReader, TensorSlice, from_native

__all__ = ["from_pretrained"]

_READ_AHEAD = 256 << 20
_HUB_ARGUMENTS = (
    "revision",
    "token",
    "cache_dir",
    "local_files_only",
    "force_download",
    "subfolder",
)
_KERNEL_ARGUMENTS = ("attn_implementation", "experts_implementation")
_UNSUPPORTED = (
    *("quantization_config", "gguf_file", "variant", "state_dict", "adapter_kwargs", "proxies"),
    *("tp_plan", "tp_size", "device_mesh", "distributed_config", "offload_folder"),
    "trust_remote_code",
)


def from_pretrained(
    model_class: Any,
    source: str | os.PathLike[str],
    *,
    device: object = None,
    dtype: Any = "auto",
    verify: Verify = "auto",
    require: str | None = None,
    stream: object = None,
    engine: Engine | None = None,
    **arguments: Any,
) -> Any:
    """Gives what `model_class.from_pretrained` would, with the report as `headrace_report`.

    Args:
        model_class: A model's class, or one such as AutoModelForCausalLM.
        source: A folder, a URL, a file of weights beside its config.json, or a name on the hub.
        device: None means the current GPU. `device_map` may be given instead.
        dtype: As in transformers.
        arguments: Go to transformers, but for `verify`, `require`, `stream` and `engine`.
    """
    _refuse_unsupported(arguments)
    if device is not None and arguments.get("device_map") is not None:
        raise ArgumentError("give device or device_map, not both")
    device_map = arguments.pop("device_map", None)
    if device_map is None:
        device_map = {"": Torch(device).device}
    if isinstance(device_map, Mapping) and "disk" in device_map.values():
        _refuse("offloading to disk")
    if isinstance(device_map, Mapping):  # transformers' threads have another current GPU
        device_map = {
            key: Torch(each).device if str(each) == "cuda" else each
            for key, each in device_map.items()
        }
    hub = {key: arguments.pop(key) for key in _HUB_ARGUMENTS if key in arguments}
    name = os.fsdecode(path_of(source))
    redacted = os.fsdecode(_native.redacted(path_of(name)))
    if "://" in name and (unused := [key for key in hub if hub[key] and key != "subfolder"]):
        raise ArgumentError(
            f"{unused[0]} is for a name on the hub; a URL holds its revision, as in "
            "hf://org/repo@revision, and takes HF_TOKEN and HEADRACE_CACHE_DIR"
        )
    request = make_request(verify=verify, require=require, engine=engine)
    location = _hub.inside(_hub.locate(name, **hub), hub.get("subfolder"))
    files = _native.PretrainedFolder(path_of(location), request)
    dtype = arguments.pop("torch_dtype", None) or dtype
    gives_info = arguments.pop("output_loading_info", False)

    with _configs_of(files, redacted, "config" in arguments) as folder:
        given, is_auto = dict(arguments), hasattr(model_class, "_model_mapping")
        model_class, config, arguments = _resolve(model_class, folder, arguments)
        configured = getattr(config, "transformers_weights", None)
        if configured is not None:
            configured = text_of(configured, "the config's transformers_weights")
        opened = _native.ModelReader([files.weights(configured)], request)
        weights = _Weights(opened, from_native(opened.select(request)), stream)
        if arguments.get("generation_config") is None and model_class.can_generate():
            arguments["generation_config"] = _generation_config(
                folder, arguments if is_auto else given
            )
        with contextlib.closing(weights.reader):
            model, info = model_class.from_pretrained(
                None,
                config=config,
                state_dict=weights.state_dict(),
                dtype=dtype,
                device_map=device_map,
                output_loading_info=True,
                **arguments,
            )
    _refuse_unstored(opened, model, info["missing_keys"])
    model.name_or_path = model.config.name_or_path = redacted
    model.headrace_report = warn_about(report_from(opened.report()))
    return (model, info) if gives_info else model


def _refuse(what: str) -> None:
    raise ArgumentError(f"{what} is not supported; use transformers' own from_pretrained")


def _refuse_unsupported(arguments: dict[str, Any]) -> None:
    if int(transformers.__version__.split(".")[0]) < 5:
        _refuse(f"transformers {transformers.__version__}, which is older than 5,")
    for key in _UNSUPPORTED:
        if arguments.pop(key, None):
            _refuse(key)
    if arguments.pop("use_safetensors", None) is False:
        _refuse("use_safetensors=False")


def _refuse_unstored(opened: _native.ModelReader, model: Any, missing: Iterable[str]) -> None:
    """Raises for a weight that stayed random although the index lists it."""
    prefix = f"{model.base_model_prefix}."
    for key in sorted(missing):
        for name in (key, prefix + key, key.removeprefix(prefix)):
            opened.refuse_unstored(name)


@contextlib.contextmanager
def _configs_of(files: _native.PretrainedFolder, name: str, has_config: bool) -> Iterator[Path]:
    """A local folder with the configs, which are of the same revision as the weights."""
    if files.read("adapter_config.json") is not None:
        _refuse(f"{name} holds a PEFT adapter, which")
    with tempfile.TemporaryDirectory(prefix="headrace-") as folder:
        for file in ("config.json", "generation_config.json"):
            if (text := files.read(file)) is not None:
                Path(folder, file).write_bytes(text.removeprefix(b"\xef\xbb\xbf"))
            elif file == "config.json" and not has_config:
                raise NotFoundError(f"{name}: has no config.json; put one there, or pass config=")
        yield Path(folder)


def _resolve(model_class: Any, folder: Path, arguments: dict[str, Any]) -> tuple[Any, Any, Any]:
    """The class that an Auto class stands for, its config, and the arguments that are left."""
    mapping = getattr(model_class, "_model_mapping", None)
    if mapping is None and not hasattr(model_class, "config_class"):
        raise ArgumentError(f"the first argument must be a class of transformers: {model_class!r}")
    config = arguments.pop("config", None)
    if not isinstance(config, transformers.PreTrainedConfig):
        chosen_kernels = {key for key in _KERNEL_ARGUMENTS if arguments.get(key) is not None}
        reader = model_class.config_class if mapping is None else transformers.AutoConfig
        refusal = {} if mapping is None else {"trust_remote_code": False}
        config, arguments = reader.from_pretrained(
            config or folder, return_unused_kwargs=True, **refusal, **arguments
        )
        arguments.pop("name_or_path", None)
        _refuse_hub_kernels(config, chosen_kernels)
    for key in ("quantization_config", "extra_files"):
        if getattr(config, key, None):
            _refuse(f"a model whose config has {key}")
    if mapping is None:
        return model_class, config, arguments
    if type(config) not in mapping:
        raise ArgumentError(f"{model_class.__name__} has no model for a {type(config).__name__}")
    found = mapping[type(config)]
    choices = found if isinstance(found, list | tuple) else [found]
    named = [each for each in choices if each.__name__ in (config.architectures or ())]
    chosen = (named or choices)[0]
    takes_text_config = chosen.config_class is config.sub_configs.get("text_config")
    return chosen, config.get_text_config() if takes_text_config else config, arguments


def _refuse_hub_kernels(config: Any, chosen: set[str]) -> None:
    """transformers would download and import a kernel "org/repo", and no file may run code."""
    for key in set(_KERNEL_ARGUMENTS) - chosen:
        if "/" in str(kernel := getattr(config, f"_{key}", None)):
            raise ArgumentError(
                f"config.json names code on the hub, {kernel!r}, as its {key}; pass {key}= yourself"
            )
    for name in getattr(config, "sub_configs", ()):
        _refuse_hub_kernels(getattr(config, name, None), chosen)


def _generation_config(folder: Path, arguments: dict[str, Any]) -> Any:
    known = transformers.GenerationConfig().to_dict()
    changes = {key: value for key, value in arguments.items() if key in known}
    read = functools.partial(transformers.GenerationConfig.from_pretrained, **changes)
    if (folder / "generation_config.json").exists():
        return read(folder)
    if (folder / "config.json").exists():
        return read(folder, config_file_name="config.json", _from_model_config=True)
    return None


class _Weights:
    """A model's weights, which are read as transformers asks for them.

    transformers first reserves the model's memory, and then asks for each tensor with a device and
    a dtype. So nothing is read before that, and reading ahead follows the requests so far.
    """

    def __init__(
        self, opened: _native.ModelReader, slices: list[TensorSlice], stream: object
    ) -> None:
        def transformers_order(weight: TensorSlice) -> list[tuple[str, int]]:
            words = weight.name.split(".")
            return [
                ("", int(word)) if re.fullmatch("[0-9]+", word) else (word, 0) for word in words
            ]

        self.slices = sorted(slices, key=transformers_order)
        self.reader = SliceReader(opened, self.slices, _READ_AHEAD, stream)
        self._stream = stream
        self._adapters: dict[object, Torch] = {}

    def state_dict(self) -> dict[str, "_Weight"]:
        weights = {each.name: _Weight(self, number) for number, each in enumerate(self.slices)}
        return dict(sorted(weights.items()))

    def read(self, number: int, device: object, dtype: torch.dtype | None) -> Any:
        stored = self.slices[number].dtype
        wanted = stored if dtype is None else stored_name(dtype)
        adapter = self._adapters.setdefault(device, Torch(device))
        taken = self.reader.take(number, adapter, wanted if can_fill(wanted, stored) else stored)
        result = taken.to(dtype=dtype)
        if result is not taken and self._stream is not None:
            # The memory of `taken` goes back to the user's stream, but the current one reads it.
            adapter.synchronize()
        return result


class _Weight:
    """Stands for a stored tensor until `to` says what it is to become."""

    def __init__(self, weights: _Weights, number: int) -> None:
        self._weights, self._number = weights, number
        self._slice = weights.slices[number]

    @property
    def dtype(self) -> Any:
        return Torch("cpu").native_dtype(self._slice.dtype)

    def is_floating_point(self) -> bool:
        return bool(self.dtype.is_floating_point)

    def get_dtype(self) -> str:
        return self._slice.dtype

    def get_shape(self) -> list[int]:
        return list(self._slice.shape)

    def __getitem__(self, index: object) -> Any:
        return self if index is Ellipsis else self.to()[index]

    def to(self, device: object = None, dtype: torch.dtype | None = None) -> Any:
        return self._weights.read(self._number, "cpu" if device is None else device, dtype)
