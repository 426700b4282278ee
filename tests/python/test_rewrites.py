"""Local files that change under their old size and date, and those that only seem to."""

import os
import subprocess
import time

import numpy
import pytest
import safetensors.numpy

import headrace

SAVERS = {
    "stock": safetensors.numpy.save_file,
    "checksums": headrace.save,
    "packed": lambda tensors, path: headrace.save(tensors, path, codec="lz4"),
}
NEW_STATUS = ["ln $0 $0.old", "chmod 400 $0"]
SAME_STATUS = ["chmod u+r $0", "ln $0 $0.old; rm $0.old", "mv $0 $0.old; mv $0.old $0"]
TRUSTING = {"trust_file_dates": True}


@pytest.fixture
def two_versions(tmp_path):
    """Makes two files with one size and one date, which differ in one byte."""
    kind = subprocess.check_output(["stat", "-f", "-c", "%T", tmp_path], text=True).strip()
    if kind not in ("ext2/ext3", "xfs", "btrfs", "tmpfs", "overlayfs"):
        pytest.skip("needs a local file system")

    def make(saver, differing=-1):
        suffix = ".hrpack" if saver == "packed" else ""
        paths = [tmp_path / f"{version}.safetensors{suffix}" for version in (1, 2)]
        rows = numpy.random.default_rng(0).integers(0, 256, (100, 1000), numpy.uint8)
        for version, path in enumerate(paths, 1):
            rows.flat[differing] = version
            SAVERS[saver]({"rows": rows}, path)
            path.chmod(0o644)
            os.utime(path, (1, 1))
        assert paths[0].stat().st_size == paths[1].stat().st_size
        time.sleep(0.02)  # a tick of the file system's clock
        return paths

    return make


@pytest.fixture(params=["model", "table", "dataset"])
def last_byte_after(request):
    """Opens the first file, runs a shell command on both, and gives the last byte that is read."""

    def read(paths, command, **options):
        arguments = {"framework": "np", "engine": headrace.Engine(headrace.Options(**options))}

        def change():
            subprocess.run(["sh", "-c", command, *paths], check=True)

        if request.param == "dataset":
            data = headrace.Dataset(paths[0], 10, **arguments)
            assert len(list(data)) == 10
            change()
            return list(data)[-1]["rows"][-1, -1]
        if request.param == "table":
            table = headrace.Table(paths[0], **arguments)
            change()
            return table.gather([99])[-1, -1]
        with headrace.safe_open(paths[0], **arguments) as file:
            change()
            return file.get_tensor("rows")[-1, -1]

    return read


@pytest.mark.parametrize("saver", SAVERS)
def test_a_rewrite_that_keeps_the_date_is_not_mixed_in(two_versions, last_byte_after, saver):
    with pytest.raises(headrace.StorageError, match="was changed"):
        last_byte_after(two_versions(saver), "cp -p $1 $0")


@pytest.mark.parametrize("then", NEW_STATUS)
@pytest.mark.parametrize(("saver", "differing"), [("stock", 0), ("checksums", -1), ("packed", -1)])
def test_a_new_mode_or_link_does_not_hide_a_new_first_page(
    two_versions, last_byte_after, saver, differing, then
):
    with pytest.raises(headrace.StorageError, match="was changed"):
        last_byte_after(two_versions(saver, differing), f"cp -p $1 $0; {then}")


@pytest.mark.parametrize("command", NEW_STATUS)
def test_a_new_mode_or_link_is_no_rewrite(two_versions, last_byte_after, command):
    assert last_byte_after(two_versions("stock"), command) == 1


@pytest.mark.parametrize("command", SAME_STATUS)
@pytest.mark.parametrize("saver", ["checksums", "packed"])
def test_a_file_with_checksums_outlasts_a_backup(two_versions, last_byte_after, saver, command):
    assert last_byte_after(two_versions(saver), command) == 1


@pytest.mark.parametrize("command", SAME_STATUS)
def test_any_other_file_does_if_dates_are_trusted(two_versions, last_byte_after, command):
    assert last_byte_after(two_versions("stock"), command, **TRUSTING) == 1
    with pytest.raises(headrace.StorageError, match=r"a backup .* trust_file_dates"):
        last_byte_after(two_versions("stock"), command)


def test_the_first_page_counts_even_if_dates_are_trusted(two_versions, last_byte_after):
    with pytest.raises(headrace.StorageError, match="was changed"):
        last_byte_after(two_versions("stock", 0), "cp -p $1 $0", **TRUSTING)


@pytest.mark.parametrize("command", ["mv $1 $0", "mv $0 $1", "rm $0"])
def test_an_open_file_outlasts_its_name(two_versions, command):
    paths = two_versions("stock")
    with headrace.safe_open(paths[0], "np") as file:
        subprocess.run(["sh", "-c", command, *paths], check=True)
        assert file.get_tensor("rows")[-1, -1] == 1


@pytest.mark.parametrize("saver", SAVERS)
def test_a_dataset_notices_a_shard_that_a_rename_replaced(two_versions, saver):
    old, new = two_versions(saver)
    data = headrace.Dataset(old, 10, framework="np")
    new.replace(old)
    with pytest.raises(headrace.StorageError, match="was changed"):
        list(data)
