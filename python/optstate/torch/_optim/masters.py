"""Keeps masters in line with weights that were changed from outside."""

from __future__ import annotations

import torch

from optstate._native import optim
from optstate.torch._core.placement import dtype_name
from optstate.torch._optim.native import Algorithm, Batch, Operation, Row, Settings
from optstate.torch._optim.tiers import Array, locate


def sync_master(weight: torch.Tensor, master: Array, store: optim.Store | None, operation: Operation) -> None:
    """`weight` is the flat range that the master covers."""
    weight = weight.cpu().contiguous()
    slot = optim.make_slot(Row(weight.numel(), dtype_name(weight.dtype), state=(locate(master), None, None, None)))
    table = optim.make_table(1)
    optim.place(table, 0, slot, weight.data_ptr(), 0)
    Batch([Settings(Algorithm.SGD, 0.0, 0.0)], store).run(operation, table)


def current_master(weight: torch.Tensor, master: torch.Tensor) -> torch.Tensor:
    """What the next step would take: `master` itself if it is in line, and otherwise a copy that is."""
    synced = master.clone()
    sync_master(weight, synced, None, Operation.SYNC_MASTERS)
    return master if torch.equal(synced, master) else synced
