"""The names under which our classes stand in pickles."""

import sys
from collections.abc import Iterable

from optstate.torch import _optim
from optstate.torch._checkpoint import objects
from optstate.torch._checkpoint.load import reading
from optstate.torch._optim import algorithms
from optstate.torch._table import modules, rows

# Users keep pickles that version 0.1.0 made, and those name the modules that it had.
_STORED_MODULES = {"_objects": objects, "_reading": reading, "_table_modules": modules, "_table_rows": rows}
_STORED_OPTIMIZERS = ("Adagrad", "Adam", "AdamW", "Lion", "SGD")


def name_publicly(exports: Iterable[object]) -> None:
    """New pickles then hold only public names, and old ones find their classes."""
    for export in exports:
        export.__module__ = "optstate.torch"
    sys.modules.update({f"optstate.torch.{name}": module for name, module in _STORED_MODULES.items()})
    vars(_optim).update({name: getattr(algorithms, name) for name in _STORED_OPTIMIZERS})
