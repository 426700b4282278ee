import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from .._errors import ArgumentError, DeviceError, NoValuesError
from .base import HOST, Framework, View, ordinal_of, stream_handle
from .dtypes import COMMON_NAMES, stored_name

# PyTorch counts pairs of these where safetensors counts single values.
_F4_PAIR = getattr(torch, COMMON_NAMES["F4"], None)
# PyTorch's allocator rounds sizes up to _ROUNDING, and has a separate pool up to _LARGEST_SMALL.
_ROUNDING, _LARGEST_SMALL = 512, 1 << 20
_ORDINARY_TYPES = (torch.Tensor, torch.nn.Parameter)
_stored_name = functools.cache(stored_name)


class Torch(Framework):
    def __init__(self, device: object) -> None:
        ordinal = ordinal_of(device)
        self.ordinal = HOST if ordinal == HOST else _usable_gpu(ordinal)
        self.device = torch.device("cpu" if self.ordinal == HOST else f"cuda:{self.ordinal}")

    def native_dtype(self, stored: str) -> Any:
        dtype = getattr(torch, COMMON_NAMES.get(stored, stored), None)
        if dtype is None:
            raise ArgumentError(f"PyTorch {torch.__version__} has no such dtype")
        return dtype

    def expect(self, sizes: list[int]) -> None:
        # Each cudaMalloc briefly stalls the copies to the GPU. So allocate and free one large
        # segment, from which PyTorch's caching allocator then cuts the tensors.
        large = [size + -size % _ROUNDING for size in sizes if size > _LARGEST_SMALL]
        with contextlib.suppress(RuntimeError):  # `allocate` reports what matters
            if len(large) > 1 and self._would_cut(sum(large)):
                torch.empty(sum(large), dtype=torch.uint8, device=self.device)

    def _would_cut(self, segment: int) -> bool:
        if torch.cuda.get_allocator_backend() != "native":
            return False
        stats = torch.cuda.memory_stats_as_nested_dict(self.device)
        return bool(stats["max_split_size"] < 0) and _unused(stats) <= segment // 4

    def allocate(self, dtype: Any, shape: tuple[int, ...]) -> tuple[Any, int]:
        if dtype is _F4_PAIR:
            shape = tuple(native_sizes(shape, dtype))
        try:
            tensor = torch.empty(shape, dtype=dtype, device=self.device)
        except torch.cuda.OutOfMemoryError:
            raise MemoryError from None
        return tensor, tensor.data_ptr()

    def reusable_bytes(self) -> int:
        if self.ordinal == HOST:
            return 0
        return _unused(torch.cuda.memory_stats_as_nested_dict(self.device))

    def on_stream(self, stream: object) -> contextlib.AbstractContextManager[int]:
        if self.ordinal == HOST:
            return super().on_stream(stream)
        if stream is None:
            return contextlib.nullcontext(torch.cuda.current_stream(self.device).cuda_stream)
        return self._switch_to(stream)

    @contextlib.contextmanager
    def _switch_to(self, stream: Any) -> Iterator[int]:
        handle = stream_handle(stream)
        if handle == 0 and not isinstance(stream, torch.cuda.Stream):
            stream = torch.cuda.default_stream(self.device)
        elif not isinstance(stream, torch.cuda.Stream):
            stream = torch.cuda.ExternalStream(handle, self.device)  # type: ignore[no-untyped-call]
        if stream.device != self.device:
            raise ArgumentError(f"the stream is on {stream.device}, not on {self.device}")
        with torch.cuda.stream(stream):
            yield handle

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    @classmethod
    def view(cls, tensor: Any) -> View:
        is_cuda = tensor.is_cuda
        if not (is_cuda or tensor.is_cpu):
            hint = "; pass its module to load_into, which gives it memory" if tensor.is_meta else ""
            raise ArgumentError(f"it is on the device {tensor.device}{hint}")
        if not is_plain(tensor):
            hint = (
                "; a DTensor needs load_into, Checkpoints or headrace.dcp"
                if hasattr(tensor, "to_local")
                else ""
            )
            raise ArgumentError(
                f"it is not a plain tensor, but a sparse, quantized, lazy or wrapped one{hint}"
            )
        address, width = tensor.data_ptr(), tensor.element_size()
        if address == tensor.storage_offset() * width and tensor.numel():
            raise ArgumentError("its storage has been freed")
        dtype, shape = _stored_name(tensor.dtype), stored_sizes(tensor.shape, tensor.dtype)
        strides = [stride * width for stride in tensor.stride()]
        if dtype == "F4" and not shape:
            shape, strides = [2], [1]
        ordinal = tensor.get_device() if is_cuda else HOST
        return View(address, dtype, shape, strides, ordinal)

    @classmethod
    def source(cls, tensor: Any) -> tuple[View, object]:
        if tensor.is_meta:
            raise NoValuesError("it is on the device meta, and so has no values")
        return cls.view(tensor), tensor

    @classmethod
    def mark_changed(cls, tensors: list[Any]) -> None:
        # Makes autograd refuse a backward pass that saved the old values.
        for tensor in tensors:
            if not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)


def _usable_gpu(ordinal: int | None) -> int:
    """Checks that PyTorch can use the GPU. None is this thread's current one."""
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except (AssertionError, RuntimeError) as error:
        raise DeviceError(
            f'no GPU can be used by PyTorch: {error}; load to the device "cpu"'
        ) from None
    if ordinal is None:
        return torch.cuda.current_device()
    if ordinal >= (count := torch.cuda.device_count()):
        raise DeviceError(f"there is no GPU cuda:{ordinal}: this process sees {count}")
    return ordinal


def _unused(stats: dict[str, Any]) -> int:
    held, used = (stats[kind]["all"]["current"] for kind in ("reserved_bytes", "allocated_bytes"))
    return int(held - used)


def stored_sizes(sizes: Sequence[int], dtype: torch.dtype) -> list[int]:
    """Converts a PyTorch shape or index to the one in safetensors, which differs for F4."""
    return [*sizes[:-1], 2 * sizes[-1]] if dtype is _F4_PAIR and sizes else list(sizes)


def native_sizes(shape: Sequence[int], dtype: torch.dtype | None) -> list[int]:
    if dtype is not _F4_PAIR:
        return list(shape)
    if shape[-1] % 2:
        raise ArgumentError(f"PyTorch packs it in pairs, but its shape is {list(shape)}")
    return [*shape[:-1], shape[-1] // 2]


def is_plain(tensor: torch.Tensor) -> bool:
    is_subclass = type(tensor) not in _ORDINARY_TYPES
    return not (
        (is_subclass and torch.nn.parameter.is_lazy(tensor))
        or (is_subclass and hasattr(tensor, "__tensor_flatten__"))
        or tensor.layout != torch.strided
        or tensor.is_nested
        or tensor.is_quantized
        or tensor.is_conj()
        or tensor.is_neg()
    )


def inner_tensors(tensor: Any) -> dict[str, torch.Tensor]:
    """The tensors that a wrapper subclass, such as a DTensor, is made of, by their attributes."""
    named = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    return {name: each for name, each in named.items() if isinstance(each, torch.Tensor)}


def plain_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensor itself, or else the innermost tensors that it wraps."""
    if not hasattr(type(tensor), "__tensor_flatten__"):
        return [tensor]
    return [part for each in inner_tensors(tensor).values() for part in plain_parts(each)]


def storage_of(tensor: torch.Tensor) -> tuple[object, int]:
    """A key that is equal for tensors that share their memory."""
    if not is_plain(tensor):
        return None, id(tensor)
    return tensor.device, tensor.untyped_storage().data_ptr()


def module_state(module: torch.nn.Module) -> tuple[dict[str, torch.Tensor], list[str]]:
    """The tensors of its state_dict that are its own memory, and the names of any others."""
    owned = {storage_of(tensor) for tensor in (*module.parameters(), *module.buffers())}
    state = module.state_dict(keep_vars=True)
    tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
    own = {name: tensor for name, tensor in tensors.items() if storage_of(tensor) in owned}
    return own, [name for name in tensors if name not in own]


def editing_prefixes(model: torch.nn.Module) -> list[str]:
    """The name prefixes of submodules whose own code may rename or change state during a load."""
    return [
        f"{name}." if name else ""
        for name, module in model.named_modules(remove_duplicate=False)
        if any_outside("torch.nn.modules.", [module.load_state_dict, module._load_from_state_dict])
        # The hooks of FSDP and of activation checkpointing leave the values as they are.
        or any_outside("torch.distributed.", module._load_state_dict_pre_hooks.values())
    ]


def any_outside(package: str, functions: Iterable[Any]) -> bool:
    """Whether any of the functions is defined outside a package, whose name ends in a dot."""
    return any(not str(each.__module__).startswith(package) for each in functions)
