"""ost.CheckpointManager: a run's numbered checkpoints."""

import math
import operator
import os
import random
import signal
import warnings
from collections.abc import Mapping, MutableMapping
from typing import Any, SupportsFloat

import numpy as np
import torch

from optstate import _native
from optstate._errors import ArgumentError, CheckpointWarning, CorruptError, Error
from optstate._paths import Location, folder_to_write
from optstate.torch._checkpoint import origins
from optstate.torch._checkpoint.load.reading import LoadReport
from optstate.torch._checkpoint.local import hosts
from optstate.torch._checkpoint.local.saving import LocalSave
from optstate.torch._checkpoint.objects import PerRank, as_state
from optstate.torch._checkpoint.resuming import Search
from optstate.torch._checkpoint.save import background
from optstate.torch._checkpoint.save.api import DEFAULT_TIMEOUT, Snapshot, start_save
from optstate.torch._checkpoint.save.background import PendingSave
from optstate.torch._checkpoint.save.reuse import Reuse
from optstate.torch._checkpoint.sigterm import Watch
from optstate.torch._checkpoint.stopping import Ballot
from optstate.torch._core import staging
from optstate.torch._core.placement import PLAIN
from optstate.torch._core.ranks import Group, Ranks

_RNG_KEY = "optstate_rng"
Metrics = Mapping[str, SupportsFloat] | None
KeepBest = tuple[str, int] | tuple[str, int, str] | None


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
            torch.cuda.set_rng_state(torch.as_tensor(state["cuda"], device="cpu"))


def _count(name: str, count: int | None) -> int:
    if count is not None and not (hasattr(count, "__index__") and count >= 1):
        raise ArgumentError(f"{name} is {count!r}; it must be a whole number that is at least 1, or None")
    return 0 if count is None else operator.index(count)


def _best(keep_best: KeepBest) -> tuple[str, int, bool]:
    match keep_best:
        case None:
            return "", 0, False
        case (str(metric), int(count), *mode) if count >= 1 and mode in ([], ["min"], ["max"]):
            return metric, count, mode == ["max"]
    raise ArgumentError(f'keep_best is {keep_best!r}; pass ("loss", 2) for the two lowest, or ("accuracy", 2, "max")')


class _Numbers:
    """Metrics as they are now. One on a device is copied there, so that only `read` waits for the device."""

    def __init__(self, metrics: Metrics) -> None:
        if not isinstance(metrics, Mapping | None):
            raise ArgumentError(f'metrics must be a dict such as {{"loss": loss}}, not a {type(metrics).__name__}')
        self._numbers: dict[str, float | torch.Tensor] = {}
        for name, value in (metrics or {}).items():
            plain: Any = value.detach() if isinstance(value, torch.Tensor) else value
            is_number = hasattr(plain, "__float__") and math.prod(getattr(plain, "shape", ())) == 1
            if not isinstance(name, str) or not is_number:
                raise ArgumentError(f"metrics maps names to single numbers, but {name!r} has a {type(value).__name__}")
            self._numbers[name] = plain.clone() if type(plain) in PLAIN and plain.is_cuda else float(plain)
        self._copied = staging.fence({each.device for each in self._numbers.values() if isinstance(each, torch.Tensor)})

    def _read(self, number: float | torch.Tensor) -> float:
        if isinstance(number, float):
            return number
        with staging.side_stream(number.device, self._copied, "metrics"):
            return float(number)

    def read(self) -> dict[str, float]:
        return {name: self._read(number) for name, number in self._numbers.items()}


class CheckpointManager:
    """Saves numbered checkpoints in the background, resumes from the newest good one, and removes old ones.

    The `keep` newest stay (all by default). So do each multiple of `keep_every`, the best by `keep_best`, and the last
    one that is finite. Every rank of `group` makes the same calls.

    A save links to the shards of an earlier step that still hold the live bytes, unless `reuse` is False.

    With `local`, a folder on each host's own disk, every save also goes there and to one other host. At the multiples
    of `local_every` between, `step` saves only there.
    """

    def __init__(
        self,
        dir: str | os.PathLike[str],
        keep: int | None = None,
        keep_every: int | None = None,
        *,
        keep_best: KeepBest = None,
        save_every: int | None = None,
        local: str | os.PathLike[str] | None = None,
        local_every: int | None = None,
        snapshot: Snapshot = "eager",
        timeout: float = DEFAULT_TIMEOUT,
        compress: bool = False,
        reuse: bool = True,
        rng: bool = True,
        sigterm: bool = True,
        group: Group = None,
    ) -> None:
        self._retention = (_count("keep", keep), _count("keep_every", keep_every), *_best(keep_best))
        self._save_every = _count("save_every", save_every)
        self.dir = folder_to_write(dir)
        self._local_every = _count("local_every", local_every)
        self.local = None if local is None else hosts.folder_beside(local, self.dir)
        if local_every and local is None:
            raise ArgumentError("local_every needs `local`, a folder on each host's own disk")
        self.report: LoadReport | None = None  # of the last resume
        self._snapshot = snapshot
        self._timeout = timeout
        self._compress, self._reuses = compress, reuse
        self._extras = {_RNG_KEY: PerRank(_Generators())} if rng else {}
        self._group = group
        self._job: _native.Job | None = None  # on the first rank
        self._has_origin = False  # the job has loaded or saved a step
        self._has_saved = False  # since the last resume; the first save raises its refusals at the call
        self._ballot: Ballot | None = None
        self._unseen_metric = keep_best[0] if keep_best else None
        self._watch = Watch() if sigterm else None

    def path(self, step: int) -> Location:
        """Where the checkpoint of `step` is saved."""
        return self.dir / _native.run_step_name(step)

    def latest(self) -> Location | None:
        """The checkpoint that `resume` would try first; None if the run has none. Of a local step, this host's part."""
        background.wait_for_pending()
        found = next(Search(self.dir, self.local, Ranks(self._group)).newest_first(), None)
        return found and found.path

    def resume(
        self, state: MutableMapping[Any, Any], *, step: int | None = None, strict: bool = True, **options: Any
    ) -> int:
        """Loads the newest good checkpoint of the line that was saved last, and returns its step; 0 for a new run.

        One that is damaged or not finite is passed over with a warning; if all are, this raises. With `step` it loads
        that one or raises, and the next save abandons the steps after it. `options` are those of ost.load.
        """
        background.wait_for_pending()
        ranks = Ranks(self._group)
        search, loaded = Search(self.dir, self.local, ranks), None
        job = search.job  # opened first, so that what another job saves from now on is noticed
        for found in search.newest_first() if step is None else search.numbered(step):
            try:
                self.report = found.load(state, ranks, strict, options, self._extras, self._timeout)
                loaded = found
                break
            except CorruptError as error:
                if step is not None and found.is_durable:
                    raise
                search.pass_over(found, error)
        if loaded:
            search.settle_on(loaded, is_chosen=step is not None)
            origins.forget_loads(self.dir)
        self._job, self._has_origin, self._has_saved = job, loaded is not None, False
        return loaded.step if loaded else 0

    def save(self, state: Mapping[Any, Any], step: int, *, metrics: Metrics = None) -> PendingSave:
        """Starts saving `state` as the checkpoint of `step`, then acts on a SIGTERM as `step` does.

        The first rank's `metrics` are kept with it, for `keep_best` and `optstate ls`.
        """
        pending = self._start(state, step, metrics)
        if self._told_to_stop():
            self._stop(pending)
        return pending

    def step(self, state: Mapping[Any, Any], step: int, *, metrics: Metrics = None) -> PendingSave | None:
        """Call it after each optimizer step. It saves if `step` is a multiple of `save_every` or `local_every`.

        If any rank has had SIGTERM, all save at one of their next calls, wait for the commit and raise SystemExit(143).
        """
        if self._told_to_stop():
            self._stop(self._start(state, step, metrics))
        is_durable, is_local = (every and step % every == 0 for every in (self._save_every, self._local_every))
        return self._start(state, step, metrics, bool(is_durable)) if is_durable or is_local else None

    def _told_to_stop(self) -> bool:
        if self._watch is None:
            return False
        ranks = Ranks(self._group)
        if ranks.count == 1:
            return self._watch.is_signalled
        if ranks.store is None:
            return ranks.any(self._watch.is_signalled)
        if self._ballot is None or self._ballot.store is not ranks.store:
            self._ballot = Ballot(ranks, self._watch)
        return self._ballot.is_due()

    def _stop(self, pending: PendingSave) -> None:
        self._ballot = None
        pending.result()
        if self._watch:
            self._watch.is_signalled = False
        raise SystemExit(128 + signal.SIGTERM)

    def _begin(self, step: int, metrics: dict[str, float], is_durable: bool, local: LocalSave | None) -> None:
        self._job = self._job or _native.job_open(os.fsencode(self.dir))
        if is_durable:
            _native.job_begin_save(self._job, step, tuple(metrics.items()))
        if local:
            local.begin(self._job)
        self._has_origin = True
        if is_durable and metrics and self._unseen_metric is not None:
            if self._unseen_metric not in metrics:
                text = f"keep_best goes by {self._unseen_metric!r}, but step {step} has only {sorted(metrics)}"
                warnings.warn(text, CheckpointWarning, stacklevel=1)
            self._unseen_metric = None

    def _start(self, state: Mapping[Any, Any], step: int, metrics: Metrics, is_durable: bool = True) -> PendingSave:
        ranks = Ranks(self._group)
        local = LocalSave(self.local, step, is_durable, self._reuses) if self.local else None
        reuse = Reuse(self.dir) if self._reuses and is_durable else None
        numbers: list[_Numbers] = []

        def at_call() -> None:
            numbers.append(_Numbers(metrics))  # on all ranks, since reading a DTensor may be a collective
            if ranks.rank == 0 and (loaded := origins.take_job(self.dir, state, self._has_origin)):
                self._job, self._has_origin = loaded, True

        def begin() -> None:
            if ranks.rank == 0:
                self._begin(step, numbers[0].read(), is_durable, local)
                if reuse and self._job:
                    reuse.choice = _native.job_choose_reuse(self._job, self._retention)

        def end() -> None:
            try:
                if self._job and is_durable:
                    _native.job_end_save(self._job, self._retention)
            except Error as error:
                warnings.warn(f"old checkpoints were not removed: {error}", CheckpointWarning, stacklevel=1)

        whole, path = {**as_state(state), **self._extras}, self.path(step)
        pending = start_save(
            whole,
            path,
            ranks,
            self._snapshot,
            self._timeout,
            end,
            at_call=at_call,
            begin=begin,
            may_defer=self._has_saved,
            compress=self._compress,
            reuse=reuse,
            local=local,
        )
        self._has_saved = True
        return pending

    def wait(self) -> None:
        """Returns once the last save is committed, or raises why it was not."""
        background.finish_pending()

    def close(self) -> None:
        """Waits, and gives SIGTERM back to its earlier handler, along with a signal that no step has acted on."""
        try:
            if self._ballot:
                self._ballot.close()
                self._ballot = None
            self.wait()
        finally:
            if self._watch:
                self._watch.close()

    def __enter__(self) -> "CheckpointManager":
        return self

    def __exit__(self, kind: object, in_flight: BaseException | None, traceback: object) -> None:
        try:
            self.close()
        except Error as error:
            if in_flight is None or isinstance(in_flight, SystemExit):
                raise
            warnings.warn(str(error), CheckpointWarning, stacklevel=2)  # the first failure is the one to raise
