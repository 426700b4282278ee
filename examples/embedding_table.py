"""Trains an embedding table that stays in a file, so it may be far larger than the GPU.

python examples/embedding_table.py FILE [--rows N] [--device DEVICE]

Each step gathers the rows of a batch, computes their gradients, and scatters the new rows.
"""

import argparse
import os

import numpy
import torch

import headrace

WIDTH, BATCH, STEPS = 128, 4096, 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="a .npy file, which is made if it does not exist")
    parser.add_argument("--rows", type=int, default=400_000_000, help="205 GB, in a sparse file")
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    if not os.path.exists(arguments.file):
        numpy.lib.format.open_memmap(arguments.file, "w+", "float32", (arguments.rows, WIDTH))

    with headrace.Table(arguments.file, device=arguments.device, mode="r+") as table:
        popular = torch.randint(len(table), (BATCH,), device=arguments.device)
        for step in range(STEPS):
            ids = popular[torch.randint(BATCH, (BATCH,), device=arguments.device)]
            # An id may come several times, and its gradients must add up.
            unique, places = torch.unique(ids, return_inverse=True)
            rows = table.gather(unique).requires_grad_()
            wanted = (ids[:, None] % 7 + 1).float()  # stands for the rest of a model
            loss = (rows[places] - wanted).square().sum()
            loss.backward()
            table.scatter(unique, rows.detach() - 0.1 * rows.grad)
            print(f"step {step}: loss {loss.item() / BATCH / WIDTH:.4f}")
        table.sync()


if __name__ == "__main__":
    main()
