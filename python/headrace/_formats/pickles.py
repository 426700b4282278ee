"""Says in JSON which tensors a pickle of PyTorch describes, for src/format/torch.

No class or function that a pickle names is imported or called. Each name that the weights-only
rules allow gets an inert stand-in, and any other name is refused.

The C++ library has a copy of this file, which it runs in a child process. So the file imports
nothing of Headrace, and has no `from __future__` line.
"""

import collections
import functools
import io
import json
import os
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

_MAX_DEPTH = 127
_MAX_RANK = 64
_MAX_KEY_SIZE = 1024  # of a storage's key, and of a name in a DCP checkpoint
_MAX_NAME_BYTES = 100_000_000  # of all the names in a file
_MAX_VISITS_PER_BYTE = 4  # a pickle can refer to one container many times


class _Refused(Exception):
    """Its text follows the file's name in an error message."""


class _Object:
    """The stand-in for a class or a function. It keeps what the pickle gives it."""

    args: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *args: Any) -> "_Object":
        self = super().__new__(cls)
        self.args = args
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Storage:
    def __init__(self, key: str, dtype: Any, count: int) -> None:
        self.key, self.dtype, self.count = key, dtype, count


class _Tensor:
    """Either `view` is [dtype, shape, strides, offset, storage], or `fault` says why not."""

    def __init__(self, view: list[Any], fault: str = "") -> None:
        self.view, self.fault = view, fault


def _counts(values: Any) -> list[int]:
    if len(values) > _MAX_RANK or not all(type(n) is int and 0 <= n < 1 << 63 for n in values):
        raise ValueError("a size is no count, or there are too many dimensions")
    return list(values)


def _text(value: Any) -> str:
    if type(value) is not str or len(value) > _MAX_KEY_SIZE:
        raise ValueError("a name is no string, or is too long")
    return value


def _view(
    storage: _Storage, offset: int, shape: Any, strides: Any, dtype: Any, bits: Any
) -> _Tensor:
    if bits and any(bits.values()):
        return _Tensor([], "has the conj or neg bit; save its resolve_conj().resolve_neg()")
    if len(shape) != len(strides) or type(dtype).__name__ != "dtype":
        raise ValueError("a tensor's strides or dtype are malformed")
    _counts((offset, *strides))
    return _Tensor([str(dtype), _counts(shape), list(strides), offset, storage.key])


def _rebuild_v2(storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> _Tensor:
    return _view(storage, offset, shape, strides, storage.dtype, rest[2:] and rest[2])


def _rebuild_v3(storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> _Tensor:
    return _view(storage, offset, shape, strides, rest[2], rest[3:] and rest[3])


def _from_cpu_tensor(data: _Tensor, dtype: Any, *_: Any) -> _Tensor:
    if data.fault or (type(dtype).__name__ == "dtype" and data.view[0] == str(dtype)):
        return data
    return _Tensor([], "is stored in another dtype than its own; save its cpu()")


def _unreadable(fault: str) -> Callable[..., _Tensor]:
    return lambda *_: _Tensor([], fault)


_REBUILDERS: dict[str, Any] = {
    "torch._utils._rebuild_tensor_v2": _rebuild_v2,
    "collections.OrderedDict": collections.OrderedDict,
    "torch._utils._rebuild_tensor_v3": _rebuild_v3,
    "torch._utils._rebuild_tensor": _rebuild_v2,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _type, args, _state: rebuild(*args),
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _from_cpu_tensor,
    "torch._utils._rebuild_device_tensor_from_numpy": _unreadable(
        "is stored as a NumPy array; save its cpu()"
    ),
    "torch._utils._rebuild_qtensor": _unreadable("is quantized; save its dequantize()"),
    "torch._utils._rebuild_sparse_tensor": _unreadable("is sparse; save its to_dense()"),
    "torch._utils._rebuild_nested_tensor": _unreadable("is nested; save its unbind()"),
    "torch._utils._rebuild_meta_tensor_no_storage": _unreadable(
        "was on the meta device, so the file has none of its values"
    ),
    "torch._utils._rebuild_wrapper_subclass": _unreadable(
        "is of a subclass that wraps other tensors, as DTensor does; save a plain tensor"
    ),
    "collections.Counter": collections.Counter,
    "torch.Size": tuple,
}


@functools.cache
def _default_globals() -> dict[str, Any]:
    """PyTorch's own list of allowed names, with stand-ins for all that can be called."""
    from torch._weights_only_unpickler import _get_allowed_globals

    allowed = _get_allowed_globals()
    return {name: value for name, value in _REBUILDERS.items() if name in allowed} | {
        name: _Object if callable(value) else value
        for name, value in allowed.items()
        if name not in _REBUILDERS
    }


def _added_names() -> list[str]:
    """The names that the user has allowed."""
    from torch._weights_only_unpickler import _get_user_allowed_globals

    from_variable = os.environ.get("HEADRACE_SAFE_GLOBALS", "").replace(",", " ").split()
    return [*_get_user_allowed_globals(), *from_variable]  # type: ignore[no-untyped-call]


def _refuse_globals(names: list[str]) -> _Refused:
    return _Refused(
        f"its pickle names {', '.join(name[:100] for name in names[:20])}, which PyTorch's "
        "weights-only rules do not allow; to read the tensors without running such code, give each "
        "to torch.serialization.add_safe_globals, or list the names in HEADRACE_SAFE_GLOBALS"
    )


def _load_weights_only(stream: io.BytesIO, storages: dict[str, _Storage]) -> Any:
    """Runs PyTorch's restricted unpickler, with the stand-ins as its lists of allowed names."""
    import torch
    from torch import _weights_only_unpickler as restricted

    def load_storage(saved: tuple[Any, ...]) -> _Storage:
        _, kind, key, _, count, *view = saved
        if any(view):
            raise _Refused("was saved by PyTorch 0.3 or earlier; save it again with a newer one")
        storage = _Storage(_text(key), getattr(kind, "dtype", torch.uint8), count)
        storages.setdefault(key, storage)
        return storage

    _, protocol = stream.read(2)  # skipped, since the unpickler warns about protocol 3
    if protocol not in (2, 3):
        raise _Refused(
            "its pickle is not in protocol 2 or 3, which PyTorch's weights-only rules need; save "
            "it with the default pickle_protocol"
        )
    start, default = stream.tell(), _default_globals()
    added = {name: _REBUILDERS.get(name, _Object) for name in _added_names()}
    lists = {"_get_allowed_globals": lambda: default, "_get_user_allowed_globals": lambda: added}
    # The method compares opcodes as NAME[0], which Python does faster for a tuple than for bytes.
    opcodes = {name: (*code,) for name, code in vars(restricted).items() if type(code) is bytes}
    # A copy of the method has its own module variables, so torch.load is not affected.
    load = types.FunctionType(
        restricted.Unpickler.load.__code__, vars(restricted) | opcodes | lists
    )
    unpickler: Any = restricted.Unpickler(stream, encoding="utf-8")
    unpickler.persistent_load = load_storage
    try:
        return load(unpickler)
    except pickle.UnpicklingError:
        stream.seek(start)
        if unknown := restricted.get_globals_in_pkl(stream) - default.keys() - added.keys():
            raise _refuse_globals(sorted(unknown)) from None
        raise


class _TensorFinder:
    """Collects a row for each tensor in a nested value: its dotted name, and its view or fault."""

    def __init__(self, root: Any, pickle_size: int) -> None:
        self.rows: list[list[Any]] = []
        self._path: list[Any] = []
        self._skipped: set[int] = set()  # containers on the path, and those that hold no tensor
        self._visits_left = _MAX_VISITS_PER_BYTE * pickle_size
        self._name_bytes_left = _MAX_NAME_BYTES
        self._visit(root, 0)

    def _visit(self, value: Any, depth: int) -> None:
        self._visits_left -= 1
        if self._visits_left < 0 or depth > _MAX_DEPTH:
            raise _Refused(f"its pickle nests deeper than {_MAX_DEPTH} levels, or repeats too much")
        if isinstance(value, (_Tensor, _Storage)):
            self._add(value)
        elif isinstance(value, (dict, list, tuple, _Object)) and id(value) not in self._skipped:
            self._skipped.add(id(value))
            before = len(self.rows)
            self._visit_contents(value, depth + 1)
            if len(self.rows) > before:
                self._skipped.remove(id(value))

    def _visit_contents(self, value: Any, depth: int) -> None:
        if isinstance(value, _Object):
            self._visit(value.args, depth)
            self._visit(value.state, depth)
            return
        pairs = dict.items(value) if isinstance(value, dict) else enumerate(value)
        for position, (key, item) in enumerate(pairs):
            self._path.append(key if isinstance(key, (str, int, float)) else position)
            self._visit(item, depth)
            self._path.pop()

    def _add(self, tensor: Any) -> None:
        keys = [*map(str, self._path)] or ["tensor"]
        self._name_bytes_left -= sum(map(len, keys))
        if self._name_bytes_left < 0:
            raise _Refused(f"its tensors' names take more than {_MAX_NAME_BYTES} bytes")
        name = ".".join(keys)
        if isinstance(tensor, _Storage):
            tensor = _Tensor([], "is a bare storage; save a tensor in its place")
        self.rows.append([name, tensor.fault] if tensor.fault else [name, *tensor.view])


def _describe_torch_file(data: bytes, is_legacy: bool) -> dict[str, Any]:
    stream = io.BytesIO(data)
    storages: dict[str, _Storage] = {}
    root = _load_weights_only(stream, storages)
    in_order = [storages[key] for key in _load_weights_only(stream, {})] if is_legacy else []
    return {
        "tensors": _TensorFinder(root, len(data)).rows,
        "storages": [
            [each.key, _counts([each.count])[0] * each.dtype.itemsize] for each in in_order
        ],
    }


_DCP_MODULES = ("torch.distributed.checkpoint.", "torch.distributed._shard.", "pathlib.")


class _DcpUnpickler(pickle.Unpickler):
    """Reads .metadata, which is in protocol 4. PyTorch's restricted unpickler stops at 3.

    It allows the same names, and those of DCP's own records and of paths. A pickle can set a
    class's attributes here, so each file gets new stand-ins.
    """

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}"
        if path in ("torch.Size", "collections.OrderedDict"):
            return _REBUILDERS[path]
        if path in _default_globals() or path.startswith(_DCP_MODULES) or path in _added_names():
            return type(path, (_Object,), {})
        raise _refuse_globals([path])


def _dcp_place(stored: _Object) -> list[Any]:
    fields = stored.state
    if fields.get("transform_descriptors"):
        raise _Refused(
            "the checkpoint was saved through an extension, such as compression; load it with "
            "PyTorch's FileSystemReader, and save it without the extension"
        )
    return [_text(fields["relative_path"]), *_counts((fields["offset"], fields["length"]))]


def _dcp_tensor(name: str, fields: dict[str, Any], places: dict[Any, _Object]) -> list[Any]:
    shape = _counts(fields["size"])
    chunks = {each.state["offsets"]: each.state["sizes"] for each in fields["chunks"]}
    # A rank can have no elements of a tensor. A tensor that has none at all keeps one chunk.
    kept = [chunk for chunk in chunks.items() if 0 not in chunk[1]] or list(chunks.items())[:1]
    tiles = [[_counts(at), _counts(size), _dcp_place(places[name, at])] for at, size in kept]
    properties = fields["properties"].state  # a dict in older versions
    dtype = properties["dtype" if isinstance(properties, dict) else 0]
    return [name, dtype.__name__, shape, tiles]


def _dcp_paths(planner_data: Any) -> Any:
    """What the default planner records: the path of each name in the nested state. Or else None."""
    is_default = isinstance(planner_data, dict) and all(
        type(name) is str
        and type(path) is tuple
        and len(path) <= _MAX_DEPTH
        and all(
            type(key) is int or (type(key) is str and len(key) <= _MAX_KEY_SIZE) for key in path
        )
        for name, path in planner_data.items()
    )
    return planner_data if is_default else None


def _describe_dcp(data: bytes) -> dict[str, Any]:
    metadata = _DcpUnpickler(io.BytesIO(data)).load().state
    places = {
        (index.state["fqn"], index.state.get("offset")): stored
        for index, stored in metadata["storage_data"].items()
    }
    tensors, values = [], []
    for name, entry in metadata["state_dict_metadata"].items():
        if type(entry).__name__.endswith(".BytesStorageMetadata"):
            values.append([_text(name), _dcp_place(places[name, None])])
        else:
            tensors.append(_dcp_tensor(_text(name), entry.state, places))
    paths = _dcp_paths(metadata.get("planner_data"))
    return {"tensors": tensors, "values": values, "planner_data": paths}


def answer(request: bytes) -> bytes:
    """Answers a request of unpickler.hpp: one letter for the kind of pickle, and the pickle."""
    kind, data = request[:1], request[1:]
    try:
        _default_globals()
    except (ImportError, OSError) as error:
        cause = f"reading its pickle needs PyTorch, which {sys.executable} cannot import ({error})"
        fix = (
            "install torch; the command and C++ programs use the Python that HEADRACE_PYTHON names"
        )
        return json.dumps({"error": f"{cause}; {fix}"}).encode()
    try:
        found = _describe_dcp(data) if kind == b"D" else _describe_torch_file(data, kind == b"L")
    except _Refused as error:
        found = {"error": str(error)}
    except Exception as error:  # unpickling bad bytes can raise almost anything
        cause = f"{type(error).__name__}: {error}"[:300]
        found = {"error": f"its pickle is damaged, or breaks the weights-only rules ({cause})"}
    return json.dumps(found).encode()


def _serve() -> None:
    """Answers on the socket that is standard input. Each message follows its length."""
    with open(os.dup(0), "wb") as answers:
        while size := sys.stdin.buffer.read(8):
            text = answer(sys.stdin.buffer.read(int.from_bytes(size, "little")))
            answers.write(len(text).to_bytes(8, "little") + text)
            answers.flush()


if __name__ == "__main__":
    _serve()
