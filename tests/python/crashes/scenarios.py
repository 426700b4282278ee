"""Saves to interrupt. Each sets a folder up, saves version 2, and tells which version is there."""

import contextlib
import ctypes
import fcntl
import os
import warnings

import numpy

import headrace


def tensors(version):
    sizes = {"a": 1_100_000, "b": 1_200_001, "c": 5}
    return {name: numpy.full(size, version, numpy.uint8) for name, size in sizes.items()}


def version_of(loaded):
    assert {name: each.shape for name, each in loaded.items()} == {
        name: each.shape for name, each in tensors(0).items()
    }
    (version,) = {int(end) for each in loaded.values() for end in (each.min(), each.max())}
    return version


def version_at(path):
    return version_of(headrace.load(path, framework="np", verify=True))


class OneFile:
    files = 2

    def __init__(self, root):
        self.root = root

    def set_up(self):
        (self.root / "config.json").write_text("{}")
        self.save(1)

    def save(self, version):
        headrace.save(tensors(version), self.root / "model.safetensors")

    def found(self):
        assert (self.root / "config.json").read_text() == "{}"
        return version_at(self.root)


class Sharded(OneFile):
    files = 4

    def save(self, version):
        headrace.save(tensors(version), self.root, max_shard_size=1_500_000)


class FirstSharded(Sharded):
    files = 3

    def set_up(self):
        pass

    def save(self, version):
        headrace.save(tensors(version), self.root / "new/model", max_shard_size=1_500_000)

    def found(self):
        with contextlib.suppress(FileNotFoundError):
            return version_at(self.root / "new/model")
        return 1


class Rotation:
    files = 4
    drives = ()

    def __init__(self, root):
        self.root = root
        self.run = headrace.Checkpoints(
            root / "run", 2, drives=[root / name for name in self.drives]
        )

    def set_up(self):
        self.save(0)
        self.save(1)

    def save(self, version):
        self.run.save(version, tensors(version)).result()

    def restore(self, step=None):
        state = {}
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Step")
            self.run.restore(state, step)
        return version_of(state)

    def found(self):
        steps = self.run.steps()
        assert len(steps) >= 2
        assert [self.restore(step) for step in steps] == steps
        return self.restore()


class Drives(Rotation):
    files = 10
    drives = ("first", "second")


class SameStep(Rotation):
    def save(self, version):
        self.run.save(min(version, 1), tensors(version)).result()

    def found(self):
        assert self.restore(0) == 0
        return self.restore(1)


class Mirrored(Rotation):
    files = 8

    def __init__(self, root):
        self.root = root
        self.run = headrace.Checkpoints(root / "run", 2, mirror=root / "mirror")

    def found(self):
        mirror = Rotation(self.root)
        mirror.run = headrace.Checkpoints(self.root / "mirror")
        found = super().found()
        assert mirror.found() <= found
        return found


class Group(Rotation):
    """Version 2 is saved by this process as rank 0, and by a rank 1 that nothing interrupts."""

    # The model of a loss of power sees only this process's syncs.
    has_other_writers = True

    def __init__(self, root):
        import torch.distributed

        from headrace._group import channels, save_plan  # noqa: F401 - or each fork would

        super().__init__(root)
        self.dist, self.lock = torch.distributed, root.with_name("lock")
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"

    def save(self, version):
        if version != 2:
            self.save_alone(version)
            return
        meeting = self.root.with_name(os.urandom(8).hex())
        with self.lock.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if (partner := os.fork()) == 0:
                try:
                    ctypes.CDLL(None).watch_calls(None)
                    self.save_as(1, meeting)
                finally:
                    os._exit(0)
        try:
            self.save_as(0, meeting)
        finally:
            os.waitpid(partner, 0)

    def save_alone(self, version):
        super().save(version)
        if version == 3 and self.run.steps() == [2, 3]:  # which leaves as many files as otherwise
            super().save(2)
            super().save(3)

    def save_as(self, rank, meeting):
        self.dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
        try:
            run = headrace.Checkpoints(self.root / "run", 2, group=self.dist.group.WORLD)
            run.save(2, tensors(2)).result()
        finally:
            self.dist.destroy_process_group()

    def found(self):
        with self.lock.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # waits for a rank 1 that has lost its rank 0
        return super().found()


class Distributed(FirstSharded):
    files = 2
    overwrites = False

    def __init__(self, root):
        super().__init__(root)
        self.writer = headrace.dcp.Writer

    def save(self, version):
        import torch
        import torch.distributed.checkpoint as dcp

        if version == 3 and not self.overwrites and self.found() == 2:
            return
        state = {name: torch.from_numpy(each) for name, each in tensors(version).items()}
        try:
            writer = self.writer(self.root / "new/model", self.overwrites)
            dcp.save(state, storage_writer=writer, no_dist=True)
        except dcp.CheckpointException as error:
            raise error.failures[0][0] from None


class Overwritten(Distributed):
    overwrites = True

    def set_up(self):
        self.save(1)

    def found(self):
        return version_at(self.root / "new/model")


ALL = {
    each.__name__: each
    for each in (
        *(OneFile, Sharded, FirstSharded, Distributed, Overwritten),
        *(Rotation, Drives, SameStep, Mirrored, Group),
    )
}
