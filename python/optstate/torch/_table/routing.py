"""What the ranks of a sharded table send each other."""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import torch

from optstate._errors import ArgumentError, Error, MismatchError
from optstate._native import table as native
from optstate.torch._core.ranks import Ranks, is_distributed
from optstate.torch._table.rows import Snapshot, int64_tensor


def table_ranks(shard: object) -> Ranks | None:
    """None for a table that this process holds whole."""
    if shard is True and not is_distributed():
        raise ArgumentError("shard=True needs a process group: call torch.distributed.init_process_group first")
    ranks = Ranks.to_shard_over(True if shard is None else shard) if is_distributed() else None
    if ranks and ranks.device_for().type != "cpu":
        raise ArgumentError('a table exchanges CPU tensors: pass shard=torch.distributed.new_group(backend="gloo")')
    return ranks


class Route(NamedTuple):
    """How a batch's distinct ids went to their owners. Rows come back this way, and gradients follow the ids."""

    ranks: Ranks
    sent: list[int]
    received: list[int]

    def to_owners(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.ranks.all_to_all(tensor, self.sent, self.received)

    def from_owners(self, rows: torch.Tensor | Exception, dim: int) -> torch.Tensor:
        """Raises on every rank if any has an exception in place of its rows."""
        failures = torch.tensor([isinstance(rows, Exception)], dtype=torch.int64, device="cpu")
        blank = (sum(self.received), dim)
        given = torch.zeros(blank, dtype=torch.float32, device="cpu") if isinstance(rows, Exception) else rows
        with self.ranks.adding_up(failures):
            returned = self.ranks.all_to_all(given, self.received, self.sent)
        if isinstance(rows, Exception):
            raise rows
        if failures.item():
            raise Error("the table's lookup failed on another rank; its error says why")
        return returned


def send_ids(ranks: Ranks, batch: "native.Batch | Exception", call: object) -> tuple[Route, torch.Tensor]:
    """Returns the ids that this rank owns of all ranks' batches. `call` says what all must be doing alike."""
    header = torch.full((ranks.count, 2), -1, dtype=torch.int64, device="cpu")
    if not isinstance(batch, Exception):
        ids, header[:, 0] = map(int64_tensor, native.route(batch, ranks.count))
        header[:, 1] = zlib.crc32(repr(call).encode())
    headers = ranks.all_to_all(header, [1] * ranks.count, [1] * ranks.count)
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
    route = Route(ranks, header[:, 0].tolist(), counts)
    return route, route.to_owners(ids)


def summing_over(ranks: Ranks) -> Callable[[memoryview], None]:
    def add_up(counts: memoryview) -> None:
        total = int64_tensor(bytearray(counts))  # a collective that fails may go on writing to its tensor
        ranks.add_up(total)
        counts[:] = total.numpy().tobytes()

    return add_up


class _Share(NamedTuple):
    shard: int
    shards: int
    rows: int
    sample: bytes


def place_rows(
    name: str, take_snapshot: Callable[[], Snapshot], shard: int, shards: int, ranks: Ranks
) -> tuple[Snapshot, int, int] | None:
    """This rank's snapshot, its first row and the total, among the ranks of a save; None if a lower one writes it."""
    taken: list[Snapshot] = []

    def describe() -> _Share:
        taken.append(take_snapshot())
        return _Share(shard, shards, taken[0].info.rows, taken[0].sample() if ranks.count > shards else b"")

    shares = ranks.agree(describe)
    writers: dict[int, int] = {}
    for holder, share in enumerate(shares):
        writer = writers.setdefault(share.shard, holder)
        if share.shards != shards or share != shares[writer]:
            raise MismatchError(
                f"{name}: the ranks hold different copies of this table; shard it over all the ranks that save it"
            )
    if len(writers) != shards:
        raise MismatchError(f"{name}: the table is sharded over {shards} ranks, and all of them must join the save")
    rows = [shares[writers[number]].rows for number in range(shards)]
    return (taken[0], sum(rows[:shard]), sum(rows)) if writers[shard] == ranks.rank else None
