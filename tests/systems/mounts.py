"""Makes file systems on image files. The caller is root, and first calls `enter_own_namespace`."""

import contextlib
import ctypes
import os
import pathlib
import subprocess
import tempfile
import time

KINDS = ("xfs", "btrfs", "overlay", "fuse")
NOBODY = 65534
IMAGE_SIZE = 8 << 30  # the image is sparse


def call(*words):
    subprocess.run(list(map(str, words)), check=True, stdout=subprocess.DEVNULL)


def enter_own_namespace():
    clone_newns = 0x20000
    if ctypes.CDLL(None, use_errno=True).unshare(clone_newns) != 0:
        raise OSError(ctypes.get_errno(), "cannot make a mount namespace, which needs root")
    call("mount", "--make-rprivate", "/")


def mount_image(kind, image, point):
    """The kernel frees the loop device with the mount."""
    with open(image, "wb") as file:
        file.truncate(IMAGE_SIZE)
    call(f"mkfs.{kind}", "-q", image)
    call("mount", "-o", "loop", image, point)


@contextlib.contextmanager
def mounted(kind, point, fill=lambda folder: None):
    """A new file system at `point`, in which every user may write. `fill` writes its first files,
    which for an overlay are in the lower layer, like those of a container's image."""
    with contextlib.ExitStack() as stack:
        scratch = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if kind in ("overlay", "fuse"):
            (under := scratch / "under").mkdir()
            stack.enter_context(mounted("ext4", under))
        if kind == "overlay":
            layers = {name: under / name for name in ("lowerdir", "upperdir", "workdir")}
            for layer in layers.values():
                layer.mkdir()
            fill(layers["lowerdir"])
            options = ",".join(f"{name}={layer}" for name, layer in layers.items())
            call("mount", "-t", "overlay", "-o", options, "overlay", point)
        elif kind == "fuse":
            call("mount", "-t", "tmpfs", "none", point)  # FUSE 2 needs an empty folder
            stack.callback(call, "umount", "--lazy", point)
            before = os.stat(point).st_dev
            # Without kernel_cache, each open empties the file's page cache.
            command = ["bindfs", "-f", "-o", "kernel_cache", under, point]
            daemon = stack.enter_context(subprocess.Popen(command))
            stack.callback(daemon.terminate)
            while os.stat(point).st_dev == before:
                assert daemon.poll() is None, "bindfs did not mount"
                time.sleep(0.01)
        else:
            mount_image(kind, scratch / "image", point)
        stack.callback(call, "umount", "--lazy", point)
        os.chmod(point, 0o1777)
        if kind != "overlay":
            fill(pathlib.Path(point))
        yield


def show_to_all_users(*folders):
    """Lets any user reach folders that lie in a private one, such as a Python in root's home.

    An empty tmpfs covers the private folder, and holds only those that are named."""
    held = {pathlib.Path(each).resolve(): os.open(each, os.O_PATH) for each in folders}
    hidden = [each for each in held if private_parent(each)]
    for folder in sorted(hidden):
        if private := private_parent(folder):
            call("mount", "-t", "tmpfs", "-o", "mode=755", "none", private)
        folder.mkdir(parents=True, exist_ok=True)
        source = f"/proc/{os.getpid()}/fd/{held[folder]}"
        call("mount", "--no-canonicalize", "--rbind", source, folder)


def private_parent(path):
    closed = (each for each in path.parents[::-1] if each.exists() and not each.stat().st_mode & 1)
    return next(closed, None)
