"""What the ranks of a sharded table send each other."""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from optstate._errors import ArgumentError, Error, MismatchError
from optstate._native import table as native
from optstate.torch._table.rows import Snapshot, int64_tensor

Result = TypeVar("Result")


def resolve_group(shard: "bool | dist.ProcessGroup | None") -> "dist.ProcessGroup | None":
    """None for a table that this process holds whole."""
    is_distributed = dist.is_available() and dist.is_initialized()
    if shard is True and not is_distributed:
        raise ArgumentError("shard=True needs a process group: call torch.distributed.init_process_group first")
    if shard is False or not is_distributed:
        return None
    group = dist.group.WORLD if shard is None or shard is True else shard
    if not isinstance(group, dist.ProcessGroup):
        raise ArgumentError(f"shard must be True, False or a process group that this rank is in, not {shard!r}")
    if group.size() > 1 and torch.device("cpu") not in group._device_types:
        raise ArgumentError('a table exchanges CPU tensors: pass shard=torch.distributed.new_group(backend="gloo")')
    return group if group.size() > 1 else None


def attempt(work: Callable[[], Result]) -> Result | Exception:
    """A rank that fails must still reach the next collective, where the others learn of it."""
    try:
        return work()
    except Exception as error:
        return error


class Route(NamedTuple):
    """How a batch's distinct ids went to their owners. Rows come back this way, and gradients follow the ids."""

    group: "dist.ProcessGroup"
    sent: list[int]
    received: list[int]

    def to_owners(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._exchange(tensor, self.sent, self.received)

    def from_owners(self, rows: torch.Tensor | Exception, dim: int) -> torch.Tensor:
        """Raises on every rank if any has an exception in place of its rows."""
        failures = torch.tensor([isinstance(rows, Exception)], dtype=torch.int64, device="cpu")
        counting = dist.all_reduce(failures, group=self.group, async_op=True)
        blank = (sum(self.received), dim)
        given = torch.zeros(blank, dtype=torch.float32, device="cpu") if isinstance(rows, Exception) else rows
        returned = self._exchange(given, self.received, self.sent)
        counting.wait()
        if isinstance(rows, Exception):
            raise rows
        if failures.item():
            raise Error("the table's lookup failed on another rank; its error says why")
        return returned

    def _exchange(self, tensor: torch.Tensor, sending: list[int], getting: list[int]) -> torch.Tensor:
        result = tensor.new_empty(sum(getting), *tensor.shape[1:])
        dist.all_to_all_single(result, tensor, getting, sending, group=self.group)
        return result


def send_ids(group: "dist.ProcessGroup", batch: "native.Batch | Exception", call: object) -> tuple[Route, torch.Tensor]:
    """Returns the ids that this rank owns of all ranks' batches. `call` says what all must be doing alike."""
    header = torch.full((group.size(), 2), -1, dtype=torch.int64, device="cpu")
    if not isinstance(batch, Exception):
        ids, header[:, 0] = map(int64_tensor, native.route(batch, group.size()))
        header[:, 1] = zlib.crc32(repr(call).encode())
    headers = torch.empty_like(header)
    dist.all_to_all_single(headers, header, group=group)
    if isinstance(batch, Exception):
        raise batch
    counts, calls = headers.T.tolist()
    if -1 in counts:
        raise ArgumentError(f"rank {counts.index(-1)} gave the table a bad batch; its error says why")
    if len(set(calls)) > 1:
        raise MismatchError(
            "the ranks are not making the same call on the same table. They must make their tables alike, use them "
            f"in the same order and mode, and run the same backward passes; this rank has {call}"
        )
    route = Route(group, header[:, 0].tolist(), counts)
    return route, route.to_owners(ids)


def summing_over(group: "dist.ProcessGroup") -> Callable[[memoryview], None]:
    def add_up(counts: memoryview) -> None:
        total = int64_tensor(bytearray(counts))  # a collective that fails may go on writing to its tensor
        dist.all_reduce(total, group=group)
        counts[:] = total.numpy().tobytes()

    return add_up


class _Share(NamedTuple):
    shard: int
    shards: int
    rows: int
    sample: bytes


def place_rows(
    name: str, snapshot: Snapshot | Exception, shard: int, shards: int, group: "dist.ProcessGroup | None"
) -> tuple[int, int] | None:
    """The first of this rank's rows and the total, among the ranks of a save; None if a lower rank writes the same."""
    rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
    own: _Share | Exception = (
        snapshot
        if isinstance(snapshot, Exception)
        else attempt(lambda: _Share(shard, shards, snapshot.info.rows, snapshot.sample() if ranks > shards else b""))
    )
    shares: list[Any] = [str(own) if isinstance(own, Exception) else own] * ranks
    if ranks > 1:
        dist.all_gather_object(shares, shares[0], group=group)
    if isinstance(own, Exception):
        raise own
    writers: dict[int, int] = {}
    for holder, share in enumerate(shares):
        if isinstance(share, str):
            raise Error(f"{name}: rank {holder} could not take a snapshot: {share}")
        writer = writers.setdefault(share.shard, holder)
        if share.shards != shards or share != shares[writer]:
            raise MismatchError(
                f"{name}: the ranks hold different copies of this table; shard it over all the ranks that save it"
            )
    if len(writers) != shards:
        raise MismatchError(f"{name}: the table is sharded over {shards} ranks, and all of them must join the save")
    rows = [shares[writers[number]].rows for number in range(shards)]
    return (sum(rows[:shard]), sum(rows)) if writers[shard] == rank else None
