"""Fills stretches of tensors. On a device, one slot of pinned memory is copied there while the next is read."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from optstate import _native
from optstate._values import Piece
from optstate.torch._core import staging
from optstate.torch._core.placement import Place, Span, span_pieces, tensor_pieces

SLOTS = 2
SLOT_BYTES = 64 << 20
Request = tuple[int, Piece]


class Target(NamedTuple):
    """The elements [begin, end) of a tensor, in row-major order, and where they come from."""

    address: int  # of the stored tensor
    local: torch.Tensor  # contiguous, unless it needs staging
    place: Place
    begin: int
    end: int
    kind: Hashable  # ranks that hold replicas tend to hold all tensors of a kind alike
    skipped: int | None = None  # if `local` is only a span of what lies at `place`, the elements before it

    @property
    def nbytes(self) -> int:
        return (self.end - self.begin) * self.local.element_size()

    def requests(self, host: torch.Tensor | None = None) -> list[Request]:
        """To read it into `host`, or else in place."""
        local, skipped = self.local, self.skipped
        if skipped is None and self.end - self.begin == local.numel():
            pieces = tensor_pieces(local if host is None else host.view(local.shape), self.place)
        else:
            host = local.detach().view(-1)[self.begin : self.end] if host is None else host
            span = Span((skipped or 0) + self.begin, (skipped or 0) + self.end, local.dtype, host)
            pieces = span_pieces(span, self.place)
        return [(self.address, piece) for piece in pieces]


def padded_bytes(targets: Iterable[Target]) -> int:
    return sum(staging.aligned(target.nbytes) for target in targets)


def batches(targets: Iterable[Target], batch_bytes: int) -> Iterator[list[Target]]:
    """Each fills a buffer of that aligned size. A target goes on in the next where it does not fit."""
    batch: list[Target] = []
    used = 0
    for target in targets:
        begin, size = target.begin, target.local.element_size()
        while begin < target.end:
            end = min(target.end, begin + (batch_bytes - used) // size)
            batch.append(
                target if (begin, end) == (target.begin, target.end) else target._replace(begin=begin, end=end)
            )
            begin, used = end, used + staging.aligned((end - begin) * size)
            if used >= batch_bytes:
                yield batch
                batch, used = [], 0
    if batch:
        yield batch


def laid_out(batch: Iterable[Target], buffer: torch.Tensor) -> list[staging.Copy]:
    """Each target beside its part of a buffer of bytes."""
    copies, start = [], 0
    for target in batch:
        size = target.nbytes
        copies.append(staging.Copy(target.local, buffer[start : start + size].view(target.local.dtype), target.begin))
        start += staging.aligned(size)
    return copies


def requests_into(batch: Sequence[Target], copies: Sequence[staging.Copy]) -> list[Request]:
    return [request for target, copy in zip(batch, copies, strict=True) for request in target.requests(copy.host)]


class Slots:
    """Pinned buffers that take turns. PyTorch keeps them for the next load, which is why they are bounded."""

    def __init__(self, slot_bytes: int, device: torch.device) -> None:
        self._slot_bytes, self._device = slot_bytes, device
        self._in_flight: list[tuple[torch.Tensor, staging.Fence]] = []

    def take(self) -> torch.Tensor:
        if len(self._in_flight) < SLOTS:
            return staging.host_buffer([self._slot_bytes], torch.uint8, [self._device])
        slot, sent = self._in_flight.pop(0)
        sent.wait()
        return slot

    def give_back(self, slot: torch.Tensor, sent: staging.Fence) -> None:
        self._in_flight.append((slot, sent))

    def wait(self) -> None:
        for _, sent in self._in_flight:
            sent.wait()


def _read_staged(handle: _native.State, targets: Sequence[Target]) -> None:
    slot_bytes = min(SLOT_BYTES, padded_bytes(targets))
    devices = (target.local.device for target in targets if not target.local.is_cpu)
    slots = Slots(slot_bytes, next(devices, targets[0].local.device))
    try:
        for batch in batches(targets, slot_bytes):
            slot = slots.take()
            copies = laid_out(batch, slot)
            handle.read(requests_into(batch, copies))
            slots.give_back(slot, staging.upload(copies))
    finally:
        slots.wait()


def read_targets(handle: _native.State, wanted: Iterable[Target | Request]) -> None:
    """The copies to a device are over when it returns or raises."""
    direct: list[Request] = []
    staged = []
    for each in wanted:
        if not isinstance(each, Target):
            direct.append(each)
        elif not staging.needs_staging(each.local):
            direct += each.requests()
        elif staging.has_streams(each.local):
            staged.append(each)
        else:
            host = torch.empty(each.local.shape, dtype=each.local.dtype, device="cpu")
            handle.read(each.requests(host))
            each.local.detach().copy_(host)
    handle.read(direct)
    if any(target.begin < target.end for target in staged):
        _read_staged(handle, staged)
