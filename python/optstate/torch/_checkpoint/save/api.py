"""ost.save and ost.async_save."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch

from optstate import _native
from optstate._errors import ArgumentError, Error
from optstate._paths import folder_to_write
from optstate.torch._checkpoint.objects import as_state
from optstate.torch._checkpoint.save import background
from optstate.torch._checkpoint.save.background import PendingSave
from optstate.torch._checkpoint.save.buffers import Differing, keep_for_each_rank
from optstate.torch._checkpoint.save.describe import Description, Facts
from optstate.torch._checkpoint.save.rendezvous import CollectiveRendezvous, Rendezvous, StoreRendezvous, roll_call
from optstate.torch._checkpoint.save.replicas import Replicas, layout_of
from optstate.torch._checkpoint.unfinished import refuse_to_save
from optstate.torch._core.ranks import Group, LostContactError, Ranks

State = Mapping[Any, Any] | torch.nn.Module
Snapshot = Literal["eager", "lazy"]
DEFAULT_TIMEOUT = 1800.0


def _check_partitions(facts: Iterable[Facts]) -> None:
    """ZeroRedundancyOptimizer deals out whole parameters, so an absent rank leaves no gap that a commit would find."""
    present = set().union(*(each.partitions for each in facts))
    for name, count in {(name, count) for name, _, count in present}:
        if absent := [rank for rank in range(count) if (name, rank, count) not in present]:
            raise ArgumentError(
                f"{name}: ZeroRedundancyOptimizer keeps part of its state on its ranks {absent}, which are not saving "
                "it; every one of them must make this call, with the optimizer under the same key"
            )


class _Save:
    """A save up to its first write: this rank's part is described, checked against the others', and built in C."""

    def __init__(self, state: State, path: str | os.PathLike[str], ranks: Ranks, snapshot: str | None) -> None:
        self.path = folder_to_write(path)
        self.ranks = ranks
        self.lazy: background.LazyTensors | None = None
        self._replicas: Replicas | None = None
        self.handle = _native.create_state()
        try:
            self._prepare(state, snapshot)
        except BaseException:
            self.handle.close()
            raise

    def options(self, timeout: float = DEFAULT_TIMEOUT) -> "_native.SaveOptions":
        return os.fsencode(self.path), self._id, self.ranks.rank, self.ranks.count, timeout

    def hash_lazy(self) -> None:
        if self._replicas:
            self._replicas.hash_lazy()

    def conclude(self, rendezvous: Rendezvous, write: Callable[[], None], timeout: float = DEFAULT_TIMEOUT) -> None:
        """Commits once `write` has returned on every rank and the replicas have proved equal, or removes the files."""
        try:
            if self._replicas:
                self._replicas.compare_lazy(rendezvous, write)
            else:
                write()
            rendezvous.commit(lambda: _native.save_commit(self.options(timeout)))
        except LostContactError:
            raise  # rank 0 may be committing these very files
        except Exception:
            _native.save_discard(self.options(timeout))
            raise
        finally:
            self.handle.close()

    def run(self) -> None:
        def write() -> None:
            _native.save_part(self.handle, self.options())

        if self.ranks.store is None:
            self.conclude(CollectiveRendezvous(self.ranks), write)
            return
        with contextlib.closing(StoreRendezvous(self.ranks, self._id, DEFAULT_TIMEOUT, lambda: None)) as rendezvous:
            self.conclude(rendezvous, write)

    def _prepare(self, state: State, snapshot: str | None) -> None:
        with roll_call(self.ranks):
            offers = self.ranks.agree(lambda: self._describe(state, snapshot))
        ids, folders, layouts, facts = zip(*offers, strict=True)
        self._id: bytes = ids[0]
        if len(set(folders)) > 1:
            raise ArgumentError(f"the ranks name different folders ({sorted(set(folders))}); all must pass one path")
        _check_partitions(facts)
        self.handle.describe(
            ranks=self.ranks.count,
            dp=-1 if any(each.sharded_tensors for each in facts) else self.ranks.count,
            zero_stage=1 if any(each.sharded_optimizer for each in facts) else -1,
        )
        if self.ranks.count == 1:
            self._build([])
        else:
            self._replicas = replicas = Replicas(self.description.claims, list(layouts), self.ranks)
            differing = replicas.differing_buffers() if any(each.has_buffers for each in facts) else []
            replicas.compare(snapshot is not None, lambda: self._build(differing))
        if any(each.has_subtrees for each in facts):
            self.ranks.agree(self._add_subtrees)

    def _describe(self, state: State, snapshot: str | None) -> tuple[bytes, str, Any, Facts]:
        if snapshot not in ("eager", "lazy", None):
            raise ArgumentError(f'snapshot is {snapshot!r}; it must be "eager" or "lazy"')
        background.wait_for_pending()
        refuse_to_save(state)
        self.description = found = Description(as_state(state), self.ranks.rank, snapshot)
        return os.urandom(16), self.path.name, layout_of(found.claims) if self.ranks.count > 1 else None, found.facts

    def _build(self, differing: list[Differing]) -> None:
        keep_for_each_rank(differing, self.description.tree, self.ranks.rank)
        if self.description.borrowed or self.description.borrows_spans:
            self.lazy = background.LazyTensors(self.description.borrowed)
        for key, item in self.description.tree.items():
            try:
                self.handle.put(key, item)
            except Error as error:
                raise type(error)(f"{key}: {error}") from None
        self.description.record.write(self.handle)

    def _add_subtrees(self) -> None:
        failures = []
        for name, subtree in self.description.subtrees:
            try:
                subtree._save_subtree(self.handle, name, self.ranks)
            except Exception as error:  # the later ones may be collective, so they run all the same
                failures.append(error)
        if failures:
            raise failures[0]


def save(state: State, path: str | os.PathLike[str], *, group: Group = None, collective: bool = True) -> None:
    """Saves `state` in the native format. A checkpoint that is at `path` stays whole until the new one is.

    Every rank of `group` makes the call. With `collective=False` this process saves alone.
    """
    _Save(state, path, Ranks(group, collective), None).run()
    background.follow(None)


def start_save(
    state: State, path: str | os.PathLike[str], ranks: Ranks, snapshot: str, timeout: float, then: Callable[[], None]
) -> PendingSave:
    """async_save, which calls `then` on its own thread once the save is committed."""
    if ranks.count > 1 and ranks.store is None:  # they can meet only in collectives, on this thread
        job = _Save(state, path, ranks, None)
        job.run()
        then()
        pending = PendingSave()
        pending.set_result(job.path)
        background.follow(None)
        return pending
    return background.start(_Save(state, path, ranks, snapshot), timeout, then)


def async_save(
    state: State,
    path: str | os.PathLike[str],
    *,
    snapshot: Snapshot = "eager",
    timeout: float = DEFAULT_TIMEOUT,
    group: Group = None,
    collective: bool = True,
) -> PendingSave:
    """Takes a snapshot of `state` and saves it in the background, with no collective after this call has returned.

    With `snapshot="lazy"`, parameters and optimizer state are copied in the background too, and the next
    `optimizer.step()` waits for what is left. `timeout` is how many seconds to wait for ranks that are alive and slow.
    """
    return start_save(state, path, Ranks(group, collective), snapshot, timeout, lambda: None)
