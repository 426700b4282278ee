from collections.abc import Iterable

from . import _native
from ._frameworks.base import HOST, Framework, named_stream


def order_after_streams(
    request: _native.Request | _native.SaveRequest,
    places: Iterable[tuple[type[Framework], int]],
    stream: object,
) -> bool:
    """Makes a job follow the work on tensors of these frameworks and devices.

    The engine follows one stream. If there are several, this waits for them and returns False.
    """
    on_gpus = [framework(ordinal) for framework, ordinal in places if ordinal != HOST]
    if len(on_gpus) == 1:
        with on_gpus[0].on_stream(stream) as handle:
            request.order_after(handle)
        return True
    for adapter in on_gpus:
        adapter.synchronize()
    if not on_gpus and stream is not None:
        request.order_after(named_stream(stream))
    return not on_gpus
