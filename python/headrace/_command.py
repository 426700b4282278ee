"""Starts the command, which is a program inside the package."""

import os
import pathlib
import signal
import sys

PROGRAM = pathlib.Path(__file__).parent / "bin" / "headrace"


def main() -> None:
    # Python ignores these, and the program that `headrace run` starts would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(PROGRAM, [str(PROGRAM), *sys.argv[1:]])
