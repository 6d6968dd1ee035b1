"""The other hosts' copies of one local step, as the store "peer://" of the C library, for the length of a load.

Each rank serves its host's folder, and makes a link to another when it first reads from there.
"""

import contextlib
import itertools
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from optstate import _native
from optstate._errors import CorruptError, escaped
from optstate.torch._checkpoint.local.link import CHUNK_BYTES, Link, LinkError
from optstate.torch._checkpoint.local.streams import Stream
from optstate.torch._checkpoint.save.rendezvous import poll
from optstate.torch._core.ranks import Ranks
from optstate.torch._core.timed_store import TimedStore, patience

MOST_IDLE_LINKS = 16  # so that neither side's threads grow with the number of hosts
_IDLE_SECONDS = 86_400.0  # for which a server waits for a request: a client that dies closes the link
_sessions: dict[str, "Peers"] = {}


class Peers:
    def __init__(self, ranks: Ranks, token: str, folder: Path, timeout: float) -> None:
        """`token` is fresh, and the same on all ranks."""
        self._ranks, self._token, self._folder = ranks, token, folder
        self._seconds = patience(timeout)
        self._store = TimedStore(ranks.store, timeout)
        self._idle: list[tuple[int, Link]] = []  # the one that was used last comes last
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._threads = [threading.Thread(target=self._listen, name="optstate-peers", daemon=True)]
        self._threads[0].start()
        _native.add_peer_store()
        _sessions[token] = self

    def url_of(self, rank: int, name: str) -> str:
        return f"peer://rank{rank}.{self._token}/{self._folder.name}/{name}"

    def _calls(self, rank: int) -> str:
        return f"optstate/{self._token}/calls to {rank}"

    # Serving

    def _listen(self) -> None:
        key, count = self._calls(self._ranks.rank), self._ranks.count
        with contextlib.suppress(RuntimeError):  # the load's next collective says so
            for number in itertools.count(1):
                while not poll(lambda n=number: self._closing.is_set() or self._store.add(key, 0) >= n, 0.2, count):  # type: ignore[misc]
                    pass
                if self._closing.is_set():
                    self._store.delete_key(key)
                    return
                self._threads.append(threading.Thread(target=self._serve, args=(f"{key}/{number}/",), daemon=True))
                self._threads[-1].start()

    def _serve(self, prefix: str) -> None:
        with (
            contextlib.suppress(LinkError),  # the client has the error too
            contextlib.closing(Link(self._store, prefix, 0, "a rank", self._seconds)) as link,
        ):
            stream = Stream(link)
            while request := link.hear(_IDLE_SECONDS):
                name, offset, size = request
                stream.disk_failure, file = None, self._folder / Path(name).name
                stream.send_range(file, offset, size)
                link.tell(str(stream.disk_failure) if stream.disk_failure else file.stat().st_size)

    # Asking

    @contextlib.contextmanager
    def _link_to(self, rank: int) -> Iterator[Link]:
        with self._lock:
            found = next((at for at, (other, _) in enumerate(self._idle) if other == rank), None)
            link = None if found is None else self._idle.pop(found)[1]
        if link is None:
            prefix = f"{self._calls(rank)}/{self._store.add(self._calls(rank), 1)}/"
            link = Link(self._store, prefix, 1, f"rank {rank}", self._seconds)
        try:
            yield link
        except BaseException:
            link.close()
            raise
        with self._lock:
            self._idle.append((rank, link))
            surplus = self._idle.pop(0)[1] if len(self._idle) > MOST_IDLE_LINKS else None
        if surplus:
            _hang_up(surplus)

    def ask(self, rank: int, name: str, offset: int, into: torch.Tensor) -> int:
        """Returns the file's size."""
        with self._link_to(rank) as link:
            link.tell((name, offset, len(into)))
            link.finish([link.start_receiving(into[at : at + CHUNK_BYTES]) for at in range(0, len(into), CHUNK_BYTES)])
            answer = link.hear()
        if isinstance(answer, str):
            raise CorruptError(f"rank {rank} cannot read it: {answer}")
        return int(answer)

    def close(self) -> None:
        """Once all ranks have read what they need, or have failed."""
        del _sessions[self._token]
        self._closing.set()
        hanging_up = [threading.Thread(target=_hang_up, args=(link,)) for _, link in self._idle]
        for thread in hanging_up:
            thread.start()
        for thread in (*hanging_up, *self._threads):
            thread.join(self._seconds)
        self._store.close()


def _hang_up(link: Link) -> None:
    with contextlib.suppress(LinkError), contextlib.closing(link):
        link.tell(None)


def _ask(path: bytes, offset: int, into: torch.Tensor) -> int:
    _, _, place, *names = os.fsdecode(path).split("/")
    rank, _, token = place.removeprefix("rank").partition(".")
    return _sessions[token].ask(int(rank), names[-1], offset, into)


# The functions of optstate/store.h that reading takes. Only the manifest is asked for without being known to be there.


def stat(path: bytes) -> tuple[bytes, bool, int, int, int] | None:
    is_manifest = path.endswith(b"/optstate.manifest")
    return (b"", False, _ask(path, 0, torch.empty(0, dtype=torch.uint8, device="cpu")), 0, 1) if is_manifest else None


def list_folder(path: bytes) -> list[Any]:
    return []


def read(path: bytes, stamp: int, offset: int, into: memoryview) -> None:
    _ask(path, offset, torch.frombuffer(into, dtype=torch.uint8))


def report(path: bytes, error: BaseException) -> tuple[bool, bytes]:
    return isinstance(error, CorruptError), escaped(f"{os.fsdecode(path)}: {error}").encode()
