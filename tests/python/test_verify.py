import json
import random
import shutil
import subprocess

import files
import numpy
import pytest
import safetensors.torch
import torch

import headrace


def flip(path, bit):
    with path.open("r+b") as file:
        file.seek(bit // 8)
        byte = file.read(1)[0]
        file.seek(bit // 8)
        file.write(bytes([byte ^ 1 << bit % 8]))


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return f"{crc ^ 0xFFFFFFFF:08x}"


def header_of(path):
    content = path.read_bytes()
    return content[: 8 + int.from_bytes(content[:8], "little")]


def with_new_digest(text):
    at = text.index(b'"headrace.digest":"') + 19
    return text[:at] + crc32c(text[:at] + b"0" * 8 + text[at + 8 :]).encode() + text[at + 8 :]


def test_the_checksums_are_as_the_format_says(path, device):
    tensors = {
        "a": torch.randn(20_000, device=device),
        "b": torch.ones(3, dtype=torch.int8, device=device),
    }
    headrace.save(tensors, path)
    header = header_of(path)
    assert with_new_digest(header) == header
    a, b = (files.described(tensor)[2] for tensor in tensors.values())
    assert json.loads(header[8:])["__metadata__"]["headrace.crc32c"] == "".join(
        map(crc32c, (a[:65536], a[65536:], b))
    )


def test_every_way_to_load_finds_a_flipped_bit(path, device):
    tensors = {"first": torch.randn(100, 1000), "second": torch.randn(100, 1000)}
    headrace.save(tensors, path)
    flip(path, 8 * path.stat().st_size - 3)
    targets = {name: torch.empty_like(each, device=device) for name, each in tensors.items()}
    file = headrace.safe_open(path, "pt", device)
    for load in (
        lambda: headrace.load(path, device),
        lambda: headrace.load(path, device, dtype=torch.bfloat16),
        lambda: headrace.load_into(targets, path),
        lambda: headrace.torch.load_file(path, device),
        lambda: file.get_tensor("second"),
        lambda: file.get_slice("second")[-1, :5],
    ):
        with pytest.raises(headrace.ChecksumError, match=r"model\.safetensors: tensor 'second'"):
            load()
    assert torch.equal(file.get_slice("second")[:50].cpu(), tensors["second"][:50])
    assert not headrace.load(path, device, verify=False).report.verified


def test_a_file_that_another_tool_rewrote_loads_with_a_warning(path):
    headrace.save({"t": torch.zeros(5)}, path, metadata={"mine": "kept"})
    with safetensors.safe_open(path, "pt") as file:
        carried = file.metadata()
    safetensors.torch.save_file({"t": torch.ones(5)}, path, carried)
    with pytest.warns(UserWarning, match="does not match its digest"):
        loaded = headrace.load(path, "cpu")
    assert (loaded["t"].sum(), loaded.report.verified, loaded.metadata) == (
        5,
        False,
        {"mine": "kept"},
    )
    with pytest.warns(UserWarning, match="does not match its digest"):
        headrace.safe_open(path, "pt")
    with pytest.raises(headrace.ChecksumError, match="digest"):
        headrace.load(path, "cpu", verify=True)


def test_any_flipped_bit_of_a_checkpoint_is_an_error_that_names_the_file(tmp_path):
    run = headrace.Checkpoints(tmp_path)
    run.save(1, {"w": numpy.ones(6, numpy.float32), "lr": 0.1}).result()
    manifest, shard = sorted((tmp_path / "step-000000001").iterdir())
    padding = range(8 * len(header_of(shard).rstrip()), 8 * 4096)
    bits = [bit for bit in range(8 * shard.stat().st_size) if bit not in padding]
    cases = [(shard, bit) for bit in bits + random.Random(1).sample(padding, 200)]
    for path, bit in cases + [(manifest, bit) for bit in range(8 * manifest.stat().st_size)]:
        flip(path, bit)
        with pytest.raises(headrace.FormatError) as caught:
            run.restore({})
        flip(path, bit)
        assert path.name in str(caught.value)
        assert path == manifest or bit < 8 * 4096 or "'w'" in str(caught.value)
    assert run.restore({}).report.verified


def test_a_shard_of_another_checkpoint_is_refused(tmp_path):
    run = headrace.Checkpoints(tmp_path)
    for step in (1, 2):
        run.save(step, {"w": torch.full((3,), step)}).result()
    first, second = sorted(tmp_path.glob("*/*.safetensors"))
    shutil.copy(first, second)
    with pytest.raises(headrace.ChecksumError, match="not the file that the manifest lists"):
        headrace.load(second.parent, "cpu")


def test_a_newer_version_is_refused_and_not_passed_over(path, tmp_path):
    headrace.save({"t": torch.ones(2)}, path)
    header = header_of(path)
    newer = with_new_digest(header.replace(b'"headrace.version":"1"', b'"headrace.version":"2"'))
    path.write_bytes(newer + path.read_bytes()[len(header) :])
    with pytest.raises(headrace.FormatError, match=r"version 2.*upgrade"):
        headrace.load(path, "cpu")
    run = headrace.Checkpoints(tmp_path / "run")
    for step in (1, 2):
        run.save(step, {}).result()
    manifest = tmp_path / "run/step-000000002/headrace.json"
    manifest.write_bytes(
        with_new_digest(manifest.read_bytes().replace(b'"version":1', b'"version":2'))
    )
    with pytest.raises(headrace.FormatError, match=r"version 2.*upgrade"):
        run.restore({})


def test_the_command_checks_a_file_a_model_and_every_step(command, path, tmp_path):
    def verify(*arguments):
        return subprocess.run([command, "verify", *arguments], capture_output=True, text=True)

    tensors = {"a": torch.ones(1000), "b\x1b[31m": torch.ones(1000)}
    headrace.save(tensors, path)
    headrace.save(tensors, tmp_path / "sharded", max_shard_size=10)
    for step in (1, 2, 3):
        headrace.Checkpoints(tmp_path / "run").save(step, tensors).result()
    for source, size in (
        (path, 8000),
        ("sharded", 8000),
        ("run/step-000000002", 8000),
        ("run", 24000),
    ):
        report = json.loads(verify(tmp_path / source, "--json").stdout)
        assert (report["verified"], report["bytes"], sum(report["routes"].values())) == (
            True,
            size,
            size,
        )
    (shard,) = tmp_path.glob("run/step-000000002/*.safetensors")
    flip(shard, 8 * shard.stat().st_size - 1)
    done = verify(tmp_path / "run")
    assert (done.returncode, done.stdout.count("verified")) == (1, 2)
    assert f"{shard}: tensor 'b\\u001b[31m' is damaged" in done.stderr
    shutil.rmtree(shard.parent)
    (tmp_path / "run/step-000000003/headrace.json").unlink()
    done = verify(tmp_path / "run")
    assert (done.returncode, "step-000000003" in done.stderr) == (1, True)
    done = verify(files.write(path, {"t": ("U8", (1,))}), "--json")
    assert done.returncode == 1
    assert "no checksums" in json.loads(done.stdout)["error"]
