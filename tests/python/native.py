"""Builds the doubles that stand in for other people's libraries."""

import pathlib
import subprocess

ROOT = pathlib.Path(__file__).parents[2]


def build_library(name, output, *flags):
    source = ROOT / "tests/support" / name
    command = ["c++", "-std=c++20", "-shared", "-fPIC", *flags, source, "-o", output]
    subprocess.run(command, check=True)
    return output
