"""Interrupts a save at each of its calls in turn. It needs watched_calls preloaded.

python -m crashes SCENARIO FOLDER
"""

import contextlib
import ctypes
import errno
import itertools
import json
import os
import signal
import sys
from pathlib import Path

from . import power, scenarios


@contextlib.contextmanager
def watching(hook):
    callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_int)(
        lambda call, fd: hook(call.decode(), fd) or 0
    )
    ctypes.CDLL(None).watch_calls(callback)
    try:
        yield
    finally:
        ctypes.CDLL(None).watch_calls(None)


def set_up(scenario):
    power.materialise({}, scenario.root)
    scenario.set_up()


def check(scenario):
    """Gives the version that is there, and checks that the next save leaves nothing else."""
    found = scenario.found()
    assert found in (1, 2)
    scenario.save(3)
    if scenario.found() == 3:
        left = [Path(at, name) for at, _, files in os.walk(scenario.root) for name in files]
        assert len(left) == scenario.files, left
        assert not list(scenario.root.rglob(".headrace*"))
    else:
        assert type(scenario) is scenarios.Distributed
    return found


def kill(scenario):
    for fatal in itertools.count():
        set_up(scenario)
        if (child := os.fork()) == 0:
            calls = itertools.count(-fatal)
            with watching(
                lambda *_, calls=calls: next(calls) == 0 and os.kill(os.getpid(), signal.SIGKILL)
            ):
                scenario.save(2)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        yield check(scenario)
        if status == 0:
            return


def fill_the_disk(scenario):
    for fatal in itertools.count():
        set_up(scenario)
        calls = itertools.count()

        def hook(call, _, calls=calls, fatal=fatal):
            return errno.ENOSPC * (call not in ("unlink", "rmdir") and next(calls) >= fatal)

        failure = None
        try:
            with watching(hook):
                scenario.save(2)
        except OSError as error:
            failure = error
        if failure is None:
            assert scenario.found() == 2
        else:
            assert failure.errno == errno.ENOSPC
            assert str(scenario.root) in str(failure)
        yield check(scenario)
        if next(calls) <= fatal:
            return


def lose_power(scenario):
    set_up(scenario)
    disk, images, calls = power.Disk(scenario.root), [], []

    def hook(call, fd):
        calls.append(call)
        for image in disk.images():
            if image not in images:
                images.append(image)
        if call in ("fsync", "fdatasync"):
            disk.sync(Path(os.readlink(f"/proc/self/fd/{fd}")))

    with watching(hook):
        scenario.save(2)
    assert calls.index("fallocate") < calls.index("pwrite")
    afterwards = disk.images()
    for image in images:
        power.materialise(image, scenario.root)
        yield check(scenario)
    for image in afterwards:
        power.materialise(image, scenario.root)
        assert check(scenario) == 2, "a save that had returned was lost"


def main():
    sys.unraisablehook = lambda failure: (print(repr(failure), file=sys.stderr), os._exit(1))
    scenario = scenarios.ALL[sys.argv[1]](Path(sys.argv[2]))
    faults = [kill, fill_the_disk]
    if not hasattr(scenario, "has_other_writers") and power.can_model(scenario.root.parent):
        faults.append(lose_power)
    print(json.dumps({fault.__name__: list(fault(scenario)) for fault in faults}))


main()
