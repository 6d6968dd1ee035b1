"""Keeps masters in line with weights that were changed from outside, between a step and a save."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch

from optstate._native import optim
from optstate.torch._core.placement import dtype_name
from optstate.torch._optim.native import Algorithm, Batch, Operation, Row, Settings
from optstate.torch._optim.runners import DirectRunner, Entry
from optstate.torch._optim.tiers import Array, StoredArray

SAMPLE_ELEMS = 256


def sync_master(weight: torch.Tensor, master: Array, store: optim.Store | None, operation: Operation) -> None:
    """`weight` is the flat range that the master covers."""
    weight = weight.cpu().contiguous()
    row = Row(weight.numel(), dtype_name(weight.dtype))
    runner = DirectRunner([Entry(row, (master, None, None, None), weight.dtype, weight.dtype)])
    runner.bind([weight], [weight])
    Batch([Settings(Algorithm.SGD, 0.0, 0.0)], store).run(operation, runner.table)


def sample_is_in_line(weight: torch.Tensor, master: Array) -> bool:
    """Catches a whole weight replaced through `.data`, which PyTorch's version counter does not see."""
    start = max(weight.numel() - SAMPLE_ELEMS, 0) // 2
    stop = min(start + SAMPLE_ELEMS, weight.numel())
    sample = master.read(start, stop) if isinstance(master, StoredArray) else master.view(-1)[start:stop]
    return torch.equal(sample.to(weight.dtype), weight[start:stop].cpu())


class Versions:
    """The version counters of parameters as a step left them."""

    def __init__(self, parameters: Sequence[torch.Tensor] = ()) -> None:
        self._parameters = parameters
        self._counters = list(map(operator.attrgetter("_version"), parameters))
        self._by_id: dict[int, int] = {}

    def unchanged(self, parameter: torch.Tensor) -> bool:
        self._by_id = self._by_id or dict(zip(map(id, self._parameters), self._counters, strict=True))
        return self._by_id.get(id(parameter)) == parameter._version
