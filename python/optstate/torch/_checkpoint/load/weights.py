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
        self.handed_over: list[torch.Tensor] = []
        self._loaded: set[int] = set()
        self._reading = reading
        self._names = names
        self.masters = Masters(reading)
        self._optimizers = optimizers

    @functools.cached_property
    def _bound_masters(self) -> dict[int, Master]:
        return {ours: master for load in self._optimizers for ours, master in load.masters().items()}

    @functools.cached_property
    def _with_masters(self) -> set[int]:
        return {ours for load in self._optimizers for ours in load.keeps_masters_of()}

    def plan(self, tensor: torch.Tensor, entries: list[tuple[str, Any]]) -> None:
        """`entries` has each name of the tensor, and what is saved there: a tied weight may be under only one."""
        name, saved = self.source_of(tensor, entries)
        if self.read(name, saved, tensor, tensor):
            self.note(tensor, saved)

    def note(self, tensor: torch.Tensor, saved: Any) -> None:
        self._loaded.add(id(tensor))
        if isinstance(saved, StoredTensor):
            self.sources[id(tensor)] = saved

    def note_handed_over(self, tensor: torch.Tensor) -> None:
        """Its module may change what it is given, so no master is read from the same source."""
        self._loaded.add(id(tensor))
        self.handed_over.append(tensor)

    def source_of(self, tensor: torch.Tensor, entries: list[tuple[str, Any]]) -> tuple[str, Any]:
        name, saved = self._saved_source(tensor, entries)
        return name, self._reading.growth.of_weight([name for name, _ in entries], saved, tensor)

    def _saved_source(self, tensor: torch.Tensor, entries: list[tuple[str, Any]]) -> tuple[str, Any]:
        if len(entries) == 1 and not (self._bound_masters or self.masters.are_known):
            self._reading.used.add(entries[0][0])
            return entries[0]
        names = [name for name, _ in entries]
        self._reading.used.update(names)
        name, saved = next((entry for entry in entries if entry[1] is not ABSENT), entries[0])
        if isinstance(saved, StoredTensor):
            every_name = itertools.chain(names, self._names.of_weight(tensor))  # two modules may share it
            saved = self.masters.source_of(every_name, saved, tensor.dtype, self._bound_masters.get(id(tensor)))
        return name, saved

    def read(self, name: str, saved: Any, weight: torch.Tensor, target: torch.Tensor) -> bool:
        return self._reading.into_tensor(name, saved, target, narrows_quietly=id(weight) in self._with_masters)

    def refresh_masters(self) -> None:
        """In every optimizer of ours that is alive, whether it is in the state or not."""
        filled = {(id(load.holder), ours) for load in self._optimizers for ours in load.mastered}
        for optimizer in list(SpanOptimizer.live):
            parameters = parameters_of(optimizer) if hasattr(optimizer, "param_groups") else []
            if stale := [p for p in parameters if id(p) in self._loaded and (id(optimizer), id(p)) not in filled]:
                optimizer._refresh_masters(stale)
