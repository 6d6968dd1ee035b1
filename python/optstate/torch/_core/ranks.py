"""The ranks of one save or load. Collectives run on the caller's thread, and a failure on one is raised on all."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from optstate import _errors
from optstate._errors import ArgumentError, Error, StorageError

T = TypeVar("T")
Group = Any  # a torch.distributed.ProcessGroup, or None for the default one
_SLOT_BYTES = 512


class LostContactError(StorageError):
    """A collective failed, so what the other ranks went on to do is unknown."""


@contextlib.contextmanager
def _in_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LostContactError(f"another rank has died or did not make the same call in time: {error}") from error


class Ranks:
    def __init__(self, group: Group = None, collective: bool = True) -> None:
        joined = collective and dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank(group) if joined else 0
        self.count = dist.get_world_size(group) if joined else 1
        self.group = (group or dist.group.WORLD) if self.count > 1 else None
        if self.rank < 0:
            raise ArgumentError("this process is not in `group`; only the group's members may make the call")

    def _device(self) -> torch.device | None:
        on_cpu = any(name in dist.get_backend(self.group) for name in ("gloo", "mpi"))
        return torch.device("cpu") if on_cpu else torch.accelerator.current_accelerator()

    def gather(self, item: T) -> list[T]:
        """One collective where every item is short, as is usual; all_gather_object always takes two."""
        items = [item] * self.count
        if self.count == 1:
            return items
        message = pickle.dumps(item)
        slot = bytearray(message if len(message) <= _SLOT_BYTES else b"").ljust(_SLOT_BYTES, b"\0")
        own = torch.frombuffer(slot, dtype=torch.uint8).to(self._device())
        slots = own.new_empty(self.count, _SLOT_BYTES)
        with _in_contact():
            dist.all_gather(list(slots), own, self.group)
            received = slots.cpu().numpy()
            if received[:, 0].all():  # a pickle never starts with a zero
                return [pickle.loads(row.tobytes()) for row in received]
            dist.all_gather_object(items, item, self.group)
        return items

    def maximize(self, numbers: torch.Tensor) -> None:
        """Replaces each by the largest among the ranks."""
        if self.count > 1:
            moved = numbers.to(self._device())
            with _in_contact():
                dist.all_reduce(moved, dist.ReduceOp.MAX, self.group)
            numbers.copy_(moved)

    def any(self, flag: bool) -> bool:
        flags = torch.tensor([int(flag)], device="cpu")
        self.maximize(flags)
        return bool(flags.item())

    def agree(self, work: Callable[[], T]) -> list[T]:
        """Runs `work` on every rank and returns all results. If any raises, all raise as the lowest such rank did."""
        if self.count == 1:
            return [work()]
        failure: Exception | None = None
        try:
            outcome: tuple[str | None, Any] = (None, work())
        except Exception as error:
            failure, outcome = error, (type(error).__name__, str(error))
        outcomes = self.gather(outcome)
        for rank, (kind, message) in enumerate(outcomes):
            if kind is None:
                continue
            if failure is not None and outcome == (kind, message):
                raise failure
            if known := getattr(_errors, kind, None):
                raise known(f"on rank {rank}: {message}") from failure
            raise Error(f"on rank {rank}: {kind}: {message}") from failure
        return [result for _, result in outcomes]

    def on_first(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, and returns its result on all."""
        results: list[Any] = self.agree(work if self.rank == 0 else lambda: None)
        first: T = results[0]
        return first
