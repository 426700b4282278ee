"""The exceptions. Each also derives from the builtin that a caller would catch."""

from ._native import ErrorCause, ErrorKind

# Programs and libraries that call the replacements of safetensors' functions catch its error.
try:
    from safetensors import SafetensorError as _Base
except ImportError:
    _Base = Exception  # type: ignore[assignment, misc]


class Error(_Base):
    """Every failure of Headrace. It is a SafetensorError too, where safetensors is installed."""

    #: A finer reason than the class, for Headrace's own code to test instead of the message.
    _cause: ErrorCause = ErrorCause.none


class StorageError(Error, OSError):
    """A file could not be read or written, or changed while it was read."""


class NotFoundError(StorageError, FileNotFoundError):
    """A file or shard does not exist."""


class DeniedError(StorageError, PermissionError):
    """A file may not be read or written."""


class FormatError(Error, ValueError):
    """A file is malformed, or of an unsupported format."""


class ChecksumError(FormatError):
    """A file does not match its checksums."""


class ArgumentError(Error, ValueError):
    """A bad argument or option."""


class BadIndexError(ArgumentError, IndexError):
    """An index does not fit a tensor."""


class WrongTypeError(ArgumentError, TypeError):
    """An argument has a type for which safetensors raises TypeError."""


class NoValuesError(ArgumentError, RuntimeError):
    """A tensor to save is on the meta device, for which safetensors raises RuntimeError."""


class MismatchError(Error, ValueError, RuntimeError):
    """The targets do not fit the source."""


class OutOfMemoryError(Error, MemoryError):
    """The tensors do not fit on the device."""


class RouteError(Error, RuntimeError):
    """A required route is not available."""


class DeviceError(Error, RuntimeError):
    """There is no such GPU, or CUDA failed."""


SafetensorError = Error

_CLASSES: dict[ErrorKind, type[Error]] = {
    ErrorKind.not_found: NotFoundError,
    ErrorKind.storage: StorageError,
    ErrorKind.format: FormatError,
    ErrorKind.argument: ArgumentError,
    ErrorKind.mismatch: MismatchError,
    ErrorKind.out_of_memory: OutOfMemoryError,
    ErrorKind.route: RouteError,
    ErrorKind.device: DeviceError,
    ErrorKind.checksum: ChecksumError,
}

for _class in _CLASSES.values():
    _class.__module__ = "headrace"
Error.__module__ = "headrace"


def from_native(kind: ErrorKind, message: str, errno: int, cause: ErrorCause) -> Error:
    """Makes the exception for a C++ Error. The extension calls this."""
    denied = isinstance(OSError(errno, ""), PermissionError)
    error = (DeniedError if denied else _CLASSES[kind])(message)
    if errno and isinstance(error, OSError):
        error.errno = errno
    if cause is not ErrorCause.none:
        error._cause = cause
    return error
