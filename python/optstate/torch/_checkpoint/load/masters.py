"""Chooses between a saved weight and its master."""

import functools
from collections.abc import Iterable
from typing import Any

import torch

from optstate._values import StoredTensor, join_name
from optstate.torch._checkpoint.load.reading import Reading, children, torch_dtype
from optstate.torch._checkpoint.save.describe import MASTER_OF

Master = tuple[str, StoredTensor]  # its name, and the tensor


class Masters:
    def __init__(self, reading: Reading, root: dict[Any, Any]) -> None:
        self._reading = reading
        self._root = root

    @functools.cached_property
    def _named_masters(self) -> dict[str, Master]:
        """The checkpoint's masters by their weights' names, for a model that is loaded without its optimizer."""
        masters = {}
        for top, branch in children(self._root).items():
            for key, entries in children(branch.get("state") if isinstance(branch, dict) else None).items():
                master = entries.get("master") if isinstance(entries, dict) else None
                if not isinstance(master, StoredTensor):
                    continue
                usual = join_name("model", key) if top == "optimizer" else None
                if weight := self._reading.handle.attributes(master.address).get(MASTER_OF, usual):
                    masters[weight] = (f"{join_name(join_name('', top) + '/state', key)}/master", master)
        return masters

    def source_of(
        self, names: Iterable[str], saved: StoredTensor, dtype: torch.dtype, bound: Master | None = None
    ) -> StoredTensor:
        """What a live weight of this dtype is read from."""
        if dtype == torch_dtype(saved.dtype) and dtype.itemsize < 4:
            return saved  # the weight is as the saved run had it
        master = bound
        if master is None and self._named_masters:
            alias = self._reading.handle.attributes(saved.address).get("alias_of")
            master = next((self._named_masters[name] for name in (*names, alias) if name in self._named_masters), None)
        if master is None or master[1].shape != saved.shape:
            return saved
        self._reading.used.add(master[0])
        return master[1]
