"""Keeps a save's short-lived objects from setting off Python's full garbage collection.

A save makes a dozen objects for each tensor, none in a cycle. Each young collection that they live through brings a
full one nearer, and with PyTorch loaded that stops every thread for a fifth of a second.
"""

import contextlib
import gc
import os
from collections.abc import Iterator

_RARELY = (1 << 20) + 1  # allocations between young collections, and a number that nobody else would set
_usual = gc.get_threshold()[0]


def _restore() -> None:
    if gc.get_threshold()[0] == _RARELY:
        gc.set_threshold(_usual)


os.register_at_fork(after_in_child=_restore)


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """Unlike gc.disable, this cannot undo what another thread does to the collector meanwhile."""
    global _usual
    if not 0 < (found := gc.get_threshold()[0]) < _RARELY:
        yield
        return
    _usual = found
    gc.set_threshold(_RARELY)
    try:
        yield
    finally:
        _restore()
