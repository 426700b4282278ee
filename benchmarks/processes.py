"""A process for one measurement."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor


def fresh_process(*preloaded: str) -> ProcessPoolExecutor:
    # Forked from a server that has imported PyTorch, but has not started CUDA or any loader.
    # The first call starts it, and may name more modules that are slow to import.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["benchmarks.without_torchao", "torch", "benchmarks.trial", *preloaded]
    )
    return ProcessPoolExecutor(1, context)
