"""Saves to interrupt. Each sets a folder up, saves version 2, and tells which version is there."""

import contextlib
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


class Distributed(FirstSharded):
    files = 2

    def __init__(self, root):
        super().__init__(root)
        self.writer = headrace.dcp.Writer

    def save(self, version):
        import torch
        import torch.distributed.checkpoint as dcp

        if version == 3 and self.found() == 2:
            return
        state = {name: torch.from_numpy(each) for name, each in tensors(version).items()}
        try:
            dcp.save(state, storage_writer=self.writer(self.root / "new/model"), no_dist=True)
        except dcp.CheckpointException as error:
            raise error.failures[0][0] from None


ALL = {
    each.__name__: each
    for each in (OneFile, Sharded, FirstSharded, Rotation, Drives, SameStep, Distributed)
}
