"""The members of a team each read a share of a round's targets, and pass it on to the others."""

import array
import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch

from optstate import _native
from optstate.torch._checkpoint.load.reading import Reading
from optstate.torch._checkpoint.load.targets import Request, Slots, Target, laid_out, requests_into
from optstate.torch._core import staging
from optstate.torch._core.placement import Span, span_pieces
from optstate.torch._core.ranks import Team, digest

Round = list[list[Target]]  # a share for each member


def key_of(target: Target) -> tuple[int, int]:
    return target.address, id(target.local)


def dry_requests(targets: Sequence[Target]) -> list[Request]:
    """For questions about the targets that read nothing."""
    unused = torch.empty(1, device="cpu")
    return [
        (address, piece)
        for address, local, place, begin, end, _, skipped in targets
        for piece in span_pieces(Span((skipped or 0) + begin, (skipped or 0) + end, local.dtype, unused), place)
    ]


def origin_of(handle: _native.State, targets: Sequence[Target]) -> float | None:
    """Equal on ranks whose targets take the same stored bytes in the same order, whatever they call them."""
    ids = handle.identify(dry_requests(targets))
    return digest(array.array("Q", ids + [target.nbytes for target in targets]).tobytes()) if all(ids) else None


class TeamRead:
    """A rank that fails goes on passing its buffers, so that the others do not wait for it.

    A target on the meta device is another member's alone.
    """

    def __init__(self, handle: _native.State, team: Team, targets: Sequence[Target], share_bytes: int) -> None:
        self._handle, self._team, self._share_bytes = handle, team, share_bytes
        self._devices = {team.device, *(target.local.device for target in targets)}
        self._slots = Slots(share_bytes, team.device)
        shape = (team.count, share_bytes)
        if team.device.type == "cpu":
            self._rows = staging.host_buffer(shape, torch.uint8, self._devices)
        else:
            self._rows = torch.empty(shape, dtype=torch.uint8, device=team.device)
        self.filled: dict[tuple[int, int], int] = {}  # the end of what is done of each target, by its key
        self.failure: Exception | None = None

    def run(self) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure = self.failure or error

    def _read_share(self, share: Sequence[Target]) -> None:
        row = self._rows[self._team.position]
        slot = row if row.is_cpu else self._slots.take()
        self._handle.read(requests_into(share, laid_out(share, slot)))
        if slot is not row:
            staging.start_copy(row, slot)
            self._slots.give_back(slot, staging.fence([row.device]))

    def _deal_out(self, shares: Round) -> None:
        copies = [
            copy
            for share, row in zip(shares, self._rows, strict=False)
            for target, copy in zip(share, laid_out(share, row), strict=True)
            if not target.local.is_meta
        ]
        if self._rows.is_cpu:
            staging.upload(copies).wait()
        else:
            staging.spread(copies)

    def _read_together(self, shares: Round) -> None:
        if not self.failure and self._team.position < len(shares):
            with self._noting_failure():
                self._read_share(shares[self._team.position])
        self._team.pass_around(self._rows)
        if not self.failure:
            with self._noting_failure():
                self._deal_out(shares)


def run_team_reads(reading: Reading, reads: Sequence[TeamRead]) -> None:
    """Leaves the reading the rest. What failed here is raised by its next `read`."""
    failures: list[Exception] = []
    filled: Mapping[tuple[int, int], int] = {}
    for read in reads:
        read.run()
        failures += [read.failure] if read.failure else []
        filled = {**filled, **read.filled}

    def raise_failure() -> None:
        if failures:
            raise failures[0]

    reading.beginnings.append(raise_failure)
    rest = (
        each._replace(begin=filled[key_of(each)]) if isinstance(each, Target) and key_of(each) in filled else each
        for each in reading.wanted
    )
    reading.wanted = [each for each in rest if not isinstance(each, Target) or each.begin < each.end]
