"""Calls `headrace.enable()` in each Python process that `headrace run` starts.

That command puts this folder on PYTHONPATH, and Python imports this module as it starts. Any
version of Python 3 may do so.
"""

import contextlib
import os
import sys


def _enable() -> None:
    try:
        import headrace

        headrace.enable()
    except Exception as error:
        import json

        message = f"{sys.executable} ran without Headrace's hooks: {error!r}."
        reason = ["fallbacks", "no_hooks", message, "Install Headrace for that interpreter."]
        record = os.environ.get("HEADRACE_RUN_RECORD_FILE", "")
        if os.path.exists(record):
            with contextlib.suppress(OSError), open(record, "a") as file:
                file.write(json.dumps(reason) + "\n")


def _import_shadowed_module() -> None:
    """Imports the interpreter's own sitecustomize, if it has one, which this module hides."""
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


try:
    _import_shadowed_module()
finally:
    _enable()
