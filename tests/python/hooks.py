"""What the tests of headrace.enable() share."""

import collections
import contextlib
import re
import types
import unittest.mock

import torch

import headrace
from headrace._hooks import serving


@contextlib.contextmanager
def enabled():
    """Enables the hooks, also for small programs. Afterwards the result has their counts."""
    counts, before = types.SimpleNamespace(), headrace.stats()
    headrace.enable()
    try:
        with unittest.mock.patch.object(serving, "MIN_BYTES_TO_START", 0):
            yield counts
    finally:
        headrace.disable()
        for name in ("served", "unserved", "unserved_calls", "routes"):
            now, then = (collections.Counter(getattr(s, name)) for s in (headrace.stats(), before))
            setattr(counts, name, dict(now - then))


def facts_of(value):
    """All that a program can tell of a result, as something to compare."""
    if isinstance(value, Exception):
        return type(value), re.sub(r"\.tmp\w+", "", str(value))
    if isinstance(value, dict):
        items = [(key, facts_of(each)) for key, each in value.items()]
        return type(value), items, getattr(value, "_metadata", None)
    if isinstance(value, list | tuple):
        return type(value), [facts_of(each) for each in value]
    if not isinstance(value, torch.Tensor):
        return type(value), value.tobytes() if hasattr(value, "tobytes") else value
    kind = type(value), value.dtype, value.device, value.shape, value.layout, value.requires_grad
    if value.layout != torch.strided:
        return kind, facts_of(value.to_dense())
    plain = value.detach().cpu().resolve_conj().resolve_neg().reshape(-1).contiguous()
    return (
        kind,
        (value.stride(), value.storage_offset(), type(value.grad_fn), value.is_inference()),
        (value.is_pinned(), value.is_conj(), plain.view(torch.uint8).numpy().tobytes()),
    )


def outcome_of(work):
    try:
        return work()
    except Exception as error:
        return error


def like_stock(work):
    """Runs `work` without the hooks and with them, and returns the hooks' counts."""
    wanted = facts_of(outcome_of(work))
    with enabled() as counts:
        result = outcome_of(work)
    got = facts_of(result)
    is_same = got == wanted  # pytest would take minutes to show the difference of large tensors
    assert is_same, f"{str(got)[:600]} is not {str(wanted)[:600]}"
    counts.raised = type(result) if isinstance(result, Exception) else None
    return counts
