"""What follows once each rank's part is on its host's disk: the copies, the commit, and removing old steps.

Every host ends with a native checkpoint's folder that has the manifest, its own ranks' shards and those of one other
host. A failure of a disk or of a link is passed on as data, so that it ends this tier's save and no other.
"""

import contextlib
import functools
import os
import shutil
import threading
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from optstate import _native
from optstate._errors import CheckpointWarning, StorageError, escaped
from optstate._paths import Location
from optstate.torch._checkpoint.local import hosts
from optstate.torch._checkpoint.local.link import Link, LinkError
from optstate.torch._checkpoint.local.streams import Stream
from optstate.torch._checkpoint.save.collector import rare_collections
from optstate.torch._checkpoint.save.rendezvous import Rendezvous
from optstate.torch._checkpoint.save.reuse import Reuse
from optstate.torch._core.ranks import Ranks, attempt
from optstate.torch._core.timed_store import TimedStore, patience

KEPT_STEPS = 2


class Trouble(NamedTuple):
    is_of_link: bool  # or else of a local disk
    cause: str


def _together(works: Sequence[Callable[[], None]]) -> None:
    """Not on an executor, which takes no work once the main thread has ended."""
    results: list[object] = []
    threads = [threading.Thread(target=lambda work=work: results.append(attempt(work))) for work in works]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if failures := [result for result in results if isinstance(result, Exception)]:
        raise failures[0]


class LocalSave:
    def __init__(self, folder: Path, step: int, is_also_durable: bool, reuses: bool) -> None:
        self.is_also_durable, self._step = is_also_durable, step
        self.name = ""  # of the step's folder, which rank 0 chooses
        self._folder = folder
        self.reuse = Reuse(folder) if reuses else None
        self._trouble: Trouble | None = None
        self._role = hosts.Role(None, [], None, [])

    @property
    def path(self) -> Path:
        return self._folder / self.name

    def note_disk(self, failure: object) -> None:
        self._trouble = self._trouble or (Trouble(False, str(failure)) if failure else None)

    # On rank 0

    def begin(self, job: "_native.Job") -> None:
        self._job = job
        self.name = _native.job_begin_local_save(job, self._step, self.is_also_durable)
        if self.reuse:
            self.reuse.choice = _native.job_choose_local_reuse(job, tuple(hosts.steps_in(self._folder)))

    def _judge(self, offers: list[Any], work: Callable[[], None], is_last: bool) -> list[Any]:
        """Tells all of the first trouble, and each leader what to remove."""
        told = ((rank, Trouble(*each)) for rank, (_, each, _) in enumerate(offers) if each)
        trouble = next((each._replace(cause=f"on rank {rank}: {each.cause}") for rank, each in told), None)
        if not trouble:
            try:
                work()
            except StorageError as error:
                # The last work is in the run's folder, whose failure counts as a link's does.
                trouble = Trouble(is_last, str(error))
        keep = 1 if trouble and not trouble.is_of_link else KEPT_STEPS  # no room for three may be room for two
        verdicts: list[Any] = [(trouble, [])] * len(offers)
        for leader, *_ in hosts.group([host for host, _, _ in offers]):
            names = tuple(name for name in offers[leader][2] if name != self.name or (is_last and not trouble))
            unfinished = [self.name] if trouble and not (is_last and trouble.is_of_link) else []
            verdicts[leader] = trouble, _native.job_surplus(self._job, names, keep) + unfinished
        return verdicts

    @rare_collections()
    def _cast(self, offers: list[Any]) -> list[Any]:
        roles = hosts.roles_of(hosts.group([host for host, _, _ in offers]))
        return [(*verdict, role) for verdict, role in zip(self._judge(offers, lambda: None, False), roles, strict=True)]

    # On all ranks

    def _through(self, other: int, topic: str, work: Callable[[Stream], None]) -> None:
        rank = self._ranks.rank
        prefix = f"optstate/{self._id.hex()}/{topic}/{min(rank, other)} {max(rank, other)}/"
        try:
            with contextlib.closing(Link(self._store, prefix, rank > other, f"rank {other}", self._seconds)) as link:
                work(stream := Stream(link))
            self.note_disk(stream.disk_failure)
        except LinkError as error:
            self._trouble = self._trouble or Trouble(True, str(error))

    @property
    def _earlier(self) -> Path | None:
        source = self.reuse and self.reuse.source
        return Path(source) if source else None

    def _send(self, other: int, topic: str, glob: str) -> None:
        earlier = self._earlier.glob(glob) if self._earlier else ()
        self._through(other, topic, lambda stream: stream.send_files(sorted(self.path.glob(glob)), earlier))

    def _receive(self, other: int, topic: str) -> None:
        self._through(other, topic, lambda stream: stream.receive_files(self.path, self._earlier))

    def _gather_parts(self) -> None:
        _together([functools.partial(self._receive, child, "parts") for child in self._role.children])
        if self._role.parent is not None:
            self._send(self._role.parent, "parts", "*.part")

    def _exchange(self) -> None:
        rank, role = self._ranks.rank, self._role
        works = [functools.partial(self._receive, sender, f"shards of {sender}") for sender in role.senders]
        if role.receiver is not None:
            own = f"*-rank{rank:05}-*"
            _together([*works, lambda: self._send(role.receiver or 0, f"shards of {rank}", own), self._gather_parts])

    def _spread_manifest(self) -> None:
        if self._role.parent is not None:
            self._receive(self._role.parent, "manifest")
            with contextlib.suppress(OSError):
                for part in self.path.glob("*.part"):
                    part.unlink()
        _together([functools.partial(self._send, each, "manifest", "*.manifest") for each in self._role.children])

    def _meet(self, rendezvous: Rendezvous, work: Callable[[], None], judge: Callable[[list[Any]], list[Any]]) -> bool:
        """Whether the save goes on."""

        def offer() -> tuple[str, Trouble | None, list[str]]:
            work()
            self._raise_if_saved_nowhere()  # at once, since the rank at the other end may never make its offer
            return self._host, self._trouble, hosts.steps_in(self._folder)

        trouble, surplus, *role = rendezvous.deal(offer, judge)
        self._trouble = Trouble(*trouble) if trouble else None
        self._role = hosts.Role(*role[0]) if role else self._role
        for name in surplus:
            shutil.rmtree(self._folder / name, ignore_errors=True)
        return not self._trouble

    def _find_host(self) -> None:
        self._host = f"rank {self._ranks.rank}"
        try:
            self._host = hosts.identity_of(self._folder)
        except OSError as error:
            self.note_disk(error)

    def conclude(self, rendezvous: Rendezvous, ranks: Ranks, options: "_native.SaveOptions") -> None:
        """Collective."""
        _, self._id, _, _, timeout, *_ = options
        self._ranks, self._seconds = ranks, patience(timeout)

        def unite() -> None:
            _native.save_commit((os.fsencode(self.path), *options[1:]), True)

        def commit() -> None:
            _native.job_commit_local_save(self._job)

        with contextlib.closing(TimedStore(ranks.store, timeout)) as self._store:
            if self._meet(rendezvous, self._find_host, self._cast) and self._meet(
                rendezvous, self._exchange, lambda offers: self._judge(offers, unite, False)
            ):
                self._meet(rendezvous, self._spread_manifest, lambda offers: self._judge(offers, commit, True))

    def _loss(self) -> str:
        cause = escaped(self._trouble.cause if self._trouble else "")
        return f"step {self._step} was not saved to the hosts' own disks, where the earlier step stays: {cause}"

    def _raise_if_saved_nowhere(self) -> None:
        """Unless a local disk is to blame, which is only a warning."""
        if self._trouble and self._trouble.is_of_link and not self.is_also_durable:
            raise StorageError(self._loss())

    def outcome(self, durable: Location) -> Any:
        """The path for the caller, or None."""
        self._raise_if_saved_nowhere()
        if self._trouble:
            warnings.warn(self._loss(), CheckpointWarning, stacklevel=1)
        return durable if self.is_also_durable else None if self._trouble else self.path
