"""Loads any checkpoint-N where the stock Trainer would load its own files."""

import contextlib
import dataclasses
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

import optstate
import optstate.torch as ost
from optstate._errors import CheckpointWarning, MismatchError
from optstate.torch._checkpoint.objects import Names, unwrap_optimizer
from optstate.torch._core.ranks import Ranks
from optstate.transformers import _batch, _deepspeed, _folders
from optstate.transformers._folders import state_of
from optstate.transformers._patching import replaced
from optstate.transformers._saving import Saving, holds_own_state
from optstate.transformers._weights import load_weights


@dataclasses.dataclass
class _Place:
    """In the data."""

    checkpoint: Path
    batch: _batch.Batch
    step: int


def _names_in(checkpoint: str) -> list[str]:
    with optstate.open(state_of(checkpoint)) as saved:
        return list(saved)


def _has(names: list[str], branch: str) -> bool:
    return any(name == branch or name.startswith(f"{branch}/") for name in names)


@contextlib.contextmanager
def _named(optimizer: Any, model: Any) -> Iterator[None]:
    """Lets a load bind the optimizer's state by name, without reading the weights a second time."""
    inner = unwrap_optimizer("optimizer", optimizer).optimizer
    names = iter(Names({"model": model}).of_optimizer("optimizer", inner) or ())
    own = [group.get("param_names") for group in inner.param_groups]
    for group in inner.param_groups:
        group["param_names"] = [next(names) for _ in group["params"]]
    try:
        yield
    finally:
        for group, given in zip(inner.param_groups, own, strict=True):
            group.pop("param_names", None)
            group.update({} if given is None else {"param_names": given})


class Resuming(Saving):
    _saved_place: _Place | None = None
    _resume_scratch: contextlib.ExitStack | None = None  # during a resumed train(); it holds the copy for DeepSpeed

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        if not resume_from_checkpoint:
            return super().train(None, *args, **options)
        given = resume_from_checkpoint
        checkpoint = Path(_folders.latest(self.args.output_dir) if given is True else given)
        Ranks().agree(lambda: _folders.require_progress(checkpoint))
        Ranks().on_first(lambda: _folders.remove_scratch(self.args.output_dir))
        with contextlib.ExitStack() as converted, replaced(self, "_saved_place", self._find_place(checkpoint)):
            if self.is_deepspeed_enabled:
                checkpoint = converted.enter_context(_deepspeed.fitted(self, checkpoint))
            with replaced(self, "_resume_scratch", converted):
                return super().train(os.fspath(checkpoint), *args, **options)

    def _maybe_log_save_evaluate(self, *args: Any, **options: Any) -> None:
        if self._resume_scratch:
            self._resume_scratch.close()  # after a step, every rank has loaded
        super()._maybe_log_save_evaluate(*args, **options)

    # The place in the data

    def _find_place(self, checkpoint: Path) -> _Place | None:
        def read() -> _Place | None:
            progress = transformers.TrainerState.load_from_json(checkpoint / _folders.STATE_FILE)
            batch = _batch.recorded_batch(checkpoint) if _folders.is_native(checkpoint) else None
            batch = batch or _batch.stock_batch(self, checkpoint, progress)
            return _Place(checkpoint, batch, progress.global_step) if batch else None

        if self.args.ignore_data_skip:
            return None
        if place := Ranks().on_first(read):
            _batch.keep_global_batch(self, checkpoint, place.batch)
        else:
            text = f"{checkpoint} does not record its global batch; the place in the data holds only if it is the same"
            warnings.warn(text, CheckpointWarning, stacklevel=3)
        return place

    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **options: Any) -> Any:
        if self._resume_scratch:  # transformers 4 passes the saved size, whatever the number of ranks
            asked = self.args.train_batch_size
            batch_size = min(batch_size or asked, asked) if self.args.auto_find_batch_size else asked
            self._train_batch_size = batch_size
        return super()._inner_training_loop(batch_size, *args, **options)

    def set_initial_training_values(self, args: Any, dataloader: Any, *rest: Any, **options: Any) -> Any:
        if place := self._saved_place:
            _batch.check_place(self, dataloader, place.checkpoint, place.batch, place.step)
        return super().set_initial_training_values(args, dataloader, *rest, **options)

    # The state

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if holds_own_state(self):
            unwrapped = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
            load_weights(
                unwrapped if model is None or model is self.model_wrapped else model, Path(resume_from_checkpoint)
            )
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        self.wait_for_checkpoint()
        best = self.state.best_model_checkpoint
        if not Ranks().on_first(lambda: os.path.isdir(best)):
            super()._load_best_model()  # which warns
        elif holds_own_state(self):
            self._load_from_checkpoint(best)
        elif self.is_deepspeed_enabled:
            with (
                _deepspeed.fitted(self, Path(best)) as folder,
                replaced(self.state, "best_model_checkpoint", str(folder)),
            ):
                Ranks().agree(super()._load_best_model)
        else:
            super()._load_best_model()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not holds_own_state(self):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        names = _names_in(checkpoint)
        state = {"optimizer": self.optimizer}
        if not _has(names, "optimizer"):
            self._do_without_optimizer(checkpoint)
        elif _has(names, "trainer/lr_scheduler") and not _has(names, "trainer/lr_scheduler/last_batch_iteration"):
            with _named(self.optimizer, self.model):
                ost.load(state | {"lr_scheduler": self.lr_scheduler}, state_of(checkpoint))
            self._fit_scheduler_to_groups()
        else:
            text = f"{checkpoint} has no state for this kind of scheduler, so the rate follows the arguments' schedule"
            warnings.warn(text, CheckpointWarning, stacklevel=1)
            self._advance_scheduler(checkpoint)
            rates = [{key: group[key] for key in group.keys() & {"lr", "initial_lr"}} for group in self._live_groups]
            with _named(self.optimizer, self.model):
                ost.load(state, state_of(checkpoint))
            for group, rate in zip(self._live_groups, rates, strict=True):
                group.update(rate)

    @property
    def _live_groups(self) -> list[dict[str, Any]]:
        return list(self.optimizer.param_groups)

    def _fit_scheduler_to_groups(self) -> None:
        """DeepSpeed's config makes one group where the Trainer makes two, and DeepSpeed drops an empty one."""
        if len(getattr(self.lr_scheduler, "base_lrs", self._live_groups)) != len(self._live_groups):
            self.lr_scheduler.base_lrs = [group["initial_lr"] for group in self._live_groups]
            self.lr_scheduler._last_lr = [group["lr"] for group in self._live_groups]

    def _do_without_optimizer(self, checkpoint: str) -> None:
        if not self.args.save_only_model:
            raise MismatchError(
                f"{checkpoint} has no optimizer, as after save_only_model. Resume from one that has; or start a new "
                "run from its weights, which `optstate convert --to hf` exports"
            )
        warnings.warn(
            f"{checkpoint} has only the model, so the optimizer starts afresh", CheckpointWarning, stacklevel=1
        )
        self._advance_scheduler(checkpoint)

    def _advance_scheduler(self, checkpoint: str) -> None:
        if self.args.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):  # they step by a metric
            return
        progress = transformers.TrainerState.load_from_json(os.path.join(checkpoint, _folders.STATE_FILE))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the optimizer has not stepped
            for _ in range(progress.global_step):
                self.lr_scheduler.step()

    def _load_scaler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not holds_own_state(self):
            super()._load_scaler(checkpoint)
        elif (scaler := self.accelerator.scaler) is not None and scaler.is_enabled():
            with optstate.open(state_of(checkpoint)) as saved:
                fields = {
                    key: saved.get(f"trainer/framework/scaler/{key}", own) for key, own in scaler.state_dict().items()
                }
                fields["scale"] = float(saved.get("trainer/loss_scale", fields["scale"]))  # all that DeepSpeed shares
            scaler.load_state_dict(fields)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Ranks that the saved run did not have start from the seed, as under the stock Trainer."""
        if checkpoint is None or not holds_own_state(self):
            super()._load_rng_state(checkpoint)
            return
        rank = self.args.process_index
        branch = f"trainer/framework/rng_state/{rank}"
        if not _has(_names_in(checkpoint), branch):
            return
        state: dict[str, Any] = {"framework": None}
        ost.load(state, state_of(checkpoint), include=f"{branch}/*", collective=False)
        with tempfile.TemporaryDirectory() as scratch:
            name = f"rng_state_{rank}.pth" if self.args.world_size > 1 else "rng_state.pth"
            torch.save(state["framework"]["rng_state"][rank], Path(scratch, name))
            super()._load_rng_state(scratch)
