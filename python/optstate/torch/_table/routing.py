"""The ranks of a sharded table, and what they tell each other to evict and to save."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

from optstate._errors import ArgumentError, MismatchError
from optstate.torch._core.ranks import Ranks, is_distributed
from optstate.torch._table.rows import Snapshot, int64_tensor

_shared: "weakref.WeakValueDictionary[int, Ranks]" = weakref.WeakValueDictionary()


def table_ranks(shard: object) -> Ranks | None:
    """None for a table that this process holds whole. Tables of one process group get the same object."""
    if shard is True and not is_distributed():
        raise ArgumentError("shard=True needs a process group: call torch.distributed.init_process_group first")
    ranks = Ranks.to_shard_over(True if shard is None else shard) if is_distributed() else None
    if ranks and not (ranks := ranks.on_host()):
        raise ArgumentError('a table exchanges CPU tensors: make its group with new_group(ranks, backend="gloo")')
    return ranks and _shared.setdefault(id(ranks.group), ranks)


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
