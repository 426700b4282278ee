"""Storage for torch.distributed.checkpoint. See docs/distributed.md."""

from ._reader import Reader
from ._writer import Writer

__all__ = ["Reader", "Writer"]
