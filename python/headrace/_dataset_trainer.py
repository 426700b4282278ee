"""Lets transformers' Trainer take a Dataset as its `train_dataset` or `eval_dataset`.

The Trainer has no public way to take batches: it would batch a Dataset's batches again, and divide
them among the ranks a second time. So two of its functions are wrapped. They behave as before for
any other dataset.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any


@functools.cache
def adapt_trainer(module: Any, dataset_class: type) -> None:
    """`module` is transformers.trainer."""
    get_dataloader = module.Trainer._get_dataloader
    skip_first_batches = getattr(module, "skip_first_batches", None)

    @functools.wraps(get_dataloader)
    def get_own_dataloader(trainer: Any, dataset: Any, *arguments: Any, **keywords: Any) -> Any:
        if not isinstance(dataset, dataset_class):
            return get_dataloader(trainer, dataset, *arguments, **keywords)
        collator = trainer.data_collator
        if (
            collator is module.default_data_collator
            or type(collator) is module.DataCollatorWithPadding
        ):
            trainer._set_signature_columns_if_needed()
            keys = trainer._signature_columns if trainer.args.remove_unused_columns else None
            return _TrainerLoader(dataset, functools.partial(_model_inputs, keys=keys))
        collate = trainer._get_collator_with_removed_columns(collator)
        return _TrainerLoader(dataset, lambda batch: collate(_records(batch)))

    def skip_own_batches(loader: Any, count: int) -> Any:
        if not isinstance(loader, _TrainerLoader):
            return skip_first_batches(loader, count)  # type: ignore[misc]
        return _TrainerLoader(loader.data, loader.collate, count)

    module.Trainer._get_dataloader = get_own_dataloader
    module.skip_first_batches = skip_own_batches


class _TrainerLoader:
    """The batches of a Dataset, of which the next loop skips the first `skipped` unread."""

    def __init__(self, data: Any, collate: Callable[[Any], Any], skipped: int = 0) -> None:
        self.data, self.collate, self._skipped = data, collate, skipped
        self.set_epoch = data.set_epoch
        self.dataset = range(data.state_dict()["records"])  # the Trainer counts examples by it

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator[Any]:
        if self._skipped:
            self.data._skip_batches(self._skipped)
            self._skipped = 0
        return map(self.collate, self.data)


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
    starts = inputs.pop("cu_seqlens") if inputs.pop("max_seqlen", None) else None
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
