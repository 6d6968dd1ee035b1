"""Loads a module's weights, and keeps live masters in step with them."""

import functools
import itertools
from typing import Any

import torch

from optstate._values import StoredTensor
from optstate.torch._checkpoint.load.masters import Master, Masters
from optstate.torch._checkpoint.load.optimizer import OptimizerLoad
from optstate.torch._checkpoint.load.reading import ABSENT, Reading
from optstate.torch._checkpoint.objects import Names, parameters_of
from optstate.torch._core.protocols import SpanOptimizer


class Weights:
    def __init__(self, reading: Reading, names: Names, optimizers: list[OptimizerLoad]) -> None:
        """`optimizers` must be complete before the first weight is planned."""
        self.sources: dict[int, StoredTensor] = {}  # what each parameter is read from, by its id
        self._reading = reading
        self._names = names
        self.masters = Masters(reading)
        self._optimizers = optimizers

    @functools.cached_property
    def _bound_masters(self) -> dict[int, Master]:
        return {ours: master for load in self._optimizers for ours, master in load.masters().items()}

    def plan(self, tensor: torch.Tensor, entries: list[tuple[str, Any]]) -> None:
        """`entries` has each name of the tensor, and what is saved there: a tied weight may be under only one."""
        names = [name for name, _ in entries]
        self._reading.used.update(names)
        name, saved = next((entry for entry in entries if entry[1] is not ABSENT), entries[0])
        if isinstance(saved, StoredTensor):
            every_name = itertools.chain(names, self._names.of_weight(tensor))  # two modules may share it
            saved = self.masters.source_of(every_name, saved, tensor.dtype, self._bound_masters.get(id(tensor)))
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
