"""A FUSE file system with one read-only file of root's, served straight from /dev/fuse.

python fuse_server.py FILE MOUNT_POINT FAILURES PROGRAM...

It mounts a copy of FILE as MOUNT_POINT/file, runs the program, and exits with its status. Run it as
root, in a mount namespace of its own. Unless FAILURES is 0, reads with O_DIRECT fail with EAGAIN:
all that io_uring makes, and then that many more.
"""

import contextlib
import ctypes
import errno
import os
import pathlib
import struct
import subprocess
import sys
import threading

LOOKUP, FORGET, GETATTR, OPEN, READ, INIT, INTERRUPT, BATCH_FORGET = 1, 2, 3, 14, 15, 26, 36, 42
FILE_NODE, ASYNC_READ, KEEP_CACHE, VALID_SECONDS = 2, 1, 2, 3600


class Server:
    def __init__(self, content, failures):
        self.content, self.failures = content, failures
        self.has_seen_worker = False

    def count_failure(self, thread):
        """The kernel may retry in the submitting thread by itself, before it uses a worker."""
        name = pathlib.Path(f"/proc/{thread}/comm").read_text().strip()
        is_worker = name.startswith("iou-wrk")
        self.has_seen_worker |= is_worker
        if not is_worker and (name != "headrace-uring" or self.has_seen_worker):
            self.failures -= 1

    def attributes(self, node):
        size, mode = (len(self.content), 0o100444) if node == FILE_NODE else (0, 0o40555)
        return struct.pack("6Q10I", node, size, 0, 0, 0, 0, 0, 0, 0, mode, 1, 0, 0, 0, 4096, 0)

    def answer(self, operation, node, thread, body):
        """An errno, or the reply's bytes."""
        if operation == INIT:
            return struct.pack("4I2HI", 7, 22, 1 << 17, ASYNC_READ, 16, 12, 1 << 17)
        if operation == LOOKUP and body == b"file\0":
            entry = struct.pack("4Q2I", FILE_NODE, 0, VALID_SECONDS, VALID_SECONDS, 0, 0)
            return entry + self.attributes(FILE_NODE)
        if operation == GETATTR:
            return struct.pack("Q2I", VALID_SECONDS, 0, 0) + self.attributes(node)
        if operation == OPEN:
            return struct.pack("Q2I", 0, KEEP_CACHE, 0)
        if operation == READ:
            _, offset, size, _, _, flags = struct.unpack_from("2Q2IQI", body)
            if flags & os.O_DIRECT and self.failures > 0:
                self.count_failure(thread)
                return errno.EAGAIN
            return self.content[offset : offset + size]
        return errno.ENOENT if operation == LOOKUP else errno.ENOSYS


def serve(server, device):
    while True:
        request = os.read(device, 1 << 18)
        _, operation, unique, node, _, _, thread = struct.unpack_from("2I2Q3I", request)
        if operation in (FORGET, INTERRUPT, BATCH_FORGET):
            continue
        reply = server.answer(operation, node, thread, request[40:])
        code, reply = (reply, b"") if isinstance(reply, int) else (0, reply)
        with contextlib.suppress(FileNotFoundError):  # the request was withdrawn
            os.write(device, struct.pack("IiQ", 16 + len(reply), -code, unique) + reply)


def run_beside(server, point, program):
    """Mounts the server's file system, and gives the program's exit status."""
    device = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions"
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mount(b"test", os.fsencode(point), b"fuse", ctypes.c_ulong(0), options.encode()) != 0:
        raise OSError(ctypes.get_errno(), "cannot mount")
    threading.Thread(target=serve, args=(server, device), daemon=True).start()
    return subprocess.run(program).returncode


def main(file, point, failures, *program):
    return run_beside(Server(pathlib.Path(file).read_bytes(), int(failures)), point, program)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
