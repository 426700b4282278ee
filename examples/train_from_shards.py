"""Trains a tiny language model from shards of tokens. Kill it and start it again: it goes on with
the next batch, and ends with the same bits.

python examples/train_from_shards.py FOLDER [--device cuda]
"""

import argparse
from pathlib import Path
from typing import Any

import numpy
import torch

import headrace

VOCABULARY, CONTEXT, EPOCHS = 64, 32, 3

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
arguments = parser.parse_args()

# A made-up language, in which each token is one or two more than the last.
shards = arguments.folder / "tokens"
shards.mkdir(parents=True, exist_ok=True)
for shard in range(4):
    rises = numpy.random.default_rng(shard).integers(1, 3, 50_000 + 999 * shard)
    (rises.cumsum() % VOCABULARY).astype("uint16").tofile(shards / f"{shard}.bin")

data = headrace.Dataset(
    shards,
    batch_size=32,
    device=arguments.device,
    shuffle=True,
    drop_last=True,
    record_shape=CONTEXT + 1,
    overlap=1,  # a record's last token is only a target, and begins the next record
    drop_partial=True,
    stored_dtype=torch.uint16,
    dtype=torch.int64,
)

torch.manual_seed(0)
model = torch.nn.Sequential(
    torch.nn.Linear(VOCABULARY, 128), torch.nn.GELU(), torch.nn.Linear(128, VOCABULARY)
).to(arguments.device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.002)
state: dict[str, Any] = {"model": model, "optimizer": optimizer, "data": data, "losses": []}

run = headrace.Checkpoints(arguments.folder / "run", keep=2)
restored = run.restore(state)
step = restored.step if restored else 0
if restored:
    print(f"resuming after step {step}")

for epoch in range(data.epoch, EPOCHS):
    data.set_epoch(epoch)
    for tokens in data:
        logits = model(torch.nn.functional.one_hot(tokens[:, :-1], VOCABULARY).float())
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        step += 1
        if step % 50 == 1:
            state["losses"].append(loss.item())
            run.save(step, state)
    report = data.report
    print(f"epoch {epoch}: waited {report.wait_seconds:.3f} s; the limit is {report.limit}")

print(f"the loss went from {state['losses'][0]!r} to {state['losses'][-1]!r}")
