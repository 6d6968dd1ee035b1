"""The public modules over key-value tables."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from optstate._errors import ArgumentError
from optstate.torch._core.ranks import attempt
from optstate.torch._table.lookup import bag_batch, embed, untraced
from optstate.torch._table.rows import Rows
from optstate.torch._table.settings import POOLINGS, choose
from optstate.torch._table.table import KVTable


class KVEmbedding(KVTable):
    """torch.nn.Embedding for raw 64-bit ids. It updates its rows at the end of backward()."""

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.lookup(ids)


class KVEmbeddingBag(KVTable):
    """torch.nn.EmbeddingBag for raw 64-bit ids. It updates its rows at the end of backward().

    `options` are those of KVEmbedding; docs/tables.md lists them.
    """

    def __init__(
        self,
        dim: int,
        optimizer: str = "rowwise_adagrad",
        lr: float = 0.01,
        mode: str = "sum",
        *,
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        mode = choose("mode", mode, POOLINGS[1:])
        super().__init__(dim, optimizer, lr, **options)
        self.mode, self.include_last_offset = mode, include_last_offset

    @untraced
    def forward(
        self, ids: torch.Tensor, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """One fp32 row for each bag. `ids` is 1-D with the bags' starts in `offsets`, or 2-D with a bag in each row."""
        batch = attempt(lambda: bag_batch(self, ids, offsets, per_sample_weights, self.mode, self.include_last_offset))
        return embed(self, batch, per_sample_weights)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


class KVTables(torch.nn.ModuleDict):
    """Named tables. Its methods do for all of them, in order, what each does for itself."""

    def _tables(self) -> dict[str, KVTable]:
        tables = {name: table for name, table in self.items() if isinstance(table, KVTable)}
        if others := [name for name in self if name not in tables]:
            raise ArgumentError(f"KVTables holds only KVEmbedding and KVEmbeddingBag modules; {others[0]} is neither")
        return tables

    def export(self) -> dict[str, Rows]:
        return {name: table.export() for name, table in self._tables().items()}

    def split_optimizer_states(
        self, ids: Sequence[torch.Tensor] | Mapping[str, torch.Tensor] | None = None
    ) -> list[list[torch.Tensor]]:
        """[table][state], for one tensor of ids for each table."""
        tables = self._tables()
        if ids is not None and (set(ids) != set(tables) if isinstance(ids, Mapping) else len(ids) != len(tables)):
            raise ArgumentError(f"split_optimizer_states takes one tensor of ids for each of {', '.join(tables)}")
        by_name = ids if isinstance(ids, Mapping) else dict(zip(tables, () if ids is None else ids, strict=False))
        return [table.split_optimizer_states(by_name.get(name))[0] for name, table in tables.items()]

    @contextlib.contextmanager
    def accumulate(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for table in self._tables().values():
                stack.enter_context(table.accumulate())
            yield
