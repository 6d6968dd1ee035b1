from typing import Any, NewType

Slot = NewType("Slot", object)
Table = NewType("Table", object)
Store = NewType("Store", object)
Array = NewType("Array", object)

BLOCK_ELEMS: int

def make_slot(row: tuple[Any, ...], state: tuple[Any, ...] = ..., tensors: tuple[Any, ...] = ..., /) -> Slot:
    """It borrows from `state` and `tensors`, which only `sweep` needs."""

def make_table(capacity: int, /) -> Table: ...
def sweep(
    table: Table,
    groups: list[tuple[int, int]],
    listed: list[Any],
    slots: list[Any],
    copies: dict[int, int],
    accessors: tuple[Any, ...],
    /,
) -> tuple[list[int], list[Any], list[Any], list[int]]:
    """Gives each listed parameter that has a gradient a row, and sets the slots that are out of date to None.

    `groups` has each group's size and kind. Returns the rows' positions, parameters and gradients, and the rows that
    are left for `place`.
    """

def place(table: Table, row: int, slot: Slot, weight: int, grad: int, /) -> None: ...
def cut_table(table: Table, parts: list[tuple[int, int, int, int, int]], /) -> Table:
    """A part is (row, start, stop, weight, grad). An address of 0 leaves those elements where they are."""

def share_memory(slots: list[Any], /) -> bool: ...
def hold_same_objects(containers: list[Any], items: list[Any], /) -> bool:
    """Whether the lists' items and the dicts' keys and values, in order, are the very objects in `items`."""

def run(
    operation: int,
    table: Table,
    sum_squares: float | None,
    groups: list[Any],
    store: Store | None,
    grad_scale: float,
    max_grad_norm: float,
    seed: int,
    threads: int,
    /,
) -> float: ...
def role_dtypes(group: tuple[Any, ...], weight_dtype: str, state_dtype: str, /) -> tuple[str | None, ...]: ...
def threads(local_ranks: int, /) -> int: ...
def shard(elems: int, count: int, rank: int, ranks: int, begins: int, ends: int, /) -> None: ...
def advise_huge_pages(address: int, size: int, /) -> None: ...
def store_create(folder: bytes, memory_bytes: int, /) -> Store: ...
def store_recover(store: Store, /) -> None: ...
def store_add(store: Store, role: int, dtype: str, elems: int, /) -> tuple[Array, object]: ...
def array_fill(array: Array, value: float, /) -> None: ...
def array_copy(array: Array, offset: int, address: int, size: int, write: bool, /) -> None: ...
