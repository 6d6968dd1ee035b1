"""Finds out, in an optimizer's first steps, that the ranks it takes for replicas hold other parts of the model.

A collective would hang where only some ranks step an optimizer, so the ranks leave digests in torch.distributed's
store. Each looks at the digest of its step before, which replicas have all left by then. Two ranks that each miss the
other's are no replicas. A rank that leaves none proves nothing.
"""

import contextlib
import os
import time
import weakref
from typing import Any, ClassVar

import torch.distributed as dist

from optstate._errors import MismatchError
from optstate.torch._core.ranks import Ranks, digest

FIRST_STEPS = 8
PATIENCE = 3.0  # seconds, spent once in a process's life; after that it only looks
_MOST_DIGESTS = 256  # a program may make an optimizer at every step


class Ledger:
    """This rank's digests in the store of the default group."""

    _of_group: ClassVar["weakref.WeakKeyDictionary[object, Ledger]"] = weakref.WeakKeyDictionary()

    def __init__(self) -> None:
        # torchrun's store outlives a restart.
        prefix = f"optstate/replicas/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        store = dist.distributed_c10d._get_default_store()
        self._store: Any = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined,unused-ignore]
        self._own: set[str] = set()
        self._missed: set[str] = set()
        self._patience = PATIENCE

    @classmethod
    def current(cls) -> "Ledger":
        if dist.group.WORLD not in cls._of_group:
            cls._of_group[dist.group.WORLD] = cls()
        return cls._of_group[dist.group.WORLD]

    def is_full(self) -> bool:
        return len(self._own) >= _MOST_DIGESTS

    def leave(self, key: str) -> None:
        if key not in self._own:
            self._own.add(key)
            self._store.add(key, 1)

    def _is_missing(self, key: str) -> bool:
        return int(self._store.add(key, 0)) < dist.get_world_size()

    def is_contradicted(self, key: str) -> bool:
        deadline = time.monotonic() + self._patience
        while self._is_missing(key):
            if key not in self._missed:
                self._missed.add(key)
                if self._store.add(f"missed/{key}", 1) == 1:
                    self._store.append("missed", " ".join([key, *self._own]) + "\n")
            notes = self._store.get("missed").decode().splitlines() if self._store.check(["missed"]) else []
            if any(missed not in self._own and key not in theirs for missed, *theirs in map(str.split, notes)):
                return self._is_missing(key)  # the last rank may have left it meanwhile
            if time.monotonic() >= deadline:
                self._patience = 0.0
                break
            time.sleep(0.01)
        return False


def is_early(digests: list[str]) -> bool:
    """Whether the optimizer that has left these is still to be compared."""
    return len(digests) < FIRST_STEPS and Ranks().count > 1 and not Ledger.current().is_full()


def compare_with_replicas(digests: list[str], facts: object) -> None:
    """`digests` are an optimizer's so far, and gain that of this step's `facts`, which are equal on replicas."""
    ledger, latest, contradicted = Ledger.current(), f"{digest(facts):.0f}", False
    with contextlib.suppress(RuntimeError):  # the store's host has finished, and so is no stage of this model
        ledger.leave(latest)
        contradicted = any(map(ledger.is_contradicted, digests))
    if contradicted:
        raise MismatchError(
            "other ranks step other weights or gradients, so each would clip by its own norm and keep its own loss "
            "scale. If they hold other parts of this model, as pipeline stages do, pass the optimizer norm_group=, the "
            "process group over those parts; under FSDP1 use ShardedGradScaler. If each is meant to step alone, pass "
            "norm_group=False"
        )
    digests.append(latest)
