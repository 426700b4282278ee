"""Runs the store and commit suites on each kind of file system, as root and as another user.

python file_systems.py TEST_PROGRAM [--kinds KIND...] [--cpp SUITE...] [--python SUITE...]

Run it as root. Its mounts are seen by no other process, and end with it.
"""

import argparse
import os
import pathlib
import subprocess
import sys

import mounts
import suites

ROOT = pathlib.Path(__file__).resolve().parents[2]
POINT = "/var/tmp"
USERS = {"root": 0, "nobody": mounts.NOBODY}


def commands(kind, arguments):
    if arguments.cpp:
        yield "C++", [arguments.program, "--gtest_brief=1", suites.cpp_filter(arguments.cpp)]
    if arguments.python:
        files = [f"tests/python/test_{name}.py" for name in arguments.python]
        options = ["-q", "-p", "no:cacheprovider", "-m", "not gpu", f"--basetemp={POINT}/pytest"]
        options += ["-k", f"not ({suites.NOT_ON_FUSE})"] * (kind == "fuse")
        yield "Python", [sys.executable, "-m", "pytest", *options, *files]


def failures_on(kind, user, arguments):
    identity = {"user": USERS[user], "group": USERS[user], "extra_groups": []}
    environment = os.environ | {"HOME": POINT, "HYPOTHESIS_STORAGE_DIRECTORY": f"{POINT}/examples"}
    with mounts.mounted(kind, POINT):
        for language, command in commands(kind, arguments):
            name = f"{language} on {kind} as {user}"
            print(f"== {name}", flush=True)
            if subprocess.run(command, cwd=ROOT, env=environment, **identity).returncode != 0:
                yield name


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=os.path.abspath)
    parser.add_argument("--kinds", nargs="+", default=mounts.KINDS)
    parser.add_argument("--users", nargs="+", default=USERS, choices=USERS)
    parser.add_argument("--cpp", nargs="*", default=suites.CPP_SUITES)
    parser.add_argument("--python", nargs="*", default=suites.PYTHON_SUITES)
    arguments = parser.parse_args()
    if ROOT.is_relative_to(POINT):
        parser.error(f"the mounts would cover this checkout; move it out of {POINT}")
    mounts.enter_own_namespace()
    mounts.show_to_all_users(ROOT, sys.prefix, sys.base_prefix)
    failures = [
        name
        for kind in arguments.kinds
        for user in arguments.users
        for name in failures_on(kind, user, arguments)
    ]
    sys.exit(f"Failed: {', '.join(failures)}" if failures else None)


main()
