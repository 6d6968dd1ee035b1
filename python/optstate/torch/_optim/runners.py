"""Brings weights and gradients to the library: where they are, or from a device through pinned buffers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from optstate._native import optim
from optstate.torch._core import staging
from optstate.torch._optim.native import Batch, Operation, Row
from optstate.torch._optim.tiers import Array, StoredArray

BUCKET_ELEMS = 128 * optim.BLOCK_ELEMS
BUFFERS = 3  # one being filled, one updated and one sent back
ALIGNMENT = 64


class Entry(NamedTuple):
    """The range that this rank steps of one parameter."""

    whole: Row  # without `state`
    arrays: tuple[Array | None, ...]  # by role
    weight_dtype: torch.dtype
    grad_dtype: torch.dtype

    def row(self, start: int, stop: int) -> Row:
        """The part [start, stop) of the range."""
        state = tuple(_locate(array, start) for array in self.arrays)
        return self.whole._replace(
            elems=stop - start,
            partial=stop < self.whole.elems,
            state=state,
            stored_begin=start,
            begin=self.whole.begin + start,
        )


def _locate(array: Array | None, start: int) -> int | optim.Array | None:
    if isinstance(array, StoredArray):
        return array.handle
    return None if array is None else array.data_ptr() + start * array.element_size()


class DirectRunner:
    """For tensors in CPU memory: one call does it all."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.table = optim.make_table([entry.row(0, entry.whole.elems) for entry in entries])
        self._shifts = [
            (index, entry.whole.begin * entry.weight_dtype.itemsize, entry.whole.begin * entry.grad_dtype.itemsize)
            for index, entry in enumerate(entries)
            if entry.whole.begin
        ]

    def bind(self, weights: Sequence[torch.Tensor], grads: Sequence[torch.Tensor]) -> None:
        """Takes the contiguous local tensors, which the caller holds until the step is over."""
        weight_addresses = list(map(torch.Tensor.data_ptr, weights))
        grad_addresses = list(map(torch.Tensor.data_ptr, grads))
        for index, weight_shift, grad_shift in self._shifts:
            weight_addresses[index] += weight_shift
            grad_addresses[index] += grad_shift
        optim.set_addresses(self.table, weight_addresses, grad_addresses)

    def measure(self, batch: Batch) -> float:
        return batch.run(Operation.MEASURE, self.table)

    def step(self, batch: Batch, sum_squares: float | None) -> float:
        return batch.run(Operation.STEP, self.table, sum_squares)

    def release(self) -> None:
        pass


class _Part(NamedTuple):
    parameter: int
    elements: slice  # of the flat local tensor
    weight: torch.Tensor  # views of a buffer
    grad: torch.Tensor


class _Bucket(NamedTuple):
    table: optim.Table
    parts: list[_Part]


def _cut_into_buckets(entries: Sequence[Entry]) -> Iterator[list[tuple[int, int, int]]]:
    """Lists of (entry, start, stop). An empty entry has one too, for its step count."""
    bucket: list[tuple[int, int, int]] = []
    used = 0
    for index, entry in enumerate(entries):
        for start in range(0, max(entry.whole.elems, 1), BUCKET_ELEMS):
            stop = min(start + BUCKET_ELEMS, entry.whole.elems)
            if used + stop - start > BUCKET_ELEMS:
                yield bucket
                bucket, used = [], 0
            bucket.append((index, start, stop))
            used += stop - start
    yield bucket


def _padded_bytes(elems: int, dtype: torch.dtype) -> int:
    return -(-elems * dtype.itemsize // ALIGNMENT) * ALIGNMENT


class StagedRunner:
    """For tensors on a device. While the CPU updates one bucket, the next is fetched and the last sent back."""

    def __init__(self, entries: Sequence[Entry], devices: set[torch.device]) -> None:
        self._entries, self._devices = entries, devices
        cuts = list(_cut_into_buckets(entries))
        size = max(sum(self._bytes_of(*cut) for cut in bucket) for bucket in cuts)
        buffers = [staging.host_buffer([size], torch.uint8, devices) for _ in cuts[:BUFFERS]]
        self._buckets = list(map(self._lay_out, cuts, itertools.cycle(buffers)))
        self.release()

    def _bytes_of(self, index: int, start: int, stop: int) -> int:
        entry = self._entries[index]
        return _padded_bytes(stop - start, entry.weight_dtype) + _padded_bytes(stop - start, entry.grad_dtype)

    def _lay_out(self, cuts: list[tuple[int, int, int]], buffer: torch.Tensor) -> _Bucket:
        parts = []
        for index, start, stop in cuts:
            entry, views = self._entries[index], []
            for dtype in (entry.weight_dtype, entry.grad_dtype):
                views.append(buffer[: (stop - start) * dtype.itemsize].view(dtype))
                buffer = buffer[_padded_bytes(stop - start, dtype) :]
            parts.append(_Part(index, slice(entry.whole.begin + start, entry.whole.begin + stop), *views))
        table = optim.make_table([self._entries[index].row(start, stop) for index, start, stop in cuts])
        optim.set_addresses(table, [part.weight.data_ptr() for part in parts], [part.grad.data_ptr() for part in parts])
        return _Bucket(table, parts)

    def bind(self, weights: Sequence[torch.Tensor], grads: Sequence[torch.Tensor]) -> None:
        self._weights = [weight.view(-1) for weight in weights]
        self._grads = [grad.view(-1) for grad in grads]

    def release(self) -> None:
        self._weights, self._grads = [], []

    def _fetch(self, bucket: _Bucket, with_weights: bool) -> list[Any]:
        for part in bucket.parts:
            staging.start_copy(part.grad, self._grads[part.parameter][part.elements])
            if with_weights:
                staging.start_copy(part.weight, self._weights[part.parameter][part.elements])
        return staging.record_events(self._devices)

    def _arrivals(self, with_weights: bool) -> Iterator[_Bucket]:
        """Each bucket once it is in its buffer. Its events also cover the sending of the bucket two before it, whose
        buffer the next one takes over."""
        events = self._fetch(self._buckets[0], with_weights)
        try:
            for bucket, following in itertools.zip_longest(self._buckets, self._buckets[1:]):
                for event in events:
                    event.synchronize()
                events = self._fetch(following, with_weights) if following else []
                yield bucket
        finally:
            staging.wait_for_copies(self._devices)

    def measure(self, batch: Batch) -> float:
        sum_squares = 0.0
        for bucket in self._arrivals(with_weights=False):
            sum_squares = batch.run(Operation.MEASURE, bucket.table, sum_squares)
        return sum_squares

    def step(self, batch: Batch, sum_squares: float | None) -> float:
        if sum_squares is None and (batch.grad_scale or batch.max_grad_norm):
            sum_squares = self.measure(batch)
        norm = 0.0
        for bucket in self._arrivals(with_weights=True):
            norm = batch.run(Operation.STEP, bucket.table, sum_squares)
            if not norm < float("inf"):
                break
            for part in bucket.parts:
                staging.start_copy(self._weights[part.parameter][part.elements], part.weight)
        return norm
