"""Saves a last step when the scheduler sends SIGTERM, and resumes from it when started again.

python examples/save_on_sigterm.py FOLDER [--device cuda]
"""

import argparse
import signal
import sys
import threading

import torch

import headrace

STEPS = 1000

parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
arguments = parser.parse_args()

torch.manual_seed(0)
model = torch.nn.Linear(64, 1, device=arguments.device)
optimizer = torch.optim.AdamW(model.parameters())
generators = [torch.default_generator, *torch.cuda.default_generators]
state = {"model": model, "optimizer": optimizer, "rng": generators}

run = headrace.Checkpoints(arguments.folder, keep=2)
if restored := run.restore(state):
    print(f"resuming after step {restored.step}")

# The handler only sets a flag: it may run in the middle of a step, when the state is inconsistent.
must_stop = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: must_stop.set())
print("training", flush=True)

for step in range(restored.step + 1 if restored else 1, STEPS + 1):
    inputs = torch.randn(256, 64, device=arguments.device)
    optimizer.zero_grad()
    (model(inputs).squeeze() - inputs.sum(1)).square().mean().backward()
    optimizer.step()
    if must_stop.is_set():
        run.save(step, state).result()
        print(f"stopped after step {step}")
        sys.exit(128 + signal.SIGTERM)
    if step % 200 == 0:
        run.save(step, state, overlap=True)

print(f"the weights add up to {model.weight.double().sum().item()!r}")
