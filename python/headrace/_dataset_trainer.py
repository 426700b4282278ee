"""Lets transformers' Trainer take a Dataset as its `train_dataset` or `eval_dataset`.

The Trainer has no public way to take batches: it would batch a Dataset's batches again, and divide
them among the ranks a second time. So two of its functions are wrapped. They behave as before for
any other dataset.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ._errors import MismatchError
from ._log import warn

_STATE_KEY = "headrace.Dataset"  # among the `stateful_callbacks` of trainer_state.json


@functools.cache
def adapt_trainer(module: Any, dataset_class: type) -> None:
    """`module` is transformers.trainer."""
    get_dataloader = module.Trainer._get_dataloader
    skip_first_batches = getattr(module, "skip_first_batches", None)

    @functools.wraps(get_dataloader)
    def get_own_dataloader(trainer: Any, dataset: Any, *arguments: Any, **keywords: Any) -> Any:
        if not isinstance(dataset, dataset_class):
            return get_dataloader(trainer, dataset, *arguments, **keywords)
        if keywords.get("is_training"):
            return _TrainingLoader(dataset, _collator(module, trainer), trainer)
        if dataset is trainer.train_dataset:  # a second pass would end the training's pass
            dataset = dataset_class(**dataset._arguments)
        return _TrainerLoader(dataset, _collator(module, trainer))

    def skip_own_batches(loader: Any, count: int) -> Any:
        if not isinstance(loader, _TrainingLoader):
            return skip_first_batches(loader, count)  # type: ignore[misc]
        loader.skipped = count
        return loader

    module.Trainer._get_dataloader = get_own_dataloader
    module.skip_first_batches = skip_own_batches


def _collator(module: Any, trainer: Any) -> Callable[[Any], Any]:
    collator = trainer.data_collator
    if collator is module.default_data_collator or type(collator) is module.DataCollatorWithPadding:
        trainer._set_signature_columns_if_needed()
        keys = trainer._signature_columns if trainer.args.remove_unused_columns else None
        return functools.partial(_model_inputs, keys=keys)
    collate = trainer._get_collator_with_removed_columns(collator)
    return lambda batch: collate(_records(batch))


class _TrainerLoader:
    """The batches of a Dataset, as a model's arguments."""

    def __init__(self, data: Any, collate: Callable[[Any], Any]) -> None:
        self.data, self.collate = data, collate
        self.set_epoch = data.set_epoch
        self.dataset = range(data.state_dict()["records"])  # the Trainer counts examples by it

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator[Any]:
        return map(self.collate, self.data)


class _TrainingLoader(_TrainerLoader):
    """Keeps the Dataset's state in the Trainer's state, which each checkpoint holds.

    A resumed Trainer derives its epoch and its place from a count of steps, which means other
    records at another batch size or world size. So after a resume, each of the Trainer's epochs
    gets as many batches as it expects, from wherever the Dataset is in its own epochs.
    """

    def __init__(self, data: Any, collate: Callable[[Any], Any], trainer: Any) -> None:
        super().__init__(data, collate)
        self.skipped = 0  #: The batches that the Trainer leaves out of its next epoch.
        self._trainer = trainer
        self._is_resumed: bool | None = None  # unknown until the Trainer has read its checkpoint

    def __iter__(self) -> Iterator[Any]:
        if not self._trainer.is_in_train:
            return super().__iter__()
        states = self._trainer.state.stateful_callbacks
        skipped, self.skipped = self.skipped, 0
        self._is_resumed = self._is_resumed is not False and self._load(states.get(_STATE_KEY))
        if self._is_resumed:
            epochs = itertools.chain.from_iterable(itertools.repeat(self.data))
            count = len(self) - skipped if self.data._batch_size else None
            return self._noting_states(itertools.islice(epochs, count), states)
        if skipped:
            self.data._skip_batches(skipped)
        return self._noting_states(self.data, states)

    def _load(self, state: dict[str, int] | None) -> bool:
        if state is None or self._trainer.args.ignore_data_skip or not self.data:
            return False
        try:
            self.data.load_state_dict(state)
        except MismatchError as error:  # training may rightly go on with other data
            warn(f"the dataset resumes by the Trainer's count of steps, since {error}")
            return False
        return True

    def _noting_states(self, batches: Iterable[Any], states: dict[str, Any]) -> Iterator[Any]:
        for batch in batches:
            states[_STATE_KEY] = self.data.state_dict()
            yield self.collate(batch)


def _records(batch: Any) -> list[Any]:
    if not isinstance(batch, dict):
        return list(batch)
    if "max_seqlen" in batch:
        batch = _model_inputs(batch, None)
    return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]


def _model_inputs(batch: Any, keys: list[str] | None) -> dict[str, Any]:
    """A batch as a model's arguments. Tokens without labels are their own labels."""
    import torch

    inputs = dict(batch) if isinstance(batch, dict) else {"input_ids": batch}
    has_documents = inputs.pop("max_seqlen", None)
    inputs = {key: torch.as_tensor(value) for key, value in inputs.items()}
    starts = inputs.pop("cu_seqlens") if has_documents else None
    for ours, theirs in (("tokens", "input_ids"), ("label", "labels")):
        if ours in inputs and theirs not in inputs:
            inputs[theirs] = inputs.pop(ours)
    if "input_ids" in inputs:
        tokens = inputs["input_ids"] = inputs["input_ids"].long()
        inputs.setdefault("labels", tokens)
        if starts is not None:
            # A model tells the documents apart by positions that start again at 0.
            places = torch.arange(tokens.numel(), device=tokens.device)
            firsts = starts[torch.searchsorted(starts, places, right=True) - 1]
            inputs["position_ids"] = (places - firsts).view_as(tokens)
            inputs["labels"] = tokens.masked_fill(inputs["position_ids"] == 0, -100)
    if "labels" in inputs and not inputs["labels"].is_floating_point():
        inputs["labels"] = inputs["labels"].long()
    return {key: value for key, value in inputs.items() if keys is None or key in keys}
