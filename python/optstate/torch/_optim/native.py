"""The shapes of what optstate._native.optim takes, which follow include/optstate/optim.h."""

from __future__ import annotations

import enum
import functools
from typing import NamedTuple

import numpy as np
import torch

from optstate._native import optim
from optstate.torch._core.placement import dtype_name

STEPPABLE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
MASTER = "master"


class Algorithm(enum.IntEnum):
    ADAMW = 0
    ADAM = 1
    SGD = 2
    ADAGRAD = 3
    LION = 4


class Operation(enum.IntEnum):
    MEASURE = 0
    STEP = 1
    SYNC_MASTERS = 2
    RESET_MASTERS = 3


class Settings(NamedTuple):
    """An optstate_optim_group."""

    algorithm: Algorithm
    lr: float
    weight_decay: float
    beta1: float = 0.0
    beta2: float = 0.0
    eps: float = 0.0
    momentum: float = 0.0
    dampening: float = 0.0
    lr_decay: float = 0.0
    maximize: bool = False
    amsgrad: bool = False
    bias_correction: bool = True
    nesterov: bool = False

    @property
    def role_names(self) -> tuple[str, ...]:
        """PyTorch's name for each optstate_optim_role."""
        first = "momentum_buffer" if self.algorithm == Algorithm.SGD else "exp_avg"
        second = "sum" if self.algorithm == Algorithm.ADAGRAD else "exp_avg_sq"
        return MASTER, first, second, "max_exp_avg_sq"


class Row(NamedTuple):
    """An optstate_optim_param, without what may change from step to step."""

    elems: int
    weight_dtype: str
    grad_dtype: str = "float32"
    state_dtype: str = "float32"
    step: int = 0  # an address
    state: tuple[int | optim.Array | None, ...] = ()
    begin: int = 0
    box: tuple[tuple[int, int, int], ...] | None = None  # (length, offset, extent) of each axis


class Batch(NamedTuple):
    """An optstate_optim_batch, without its parameters."""

    groups: list[Settings]
    store: optim.Store | None
    grad_scale: float = 0.0
    max_grad_norm: float = 0.0
    seed: int = 0
    threads: int = 0

    def run(self, operation: Operation, table: optim.Table, sum_squares: float | None = None) -> float:
        """Returns the sum of squares after a measurement, and the gradients' norm after a step."""
        return optim.run(operation, table, sum_squares, *self)


@functools.lru_cache(maxsize=256)
def role_dtypes(settings: Settings, weight_dtype: torch.dtype, state_dtype: torch.dtype) -> dict[str, torch.dtype]:
    """The arrays of state that a parameter has, by name. The result is shared: do not change it."""
    dtypes = optim.role_dtypes(settings, dtype_name(weight_dtype), dtype_name(state_dtype))
    return {name: getattr(torch, dtype) for name, dtype in zip(settings.role_names, dtypes, strict=True) if dtype}


def shard_ranges(sizes: list[int], ranks: int) -> list[dict[int, range]]:
    """For each size, the elements that each rank owns; a rank that owns none is left out."""
    elems = np.array(sizes, dtype=np.int64)
    begins, ends = np.empty_like(elems), np.empty_like(elems)
    owners: list[dict[int, range]] = [{} for _ in sizes]
    for rank in range(ranks):
        optim.shard(elems.ctypes.data, len(sizes), rank, ranks, begins.ctypes.data, ends.ctypes.data)
        for index in np.flatnonzero(begins < ends):
            owners[index][rank] = range(begins[index], ends[index])
    return owners
