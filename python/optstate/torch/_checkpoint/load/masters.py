"""Chooses between a saved weight and its master."""

import functools
from collections.abc import Iterable

import torch

from optstate._native import training
from optstate._values import StoredTensor
from optstate.torch._checkpoint.load.reading import Reading, torch_dtype

Master = tuple[str, StoredTensor]  # its name, and the tensor


class Masters:
    def __init__(self, reading: Reading) -> None:
        self._reading = reading

    @functools.cached_property
    def _of_weight(self) -> dict[str, Master]:
        return {weight: (name, master) for weight, name, master in training.masters(self._reading.handle)}

    @functools.cached_property
    def _owned(self) -> set[str]:
        return {name for name, _ in self._of_weight.values()}

    @property
    def are_known(self) -> bool:
        """Whether the files tell of any."""
        return bool(self._of_weight)

    def source_of(
        self, names: Iterable[str], saved: StoredTensor, dtype: torch.dtype, bound: Master | None = None
    ) -> StoredTensor:
        """What a live weight of this dtype is read from.

        `bound` is the master that a live optimizer has for it. That counts where the files do not tell whose it is, as
        when they keep the state by index.
        """
        if dtype == torch_dtype(saved.dtype) and dtype.itemsize < 4:
            return saved  # the weight is as the saved run had it
        master = next((self._of_weight[name] for name in names if name in self._of_weight), None)
        if master is None and bound and bound[0] not in self._owned:
            master = bound
        if master is None or master[1].shape != saved.shape:
            return saved
        self._reading.used.add(master[0])
        return master[1]
