"""Runs each kind of job under one restriction, and prints the codes of the fallbacks.

python tests/python/restricted.py FOLDER DEVICE RESTRICTION...
"""

import ctypes
import errno
import os
import pathlib
import resource
import struct
import sys

import numpy
import torch

import headrace

libc = ctypes.CDLL(None)


def prctl(*arguments):
    assert libc.prctl(*map(ctypes.c_ulong, (*arguments, 0, 0, 0)[:5])) == 0


def as_ordinary_user():
    if os.geteuid() == 0:
        os.setgroups([])
        os.setgid(65534)
        os.setuid(65534)
        prctl(4, 1)  # PR_SET_DUMPABLE, as a process is that began as that user


def deny(call):
    """As a container's seccomp profile does."""
    rules = [
        (0x20, 0, 0, 0),  # take the call's number
        (0x15, 0, 1, call),
        (0x06, 0, 0, 0x50000 | errno.EPERM),
        (0x06, 0, 0, 0x7FFF0000),  # allow
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = ctypes.create_string_buffer(struct.pack("HP", len(rules), ctypes.addressof(code)))
    prctl(38, 1)  # PR_SET_NO_NEW_PRIVS
    prctl(22, 2, ctypes.addressof(program))  # PR_SET_SECCOMP


RESTRICTIONS = {
    "user": as_ordinary_user,
    "io_uring": lambda: deny(425),  # io_uring_setup
    "process_vm_writev": lambda: deny({"x86_64": 311, "aarch64": 271}[os.uname().machine]),
    "memlock": lambda: resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536)),
}


def run_jobs(folder, device):
    engine = headrace.Engine()
    wanted = {f"t{i}": torch.randn(3_000_001).to(device) for i in range(4)}
    reports = [headrace.save(wanted, folder / "model", engine=engine)]
    for route in ("staged", "cached", None):
        tensors = headrace.load(folder / "model", device, require=route, engine=engine)
        assert all(torch.equal(tensors[name], wanted[name]) for name in wanted)
        reports.append(tensors.report)

    run = headrace.Checkpoints(folder / "run", engine=engine)
    reports.append(run.save(1, wanted).result())
    state = {name: torch.zeros_like(tensor) for name, tensor in wanted.items()}
    reports.append(run.restore(state).report)
    assert all(torch.equal(state[name], wanted[name]) for name in wanted)

    numpy.save(folder / "shard.npy", numpy.arange(10**6))
    data = headrace.Dataset(folder / "shard.npy", 10**5, device=device, engine=engine)
    assert torch.equal(torch.cat(list(data)).cpu(), torch.arange(10**6))
    return {reason["code"] for report in reports for reason in report.fallbacks}


if __name__ == "__main__":
    folder, device, *restrictions = sys.argv[1:]
    # Another user may not be able to read what is imported late.
    (first := pathlib.Path(folder, "first")).mkdir()
    run_jobs(first, "cpu")
    for name in restrictions:
        RESTRICTIONS[name]()
    print(*run_jobs(pathlib.Path(folder), device))
