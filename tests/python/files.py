"""Writing safetensors by hand, so that a test decides every byte; and comparing tensors."""

import json
import math
import random

import torch
from hypothesis import strategies as st

BITS = {
    **dict.fromkeys(["BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2"], 8),
    **dict.fromkeys(["F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0"], 8),
    **dict.fromkeys(["U16", "I16", "F16", "BF16"], 16),
    **dict.fromkeys(["U32", "I32", "F32"], 32),
    **dict.fromkeys(["U64", "I64", "F64", "C64"], 64),
    "F4": 4,
    "F6_E2M3": 6,
    "F6_E3M2": 6,
}
WHOLE_BYTE_DTYPES = [name for name, bits in BITS.items() if bits >= 8]


def framed(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def layout(specs):
    """The header and random data for {name: (dtype, shape)}, in that order and unaligned."""
    header, data = {}, b""
    for name, (dtype, shape) in specs.items():
        content = random.Random(name.encode()).randbytes(math.prod(shape) * BITS[dtype] // 8)
        if dtype == "BOOL":
            content = bytes(byte & 1 for byte in content)
        offsets = [len(data), len(data) + len(content)]
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": offsets}
        data += content
    return header, data


def write(path, specs, metadata=None):
    header, data = layout(specs)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # the reference's tensors may still map the old one
    path.write_bytes(framed(header | ({"__metadata__": metadata} if metadata else {}), data))
    return path


def write_sparse(path, size):
    path.write_bytes(framed({"huge": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}))
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + size)
    return path


def contents(folder):
    files = (each for each in folder.rglob("*") if each.is_file())
    return {str(each.relative_to(folder)): each.read_bytes() for each in files}


def specs(dtypes):
    names = st.text(max_size=8).filter(lambda name: name != "__metadata__")
    shapes = st.lists(st.integers(0, 6), max_size=4)
    return st.dictionaries(names, st.tuples(st.sampled_from(dtypes), shapes), max_size=8)


def described(tensor):
    """What makes two tensors of one framework equal, bit for bit."""
    if isinstance(tensor, torch.Tensor):
        # A copy of booleans turns each byte but 0 into 1, on some devices.
        bits = tensor.detach().view(torch.uint8) if tensor.dtype == torch.bool else tensor.detach()
        dense = torch.empty(bits.shape, dtype=bits.dtype).copy_(bits)
        return (
            tensor.dtype,
            tuple(tensor.shape),
            dense.reshape(-1).view(torch.uint8).numpy().tobytes(),
        )
    return tensor.dtype, tuple(tensor.shape), tensor.tobytes()


def assert_same(actual, wanted):
    assert actual.keys() == wanted.keys()
    for name in wanted:
        same = described(actual[name]) == described(wanted[name])
        assert same, f"{name!r} differs"
