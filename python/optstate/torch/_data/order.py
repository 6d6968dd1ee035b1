"""Which samples each rank gets at each step. Saved positions refer to this order, so it must never change."""

import hashlib
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_SORTED_LENGTH = 1024  # up to here, a Feistel network would mix unevenly
_STEPS_AT_ONCE = 64  # NumPy's cost for each call outweighs that of one batch's indices

Words = NDArray[np.uint64]


def keys(*numbers: int) -> list[int]:
    """Eight unrelated 64-bit numbers that depend on these alone."""
    digest = hashlib.blake2b(repr(numbers).encode()).digest()
    return [int.from_bytes(digest[start : start + 8], "little") for start in range(0, 64, 8)]


def _mix(words: Words) -> Words:
    """SplitMix64's finalizer."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def shuffled(positions: Words, length: int, seed: int, epoch: int) -> Words:
    """The samples at these positions of a permutation of range(length). A long one is never built.

    A Feistel network permutes a square that is just larger; what lands outside the range goes through it again.
    """
    side, round_keys = np.uint64(math.isqrt(length) + 1), np.array(keys(seed, epoch), np.uint64)
    if length <= _SORTED_LENGTH:
        return np.argsort(_mix(np.arange(length, dtype=np.uint64) ^ round_keys[0]))[positions].astype(np.uint64)
    samples, outside = positions.copy(), np.arange(len(positions))
    while len(outside):
        left, right = np.divmod(samples[outside], side)
        for key in round_keys:
            left, right = right, (left + _mix(right ^ key) % side) % side
        samples[outside] = left * side + right
        outside = outside[samples[outside] >= np.uint64(length)]
    return samples


class Split(NamedTuple):
    """How an epoch is cut into steps, and a step into the ranks' batches."""

    length: int
    batch_size: int
    drop_last: bool
    rank: int
    ranks: int

    def steps(self) -> int:
        whole, rest = divmod(self.length, self.batch_size * self.ranks)
        return whole + (rest > 0 and not self.drop_last)

    def step_size(self, position: int) -> int:
        """How many samples the ranks take together at `position`; 0 at the epoch's end."""
        left, full = self.length - position, self.batch_size * self.ranks
        if self.drop_last:
            return full if left >= full else 0
        if full < left < full + self.ranks and self.batch_size > 1:
            return left - self.ranks  # leaves each rank a sample for the last step
        return min(left, full)

    def batches(self, position: int) -> Iterator[range]:
        """This rank's positions at each step from `position` on."""
        while size := self.step_size(position):
            each, extra = divmod(size, self.ranks)
            start = position + self.rank * each + min(self.rank, extra)
            yield range(start, start + each + (self.rank < extra))
            position += size


class Task(NamedTuple):
    """One batch to fetch."""

    indices: list[int]
    key: tuple[int, int, int]  # the seed, the epoch and the batch's position


def tasks(split: Split, shuffle: bool, seed: int, epoch: int, position: int) -> Iterator[Task]:
    remaining = split.batches(position)
    while batches := list(itertools.islice(remaining, _STEPS_AT_ONCE)):
        positions = np.concatenate([np.arange(batch.start, batch.stop, dtype=np.uint64) for batch in batches])
        indices = iter((shuffled(positions, split.length, seed, epoch) if shuffle else positions).tolist())
        for batch in batches:
            yield Task(list(itertools.islice(indices, len(batch))), (seed, epoch, batch.start))
