"""Warnings, and the logger "headrace", which is silent until the program configures logging."""

import logging
import sys
import traceback
import warnings

logger = logging.getLogger("headrace")
logger.addHandler(logging.NullHandler())


def warn(message: str) -> None:
    """Issues a warning that points at the line which called Headrace, at whatever depth."""
    level = 1
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("headrace", "contextlib"):
            break
        level += 1
    warnings.warn(message, stacklevel=level)


def printable(text: str) -> str:
    """Escapes control characters, so that text from a file stays on one line and stays text."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
