"""cuFile's C interface by ctypes, for the programs that test_dropin.py runs."""

import ctypes as c
import os

lib = c.CDLL("libcufile.so.0", use_errno=True)
ptr, size, off = c.c_void_p, c.c_size_t, c.c_long


class Description(c.Structure):
    _fields_ = (("type", c.c_int), ("fd", c.c_long), ("operations", ptr))


class Entry(c.Structure):
    _fields_ = (
        ("mode", c.c_int),
        ("base", ptr),
        ("offset", off),
        ("skip", off),
        ("size", size),
        ("handle", ptr),
        ("writes", c.c_int),
        ("cookie", size),
    )


class Event(c.Structure):
    _fields_ = (("cookie", size), ("status", c.c_int), ("result", c.c_ssize_t))


for call in (lib.cuFileRead, lib.cuFileWrite):
    call.argtypes, call.restype = (ptr, ptr, size, off, off), c.c_ssize_t
for call in (lib.cuFileReadv, lib.cuFileWritev):
    call.argtypes, call.restype = (ptr, ptr, size, off, c.c_uint), c.c_ssize_t
for call in (lib.cuFileReadAsync, lib.cuFileWriteAsync):
    call.argtypes = (ptr,) * 7
lib.cuFileBufRegister.argtypes = (ptr, size, c.c_int)
lib.cuFileBufDeregister.argtypes = (ptr,)


def try_register(fd):
    handle = ptr()
    return lib.cuFileHandleRegister(c.byref(handle), c.byref(Description(1, fd))), handle


def register(path, flags=os.O_RDWR | os.O_CREAT | os.O_DIRECT):
    code, handle = try_register(os.open(path, flags))
    assert code == 0, code
    return handle


def run_batch(entries):
    """Each entry's status and result."""
    batch, events = ptr(), (Event * len(entries))()
    assert lib.cuFileBatchIOSetUp(c.byref(batch), len(entries)) == 0
    assert lib.cuFileBatchIOSubmit(batch, len(entries), (Entry * len(entries))(*entries), 0) == 0
    outcomes = {}
    while len(outcomes) < len(entries):
        count = c.c_uint(3)
        assert lib.cuFileBatchIOGetStatus(batch, 1, c.byref(count), events, None) == 0
        assert 1 <= count.value <= 3
        outcomes |= {event.cookie: (event.status, event.result) for event in events[: count.value]}
    lib.cuFileBatchIODestroy(batch)
    return [outcomes[entry.cookie] for entry in entries]
