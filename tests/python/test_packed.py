"""Saving and loading packed files."""

import re
import struct

import packed_format
import pytest
import torch
from files import BITS, WHOLE_BYTE_DTYPES, assert_same, framed
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import MiB, engine

import headrace

CODECS = ["ans", "zstd", "lz4"]


def weights(*shape, seed=0):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 0.02).bfloat16()


def decoder(device, codec="ans"):
    return "gpu" if device != "cpu" and codec == "ans" else "cpu"


def mixed(device="cpu"):
    tensors = {
        "matrix": weights(300, 700),
        "transposed": weights(130, 500, seed=1).float().T,
        "steps": torch.arange(20_000),
        "scalar": torch.tensor(3.0),
        "empty": torch.empty(0, 3),
    }
    return {name: each.to(device) for name, each in tensors.items()}


@st.composite
def original_files(draw):
    """With tensors of every dtype, around the sizes at which frames are shared and cut."""
    header, data = {}, b""
    sizes = st.sampled_from([0, 24, 4008, 8184, 8208, 65520, 65544, 140_016])
    for number in range(draw(st.integers(0, 12))):
        dtype, size = draw(st.sampled_from(sorted(BITS))), draw(sizes)
        source = draw(st.randoms(use_true_random=True))
        masks = draw(st.lists(st.sampled_from([0, 3, 255]), min_size=8, max_size=8))
        content = bytearray(source.randbytes(size))
        for lane, mask in enumerate(masks):
            content[lane::8] = content[lane::8].translate(bytes(byte & mask for byte in range(256)))
        content += b"\x80" * (draw(st.integers(0, 3)) if BITS[dtype] == 8 else 0)
        offsets = [len(data), len(data) + len(content)]
        shape = [len(content) * 8 // BITS[dtype]]
        header[f"t{number}"] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        data += content
    return framed(dict(draw(st.permutations(list(header.items())))), data)


@settings(max_examples=60)
@given(original=original_files(), codec=st.sampled_from(CODECS))
def test_any_file_comes_back_byte_for_byte(original, codec, run, tmp_path):
    (tmp_path / "original").write_bytes(original)
    done = run("pack", "--codec", codec, tmp_path / "original", tmp_path / "packed")
    assert done.returncode == 0, done.stderr
    done = run("unpack", tmp_path / "packed", tmp_path / "back")
    assert done.returncode == 0, done.stderr
    copies = [
        (tmp_path / "back").read_bytes(),
        packed_format.unpack((tmp_path / "packed").read_bytes()),
    ]
    assert [copy == original for copy in copies] == [True] * len(copies)


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_pattern_of_16_bits(codec, dtype, path, device):
    every = torch.arange(-(2**15), 2**15).to(torch.int16)
    tensors = {"each": every.view(dtype), "runs": every.repeat_interleave(8).view(dtype)}
    report = headrace.save({k: v.to(device) for k, v in tensors.items()}, path, codec=codec)
    assert report.storage_bytes < report.bytes * 0.8
    loaded = headrace.load(path, device)
    assert_same(loaded, tensors)
    assert list(loaded.report.decoded) == [decoder(device, codec)]


@settings(max_examples=40)
@given(original=original_files(), codec=st.sampled_from(CODECS))
def test_any_file_loads_as_its_original_does(original, codec, run, path, tmp_path, device):
    path.write_bytes(original)
    assert run("pack", "--codec", codec, path, tmp_path / "packed").returncode == 0
    with headrace.safe_open(path, "pt") as file:
        dtypes = {name: file.get_slice(name).get_dtype() for name in file.offset_keys()}
    wanted = {name for name, dtype in dtypes.items() if dtype in WHOLE_BYTE_DTYPES}.__contains__
    loaded = headrace.load(tmp_path / "packed", device, names=wanted)
    assert_same(loaded, headrace.load(path, "cpu", names=wanted))
    assert loaded.report.decoded.get(decoder(device, codec), 0) == loaded.report.bytes


def test_no_budget_keeps_frames_from_the_gpu(path, device):
    headrace.save(mixed(), path, codec="ans")
    loaded = headrace.load(path, device, engine=engine(decode_gpu_budget=0))
    assert_same(loaded, mixed())
    assert list(loaded.report.decoded) == ["cpu"]


def test_it_holds_the_file_that_a_plain_save_writes(path, tmp_path, device):
    headrace.save(mixed(device), path, metadata={"a": "b"})
    headrace.save_async(mixed(device), tmp_path / "p", metadata={"a": "b"}, codec="ans").result()
    is_same = packed_format.unpack((tmp_path / "p").read_bytes()) == path.read_bytes()
    assert is_same


def test_every_reader_takes_it(path, device):
    headrace.save(mixed(), path, metadata={"a": "b"}, codec="ans")
    loaded = headrace.load(path, device, verify=True)
    assert_same(loaded, mixed())
    assert loaded.metadata == {"a": "b"}
    assert loaded.report.decoded == {decoder(device): loaded.report.bytes}
    targets = {name: torch.zeros(each.shape, device=device) for name, each in mixed().items()}
    targets["steps"] = targets["steps"].long()
    headrace.load_into(targets, path)
    assert_same(targets, {name: each.to(targets[name].dtype) for name, each in mixed().items()})
    with headrace.safe_open(path, "pt", device) as file:
        assert torch.equal(
            file.get_slice("matrix")[7:200, 5:9].cpu(), mixed()["matrix"][7:200, 5:9]
        )
        assert_same(file.get_tensors(), mixed())


@pytest.mark.parametrize(("codec", "ratio"), [("ans", 0.665), ("zstd", 0.70)])
def test_normal_weights_shrink_by_a_third(codec, ratio, path, device):
    report = headrace.save({"w": weights(2048, 2048).to(device)}, path, codec=codec)
    assert path.stat().st_size <= ratio * report.bytes


def test_token_ids_take_little_more_than_their_bits(path, device):
    ids = torch.randint(2**15, (MiB,), device=device)
    report = headrace.save({"ids": ids}, path, codec="ans")
    assert path.stat().st_size <= 0.27 * report.bytes


def test_a_snapshot_of_a_gpu_is_held_encoded(path, device):
    tensors = {"w": weights(2048, 2048).to(device), "t": weights(2048, 1000).to(device).T}
    wanted = {name: each.cpu().clone() for name, each in tensors.items()}
    saving = headrace.save_async(tensors, path, codec="ans")
    for each in tensors.values():
        each.zero_()
    report = saving.result()
    share = sum(report.snapshot.values()) / report.bytes
    assert share == (1 if device == "cpu" else pytest.approx(0.66, abs=0.01))
    assert_same(headrace.load(path, device), wanted)


def test_gdeflate_is_not_written(path):
    with pytest.raises(ValueError, match="gdeflate cannot be written; use ans"):
        headrace.save(mixed(), path, codec="gdeflate")
    with pytest.raises(ValueError, match="gdeflate cannot be written; use ans"):
        headrace.Checkpoints(path, codec="gdeflate")
    assert not path.exists()


def test_integers_are_searched_for_short_repeats(path):
    report = headrace.save({"w": weights(64, 2048), "ids": torch.arange(MiB)}, path, codec="zstd")
    assert path.stat().st_size <= 0.2 * report.bytes


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize(("size", "count"), [(4 * MiB, 1), (8200, 300), (8184, 300), (8, 3000)])
def test_noise_hardly_grows(codec, size, count, path, tmp_path):
    noise = torch.randint(256, (count, size), dtype=torch.uint8).view(torch.float64)
    tensors = {f"{number}": row for number, row in enumerate(noise)}
    headrace.save(tensors, path)
    headrace.save(tensors, tmp_path / "packed", codec=codec)
    assert (tmp_path / "packed").stat().st_size < 1.005 * path.stat().st_size


def test_any_flipped_bit_or_cut_is_an_error(path, run, tmp_path):
    header = {
        "own": {"dtype": "BF16", "shape": [4099], "data_offsets": [0, 8198]},
        "small": {"dtype": "U8", "shape": [3], "data_offsets": [8198, 8201]},
    }
    (tmp_path / "plain").write_bytes(framed(header, b"\x80\x3f" * 4099 + b"abc"))
    assert run("pack", tmp_path / "plain", path).returncode == 0
    sound = path.read_bytes()
    assert len(sound) < 900
    named = set()
    flips = [(at, 1 << bit) for at in range(len(sound)) for bit in range(8)]
    flipped = [sound[:at] + bytes([sound[at] ^ bit]) + sound[at + 1 :] for at, bit in flips]
    for damaged in [*flipped, *(sound[:end] for end in range(len(sound))), sound + bytes(8)]:
        path.write_bytes(damaged)
        with pytest.raises(headrace.Error, match=re.escape(str(path))) as raised:
            headrace.load(path, "cpu", verify=False)
        named.update(re.findall(r"tensor '(\w+)'", str(raised.value)))
    assert named == {"own", "small"}


@pytest.mark.parametrize(
    ("at", "value", "message"),
    [
        (8, 3, "upgrade"),
        (12, 9, "codec number 9"),
        (20, 2**28, "stray"),
        (24, 2**26, "truncated"),
    ],
)
def test_a_preamble_with_a_right_checksum_is_not_believed(path, at, value, message):
    headrace.save(mixed(), path, codec="lz4")
    file = bytearray(path.read_bytes())
    file[at : at + 4] = value.to_bytes(4, "little")
    file[36:40] = packed_format.crc32c(file[:36]).to_bytes(4, "little")
    path.write_bytes(file)
    with pytest.raises(headrace.Error, match=message):
        headrace.load(path, "cpu")


def test_a_header_with_a_right_checksum_cannot_ask_for_a_huge_index(path):
    size = 2**60
    header = framed({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}})
    crc = packed_format.crc32c
    preamble = struct.pack("<8sIIQIII", b"\x89HRPACK\n", 1, 0, size, len(header), crc(header), 0)
    path.write_bytes(preamble + struct.pack("<I", crc(preamble)) + header + bytes(64))
    with pytest.raises(headrace.Error, match="truncated"):
        headrace.load(path, "cpu")


def test_a_selection_passes_over_short_frames(path, device):
    tensors = {f"t{number:02}": weights(5000 if number % 2 else 20_000) for number in range(40)}
    whole = headrace.save(tensors, path, codec="ans").storage_bytes
    wanted = {name: each for name, each in tensors.items() if len(each) == 5000}
    loaded = headrace.load(path, device, names=list(wanted), require="cached")
    assert_same(loaded, wanted)
    assert loaded.report.storage_bytes < 0.25 * whole


@pytest.mark.parametrize("name", ["model.hrpack", "m.hrpack", "m.safetensors.hrpack"])
def test_a_save_beside_its_original_warns(name, tmp_path):
    headrace.save({"old": torch.ones(1)}, tmp_path / f"{name.split('.')[0]}.safetensors")
    with pytest.warns(match="in place of this save"):
        headrace.save(mixed(), tmp_path / name, codec="ans")
    assert list(headrace.load(tmp_path, "cpu")) == ["old"]


def test_a_subfolder_of_its_name_does_not_hide_it(tmp_path):
    (tmp_path / "model").mkdir()
    headrace.save(mixed(), tmp_path / "model.hrpack", codec="ans")
    assert_same(headrace.load(tmp_path, "cpu"), mixed())


def test_a_sharded_save_replaces_one_of_the_other_form(tmp_path):
    for codec in ("ans", None, "lz4", "zstd"):
        headrace.save(mixed(), tmp_path, max_shard_size="300KB", codec=codec)
        shards = [each.suffix for each in tmp_path.iterdir() if each.suffix != ".json"]
        assert set(shards) == {".hrpack" if codec else ".safetensors"}
        assert len(shards) <= 4
        assert_same(headrace.load(tmp_path, "cpu", verify=True), mixed())


@pytest.mark.parametrize("drives", [[], ["a", "b"]])
def test_checkpoints(tmp_path, device, drives, run):
    for drive in drives:
        (tmp_path / drive).mkdir()
    steps = headrace.Checkpoints(
        tmp_path / "run", keep=2, drives=[tmp_path / each for each in drives], codec="ans"
    )
    for step in (1, 2, 3, 3):
        steps.save(step, {"tensors": mixed(device), "step": step}).result()
    shards = sorted(tmp_path.glob("run/*/*.hrpack"))
    assert len(shards) == 2 * max(1, len(drives))
    assert len(list(tmp_path.glob("?/*[0-9].shard"))) == 2 * len(drives)
    assert run("verify", tmp_path / "run").returncode == 0
    shards[-1].write_bytes(shards[-1].read_bytes()[:-64] + b"\x55" * 64)
    state = {}
    with pytest.warns(match="damaged"):
        restored = headrace.Checkpoints(tmp_path / "run").restore(state)
    assert (restored.step, state["step"], set(restored.report.decoded)) == (2, 2, {decoder(device)})
    assert_same(state["tensors"], mixed())


@pytest.mark.parametrize("budget", ["1MiB", "256MiB"])
def test_a_bucket_gets_what_a_drive_gets(bucket, path, device, budget):
    tensors, own = {"w": weights(15 * MiB).to(device)}, engine(pinned_budget=budget)
    headrace.save(tensors, f"{bucket.url}/m", codec="ans", engine=own)
    headrace.save(tensors, path, codec="ans")
    is_same = bucket.get("m") == path.read_bytes()
    assert is_same
    assert_same(headrace.load(f"{bucket.url}/m", device, engine=own), tensors)
    steps = headrace.Checkpoints(f"{bucket.url}/run", keep=1, codec="lz4")
    for step in (1, 2):
        steps.save(step, mixed(device)).result()
    steps.restore(state := {})
    assert_same(state, mixed())
    assert len(bucket.listed()) == 3


def test_a_wrong_codec_is_named_at_once(path):
    with pytest.raises(ValueError, match="unknown codec 'zip'; use ans"):
        headrace.save(mixed(), path, codec="zip")
    with pytest.raises(ValueError, match="unknown codec"):
        headrace.Checkpoints(path, codec="")
    assert not path.exists()
