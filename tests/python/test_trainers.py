"""Lightning's plug-in, and the examples for other trainers."""

import argparse
import fractions
import os
import pickle
import signal
import subprocess
import sys

import files
import lightning
import pytest
import torch
import transformers
from native import ROOT
from training_ranks import PROCESSES

import headrace
from headrace.lightning import CheckpointIO

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Model(lightning.LightningModule):
    fatal_step = None

    def __init__(self, width=8, extra=None):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.BatchNorm1d(width))

    def training_step(self, batch):
        if self.global_step == self.fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)
        return (self.net(batch) - 1).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def fit(folder, device, fatal_step=None, plugins=None, **hyperparameters):
    model, last = Model(**hyperparameters), folder / "last.ckpt"
    model.fatal_step = fatal_step
    lightning.Trainer(
        accelerator=torch.device(device).type,
        max_epochs=4,
        plugins=[CheckpointIO()] if plugins is None else plugins,
        callbacks=lightning.pytorch.callbacks.ModelCheckpoint(folder, save_last=True),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(
        model,
        torch.utils.data.DataLoader(torch.arange(48.0).view(12, 4).sin(), 4),
        ckpt_path=last if last.exists() else None,
    )
    return model.state_dict()


def test_lightning_resumes_bit_for_bit_after_a_kill(tmp_path, device):
    victim = PROCESSES.Process(target=fit, args=(tmp_path / "killed", device, 7))
    victim.start()
    victim.join(120)
    assert victim.exitcode == -signal.SIGKILL
    assert CheckpointIO().load_checkpoint(tmp_path / "killed/last.ckpt")["global_step"] == 6
    files.assert_same(fit(tmp_path / "killed", device, 0), fit(tmp_path / "unbroken", device))
    assert sorted(os.listdir(tmp_path / "unbroken")) == ["epoch=3-step=12.ckpt", "last.ckpt"]


@pytest.mark.parametrize("plugins", [None, []], ids=["ours", "lightning's"])
def test_a_checkpoint_loads_outside_a_trainer(plugins, tmp_path, device):
    extra = argparse.Namespace(a=1) if plugins is None else 1
    wanted = fit(tmp_path, device, plugins=plugins, width=3, extra=extra)
    checkpoint = CheckpointIO().load_checkpoint(tmp_path / "last.ckpt")
    assert checkpoint["state_dict"]["net.0.weight"].is_cpu
    model = Model(**checkpoint["hyper_parameters"])
    model.load_state_dict(checkpoint["state_dict"])
    files.assert_same(model.state_dict(), wanted)
    assert model.hparams.extra == extra
    moved = CheckpointIO().load_checkpoint(tmp_path / "last.ckpt", device)
    assert moved["state_dict"]["net.0.weight"].device == torch.device(device)


def test_a_value_that_needs_pickle_loads_only_with_consent_and_damage_never(tmp_path):
    plugin, path = CheckpointIO(), tmp_path / "new/a.ckpt"
    plugin.save_checkpoint({"ratio": fractions.Fraction(1, 3), "t": torch.ones(2)}, path)
    with pytest.raises(pickle.UnpicklingError):
        plugin.load_checkpoint(path)
    assert plugin.load_checkpoint(path, weights_only=False)["ratio"] * 3 == 1
    path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    with pytest.raises(headrace.ChecksumError):
        plugin.load_checkpoint(path)


def test_the_standalone_package_takes_the_plugin():
    import pytorch_lightning

    trainer = pytorch_lightning.Trainer(accelerator="cpu", plugins=[plugin := CheckpointIO()])
    assert trainer.strategy.checkpoint_io is plugin


def test_the_accelerate_example_resumes_bit_for_bit_in_any_epoch(kill_and_resume, tmp_path, device):
    last_line = kill_and_resume("train_with_accelerate.py")
    example, folder = ROOT / "examples/train_with_accelerate.py", tmp_path / "killed"
    again = subprocess.check_output(
        [sys.executable, example, folder, "--device", device], text=True
    )
    assert again.splitlines() == ["resuming after step 390", last_line]


def example_trainer(folder, device, **settings):
    """The example's subclass, which is left to make its own optimizer and scheduler."""
    source = (ROOT / "examples/train_with_trainer.py").read_text()
    exec(source.partition("parser = ")[0], example := {})
    arguments = transformers.TrainingArguments(
        folder, max_steps=14, save_steps=5, warmup_steps=2, use_cpu=device == "cpu", **settings
    )
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2)
    data = [{"input_ids": each, "labels": each} for each in torch.randint(64, (32, 8))]
    return example["CheckpointingTrainer"](
        headrace.Checkpoints(folder),
        model=transformers.GPT2LMHeadModel(config),
        args=arguments,
        train_dataset=data,
        eval_dataset=data,
    )


def test_the_trainer_example_resumes_an_optimizer_that_the_trainer_made(tmp_path, device):
    (unbroken := example_trainer(tmp_path, device)).resume()
    for step in (10, 14):
        headrace.Checkpoints(tmp_path).remove(step)
    (resumed := example_trainer(tmp_path, device)).resume()
    assert resumed._restored_step == 5
    files.assert_same(resumed.model.state_dict(), unbroken.model.state_dict())


def test_the_trainer_example_refuses_what_it_would_ignore(tmp_path, device):
    with pytest.raises(ValueError, match="does not support load_best_model_at_end"):
        example_trainer(
            tmp_path, device, load_best_model_at_end=True, eval_strategy="steps", eval_steps=5
        )


def test_the_trainer_example_resumes_and_takes_no_step_past_its_end(
    kill_and_resume, tmp_path, device
):
    kill_and_resume("train_with_trainer.py")
    example, folder = ROOT / "examples/train_with_trainer.py", tmp_path / "killed"
    subprocess.run([sys.executable, example, folder, "--device", device], check=True)
    assert headrace.Checkpoints(folder).steps()[-1] == 100


def test_the_example_saves_when_it_is_told_to_stop(tmp_path, device):
    def command(folder):
        return [sys.executable, ROOT / "examples/save_on_sigterm.py", folder, "--device", device]

    with subprocess.Popen(command(tmp_path / "a"), stdout=subprocess.PIPE, text=True) as stopped:
        assert stopped.stdout.readline() == "training\n"
        stopped.terminate()
        step = int(stopped.stdout.read().split()[-1])
    assert stopped.returncode == 128 + signal.SIGTERM
    assert headrace.Checkpoints(tmp_path / "a").steps()[-1] == step
    resumed, unbroken = (
        subprocess.check_output(command(tmp_path / name), text=True).splitlines() for name in "ab"
    )
    assert (resumed[0], resumed[-1]) == (f"resuming after step {step}", unbroken[-1])
