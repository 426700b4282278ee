"""A replaced file keeps its permissions, and a copy admits nobody whom its source keeps out."""

import os
import struct

import numpy
import pytest
from servers import when

import headrace

TENSORS = {name: numpy.ones(100, numpy.uint8) for name in "ab"}
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file any group")


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode_of(path):
    return path.stat().st_mode & 0o777


def file_modes(folder):
    return {mode_of(path) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def copy(run):
    def copy(source, destination, job="cp"):
        done = run(job, source, destination)
        assert done.returncode == 0, done.stderr

    return copy


@pytest.mark.parametrize("mode", [0o600, 0o400, 0o664])
@pytest.mark.parametrize("options", [{}, {"codec": "ans"}])
def test_a_replaced_file_keeps_its_mode(path, mode, options):
    headrace.save(TENSORS, path)
    assert mode_of(path) == 0o644
    path.chmod(mode)
    headrace.save_async(TENSORS, path, **options).result()
    assert mode_of(path) == mode


def test_the_file_that_replaces_a_link_is_no_wider_than_the_links_target(tmp_path, path):
    (tmp_path / "blob").touch(0o600)
    path.symlink_to("blob")
    headrace.save(TENSORS, path)
    assert mode_of(path) == 0o600


@pytest.mark.parametrize("private", ["model*", "*.safetensors"])
def test_new_shards_keep_the_mode_of_the_model_that_they_replace(tmp_path, private):
    headrace.save(TENSORS, tmp_path, max_shard_size=100)
    for path in tmp_path.glob(private):
        path.chmod(0o600)
    headrace.save(TENSORS, tmp_path, max_shard_size=200)
    assert [mode_of(path) for path in tmp_path.glob(private)] in ([0o600], [0o600] * 2)


def test_shards_keep_the_mode_of_the_whole_file_that_they_replace(tmp_path, path):
    headrace.save(TENSORS, path)
    path.chmod(0o600)
    headrace.save(TENSORS, tmp_path, max_shard_size=100)
    assert file_modes(tmp_path) == {0o600}


@pytest.mark.parametrize("drives", [[], ["first", "second"]])
def test_a_replaced_step_keeps_its_mode(tmp_path, drives):
    run = headrace.Checkpoints(tmp_path / "run", drives=[tmp_path / name for name in drives])
    run.save(1, TENSORS).result()
    for path in (tmp_path / "run/step-000000001").iterdir():
        path.chmod(0o600)
    run.save(1, TENSORS).result()
    assert file_modes(tmp_path) == {0o600}


@as_root
def test_a_replaced_file_keeps_its_owner_group_and_acl(path):
    headrace.save(TENSORS, path)
    os.chown(path, 1234, 2345)
    # The owner may write, user 77 may read, and the file's group may do nothing.
    entries = [(0x01, 6, -1), (0x02, 4, 77), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, "system.posix_acl_access", acl)
    except OSError:
        pytest.skip("needs a file system with ACLs")
    headrace.save(TENSORS, path)
    assert (path.stat().st_uid, path.stat().st_gid, mode_of(path)) == (1234, 2345, 0o640)
    assert os.getxattr(path, "system.posix_acl_access") == acl


def test_the_replacement_of_a_private_file_is_private_while_it_is_written(
    web, model, copy, tmp_path
):
    (out := tmp_path / "out").mkdir()
    (out / "file").touch(0o600)
    modes = set()
    web.script = when(lambda _: modes.update(map(mode_of, out.rglob("*.part"))), None)
    copy(model.url, out / "file")
    assert modes == {mode_of(out / "file")} == {0o600}


@pytest.mark.parametrize(
    ("source", "old", "result"),
    [(0o600, None, 0o600), (0o777, None, 0o755), (0o600, 0o644, 0o600), (0o644, 0o600, 0o600)],
)
def test_a_copy_is_no_wider_than_its_source_or_what_it_replaces(
    copy, tmp_path, source, old, result
):
    (tmp_path / "source").write_text("text")
    (tmp_path / "source").chmod(source)
    if old:
        (tmp_path / "copy").touch(old)
    copy(tmp_path / "source", tmp_path / "copy")
    assert mode_of(tmp_path / "copy") == result


@as_root
def test_a_copy_does_not_pass_one_groups_rights_to_another(copy, tmp_path):
    (tmp_path / "source").touch(0o640)
    os.chown(tmp_path / "source", -1, 2345)
    copy(tmp_path / "source", tmp_path / "copy")
    assert mode_of(tmp_path / "copy") == 0o600


def test_packing_and_unpacking_keep_a_model_private(copy, tmp_path):
    headrace.save(TENSORS, tmp_path / "model", max_shard_size=100)
    for path in (tmp_path / "model").iterdir():
        path.chmod(0o600)
    copy(tmp_path / "model", tmp_path / "packed", "pack")
    copy(tmp_path / "packed/model.safetensors.index.json", tmp_path / "again", "unpack")
    assert file_modes(tmp_path) == {0o600}


@pytest.mark.parametrize("job", ["cp", "pack"])
def test_the_copy_of_a_private_folder_is_private(copy, tmp_path, job):
    headrace.save(TENSORS, tmp_path / "private/inner", max_shard_size=100)
    (tmp_path / "private").chmod(0o700)
    copy(tmp_path / "private", tmp_path / "new/copy", job)
    assert [mode_of(tmp_path / name) for name in ("new", "new/copy")] == [0o755, 0o700]
    assert file_modes(tmp_path / "new") == {0o644}
    # An existing folder keeps its mode, so there the files must keep others out.
    (tmp_path / "open").mkdir()
    copy(tmp_path / "private", tmp_path / "open", job)
    assert (mode_of(tmp_path / "open"), file_modes(tmp_path / "open")) == (0o755, {0o600})
