"""Makes one batch, in a worker or in the training process, with the same random numbers in either."""

import contextlib
import copy
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, get_worker_info

from optstate._errors import UnsupportedError
from optstate.torch._data.order import Task, keys


def _seed_generators(task: Task) -> None:
    for_python, for_numpy, for_torch, *_ = keys(*task.key)
    random.seed(for_python)
    np.random.seed(divmod(for_numpy, 1 << 32))
    torch.default_generator.manual_seed(for_torch)


@contextlib.contextmanager
def _keeping_generators() -> Iterator[None]:
    of_python, of_numpy, of_torch = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        torch.set_rng_state(of_torch)


def _emptied(one: Any, two: Any) -> Any:
    """The batch of no samples, given those of one sample and of the same one twice: what grew between them shrinks."""
    if isinstance(one, (torch.Tensor, np.ndarray)):
        if one.ndim == 0 or one.ndim != two.ndim:
            return one
        return one[tuple(slice(max(2 * n - m, 0)) for n, m in zip(one.shape, two.shape, strict=True))]
    if isinstance(one, (list, tuple)):
        if len(one) != len(two):
            return one[: max(2 * len(one) - len(two), 0)]
        fields = list(map(_emptied, one, two))
        return type(one)(*fields) if hasattr(one, "_fields") else type(one)(fields)
    if type(one) is int:
        return 2 * one - two
    if one is two or isinstance(one, (str, bytes, float, np.generic)):
        return one
    if not isinstance(one, dict) and not hasattr(one, "__dict__"):
        raise UnsupportedError(
            f"the epoch has fewer samples left than there are ranks, and an empty {type(one).__name__} cannot be made "
            "for this one; pass drop_last=True, or have collate_fn return tensors, lists and dicts"
        )
    empty = copy.copy(one)
    entries, doubled = (empty, two) if isinstance(one, dict) else (vars(empty), vars(two))
    for key, item in list(entries.items()):
        entries[key] = _emptied(item, doubled[key])
    return empty


class Fetcher(Dataset[Any]):
    """A data set whose indices are tasks and whose items are whole batches."""

    def __init__(
        self, dataset: Any, collate_fn: Callable[[Any], Any], worker_init_fn: Callable[[int], None] | None
    ) -> None:
        self._dataset, self._collate, self._worker_init = dataset, collate_fn, worker_init_fn
        self._in_worker = False

    def start_worker(self, worker: int) -> None:
        self._in_worker = True
        # Users' code looks for its own data set there, and the record is frozen.
        object.__setattr__(get_worker_info(), "dataset", self._dataset)
        if self._worker_init:
            self._worker_init(worker)

    def __getitem__(self, task: Task) -> Any:
        with contextlib.nullcontext() if self._in_worker else _keeping_generators():
            if task.indices:
                _seed_generators(task)
                return self._collate(self._samples(task.indices))
            return _emptied(self._repeated(task, 1), self._repeated(task, 2))

    def _samples(self, indices: list[int]) -> Any:
        at_once = getattr(self._dataset, "__getitems__", None)
        return at_once(indices) if at_once else [self._dataset[index] for index in indices]

    def _repeated(self, task: Task, count: int) -> Any:
        """A batch of the first sample, augmented in the same way each time."""
        _seed_generators(task)
        samples = self._samples([0])
        if type(samples) is not list:  # __getitems__ has made a batch of its own
            return self._collate(self._samples([0] * count))
        return self._collate([copy.deepcopy(samples[0]) for _ in range(count)])


def as_it_is(batch: Any) -> Any:
    return batch
