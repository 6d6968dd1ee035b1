"""How the ranks agree on the step at which a SIGTERM stops them, with no collective at the steps before it.

A thread of each rank looks into torch.distributed's store. Once a rank has had the signal, every rank votes for its
next call, and holds that call until all have voted. The latest one wins, so no rank is past it.
"""

import contextlib
import sys
import threading
import weakref
from typing import Any

from optstate.torch._checkpoint.save import rendezvous
from optstate.torch._checkpoint.save.joining import Call, repeat
from optstate.torch._checkpoint.sigterm import Watch
from optstate.torch._core.ranks import Group, LostContactError, Ranks

LOOK_SECONDS = 0.05  # between a rank's looks, and one more second for every 2,000 ranks
_NEVER = sys.maxsize
_ballots: "weakref.WeakKeyDictionary[Group, int]" = weakref.WeakKeyDictionary()  # how many a group has had


class Ballot:
    """For one stop. Every rank makes it at the same call."""

    def __init__(self, ranks: Ranks, watch: Watch) -> None:
        _ballots[ranks.group] = number = _ballots.get(ranks.group, 0) + 1
        self.store: Any = ranks.store
        self._call, self._count, self._watch = Call(ranks, f"stopping/{number}"), ranks.count, watch
        self._calls = 0  # that this rank is past
        self._has_voted = False
        self._last_call: int | None = None
        self._counting, self._looking = threading.Lock(), threading.Lock()
        own = weakref.ref(self)
        repeat(
            "optstate-sigterm",
            lambda: (ballot := own()) is not None and not ballot._is_decided(),
            LOOK_SECONDS + ranks.count / 2000,
        )

    def is_due(self) -> bool:
        """Counts a call, and tells whether all ranks stop at it."""
        with self._counting:
            if not (self._has_voted or self._watch.is_signalled):
                self._calls += 1
                return False
        with rendezvous.store_in_reach():
            if not rendezvous.poll(self._is_decided, rendezvous.ALONE_SECONDS, self._count):
                raise LostContactError(
                    f"a rank has had SIGTERM, but another has not answered for {rendezvous.ALONE_SECONDS:g} s: it has "
                    "died, or does not call manager.step. Nothing more was saved; restart the job to resume"
                )
        self._calls += 1
        return self._calls >= (self._last_call or _NEVER)

    def _key(self, name: str) -> str:
        return f"optstate/{self._call.token}/{name}"

    def _is_decided(self) -> bool:
        with self._looking:
            if self._last_call is None and self._call.is_complete():
                if not self._has_voted and (self._watch.is_signalled or self.store.check([self._key("votes")])):
                    self._vote()
                if self._has_voted and self.store.add(self._key("votes"), 0) == self._count:
                    self._last_call = int(self.store.get(self._key("latest")))
                elif self._has_voted and self.store.check([self._key("closed")]):
                    self._last_call = _NEVER
            return self._last_call is not None

    def _vote(self) -> None:
        with self._counting:
            self._has_voted, own = True, self._calls + 1
        latest = ""
        while int(latest := self.store.compare_set(self._key("latest"), latest, str(own)).decode()) < own:
            pass
        self.store.add(self._key("votes"), 1)

    def close(self) -> None:
        """This rank makes no more calls, so nobody is to wait for its vote."""
        with self._looking, contextlib.suppress(RuntimeError):
            if not self._has_voted and rendezvous.poll(self._call.is_complete, rendezvous.LINGER_SECONDS, self._count):
                self.store.set(self._key("closed"), "1")
            self._last_call = _NEVER
