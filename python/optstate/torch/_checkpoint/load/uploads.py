"""Fills tensors on a device: while one slot of pinned memory is copied there, the next is read."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from optstate import _native
from optstate._values import Piece
from optstate.torch._core import staging
from optstate.torch._core.placement import Place, Span, span_pieces

SLOTS = 2
SLOT_BYTES = 32 << 20


class Staged(NamedTuple):
    address: int  # of the stored tensor
    local: torch.Tensor
    place: Place


class Part(NamedTuple):
    """The elements [begin, end) of a local tensor, in row-major order, and their first byte in a slot."""

    target: Staged
    begin: int
    end: int
    offset: int

    def within(self, slot: torch.Tensor) -> torch.Tensor:
        local = self.target.local
        return slot[self.offset : self.offset + (self.end - self.begin) * local.element_size()].view(local.dtype)

    def requests(self, host: torch.Tensor) -> list[tuple[int, Piece]]:
        pieces = span_pieces(Span(self.begin, self.end, host.dtype, host), self.target.place)
        return [(self.target.address, piece) for piece in pieces]


def batches(targets: Sequence[Staged], slot_bytes: int) -> Iterator[list[Part]]:
    """What fills each slot in turn. A tensor goes on in the next where it does not fit."""
    parts: list[Part] = []
    used = 0
    for target in targets:
        begin, elems, size = 0, target.local.numel(), target.local.element_size()
        while begin < elems:
            end = min(elems, begin + (slot_bytes - used) // size)
            parts.append(Part(target, begin, end, used))
            begin, used = end, used + staging.aligned((end - begin) * size)
            if used >= slot_bytes:
                yield parts
                parts, used = [], 0
    if parts:
        yield parts


def read_to_devices(handle: _native.State, targets: Sequence[Staged]) -> None:
    """The copies are over when it returns or raises."""
    total = sum(staging.aligned(target.local.nbytes) for target in targets)
    if not total:
        return
    slot_bytes = min(SLOT_BYTES, total)
    device = next((target.local.device for target in targets if not target.local.is_cpu), targets[0].local.device)
    # PyTorch keeps these for the next load, and their full size is a power of two.
    count = min(SLOTS, -(-total // slot_bytes))
    slots = [staging.host_buffer([slot_bytes], torch.uint8, [device]) for _ in range(count)]
    sent = [staging.Fence()] * len(slots)
    try:
        for turn, parts in enumerate(batches(targets, slot_bytes)):
            slot = turn % len(slots)
            hosts = [(part, part.within(slots[slot])) for part in parts]
            requests = [request for part, host in hosts for request in part.requests(host)]
            sent[slot].wait()
            handle.read(requests)
            sent[slot] = staging.upload(staging.Copy(part.target.local, host, part.begin) for part, host in hosts)
    finally:
        for fence in sent:
            fence.wait()
