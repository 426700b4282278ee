"""What a loss of power could leave of a folder: only what was synced is sure to be there."""

import os
import random
import shutil
import stat
import subprocess
from pathlib import Path


def can_model(folder):
    """On FUSE, a descriptor does not keep a removed folder readable, nor its number unused."""
    return not subprocess.check_output(["stat", "-f", "-c", "%T", folder]).startswith(b"fuse")


class Disk:
    def __init__(self, root):
        self._root = root
        self._held = {}  # a descriptor for each inode, so that its number is not used again
        self._synced = {}  # by inode: a file's bytes, or a folder's names
        for folder, _, files in os.walk(root):
            for path in [Path(folder), *(Path(folder, name) for name in files)]:
                if not path.is_symlink():
                    self.sync(path)

    def _hold(self, path):
        facts = path.lstat()
        if facts.st_ino not in self._held:
            self._held[facts.st_ino] = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        return facts

    def _names(self, folder):
        def entry(path):
            facts = self._hold(path)
            link = os.readlink(path) if stat.S_ISLNK(facts.st_mode) else None
            return facts.st_ino, stat.S_ISDIR(facts.st_mode), link

        return {path.name: entry(path) for path in folder.iterdir()}

    def sync(self, path):
        self._synced[self._hold(path).st_ino] = (
            self._names(path) if path.is_dir() else path.read_bytes()
        )

    def images(self):
        """First with no unsynced name, then with all, and then with some."""
        mixes = [random.Random(seed).random for seed in range(6)]
        chances = [lambda: 0, lambda: 1, *mixes]
        return [self._image(self._root.stat().st_ino, chance) for chance in chances]

    def _image(self, inode, chance):
        synced = self._synced.get(inode, {})
        now = self._names(Path(f"/proc/self/fd/{self._held[inode]}"))
        image = {}
        for name in sorted(synced.keys() | now.keys()):
            entry = (now if chance() > 0.5 else synced).get(name)
            if entry is not None:
                child, is_folder, link = entry
                image[name] = (
                    self._image(child, chance)
                    if is_folder
                    else link or self._synced.get(child, b"")
                )
        return image


def materialise(image, path):
    if isinstance(image, dict):
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir()
        for name, child in image.items():
            materialise(child, path / name)
    elif isinstance(image, str):
        path.symlink_to(image)
    else:
        path.write_bytes(image)
