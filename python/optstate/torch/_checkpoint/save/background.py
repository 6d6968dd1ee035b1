"""The save that runs in the background. C threads write it; one Python thread only waits for them."""

import atexit
import concurrent.futures
import contextlib
import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from optstate import _native
from optstate._values import Piece
from optstate.torch._checkpoint.objects import listed
from optstate.torch._core.protocols import borrowers, wait_until_copied


class PendingSave(concurrent.futures.Future[Path]):
    """`result()` returns the checkpoint's path once it is committed, or raises why it is not."""

    _noticed = False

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
    return 0 if tensor.is_inference() else int(tensor._version)


_saver: _native.Saver | None = None  # one for the process, so that every snapshot reuses its buffers
_pending: PendingSave | None = None


def wait_for_pending() -> None:
    if _pending is not None:
        concurrent.futures.wait([_pending])


@atexit.register
def finish_pending() -> None:
    """Waits for the last save, and raises its error if nobody has seen it."""
    global _pending
    wait_for_pending()
    last, _pending = _pending, None
    if last is not None and not last._noticed and (error := last.exception()):
        raise type(error)(f"an earlier async_save failed: {error}") from error


def _forget_parents_save() -> None:
    global _saver, _pending
    _saver = _pending = None
    borrowers.clear()


os.register_at_fork(after_in_child=_forget_parents_save)


@functools.cache
def _make_steps_wait() -> None:
    register_optimizer_step_pre_hook(lambda *_: wait_until_copied())


def _release_once_copied(saver: _native.Saver, lazy: LazyTensors | None) -> None:
    refusal: str | None = "the check of the lazily copied tensors failed"
    try:
        if lazy is not None:
            saver.wait_copied()
        refusal = lazy.describe_changes() if lazy else None
    finally:
        saver.release(refusal)


def start(
    state: _native.State, options: "_native.SaveOptions", lazy: LazyTensors | None, then: Callable[[], None]
) -> PendingSave:
    """Takes `state` over and saves it. Steps wait until the `lazy` tensors have been copied."""
    global _saver, _pending
    saver = _saver = _saver or _native.create_saver()
    pending, started, copied = PendingSave(), threading.Event(), threading.Event()

    def finish() -> None:
        started.wait()
        if pending.cancelled():
            return
        try:
            with contextlib.ExitStack() as afterwards:  # in reverse order
                afterwards.callback(state.close)
                afterwards.callback(saver.wait)
                afterwards.callback(copied.set)
                _release_once_copied(saver, lazy)
            then()
        except BaseException as error:
            pending.set_exception(error)
        else:
            pending.set_result(Path(os.fsdecode(options[0])))

    # Started while the cores are still free. It is no daemon, so a normal exit waits for it.
    threading.Thread(target=finish, name="optstate-save", daemon=False).start()
    try:
        _pending = pending
        if lazy is not None:
            _make_steps_wait()
            borrowers[:] = [copied.wait]
        saver.start(state, options)
    except Exception:
        _pending = None
        pending.cancel()
        copied.set()
        state.close()
        raise
    finally:
        pending.set_running_or_notify_cancel()
        started.set()
    return pending
