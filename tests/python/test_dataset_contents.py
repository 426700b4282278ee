"""A dataset refuses, and names, foreign formats, text, mixed splits and gaps in its shards."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import re
import struct
import tarfile
import wave

import numpy
import pytest
import safetensors.numpy
import torch
from servers import engine

import headrace

TOKENS = numpy.random.default_rng(0).integers(0, 50_000, 4096).astype("u2")
RAW = TOKENS.tobytes()


def read(shards, **arguments):
    given = {"record_shape": 1, "stored_dtype": "uint16", "drop_partial": True} | arguments
    return numpy.concatenate(
        list(headrace.Dataset(shards, 1 << 20, framework="np", **given))
    ).ravel()


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def write_tar(file):
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("tokens"))


def write_wav(file):
    with wave.open(file, "wb") as audio:
        audio.setparams((1, 2, 16_000, 0, "NONE", ""))
        audio.writeframes(RAW)


def sample_table(description):
    begin = 16 + len(description)
    return struct.pack("<4I", 2, begin, begin + 4096, begin + 8192) + description + RAW


def llmc(tokens, magic=20240520, version=1):
    return struct.pack("<3i", magic, version, len(tokens)).ljust(1024, b"\0") + tokens.tobytes()


def megatron_index(code, tokens):
    return b"MMIDIDX\0\0" + struct.pack("<QBQQiqqq", 1, code, 1, 2, len(tokens), 0, 0, 1)


def idx(array, code=8):
    return struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()


IMAGES = TOKENS.view("u1").reshape(8, 32, 32)

OTHER_CONTENT = [
    ("text", "Accès refusé".encode("latin-1")),
    ("text", "Доступ запрещён всем".encode("cp1251")),
    ("text", b"\x1b[31mERROR\x1b[0m the job has failed\n" * 30),
    ("big-endian", idx(TOKENS.astype(">i4"), 12)),
    ("IDX header says that it holds U8", idx(IMAGES)),
    ("truncated", idx(IMAGES)[:-2]),
    ("stray bytes", idx(IMAGES) * 2),
    ("header of 8 bytes", struct.pack("<2I", 64, 32) + RAW),
    ("NetCDF", b"CDF\x01" + RAW),
    ("TIFF", b"II*\0" + RAW),
    ("NIfTI", struct.pack("<I340x", 348) + b"n+1\0" + RAW),
    ("DICOM", bytes(128) + b"DICM" + RAW),
    ("text", b'{"error": "not found"}'),
    ("text", b"Entry not found\n"),
    ("text", "Accès refusé à ce dépôt.".encode()),
    ("text", "这不是词元而是文本".encode() * 100),
    ("text", "The café is closed for the day, sorry.".encode("latin-1")),
    ("text", "403 Forbidden".encode("utf-16")),
    ("text", b'{"text": "a line of a corpus"}\n' * 50_000),
    ("text", b"1 2 3 4 5 6 7 8 "),
    ("HTML", b"<html>".ljust(2 << 20)),
    ("HDF5", b"\x89HDF\r\n\x1a\n" + RAW),
    ("HDF5", b"MATLAB 7.3 MAT-file".ljust(512, b"\0") + RAW),
    ("MDS", sample_table(b'{"column_encodings": ["bytes"]} ')),
    ("MDS", sample_table(b'{"column_encodings": ["bytes"]} ')[:-100]),
    ("LitData", sample_table(b"")),
    ("Feather", b"ARROW1\0\0" + RAW),
    ("Feather", b"FEA1" + RAW + b"FEA1"),
    ("Arrow", struct.pack("<iII", -1, 120, 16) + RAW + struct.pack("<iI", -1, 0)),
    ("Parquet", b"PAR1" + RAW + b"PAR1"),
    ("Blosc", struct.pack("<4B3I", 2, 1, 0x33, 2, 8192, 8192, 8208) + RAW),
    ("Zstandard", b"\x28\xb5\x2f\xfd" + RAW),
    ("gzip", gzip.compress(RAW)),
    ("bzip2", bz2.compress(RAW)),
    ("xz", lzma.compress(RAW)),
    ("tar", written(write_tar)),
    ("WAV", written(write_wav)),
    ("zip", written(lambda file: numpy.savez(file, TOKENS))),
    ("zip", written(lambda file: torch.save(torch.ones(4), file))),
    ("pickle", written(lambda file: torch.save([], file, _use_new_zipfile_serialization=False))),
    *(("pickle", pickle.dumps(TOKENS, protocol)) for protocol in (2, 3, 4, 5)),
    ("TFRecord", bytes(8) + b"\x29\x03\x98\x07" + b"\xd8\xea\x82\xa2"),
    ("Megatron index", megatron_index(8, TOKENS)),
    ("first bytes are damaged", b"\0" + written(lambda file: numpy.save(file, TOKENS))[1:]),
    ("truncated", safetensors.numpy.save({"tokens": TOKENS})[:-2]),
    ("truncated", llmc(TOKENS)[:-2]),
    ("stray bytes", llmc(TOKENS) * 2),
    ("evaluation examples", llmc(TOKENS, 20240522)),
]


@pytest.mark.parametrize(("cause", "content"), OTHER_CONTENT, ids=[c for c, _ in OTHER_CONTENT])
def test_other_content_is_named(tmp_path, monkeypatch, cause, content):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.bin").write_bytes(RAW)
    (tmp_path / "b.bin").write_bytes(content)
    with pytest.raises(headrace.FormatError, match=rf"b\.bin: .*{cause}"):
        read(".")


@pytest.mark.parametrize(
    "start",
    [
        b"",
        b"\x1f\x8b\x08\x00",
        b"\x80\x04\x95",
        b"PK",
        b"FEA1",
        b'{"a": 1}',
        b"\xff\xfe",
        b"\xff\xfe\0\0",
        b"\0\0\x08\x01",
        b"\0\0\x08\x03",
        b"\xff\xff\xff\xff",
        bytes(600),
        b"a header of text\n" * 40,
    ],
)
def test_tokens_may_begin_as_other_files_do(tmp_path, start):
    content = start + RAW[len(start) :]
    (tmp_path / "a.bin").write_bytes(content)
    assert read(tmp_path).tobytes() == content


@pytest.mark.parametrize(
    "values",
    [numpy.full(999, 3.3, "f4"), numpy.arange(20_000, 20_090, dtype="u2"), numpy.uint16([25185])],
)
def test_numbers_whose_bytes_are_all_printable_are_read(tmp_path, values):
    assert values.tobytes().decode().isprintable()
    values.tofile(tmp_path / "a.bin")
    assert (read(tmp_path, stored_dtype=values.dtype) == values).all()


SENTENCES = {
    "Où est passé l'été ? Déjà à côté, près du café.\n": "latin-1 cp850 mac-roman cp500",
    "Съешь ещё этих мягких булок, да выпей чаю.\r\n": "cp1251 koi8-r cp866 utf-16-le",
    "Καλημέρα σε όλο τον κόσμο. ": "iso8859-7 utf-16-le",
    "これはトークンではなく、日本語の文章です。": "shift-jis euc-jp iso2022-jp utf-16-le",
    "这不是词元，而是一段文本。": "gbk utf-16-le",  # noqa: RUF001
    "이것은 토큰이 아니라 글입니다. ": "euc-kr utf-16-le",
}


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
@pytest.mark.parametrize(("sentence", "encodings"), SENTENCES.items(), ids=SENTENCES.values())
def test_text_is_refused_in_any_encoding(tmp_path, sentence, encodings, dtype):
    for encoding in [*encodings.split(), "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-be"]:
        for repeats in (7, 999):
            (tmp_path / f"{encoding}.bin").write_bytes((sentence * repeats).encode(encoding))
            with pytest.raises(headrace.FormatError, match="is text"):
                read(tmp_path / f"{encoding}.bin", stored_dtype=dtype)


@pytest.mark.parametrize("dtype", ["u2", "u4"])
def test_real_tokens_are_not_taken_for_text(tmp_path, dtype):
    random, arrays = numpy.random.default_rng(1), []
    for vocabulary in (65, 512, 32_000, 50_257, 65_535 if dtype == "u2" else 200_000):
        for size in (8, 30, 100, 3000) * 4:
            zipf = vocabulary ** random.random(size) - 1
            arrays += [zipf, vocabulary - 1 - zipf, random.integers(0, vocabulary, size)]
    for sentence in SENTENCES:
        arrays.append(list(sentence.encode() * 30))  # a byte-level tokenizer
    arrays += [numpy.full(999, 50_256), random.integers(50_300, 50_304, 999)]
    contents = [numpy.array(each).astype(dtype).tobytes() for each in arrays]
    paths = [tmp_path / f"{number}.bin" for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    assert read(paths, stored_dtype=numpy.dtype(dtype)).tobytes() == b"".join(contents)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_floats_of_a_few_values_are_not_taken_for_text(tmp_path, dtype):
    values = numpy.random.default_rng(0).choice([0.1, 0.9, -0.3], 999).astype(dtype)
    values.tofile(tmp_path / "a.bin")
    assert (read(tmp_path, stored_dtype=values.dtype) == values).all()


@pytest.mark.parametrize(("encoding", "dtype"), [("utf-16-le", "uint16"), ("utf-32-le", "uint32")])
def test_wide_latin_text_is_tokens_only_by_its_name_or_a_stored_dtype(tmp_path, encoding, dtype):
    for name, text, is_tokens in [
        ("a.bin", "To be, or not to be", True),
        ("a.txt", "To be, or not to be", False),
        ("a.log", "To be, or not to be" * 99, False),
        ("part-0", "To be, or not to be" * 99, False),
        ("a.bin", "Entry not found", False),
        ("a.bin", "<html><body>Sign in to go on</body></html>", False),
    ]:
        (path := tmp_path / name).write_bytes(text.encode(encoding))
        assert read(path, stored_dtype=dtype).tolist() == list(text.encode())
        if is_tokens:
            assert read(path, stored_dtype=None, dtype=dtype).tolist() == list(text.encode())
            continue
        with pytest.raises(headrace.FormatError, match=r"is text in UTF-16.*give stored_dtype"):
            read(path, stored_dtype=None, dtype=dtype)


@pytest.mark.parametrize("array", [IMAGES, IMAGES[0, 0]], ids=["images", "labels"])
def test_idx_files_are_read_without_their_header(tmp_path, array):
    (tmp_path / "train-idx-ubyte").write_bytes(idx(array))
    for given in [
        {"stored_dtype": "uint8"},
        {"stored_dtype": "uint8", "header": 4 + 4 * array.ndim},
        {"stored_dtype": None, "dtype": "float32"},
    ]:
        got = read(tmp_path, record_shape=array.shape[1:], **given)
        assert got.tolist() == array.ravel().tolist()
    (batch,) = headrace.Dataset(tmp_path / "train-*", len(array), framework="np")
    assert (batch.dtype, batch.tolist()) == (array.dtype, array.tolist())


def test_a_record_shape_must_agree_with_an_idx_header(tmp_path):
    (tmp_path / "images").write_bytes(idx(IMAGES))
    given = {"stored_dtype": "uint8", "drop_partial": True}
    assert read(tmp_path, record_shape=1024, **given).tolist() == IMAGES.ravel().tolist()
    for shape, overlap in [((32, 32, 2), 0), (32, 0), ((32, 32), 1)]:
        with pytest.raises(headrace.FormatError, match=r"images: its IDX header .* shape"):
            read(tmp_path, record_shape=shape, overlap=overlap, **given)
    (tmp_path / "labels").write_bytes(idx(IMAGES.ravel()))
    with pytest.raises(headrace.FormatError, match=r"labels: its IDX header .* shape"):
        read(tmp_path, record_shape=(32, 32), **given)


def test_bytes_may_be_a_corpus_but_not_a_servers_error(tmp_path):
    for name, content in [("a.bin", b"To be, or not to be. " * 9), ("b.jsonl", b'{"error": 1}\n')]:
        (tmp_path / name).write_bytes(content)
        assert read(tmp_path / name, stored_dtype="uint8").tobytes() == content
    for content in (b'{"message": "no such key"}', b"429 Too Many Requests"):
        (tmp_path / "c.bin").write_bytes(content)
        with pytest.raises(headrace.FormatError, match="a server's error"):
            read(tmp_path / "c.bin", stored_dtype="uint8")


@pytest.mark.parametrize("name", ["part-0-00000.npy", "a.pt", "a.h5", "a.gz", "a.safetensors", "0"])
def test_a_headerless_file_is_read_whatever_its_name(tmp_path, name):
    (tmp_path / name).write_bytes(RAW)
    assert read(tmp_path).tobytes() == read(tmp_path / name).tobytes() == RAW


def test_an_empty_npy_file_is_a_failed_download(tmp_path):
    (tmp_path / "a.npy").touch()
    with pytest.raises(headrace.FormatError, match="an empty file"):
        read(tmp_path)


def test_a_header_that_the_caller_skips_may_be_of_another_format(tmp_path):
    (tmp_path / "a.wav").write_bytes(written(write_wav))
    assert read(tmp_path, header=44).tobytes() == RAW


@pytest.mark.parametrize(("dtype", "magic"), [("u2", (20240520, 1)), ("u4", (20240801, 7))])
def test_llmc_files_are_read_without_their_header(tmp_path, dtype, magic):
    (tmp_path / "a.bin").write_bytes(llmc(TOKENS.astype(dtype), *magic))
    for given in [
        {"stored_dtype": numpy.dtype(dtype)},
        {"stored_dtype": numpy.dtype(dtype), "header": 1024},
        {"stored_dtype": None},
        {"stored_dtype": None, "dtype": "int32"},
    ]:
        assert read(tmp_path, **given).tolist() == TOKENS.tolist()
    with pytest.raises(headrace.FormatError, match=r"llm\.c header says .* not I64"):
        read(tmp_path, stored_dtype="int64")
    with pytest.raises(headrace.FormatError, match="1024 bytes, not one of 256"):
        read(tmp_path, header=256)


@pytest.fixture(params=["drive", "http", "s3"])
def place(request, tmp_path):
    """Gives a function that writes a file, and gives its location."""
    if request.param == "s3":
        bucket = request.getfixturevalue("bucket")
        return lambda name, content: (bucket.put(name, content), f"{bucket.url}/{name}")[1]
    web = request.getfixturevalue("web") if request.param == "http" else None

    def write(name, content):
        path = (web.folder if web else tmp_path) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return f"{web.url}/{name}" if web else path

    return write


def test_a_megatron_index_decides_the_dtype(place):
    tokens = place("text.bin", TOKENS.astype("i4").tobytes())
    assert len(read(tokens, engine=engine())) == 2 * len(TOKENS)
    place("text.idx", megatron_index(4, TOKENS))
    for given in ({"stored_dtype": "int32"}, {"stored_dtype": None, "dtype": "int64"}):
        assert read(tokens, engine=engine(), **given).tolist() == TOKENS.tolist()
    with pytest.raises(
        headrace.FormatError, match="Megatron index says that it holds I32, not U16"
    ):
        read(tokens, engine=engine())
    place("text.bin", RAW)
    with pytest.raises(headrace.FormatError, match=r"text\.bin: is truncated"):
        read(tokens, engine=engine(), stored_dtype="int32")


def test_a_megatron_index_is_found_beside_a_links_target(tmp_path):
    (tmp_path / "text.bin").write_bytes(TOKENS.astype("i4").tobytes())
    (tmp_path / "text.idx").write_bytes(megatron_index(4, TOKENS))
    (tmp_path / "link.bin").symlink_to("text.bin")
    with pytest.raises(headrace.FormatError, match="holds I32, not U16"):
        read(tmp_path / "link.bin")


@pytest.mark.parametrize(("metadata", "chunk"), [(".zarray", "0.1"), ("zarr.json", "c/0/1")])
def test_an_uncompressed_zarr_chunk_is_named(place, metadata, chunk):
    location = place(f"array/{chunk}", RAW)
    assert read(location, engine=engine()).tobytes() == RAW
    place(f"array/{metadata}", json.dumps({"zarr_format": 2}).encode())
    with pytest.raises(headrace.FormatError, match="a Zarr array"):
        read(location, engine=engine())


def write_shards(folder, names):
    paths = [folder / name for name in names.split()]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(RAW[:2])
    return paths


@pytest.mark.parametrize(
    ("names", "glob"),
    [
        ("train.bin val.bin", ""),
        ("web_train_000001.bin web_val_000000.bin", "*.bin"),
        ("test_Train0.bin test_valid0.bin", ""),
        ("train/a.bin test/a.bin", "**/*.bin"),
        ("StoriesTrain.bin StoriesValid.bin", ""),
        ("shard_0.bin val.bin", ""),
        ("pretrain.bin holdout.bin", ""),
        ("train-images.bin t10k-images.bin", ""),
    ],
)
def test_a_folder_that_mixes_splits_is_refused(tmp_path, names, glob):
    paths = write_shards(tmp_path, names)
    with pytest.raises(headrace.FormatError, match="mixes training data"):
        read(tmp_path / glob)
    assert len(read(paths)) == 2


@pytest.mark.parametrize(
    ("names", "glob", "missing"),
    [
        ("0.bin 2.bin", "", "1.bin"),
        ("s8.bin s9.bin s11.bin", "", "s10.bin"),
        ("s_000.bin s_001.bin s_050.bin", "s_*.bin", "s_002.bin"),
        ("s_02000_v2.bin s_02002_v2.bin", "", "s_02001_v2.bin"),
        ("p-0-0.bin p-0-1.bin p-1-0.bin p-3-0.bin", "", "p-2-0.bin"),
        ("s_00000_9f8e.bin s_00001_1234.bin s_00003_face.bin", "", "s_00002_*.bin"),
        ("s0-x7Kq9Z.bin s1-Pw3mmA.bin s3-qRsTuv.bin", "*.bin", "s2-*.bin"),
        ("a1b2c3d4_000.bin 12345678_001.bin ffe0ab99_003.bin", "", "*_002.bin"),
        ("s_0_ab12.bin s_0_9f8e.bin s_1_77c1.bin s_3_0c0d.bin", "", "s_2_*.bin"),
        ("d-0-of-3-a1b2c3.bin d-2-of-3-0f9e8d.bin", "", "d-1-of-3-*.bin"),
        ("d-0-of-3-a1b2c3.bin d-1-of-3-775533.bin", "", "d-2-of-3-*.bin"),
        ("p0/a.bin p2/a.bin", "*/a.bin", "p1/a.bin"),
        ("d-00000-of-00003.bin d-00001-of-00003.bin", "", "d-00002-of-00003.bin"),
        ("d-00001-of-00003.bin d-00002-of-00003.bin", "", "d-00003-of-00003.bin"),
        ("d-00002-of-00003.bin d-00003-of-00003.bin", "", "d-00001-of-00003.bin"),
    ],
)
def test_a_gap_in_numbered_shards_is_named(tmp_path, names, glob, missing):
    paths = write_shards(tmp_path, names)
    with pytest.raises(FileNotFoundError, match=re.escape(f"shard '{missing}' is missing")):
        read(tmp_path / glob)
    assert len(read(paths)) == len(paths)


@pytest.mark.parametrize(
    ("names", "glob"),
    [
        ("train_1.bin train_2.bin interval.bin", ""),
        ("train_test_0.bin train_test_1.bin", ""),
        ("s_005.bin s_006.bin", ""),
        ("s0.bin s2.bin s4.bin", "s[024].bin"),
        ("2019.bin 2021.bin", ""),
        ("gpt2_web.bin gpt4_books.bin", ""),
        ("0a3f.bin 1a5f.bin 3a9f.bin", ""),
        ("s_000001_105.bin s_000002_107.bin s_000003_108.bin", ""),
        ("d-0-of-3-a1b2c3.bin d-1-of-3-775533.bin d-2-of-3-ffeedd.bin", ""),
        ("a1b2c3d4_000.bin 12345678_001.bin ffe0ab99_002.bin", ""),
        ("2024-01-01.bin 2024-01-02.bin 2024-01-05.bin 2024-03-01.bin", ""),
        ("at_000000.bin at_004096.bin at_008192.bin", ""),
        ("p-0-0.bin p-0-1.bin p-1-0.bin p-2-0.bin p-2-1.bin", ""),
        ("d-00001-of-00002.bin d-00002-of-00002.bin", ""),
        ("d-00001-of-00003.bin d-00002-of-00003.bin", "d-0000[1-9]-*"),
    ],
)
def test_other_names_are_neither_gaps_nor_splits(tmp_path, names, glob):
    paths = write_shards(tmp_path, names)
    assert len(read(tmp_path / glob)) == len(paths)
