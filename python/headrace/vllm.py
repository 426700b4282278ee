"""The plug-in behind `vllm serve --load-format headrace`. Nothing here is public."""

import copy
import functools
import glob
import itertools
import logging
import os
import re
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm
from vllm import distributed
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor import model_loader
from vllm.model_executor.model_loader import weight_utils
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight

from . import _native
from ._arguments import make_request, paths_of, size_of
from ._deferred.reader import DeferredReader
from ._engine import Engine, Options
from ._errors import ArgumentError, NotFoundError
from ._frameworks.torch import Torch
from ._progress import Job
from ._report import report_from, warn_about
from ._slices import from_native, layer_order

_OWN_KEYS = ("source", "device", "read_ahead", "verify", "require", "options")
_KEYS = (*_OWN_KEYS, "enable_weights_track", "enable_multithread_load", "num_threads")
# vLLM's download of the weights may leave these out, and each decides which files a load reads.
_ENTRY_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "headrace.json",
    "pytorch_model.bin.index.json",
)
_log = logging.getLogger("vllm.headrace")
# vLLM makes a new loader for each reload, and its configs take no new attributes. So these are kept
# here, by the id of a config, together with the config so that the id is not reused.
_first_models: dict[int, tuple[Any, str]] = {}
_marked_configs: dict[int, Any] = {}


class Loader(DefaultModelLoader):  # type: ignore[misc]
    """It keeps the default loader's `load_weights`, which checks that no parameter is left out."""

    def __init__(self, load_config: Any) -> None:
        settings = load_config.model_loader_extra_config
        if not isinstance(settings, dict) or not set(settings) <= set(_KEYS):
            raise ArgumentError(
                f"--model-loader-extra-config takes {', '.join(_KEYS)}; it is {list(settings)}"
            )
        plain = copy.copy(load_config)
        plain.model_loader_extra_config = {k: v for k, v in settings.items() if k not in _OWN_KEYS}
        super().__init__(plain)
        self.load_config = load_config
        self._settings, self._source = settings, settings.get("source")
        if self._source is not None and not (self._source and isinstance(self._source, str | Path)):
            raise ArgumentError(f"source must be a path or a URL, not {self._source!r}")
        if not isinstance(settings.get("options", {}), dict):
            raise ArgumentError(f"options must be a dict, not {settings['options']!r}")
        self._budget = size_of(settings.get("read_ahead", "256MiB"), "read_ahead")
        threads = {"threads": settings["num_threads"]} if settings.get("num_threads") else {}
        self._options = threads | settings.get("options", {})
        self._engine = Engine(Options(**self._options)) if self._options else None

    def download_model(self, model_config: Any) -> None:
        self._files_of(self.Source(self._location_of(model_config), model_config.revision))

    def load_model(self, vllm_config: Any, model_config: Any, *more: Any, **named: Any) -> Any:
        # Tying would drop a stored lm_head. vLLM looks for one only beside the config, so `source`
        # is searched here. vLLM ties the two again after the load if they are equal.
        config, location = model_config.hf_config, self._location_of(model_config)
        if location != model_config.model and getattr(config, "tie_word_embeddings", False):
            files = self._files_of(self.Source(location, model_config.revision))
            request = make_request(verify="auto", require=None, engine=self._engine)
            stored = _native.ModelReader(paths_of(files), request).tensors()
            if any(name.endswith("lm_head.weight") for name, _, _ in stored):
                config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
                model_config.word_embeddings_untied_by_checkpoint = True
        return super().load_model(vllm_config, model_config, *more, **named)

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Any]]:
        if model_config.quantization == "torchao":
            raise ArgumentError("torchao's checkpoints need vLLM's own loader")
        self.counter_before_loading_weights = time.perf_counter()
        primary = self.Source(
            self._location_of(model_config),
            model_config.revision,
            fall_back_to_pt=getattr(model, "fall_back_to_pt_during_load", True),
            allow_patterns_overrides=getattr(model, "allow_patterns_overrides", None),
            is_unused_weight=getattr(model, "is_unused_checkpoint_weight", None),
        )
        for source in (primary, *getattr(model, "secondary_weights", ())):
            yield from self._weights_of(source, model)

    def _location_of(self, model_config: Any) -> str:
        """`source` stands for the model that vLLM started with, until a reload names a path."""
        if self._source and not _is_other_draft(model_config) and self._is_first(model_config):
            return str(self._source)
        return str(model_config.model)

    def _is_first(self, model_config: Any) -> bool:
        # A reload's `weights_path` becomes `model`, which it may equal, and clears `model_weights`.
        # So `model_weights` is set once, to the value that vLLM assumes when it is empty.
        if id(model_config) not in _marked_configs:
            _marked_configs[id(model_config)] = model_config
            model_config.model_weights = model_config.model
        _, first = _first_models.setdefault(
            id(self.load_config), (self.load_config, model_config.model)
        )
        return bool(model_config.model == first and model_config.model_weights)

    def _files_of(self, source: Any) -> list[str]:
        patterns = source.allow_patterns_overrides
        folder = os.path.expanduser(source.model_or_path)
        if not os.path.exists(folder) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", folder):
            try:
                folder = self._download(source)
            except OSError as error:
                raise NotFoundError(
                    f"{folder}: is no local path, and cannot be downloaded from the hub: {error}"
                ) from error
        if source.subfolder:
            folder = os.path.join(folder, source.subfolder)
        if not os.path.isdir(folder):
            return [folder]
        if not patterns:
            return [folder, *_extra_files(Path(folder))]
        for pattern in patterns:
            if files := glob.glob(os.path.join(glob.escape(folder), pattern)):
                return sorted(files)
        raise NotFoundError(f"{folder}: has no file that matches {patterns}")

    def _download(self, source: Any) -> str:
        """Has vLLM download a model that is named on the hub. Returns the snapshot's folder."""
        name, patterns = source.model_or_path, source.allow_patterns_overrides
        where = {
            "cache_dir": self.load_config.download_dir,
            "revision": source.revision,
            "subfolder": source.subfolder,
        }
        download = functools.partial(
            weight_utils.download_weights_from_hf,
            name,
            ignore_patterns=self.load_config.ignore_patterns,
        )
        snapshot = Path(download(allow_patterns=patterns or ["*.safetensors"], **where))
        if not patterns:
            where["revision"] = snapshot.name  # a commit, since a branch may move meanwhile
            folder = snapshot / (source.subfolder or "")
            kinds = ["*.safetensors", "*.hrpack", "*.bin"] + ["*.pt"] * source.fall_back_to_pt
            for tried, kind in itertools.pairwise(kinds):
                if any(folder.rglob(tried)):
                    break
                download(allow_patterns=[kind], **where)
            for file in _ENTRY_FILES:
                weight_utils.download_safetensors_index_file_from_hf(name, file, **where)
        return str(snapshot)

    def _weights_of(self, source: Any, module: Any) -> Iterator[tuple[str, Any]]:
        files, settings = self._files_of(source), self._settings
        is_remote, is_unused = "://" in files[0], source.is_unused_weight or (lambda name: False)
        request = make_request(
            verify=settings.get("verify", "auto"),
            require=settings.get("require", None if is_remote else self._local_route()),
            engine=self._engine,
            names=lambda name: (
                not (is_unused(name) or should_skip_weight(name, self.local_expert_ids))
            ),
        )
        model = _native.ModelReader(paths_of(files), request)
        warn_about(report_from(model.report()))
        for name in model.unstored_names():
            if _is_wanted(module, source.prefix + name) and not is_unused(name):
                model.refuse_unstored(name)
        if self.load_config.release_weight_page_cache and not is_remote:
            found = (file for each in map(Path, files) for file in (each, *each.glob("*")))
            weight_utils.record_checkpoint_files([str(file) for file in found if file.is_file()])
        tensors = sorted(
            from_native(model.select(request)), key=lambda each: layer_order(each.name)
        )
        device = None if settings.get("device") is None else Torch(settings["device"]).device
        reader = DeferredReader(model, tensors, self._budget, device, is_remote)
        # A model may copy from a tensor long after it got it. The reader lasts until then.
        weakref.finalize(reader, _log_report, files, model)
        with tqdm(
            desc="Loading weights with Headrace",
            total=sum(each.bytes for each in tensors),
            unit="B",
            unit_scale=True,
            mininterval=1,
            bar_format=weight_utils._BAR_FORMAT,
            disable=not weight_utils.enable_tqdm(self.load_config.use_tqdm_on_load),
        ) as bar:
            try:
                for number, each in enumerate(tensors):
                    yield source.prefix + each.name, reader.tensor(number)
                    bar.update(each.bytes)
            finally:
                reader.drop_guesses()

    def _local_route(self) -> str | None:
        """Through the page cache, a drive gives each byte once, to all ranks and to a restart."""
        is_joined = distributed.model_parallel_is_initialized()
        if is_joined and distributed.get_world_group().world_size > 1:
            if config := get_current_vllm_config_or_none():
                # The engine then fills whole huge pages, which hold the other ranks' slices.
                os.environ.setdefault(
                    "LOCAL_WORLD_SIZE", str(config.parallel_config.local_world_size)
                )
            return "cached"
        is_left = "page_cache" in self._options or "HEADRACE_PAGE_CACHE" in os.environ
        return None if is_left or self.load_config.release_weight_page_cache else "cached"


def _extra_files(folder: Path) -> list[str]:
    """What vLLM's own loader reads beside a `model.safetensors` that has no index.

    Mistral's second copy of a model is left out, and so are the shards of an earlier save.
    """
    if not (folder / _ENTRY_FILES[0]).exists() or (folder / _ENTRY_FILES[1]).exists():
        return []
    is_other_model = re.compile(r"consolidated.*|model(-\d+-of-\d+|\.\w+)?").fullmatch
    files = sorted(folder.glob("[!.]*.safetensors"))
    return [str(file) for file in files if not is_other_model(file.stem)]


def _is_wanted(module: Any, name: str) -> bool:
    """Whether a stored name is that of a weight in one of the module's blocks.

    vLLM's own check does not notice that a linear layer's weight is missing. The layer itself may
    be fused under another name, and a head that is not stored is tied.
    """
    if not re.search(r"(?<!lm_head)\.(weight|bias)\w*$", name):
        return False
    try:
        module.get_submodule(name.rsplit(".", 2)[0])
    except AttributeError:
        return False
    return True


def _log_report(files: list[str], model: _native.ModelReader) -> None:
    report = Job("load", files).finish(report_from(model.report()))
    _log.info(
        "Headrace read %d bytes in %.2f s: %s",
        report.bytes,
        report.seconds,
        report.routes,
        extra={"report": report},
    )


def _is_other_draft(model_config: Any) -> bool:
    """A draft model shares the load config, and maybe not the weights."""
    speculation = getattr(get_current_vllm_config_or_none(), "speculative_config", None)
    target = speculation.target_model_config.model if speculation else None
    return bool(model_config.runner_type == "draft" and model_config.model != target)


@functools.cache
def register() -> None:
    """vLLM calls this in every process, and maybe twice."""
    model_loader.register_model_loader("headrace")(Loader)
