"""Checks the CRCs of the zip entries that a load has read from, and shares that work among the ranks."""

from collections.abc import Callable
from typing import TypeVar

import torch

from optstate import _native
from optstate._errors import CorruptError
from optstate.torch._core.ranks import Ranks

T = TypeVar("T")


def _check(handle: _native.State) -> None:
    try:
        handle.check_crcs()
    except CorruptError as error:
        raise CorruptError(
            f"{error}\nThe damaged data has been loaded, so load another checkpoint. If there is none, "
            "`optstate convert --ignore-crcs` makes a copy that loads as it is."
        ) from None


def read_and_check(handle: _native.State, ranks: Ranks, read: Callable[[], T]) -> list[T]:
    """As `ranks.agree(read)`, for a handle whose CRCs are being watched."""
    bids = memoryview(b"")

    def read_and_bid() -> tuple[T, int]:
        nonlocal bids
        result = read()
        bids = handle.bid_for_crcs(ranks.rank)
        return result, len(bids)

    results, sizes = zip(*ranks.agree(read_and_bid), strict=True)
    if any(sizes):
        if len(set(sizes)) == 1:  # or else the ranks opened different files, and each checks all that it read
            ranks.maximize(torch.frombuffer(bids, dtype=torch.int64))
        ranks.agree(lambda: _check(handle))
    return list(results)
