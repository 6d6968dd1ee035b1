"""Finds out which ranks hold the same piece, shares the writing among them, and checks that their copies agree."""

import base64
import collections
import functools
import hashlib
import itertools
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, cast

import numpy as np

from optstate import _native
from optstate._errors import MismatchError
from optstate._values import NewTensor, Piece
from optstate.torch._checkpoint.objects import listed
from optstate.torch._checkpoint.save.buffers import Buffer, Differing
from optstate.torch._checkpoint.save.checksums import Checksums
from optstate.torch._checkpoint.save.downloads import OnDevice
from optstate.torch._checkpoint.save.rendezvous import Rendezvous
from optstate.torch._core.ranks import Ranks
from optstate.torch._core.staging import Fence


class Claim(NamedTuple):
    """A value or a piece of this rank's. Ranks that claim the same name and box must agree on it."""

    name: str
    box: object  # None for what is unmarked
    facts: object  # a value's text, or a tensor's dtype and shape
    tensor: NewTensor | None = None
    piece: int = 0
    buffer: Buffer | None = None  # if its elements may differ

    @property
    def held(self) -> Piece | None:
        return self.tensor.pieces[self.piece] if self.tensor and self.tensor.pieces else None

    @property
    def key(self) -> tuple[str, str]:
        return self.name, str(self.box)


class _Share(NamedTuple):
    claim: int
    team: int  # stands for the ranks that hold it
    is_mixed: bool  # some have it on a device, and some do not


class _Plan(NamedTuple):
    signature: str  # of every rank's claims, in order, and of this rank's number
    shares: list[_Share]
    teams: dict[int, list[int]]


_plans: collections.deque[_Plan] = collections.deque(maxlen=2)


def _digest(parts: Iterable[bytes], size: int = 16) -> bytes:
    return hashlib.blake2b(b"\0".join(parts), digest_size=size).digest()


@functools.lru_cache(maxsize=2)
def _hash_keys(keys: tuple[tuple[object, ...], ...]) -> "np.ndarray[Any, Any]":
    return np.frombuffer(b"".join(_digest([repr(key).encode()], 8) for key in keys), np.uint64)


def _hashes(claims: list[Claim]) -> "np.ndarray[Any, Any]":
    """A number for each claim's name and box, which is odd if its piece is on a device."""
    on_device = [(piece := claim.held) is not None and type(piece.owner) is OnDevice for claim in claims]
    keys = _hash_keys(tuple([claim[:2] for claim in claims]))
    return np.asarray(keys << np.uint64(1) | np.array(on_device, np.uint64))


def _packed(numbers: "np.ndarray[Any, Any]") -> str:
    return base64.b64encode(numbers.astype(np.uint64).tobytes()).decode()


def _unpacked(text: str) -> "np.ndarray[Any, Any]":
    return np.frombuffer(base64.b64decode(text), np.uint64)


def summary_of(claims: list[Claim], ranks: Ranks) -> tuple[str, list[str]]:
    """What each rank tells the others first: a digest of its claims, and the plans that it has kept."""
    if ranks.count == 1:
        return "", []
    return _digest([_hashes(claims).tobytes()]).hex(), [plan.signature for plan in tuple(_plans)]


def find_plan(summaries: list[tuple[str, list[str]]]) -> tuple[str, bool]:
    """The signature of the plan for these claims, and whether every rank has kept that plan."""
    signature = _digest(claims.encode() for claims, _ in summaries).hex()
    # Two groups can have equal claims and number this process differently, hence the rank.
    return signature, all(f"{signature} {rank}" in kept for rank, (_, kept) in enumerate(summaries))


class _Team(NamedTuple):
    """An earlier team and more ranks. Copying the list for each that joins would take the square of their number."""

    earlier: "_Team | None"
    joined: list[int]
    size: int

    def packed(self) -> str:
        """The steps between its ranks repeat, so this is short."""
        ranks, team = [], cast("_Team | None", self)
        while team:
            ranks += team.joined
            team = team.earlier
        return base64.b64encode(zlib.compress(np.diff(sorted(ranks), prepend=0).astype(np.int64).tobytes())).decode()


def _ranks_in(packed: str) -> list[int]:
    return cast(list[int], np.frombuffer(zlib.decompress(base64.b64decode(packed)), np.int64).cumsum().tolist())


def _find_teams(offers: list[str]) -> list[dict[str, Any]]:
    """Takes each rank's hashes. Tells each which of them others have too, the team of each, and those teams' ranks."""
    alike: dict[str, list[int]] = {}
    for rank, offer in enumerate(offers):
        alike.setdefault(offer, []).append(rank)
    offered = [_unpacked(offer) for offer in alike]
    keys, indices = np.unique(np.concatenate(offered) >> np.uint64(1), return_inverse=True)
    positions = np.split(indices, np.cumsum([len(hashes) for hashes in offered])[:-1])
    team, places = np.zeros(len(keys), np.int64), np.zeros(len(keys), np.uint64)
    teams = [_Team(None, [], 0)]
    for hashes, at, ranks in zip(offered, positions, alike.values(), strict=True):
        places[at] |= np.uint64(1) << (hashes & np.uint64(1))
        joined, numbers = np.unique(team[at], return_inverse=True)
        team[at] = len(teams) + numbers
        teams += [_Team(teams[old], ranks, teams[old].size + len(ranks)) for old in joined.tolist()]
    shared = np.array([each.size for each in teams])[team] > 1
    packed = {number: teams[number].packed() for number in np.unique(team[shared]).tolist()}
    verdicts = {}
    for offer, at in zip(alike, positions, strict=True):
        own = at[numbers := np.flatnonzero(shared[at])]
        columns = np.stack([numbers, team[own], places[own] == 3])
        verdicts[offer] = {
            "shares": _packed(columns),
            "ranks": [(each, packed[each]) for each in set(team[own].tolist())],
        }
    return [verdicts[offer] for offer in offers]


def _find_shares(claims: list[Claim], rendezvous: Rendezvous, signature: str) -> _Plan:
    found = rendezvous.deal(lambda: _packed(_hashes(claims)), _find_teams)
    numbers, teams, mixed = _unpacked(found["shares"]).reshape(3, -1).tolist()
    shares = list(map(_Share, numbers, teams, map(bool, mixed)))
    return _Plan(signature, shares, {team: _ranks_in(packed) for team, packed in found["ranks"]})


def _differing_columns(offers: list[dict[str, list[str]]]) -> dict[str, list[int]]:
    """Takes each rank's marks of its buffers, by team."""
    rows: dict[str, list[list[str]]] = {}
    for offer in offers:
        for team, marks in offer.items():
            rows.setdefault(team, []).append(marks)
    # A name that is a buffer on some ranks alone is left for compare() to report.
    even = {team: marks for team, marks in rows.items() if len(set(map(len, marks))) == 1}
    return {
        team: [i for i, column in enumerate(zip(*marks, strict=True)) if len(set(column)) > 1]
        for team, marks in even.items()
    }


class _Marks:
    """What this rank's copies look like, by the team that holds each."""

    def __init__(self) -> None:
        self._by_team: dict[str, dict[tuple[str, str], str]] = {}

    def add(self, team: int, claim: Claim, mark: object) -> None:
        self._by_team.setdefault(str(team), {})[claim.key] = str(mark)

    def digests(self) -> dict[str, str]:
        return {
            team: _digest(marks[key].encode() for key in sorted(marks)).hex() for team, marks in self._by_team.items()
        }

    def blame(self, teams: list[str], rendezvous: Rendezvous) -> MismatchError:
        """Collective. `teams` are those whose digests differ."""

        def offer() -> list[tuple[str, str, str]]:
            marks = (item for team in teams for item in self._by_team.get(team, {}).items())
            return [(*key, _digest([mark.encode()], 8).hex()) for key, mark in marks]

        return MismatchError(
            f"these entries should be replicas, but differ between ranks:{rendezvous.decide(offer, list_differing)}\n"
            "Declare a part of a larger tensor with ost.mark_shard, and wrap what each rank keeps for itself in "
            "ost.PerRank. Otherwise the ranks have diverged. Nothing was saved."
        )


def _split_teams(digests: list[dict[str, str]]) -> list[str]:
    first: dict[str, str] = {}
    return list({team for each in digests for team, digest in each.items() if first.setdefault(team, digest) != digest})


def list_differing(offers: list[Any]) -> str:
    """Takes each rank's names, boxes and marks. Empty if all agree."""
    seen: dict[tuple[str, str], tuple[int, str]] = {}
    differing: dict[str, str] = {}
    for rank, marks in enumerate(offers):
        for name, box, mark in marks:
            first_rank, first_mark = seen.setdefault((name, box), (rank, mark))
            if mark != first_mark:
                differing.setdefault(name, f"{name} (ranks {first_rank} and {rank})")
    return listed(list(differing.values()))


class _Replica(NamedTuple):
    team: int
    claim: Claim
    piece: Piece  # as it was before this rank's share took its place
    is_mixed: bool


def _start_checksums(replicas: Iterable[_Replica], after: Fence) -> Checksums:
    return Checksums([(replica.piece, replica.is_mixed) for replica in replicas], after)


class Replicas:
    """The marks that it has taken since the last `compare` go into the next."""

    def __init__(
        self, claims: list[Claim], found: tuple[str, bool], rendezvous: Rendezvous, rank: int, leaves_lazy: bool
    ) -> None:
        """Tells each piece who holds it. Collective, unless every rank has kept the plan that was `found`."""
        signature, is_kept = f"{found[0]} {rank}", found[1]
        plan = next((plan for plan in tuple(_plans) if plan.signature == signature), None)
        if plan is None or not is_kept:
            _plans.append(plan := _find_shares(claims, rendezvous, signature))
        self._teams = plan.teams
        self._marks = _Marks()
        self._buffers: list[_Replica] = []
        self._eager: list[_Replica] = []
        self._lazy: list[_Replica] = []
        holding = {team: (ranks.index(rank), len(ranks)) for team, ranks in plan.teams.items() if rank in ranks}
        for number, team, is_mixed in plan.shares:
            claim = claims[number]
            if claim.tensor and (piece := claim.held):
                claim.tensor.shares[claim.piece] = holding[team]
                unbuffered = self._lazy if leaves_lazy and claim.tensor.lazy else self._eager
                (self._buffers if claim.buffer else unbuffered).append(_Replica(team, claim, piece, is_mixed))
            if claim.buffer or not claim.held:
                self._marks.add(team, claim, (claim.facts, claim.buffer is None))

    def differing_buffers(self, rendezvous: Rendezvous, after: Fence) -> list[Differing]:
        """Collective."""
        teams: dict[str, list[_Replica]] = {}
        for buffer in sorted(self._buffers, key=lambda buffer: buffer.claim.key):
            teams.setdefault(str(buffer.team), []).append(buffer)

        def offer() -> dict[str, list[str]]:
            marks = iter(_start_checksums(itertools.chain(*teams.values()), after).result())
            return {team: [next(marks) for _ in buffers] for team, buffers in teams.items()}

        columns = rendezvous.decide(offer, _differing_columns)
        differing = (buffers[i] for team, buffers in teams.items() for i in columns.get(team, ()))
        return [
            Differing(claim.name, claim.buffer, claim.tensor, self._teams[team])
            for team, claim, _, _ in differing
            if claim.buffer and claim.tensor
        ]

    def start_checksums(self, after: Fence) -> Fence:
        """On the devices. The fence is behind them."""
        self._eager_sums, self._lazy_sums = _start_checksums(self._eager, after), _start_checksums(self._lazy, after)
        return self._eager_sums.fence | self._lazy_sums.fence

    def _mark(self, replicas: list[_Replica], checksums: Checksums) -> None:
        for replica, checksum in zip(replicas, checksums.result() if replicas else (), strict=True):
            self._marks.add(replica.team, replica.claim, (replica.claim.facts, checksum))
        replicas.clear()

    def mark_eager(self) -> None:
        self._mark(self._eager, self._eager_sums)

    def mark_lazy(self) -> None:
        self._mark(self._lazy, self._lazy_sums)

    def sample_lazy(self) -> None:
        """It is enough to show, at the call, a shard that was not marked. A device is not waited for."""
        for team, claim, piece, is_mixed in self._lazy:
            is_on_host = not (is_mixed or isinstance(piece.owner, OnDevice))
            self._marks.add(team, claim, (claim.facts, is_on_host and zlib.crc32(_native.sample(piece))))

    def compare(self, rendezvous: Rendezvous, work: Callable[[], object]) -> None:
        """Collective. `work` shares the exchange, and may take marks."""

        def offer() -> dict[str, str]:
            work()
            return self._marks.digests()

        if teams := rendezvous.decide(offer, _split_teams):
            raise self._marks.blame(teams, rendezvous)
        self._marks = _Marks()
