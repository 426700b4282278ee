"""DeepSpeed's own GDS handle, which DeepSpeed compiles on first use. That needs libaio-dev."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch

from .. import page_cache

_PARTS = 8


def new_handle() -> Any:
    from deepspeed.ops.op_builder import GDSBuilder

    return GDSBuilder().load().gds_handle(1 << 20, 128, False, False, 4)


def run(handle: Any, folder: Path, size: int, device: str) -> dict[str, float]:
    """Moves one file, and then several at once, as ZeRO does when it swaps."""
    data = torch.randint(256, (size,), dtype=torch.uint8, device=device)
    back, wanted, rates = torch.empty_like(data), data.cpu(), {}
    for buffer in (data, back):
        handle.pin_device_tensor(buffer)
    for count in (1, _PARTS):
        paths = [str(folder / f"swap-{count}-{number}") for number in range(count)]
        for action, buffer in (("write", data), ("cold read", back), ("cached read", back)):
            if buffer is back:
                (page_cache.drop if action == "cold read" else page_cache.fill)(paths)
            back.zero_()[0].item()  # cuFile's calls do not wait for the stream
            call = handle.async_pwrite if buffer is data else handle.async_pread
            start = time.perf_counter()
            codes = [call(*pair) for pair in zip(buffer.chunk(count), paths, strict=True)]
            if any(codes) or handle.wait() != count:
                raise OSError(f"DeepSpeed refused a {action}")
            rates[f"{action}, {count} at once"] = size / (time.perf_counter() - start) / 1e9
            found = torch.cat(list(map(_stored, paths))) if buffer is data else back.cpu()
            if not torch.equal(found, wanted):
                raise ValueError(f"a {action} gave wrong bytes")
        for path in paths:
            os.unlink(path)

    # DeepSpeed's writer of checkpoints keeps one descriptor, and appends buffer after buffer.
    with open(path := str(folder / "appended"), "wb") as file:
        descriptor = os.open(file.name, os.O_WRONLY | os.O_DIRECT)
    for number, part in enumerate(data.chunk(_PARTS)):
        handle.async_pwrite(part, descriptor, number * len(part))
        handle.wait()
    os.close(descriptor)
    if not torch.equal(_stored(path), wanted):
        raise ValueError("the writes to one descriptor gave wrong bytes")
    os.unlink(path)
    for buffer in (data, back):
        handle.unpin_device_tensor(buffer)
    return rates


def _stored(path: str) -> torch.Tensor:
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        return torch.frombuffer(bytearray(file.read()), dtype=torch.uint8)


if __name__ == "__main__":
    folder, mib, device = sys.argv[1:]
    os.chdir(folder)  # the handle leaves local_cufile.json in the working folder
    print(json.dumps(run(new_handle(), Path.cwd(), int(mib) << 20, device)))
