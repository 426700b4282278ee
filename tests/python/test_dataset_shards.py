"""The kinds of shards, how they are named and converted, and those that are refused."""

import io
import re

import numpy
import pytest
import safetensors.torch
import torch
from files import described
from servers import engine

import headrace

INTEGERS = ["bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]
FLOATS = ["float16", "float32", "float64"]
RANDOM = numpy.random.default_rng(0)


def noise(dtype, *shape):
    dtype = numpy.dtype(dtype)
    if dtype.kind in "fc":
        return (RANDOM.standard_normal(shape) * 100).astype(dtype)
    bits = RANDOM.integers(0, 256, (*shape, dtype.itemsize), numpy.uint8)
    return (bits & 1 if dtype.kind == "b" else bits).view(dtype).reshape(shape)


def saved(array, version=None):
    file = io.BytesIO()
    numpy.lib.format.write_array(file, array, version)
    return file.getvalue()


def whole(shards, device="cpu", **arguments):
    batches = list(headrace.Dataset(shards, 7, device=device, **arguments))
    if isinstance(batches[0], dict):
        return {name: torch.cat([each[name].cpu() for each in batches]) for name in batches[0]}
    assert {str(batch.device) for batch in batches} == {device}
    return torch.cat([batch.cpu() for batch in batches])


def same(actual, wanted):
    return described(actual) == described(torch.as_tensor(wanted))


@pytest.mark.parametrize("dtype", [*INTEGERS, *FLOATS, "complex64"])
def test_npy_of_every_dtype_and_version(tmp_path, device, dtype):
    arrays = [noise(dtype, count, 3, 5) for count in (4, 0, 11)]
    for version, array in enumerate(arrays, 1):
        (tmp_path / f"{version}.npy").write_bytes(saved(array, (version, 0)))
    numpy.save(tmp_path / "nothing.npy", [])
    assert same(whole(tmp_path, device), numpy.concatenate(arrays))


@pytest.mark.parametrize(
    "header",
    [
        "{'descr': '<u2', 'fortran_order': False, 'shape': (3L, 1L), }",
        '{"shape":(3,1),"descr":"=u2","fortran_order":True}\r\n',
        "{u'descr': u'<u2', 'fortran_order': False, 'shape': (3, 1,)}" + " " * 70_000,
    ],
    ids=["python 2", "compact", "long"],
)
def test_headers_as_other_programs_write_them(tmp_path, header):
    start = b"\x93NUMPY\x02\x00" + len(header).to_bytes(4, "little") + header.encode()
    (tmp_path / "any name").write_bytes(start + bytes([1, 0, 2, 0, 3, 0]))
    assert whole(tmp_path / "any name").tolist() == [[1], [2], [3]]


@pytest.mark.parametrize("suffix", ["bin", "npy"])
@pytest.mark.parametrize(("overlap", "length"), [(0, 16), (1, 17), (14, 16)])
def test_tokens_are_cut_into_records(tmp_path, device, suffix, overlap, length):
    shards, records = [noise("uint16", size) for size in (1000, 0, 5, 333)], []
    for number, tokens in enumerate(shards):
        content = saved(tokens) if suffix == "npy" else b"header!" + tokens.tobytes()
        (tmp_path / f"{number}.{suffix}").write_bytes(content)
        starts = range(0, len(tokens) - length + 1, length - overlap)
        records += [tokens[at : at + length].tolist() for at in starts]
    (tmp_path / "meta.json").write_text("{}")
    given = {"record_shape": length, "stored_dtype": "uint16", "header": 7, "overlap": overlap}
    given |= {"dtype": torch.int64}
    assert same(whole(tmp_path, device, drop_partial=True, **given), records)
    shuffled = whole(tmp_path, device, drop_partial=True, shuffle=True, **given)
    assert sorted(shuffled.tolist()) == sorted(records)
    with pytest.raises(headrace.FormatError, match=rf"\d\.{suffix}: .* no whole number of records"):
        headrace.Dataset(tmp_path, 7, device=device, **given)


def test_raw_files_hold_the_dtype_that_is_asked_for(tmp_path, device):
    values = noise("int64", 9, 2, 3)
    values[0, 0, :2] = 16, 0x227B  # as a safetensors file begins
    values.tofile(tmp_path / "shard.dat")
    assert same(whole(tmp_path, device, dtype=numpy.int64, record_shape=(2, 3)), values)
    assert same(whole(tmp_path, device, dtype="int64", record_shape=()), values.reshape(-1))


def fields(count):
    return {
        "image": torch.from_numpy(noise("uint8", count, 3, 50, 41)),
        "label": torch.arange(count, dtype=torch.int32),
        "mask": torch.from_numpy(noise("bool", count, 5)),
        "none": torch.zeros(count, 0),
        "weight": torch.randn(count, 2000).bfloat16(),
    }


@pytest.mark.parametrize("shuffle", [False, True])
def test_tensors_that_share_a_dimension_give_dicts(tmp_path, device, shuffle):
    wanted = fields(150)
    parts = [
        {name: each[a:b] for name, each in wanted.items()} for a, b in [(0, 9), (9, 80), (80, 150)]
    ]
    safetensors.torch.save_file(parts[0], tmp_path / "0.safetensors")
    headrace.save(parts[1], tmp_path / "1.safetensors")
    headrace.save(parts[2], tmp_path / "2.hrpack", codec="ans")
    headrace.save(fields(0), tmp_path / "3.safetensors")
    got = whole(tmp_path, device, shuffle=shuffle)
    assert list(got) == sorted(wanted)
    assert all(same(got[name][got["label"].argsort()], wanted[name]) for name in wanted)

    floats = whole(tmp_path, device, dtype=torch.float32)
    assert all(
        same(floats[k], v.float() if v.is_floating_point() else v) for k, v in wanted.items()
    )
    named = whole(tmp_path, device, dtype={"label": "int64"}, mean={"image": [1, 2, 3]})
    assert same(named["label"], wanted["label"].long())
    assert same(named["image"], wanted["image"] - torch.tensor([1.0, 2, 3]).view(3, 1, 1))
    assert same(named["weight"], wanted["weight"])


@pytest.mark.parametrize("codec", [None, "ans"])
def test_damage_is_raised_in_mid_epoch(path, device, codec):
    headrace.save(fields(300), path, codec=codec)
    data = headrace.Dataset(path, 7, device=device, verify=True, shuffle=True)
    assert len(list(data)) == len(data)
    assert data.report.verified
    content = bytearray(path.read_bytes())
    content[-100_000] ^= 1
    path.write_bytes(content)
    with pytest.raises(headrace.ChecksumError, match=r"tensor '\w+' is damaged"):
        whole(path, device)
    with pytest.raises(headrace.StorageError, match="was changed after the dataset was made"):
        list(data)


@pytest.mark.parametrize("stored", [*INTEGERS, *FLOATS])
def test_conversions_agree_with_pytorch(tmp_path, device, stored):
    values = noise(stored, 9, 700)
    numpy.save(tmp_path / "a.npy", values)
    for dtype in [*INTEGERS, *FLOATS, "bfloat16"]:
        if dtype in INTEGERS and not numpy.can_cast(stored, dtype):
            with pytest.raises(headrace.ArgumentError, match="lacks some of their values"):
                whole(tmp_path, dtype=dtype)
        elif stored != "float64" or dtype in ("float32", "float64"):
            wanted = torch.from_numpy(values).to(getattr(torch, dtype))
            assert same(whole(tmp_path, device, dtype=dtype), wanted), dtype


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, None])
@pytest.mark.parametrize(
    ("shape", "axis", "view"),
    [((3, 17, 40), None, (3, 1, 1)), ((17, 40, 3), None, (3,)), ((3, 3, 3), -2, (3, 1))],
)
def test_images_are_normalized(tmp_path, device, dtype, shape, axis, view):
    images = noise("uint8", 20, *shape)
    numpy.save(tmp_path / "a.npy", images)
    mean, std = torch.tensor([123.675, 116.28, 103.53]), torch.tensor([58.395, 57.12, 57.375])
    got = whole(tmp_path, device, dtype=dtype, mean=mean, std=std.tolist(), channel_axis=axis)
    wanted = (torch.from_numpy(images).float() - mean.view(view)) / std.view(view)
    assert same(got, wanted.to(dtype or torch.float32))
    assert same(whole(tmp_path, device, std=255), torch.from_numpy(images) / torch.tensor([255.0]))


def test_lists_folders_and_globs(tmp_path, monkeypatch):
    names = ["a [1]/x.npy", "a [1]/y.NPY", "a [1]/é/z.npy", "b/x.npy", "b/.x.npy", "top.npy"]
    for number, name in enumerate(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(saved(numpy.array([number])))
    (tmp_path / "a [1]/é/up").symlink_to("..")
    monkeypatch.chdir(tmp_path)
    for shards, wanted in [
        ("a [1]", [0, 1]),
        ("a [1]/?.npy", [0]),
        ("*.npy", [5]),
        (tmp_path / "*/x.npy", [0, 3]),
        ("**/*.npy", [0, 2, 3, 5]),
        (["top.npy", "b/", "top.npy"], [5, 3, 5]),
    ]:
        assert whole(shards).tolist() == wanted, shards
    data = headrace.Dataset("b", 1, framework="np")
    monkeypatch.chdir("/")
    assert [batch.tolist() for batch in data] == [[3]]


def test_a_set_of_shards_has_one_order_in_every_process(tmp_path):
    paths = [tmp_path / f"{number:02}.npy" for number in range(20)]
    for number, path in enumerate(paths):
        numpy.save(path, [number])
    assert whole(set(paths), shuffle=numpy.False_).tolist() == list(range(20))


def test_shards_in_a_bucket_come_through_the_cache(bucket, tmp_path, device):
    arrays = [noise("uint16", count, 1024) for count in (900, 0, 1300)]
    for number, array in enumerate(arrays):
        bucket.put(f"data/{number}.npy", saved(array))
    bucket.put("data/README.md", b"About the data")
    wanted, cached = numpy.concatenate(arrays), engine(cache_dir=tmp_path / "cache")
    for shards in ("data", "data/", "data/*.npy", "*/[0-2].npy"):
        assert same(whole(f"{bucket.url}/{shards}", device, engine=engine()), wanted)
    data = headrace.Dataset(f"{bucket.url}/data", 100, device=device, shuffle=True, engine=cached)
    first = torch.cat([batch.cpu() for batch in data])
    assert "remote" in data.report.routes
    data.set_epoch(0)
    assert same(torch.cat([batch.cpu() for batch in data]), first)
    assert "remote" not in data.report.routes
    assert sorted(first.tolist()) == sorted(wanted.tolist())
    with pytest.raises(FileNotFoundError, match="matches no file"):
        whole(f"{bucket.url}/data/*.bin", engine=cached)


def test_shards_on_a_web_server(web):
    array = noise("float32", 500, 100)
    (web.folder / "a.npy").write_bytes(saved(array))
    assert same(whole([f"{web.url}/a.npy?x=*"] * 2, engine=engine()), numpy.vstack([array] * 2))


GOOD = numpy.zeros((4, 3), "u2")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (saved(GOOD.astype("i2")), r"has records of I16 \[3\], where .*a.npy has records of U16"),
        (saved(GOOD.reshape(3, 4)), r"has records of U16 \[4\]"),
        (saved(GOOD.astype(object)), "holds an object array"),
        (saved(numpy.asfortranarray(GOOD)), "is in Fortran order"),
        (saved(GOOD.astype(">u2")), "holds a big-endian array"),
        (saved(numpy.zeros(4, "u2,f4")), "holds a structured array"),
        (saved(GOOD.astype("U3")), "its dtype '<U3' is not supported"),
        (saved(numpy.array(1)), "its array is a scalar"),
        (saved(GOOD)[:-1], "is truncated"),
        (saved(GOOD)[:9], "is truncated"),
        (saved(GOOD) * 2, "has 152 stray bytes"),
        (saved(GOOD).replace(b"(4, 3)", b"(4,-3)"), "its .npy header is damaged"),
        (saved(GOOD).replace(b"\x01\x00", b"\x04\x00", 1), "is .npy of version 4"),
        (b"", "is no .npy or safetensors file, but an empty file"),
        (b"PK\x03\x04" + bytes(30), "is no .npy or safetensors file, but a zip"),
        (bytes(range(99)), "does not begin as a .npy file must"),
        (safetensors.torch.save({"x": torch.ones(4, 3)}), "has records 'x' of F32"),
        (
            safetensors.torch.save({"x": torch.ones(4), "y": torch.ones(5)}),
            "tensor 'y' has 5 records, but tensor 'x' has 4",
        ),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_a_bad_shard_is_named_before_the_first_batch(tmp_path, content, cause):
    numpy.save(tmp_path / "a.npy", GOOD)
    (tmp_path / "b.npy").write_bytes(content)
    with pytest.raises(headrace.FormatError, match=f"b.npy: {cause}"):
        headrace.Dataset(tmp_path, 2, device="cpu")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("b.npy", bytes(64)),
        ("b.npy", b""),
        ("b.bin", b"version https://git-lfs.github.com/spec/v1"),
        ("b.bin", b"<!DOCTYPE html><html>403 Forbidden</html>"),
        ("b.bin", b'<?xml version="1.0"?><Error>AccessDenied</Error>'),
        ("b.safetensors", bytes(range(99))),
    ],
)
def test_a_failed_download_is_not_taken_for_raw_records(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(headrace.FormatError, match=r"download|git lfs pull"):
        whole(tmp_path, record_shape=1, dtype="uint8")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("b.npz", b"PK\x03\x04" + bytes(30), "a .npz file is not supported"),
        ("b.bin.GZ", b"\x1f\x8b\x08" + bytes(30), "a .gz file is not supported"),
        ("b.safetensors", safetensors.torch.save({"x": torch.ones(4)})[:-1], "is truncated"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_a_file_of_another_format_is_not_taken_for_raw_records(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(headrace.FormatError, match=f"{name}: {cause}"):
        whole(tmp_path, record_shape=1, dtype="uint8")


@pytest.mark.parametrize(("name", "size"), [("a.xml", 4096), ("a.bin", 2 << 20)])
def test_a_corpus_of_markup_is_read(tmp_path, name, size):
    content = b'<?xml version="1.0"?>'.ljust(size)
    (tmp_path / name).write_bytes(content)
    assert whole(tmp_path, record_shape=4096, dtype="uint8").numpy().tobytes() == content


def test_a_header_may_begin_with_spaces(tmp_path):
    header = b'\n {"a":{"dtype":"U8","shape":[4],"data_offsets":[0,4]}}'
    path = tmp_path / "a.bin"
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes([1, 2, 3, 4]))
    assert whole(path)["a"].tolist() == [1, 2, 3, 4]
    with pytest.raises(headrace.ArgumentError, match="holds tensors"):
        whole(path, record_shape=1, dtype="uint8")


def test_every_cut_and_changed_byte_of_a_header_is_an_error_or_is_read_as_numpy_does(tmp_path):
    sound, path = saved(noise("uint16", 4, 3)), tmp_path / "a.npy"
    changed = [
        sound[:at] + bytes([byte]) + sound[at + 1 :] for at in range(80) for byte in b"\0'9,"
    ]
    for content in [*changed, *(sound[:size] for size in range(len(sound)))]:
        path.write_bytes(content)
        try:
            got = whole(path)
        except headrace.FormatError:
            continue
        assert got.numpy().tobytes() == sound[128:]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"shards": "*.bin"}, "the glob matches no file"),
        ({"shards": "absent/*.npy"}, "the glob matches no file"),
        ({"shards": "absent.npy"}, "absent.npy"),
        ({"shards": []}, "an empty list"),
        ({"shards": "other"}, "holds no .npy, .safetensors or .hrpack file, but 'a.txt'"),
        ({"shards": "other/b.dat", "record_shape": 2}, "give its dtype"),
        ({"shards": "other/b.dat"}, "for raw records, give dtype and record_shape"),
        (
            {"shards": "other/b.dat", "record_shape": 1, "dtype": "float16", "std": 2},
            "stored_dtype",
        ),
        ({"shards": "other", "record_shape": 2, "dtype": "uint8"}, "name the shards with a glob"),
        ({"shards": "m.safetensors", "record_shape": 1, "dtype": "uint8"}, "give no record_shape"),
        ({"shards": "m.safetensors", "mean": 1}, "give mean and std by name"),
        ({"shards": "m.safetensors", "dtype": {"z": "int64"}}, "no field 'z' to convert, only 'x'"),
        ({"batch_size": 0}, "at least 1"),
        ({"batch_size": 2.5}, "must be an integer"),
        ({"batch_size": (4, 2)}, "is empty"),
        ({"batch_size": (2, 4), "rank": 0, "world_size": 2}, "needs world_size 1"),
        ({"rank": 2, "world_size": 2}, "less than world_size"),
        ({"overlap": 1}, "need a record_shape"),
        ({"record_shape": (3,), "overlap": 3}, "must be less than the first dimension"),
        ({"record_shape": (0,)}, "is empty or too large"),
        ({"record_shape": (9,)}, "only an array of one dimension is cut"),
        ({"record_shape": (3, 3), "stored_dtype": "int8"}, "holds U8, not I8"),
        ({"mean": [1, 2, 3]}, "give channel_axis"),
        ({"mean": [1, 2]}, "no axis has the 2 channels"),
        ({"mean": [1, 2, 3], "channel_axis": 2}, "axis 2 does not have"),
        ({"mean": [1, 2, 3], "std": [1, 2]}, "different lengths"),
        ({"std": 0}, "std not 0"),
        ({"mean": "1"}, "mean must be a number"),
        ({"mean": 1, "dtype": "int64"}, "cannot be normalized into I64"),
        ({"memory_budget": 10}, "must be at least 18 bytes"),
        ({"shuffle_window_bytes": "wide"}, "is not a size"),
        ({"shards": {"a.npy": "1"}}, "weight must be a number"),
        ({"shards": {"a.npy": 0}}, "not all 0"),
        ({"shards": {"a.npy": 2, "./a.npy": -1}}, "not negative"),
        ({"shards": {"a.npy": float("nan")}}, "must be finite"),
        ({"documents": True}, "has no documents"),
        ({"shuffle": "yes"}, "shuffle must be True, False or 'full', not 'yes'"),
        ({"shuffle": "full", "shuffle_block_bytes": 9}, "no blocks or windows"),
        ({"shuffle": 10_000}, "shuffle must be True or False"),
        ({"drop_last": "no"}, "drop_last must be True or False"),
        ({"record_shape": (3, 3), "drop_partial": [0]}, "drop_partial must be True or False"),
        ({"record_shape": {3: 3}}, "record_shape must be a number or a tuple"),
        ({"record_shape": b"\3\3"}, "record_shape must be a number or a tuple"),
        ({"header": ""}, "header must be an integer"),
        ({"mean": True}, "mean must be a number"),
        ({"dtype": {None: "int64"}}, "a field's name must be a string"),
        ({"stream": "default"}, "stream must be a CUDA stream"),
        ({"verify": True}, "has no checksums"),
    ],
)
def test_a_bad_argument_is_named(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    numpy.save("a.npy", numpy.zeros((4, 3, 3), "u1"))
    headrace.save({"x": torch.ones(2), "y": torch.ones(2)}, "m.safetensors")
    (tmp_path / "other").mkdir()
    for name in ("a.txt", "b.dat"):
        (tmp_path / "other" / name).write_text("12")
    with pytest.raises(headrace.Error, match=re.escape(cause)):
        headrace.Dataset(**{"shards": "a.npy", "batch_size": 2, "device": "cpu"} | arguments)
