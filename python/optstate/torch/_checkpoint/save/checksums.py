"""Marks by which ranks compare their replicas, computed where the elements are.

On a device, the elements in row-major order are taken as 32-bit words and cut into rows. A row's sum has each word
times a fixed odd 64-bit key of its column, modulo 2^64. That is exact, so the order of additions does not matter. One
changed word always changes the sum, and several cancel with a chance below 2^-32. The host hashes the sums in order.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch

from optstate import _native
from optstate._values import Piece
from optstate.torch._checkpoint.save.downloads import OnDevice, elems_of, memory_of, view_of
from optstate.torch._core import staging

ROW_WORDS = 1 << 16
ROWS_AT_ONCE = 64  # 16 MiB of words, whose products take twice that of the device's memory
_WORD_BYTES = 4


class _Range(NamedTuple):
    local: torch.Tensor
    begin: int
    end: int

    @property
    def rows(self) -> int:
        return -(-(self.end - self.begin) * self.local.element_size() // (ROW_WORDS * _WORD_BYTES))


def _keys(device: torch.device) -> torch.Tensor:
    """SplitMix64's multipliers, as signed numbers. Made on the device, since an upload would wait for it."""
    keys = torch.arange(1, ROW_WORDS + 1, dtype=torch.int64, device=device) * -0x61C8864680B583EB
    for shift, factor in ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15), (31, 1)):
        keys = (keys ^ (keys >> shift)) * factor
    return keys * 2 + 1


def _words(local: torch.Tensor, begin: int, end: int) -> torch.Tensor:
    """A view where that is possible. The last word is filled up with zeros."""
    item_bytes = local.element_size()
    first, size = local.storage_offset() + begin, (end - begin) * item_bytes
    is_plain = local.is_contiguous() and not (local.is_conj() or local.is_neg())
    if is_plain and first * item_bytes % _WORD_BYTES == size % _WORD_BYTES == 0:
        return local.as_strided([end - begin], [1], first).view(torch.int32)
    words = torch.zeros(-(-size // _WORD_BYTES), dtype=torch.int32, device=local.device)
    elements, done = words.view(torch.uint8)[:size].view(local.dtype), 0
    for part in staging.flat_parts(local, begin, end, end - begin):
        elements[done : done + part.numel()].view(part.shape).copy_(part)
        done += part.numel()
    return words


def _sum_rows(ranges: Sequence[_Range], device: torch.device) -> torch.Tensor:
    """Queues the work on the current stream. The sums of one range follow those of the last."""
    keys, row = _keys(device), 0
    sums = torch.empty(sum(each.rows for each in ranges), dtype=torch.int64, device=device)
    for local, first, end in ranges:
        step = ROWS_AT_ONCE * ROW_WORDS * _WORD_BYTES // local.element_size()
        for begin in range(first, end, step):
            words = _words(local, begin, min(begin + step, end))
            rows, rest = divmod(words.numel(), ROW_WORDS)
            if rows:
                torch.sum(words.as_strided([rows, ROW_WORDS], [ROW_WORDS, 1]) * keys, 1, out=sums[row : row + rows])
            if rest:
                torch.sum(words[-rest:] * keys[:rest], 0, keepdim=True, out=sums[row + rows : row + rows + 1])
            row += rows + bool(rest)
    return sums


def _range_of(piece: Piece, as_on_device: bool) -> _Range | None:
    if isinstance(owner := piece.owner, OnDevice):
        return _Range(owner.local, owner.begin, owner.begin + elems_of(piece))
    if as_on_device and isinstance(owner, torch.Tensor) and (piece.strides or owner.numel() == elems_of(piece)):
        return _Range(view_of(piece, owner.detach()), 0, elems_of(piece))
    return None


class Checksums:
    """Of some pieces. A tied weight is read once. A master counts together with the weight that it has on a device."""

    def __init__(self, pieces: Sequence[tuple[Piece, bool]], after: staging.Fence | None) -> None:
        """Starts the devices' part. The flag is set for a piece that another rank has on a device."""
        self.fence = staging.Fence()
        self._on_host: dict[object, Piece] = {}
        self._sums: list[tuple[dict[object, _Range], torch.Tensor]] = []
        self._places: list[tuple[object, object]] = []  # of each piece, on the host and on its device
        by_device: dict[torch.device, dict[object, _Range]] = {}
        for piece, as_on_device in pieces:
            on_host = on_device = None
            if (found := _range_of(piece, as_on_device)) is not None:
                on_device = memory_of(found.local), found.begin, found.end
                by_device.setdefault(found.local.device, {})[on_device] = found
            if found is None or (isinstance(piece.owner, OnDevice) and piece.owner.master is not None):
                on_host = piece.address, piece.dtype, piece.extent, piece.strides, piece.flat, id(piece.stream)
                self._on_host[on_host] = piece
            self._places.append((on_host, on_device))
        for device, ranges in by_device.items():
            with staging.side_stream(device, after, "checksums"):
                staging.borrow((each.local for each in ranges.values()), device)
                sums = _sum_rows(list(ranges.values()), device)
                self._sums.append((ranges, host := staging.host_buffer(sums.shape, sums.dtype, [device])))
                staging.start_copy(host, sums)
                self.fence |= staging.fence([device])

    def result(self) -> list[str]:
        """Hashes what is on the host, and waits for the rest."""
        found: dict[object, object] = dict(
            zip(self._on_host, _native.hash_pieces(list(self._on_host.values())), strict=True)
        )
        self.fence.wait()
        for ranges, host in self._sums:
            sums, row = host.numpy(), 0
            for place, each in ranges.items():
                found[place] = hashlib.blake2b(sums[row : row + each.rows].tobytes(), digest_size=8).hexdigest()
                row += each.rows
        return [f"{found.get(on_host, '')} {found.get(on_device, '')}" for on_host, on_device in self._places]
