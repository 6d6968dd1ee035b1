"""Which ranks are one host, and which of them talk to which. Ranks that see the same local folder are one host."""

import contextlib
import os
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from optstate._errors import ArgumentError
from optstate._paths import Location, Url, folder_to_write, local_folder, real

_MARK = ".optstate-host"


def folder_beside(local: str | os.PathLike[str], run: Location) -> Path:
    folder = local_folder(folder_to_write(local), "local")
    if not isinstance(run, Url) and Path(real(folder)) == Path(real(run)):
        raise ArgumentError(f"local and dir are both {folder}; give `local` a folder on each host's own disk")
    return folder


def identity_of(folder: Path) -> str:
    """Names and mounts prove nothing, so the folder gets a random mark. A copy of the mark has another inode."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (folder / _MARK).symlink_to(os.urandom(8).hex())  # a link appears whole, and takes no block of a full disk
    return f"{os.readlink(folder / _MARK)} {(folder / _MARK).lstat().st_ino}"


def steps_in(folder: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return [name for name in os.listdir(folder) if name.startswith("step-") and name.isascii()]
    return []


def group(identities: Sequence[Hashable]) -> list[list[int]]:
    """The ranks of each host. The first of them is its leader."""
    hosts: dict[Hashable, list[int]] = {}
    for rank, identity in enumerate(identities):
        hosts.setdefault(identity, []).append(rank)
    return list(hosts.values())


class Role(NamedTuple):
    """One rank's in a save."""

    receiver: int | None  # of its shards
    senders: list[int]
    # The leaders form a tree, up which the parts go to rank 0, and down which the manifest comes.
    parent: int | None
    children: list[int]


def roles_of(hosts: Sequence[Sequence[int]]) -> list[Role]:
    """A copy goes half way round the hosts, since neighbours often share a rack."""
    roles = [Role(None, [], None, []) for host in hosts for _ in host]
    for number, host in enumerate(hosts if len(hosts) > 1 else ()):
        peer = hosts[(number + len(hosts) // 2) % len(hosts)]
        for position, rank in enumerate(host):
            roles[rank] = roles[rank]._replace(receiver=peer[position % len(peer)])
            roles[peer[position % len(peer)]].senders.append(rank)
        if number:
            roles[host[0]] = roles[host[0]]._replace(parent=hosts[(number - 1) // 2][0])
            roles[hosts[(number - 1) // 2][0]].children.append(host[0])
    return roles
