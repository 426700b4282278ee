"""Headers, indexes and manifests that do not fit within a limit on memory."""

import json
import struct
import subprocess

import pytest
from files import framed, write
from packed_format import crc32c, padded

from headrace._command import PROGRAM

LIMIT = 150_000_000


def index_of_many_shards(path):
    entries = ",".join(f'"{number:x}":"{number:x}"' for number in range(1_000_000))
    path.write_text('{"weight_map":{' + entries + "}}")


def manifest_of_many_objects(path):
    text = b'{"headrace.digest":"00000000","tensors":[' + b"{}," * 300_000 + b"{}]}"
    path.write_bytes(text.replace(b"00000000", b"%08x" % crc32c(text)))


def header_with_a_huge_shape(path):
    shape = b"1," * 12_000_000
    path.write_bytes(
        framed(b'{"w":{"dtype":"U8","data_offsets":[0,1],"shape":[%b1]}}' % shape, b"x")
    )


def packed_with_a_huge_index(path):
    size = 1 << 45
    header = framed({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}})
    start = struct.pack("<8sIIQIII", b"\x89HRPACK\n", 1, 0, size, len(header), crc32c(header), 0)
    with path.open("wb") as file:
        file.write(start + struct.pack("<I", crc32c(start)) + header)
        file.truncate(padded(40 + len(header) + 6 * (size >> 16)))


def inspect_within(limit, path):
    words = ["prlimit", f"--{limit}={LIMIT}", PROGRAM, "inspect", path, "--json"]
    return json.loads(subprocess.run(words, capture_output=True, text=True).stdout)


@pytest.mark.parametrize(
    "make", [index_of_many_shards, header_with_a_huge_shape, packed_with_a_huge_index]
)
@pytest.mark.parametrize(("limit", "words"), [("as", "ulimit -v"), ("data", "ulimit -d")])
def test_the_command_names_the_file_and_the_limit(path, make, limit, words):
    make(path)
    error = inspect_within(limit, path)["error"]
    assert error.startswith(f"{path}: out of host memory")
    assert f"150.00 MB ({words})" in error


def test_python_names_the_file_and_the_limit(python, tmp_path):
    script = """
import resource, sys, numpy, headrace
pages = int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 25_000_000,) * 2)
for path in sys.argv[1:]:
    try:
        headrace.load(path, framework="np")
    except headrace.OutOfMemoryError as error:
        print(error)
"""
    makers = [
        manifest_of_many_objects,
        packed_with_a_huge_index,
        header_with_a_huge_shape,
        index_of_many_shards,
    ]
    paths = [tmp_path / make.__name__ for make in makers]
    for make, path in zip(makers, paths, strict=True):
        make(path)
    for path, error in zip(paths, python(script, *paths).splitlines(), strict=True):
        assert error.startswith(f"{path}: out of host memory")
        assert "ulimit -v" in error


def test_the_other_members_of_an_index_take_no_memory(path):
    write(path, {"w": ("U8", [1])})
    index = path.with_name("index.json")
    index.write_text(f'{{"extra":[{"0," * 10_000_000}0],"weight_map":{{"w":"{path.name}"}}}}')
    assert "error" not in inspect_within("as", index)


def test_tensors_that_do_not_fit_name_the_limit(path):
    size = 2 * 10**9
    with path.open("wb") as file:
        file.write(framed({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}))
        file.truncate(file.tell() + size)
    words = ["prlimit", f"--data={size // 2}", PROGRAM, "load", path, "--device=cpu"]
    error = subprocess.run([*words, "--json"], capture_output=True, text=True).stdout
    assert "does not fit on cpu" in error
    assert "ulimit -d" in error
