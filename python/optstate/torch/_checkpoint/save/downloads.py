"""Brings the part of a device's tensors that this rank writes into one pinned buffer, from which it is written."""

import math
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from optstate import _native
from optstate._values import NewTensor, Piece, encode_name
from optstate.torch._core import staging
from optstate.torch._core.placement import Place, Span, dtype_name, span_pieces, tensor_pieces

_MASTER_BYTES = torch.float32.itemsize
_spare: list[staging.PinnedBuffer] = []  # the buffer, while no save has it
os.register_at_fork(after_in_child=_spare.clear)  # its pages are shared with the parent


class OnDevice(NamedTuple):
    """The owner of a piece that is yet to be downloaded. Its elements are those of `local` from `begin` on."""

    local: torch.Tensor
    begin: int = 0
    master: object = None  # set if the piece is a master in the host's memory or on an SSD, and `local` its weight


def elems_of(piece: Piece) -> int:
    return math.prod(piece.extent) if piece.flat is None else piece.flat[1] - piece.flat[0]


def memory_of(local: torch.Tensor) -> object:
    """Equal for two tensors with the very same elements, as those of a tied weight."""
    return local.device, local.data_ptr(), local.dtype, local.shape, local.stride(), local.is_conj(), local.is_neg()


def view_of(piece: Piece, local: torch.Tensor) -> torch.Tensor:
    """The elements of one of tensor_pieces(local)."""
    if piece.strides is None:
        return local
    offset = local.storage_offset() + (piece.address - local.data_ptr()) // local.element_size()
    return local.as_strided(piece.extent, piece.strides, offset)


def device_pieces(local: torch.Tensor, place: Place) -> list[Piece]:
    """They have no address, so the library refuses one that was not downloaded."""
    local = local.detach()
    return [
        Piece(piece.offset, piece.extent, piece.dtype, 0, OnDevice(view_of(piece, local)))
        for piece in tensor_pieces(local, place)
    ]


def master_pieces(span: Span, place: Place, weight: torch.Tensor) -> list[Piece]:
    """Of a master whose weight is on a device."""
    pieces, begin = [], span.begin
    for piece in span_pieces(span, place):
        pieces.append(piece._replace(owner=OnDevice(weight, begin, piece.owner)))
        begin += elems_of(piece)
    return pieces


def with_weight(address: int, stream: object, owner: object, weight: torch.Tensor) -> object:
    """A stream of a master, with the weight's value wherever that is not the master's rounding."""
    return _native.master_stream(address, stream, weight.data_ptr(), dtype_name(weight.dtype), (owner, weight))


class _Share(NamedTuple):
    """The elements [begin, end) of a tensor's piece."""

    tensor: NewTensor
    piece: Piece
    source: OnDevice
    begin: int
    end: int

    def memory(self) -> tuple[Any, ...]:
        return memory_of(self.source.local), self.source.begin + self.begin, self.source.begin + self.end

    def read_from(self, host: torch.Tensor) -> Piece:
        offset, extent, dtype, address, _, _, flat, stream, _ = self.piece
        first, master = flat[0] if flat else 0, self.source.master
        flat = first + self.begin, first + self.end
        if master is None:
            return Piece(offset, extent, dtype, host.data_ptr(), host, None, flat, stable=True)
        current = with_weight(address + self.begin * _MASTER_BYTES, stream, master, host)
        return Piece(offset, extent, dtype, 0, current, None, flat, current)


def _take_shares(name: str, tensor: NewTensor) -> list[_Share]:
    """Takes the pieces that are on a device out of the tensor."""
    if not any(isinstance(piece.owner, OnDevice) for piece in tensor.pieces):
        return []
    held = list(zip(tensor.pieces, tensor.shares, strict=True))
    tensor.pieces.clear()
    tensor.shares.clear()
    shares = []
    for piece, holding in held:
        if isinstance(piece.owner, OnDevice):
            first_name = encode_name(tensor.attributes.get("alias_of", name))
            shares.append(_Share(tensor, piece, piece.owner, *_native.save_share(first_name, piece, *holding)))
        else:
            tensor.pieces.append(piece)
            tensor.shares.append(holding)
    return [share for share in shares if share.begin < share.end]


class Downloads:
    """The copies of one save. Close it once nothing reads the tensors' pieces any more."""

    def __init__(self) -> None:
        self.eager = self.all = staging.Fence()
        self._buffer: staging.PinnedBuffer | None = None

    def start(self, tensors: Iterable[tuple[str, NewTensor]], after: staging.Fence | None, lazily: bool) -> None:
        """Puts this rank's share in the place of each piece on a device. With `lazily`, `eager` leaves out the lazy."""
        shares = [share for name, tensor in tensors for share in _take_shares(name, tensor)]
        memories = [share.memory() for share in shares]
        distinct = dict(zip(memories, (share.source.local for share in shares), strict=True))
        if not distinct:
            return
        locals_ = list(distinct.values())
        try:
            self._buffer = _spare.pop()
        except IndexError:
            self._buffer = staging.PinnedBuffer()
        hosts = self._buffer.lay_out(
            [(end - begin, local.dtype) for (_, begin, end), local in zip(distinct, locals_, strict=True)],
            next((local.device for local in locals_ if not local.is_cpu), locals_[0].device),
        )
        copies = {
            key: staging.Copy(local, host, key[1]) for key, local, host in zip(distinct, locals_, hosts, strict=True)
        }
        eager = {}
        for share, memory in zip(shares, memories, strict=True):
            share.tensor.pieces.append(share.read_from(copies[memory].host))
            share.tensor.shares.append((0, 1))
            if not (lazily and share.tensor.lazy):
                eager[memory] = copies[memory]
        self.eager = self.all = staging.download(eager.values(), after)
        self.all |= staging.download((copy for memory, copy in copies.items() if memory not in eager), after)

    def close(self) -> None:
        self.all.wait()
        if self._buffer is not None:
            _spare[:], self._buffer = [self._buffer], None
