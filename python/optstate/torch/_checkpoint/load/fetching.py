"""Ranks that load from a bucket fetch each byte once between them, in long ranges, and pass it on.

A rank's own rows or columns of a tensor may lie in short ranges, each of which would be a request, or between the bytes
of the others. So a team deals out whole stretches of tensors: a member reads every member's part of its stretch. Ranks
that want the same parts have the same *form*.
"""

import itertools
import pickle
import zlib
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch

from optstate import _native
from optstate.torch._checkpoint.load.reading import Reading
from optstate.torch._checkpoint.load.targets import Target, padded_bytes
from optstate.torch._checkpoint.load.team_read import TeamRead, dry_requests, key_of, origin_of, run_team_reads
from optstate.torch._core import staging
from optstate.torch._core.placement import box_place
from optstate.torch._core.ranks import Ranks, Team

LEAST_BYTES = 1 << 20  # of a team's tensors; less is not worth its messages
SMALL_BYTES = 16 << 10  # a smaller tensor, such as a random state, is often a rank's own
MOST_FORMS = 8  # in a team, since every member receives the parts of all
SLAB_BYTES = 3 << 20  # of all forms together; a tensor is dealt out in these
SHARE_BYTES = 64 << 20
ROUND_BYTES = 256 << 20  # of all shares, which each member has a buffer for
LEAST_REQUEST_BYTES = 4 << 20  # on average, for a rank to read as well alone


class _Offer(NamedTuple):
    """Of one kind of a rank's targets."""

    tensors: float  # a digest of the stored tensors, in order
    form: float  # and of the parts wanted
    bytes: int
    is_wasteful: bool


def _stored_elems(target: Target) -> int:
    return torch.Size(target.place.shape).numel()


def _offer(handle: _native.State, targets: Sequence[Target]) -> _Offer | None:
    wholes = [
        each._replace(place=box_place(each.place.shape), begin=0, end=_stored_elems(each), skipped=None)
        for each in targets
    ]
    tensors, form = origin_of(handle, wholes), origin_of(handle, targets)
    if tensors is None or form is None:
        return None
    requests, fetched = handle.estimate(dry_requests(targets))
    wanted = sum(target.nbytes for target in targets)
    return _Offer(tensors, form, wanted, fetched > 1.03 * wanted or requests > 1 + fetched / LEAST_REQUEST_BYTES)


def _members(offers: Sequence[_Offer | None], rank: int) -> tuple[int, ...]:
    """Of the rank's team: those with its form or, if any rank is wasteful alone, with one of the neighbouring forms."""
    own = offers[rank]
    alike = {other: each for other, each in enumerate(offers) if own and each and each.tensors == own.tensors}
    forms = list(dict.fromkeys(each.form for each in alike.values()))
    size = MOST_FORMS if any(each.is_wasteful for each in alike.values()) else 1
    first = forms.index(own.form) // size * size if own else 0
    return tuple(other for other, each in alike.items() if each.form in forms[first : first + size])


def _exchange(team: Team, data: bytes, most_bytes: int) -> list[bytes]:
    rows = torch.zeros((team.count, most_bytes), dtype=torch.uint8, device=team.device)
    rows[team.position, : len(data)] = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    team.pass_around(rows)
    return [row.numpy().tobytes() for row in rows.cpu()]


def _all_forms(team: Team, targets: Sequence[Target], forms: Sequence[Hashable]) -> list[Sequence[Target]]:
    """The targets of each form, in one order on all members. `forms` has each member's."""
    own = forms[team.position]
    if len(set(forms)) == 1:
        return [targets]
    parts = [(each.local.shape, each.local.dtype, each.place, each.begin, each.end, each.skipped) for each in targets]
    data = zlib.compress(pickle.dumps(parts), 1)
    told = dict(zip(forms, _exchange(team, data, int(team.largest(len(data)))), strict=True))

    def theirs(packed: bytes) -> Iterator[Target]:
        listed = pickle.loads(zlib.decompressobj().decompress(packed))
        for mine, (shape, dtype, place, begin, end, skipped) in zip(targets, listed, strict=True):
            yield Target(mine.address, torch.empty(shape, dtype=dtype, device="meta"), place, begin, end, None, skipped)

    return [targets if form == own else list(theirs(packed)) for form, packed in told.items()]


def _slab(target: Target, index: int, count: int) -> Target:
    elems = target.end - target.begin
    return target._replace(begin=target.begin + elems * index // count, end=target.begin + elems * (index + 1) // count)


def _slabs(forms: Sequence[Sequence[Target]], most_bytes: int) -> Iterator[list[Target]]:
    """The same fraction of each form's part of a tensor, which for columns is the same rows."""
    for parts in zip(*forms, strict=True):
        count = max(-(-sum(part.nbytes for part in parts) // most_bytes), 1)
        for index in range(count):
            yield [slab for part in parts if (slab := _slab(part, index, count)).nbytes]


class _TeamFetch(TeamRead):
    def __init__(self, handle: _native.State, team: Team, own: Sequence[Target], forms: Sequence[Sequence[Target]]):
        largest = min(SHARE_BYTES, ROUND_BYTES // team.count)
        slabs = list(_slabs(forms, min(SLAB_BYTES, largest)))
        sizes = [padded_bytes(slab) for slab in slabs]
        count = -(-sum(sizes) // (largest * team.count)) * team.count
        self._shares: list[list[Target]] = [[] for _ in range(count)]
        total = sum(sizes)
        for slab, start in zip(slabs, itertools.accumulate(sizes, initial=0), strict=False):
            self._shares[min(start * count // total, count - 1)] += slab
        super().__init__(handle, team, own, max(map(padded_bytes, self._shares)))
        self.filled = {key_of(target): target.end for target in own}

    def run(self) -> None:
        for first in range(0, len(self._shares), self._team.count):
            self._read_together(self._shares[first : first + self._team.count])
        staging.fence(self._devices).wait()
        del self._rows


def _by_kind(reading: Reading) -> dict[Hashable, list[Target]]:
    kinds: dict[Hashable, list[Target]] = {}
    for each in reading.wanted:
        if isinstance(each, Target) and staging.has_streams(each.local):
            is_small = _stored_elems(each) * each.local.element_size() < SMALL_BYTES
            kinds.setdefault((each.kind, is_small), []).append(each)
    return kinds


def fetch_shared(reading: Reading, ranks: Ranks) -> None:
    """Collective. Fills those of the reading's targets that are better fetched together, and leaves it the rest."""
    if ranks.count == 1:
        return
    kinds: dict[Hashable, list[Target]] = {}

    def offer() -> dict[Hashable, _Offer | None]:
        reading.begin()
        kinds.update(_by_kind(reading))
        return {kind: _offer(reading.handle, targets) for kind, targets in kinds.items()}

    offers = ranks.agree(offer)
    # Kinds with one team are fetched together, since their tensors may lie between each other.
    kinds_of_teams: dict[tuple[int, ...], list[Hashable]] = {}
    for kind in sorted(kinds, key=repr):
        kinds_of_teams.setdefault(_members([each.get(kind) for each in offers], ranks.rank), []).append(kind)
    plans = []
    # In one order on all ranks, since a rank may be in several teams.
    for members, chosen in sorted(kinds_of_teams.items()):
        forms = [tuple(offers[member][kind] for kind in chosen) for member in members]
        if len(members) > 1 and sum(each.bytes for form in forms for each in form if each) >= LEAST_BYTES:
            own = [target for kind in chosen for target in kinds[kind]]
            team = Team(ranks, members, own[0].local.device)
            plans.append((team, own, _all_forms(team, own, forms)))
    reads: list[TeamRead] = []
    ranks.agree(lambda: reads.extend(_TeamFetch(reading.handle, *plan) for plan in plans))
    run_team_reads(reading, reads)
