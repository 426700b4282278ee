"""The logger "headrace", which is silent until the program configures logging."""

import logging

logger = logging.getLogger("headrace")
logger.addHandler(logging.NullHandler())


def printable(text: str) -> str:
    """Escapes control characters, so that text from a file stays on one line and stays text."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
