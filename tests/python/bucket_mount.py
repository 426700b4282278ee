"""Models of the programs that mount a bucket by FUSE, written from their manuals.

python bucket_mount.py MODEL BUCKET MOUNT_POINT PROGRAM...

It shows the folder BUCKET at MOUNT_POINT, runs the program, and exits with its status. Run it as
root, in a mount namespace of its own. No model has links, modes, attributes, fallocate or flock.
The file BUCKET.written gets a byte for each byte that is written through the mount.
"""

import dataclasses
import errno
import os
import pathlib
import struct
import sys

import fuse_server
from fuse_server import ASYNC_READ

OPERATIONS = {
    1: "lookup", 3: "getattr", 4: "setattr", 9: "mkdir", 10: "unlink", 11: "rmdir", 12: "rename",
    14: "open", 15: "read", 16: "write", 17: "statfs", 18: "release", 20: "fsync", 26: "init",
    27: "opendir", 28: "readdir", 29: "releasedir", 35: "create",
}  # fmt: skip
ATOMIC_TRUNCATE, BIG_WRITES, OWN_FLOCK = 1 << 3, 1 << 5, 1 << 10
SETS_MODE_OR_OWNER, SETS_SIZE = 7, 8


@dataclasses.dataclass
class Model:
    rename_error: int = 0
    writes_in_sequence: bool = False
    removes_files: bool = True


MODELS = {
    # Mountpoint for Amazon S3, by default and with --allow-delete.
    "mountpoint": Model(errno.ENOSYS, writes_in_sequence=True, removes_files=False),
    "mountpoint-deletes": Model(errno.ENOTSUP, writes_in_sequence=True),
    # As rclone without its cache.
    "sequential": Model(writes_in_sequence=True),
    # As gcsfuse, which stages a file on a local drive, and renames by copying.
    "staging": Model(),
    "staging-without-rename": Model(errno.EPERM),
}


def refuse(code):
    raise OSError(code, "")


class Bucket:
    """A node's number is that of the file behind it, which stays open so that it is not reused."""

    def __init__(self, model, folder):
        self.model, self.listings = model, {}
        self.nodes = {1: os.open(folder, os.O_PATH)}
        self.written = pathlib.Path(f"{folder}.written")
        self.written.touch()

    def answer(self, operation, node, _, body):
        if operation not in OPERATIONS:
            return errno.ENOSYS
        try:
            return getattr(self, OPERATIONS[operation])(self.path_of(node or 1), body) or b""
        except OSError as error:
            return error.errno

    def path_of(self, node):
        return b"/proc/self/fd/%d" % self.nodes[node]

    def child(self, folder, name):
        return folder + b"/" + name.split(b"\0")[0]

    def attributes(self, path):
        status = os.stat(path)
        seconds, nanoseconds = divmod(status.st_mtime_ns, 10**9)
        sizes, times = (status.st_size, status.st_blocks), [seconds] * 3 + [nanoseconds] * 3
        mode = 0o40755 if os.path.isdir(path) else 0o100644
        return struct.pack("6Q10I", status.st_ino, *sizes, *times, mode, 1, 0, 0, 0, 4096, 0)

    def init(self, *_):
        flags = ASYNC_READ | ATOMIC_TRUNCATE | BIG_WRITES | OWN_FLOCK
        return struct.pack("4I2HI", 7, 22, 1 << 17, flags, 16, 12, 1 << 17)

    def lookup(self, folder, name):
        path = self.child(folder, name)
        if (node := os.stat(path).st_ino) not in self.nodes:
            self.nodes[node] = os.open(path, os.O_PATH)
        return struct.pack("4Q2I", node, 0, 1, 0, 0, 0) + self.attributes(path)

    def getattr(self, path, _):
        return struct.pack("Q2I", 0, 0, 0) + self.attributes(path)

    def setattr(self, path, body):
        changes, _, _, size = struct.unpack_from("2I2Q", body)
        if changes & SETS_MODE_OR_OWNER or (changes & SETS_SIZE and self.model.writes_in_sequence):
            refuse(errno.EPERM)
        if changes & SETS_SIZE:
            os.truncate(path, size)
        return self.getattr(path, body)

    def statfs(self, *_):
        return struct.pack("5Q10I", *[1 << 30] * 5, 4096, 255, 4096, *[0] * 7)

    def mkdir(self, folder, body):
        os.mkdir(self.child(folder, body[8:]))
        return self.lookup(folder, body[8:])

    def rmdir(self, folder, name):
        os.rmdir(self.child(folder, name))

    def unlink(self, folder, name):
        if not self.model.removes_files:
            refuse(errno.EPERM)
        os.unlink(self.child(folder, name))

    def rename(self, folder, body):
        if self.model.rename_error:
            refuse(self.model.rename_error)
        old, new, _ = body[8:].split(b"\0")
        new_folder = self.path_of(*struct.unpack_from("Q", body))
        os.rename(self.child(folder, old), self.child(new_folder, new))

    def create(self, folder, body):
        descriptor = os.open(self.child(folder, body[16:]), os.O_RDWR | os.O_CREAT)
        return self.lookup(folder, body[16:]) + struct.pack("Q2I", descriptor, 0, 0)

    def open(self, path, body):
        (flags,) = struct.unpack_from("I", body)
        return struct.pack("Q2I", os.open(path, os.O_RDWR | flags & os.O_TRUNC), 0, 0)

    def read(self, _, body):
        descriptor, offset, size = struct.unpack_from("2QI", body)
        return os.pread(descriptor, size, offset)

    def write(self, path, body):
        descriptor, offset = struct.unpack_from("2Q", body)
        if self.model.writes_in_sequence and offset != os.stat(path).st_size:
            refuse(errno.EINVAL)
        count = os.pwrite(descriptor, body[40:], offset)
        os.truncate(self.written, self.written.stat().st_size + count)
        return struct.pack("2I", count, 0)

    def fsync(self, *_):
        pass

    def release(self, _, body):
        os.close(*struct.unpack_from("Q", body))

    def opendir(self, path, _):
        handle = max(self.listings, default=0) + 1
        self.listings[handle] = os.listdir(path)
        return struct.pack("Q2I", handle, 0, 0)

    def readdir(self, _, body):
        handle, offset = struct.unpack_from("2Q", body)
        for name in self.listings[handle][offset:]:
            return struct.pack("2Q2I", 1, offset + 1, len(name), 0) + name + bytes(-len(name) % 8)
        return b""

    def releasedir(self, _, body):
        del self.listings[struct.unpack_from("Q", body)[0]]


if __name__ == "__main__":
    model, bucket, point, *program = sys.argv[1:]
    sys.exit(fuse_server.run_beside(Bucket(MODELS[model], bucket), point, program))
