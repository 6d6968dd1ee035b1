"""Finds out which ranks hold the same piece, shares the writing among them, and checks that their copies agree."""

import functools
import hashlib
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from optstate import _native
from optstate._errors import MismatchError
from optstate._values import NewTensor, Piece
from optstate.torch._checkpoint.objects import listed
from optstate.torch._checkpoint.save.buffers import Buffer, Differing
from optstate.torch._checkpoint.save.rendezvous import CollectiveRendezvous, Rendezvous
from optstate.torch._core.ranks import Ranks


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
    holder: int
    holders: int
    team: int  # stands for the set of ranks that hold it


class _Assignment(NamedTuple):
    signature: bytes  # of every rank's layout, in order
    shares: list[_Share]


_last_assignment = _Assignment(b"", [])


def _digest(parts: Iterable[bytes], size: int = 16) -> bytes:
    return hashlib.blake2b(b"\0".join(parts), digest_size=size).digest()


@functools.lru_cache(maxsize=1)
def _hash_keys(keys: tuple[tuple[object, ...], ...]) -> bytes:
    return b"".join(_digest([repr(key).encode()], 8) for key in keys)


def _hashes(claims: list[Claim]) -> bytes:
    """Eight bytes for each claim's name and box."""
    return _hash_keys(tuple([claim[:2] for claim in claims]))


def layout_of(claims: list[Claim]) -> tuple[bytes, bytes]:
    """What each rank tells the others first: its layout now, and the one that its last assignment was made for."""
    return _digest([_hashes(claims)]), _last_assignment.signature


def _find_shares(claims: list[Claim], ranks: Ranks) -> list[_Share]:
    hashes = _hashes(claims)
    own = np.frombuffer(hashes, np.uint64)
    holder, holders, team = (np.zeros(len(own), np.uint64) for _ in range(3))
    for rank, theirs in enumerate(ranks.gather(hashes)):
        both = np.isin(own, np.frombuffer(theirs, np.uint64))
        holder[both] += np.uint64(rank < ranks.rank)
        holders[both] += np.uint64(1)
        team[both] ^= np.frombuffer(_digest([b"%d" % rank], 8), np.uint64)
    rows = zip(range(len(own)), holder.tolist(), holders.tolist(), team.tolist(), strict=True)
    return [_Share(*row) for row in rows if row[2] > 1]


def _hash_elements(claims: list[Claim]) -> list[int]:
    """One pass over their pieces, in which a tied weight is read once."""
    pieces = [piece for claim in claims if (piece := claim.held)]
    places = [
        (piece.address, piece.dtype, piece.extent, piece.strides, piece.flat, id(piece.stream)) for piece in pieces
    ]
    distinct = dict(zip(places, pieces, strict=True))
    hashes = dict(zip(distinct, _native.hash_pieces(list(distinct.values())), strict=True))
    return [hashes[place] for place in places]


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


class Replicas:
    def __init__(self, claims: list[Claim], layouts: list[tuple[bytes, bytes]], ranks: Ranks) -> None:
        """Tells each piece who holds it. Collective, unless every rank's layout is as it was at the last save."""
        global _last_assignment
        signature = _digest(layout for layout, _ in layouts)
        # Two groups can have equal layouts and number this process differently, hence the rank.
        if any(assigned != signature + b"%d" % rank for rank, (_, assigned) in enumerate(layouts)):
            _last_assignment = _Assignment(signature + b"%d" % ranks.rank, _find_shares(claims, ranks))
        self._ranks = ranks
        self._shared = [(share.team, claims[share.claim]) for share in _last_assignment.shares]
        self._lazy: list[tuple[int, Claim]] = []
        self._lazy_marks = _Marks()
        for share in _last_assignment.shares:
            claim = claims[share.claim]
            if claim.tensor and claim.tensor.pieces:
                claim.tensor.shares[claim.piece] = (share.holder, share.holders)

    def differing_buffers(self) -> list[Differing]:
        """Collective."""
        teams: dict[int, list[Claim]] = {}
        for team, claim in sorted((each for each in self._shared if each[1].buffer), key=lambda each: each[1].key):
            teams.setdefault(team, []).append(claim)

        def hash_team(claims: list[Claim]) -> bytes:
            hashes = iter(_hash_elements(claims))
            return np.array([next(hashes) if claim.held else 0 for claim in claims], np.uint64).tobytes()

        offers = self._ranks.agree(lambda: {team: hash_team(claims) for team, claims in teams.items()})
        found = []
        for team, claims in teams.items():
            holders = [rank for rank, offer in enumerate(offers) if team in offer]
            if len({len(offers[rank][team]) for rank in holders}) > 1:
                continue  # a name is a buffer on some ranks alone, which compare() reports
            hashes = np.array([np.frombuffer(offers[rank][team], np.uint64) for rank in holders])
            for claim, differs in zip(claims, (hashes != hashes[0]).any(0), strict=True):
                if differs and claim.buffer and claim.tensor and claim.held:
                    found.append(Differing(claim.name, claim.buffer, claim.tensor, holders))
        return found

    def compare(self, leaves_lazy: bool, meanwhile: Callable[[], None]) -> None:
        """Collective. With `leaves_lazy`, lazy tensors are only sampled. `meanwhile` shares the exchange."""
        marks = _Marks()

        def offer() -> dict[str, str]:
            meanwhile()
            now = []
            for team, claim in self._shared:
                piece = None if claim.buffer else claim.held
                if piece is None:
                    marks.add(team, claim, (claim.facts, claim.buffer is None))
                elif leaves_lazy and claim.tensor and claim.tensor.lazy:
                    marks.add(team, claim, (claim.facts, zlib.crc32(_native.sample(piece))))
                    self._lazy.append((team, claim))
                else:
                    now.append((team, claim))
            for (team, claim), found in zip(now, _hash_elements([claim for _, claim in now]), strict=True):
                marks.add(team, claim, (claim.facts, found))
            return marks.digests()

        if teams := _split_teams(self._ranks.agree(offer)):
            raise marks.blame(teams, CollectiveRendezvous(self._ranks))

    def hash_lazy(self) -> None:
        """While the lazy tensors are still borrowed."""
        for (team, claim), found in zip(self._lazy, _hash_elements([claim for _, claim in self._lazy]), strict=True):
            self._lazy_marks.add(team, claim, found)

    def compare_lazy(self, rendezvous: Rendezvous, write: Callable[[], None]) -> None:
        """Collective. `write` calls hash_lazy."""

        def offer() -> dict[str, str]:
            write()
            return self._lazy_marks.digests()

        if teams := rendezvous.decide(offer, _split_teams):
            raise self._lazy_marks.blame(teams, rendezvous)
