"""transformers' own `from_pretrained`, with the engine reading the weights wherever they are."""

import contextlib
import contextvars
import json
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from . import _hooks, _native
from ._arguments import Route, Verify, make_request, path_of
from ._engine import Engine
from ._errors import ArgumentError, NotFoundError, RouteError
from ._frameworks.torch import Torch
from ._hooks.opened import Opened
from ._hooks.packed_names import other_files, packed_file
from ._hooks.safe_open import shard_opener
from ._hooks.transformers import index_listener
from ._mirror import Mirror
from ._report import Report, merge_reports, report_from

__all__ = ["from_pretrained"]

_T = TypeVar("_T")
_HUB_ARGUMENTS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
_CONFIG_NAMES = ("config.json", "adapter_config.json")
_PLACING_ARGUMENTS = ("device_map", "distributed_config", "tp_plan", "tp_size", "device_mesh")


class _ModelReport(Report):
    """Pickles as a dict, so that a model which torch.save wrote whole needs no Headrace."""

    def __reduce__(self) -> Any:
        return dict, (self.to_dict(),)

    def __deepcopy__(self, memo: object) -> "_ModelReport":
        return self


def from_pretrained(
    model_class: Any,
    source: str | os.PathLike[str],
    *,
    device: object = None,
    dtype: Any = "auto",
    verify: Verify = "auto",
    require: Route | None = None,
    stream: object = None,
    engine: Engine | None = None,
    **arguments: Any,
) -> Any:
    """Calls `model_class.from_pretrained`, and gives the model its report as `headrace_report`.

    Args:
        model_class: A model's class, or one such as AutoModelForCausalLM.
        source: A folder, a URL, a file of weights beside its config.json, or a name on the hub.
        device: None means the current GPU. `device_map` may be given instead.
        dtype: As in transformers.
        arguments: Go to transformers, but for `verify`, `require`, `stream` and `engine`.
    """
    if not hasattr(model_class, "from_pretrained"):
        raise ArgumentError(f"the first argument must be a class of transformers: {model_class!r}")
    _place(arguments, device)
    if arguments.get("torch_dtype") is None:
        arguments["dtype"] = dtype
    arguments.pop("disable_mmap", None)  # It would bypass the engine, whose tensors are copies.
    name = os.path.expanduser(os.fsdecode(path_of(source)))
    request = make_request(verify=verify, require=require, engine=engine)
    wants_info = arguments.pop("output_loading_info", False)
    with contextlib.ExitStack() as stack:
        own = mirror = stack.enter_context(_mirror_if_needed(name, arguments, request))
        folder, adapter = own.folder if own else name, None
        # transformers cannot read an adapter's base at a URL, so it gets the two in turn.
        if "://" in (base := _base_of_adapter(folder, arguments)):
            adapter = _take_adapter_arguments(folder, arguments)
            mirror = stack.enter_context(_mirror_if_needed(base, arguments, request))
        mirrors = [each for each in {own, mirror} if each]
        weights = _Weights(mirrors, verify=verify, require=require, stream=stream, engine=engine)
        with _hooks.enabled(), weights.serving():
            model, info = model_class.from_pretrained(
                mirror.folder if mirror else name, output_loading_info=True, **arguments
            )
            weights.check(model, info["missing_keys"])
            if mirror:
                _rename(model, mirror.folder, _recorded_name(mirror.source))
            if adapter:
                info = model.load_adapter(**adapter).to_dict()
    model.headrace_report = _ModelReport(**weights.report.to_dict())
    return (model, info) if wants_info else model


def _place(arguments: dict[str, Any], device: object) -> None:
    if all(arguments.get(key) is None for key in _PLACING_ARGUMENTS):
        arguments["device_map"] = {"": Torch(device).device}
    elif device is not None:
        raise ArgumentError("give device or device_map, not both")


@contextlib.contextmanager
def _mirror_if_needed(
    name: str, arguments: dict[str, Any], request: _native.Request
) -> Iterator[Mirror | None]:
    """transformers itself reads a local folder or a name on the hub, packed or not."""
    location = name
    if subfolder := arguments.get("subfolder"):
        location = os.fsdecode(_native.inside(path_of(name), path_of(subfolder)))
    is_url = "://" in name
    if is_url and (unused := [key for key in _HUB_ARGUMENTS if arguments.get(key)]):
        raise ArgumentError(
            f"{unused[0]} is for a name on the hub; a URL holds its revision, as in "
            "hf://org/repo@revision, and takes HF_TOKEN and HEADRACE_CACHE_DIR"
        )
    has_manifest = os.path.exists(os.path.join(location, _native.MANIFEST_NAME))
    if not (is_url or has_manifest or os.path.isfile(location)):
        yield None
        return
    arguments.pop("subfolder", None)
    with tempfile.TemporaryDirectory(prefix="headrace-") as folder:
        mirror = Mirror(location, folder, request)
        # transformers may look for an adapter's config by listing the folder, so it is fetched now.
        found = [mirror.has(os.path.join(folder, each)) for each in _CONFIG_NAMES]
        if not any(found) and arguments.get("config") is None:
            shown = os.fsdecode(_native.redacted(path_of(location)))
            raise NotFoundError(f"{shown}: has no config.json; put one there, or pass config=")
        yield mirror


def _base_of_adapter(folder: str, arguments: dict[str, Any]) -> str:
    """The base that transformers would load for an adapter. Empty for any other model."""
    from transformers.utils.import_utils import is_peft_available
    from transformers.utils.peft_utils import find_adapter_config_file

    adapter = _take_adapter_arguments(folder, dict(arguments))
    place = adapter["peft_model_id"]
    if not is_peft_available() or os.path.exists(os.path.join(place, "config.json")):
        return ""
    if (path := find_adapter_config_file(place, **adapter["adapter_kwargs"])) is None:
        return ""
    with open(path, encoding="utf-8") as file:
        return str(json.load(file).get("base_model_name_or_path") or "")


def _take_adapter_arguments(folder: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Moves the arguments that are about an adapter into those of `load_adapter`."""
    own = {key: arguments.pop(key) for key in (*_HUB_ARGUMENTS, "subfolder") if key in arguments}
    own |= arguments.pop("adapter_kwargs", None) or {}
    if os.path.isdir(folder):
        folder = os.path.join(folder, own.pop("subfolder", None) or "")
    name = arguments.pop("adapter_name", None)
    return {"peft_model_id": folder, "adapter_name": name, "adapter_kwargs": own}


def _recorded_name(source: str) -> str:
    """The name by which other tools, such as PEFT, find the model again."""
    if on_hub := re.match("hf://([^/@]+/[^/@]+)", source):
        return on_hub[1]
    if os.path.isfile(source):
        return os.path.dirname(source) or os.curdir
    return os.fsdecode(_native.redacted(path_of(source)))


def _rename(model: Any, old: str, new: str) -> None:
    for module in model.modules():
        for holder in (module, getattr(module, "config", None)):
            if getattr(holder, "name_or_path", None) == old:
                holder.name_or_path = new  # type: ignore[union-attr]


@contextlib.contextmanager
def _having(variable: contextvars.ContextVar[_T], value: _T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class _Weights:
    """Opens each file of weights that transformers asks for. All the shards of an index share one
    open model, so that the index decides between shards, and read-ahead goes across them."""

    def __init__(self, mirrors: list[Mirror], **options: Any) -> None:
        self._mirrors, self._options = mirrors, options
        self._models: dict[tuple[str, str, str], Opened] = {}
        self._shards: dict[str, tuple[Opened, list[str]]] = {}
        self._has_other_files = False  # than plain local ones
        self.report: Report

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        try:
            with (
                _having(shard_opener, self._open_shard),
                _having(index_listener, self._open_index),
                _having(other_files, lambda path: any(each.has(path) for each in self._mirrors)),
            ):
                yield
        finally:
            reports = [opened.close() for opened in self._models.values()]
        self.report = (
            merge_reports(reports) if reports else report_from(_native.ReportBuilder().report())
        )

    def check(self, model: Any, missing: Iterable[str]) -> None:
        """Raises for what transformers has accepted, and Headrace's arguments or rules do not."""
        if not self._models and (self._options["require"] or self._options["verify"] is True):
            raise RouteError(
                "require and verify=True cannot be met, since PyTorch read the weights"
            )
        if self._has_other_files and "disk" in getattr(model, "hf_device_map", {}).values():
            raise ArgumentError(
                "offloading to disk reads the model's files again later, so they must be plain "
                "local files; make those with `headrace cp` or `headrace unpack`"
            )
        prefix = f"{model.base_model_prefix}."
        for opened in self._models.values():
            for key in sorted(missing):
                for name in (key, prefix + key, key.removeprefix(prefix)):
                    opened.model.refuse_unstored(name)

    def _open(self, path: str, framework: str = "pt", device: object = "cpu") -> Opened:
        key = path, framework, str(device)
        if key not in self._models:
            found = filter(None, (each.source_of(path) for each in self._mirrors))
            source = next(found, path)
            source = packed_file(source) or source  # An adapter's base may be outside the mirrors.
            self._models[key] = Opened(source, framework, device, **self._options)
        return self._models[key]

    def _open_index(self, index: str, files: Sequence[str], weight_map: dict[str, str]) -> None:
        if not all(file.endswith(".safetensors") for file in files):
            return
        opened = self._open(index)
        listed = dict(zip(sorted(set(weight_map.values())), files, strict=True))
        self._shards |= {file: (opened, []) for file in files}
        for name in opened.tensors:
            self._shards[listed.get(weight_map.get(name, ""), files[-1])][1].append(name)

    def _open_shard(
        self, filename: Any, framework: str, device: object
    ) -> tuple[Opened, Collection[str]]:
        path = os.fsdecode(filename)
        self._has_other_files |= not os.path.exists(path)
        if path in self._shards and (framework, device) == ("pt", "cpu"):
            return self._shards[path]
        opened = self._open(path, framework, device)
        return opened, opened.tensors
