"""Chooses between a saved weight and its master, and keeps live masters in step with loaded weights."""

import functools
from typing import Any

import torch

from optstate._values import StoredTensor, join_name
from optstate.torch._checkpoint.load.optimizer import OptimizerLoad
from optstate.torch._checkpoint.load.reading import ABSENT, Reading, children, torch_dtype
from optstate.torch._checkpoint.objects import parameters_of
from optstate.torch._checkpoint.save.describe import MASTER_OF
from optstate.torch._core.protocols import SpanOptimizer

Master = tuple[str, StoredTensor]  # its name, and the tensor


class Weights:
    def __init__(self, reading: Reading, root: dict[Any, Any], optimizers: list[OptimizerLoad]) -> None:
        """`optimizers` must be complete before the first weight is planned."""
        self.sources: dict[int, StoredTensor] = {}  # what each parameter is read from, by its id
        self._reading = reading
        self._root = root
        self._optimizers = optimizers

    @functools.cached_property
    def _bound_masters(self) -> dict[int, Master]:
        return {ours: master for load in self._optimizers for ours, master in load.masters().items()}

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

    def _master(self, tensor: torch.Tensor, names: list[str], saved: StoredTensor) -> Master | None:
        if tensor.dtype == torch_dtype(saved.dtype) and tensor.dtype.itemsize < 4:
            return None  # the weight is as the saved run had it
        master = self._bound_masters.get(id(tensor))
        if master is None and self._named_masters:
            alias = self._reading.handle.attributes(saved.address).get("alias_of")
            master = next((self._named_masters[name] for name in (*names, alias) if name in self._named_masters), None)
        return master if master and master[1].shape == saved.shape else None

    def plan(self, tensor: torch.Tensor, entries: list[tuple[str, Any]]) -> None:
        """`entries` has each name of the tensor, and what is saved there: a tied weight may be under only one."""
        names = [name for name, _ in entries]
        self._reading.used.update(names)
        name, saved = next((entry for entry in entries if entry[1] is not ABSENT), entries[0])
        if isinstance(saved, StoredTensor) and (master := self._master(tensor, names, saved)):
            self._reading.used.add(master[0])
            saved = master[1]
        keeps_master = any(load.keeps_master_of(tensor) for load in self._optimizers)
        if self._reading.into_tensor(name, saved, tensor, narrows_quietly=keeps_master):
            self.sources[id(tensor)] = saved

    def refresh_masters(self) -> None:
        """In every optimizer of ours that is alive, whether it is in the state or not."""
        for optimizer in list(SpanOptimizer.live):
            mastered = {ours for load in self._optimizers if load.holder is optimizer for ours in load.mastered}
            parameters = parameters_of(optimizer) if hasattr(optimizer, "param_groups") else []
            if stale := [p for p in parameters if id(p) in self.sources and id(p) not in mastered]:
                optimizer._refresh_masters(stale)
