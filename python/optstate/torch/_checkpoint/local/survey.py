"""What the hosts have of a local step, and where each rank reads it."""

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from optstate import _native
from optstate._errors import Error
from optstate.torch._checkpoint.save.collector import rare_collections

MANIFEST = "optstate.manifest"


class Holding(NamedTuple):
    """One host's."""

    shards: list[str]
    shard_count: int | None  # of the whole step; None if the host has no sound manifest
    is_finite: bool


def holding_of(step: Path) -> Holding:
    shards: list[str] = []
    with contextlib.suppress(OSError, Error):
        shards = [name for name in os.listdir(step) if name.endswith((".safetensors", ".compressed"))]
        return Holding(shards, *_native.save_examine(os.fsencode(step)))
    return Holding(shards, None, True)


class Survey:
    @rare_collections()
    def __init__(self, hosts: Sequence[Sequence[int]], holdings: Sequence[Holding]) -> None:
        self._hosts, self._holdings = hosts, holdings
        self._holders: dict[str, list[int]] = {}
        for host, holding in enumerate(holdings):
            for name in [MANIFEST] * (holding.shard_count is not None) + holding.shards:
                self._holders.setdefault(name, []).append(host)

    def flaw(self) -> str | None:
        if MANIFEST not in self._holders:
            return "no host has its manifest undamaged"
        _, count, is_finite = self._holdings[self._holders[MANIFEST][0]]
        if (missing := (count or 0) - (len(self._holders) - 1)) > 0:
            return f"no host has {missing} of its {count} shards"
        return None if is_finite else "its weights or optimizer state held NaN or infinity when it was saved"

    @rare_collections()
    def places(self, rank: int, step: Path, url_of: Callable[[int, str], str]) -> dict[str, list[tuple[str, str]]]:
        """For each file: the path and the place of its copies, that of the rank's own host first."""
        own = next(number for number, host in enumerate(self._hosts) if rank in host)
        position, places = self._hosts[own].index(rank), {}
        for name, holders in self._holders.items():
            others = [host for host in holders if host != own]
            turn = rank % max(len(others), 1)  # so that no one host serves all
            servers = (self._hosts[host][position % len(self._hosts[host])] for host in others[turn:] + others[:turn])
            places[name] = [(f"{step}/{name}", "local")] * (len(others) < len(holders))
            places[name] += [(url_of(server, name), "peer") for server in servers]
        return places
