"""Drives as fast as NVMe on a machine that has none: loop devices over files in memory."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

LAYOUTS = ("separate", "striped")


def _call(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True)
    return done.stdout.strip()


@contextlib.contextmanager
def loop_drives(layout: str, count: int, total_bytes: int) -> Iterator[list[Path]]:
    """Gives the mounts: ext4 on each device, or one btrfs that stripes over all. Needs root."""
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        devices = []
        for number in range(count):
            image = scratch / f"{number}.image"
            _call("fallocate", "--length", f"{(total_bytes // count >> 20) + 256}MiB", image)
            devices.append(_call("losetup", "--find", "--show", image))
            stack.callback(_call, "losetup", "--detach", devices[-1])
        if layout == "striped":
            _call("mkfs.btrfs", "--quiet", "--nodiscard", "--data", "raid0", *devices)
            # With checksums, btrfs would measure the CPU, or write through the page cache.
            mounts = {devices[0]: ",".join(["nodatasum", *(f"device={each}" for each in devices)])}
        else:
            for device in devices:
                _call("mkfs.ext4", "-q", "-E", "nodiscard,lazy_itable_init=0", device)
            mounts = dict.fromkeys(devices, "defaults")
        folders = []
        for device, options in mounts.items():
            folders.append(scratch / Path(device).name)
            folders[-1].mkdir()
            _call("mount", "-o", options, device, folders[-1])
            stack.callback(_call, "umount", folders[-1])
        yield folders
