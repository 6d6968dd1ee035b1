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
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from optstate import _native
from optstate._errors import CheckpointWarning, Error
from optstate._values import Piece
from optstate.torch._checkpoint.objects import listed
from optstate.torch._checkpoint.save.rendezvous import CollectiveRendezvous, Rendezvous, StoreRendezvous
from optstate.torch._core.protocols import borrowers, wait_until_copied
from optstate.torch._core.ranks import Ranks


class PendingSave(concurrent.futures.Future[Path]):
    """`result()` returns the checkpoint's path once it is committed, or raises why it is not."""

    _noticed = False
    _follows_failure = False  # the save before it failed, and nobody looked

    def result(self, timeout: float | None = None) -> Path:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._noticed = True
        return error


class LazyTensors:
    """Tensors that a save has yet to copy, and what they looked like when it started."""

    def __init__(self, tensors: list[tuple[str, torch.Tensor, list[Piece]]]) -> None:
        self._tensors = tensors
        self._before = self._fingerprints()

    def _fingerprints(self) -> list[object]:
        # The version misses a write through `.data`, and one that is still going on; the sample seldom does.
        return [
            (_version(tensor), [(_version(piece.owner), _native.sample(piece)) for piece in pieces])
            for _, tensor, pieces in self._tensors
        ]

    def describe_changes(self) -> str | None:
        fingerprints = zip(self._tensors, self._before, self._fingerprints(), strict=True)
        changed = [name for (name, _, _), before, after in fingerprints if before != after]
        if not changed:
            return None
        return (
            f"these tensors changed before a lazy save had copied them:{listed(changed, 10)}\n"
            'Change parameters only in optimizer.step(), which waits for the copy, or use snapshot="eager".'
        )


def _version(tensor: Any) -> int:
    try:
        return int(tensor._version)
    except RuntimeError:  # an inference tensor has none
        return 0


class Job(Protocol):
    """A save that is ready to be written."""

    path: Path
    ranks: Ranks
    handle: _native.State
    lazy: LazyTensors | None

    def options(self, timeout: float) -> "_native.SaveOptions": ...
    def hash_lazy(self) -> None: ...
    def conclude(self, rendezvous: Rendezvous, write: Callable[[], None], timeout: float) -> None: ...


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
    one before it told, so that it does not block this one. The second in a row raises: the job is saving nothing."""
    global _pending
    last, _pending = _pending, pending
    if last is None or (error := _unseen_failure(last)) is None:
        return
    if pending is not None:
        pending._follows_failure = True
        if last._follows_failure:
            raise _retold(error, "this save has begun, but the two before it failed")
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
        try:
            job.hash_lazy()
        finally:
            if job.lazy is not None:
                saver.wait_copied()
        refusal = job.lazy.describe_changes() if job.lazy else None
    finally:
        saver.release(refusal)


def start(job: Job, timeout: float, then: Callable[[], None]) -> PendingSave:
    """Takes the job over and saves it. Steps wait until its lazy tensors have been copied."""
    global _saver
    saver = _saver = _saver or _create_saver()
    options = job.options(timeout)
    pending, started, copied = PendingSave(), threading.Event(), threading.Event()
    in_store = StoreRendezvous(job.ranks, options[1], timeout, saver.cancel) if job.ranks.count > 1 else None

    def write() -> None:
        with contextlib.ExitStack() as afterwards:  # in reverse order
            afterwards.callback(saver.wait)
            afterwards.callback(copied.set)
            _release_once_copied(saver, job)

    def finish() -> None:
        started.wait()
        if pending.cancelled():
            return
        try:
            with contextlib.closing(in_store) if in_store else contextlib.nullcontext():
                job.conclude(in_store or CollectiveRendezvous(job.ranks), write, timeout)
            then()
        except BaseException as error:
            pending.set_exception(error)
        else:
            pending.set_result(job.path)

    try:
        # Started while the cores are still free. It is no daemon, so a normal exit waits for it.
        threading.Thread(target=finish, name="optstate-save", daemon=False).start()
        if job.lazy is not None:
            _make_steps_wait()
            borrowers[:] = [copied.wait]
        saver.start(job.handle, options)
    except Exception as error:
        pending.cancel()
        copied.set()
        job.handle.close()
        if in_store:
            in_store.abandon(error)
            in_store.close()
        raise
    finally:
        is_running = pending.set_running_or_notify_cancel()
        started.set()
        if is_running:  # also after a Ctrl-C during the copy
            follow(pending)
    return pending
