"""Reads and converts training checkpoints of any format. `optstate.torch` saves, loads and steps PyTorch's state."""

from optstate._checkpoint import Checkpoint, Tensor, open
from optstate._convert import average, convert
from optstate._errors import (
    ArgumentError,
    CheckpointWarning,
    CorruptError,
    Error,
    MismatchError,
    OutOfMemoryError,
    StorageError,
    UnsupportedError,
)
from optstate._native import VERSION
from optstate._values import InertObject

__version__ = VERSION
__all__ = [
    "ArgumentError",
    "Checkpoint",
    "CheckpointWarning",
    "CorruptError",
    "Error",
    "InertObject",
    "MismatchError",
    "OutOfMemoryError",
    "StorageError",
    "Tensor",
    "UnsupportedError",
    "average",
    "convert",
    "open",
]

for _name in __all__:  # so that pickles and tracebacks hold no private path
    globals()[_name].__module__ = __name__
