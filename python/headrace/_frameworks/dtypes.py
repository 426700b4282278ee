"""The dtypes of safetensors, and the names that PyTorch, NumPy and ml_dtypes share for them."""

from .._errors import ArgumentError

COMMON_NAMES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}
_STORED_NAMES = {common: stored for stored, common in COMMON_NAMES.items()}


def can_fill(target: str, stored: str) -> bool:
    """Whether a module's tensor of one dtype is filled in place from the other."""
    return target == stored or {target, stored} <= {"F64", "F32", "F16", "BF16"}


def stored_name(dtype: object) -> str:
    """The name in safetensors of any framework's dtype, or of its name in either style."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name in _STORED_NAMES:
        return _STORED_NAMES[name]
    if name.upper() in COMMON_NAMES:
        return name.upper()
    raise ArgumentError(f"safetensors has no dtype {name!r}")
