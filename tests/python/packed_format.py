"""A reader of packed files that follows docs/formats.md, and shares no code with Headrace."""

import json
import struct

import lz4.block
import numpy
import zstandard

PLANES = {"F16": 2, "BF16": 2, "F32": 4, "C64": 4, "F64": 8}
INTEGER_PLANES = {"I16": 2, "U16": 2, "I32": 4, "U32": 4, "I64": 8, "U64": 8}
ANS = 3


def decode_ans(block, size):
    words = numpy.frombuffer(block, "<u2").astype(numpy.int64)
    present = numpy.flatnonzero(
        numpy.unpackbits(numpy.frombuffer(block[:32], "u1"), bitorder="little")
    )
    frequencies, pairs, stream = numpy.split(words[16:], [len(present), len(present) + 128])
    owners = numpy.repeat(numpy.arange(len(present)), frequencies)
    assert len(owners) == 2048
    starts, states, rows = frequencies.cumsum() - frequencies, pairs[::2] | pairs[1::2] << 16, []
    for first in range(0, size, 64):
        row = states[: size - first]
        owner = owners[row % 2048]
        rows.append(present[owner])
        row[:] = frequencies[owner] * (row // 2048) + row % 2048 - starts[owner]
        low = numpy.flatnonzero(row < 2**15)
        row[low], stream = row[low] << 16 | stream[: len(low)], stream[len(low) :]
    assert (len(stream), set(states)) == (0, {2**15})
    return numpy.concatenate(rows).astype(numpy.uint8).tobytes()


DECODERS = {0: zstandard.decompress, 1: lz4.block.decompress, ANS: decode_ans}


def _crc_of_byte(value):
    for _ in range(8):
        value = value >> 1 ^ (0x82F63B78 if value & 1 else 0)
    return value


_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _TABLE[crc & 255 ^ byte] ^ crc >> 8
    return crc ^ 0xFFFFFFFF


def padded(size):
    return size + -size % 8


def frames_of(header, codec):
    """The size and the number of planes of each."""
    tensors = [each for name, each in header.items() if name != "__metadata__"]
    frames, is_open = [], False
    planes_of = PLANES | INTEGER_PLANES if codec == ANS else PLANES
    for tensor in sorted(tensors, key=lambda each: each["data_offsets"]):
        begin, end = tensor["data_offsets"]
        size, planes = end - begin, planes_of.get(tensor["dtype"], 1)
        if size == 0:
            continue
        if size < 8192 and is_open and frames[-1][0] + size <= 65536:
            frames[-1] = (frames[-1][0] + size, planes if planes == frames[-1][1] else 1)
        else:
            frames += [(min(65536, size - at), planes) for at in range(0, size, 65536)]
        is_open = size < 8192
    return frames


def merged(planes):
    if len(planes) == 1:
        return planes[0]
    columns = [numpy.frombuffer(plane, numpy.uint8) for plane in planes]
    words = numpy.stack(columns, 1).view(f"<u{len(planes)}")
    return (words >> 1 | words << 8 * len(planes) - 1).tobytes()


def unpack(file):
    magic, version, codec, data_size, header_size, *crcs = struct.unpack("<8sIIQIIII", file[:40])
    assert (magic, version) == (b"\x89HRPACK\n", 2 if codec == ANS else 1)
    entry = 40 + header_size
    original = file[40:entry]
    frames = frames_of(json.loads(original[8:]), codec)
    at = padded(entry + sum(4 + 2 * planes for _, planes in frames))
    assert crcs == [crc32c(original), crc32c(file[entry:at]), crc32c(file[:36])]
    for size, count in frames:
        crc, *sizes = struct.unpack_from(f"<I{count}H", file, entry)
        entry, start, planes = entry + 4 + 2 * count, at, []
        for stored in sizes if any(sizes) else [0]:
            plain = size // count if any(sizes) else size
            block = file[at : at + (stored or plain)]
            planes.append(DECODERS[codec](block, plain) if stored else block)
            at += padded(len(block))
        assert crc == crc32c(file[start:at])
        original += merged(planes)
    assert (at, len(original)) == (len(file), header_size + data_size)
    return original
