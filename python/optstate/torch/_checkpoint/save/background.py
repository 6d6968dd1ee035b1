"""The save that runs in the background. C threads write it; a Python thread then meets the other ranks."""

import atexit
import concurrent.futures
import contextlib
import functools
import multiprocessing.util
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator

from torch.optim.optimizer import register_optimizer_step_pre_hook

from optstate import _native
from optstate._errors import ArgumentError, CheckpointWarning, Error, UnsupportedError
from optstate._paths import Location
from optstate.torch._checkpoint.local.saving import LocalSave
from optstate.torch._checkpoint.save.job import Job
from optstate.torch._checkpoint.save.joining import join_save
from optstate.torch._checkpoint.save.rendezvous import CollectiveRendezvous, Rendezvous, StoreRendezvous, roll_call
from optstate.torch._core.protocols import borrowers, wait_until_copied
from optstate.torch._core.ranks import attempt


class PendingSave(concurrent.futures.Future[Location]):
    """`result()` returns the checkpoint's path once it is committed, or raises why it is not."""

    _noticed = False
    _follows_failure = False  # the save before it failed, and nobody looked
    _was_refused = False  # after its call had returned

    def result(self, timeout: float | None = None) -> Location:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._noticed = True
        return error


_saver: _native.Saver | None = None  # one for the process, so that every snapshot reuses its buffers
_pending: PendingSave | None = None


def wait_for_pending() -> None:
    if _pending is not None:
        concurrent.futures.wait([_pending])


def _unseen_failure(pending: PendingSave | None) -> BaseException | None:
    return None if pending is None or pending._noticed else pending.exception()


def _retold(error: BaseException, before: str) -> BaseException:
    told = (type(error) if isinstance(error, Error) else Error)(f"{before}: {error}")
    told.__cause__ = error
    return told


def finish_pending() -> None:
    """Waits for the last save, and raises its error if nobody has seen it."""
    wait_for_pending()
    if error := _unseen_failure(_pending):
        raise _retold(error, "an earlier async_save failed")


def follow(pending: PendingSave | None) -> None:
    """Makes `pending` the last save; None stands for one that has been written. Only then is an unseen failure of the
    one before it told, so that it does not block this one. The second in a row raises: the job is saving nothing.
    So does a refusal, which would have been raised at its call if that had waited."""
    global _pending
    last, _pending = _pending, pending
    if last is None or (error := _unseen_failure(last)) is None:
        return
    if pending is not None:
        pending._follows_failure = True
        if last._follows_failure:
            raise _retold(error, "this save has begun, but the two before it failed")
        if last._was_refused:
            raise _retold(error, "this save has begun, but the one before it was refused")
    warnings.warn(f"an earlier async_save failed, and this save goes ahead: {error}", CheckpointWarning, stacklevel=3)


def _last_save_has_failed() -> bool:
    wait_for_pending()
    if error := _unseen_failure(_pending):
        traceback.print_exception(_retold(error, "the last async_save failed"))
    return error is not None


@atexit.register
def _fail_at_exit() -> None:
    if _last_save_has_failed():
        _native.fail_at_exit()


def _fail_child_at_exit() -> None:
    """A child that multiprocessing has forked ends in os._exit, which runs no exit handler."""
    if _last_save_has_failed():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


def _create_saver() -> _native.Saver:
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _fail_child_at_exit, exitpriority=-sys.maxsize)
    return _native.create_saver()


def _forget_parents_save() -> None:
    global _saver, _pending
    _saver = _pending = None
    borrowers.clear()


os.register_at_fork(after_in_child=_forget_parents_save)


@functools.cache
def _make_steps_wait() -> None:
    register_optimizer_step_pre_hook(lambda *_: wait_until_copied())


def _release_once_copied(saver: _native.Saver, job: Job) -> None:
    refusal: str | None = "the check of the lazily copied tensors failed"
    try:
        job.wait_for_downloads()
        saver.resume()
        try:
            job.hash_lazy()
        finally:
            if job.lazy is not None:
                saver.wait_copied()
        refusal = job.lazy.describe_changes() if job.lazy else None
    finally:
        saver.release(refusal)


class _Run:
    """A job on its way through the saver."""

    def __init__(self, job: Job, saver: _native.Saver) -> None:
        self._job, self._saver = job, saver
        self._in_store: StoreRendezvous | None = None

    def _open_store(self, token: bytes) -> StoreRendezvous:
        self._in_store = StoreRendezvous(self._job.ranks, token, self._job.timeout, self._saver.cancel)
        return self._in_store

    def prepare(self, first: Callable[[], None]) -> None:
        job, ranks = self._job, self._job.ranks
        if job.snapshot == "lazy" and ranks.count > 1:
            job.prepare(self._open_store(join_save(ranks, job.path.name, job.timeout, job.is_deferred)), first)
            return
        with roll_call(ranks):
            job.prepare(CollectiveRendezvous(ranks), first)
        if ranks.count > 1:
            self._open_store(job.id)

    def start_saver(self) -> None:
        job = self._job
        self._saver.start(job.handle, job.options, job.has_downloads, os.fsencode(job.local.path if job.local else ""))

    def _release_then(self, wait: Callable[[], object]) -> None:
        with contextlib.ExitStack() as afterwards:  # in reverse order
            afterwards.callback(wait)
            if self._job.lazy:
                afterwards.callback(self._job.lazy.give_back)
            _release_once_copied(self._saver, self._job)

    def _conclude_in_tiers(self, rendezvous: Rendezvous, local: LocalSave) -> None:
        """The saver goes on to the run's folder while the hosts exchange their copies."""
        job, saver = self._job, self._saver
        with job.discarded_on_failure():
            try:
                job.compare(rendezvous, lambda: self._release_then(lambda: local.note_disk(saver.wait_local())))
                local.conclude(rendezvous, job.ranks, job.options)
            except BaseException:
                saver.cancel()
                attempt(saver.wait)
                raise
            if local.is_also_durable:
                rendezvous.decide(saver.wait, lambda _: None)
                job.commit(rendezvous)
            else:
                saver.wait()

    def conclude(self) -> None:
        job = self._job
        rendezvous = self._in_store or CollectiveRendezvous(job.ranks)
        if job.local:
            self._conclude_in_tiers(rendezvous, job.local)
        else:
            job.conclude(rendezvous, lambda: self._release_then(self._saver.wait))

    def close(self, failure: BaseException | None) -> None:
        if self._in_store and failure:
            self._in_store.abandon(failure if isinstance(failure, Exception) else Error("the save was interrupted"))
        try:
            self._job.close()
        finally:
            if self._job.lazy and self._job.lazy.wait in borrowers:
                borrowers.clear()
            if self._in_store:
                self._in_store.close()

    @contextlib.contextmanager
    def closed_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close(error)
            raise


def start(job: Job, take: Callable[[], None], begin: Callable[[], None], then: Callable[[], None]) -> PendingSave:
    """Takes the job over and saves it. Steps wait until its lazy tensors have been copied."""
    global _saver
    run = _Run(job, _saver := _saver or _create_saver())
    pending, started = PendingSave(), threading.Event()

    def first() -> None:
        if job.snapshot != "lazy":
            take()
        elif failure:
            raise failure
        begin()

    def finish() -> None:
        started.wait()
        if pending.cancelled():
            return
        try:
            with run.closed_on_failure():
                if job.is_deferred:
                    run.prepare(first)
                    run.start_saver()
                run.conclude()
            run.close(None)
            then()
            path = job.local.outcome(job.path) if job.local else job.path
        except BaseException as error:
            pending._was_refused = job.is_deferred and isinstance(error, (ArgumentError, UnsupportedError))
            pending.set_exception(error)
        else:
            pending.set_result(path)

    failure = attempt(take) if job.snapshot == "lazy" else None
    if not job.is_deferred:
        with run.closed_on_failure():
            run.prepare(first)
    try:
        # Started while the cores are still free. It is no daemon, so a normal exit waits for it.
        threading.Thread(target=finish, name="optstate-save", daemon=False).start()
        if job.lazy is not None:
            _make_steps_wait()
            borrowers[:] = [job.lazy.wait]
        if not job.is_deferred:
            run.start_saver()
    except Exception as error:
        pending.cancel()
        run.close(error)
        raise
    finally:
        is_running = pending.set_running_or_notify_cancel()
        started.set()
        if is_running:  # also after a Ctrl-C during the copy
            follow(pending)
    return pending
