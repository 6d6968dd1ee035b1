"""The trainer's overrides."""

import contextlib
import dataclasses
import functools
import json
import os
import pickle
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch_xla.core.xla_model as xm
from optimum.neuron import NeuronTrainer
from optimum.neuron.models.training.training_utils import is_custom_modeling_model
from optimum.neuron.utils.misc import is_precompilation
from torch.utils.data import RandomSampler
from torch.utils.data.distributed import DistributedSampler
from transformers import TrainerCallback, TrainerState
from transformers.trainer import OPTIMIZER_NAME, TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, has_length

from optstate import _native
from optstate._buckets import files
from optstate._checkpoint import open_state
from optstate._errors import ArgumentError, CheckpointWarning, CorruptError, StorageError
from optstate._paths import Location, Url, absolute, local_folder
from optstate.neuron import _save
from optstate.neuron._live import Live
from optstate.neuron._load import Load
from optstate.neuron._position import Position
from optstate.torch._core.ranks import as_reported, attempt, global_rank, report_of

T = TypeVar("T")


def _agree(work: Callable[[], T]) -> T:
    """Runs `work` on every rank. If it raises on any, it does on all: XLA's collectives would wait for ever."""
    result = attempt(work)
    failure = result if isinstance(result, Exception) else None
    own = pickle.dumps(report_of(global_rank(), failure)) if failure else b""
    for report in filter(None, xm.rendezvous("optstate", own)):
        raise as_reported(pickle.loads(report), failure)
    assert not isinstance(result, Exception)
    return result


def _is_first() -> bool:
    """`args.should_save` holds on every rank."""
    return global_rank() == 0


def _open(path: Location, live: Live) -> tuple[Location, _native.State]:
    def find() -> Location:
        adapter = path / live.adapter if live.adapter else path
        return adapter if (files.files_under(adapter) if isinstance(adapter, Url) else adapter.is_dir()) else path

    return path, _agree(lambda: open_state(find()))


def _fits(saved: Any, scheduler: dict[str, Any]) -> bool:
    """Whether it is the state of a scheduler of that class, for as many groups."""
    fields = {field for field in scheduler if not field.startswith("_")}
    return (
        isinstance(saved, dict)
        and fields <= saved.keys()
        and len(saved.get("base_lrs", ())) == len(scheduler.get("base_lrs", ()))
    )


def _saved_progress(tree: dict[str, Any]) -> TrainerState:
    trainer = tree.get("trainer", {})
    framework = trainer.get("framework", {})
    saved = framework.get("trainer_state") or json.loads(framework.get("trainer_state.json", "{}"))
    saved = saved | {"global_step": trainer.get("global_steps", 0)}
    return TrainerState(
        **{field.name: saved[field.name] for field in dataclasses.fields(TrainerState) if field.name in saved}
    )


class _AtStart(TrainerCallback):  # type: ignore[misc]
    """Runs once the model and the optimizer are prepared, before the other callbacks see them."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work = work

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._work()


class TrainerMixin:
    """Goes before NeuronTrainer or a subclass of it: `class Mine(TrainerMixin, NeuronSFTTrainer)`."""

    _position: Position | None = None

    def train(
        self: Any, resume_from_checkpoint: str | os.PathLike[str] | bool | None = None, *, strict: bool = True
    ) -> Any:
        """`True` resumes the last whole checkpoint in `output_dir`. Without `strict`, optimizer state and a scheduler
        that the checkpoint lacks start afresh."""
        local_folder(self.args.output_dir, "output_dir")  # the stock trainer writes the files
        self._strict = strict
        self._resumed = resume_from_checkpoint
        callbacks = self.callback_handler.callbacks
        callbacks.insert(0, start := _AtStart(self._start))
        try:
            return super().train()  # type: ignore[misc]
        except _FinishedError:
            return None
        finally:
            callbacks[:] = [callback for callback in callbacks if callback not in (start, self._position)]
            self._position = None

    def _start(self: Any) -> None:
        live = Live(self)
        _save.prepare(live, self.mixed_precision_config.optimizer_use_master_weights)
        if self._resumed:
            path, handle = self._open_last(live) if self._resumed is True else _open(absolute(self._resumed), live)
            self._resume(live, path, handle)

    def _open_last(self: Any, live: Live) -> tuple[Location, _native.State]:
        folders = Path(self.args.output_dir).glob(f"{PREFIX_CHECKPOINT_DIR}-*")
        steps = {int(step): folder for folder in folders if (step := folder.name.partition("-")[2]).isdecimal()}
        # The trainer's state is written last, but it does not wait for a save in the background.
        unfinished = (CorruptError, StorageError) if self.trn_config.async_save else ()
        for _, folder in sorted(steps.items(), reverse=True):
            why = f"it has no {TRAINER_STATE_NAME}"
            try:
                if (folder / TRAINER_STATE_NAME).exists():
                    return _open(folder, live)
            except unfinished as error:
                why = str(error)
            warnings.warn(
                f"{folder} is passed over, as its save did not finish: {why}", CheckpointWarning, stacklevel=1
            )
        raise ArgumentError(
            f"{self.args.output_dir} has no whole checkpoint to resume; leave resume_from_checkpoint out"
        )

    def _resume(self: Any, live: Live, path: Path, handle: _native.State) -> None:
        def read() -> tuple[Load, Any]:
            with contextlib.closing(handle):
                handle.guard_reads()
                load = Load(handle, path, live, self._strict)
                scheduler = load.reading.new(load.tree.get("trainer", {}).get("lr_scheduler"))
                if not _fits(scheduler, self.lr_scheduler.state_dict()):
                    load.lacks("scheduler like this run's", "this run's schedule at the saved step")
                    scheduler = None
                load.reading.read()
                return load, scheduler

        load, scheduler = _agree(read)
        load.assign()
        xm.mark_step()
        saved = _saved_progress(load.tree)
        self._restore_scheduler(scheduler, saved.global_step)
        for field in ("global_step", "log_history", "total_flos", "num_input_tokens_seen"):
            setattr(self.state, field, getattr(saved, field))
        self.state.epoch = saved.epoch or 0
        self.global_step_last_logged = saved.global_step
        load.reading.issue_warnings()
        if saved.global_step >= self.state.max_steps:
            raise _FinishedError
        loader = self.callback_handler.train_dataloader
        self._position = Position(saved, loader, len(loader) if has_length(loader) else None, self.args)
        self.callback_handler.callbacks.insert(1, self._position)

    def _restore_scheduler(self: Any, saved: dict[str, Any] | None, steps: int) -> None:
        if saved is None:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # that the optimizer has not stepped
                for _ in range(steps):
                    self.lr_scheduler.step()
            return
        self.lr_scheduler.load_state_dict(saved)
        for group, rate in zip(self.lr_scheduler.optimizer.param_groups, self.lr_scheduler.get_last_lr(), strict=True):
            group["lr"] = rate

    # The place in the data

    def _get_train_sampler(self: Any, *arguments: Any, **keywords: Any) -> Any:
        """A lone process gets the order that several would, which a resume can draw again."""
        sampler = super()._get_train_sampler(*arguments, **keywords)  # type: ignore[misc]
        is_lone = type(sampler) is RandomSampler and self.accelerator.num_processes == 1
        return DistributedSampler(sampler.data_source, num_replicas=1, rank=0) if is_lone else sampler

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *arguments: Any, **keywords: Any) -> tuple[Any, Any]:
        position = self._position
        source = position.source(epoch_iterator) if position else epoch_iterator
        batches, items = super().get_batch_samples(source, *arguments, **keywords)  # type: ignore[misc]
        return position.padded(batches) if position else batches, items

    def training_step(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if self._position and self._position.takes_padding():
            return torch.zeros_like(self.running_loss)
        return super().training_step(*arguments, **keywords)  # type: ignore[misc]

    # Saving

    def save_model(self: Any, output_dir: str | None = None, _internal_call: bool = False) -> None:
        save = functools.partial(super().save_model, output_dir, _internal_call)  # type: ignore[misc]
        if not hasattr(self.optimizer, "optimizer") or is_precompilation():  # training has not begun, or is feigned
            save()
            return
        live = Live(self)
        is_wanted = _internal_call or self.trn_config.model_parallelism_enabled  # as in the stock trainer
        takes_optimizer = is_wanted and not self.args.save_only_model
        with (
            _save.keeping_parameters(live.model),
            _save.adding_optimizer(live) if takes_optimizer else contextlib.nullcontext(),
        ):
            save()
        if takes_optimizer and live.is_zero and not is_custom_modeling_model(live.model):
            _save.save_plain_model(live, Path(output_dir or self.args.output_dir), self.trn_config, _is_first())

    def _save_checkpoint(self: Any) -> None:
        folder = Path(self.args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
        if _is_first():
            (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)
            _save.remove_shards(folder)
        super()._save_checkpoint()  # type: ignore[misc]
        if _is_first() and (self.args.zero_1 or is_custom_modeling_model(Live(self).model)):
            # Without model parallelism the stock save adds rank 0's share of what the shards now hold in full.
            (folder / OPTIMIZER_NAME).unlink(missing_ok=True)


class _FinishedError(Exception):
    """The checkpoint is of the last step. The loop would take another before it looked."""


class Trainer(TrainerMixin, NeuronTrainer):  # type: ignore[misc]
    """NeuronTrainer, whose checkpoints hold all of the optimizer and resume at any layout."""
