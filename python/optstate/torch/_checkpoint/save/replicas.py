"""Finds out which ranks hold the same piece, shares the writing among them, and checks that their copies agree."""

import functools
import hashlib
import zlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from optstate import _native
from optstate._errors import MismatchError
from optstate._values import NewTensor
from optstate.torch._checkpoint.objects import listed
from optstate.torch._core.ranks import Ranks


class Claim(NamedTuple):
    """A value or a piece of this rank's. Ranks that claim the same name and box must agree on it."""

    name: str
    box: object  # None for what is unmarked
    facts: object  # a value's text, or a tensor's dtype and shape
    tensor: NewTensor | None = None
    piece: int = 0
    first_wins: bool = False  # a buffer: its elements are not compared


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


class Replicas:
    def __init__(self, claims: list[Claim], layouts: list[tuple[bytes, bytes]], ranks: Ranks) -> None:
        """Collective, unless every rank's layout is as it was at the last save."""
        global _last_assignment
        signature = _digest(layout for layout, _ in layouts)
        # Two groups can have equal layouts and number this process differently, hence the rank.
        if any(assigned != signature + b"%d" % rank for rank, (_, assigned) in enumerate(layouts)):
            _last_assignment = _Assignment(signature + b"%d" % ranks.rank, _find_shares(claims, ranks))
        self._claims = claims
        self._shares = _last_assignment.shares
        self._ranks = ranks
        self._fingerprints: dict[int, dict[tuple[str, str], bytes]] = {}

    def share_out(self) -> dict[int, bytes]:
        """Tells each piece who holds it. Returns a digest of this rank's copies for each team that it is in."""
        for share in self._shares:
            name, box, facts, tensor, piece, first_wins = self._claims[share.claim]
            mark = str(facts).encode()
            if tensor is not None and tensor.pieces:
                if not first_wins:
                    tensor.shares[piece] = (share.holder, share.holders)
                    mark += b"%x" % zlib.crc32(_native.sample(tensor.pieces[piece]))
                elif share.holder > 0:
                    tensor.pieces.clear()
            self._fingerprints.setdefault(share.team, {})[name, str(box)] = mark
        return {team: _digest(marks[key] for key in sorted(marks)) for team, marks in self._fingerprints.items()}

    def compare(self, digests: list[dict[int, bytes]]) -> None:
        """Takes what share_out gave on every rank."""
        first: dict[int, bytes] = {}
        split = {team for each in digests for team, digest in each.items() if first.setdefault(team, digest) != digest}
        if not split:
            return
        own = {key: _digest([mark]) for team in split for key, mark in self._fingerprints.get(team, {}).items()}
        seen: dict[tuple[str, str], tuple[int, bytes]] = {}
        differing: dict[str, str] = {}
        for rank, marks in enumerate(self._ranks.gather(own)):
            for key, mark in marks.items():
                first_rank, first_mark = seen.setdefault(key, (rank, mark))
                if mark != first_mark:
                    differing.setdefault(key[0], f"{key[0]} (ranks {first_rank} and {rank})")
        raise MismatchError(
            f"these entries should be replicas, but differ between ranks:{listed(list(differing.values()))}\n"
            "Declare a part of a larger tensor with ost.mark_shard, and wrap what each rank keeps for itself in "
            "ost.PerRank. Otherwise the ranks have diverged. Nothing was saved."
        )
