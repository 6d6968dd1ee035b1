"""ost.save and ost.async_save."""

import contextlib
import os
from collections.abc import Callable
from typing import Literal

from optstate import _native
from optstate._errors import ArgumentError
from optstate._paths import folder_to_write
from optstate.torch._checkpoint.local.saving import LocalSave
from optstate.torch._checkpoint.save import background
from optstate.torch._checkpoint.save.background import PendingSave
from optstate.torch._checkpoint.save.job import Job, State
from optstate.torch._checkpoint.save.joining import has_met
from optstate.torch._checkpoint.save.rendezvous import CollectiveRendezvous, StoreRendezvous, roll_call
from optstate.torch._checkpoint.save.reuse import Reuse
from optstate.torch._core.ranks import Group, Ranks

Snapshot = Literal["eager", "lazy"]
DEFAULT_TIMEOUT = 1800.0


def _nothing() -> None:
    pass


def _save_now(job: Job, take: Callable[[], None], begin: Callable[[], None]) -> None:
    ranks = job.ranks

    def first() -> None:
        take()
        begin()

    with contextlib.ExitStack() as stack:
        stack.callback(job.close)
        with roll_call(ranks):
            job.prepare(CollectiveRendezvous(ranks), first)
        in_store = None if ranks.store is None else StoreRendezvous(ranks, job.id, job.timeout, _nothing)
        if in_store:
            stack.callback(in_store.close)
        job.conclude(in_store or CollectiveRendezvous(ranks), lambda: _native.save_part(job.handle, job.options))


def save(
    state: State, path: str | os.PathLike[str], *, compress: bool = False, group: Group = None, collective: bool = True
) -> None:
    """Saves `state` in the native format. A checkpoint that is at `path` stays whole until the new one is.

    Every rank of `group` makes the call. With `collective=False` this process saves alone. `compress` loses
    no bit, and only optstate reads its result.
    """
    job = Job(folder_to_write(path), Ranks(group, collective), None, DEFAULT_TIMEOUT, compress)

    def take() -> None:
        background.wait_for_pending()
        job.take(state)

    _save_now(job, take, _nothing)
    background.follow(None)


def start_save(
    state: State,
    path: str | os.PathLike[str],
    ranks: Ranks,
    snapshot: str,
    timeout: float,
    then: Callable[[], None],
    *,
    at_call: Callable[[], None] = _nothing,
    begin: Callable[[], None] = _nothing,
    may_defer: bool = False,
    compress: bool = False,
    reuse: Reuse | None = None,
    local: LocalSave | None = None,
) -> PendingSave:
    """async_save, with work of the caller's. A failure of `at_call` or `begin` on one rank is the save's on all.

    `at_call` runs on this thread once the last save has ended, `begin` before any rank writes, and `then` on the save's
    thread after the commit. Without `may_defer`, even a lazy save returns only once all ranks have accepted it.
    """
    must_block = ranks.count > 1 and ranks.store is None  # they can meet only in collectives, on this thread
    if must_block and local:
        raise ArgumentError("`local` needs a group with a store, which MPI's lack; pass one of gloo or NCCL as `group`")
    job = Job(folder_to_write(path), ranks, None if must_block else snapshot, timeout, compress, reuse, local)

    def take() -> None:
        if snapshot not in ("eager", "lazy"):
            raise ArgumentError(f'snapshot is {snapshot!r}; it must be "eager" or "lazy"')
        background.wait_for_pending()
        at_call()
        job.take(state, may_defer and has_met(ranks))

    if not must_block:
        return background.start(job, take, begin, then)
    _save_now(job, take, begin)
    then()
    pending = PendingSave()
    pending.set_result(job.path)
    background.follow(None)
    return pending


def async_save(
    state: State,
    path: str | os.PathLike[str],
    *,
    snapshot: Snapshot = "eager",
    timeout: float = DEFAULT_TIMEOUT,
    compress: bool = False,
    group: Group = None,
    collective: bool = True,
) -> PendingSave:
    """Takes a snapshot of `state` and saves it in the background, with no collective after this call has returned.

    With `snapshot="lazy"`, parameters and optimizer state are copied in the background too, the next `optimizer.step()`
    waits for what is left, and the call makes no collective either. `timeout` is how many seconds to wait for ranks
    that are alive and slow.
    """
    return start_save(
        state, path, Ranks(group, collective), snapshot, timeout, _nothing, may_defer=True, compress=compress
    )
