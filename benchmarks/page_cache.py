"""Puts files in the page cache or out of it, and checks that it worked."""

import ctypes
import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import numpy


def cached_share(files: list[str]) -> float:
    pages = []
    for path in files:
        view = numpy.memmap(path, mode="r")
        states = numpy.zeros(-(-view.size // mmap.PAGESIZE), numpy.uint8)
        if ctypes.CDLL(None).mincore(view.ctypes, ctypes.c_size_t(view.size), states.ctypes) != 0:
            raise OSError(f"mincore failed for {path}")
        pages.append(states & 1)
    return float(numpy.concatenate(pages).mean())


def drop(files: list[str]) -> None:
    for path in files:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_share(files) > 0:
        raise OSError("the files stay in the page cache; give a --folder that is on a drive")


def fill(files: list[str]) -> None:
    def read(path: str) -> None:
        buffer = bytearray(16 << 20)
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass

    if cached_share(files) == 1:
        return
    # A virtual machine may take back a few idle pages at any time.
    for _ in range(3):
        with ThreadPoolExecutor() as threads:
            list(threads.map(read, files))
        if cached_share(files) >= 0.995:
            return
    raise OSError("the files do not fit in the page cache")
