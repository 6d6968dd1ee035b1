"""The exceptions. The extension raises one class for each status of the C library."""


class Error(Exception):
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


class CheckpointWarning(UserWarning):
    """A load went ahead without something that it could not recover, or had to round."""
