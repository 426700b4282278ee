"""A damaged header, and a sound one that another program wrote with Headrace's metadata."""

import itertools
import json

import numpy
import pytest
import safetensors.numpy
from files import assert_same, framed
from test_verify import flip, header_of

import headrace

TENSORS = {"layer": numpy.arange(8, dtype="f4").reshape(2, 4), "n": numpy.ones(2, "i2")}


def load(source, **options):
    return headrace.load(source, framework="np", **options)


def unnoticed_flips(path, bits):
    """The bits whose flip gives anything but a ChecksumError that names the file."""
    unnoticed = []
    for bit in bits:
        flip(path, bit)
        try:
            load(path)
            unnoticed.append(bit)
        except headrace.Error as error:
            if not isinstance(error, headrace.ChecksumError) or path.name not in str(error):
                unnoticed.append(bit)
        flip(path, bit)
    return unnoticed


def test_every_flipped_bit_of_a_header_is_a_checksum_error(path):
    headrace.save(TENSORS, path, metadata={"format": "pt"})
    assert unnoticed_flips(path, range(8 * len(header_of(path)))) == []
    assert load(path).report.verified


def test_a_header_that_needs_no_padding_is_guarded_too(path):
    headrace.save(TENSORS, path, metadata={"note": ""})
    padding = 4096 - len(header_of(path).rstrip())
    headrace.save(TENSORS, path, metadata={"note": "x" * padding})
    assert header_of(path).endswith(b"}")
    assert unnoticed_flips(path, [*range(8 * 200), *range(8 * 3900, 8 * 4096)]) == []


@pytest.mark.parametrize("save", [headrace.save, safetensors.numpy.save_file])
def test_every_flipped_bit_in_the_header_of_a_packed_file_is_a_checksum_error(path, run, save):
    packed = path.with_suffix(".hrpack")
    save(TENSORS, path)
    assert run("pack", path, packed).returncode == 0
    end = 40 + len(header_of(path).rstrip()) + 4
    assert unnoticed_flips(packed, range(8 * end)) == []


@pytest.mark.parametrize(
    "changes",
    [
        {b'"layer"': b'"other"'},
        {b"[2,4]": b"[4,2]"},
        {b'"F32"': b'"I32"'},
        {b'"layer"': b'"other"', b"headrace.digest": b"x" * 15, b"headrace.version": b"y" * 16},
    ],
)
def test_every_job_refuses_a_damaged_header(path, run, tmp_path, changes):
    headrace.save({"layer": TENSORS["layer"]}, path)
    content = path.read_bytes()
    for old, new in changes.items():
        content = content.replace(old, new)
    path.write_bytes(content)
    (tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"layer": path.name}})
    )
    for job in (
        lambda: load(tmp_path / "model.safetensors.index.json"),
        lambda: headrace.load(path, {"": "cpu"}),
        lambda: headrace.load_into({"layer": numpy.zeros((2, 4), "f4")}, path, strict=False),
        lambda: headrace.safe_open(path, "np"),
        lambda: headrace.iter_tensors(path, framework="np"),
        lambda: headrace.Dataset(path, 1, framework="np"),
    ):
        with pytest.raises(headrace.ChecksumError, match="header is damaged"):
            job()
    for words in (["inspect"], ["verify"], ["load"], ["pack", tmp_path / "packed.hrpack"]):
        done = run(words[0], path, *words[1:])
        assert (done.returncode, "header is damaged" in done.stderr) == (1, True)
    (rescued,) = load(path, verify=False).values()
    assert rescued.tobytes() == TENSORS["layer"].tobytes()


def test_truncated_data_is_not_blamed_on_the_header(path):
    headrace.save(TENSORS, path)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(headrace.FormatError, match="5 bytes are missing") as caught:
        load(path)
    assert not isinstance(caught.value, headrace.ChecksumError)


def assert_loads_as_rewritten(path, tensors):
    with pytest.warns(UserWarning, match="another program rewrote it"):
        loaded = load(path)
    assert_same(loaded, tensors)
    assert not loaded.report.verified


@pytest.mark.parametrize("tensors", [TENSORS, {"other": numpy.ones(70_000, "f4")}])
def test_what_safetensors_rewrote_loads_packed_or_not(path, run, tensors):
    headrace.save(TENSORS, path)
    safetensors.numpy.save_file(tensors, path, json.loads(header_of(path)[8:])["__metadata__"])
    assert_loads_as_rewritten(path, tensors)
    assert run("pack", path, path.with_suffix(".hrpack")).returncode == 0
    assert_loads_as_rewritten(path.with_suffix(".hrpack"), tensors)


def test_a_rewritten_header_loads_in_any_layout_but_headraces_own(path):
    def rewrite(keys, size, **style):
        metadata = {key: header["__metadata__"][key] for key in keys} | {"added": ""}
        text = json.dumps(header | {"__metadata__": metadata}, **style).encode()
        path.write_bytes(framed(text.ljust(size - 8), data))

    headrace.save(TENSORS, path)
    header, data = json.loads(header_of(path)[8:]), path.read_bytes()[4096:]
    own_order, *other_orders = itertools.permutations(header["__metadata__"])
    for keys in other_orders:
        rewrite(keys, 4096, separators=(",", ":"))
        assert_loads_as_rewritten(path, TENSORS)
    for size, style in ((512, {"separators": (",", ":")}), (4096, {})):
        rewrite(own_order, size, **style)
        assert_loads_as_rewritten(path, TENSORS)
