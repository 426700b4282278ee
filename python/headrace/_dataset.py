import dataclasses
import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from . import _frameworks, _native
from ._arguments import FrameworkName, Path, Route, Source, Verify, count_of, make_request, size_of
from ._dataset_arguments import (
    batch_range,
    flag_of,
    set_conversions,
    set_cut,
    set_documents,
    set_shuffle,
    shard_paths,
    state_of,
    weights_of,
)
from ._dataset_loaders import share_state_with_loader
from ._dataset_processes import ProcessTracker
from ._dataset_trainer import adapt_trainer
from ._engine import Engine
from ._errors import ArgumentError
from ._frameworks.base import stream_handle
from ._report import Report, warn_about


@dataclasses.dataclass(frozen=True, kw_only=True)
class DatasetReport(Report):
    """What one pass over an epoch did. docs/datasets.md describes each field."""

    batches: int
    records: int
    wait_seconds: float
    compute_seconds: float
    io_seconds: float
    overlap_factor: float
    limit: str
    prefetch_bytes: int
    read_bytes: int


class _Sampler:
    """Lightning sets the epoch only through `loader.sampler.set_epoch`."""

    def __init__(self, data: "Dataset") -> None:
        self._data = data

    def set_epoch(self, epoch: int) -> None:
        # Lightning may already have taken the epoch's first batch.
        if epoch != self._data.epoch:
            self._data.set_epoch(epoch)


class Dataset:
    """Batches of records from shards, which are read ahead while the consumer computes.

    Each `for` loop is one pass over the current epoch, and one that finishes advances the epoch.
    A batch is a tensor, or for safetensors shards a dict of tensors. It is filled by the next work
    on the stream. Other threads may ask for the state or the report meanwhile. A dataset can be
    pickled, and can be given to Lightning, to transformers' Trainer, or to a DataLoader.

    Args:
        shards: A file, a folder, a glob, or a list of those; each may be a URL. A dict of
            them to weights mixes them in those proportions.
        batch_size: A number, or (min, max) for batches of as many records as are ready.
        device: As for `load`. The same holds for `framework`, `verify`, `require` and `engine`.
        shuffle: "full" is a true permutation. True may read a few neighbouring records together.
        seed: Determines the shuffle, together with the epoch. It must be equal on every rank.
        rank: This and `world_size` default to those of PyTorch's or JAX's group when a loop
            starts, or else to RANK and WORLD_SIZE in the environment.
        drop_last: Leaves out a last batch that would be short.
        dtype: The batches' dtype. This and the next three may be dicts, keyed by field name.
        mean: Subtracted in float32. A number, or one for each channel.
        std: The divisor that is applied after `mean`.
        channel_axis: An axis of a record. None means the only one with that many channels.
        record_shape: Cuts raw files, and .npy files of one dimension, into records.
        stored_dtype: What raw files hold. None means what an llm.c or IDX header or a Megatron
            index says, or else `dtype`.
        header: The bytes to skip in each raw file.
        overlap: How much of its first dimension a record shares with the next.
        drop_partial: Leaves out what follows a file's last whole record.
        documents: Adds `cu_seqlens` and `max_seqlen` to each batch of tokens. For shards that do
            not say where documents begin, it is the token that ends each.
        shuffle_block_bytes: The size of a block, whose neighbouring records are read together.
            None means what docs/datasets.md says, or what a loaded state used.
        shuffle_window_bytes: The size of a window, whose blocks' records are permuted together.
            None means 256 MiB, or what a loaded state used.
        memory_budget: The most bytes on the device for records that are read ahead.
        stream: The consumer's stream. None means the one that is current as each batch is taken.
    """

    batch_sampler = None  # Lightning reads it wherever it finds a `sampler`

    def __init__(
        self,
        shards: Source | Mapping[Path, float],
        batch_size: int | tuple[int, int],
        *,
        device: object = None,
        framework: FrameworkName = "pt",
        shuffle: bool | Literal["full"] = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool = False,
        dtype: object = None,
        mean: object = None,
        std: object = None,
        channel_axis: int | Mapping[str, int] | None = None,
        record_shape: int | Iterable[int] | None = None,
        stored_dtype: object = None,
        header: int = 0,
        overlap: int = 0,
        drop_partial: bool = False,
        documents: bool | int = False,
        shuffle_block_bytes: int | str | None = None,
        shuffle_window_bytes: int | str | None = None,
        memory_budget: int | str | None = None,
        verify: Verify = "auto",
        require: Route | None = None,
        stream: object = None,
        engine: Engine | None = None,
    ) -> None:
        arguments = locals().copy()
        options = _native.DatasetOptions()
        paths = shard_paths(shards)
        if isinstance(shards, Mapping):
            options.weights = weights_of(shards)
        min_batch, options.largest_batch = batch_range(batch_size)
        set_shuffle(options, shuffle, shuffle_block_bytes, shuffle_window_bytes)
        set_documents(options, documents)
        options.drop_last = flag_of(drop_last, "drop_last")
        options.seed = count_of(seed, "seed")
        if rank is not None:
            options.rank = count_of(rank, "rank")
        if world_size is not None:
            options.world_size = count_of(world_size, "world_size")
        if memory_budget is not None:
            options.memory_budget = size_of(memory_budget, "memory_budget")
        set_cut(options, record_shape, stored_dtype, header, overlap, drop_partial)
        set_conversions(options, dtype, mean, std, channel_axis)
        if stream is not None:
            stream_handle(stream)
        request = make_request(verify=verify, require=require, engine=engine)
        self._adapter = _frameworks.named(framework)(device)
        self._adapter.prepare(request, None)
        self._native = _native.Dataset(paths, min_batch, options, request)
        self._processes = ProcessTracker(self._native, options.world_size)
        self._names = self._native.names()
        self._stream = stream
        self._batch_size = min_batch if options.largest_batch == min_batch else None
        del arguments["self"], arguments["stream"]
        arguments["shards"] = shards if isinstance(shards, Mapping) else paths
        self._arguments = arguments
        _fit_frameworks()
        self._processes.check_caller()
        self._processes.update()
        warn_about(self.report)

    def __len__(self) -> int:
        """The number of batches in an epoch, which is equal on every rank."""
        _fit_frameworks()  # a trainer that was imported later asks for the length first
        share_state_with_loader(self, sys._getframe(1))
        if self._batch_size is None:
            raise TypeError("with a range of batch sizes, the number of batches is not known")
        self._processes.update()
        return self._native.batches()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy opens the shards again, and has this dataset's position but not its stream."""
        return functools.partial(Dataset, **self._arguments), (), self._processes.to_pickle()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._processes.unpickle(*state)

    def __bool__(self) -> bool:
        self._processes.update()
        return self._native.batches() > 0

    def __iter__(self) -> Iterator[Any]:
        """Ends any other pass. The new one starts when its first batch is asked for: where a state
        was just loaded, or else at the start of the epoch."""
        self._processes.check_caller()
        self._processes.rewind()
        return self._batches()

    def _batches(self) -> Iterator[Any]:
        processes = self._processes
        own = processes.start_pass()
        adapter, is_array = self._adapter, self._names == [""]
        try:
            while processes.running is own:
                with adapter.on_stream(self._stream) as handle:
                    batch = processes.next(handle)
                if not batch:
                    return
                if not adapter.allocates:
                    batch = [
                        each if isinstance(each, int) else adapter.adopt(each) for each in batch
                    ]
                yield batch[0] if is_array else dict(zip(self._names, batch, strict=True))
        finally:
            if processes.running is own:
                self._native.stop()
                processes.running = None
        raise ArgumentError("this pass was ended by another, by set_epoch or by load_state_dict")

    @property
    def epoch(self) -> int:
        return self.state_dict()["epoch"]

    @property
    def sampler(self) -> _Sampler:
        """Has `set_epoch`, for trainers that expect a DataLoader."""
        return _Sampler(self)

    def set_epoch(self, epoch: int) -> None:
        """Setting the epoch of a state that was just loaded keeps the place in it."""
        self._processes.update()
        self._native.set_epoch(count_of(epoch, "epoch"))
        self._processes.note_choice(keeps_epoch=True)

    def state_dict(self) -> dict[str, int]:
        """The position after the last batch that was taken. It is equal on every rank."""
        return self._processes.state()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Makes the next pass resume from `state`. It may be of any world size. Raises if the
        records or their order differ otherwise."""
        self._processes.update()
        self._native.load_state_dict(state_of(state))
        self._processes.note_choice(keeps_epoch=False)

    def _check_state_dict(self, state: Mapping[str, int]) -> None:
        """Raises if `load_state_dict` would, and keeps the position."""
        self._processes.update()
        self._native.check_state_dict(state_of(state))

    def _skip_batches(self, count: int) -> None:
        """Makes the next pass start after that many batches of the epoch."""
        if self._batch_size is None:
            raise ArgumentError("with a range of batch sizes, a count of batches is no position")
        state = self.state_dict()
        share = state["records"] // state["world_size"]
        self.load_state_dict(state | {"position": min(share, count * self._batch_size)})

    @property
    def report(self) -> DatasetReport:
        """The report of the running pass, or else of the latest one."""
        return DatasetReport(**self._native.report().fields())


def _fit_frameworks() -> None:
    """Makes the frameworks that have been imported take a Dataset for what it is."""
    if iterable := getattr(sys.modules.get("torch.utils.data"), "IterableDataset", None):
        iterable.register(Dataset)
    if hasattr(trainer := sys.modules.get("transformers.trainer"), "Trainer"):
        adapt_trainer(trainer, Dataset)
