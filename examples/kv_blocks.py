"""Saves blocks of a paged KV cache to a file, and restores them to other places in the cache.

python examples/kv_blocks.py FILE [--device DEVICE]
"""

import argparse
import math

import torch

import headrace

LAYERS, BLOCKS, BLOCK_SHAPE = 32, 8, (2, 64, 8, 128)  # keys and values, tokens, heads, channels
FILE_BLOCKS = 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    cache = torch.empty(LAYERS, BLOCKS, *BLOCK_SHAPE, dtype=torch.bfloat16, device=arguments.device)
    cache[:, :3].normal_()

    # One row of the file is one block of every layer: 32 pieces of 256 KiB in the cache.
    row_shape = (LAYERS, *BLOCK_SHAPE)
    with open(arguments.file, "wb") as file:
        file.truncate(FILE_BLOCKS * math.prod(row_shape) * cache.element_size())
    with headrace.Table(
        arguments.file, device=cache.device, dtype=cache.dtype, row_shape=row_shape, mode="r+"
    ) as store:
        store.scatter([17, 900, 4], [cache[:, block] for block in (0, 1, 2)])
        store.gather(900, out=cache[:, 7])
        # This returns at once. The comparison below is queued behind it.
        store.gather([4, 17], out=[cache[:, 3], cache[:, 5]], ordered=True)
        is_same = torch.equal(cache[:, [7, 3, 5]], cache[:, [1, 2, 0]])
    print("the blocks were restored" if is_same else "the blocks differ")


if __name__ == "__main__":
    main()
