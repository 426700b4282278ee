"""Hides torchao from transformers, since importing it starts CUDA, which a fork server must not."""

import sys

sys.modules["torchao"] = None  # type: ignore[assignment]
