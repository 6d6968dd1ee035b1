"""Every collective of the package. They run on the caller's thread, and a failure on one rank is raised on all."""

import contextlib
import functools
import hashlib
import pickle
import socket
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from optstate import _errors
from optstate._errors import ArgumentError, Error, StorageError

T = TypeVar("T")
Group = Any  # a torch.distributed.ProcessGroup, or None for the default one
_Report = tuple[int, str, str]  # of a failure: the rank, the exception's class and its message
_SLOT_BYTES = 512
_SLOT_HEAD_BYTES = 8  # the length of the message
_CPU = torch.device("cpu")
_stores: "weakref.WeakKeyDictionary[Group, list[Any]]" = weakref.WeakKeyDictionary()
_host_groups: "weakref.WeakKeyDictionary[Group, Group]" = weakref.WeakKeyDictionary()


class LostContactError(StorageError, RuntimeError):
    """A collective failed, so what the other ranks went on to do is unknown."""


@contextlib.contextmanager
def _in_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LostContactError(f"another rank has died or did not make the same call in time: {error}") from error


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def global_rank() -> int:
    return dist.get_rank()


def digest(item: object) -> float:
    """A hash of 48 bits, which a float64 holds exactly."""
    data = item if isinstance(item, bytes) else repr(item).encode()
    return float(int.from_bytes(hashlib.blake2b(data, digest_size=6).digest(), "little"))


def attempt(work: Callable[[], T]) -> T | Exception:
    """A rank that fails must still reach the next collective, where the others learn of it."""
    try:
        return work()
    except Exception as error:
        return error


def report_of(rank: int, failure: Exception) -> _Report:
    return rank, type(failure).__name__, str(failure)


def as_reported(report: _Report, own: Exception | None) -> Exception:
    """The exception that this rank raises for the failure of the same or another one."""
    rank, kind, message = report
    if own is not None and report_of(rank, own) == report:
        return own
    known = getattr(_errors, kind, None)
    error: Exception = known(f"on rank {rank}: {message}") if known else Error(f"on rank {rank}: {kind}: {message}")
    error.__cause__ = own
    return error


class Ranks:
    """One process group, or a lone process."""

    def __init__(self, group: Group = None, collective: bool = True) -> None:
        joined = collective and is_distributed()
        self.rank = dist.get_rank(group) if joined else 0
        self.count = dist.get_world_size(group) if joined else 1
        self._group: Any = (group or dist.group.WORLD) if self.count > 1 else None
        if self.rank < 0:
            raise ArgumentError("this process is not in `group`; only the group's members may make the call")

    @staticmethod
    def of(option: str, given: Any) -> "Ranks":
        """Takes an option that is a process group or a mesh of one dimension."""
        group = given.get_group() if hasattr(given, "get_group") and given.ndim == 1 else given
        if not isinstance(group, dist.ProcessGroup):
            raise ArgumentError(
                f"{option} must be a process group that this rank is in, or a mesh of one dimension, not {given!r}"
            )
        return Ranks(group)

    @staticmethod
    def to_shard_over(shard: Any) -> "Ranks | None":
        """Takes the option `shard`. None where there is nobody to share with."""
        if shard is None or shard is False or (shard is True and not is_distributed()):
            return None
        ranks = Ranks() if shard is True else Ranks.of("shard, unless True or False,", shard)
        return ranks if ranks.count > 1 else None

    @property
    def group(self) -> Group:
        return self._group

    @functools.cached_property
    def members(self) -> list[int]:
        """Their global ranks."""
        return dist.get_process_group_ranks(self._group)

    @functools.cached_property
    def store(self) -> Any:
        """The group's key-value store. None for a lone process, and under MPI, whose groups have none."""
        if self.count == 1 or dist.get_backend(self._group) == dist.Backend.MPI:
            return None
        if self._group not in _stores:
            shared: list[Any] = [dist.distributed_c10d._get_process_group_store(self._group)]
            _stores[self._group] = shared
            # On a connection of its own, which PyTorch's waits do not block. Old and custom stores cannot make one.
            with contextlib.suppress(AttributeError, RuntimeError):
                shared.append(shared[0].clone())
        self._kept_stores = _stores[self._group]  # the first may be the server
        return self._kept_stores[-1]

    @functools.cached_property
    def backends(self) -> dict[str, str]:
        """By the type of device that each sends from."""
        pairs = (pair.partition(":") for pair in dist.get_backend_config(self._group).split(","))
        return {device_type: backend for device_type, _, backend in pairs}

    def device_for(self, preferred: torch.device = _CPU) -> torch.device:
        """`preferred` if the group's backend can send from there, or else a device from which it can."""
        device_type = preferred.type if preferred.type in self.backends else next(iter(self.backends))
        # NCCL joins one device of each rank: the one named to init_process_group, if one was.
        bound: torch.device | None = getattr(self._group, "bound_device_id", None)
        if bound is not None and bound.type == device_type:
            return bound
        return preferred if preferred.type == device_type else torch.device(device_type)

    def on_host(self) -> "Ranks | None":
        """The same ranks in a group that sends CPU tensors. None if it would take others to make one.

        Going through the device would not do for a backward pass: PyTorch runs its CPU part on one thread and the
        device's on another, so collectives of one group would start in a different order on each rank.
        """
        if "cpu" in self.backends:
            return self
        if self._group is not dist.group.WORLD:
            return None
        if self._group not in _host_groups:
            with _in_contact():
                _host_groups[self._group] = dist.new_group(backend="gloo")
        return Ranks(_host_groups[self._group])

    # Tensors

    def gather_into(self, rows: torch.Tensor, own: torch.Tensor) -> None:
        with _in_contact():
            dist.all_gather(list(rows.unbind()), own, self._group)

    def stack(self, own: torch.Tensor) -> torch.Tensor:
        """Every rank's tensor, along a new first axis."""
        own = own.to(self.device_for(own.device))
        rows = own.new_empty((self.count, *own.shape))
        self.gather_into(rows, own)
        return rows

    def maximize(self, numbers: torch.Tensor) -> None:
        """Replaces each by the largest among the ranks."""
        if self.count > 1:
            moved = numbers.to(self.device_for())
            with _in_contact():
                dist.all_reduce(moved, dist.ReduceOp.MAX, self._group)
            numbers.copy_(moved)

    def add_up(self, numbers: torch.Tensor) -> None:
        """Replaces each by the sum over the ranks."""
        with _in_contact():
            dist.all_reduce(numbers, group=self._group)

    def all_to_all(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        """`sent` and `received` count the rows for and from each rank."""
        result = rows.new_empty(sum(received), *rows.shape[1:])
        with _in_contact():
            dist.all_to_all_single(result, rows, received, sent, group=self._group)
        return result

    def any(self, flag: bool) -> bool:
        flags = torch.tensor([int(flag)], device="cpu")
        self.maximize(flags)
        return bool(flags.item())

    # Objects

    def gather(self, item: T) -> list[T]:
        """One collective where every item is short, as is usual; all_gather_object always takes two."""
        if self.count == 1:
            return [item]
        message = pickle.dumps(item)
        rows = self._gather_bytes(len(message).to_bytes(_SLOT_HEAD_BYTES, "little") + message, _SLOT_BYTES)
        longest = max(int.from_bytes(row[:_SLOT_HEAD_BYTES], "little") for row in rows)
        if longest + _SLOT_HEAD_BYTES <= _SLOT_BYTES:
            return [pickle.loads(row[_SLOT_HEAD_BYTES:]) for row in rows]
        return [pickle.loads(row) for row in self._gather_bytes(message, longest)]

    def _gather_bytes(self, message: bytes, size: int) -> list[memoryview]:
        """Each rank's, cut or padded to `size`."""
        rows = self.stack(torch.frombuffer(bytearray(message[:size]).ljust(size, b"\0"), dtype=torch.uint8))
        with _in_contact():
            return [row.data for row in rows.cpu().numpy()]

    def agree(self, work: Callable[[], T]) -> list[T]:
        """Runs `work` on every rank and returns all results. If any raises, all raise as the lowest such rank did."""
        if self.count == 1:
            return [work()]
        result = attempt(work)
        failure = result if isinstance(result, Exception) else None
        outcomes: list[Any] = self.gather((None, result) if failure is None else (report_of(self.rank, failure), None))
        for report, _ in outcomes:
            if report:
                raise as_reported(report, failure)
        return [each for _, each in outcomes]

    def on_first(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, and returns its result on all."""
        results: list[Any] = self.agree(work if self.rank == 0 else lambda: None)
        first: T = results[0]
        return first


class Team:
    """Some ranks of a group, which exchange tensors without the others."""

    def __init__(self, ranks: Ranks, members: Sequence[int], preferred: torch.device) -> None:
        self._ranks = ranks
        self.count, self.position = len(members), members.index(ranks.rank)
        self._next, self._last = (ranks.members[members[(self.position + step) % self.count]] for step in (1, -1))
        # Between two ranks, gloo sends only from the host.
        self.device = ranks.device_for(_CPU if ranks.backends.get(preferred.type) == "gloo" else preferred)

    def pass_around(self, rows: torch.Tensor) -> None:
        """Each member has filled the row at its position, and gets the others."""
        if self.count == self._ranks.count and not rows.is_cpu:
            self._ranks.gather_into(rows, rows[self.position])
            return
        with _in_contact():
            # A ring needs no group of its own. On the host it also spares the two copies of gloo's all_gather.
            for step in range(self.count - 1):
                sent, received = rows[self.position - step], rows[self.position - step - 1]
                both = [
                    dist.P2POp(dist.irecv, received, self._last, self._ranks.group),
                    dist.P2POp(dist.isend, sent, self._next, self._ranks.group),
                ]
                for work in dist.batch_isend_irecv(both):
                    work.wait()

    def largest(self, number: float) -> float:
        rows = torch.full((self.count, 1), number, dtype=torch.float64, device=self.device)
        self.pass_around(rows)
        with _in_contact():
            return float(rows.max())


class Grid:
    """The ranks of one or more groups that are the axes of a mesh. They exchange numbers, which suits every step."""

    def __init__(self, axes: Sequence[Ranks]) -> None:
        self._axes = [axis for axis in axes if axis.count > 1]

    def exchange(self, numbers: Sequence[float]) -> torch.Tensor:
        """A row for each rank, in an order that is the same on all."""
        rows = torch.tensor([numbers], dtype=torch.float64, device="cpu")
        for axis in self._axes:
            rows = axis.stack(rows).flatten(0, 1)
        return rows.cpu()

    def agree(self, failure: Exception | None, numbers: Sequence[float] = ()) -> torch.Tensor:
        """As exchange, but raises on every rank if any has failed."""
        rows = self.exchange([failure is not None, *numbers])
        if not rows[:, 0].any():
            return rows[:, 1:]
        reports = [] if failure is None else [report_of(global_rank(), failure)]
        for axis in self._axes:
            reports = [report for part in axis.gather(reports) for report in part][:1]
        raise failure or as_reported(reports[0], None)

    def collect(self, item: T) -> list[T]:
        """Every rank's object."""
        items = [item]
        for axis in self._axes:
            items = [each for part in axis.gather(items) for each in part]
        return items

    def count_on_this_host(self) -> int:
        host = digest(socket.gethostname())
        return int((self.exchange([host]) == host).sum())
