"""Steps parameters that are on a device: while one bucket is updated, the next come down and the last goes up.

The caller's thread queues the copies, and a thread of its own runs the updates, so that neither waits for the other.
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch

from optstate._native import optim
from optstate.torch._core import staging
from optstate.torch._optim.native import STEPPABLE_DTYPES, Batch, Operation

MOST_BUCKET_BYTES = 32 << 20
LEAST_BUCKET_BYTES = 2 << 20  # it must hold a block of fp32 weights and gradients
BUCKETS = 12  # at least, within those bounds: the first comes down and the last goes up with nothing beside them
AHEAD = 2  # buckets on their way down
BUFFERS = AHEAD + 2  # and the one that is updated, and the one on its way up


class Remote(NamedTuple):
    """A parameter's local tensors, of any strides."""

    weight: torch.Tensor
    grad: torch.Tensor
    begin: int  # of the range that this rank steps


class Work(NamedTuple):
    table: optim.Table
    elems: Sequence[int]  # of each row
    remote: Mapping[int, Remote]  # by row; the other rows are in CPU memory, and stay there


_Part = tuple[int, int, int]  # a row, and the start and stop of some of its elements


class _Buffer:
    def __init__(self, size: int, devices: set[torch.device]) -> None:
        whole = staging.host_buffer([size], torch.uint8, devices)
        self._views = {dtype: whole.view(dtype) for dtype in STEPPABLE_DTYPES}
        self._address, self._used = whole.data_ptr(), 0
        self.in_use = staging.Fence()  # behind its last copies

    def clear(self) -> None:
        self.in_use.wait()
        self._used = 0

    def take(self, local: torch.Tensor, begin: int, elems: int, copies: list[staging.Copy]) -> int:
        """Makes room for some elements of `local`, adds their copy, and returns their address."""
        offset, size = self._used, local.element_size()
        self._used += staging.aligned(elems * size)
        copies.append(staging.Copy(local, self._views[local.dtype][offset // size : offset // size + elems], begin))
        return self._address + offset


class _Bucket(NamedTuple):
    table: optim.Table
    buffer: _Buffer
    weights: list[staging.Copy]


def _cut(work: Work, rows: Iterable[int], with_weights: bool, bucket_bytes: int) -> Iterator[list[_Part]]:
    """An empty row has a part too, for its step count."""
    parts: list[_Part] = []
    room = bucket_bytes
    for row in rows:
        start, elems, remote = 0, work.elems[row], work.remote.get(row)
        width = remote.grad.element_size() + with_weights * remote.weight.element_size() if remote else 0
        while width and (needed := staging.aligned(elems - start) * width) > room:
            if fitting := room // width // optim.BLOCK_ELEMS * optim.BLOCK_ELEMS:
                parts.append((row, start, start + fitting))
                start += fitting
            yield parts
            parts, room = [], bucket_bytes
        parts.append((row, start, elems))
        room -= needed if width else 0
    yield parts


class Pipeline:
    """It keeps its pinned buffers from step to step."""

    def __init__(self) -> None:
        self._buffers: list[_Buffer] = []
        self._bucket_bytes = 0
        self._devices: set[torch.device] = set()
        self.has_updated = False  # in the last step, even if it failed

    def measure(self, work: Work, batch: Batch) -> float:
        sum_squares = 0.0

        def add(table: optim.Table) -> None:
            nonlocal sum_squares
            sum_squares = batch.run(Operation.MEASURE, table, sum_squares)

        self._size_buffers(work)
        self._stream(work, range(len(work.elems)), add, with_weights=False)
        return sum_squares

    def step(self, work: Work, batch: Batch, sum_squares: float | None, in_turn: bool) -> float:
        """The weights may still be on their way when it returns: the current streams wait for them, not the host."""
        self.has_updated = False
        if sum_squares is None:
            sum_squares = self.measure(work, batch) if batch.grad_scale or batch.max_grad_norm else 0.0

        def update(table: optim.Table) -> None:
            batch.run(Operation.STEP, table, sum_squares)
            self.has_updated = True

        if math.isfinite(sum_squares):
            self._size_buffers(work)
            every = range(len(work.elems))
            for rows in ([row] for row in every) if in_turn else [every]:
                self._stream(work, rows, update, with_weights=True)
        return math.sqrt(sum_squares)

    def _size_buffers(self, work: Work) -> None:
        """To a power of two, which PyTorch's pinned memory comes in. They never shrink, as pinning is slow."""
        total = sum(
            work.elems[row] * (each.weight.element_size() + each.grad.element_size())
            for row, each in work.remote.items()
        )
        size = min(max(1 << (total // BUCKETS).bit_length() >> 1, LEAST_BUCKET_BYTES), MOST_BUCKET_BYTES)
        devices = {each.weight.device for each in work.remote.values()}
        if size > self._bucket_bytes or not devices <= self._devices:
            self._wait()
            self._buffers, self._bucket_bytes = [], max(size, self._bucket_bytes)
        self._devices |= devices

    def _wait(self) -> None:
        for buffer in self._buffers:
            buffer.in_use.wait()

    def _fetch(self, work: Work, turn: int, parts: list[_Part], with_weights: bool, ready: staging.Fence) -> _Bucket:
        if turn % BUFFERS == len(self._buffers):
            self._buffers.append(_Buffer(self._bucket_bytes, self._devices))
        buffer = self._buffers[turn % BUFFERS]
        buffer.clear()
        weights: list[staging.Copy] = []
        grads: list[staging.Copy] = []
        placed = []
        for row, start, stop in parts:
            weight = grad = 0
            if start < stop and (remote := work.remote.get(row)):
                grad = buffer.take(remote.grad, remote.begin + start, stop - start, grads)
                if with_weights:  # for a 16-bit weight too, which may have been changed from outside
                    weight = buffer.take(remote.weight, remote.begin + start, stop - start, weights)
            placed.append((row, start, stop, weight, grad))
        buffer.in_use = staging.download(grads + weights, ready)
        return _Bucket(optim.cut_table(work.table, placed), buffer, weights)

    def _stream(self, work: Work, rows: Iterable[int], run: Callable[[optim.Table], None], with_weights: bool) -> None:
        ready = staging.fence(self._devices)
        cuts = enumerate(_cut(work, rows, with_weights, self._bucket_bytes))
        buckets = (self._fetch(work, turn, parts, with_weights, ready) for turn, parts in cuts)

        def run_after(earlier: Future[None] | None, table: optim.Table) -> None:
            if earlier:
                earlier.result()  # nothing is updated after a failure
            run(table)

        def send(bucket: _Bucket, running: Future[None]) -> None:
            running.result()
            bucket.buffer.in_use = staging.upload(bucket.weights, ready)

        try:
            with ThreadPoolExecutor(1, "optstate-update") as updater:
                coming, last = deque(itertools.islice(buckets, AHEAD)), None
                while coming:
                    bucket = coming.popleft()
                    bucket.buffer.in_use.wait()
                    running = updater.submit(run_after, last and last[1], bucket.table)
                    if last:
                        send(*last)
                    last = bucket, running
                    coming.extend(itertools.islice(buckets, 1))
                assert last
                send(*last)
        except BaseException:
            self._wait()
            raise
        for buffer in self._buffers:
            buffer.in_use.order_current_streams()
