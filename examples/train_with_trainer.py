"""Gives transformers' Trainer background checkpoints. It resumes bit for bit after a kill.

python examples/train_with_trainer.py FOLDER [--device cuda]
"""

import argparse
import random
import tempfile
from typing import Any

import numpy
import torch
import transformers

import headrace

STEPS = 100


class CheckpointingTrainer(transformers.Trainer):  # type: ignore[misc]
    """Saves to `run` at the Trainer's `save_steps`."""

    def __init__(self, run: headrace.Checkpoints, **options: Any) -> None:
        super().__init__(**options)
        unsupported = {
            "load_best_model_at_end": self.args.load_best_model_at_end,
            "restore_callback_states_from_checkpoint": (
                self.args.restore_callback_states_from_checkpoint
            ),
            "model_init": self.model_init,
            "fsdp": self.is_fsdp_enabled,
            "deepspeed": self.is_deepspeed_enabled,
        }
        if given := [name for name, value in unsupported.items() if value]:
            raise ValueError(f"CheckpointingTrainer does not support {', '.join(given)}")
        self._run = run
        self._generators = [random, numpy.random, torch.default_generator]
        self._generators += torch.cuda.default_generators

    def resume(self) -> None:
        """Trains from the last step, or from the start if the run has none."""
        self.create_optimizer()  # so that the step is verified with the optimizer's tensors
        if not (restored := self._run.restore(self._whole_state())):
            self.train()
            return
        self._restored_step = restored.step
        print(f"resuming after step {restored.step}")
        if restored.step >= self.args.max_steps > 0:
            return  # the Trainer would take one more step
        # The Trainer finds its place in the data from a file in the folder that it resumes from.
        with tempfile.TemporaryDirectory() as folder:
            self.state.save_to_json(f"{folder}/trainer_state.json")
            self.train(resume_from_checkpoint=folder)

    def _whole_state(self) -> dict[str, Any]:
        state = {
            "model": self.model,
            "optimizer": self.optimizer,
            "scheduler": self.lr_scheduler,
            "scaler": self.accelerator.scaler,
            "trainer": self.state,
            "rng": self._generators,
        }
        return {key: value for key, value in state.items() if value is not None}

    def _save_checkpoint(self, *_: Any, **__: Any) -> None:
        self._run.save(self.state.global_step, self._whole_state(), overlap=True)

    def _load_from_checkpoint(self, *_: Any, **__: Any) -> None:
        """`resume` has filled the model already."""

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """The Trainer has made its scheduler by now, which has reset the optimizer's rates."""
        if checkpoint and self._created_lr_scheduler:
            state = {"optimizer": self.optimizer, "scheduler": self.lr_scheduler}
            self._run.restore(state, self._restored_step)

    def _load_rng_state(self, *_: Any) -> None:
        """The Trainer calls this once it has skipped the batches that were done."""
        self._run.restore({"rng": self._generators}, self._restored_step, strict=False)


parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
arguments = parser.parse_args()

settings = transformers.TrainingArguments(
    arguments.folder,
    max_steps=STEPS,
    save_steps=10,
    use_cpu=arguments.device == "cpu",
    disable_tqdm=True,
)
torch.manual_seed(0)
config = transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2)
config.bos_token_id = config.eos_token_id = 0
model = transformers.GPT2LMHeadModel(config).to(settings.device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 10, STEPS)
data = [{"input_ids": each, "labels": each} for each in torch.randint(64, (300, 16))]

run = headrace.Checkpoints(arguments.folder, keep=3, group=torch.distributed.group.WORLD)
CheckpointingTrainer(
    run, model=model, args=settings, train_dataset=data, optimizers=(optimizer, scheduler)
).resume()
print(f"the weights add up to {sum(each.double().sum().item() for each in model.parameters())!r}")
