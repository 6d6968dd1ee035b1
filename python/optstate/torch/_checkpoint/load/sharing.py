"""Ranks that want the same bytes read a share each and pass it on, where a trial shows that to be faster.

It is faster where storage is the limit, as when many hosts read from one server. It is slower from the page cache over
a slow link. Nothing tells these apart beforehand, so the first bytes are loaded each way against the clock.
"""

import itertools
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from optstate import _native
from optstate.torch._checkpoint.load.reading import Reading
from optstate.torch._checkpoint.load.targets import Target, batches, padded_bytes, read_targets
from optstate.torch._checkpoint.load.team_read import Round, TeamRead, key_of, origin_of, run_team_reads
from optstate.torch._core import staging
from optstate.torch._core.ranks import Ranks, Team

T = TypeVar("T")
LEAST_BYTES = 64 << 20  # less is read before a trial could pay
SMALL_BYTES = 16 << 10  # a smaller tensor, such as a random state, is often a rank's own
SHARE_BYTES = 8 << 20  # what a rank reads in one round
ROUND_BYTES = 128 << 20  # the most that all ranks read in one round, which each has a buffer for
PROBE_BYTES = 1 << 20  # of each rank's share, to time the link alone
TRIAL_FRACTION = 1 / 64  # of the bytes, for each way


def _origin(handle: _native.State, targets: Sequence[Target]) -> float | None:
    return origin_of(handle, targets) if padded_bytes(targets) >= LEAST_BYTES else None


class _TriedRead(TeamRead):
    def __init__(self, handle: _native.State, team: Team, targets: Sequence[Target]) -> None:
        trial_bytes = int(padded_bytes(targets) * TRIAL_FRACTION)
        round_bytes = min(SHARE_BYTES * team.count, ROUND_BYTES, trial_bytes)
        super().__init__(handle, team, targets, staging.aligned(-(-round_bytes // team.count)))
        self._trial_rounds = trial_bytes // round_bytes
        self._rounds = self._cut(targets)

    def _cut(self, targets: Sequence[Target]) -> Iterator[Round]:
        shares = batches(targets, self._share_bytes)
        while taken := list(itertools.islice(shares, self._team.count)):
            self.filled.update((key_of(target), target.end) for share in taken for target in share)
            yield taken

    def _read_alone(self, shares: Round) -> None:
        with self._noting_failure():
            read_targets(self._handle, (target for share in shares for target in share))

    def _seconds(self, work: Callable[[T], object], items: Iterable[T]) -> float:
        """The slowest member's, so that all decide alike."""
        start = time.perf_counter()
        for item in items:
            work(item)
        staging.fence(self._devices).wait()
        return self._team.largest(time.perf_counter() - start)

    def _trial_seconds(self, read: Callable[[Round], None]) -> float:
        return self._seconds(read, itertools.islice(self._rounds, self._trial_rounds)) / self._trial_rounds

    def _link_seconds(self) -> float:
        """For one round. It spares the dearer trial where the link alone is slower than reading."""
        probe_bytes = min(PROBE_BYTES, self._share_bytes)
        probe = self._rows.view(-1)[: self._team.count * probe_bytes].view(-1, probe_bytes).zero_()
        return self._seconds(self._team.pass_around, [probe]) * self._share_bytes / probe_bytes

    def run(self) -> None:
        self._seconds(self._read_alone, itertools.islice(self._rounds, 1))  # pins memory and connects the members
        alone = self._trial_seconds(self._read_alone)
        if self._link_seconds() < alone:
            self._rows.zero_()  # its page faults are not the trial's
            if self._trial_seconds(self._read_together) < alone:
                self._seconds(self._read_together, self._rounds)


def _by_kind(reading: Reading) -> dict[Hashable, list[Target]]:
    kinds: dict[Hashable, list[Target]] = {}
    for each in reading.wanted:
        if isinstance(each, Target) and each.nbytes >= SMALL_BYTES and staging.has_streams(each.local):
            kinds.setdefault(each.kind, []).append(each)
    return kinds


def _have_common(sets: Sequence[Collection[Hashable]]) -> bool:
    return len({item for each in sets for item in each}) < sum(map(len, sets))


def hints_of(reading: Reading) -> set[int]:
    """Where the largest tensor of each kind lies. Ranks with none in common hold no replicas worth a collective."""
    return {hash(max(targets, key=lambda each: each.nbytes).place) for targets in _by_kind(reading).values()}


def read_shared(reading: Reading, ranks: Ranks, hints: Sequence[set[int]]) -> None:
    """Collective. Fills those of the reading's targets that are better shared, and leaves it the rest.

    What failed here is raised by the reading's next `read`.
    """
    if not _have_common(hints):
        return
    kinds: dict[Hashable, list[Target]] = {}
    reads: list[TeamRead] = []

    def offer() -> dict[Hashable, float]:
        reading.begin()
        kinds.update(_by_kind(reading))
        return {kind: origin for kind, targets in kinds.items() if (origin := _origin(reading.handle, targets))}

    def prepare() -> None:
        # In one order on all ranks, since a rank may be in several teams.
        for kind, origin in sorted(offers[ranks.rank].items(), key=repr):
            members = [rank for rank, theirs in enumerate(offers) if theirs.get(kind) == origin]
            if len(members) > 1:
                team = Team(ranks, members, kinds[kind][0].local.device)
                reads.append(_TriedRead(reading.handle, team, kinds[kind]))

    offers = ranks.agree(offer)
    if not _have_common([each.items() for each in offers]):
        return
    ranks.agree(prepare)
    run_team_reads(reading, reads)
