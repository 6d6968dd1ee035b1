"""ost.CheckpointManager: a run's numbered checkpoints."""

import os
import random
import signal
import threading
import warnings
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from optstate import _native
from optstate._errors import ArgumentError, CheckpointWarning, CorruptError, Error
from optstate._paths import folder_to_write
from optstate.torch._checkpoint.load.api import run_load
from optstate.torch._checkpoint.load.reading import LoadReport
from optstate.torch._checkpoint.objects import PerRank, as_state
from optstate.torch._checkpoint.save import background
from optstate.torch._checkpoint.save.api import DEFAULT_TIMEOUT, Snapshot, start_save
from optstate.torch._checkpoint.save.background import PendingSave
from optstate.torch._core.ranks import Group, Ranks

_RNG_KEY = "optstate_rng"


class _Generators:
    """The global random generators of Python, NumPy and PyTorch."""

    def state_dict(self) -> dict[str, Any]:
        used_gpu = torch.cuda.is_initialized()
        return {
            "python": random.getstate(),
            "numpy": np.random.get_state(),
            "torch": torch.get_rng_state(),
            "cuda": torch.cuda.get_rng_state().numpy() if used_gpu else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        if state["cuda"] is not None and torch.cuda.is_available():
            torch.cuda.set_rng_state(torch.as_tensor(state["cuda"]))


class CheckpointManager:
    """Saves numbered checkpoints in the background, resumes from the newest whole one, and removes old ones.

    The `keep` newest stay (all by default), and so does each step that is a multiple of `keep_every`. Every rank of
    `group` makes the same calls.
    """

    def __init__(
        self,
        dir: str | os.PathLike[str],
        keep: int | None = None,
        keep_every: int | None = None,
        *,
        save_every: int | None = None,
        snapshot: Snapshot = "eager",
        timeout: float = DEFAULT_TIMEOUT,
        rng: bool = True,
        sigterm: bool = True,
        group: Group = None,
    ) -> None:
        for name, count in (("keep", keep), ("keep_every", keep_every), ("save_every", save_every)):
            if count is not None and count < 1:
                raise ArgumentError(f"{name} is {count}; it must be at least 1, or None")
        self.dir = folder_to_write(dir)
        self.report: LoadReport | None = None  # of the last resume
        self._retention = (keep or 0, keep_every or 0)
        self._save_every = save_every
        self._snapshot = snapshot
        self._timeout = timeout
        self._extras = {_RNG_KEY: PerRank(_Generators())} if rng else {}
        self._group = group
        self._watches_sigterm = sigterm
        self._terminating = False
        self._old_handler: Any = None
        if sigterm and threading.current_thread() is threading.main_thread():
            self._old_handler = signal.signal(signal.SIGTERM, self._note_sigterm) or signal.SIG_DFL

    def _note_sigterm(self, *_: object) -> None:
        self._terminating = True

    def path(self, step: int) -> Path:
        """Where the checkpoint of `step` is saved."""
        return self.dir / _native.run_step_name(step)

    def _find(self, before: tuple[int, str] | None) -> tuple[int, str]:
        step, name, passed_over = Ranks(self._group).on_first(lambda: _native.run_latest(os.fsencode(self.dir), before))
        for text in passed_over:
            warnings.warn(text, CheckpointWarning, stacklevel=3)
        return step, name

    def latest(self) -> Path | None:
        """The newest checkpoint whose files are all there; None if the run has none."""
        background.wait_for_pending()
        step, name = self._find(None)
        return None if step < 0 else self.dir / name

    def resume(self, state: MutableMapping[Any, Any], *, strict: bool = True, **options: Any) -> int:
        """Loads the newest checkpoint that is whole, and returns its step; 0 if the run has none yet.

        A damaged one is passed over with a warning; if all are, this raises. `options` are those of ost.load.
        """
        background.wait_for_pending()
        found = self._find(None)
        while found[0] >= 0:
            try:
                self.report = run_load(state, self.dir / found[1], Ranks(self._group), strict, options, self._extras)
                return found[0]
            except CorruptError as error:
                warnings.warn(f"{found[1]} is damaged and is passed over: {error}", CheckpointWarning, stacklevel=2)
                found = self._find(found)
                if found[0] < 0:
                    raise CorruptError(
                        f"{self.dir}: no checkpoint is whole, and the state may be partly overwritten. Restore one "
                        f"from a copy, or move them away to start afresh. The oldest: {error}"
                    ) from error
        return 0

    def save(self, state: Mapping[Any, Any], step: int) -> PendingSave:
        """Starts saving `state` as the checkpoint of `step`, then acts on a SIGTERM as `step` does."""
        pending = self._start(state, step)
        if self._told_to_stop():
            self._stop(pending)
        return pending

    def step(self, state: Mapping[Any, Any], step: int) -> PendingSave | None:
        """Call it after each optimizer step. It saves if `step` is a multiple of `save_every`.

        If any rank has had SIGTERM, all save, wait for the commit and raise SystemExit(143).
        """
        if self._told_to_stop():
            self._stop(self._start(state, step))
        return self._start(state, step) if self._save_every and step % self._save_every == 0 else None

    def _told_to_stop(self) -> bool:
        return self._watches_sigterm and Ranks(self._group).any(self._terminating)

    def _stop(self, pending: PendingSave) -> None:
        pending.result()
        self._terminating = False
        raise SystemExit(128 + signal.SIGTERM)

    def _start(self, state: Mapping[Any, Any], step: int) -> PendingSave:
        ranks, folder = Ranks(self._group), os.fsencode(self.dir)

        def begin() -> int:
            background.finish_pending()  # its clean-up must not meet the folder that is begun here
            if ranks.rank == 0:
                _native.run_begin(folder, step)
            return step

        def prune() -> None:
            try:
                if ranks.rank == 0:
                    _native.run_prune(folder, step, *self._retention)
            except Error as error:
                warnings.warn(f"old checkpoints were not removed: {error}", CheckpointWarning, stacklevel=1)

        if len(steps := set(ranks.agree(begin))) > 1:
            raise ArgumentError(f"the ranks are saving different steps: {sorted(steps)}")
        whole = {**as_state(state), **self._extras}
        return start_save(whole, self.path(step), ranks, self._snapshot, self._timeout, prune)

    def wait(self) -> None:
        """Returns once the last save is committed, or raises why it was not."""
        background.finish_pending()

    def close(self) -> None:
        """Waits, and gives SIGTERM back to its earlier handler, along with a signal that no step has acted on."""
        try:
            self.wait()
        finally:
            if self._old_handler is not None:
                signal.signal(signal.SIGTERM, self._old_handler)
                self._old_handler = None
                if self._terminating:
                    signal.raise_signal(signal.SIGTERM)

    def __enter__(self) -> "CheckpointManager":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
