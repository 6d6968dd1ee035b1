"""How the ranks of a save meet through torch.distributed's store.

No collective may run in the background, and none tells a slow rank from a dead one. The store is only ever polled: a
call that waits would hold up the heartbeat, which shares its connection.
"""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from optstate._errors import ArgumentError, StorageError
from optstate.torch._core.ranks import LostContactError, Ranks, as_reported, attempt, report_of
from optstate.torch._core.timed_store import TimedStore

ALONE_SECONDS = 25.0  # for which rank 0 waits for any other rank to make the call
SILENCE_SECONDS = 15.0  # without a heartbeat, after which a rank counts as dead
BEAT_SECONDS = 0.5
LINGER_SECONDS = 2.0  # for which rank 0, whose process may hold the store, waits for the others to read the outcome

_CALLERS = "optstate/callers"
_COMMITTING = "committing"


def poll(is_ready: Callable[[], object], seconds: float, ranks: int, since: float | None = None) -> bool:
    """Whether it became ready in time. Pauses add a few percent to a wait, and keep many ranks off the store.

    `since` is the start of a wait that this call goes on with.
    """
    start = time.monotonic()
    while not is_ready():
        if (now := time.monotonic()) - start >= seconds:
            return False
        time.sleep(min(0.0001 * ranks + (now - (since or start)) / 32, 0.25))
    return True


@contextlib.contextmanager
def store_in_reach() -> Iterator[None]:
    try:
        yield
    except LostContactError:
        raise
    except RuntimeError as error:
        raise LostContactError(
            f"the save lost torch.distributed's store, so rank 0 or its host has died or is cut off; restart the job: "
            f"{error}"
        ) from error


def beat(store: Any, rank: int) -> None:
    store.add(f"optstate/beat/{rank}", 1)


class Silence:
    """It is counted in this rank's own beats, so that a pause of the whole job kills nobody."""

    def __init__(self, store: Any) -> None:
        self._store = store
        self._heard: tuple[int, int] | None = None
        self._silent_beats = 0

    def of(self, rank: int) -> str | None:
        """Ask once a beat. It says so if the rank is dead."""
        heard = rank, self._store.add(f"optstate/beat/{rank}", 0)
        self._heard, self._silent_beats = heard, self._silent_beats + 1 if heard == self._heard else 0
        if self._silent_beats * BEAT_SECONDS < SILENCE_SECONDS:
            return None
        return f"rank {rank} has died or is frozen: it gave no sign of life for {SILENCE_SECONDS:g} s"


def alone_error(ranks: Ranks) -> ArgumentError:
    return ArgumentError(
        f"rank 0 is saving, and none of the {ranks.count - 1} other ranks made the call within {ALONE_SECONDS:g} s. "
        "Call it on every rank, not under `if rank == 0`, or pass collective=False to ost.save to save from this rank "
        "alone. If the others are only late, put a barrier before the save; if they have died, restart the job. "
        "Nothing was saved."
    )


@contextlib.contextmanager
def roll_call(ranks: Ranks) -> Iterator[None]:
    """Goes around a save's collectives, in which rank 0 would hang if it were the only one to call.

    The others wait for rank 0 as long as any collective does, since it often has work of its own before a save.
    """
    store = ranks.store
    if store is None:
        yield
    elif ranks.rank == 0:
        with store_in_reach():
            joined = poll(lambda: store.add(_CALLERS, 0) > 0, ALONE_SECONDS, ranks.count)
        if not joined:
            raise alone_error(ranks)
        yield
    else:
        with store_in_reach():
            store.add(_CALLERS, 1)
        try:
            yield
        finally:
            with contextlib.suppress(RuntimeError):  # the next call on the store says so
                store.add(_CALLERS, -1)


class Rendezvous(Protocol):
    """Where the ranks of a save agree. A failure on one rank is raised on all."""

    def decide(self, offer: Callable[[], Any], judge: Callable[[list[Any]], Any]) -> Any:
        """Runs `offer` on every rank and `judge` on rank 0, with all offers. Returns its verdict. Both are JSON."""

    def deal(self, offer: Callable[[], Any], judge: Callable[[list[Any]], list[Any]]) -> Any:
        """As `decide`, with a verdict for each rank, so that what rank 0 sends grows no faster than their number."""

    def commit(self, work: Callable[[], None]) -> None:
        """Runs `work` on rank 0, unless a rank has given up."""


class CollectiveRendezvous:
    """For the caller's thread alone."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks

    def decide(self, offer: Callable[[], Any], judge: Callable[[list[Any]], Any]) -> Any:
        return judge(self._ranks.agree(offer))

    def deal(self, offer: Callable[[], Any], judge: Callable[[list[Any]], list[Any]]) -> Any:
        return self.decide(offer, judge)[self._ranks.rank]

    def commit(self, work: Callable[[], None]) -> None:
        self._ranks.on_first(work)


class StoreRendezvous:
    """A thread beats for this rank and listens for the next one, so that a slow rank is told from a dead one.

    The key `outcome` is set once: by the first rank that fails, or by rank 0 just before it commits. So no rank
    removes its files from under a commit.
    """

    def __init__(self, ranks: Ranks, save_id: bytes, timeout: float, on_failure: Callable[[], None]) -> None:
        self._ranks = ranks
        self._store: Any = TimedStore(ranks.store, timeout)
        self._prefix = f"optstate/{save_id.hex()}/"
        self._timeout = timeout
        self._on_failure = on_failure
        self._rounds = 0
        self._failure: Exception | None = None
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="optstate-heartbeat", daemon=True)
        with contextlib.suppress(RuntimeError):  # Python 3.12.0 to 3.12.2 start none once the main thread has ended
            self._watcher.start()

    def _settle(self, outcome: str) -> str:
        """Sets the outcome unless another rank has, and returns the one that holds."""
        return str(self._store.compare_set(self._prefix + "outcome", "", outcome).decode())

    def _fail(self, failure: Exception) -> Exception | None:
        """Returns the save's first failure, on any rank; None if it is too late to stop the commit."""
        outcome = self._settle(json.dumps(report_of(self._ranks.rank, failure)))
        return None if outcome == _COMMITTING else as_reported(tuple(json.loads(outcome)), failure)

    def _peek(self, key: str) -> str | None:
        key = self._prefix + key
        return str(self._store.get(key).decode()) if self._store.check([key]) else None

    def _watch(self) -> None:
        try:
            with store_in_reach():
                self._failure = self._listen()
        except Exception as error:
            self._failure = error
        while not self._closing.is_set():  # again and again, since the write may not have begun
            self._on_failure()
            self._closing.wait(BEAT_SECONDS)

    def _listen(self) -> Exception | None:
        silence = Silence(self._store)
        while not self._closing.wait(BEAT_SECONDS):
            beat(self._store, self._ranks.rank)
            outcome = self._peek("outcome")
            if outcome not in (None, _COMMITTING):
                return as_reported(tuple(json.loads(outcome)), None)
            if dead := silence.of(0 if outcome else (self._ranks.rank + 1) % self._ranks.count):
                if outcome:
                    return LostContactError(f"{dead} while it was committing the save. Restart the job")
                untouched = f"{dead} during the save. Earlier checkpoints are untouched; restart the job to resume"
                if failure := self._fail(StorageError(untouched)):
                    return failure
        return None

    def _wait(self, is_ready: Callable[[], object], awaited: str) -> None:
        while not poll(lambda: self._failure or is_ready(), self._timeout, self._ranks.count):
            late = f"the save waited {self._timeout:g} s for {awaited}. Check their disks, or pass a longer `timeout`"
            if failure := self._fail(StorageError(late)):
                raise failure
        if self._failure:
            raise self._failure

    def _checked(self, work: Callable[[], Any]) -> str:
        result = attempt(work)
        if isinstance(result, Exception):
            with store_in_reach():
                raise self._fail(result) or result
        return json.dumps(result)

    def decide(self, offer: Callable[[], Any], judge: Callable[[list[Any]], Any]) -> Any:
        own = self._checked(offer)
        store, count, branch = self._store, self._ranks.count, f"{self._prefix}{self._rounds}/"
        self._rounds += 1
        with store_in_reach():
            store.set(f"{branch}{self._ranks.rank}", own)
            store.add(f"{branch}count", 1)
            if self._ranks.rank == 0:
                self._wait(lambda: store.add(f"{branch}count", 0) == count, "other ranks to write their parts")
                offers = [json.loads(store.get(f"{branch}{rank}")) for rank in range(count)]
                store.set(f"{branch}verdict", self._checked(lambda: judge(offers)))
            self._wait(lambda: store.check([f"{branch}verdict"]), "other ranks to write their parts")
            return json.loads(store.get(f"{branch}verdict"))

    def deal(self, offer: Callable[[], Any], judge: Callable[[list[Any]], list[Any]]) -> Any:
        branch = f"{self._prefix}{self._rounds}/"

        def answer_each(offers: list[Any]) -> None:
            for rank, verdict in enumerate(judge(offers)):
                self._store.set(f"{branch}{rank}", json.dumps(verdict))

        self.decide(offer, answer_each)
        with store_in_reach():
            return json.loads(self._store.get(f"{branch}{self._ranks.rank}"))

    def commit(self, work: Callable[[], None]) -> None:
        own = None
        if self._ranks.rank == 0:
            with store_in_reach():
                outcome = self._settle(_COMMITTING)
            if outcome != _COMMITTING:
                raise as_reported(tuple(json.loads(outcome)), None)
            own = attempt(work)
            report: Any = None if own is None else report_of(0, own)
            with contextlib.suppress(RuntimeError):  # the commit stands, whether or not the others hear of it
                self._store.set(self._prefix + "committed", json.dumps(report))
        else:
            with store_in_reach():
                self._wait(lambda: self._store.check([self._prefix + "committed"]), "rank 0 to commit it")
                report = json.loads(self._store.get(self._prefix + "committed"))
        if report:
            raise as_reported(tuple(report), own)

    def abandon(self, failure: Exception) -> None:
        """For a rank that fails between its offers."""
        with contextlib.suppress(RuntimeError):
            self._fail(failure)

    def close(self) -> None:
        """Takes the save's keys out of the store, unless a rank may still read them."""
        self._closing.set()
        if self._watcher.is_alive():
            self._watcher.join()
        store, ranks, left = self._store, self._ranks, self._prefix + "left"
        with contextlib.suppress(RuntimeError):  # the store has gone, and the keys with it
            if ranks.rank != 0:
                store.add(left, 1)
            elif poll(lambda: store.add(left, 0) == ranks.count - 1, LINGER_SECONDS, ranks.count):
                keys = [f"{i}/{key}" for i in range(self._rounds) for key in ("count", "verdict", *range(ranks.count))]
                for key in (*keys, "outcome", "committed", "left", "answers"):
                    store.delete_key(self._prefix + key)
        store.close()
