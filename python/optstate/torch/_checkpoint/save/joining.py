"""How ranks find each other in torch.distributed's store, with no collective to start from.

The store may outlive a job, and a rank may have made a call that the others did not, so no key is trusted for its name
alone: rank 0 draws a token for each meeting.
"""

import atexit
import contextlib
import json
import os
import threading
import time
import weakref
from collections.abc import Callable

from optstate._errors import StorageError
from optstate.torch._checkpoint.save import rendezvous
from optstate.torch._core.ranks import Group, Ranks, as_reported, is_distributed, report_of

_NOBODY = "-"  # in place of a token. A key that was deleted would make a late reader wait for it
_COMPLETE = 1 << 32  # more than ranks can add up to
_GIVEN_UP = "optstate/given up"
_BEATS_APART = 4  # between saves a rank beats this much more seldom


class Call:
    """Rank 0 calls, and the others answer. They may first answer a dead job's call, which is never completed."""

    def __init__(self, ranks: Ranks, topic: str) -> None:
        self.store, self.token, self.answers = ranks.store, _NOBODY, 0
        self._key, self._rank, self._count = f"optstate/{topic}", ranks.rank, ranks.count
        self._is_complete = False

    def is_complete(self) -> bool:
        """Does what is due, and never waits. Once it is true, all ranks have the same fresh `token`."""
        if not self._is_complete:
            self._is_complete = self._call() if self._rank == 0 else self._answer()
        return self._is_complete

    def _add(self, number: int) -> int:
        return int(self.store.add(f"optstate/{self.token}/answers", number))

    def _call(self) -> bool:
        if self.token == _NOBODY:
            self.token = os.urandom(16).hex()
            self.store.set(self._key, self.token)
        self.answers = self._add(0)
        if self.answers < self._count - 1:
            return False
        self.withdraw()
        self._add(_COMPLETE)
        return True

    def _answer(self) -> bool:
        # Read first: by the time that rank 0 makes its next call, it has completed this one.
        token = self.store.get(self._key).decode() if self.store.check([self._key]) else _NOBODY
        if self.token != _NOBODY and self._add(0) >= _COMPLETE:
            return True
        if token not in (_NOBODY, self.token):
            self.token = token
            self._add(1)
        return False

    def withdraw(self) -> None:
        if self._rank == 0:
            self.store.set(self._key, _NOBODY)


_ending = threading.Event()
_repeaters: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()


def repeat(name: str, work: Callable[[], bool], seconds: float) -> None:
    """Calls `work` on a thread, with pauses, until it returns False, the store has gone, or the process ends."""

    def run() -> None:
        with contextlib.suppress(RuntimeError, ValueError):
            while is_distributed() and work() and not _ending.wait(seconds):
                pass

    _repeaters.add(thread := threading.Thread(target=run, name=name, daemon=True))
    thread.start()


@atexit.register
def _end_repeaters() -> None:
    """A thread that came back from the store into a closing interpreter would abort the process."""
    _ending.set()
    for thread in list(_repeaters):
        thread.join(rendezvous.LINGER_SECONDS)


# The groups whose ranks all beat, each with the last notice of a save that was given up.
_met: "weakref.WeakKeyDictionary[Group, str]" = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_met.clear)


def has_met(ranks: Ranks) -> bool:
    return ranks.count == 1 or ranks.group in _met


def _keep_beating(ranks: Ranks) -> None:
    """So that a later save can tell a rank that is late from one that has died before its call."""
    group, rank = weakref.ref(ranks.group), ranks.rank

    def beat() -> bool:
        if (alive := group()) is not None:
            rendezvous.beat(Ranks(alive).store, rank)
        return alive is not None

    _met[ranks.group] = ""
    repeat("optstate-heartbeat", beat, _BEATS_APART * rendezvous.BEAT_SECONDS)


def _notice_of(ranks: Ranks, folder: str) -> Exception | None:
    """Why another rank has given this save up, if one has."""
    text = ranks.store.get(_GIVEN_UP).decode() if ranks.store.check([_GIVEN_UP]) else _NOBODY
    if text in (_NOBODY, _met[ranks.group]):
        return None
    _, its_folder, report = json.loads(text)
    if its_folder != folder:
        return None
    _met[ranks.group] = text
    return as_reported(tuple(report), None)


def _give_up(ranks: Ranks, folder: str, failure: Exception) -> None:
    """The steps of a rank that comes later would otherwise wait for this one."""
    _met[ranks.group] = json.dumps([os.urandom(8).hex(), folder, report_of(ranks.rank, failure)])
    ranks.store.set(_GIVEN_UP, _met[ranks.group])


def _wait_for_all(call: Call, ranks: Ranks, folder: str, timeout: float) -> Exception | None:
    """Returns what this rank has found wrong, and raises what another has."""
    start, silence, watched = time.monotonic(), rendezvous.Silence(ranks.store), (ranks.rank + 1) % ranks.count
    while not rendezvous.poll(call.is_complete, rendezvous.BEAT_SECONDS, ranks.count, since=start):
        waited = time.monotonic() - start
        rendezvous.beat(ranks.store, ranks.rank)
        if has_met(ranks) and (notice := _notice_of(ranks, folder)):
            raise notice
        if has_met(ranks) and (dead := silence.of(watched)):
            return StorageError(f"{dead} before the save. Earlier checkpoints are untouched; restart the job to resume")
        if ranks.rank == 0 and call.answers == 0 and waited >= rendezvous.ALONE_SECONDS:
            return rendezvous.alone_error(ranks)
        if waited >= max(timeout, rendezvous.ALONE_SECONDS):
            return StorageError(f"the save waited {waited:.0f} s for other ranks to call it; pass a longer `timeout`")
    return None


def join_save(ranks: Ranks, folder: str, timeout: float, is_deferred: bool) -> bytes:
    """Returns a fresh token once every rank has made the call."""
    call = Call(ranks, "saving")
    with rendezvous.store_in_reach():
        if ranks.rank == 0:
            ranks.store.set(_GIVEN_UP, _NOBODY)
        try:
            failure = _wait_for_all(call, ranks, folder, timeout)
        except BaseException:
            with contextlib.suppress(RuntimeError):
                call.withdraw()
            raise
        if failure:
            call.withdraw()
            if is_deferred:
                _give_up(ranks, folder, failure)
            raise failure
    if not has_met(ranks):
        _keep_beating(ranks)
    return bytes.fromhex(call.token)
