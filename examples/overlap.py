"""Sums a file's bytes on the GPU, reading the next blocks while kernels work on earlier ones.

python examples/overlap.py FILE
"""

import sys

import torch

import headrace

BLOCK = 16 << 20
STREAMS = 4


def sum_bytes(path: str) -> int:
    streams = [torch.cuda.Stream() for _ in range(STREAMS)]  # type: ignore[no-untyped-call]
    buffers = [torch.empty(BLOCK, dtype=torch.uint8, device="cuda") for _ in streams]
    sums = torch.zeros(STREAMS, dtype=torch.int64, device="cuda")
    torch.cuda.synchronize()
    with headrace.open(path) as file:
        reads = [file.read(buffer, lane * BLOCK) for lane, buffer in enumerate(buffers)]
        for block, offset in enumerate(range(0, file.size, BLOCK)):
            lane = block % STREAMS
            count = reads[lane].result().bytes
            with torch.cuda.stream(streams[lane]):
                sums[lane] += buffers[lane][:count].sum()
                # This returns at once, and its bytes arrive only after that kernel has ended.
                reads[lane] = file.read(buffers[lane], offset + STREAMS * BLOCK)
    torch.cuda.synchronize()
    return int(sums.sum())


if __name__ == "__main__":
    print(sum_bytes(sys.argv[1]))
