"""Trains with accelerate, and resumes bit for bit after a kill.

python examples/train_with_accelerate.py FOLDER [--device cuda]
accelerate launch examples/train_with_accelerate.py FOLDER
"""

import argparse

import accelerate
import torch

import headrace

EPOCHS = 4

parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
arguments = parser.parse_args()

accelerator = accelerate.Accelerator(cpu=arguments.device == "cpu")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
# With a generator of its own, starting a pass leaves the state of dropout's generator as it is.
order = torch.Generator()
loader = torch.utils.data.DataLoader(
    torch.utils.data.TensorDataset(torch.randn(3200, 8)), 32, shuffle=True, generator=order
)
model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)

generators = [torch.default_generator, *torch.cuda.default_generators]
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": generators}
if accelerator.scaler:
    state["scaler"] = accelerator.scaler
group = torch.distributed.group.WORLD  # None in a single process
run = headrace.Checkpoints(arguments.folder, keep=3, group=group)
step = 0
if restored := run.restore(state):
    step = restored.step
    accelerator.print(f"resuming after step {step}")

while step < EPOCHS * len(loader):
    epoch, done = divmod(step, len(loader))
    # An epoch's order must follow from its number, so that a resumed run skips the same batches.
    order.manual_seed(epoch)
    loader.set_epoch(epoch)
    for (inputs,) in accelerator.skip_first_batches(loader, done):
        optimizer.zero_grad()
        accelerator.backward((model(inputs).squeeze() - inputs.sum(1)).square().mean())
        optimizer.step()
        scheduler.step()
        step += 1
        if step % 30 == 0:
            run.save(step, state, overlap=True)

total = sum(each.double().sum().item() for each in model.parameters())
accelerator.print(f"the weights add up to {total!r}")
accelerator.end_training()
