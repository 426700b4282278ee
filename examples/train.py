"""Trains a small model, with checkpoints. Kill it and start it again: it ends with the same bits.

python examples/train.py FOLDER [--device cuda]
"""

import argparse
from typing import Any

import torch

import headrace

STEPS = 300

parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
arguments = parser.parse_args()
device = torch.device(arguments.device)

torch.manual_seed(0)
model = torch.nn.Sequential(
    torch.nn.Linear(8, 256), torch.nn.GELU(), torch.nn.Dropout(0.05), torch.nn.Linear(256, 1)
).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
state: dict[str, Any] = {
    "model": model,
    "optimizer": optimizer,
    "scheduler": scheduler,
    "rng": [torch.default_generator, *torch.cuda.default_generators],
    "losses": [],
}

run = headrace.Checkpoints(arguments.folder, keep=3)
restored = run.restore(state)
if restored:
    print(f"resuming after step {restored.step}")

for step in range(restored.step + 1 if restored else 1, STEPS + 1):
    inputs = torch.randn(512, 8, device=device)
    loss = (model(inputs).squeeze() - inputs.sin().sum(1)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    if step % 20 == 0:
        state["losses"].append(loss.item())
        run.save(step, state)  # it is written while training goes on, and before the process exits

print(f"the loss went from {state['losses'][0]!r} to {state['losses'][-1]!r}")
