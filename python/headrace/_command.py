"""Starts the command, which is a program inside the package."""

import os
import pathlib
import signal
import sys

PROGRAM = pathlib.Path(__file__).parent / "bin" / "headrace"


def _first_environment() -> dict[bytes, bytes]:
    """The environment that the process started with. Python may have added a locale since."""
    entries = pathlib.Path("/proc/self/environ").read_bytes().split(b"\0")
    pairs = (entry.partition(b"=") for entry in entries)
    return {name: value for name, _, value in pairs if name}


def main() -> None:
    # Python ignores these, and the program that `headrace run` starts would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    environment = _first_environment()
    # The command reads pickles with this interpreter. `run` passes its environment on unchanged.
    if sys.argv[1:2] != ["run"] and not environment.get(b"HEADRACE_PYTHON"):
        environment[b"HEADRACE_PYTHON"] = os.fsencode(sys.executable)
    os.execve(PROGRAM, [str(PROGRAM), *sys.argv[1:]], environment)
