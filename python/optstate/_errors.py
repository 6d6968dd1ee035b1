"""The exceptions. The extension raises one class for each status of the C library."""

from optstate import _native


def escaped(line: str) -> str:
    """Safe for a terminal, as the command line shows it. A name from a file may hold any character."""
    return _native.escape(line.encode("utf-8", "surrogatepass")).decode()


def escaped_lines(text: str) -> str:
    return "\n".join(map(escaped, text.split("\n")))


class EscapingException(Exception):
    def __init__(self, *arguments: object) -> None:
        super().__init__(*(escaped_lines(each) if isinstance(each, str) else each for each in arguments))


class Error(EscapingException):
    """The base of every error that optstate raises."""


class ArgumentError(Error, ValueError):
    """The request is wrong, or the path holds no checkpoint."""


class MismatchError(ArgumentError):
    """A checkpoint does not fit the state that it was to be loaded into, or replicas differ between ranks."""


class CorruptError(Error):
    """A checkpoint is damaged or incomplete."""


class UnsupportedError(Error):
    """Valid input that optstate cannot handle."""


class StorageError(Error, OSError):
    """The file system failed, or another rank did not arrive in time."""


class OutOfMemoryError(Error, MemoryError):
    """Memory ran out."""


class CheckpointWarning(EscapingException, UserWarning):
    """A load went ahead without something that it could not recover, or had to round."""
