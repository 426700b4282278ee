"""GGUF files that the gguf package wrote, compared with what it reads."""

import json
import math
import os
import struct

import gguf
import numpy
import pytest
import torch
from files import assert_same

import headrace
import headrace.torch

TYPES = gguf.GGMLQuantizationType
PLAIN = {"F32": "f4", "F16": "f2", "F64": "f8", "I8": "i1", "I16": "i2", "I32": "i4", "I64": "i8"}
TOKENS = ["Ġa", '"\\', "\n\0", "😀", ""] * 5000


def write_gguf(path, alignment=None, **options):
    """A tensor of each type, named for it. Returns the files."""
    writer, random = gguf.GGUFWriter(path, "llama", **options), numpy.random.default_rng(0)
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_token_list(TOKENS)
    writer.add_array("floats", [0.5, -3.0, math.inf, 2.0**40])
    writer.add_array("nested", [[1, -2], [3]])
    writer.add_array("bytes", [b"\xff\xc4a"])
    writer.add_uint64("large", 2**64 - 1)
    writer.add_bool("flag", True)
    for kind in TYPES:
        data = random.integers(0, 60, (2, 3, 2 * gguf.GGML_QUANT_SIZES[kind][1]), numpy.uint8)
        writer.add_tensor(kind.name, data.view(PLAIN.get(kind.name, "u1")), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(path.parent.glob(f"{path.stem}*.gguf"))


@pytest.fixture(scope="module")
def wanted(tmp_path_factory):
    (path,) = write_gguf(tmp_path_factory.mktemp("gguf") / "a.gguf")
    tensors = {each.name: torch.tensor(each.data) for each in gguf.GGUFReader(path).tensors}
    return tensors | {"BF16": tensors["BF16"].view(torch.bfloat16)}


@pytest.mark.parametrize("alignment", [None, 4096])
def test_tensors_types_and_metadata(tmp_path, wanted, device, alignment):
    write_gguf(tmp_path / "a.gguf", alignment)
    (tmp_path / "mmproj-a.gguf").touch()
    loaded = headrace.load(tmp_path, device)
    assert_same(loaded, wanted)
    metadata = loaded.metadata
    assert (metadata["general.architecture"], metadata["flag"]) == ("llama", "true")
    assert int(metadata["large"]) == 2**64 - 1
    assert json.loads(metadata["tokenizer.ggml.tokens"]) == TOKENS
    assert json.loads(metadata["floats"]) == pytest.approx([0.5, -3.0, math.inf, 2.0**40])
    assert json.loads(metadata["nested"]) == [[1, -2], [3]]
    assert json.loads(metadata["bytes"])[0].encode(errors="surrogateescape") == b"\xff\xc4a"
    for name in wanted:
        is_plain = name in PLAIN or name == "BF16"
        assert metadata.get(f"gguf.tensor_type.{name}") == (None if is_plain else name)


def test_slices_and_conversion_leave_blocks_as_they_are(tmp_path, wanted):
    names, index = ["F16", "Q4_K"], (slice(1, 2), slice(0, 3, 2))
    options = {"names": names, "slices": dict.fromkeys(names, index), "dtype": "F32"}
    loaded = headrace.load(write_gguf(tmp_path / "a.gguf"), "cpu", **options)
    assert_same(loaded, {"F16": wanted["F16"][index].float(), "Q4_K": wanted["Q4_K"][index]})


def test_any_shard_stands_for_a_split_model(web, wanted):
    shards = write_gguf(web.folder / "a.gguf", split_max_tensors=12)
    assert len(shards) == 3
    for source in (web.folder, shards, *shards, f"{web.url}/{shards[0].name}"):
        loaded = headrace.load(source, "cpu")
        assert_same(loaded, wanted)
        assert loaded.metadata["gguf.tensor_type.MXFP4"] == "MXFP4"
        assert loaded.metadata["flag"] == "true"
    renamed = [shards[1].rename(web.folder / "b"), shards[2].rename(web.folder / "c")]
    with pytest.raises(FileNotFoundError, match=shards[1].name):
        headrace.load(shards[0], "cpu")
    shards[1].symlink_to("c")
    with pytest.raises(headrace.FormatError, match="is not shard 2 of 3"):
        headrace.load(shards[0], "cpu")
    with pytest.raises(headrace.FormatError, match="give a list of all"):
        headrace.load(renamed, "cpu")
    assert_same(headrace.load([*renamed, shards[0].rename(web.folder / "a")], "cpu"), wanted)


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def text(data):
    return struct.pack("<Q", len(data)) + data


def one_tensor(size, kind, offset=0, version=3):
    return header(1, 0, version) + text(b"t") + struct.pack("<IQIQ", 1, size, kind, offset)


def test_version_2(path):
    path.write_bytes(one_tensor(2, TYPES.I8, version=2).ljust(64, b"\0") + b"\1\2")
    assert headrace.load(path, "cpu")["t"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (header(version=1), "version 1"),
        (header(version=3 << 24), "big-endian"),
        (header(2**60), "is truncated"),
        (header(keys=1) + struct.pack("<Q", 2**63), "limit of 100000000"),
        (header(keys=1) + text(b"\xff"), "not UTF-8"),
        (header(keys=1) + text(b"k") + struct.pack("<I", 13), "unknown type 13"),
        (header(keys=1) + text(b"k") + b"\t\0\0\0" + struct.pack("<IQ", 9, 1) * 20, "deeper"),
        (header(keys=1) + text(b"general.alignment") + struct.pack("<II", 4, 0), "power of two"),
        (one_tensor(32, 99), "GGUF type 99"),
        (one_tensor(33, TYPES.Q4_0), "whole blocks of 32"),
        (one_tensor(2**63, TYPES.F32), "overflows"),
        (one_tensor(1, TYPES.F32, 2**64 - 8), "outside the file"),
        (one_tensor(8, TYPES.F32), "is truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(headrace.FormatError, match=f"{path.name}: .*{cause}"):
        headrace.load(path, "cpu")


def test_the_command_needs_no_python(web, run, tmp_path, monkeypatch):
    shards = write_gguf(web.folder / "a.gguf", split_max_tensors=20)
    monkeypatch.setenv("HEADRACE_PYTHON", "false")
    listing = run("inspect", shards[0]).stdout
    assert "[2, 3, 288]  blocks of Q4_K" in listing
    assert len(listing) < 10_000
    monkeypatch.setenv("HEADRACE_CACHE_DIR", str(tmp_path / "cache"))
    filled = json.loads(run("cache", "fill", f"{web.url}/{shards[0].name}", "--json").stdout)
    assert filled["bytes"] == sum(map(os.path.getsize, shards))


@pytest.mark.parametrize("load", [headrace.load_into, headrace.torch.load_model])
def test_a_quantized_tensor_cannot_fill_a_float_target(tmp_path, load):
    (path,) = write_gguf(tmp_path / "a.gguf")
    model = torch.nn.ParameterDict({"Q8_0": torch.zeros(2, 3, 64)})
    with pytest.raises(headrace.MismatchError, match="is quantized as 'Q8_0'"):
        load(model, path, strict=False)
