"""The stock _save_checkpoint runs, and writes the small files. What it would write of the state is collected instead,
and saved in the background."""

import concurrent.futures
import contextlib
import copy
import dataclasses
import functools
import json
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import is_sagemaker_mp_enabled, is_torch_xla_available

import optstate.torch as ost
from optstate import _native
from optstate._checkpoint import open_state
from optstate._errors import CheckpointWarning, UnsupportedError
from optstate._paths import Location, folder_to_write
from optstate.torch._checkpoint.save.api import DEFAULT_TIMEOUT, Snapshot, start_save
from optstate.torch._core.ranks import Ranks
from optstate.transformers import _adapters, _folders
from optstate.transformers._batch import live_batch
from optstate.transformers._patching import replaced


def holds_own_state(trainer: Any) -> bool:
    """Whether the model and the optimizer hold it as plain tensors or DTensors, which optstate can place."""
    if trainer.is_deepspeed_enabled or is_torch_xla_available() or is_sagemaker_mp_enabled():
        return False
    return not trainer.is_fsdp_enabled or trainer.accelerator.state.fsdp_plugin.fsdp_version == 2


def _only_uploads(callback: Any) -> bool:
    """transformers' own loggers look at nothing but the folder and the state, so they can be told later."""
    return getattr(callback.on_save, "__module__", "").startswith("transformers.integrations.")


@dataclasses.dataclass
class _Draft:
    folder: Path
    limit: int | None
    tree: dict[str, Any]


@dataclasses.dataclass
class _Running:
    folder: Path
    progress: Any  # the TrainerState of its step
    scratch: contextlib.ExitStack
    export: Path | None = None  # of the weights, for the Hub
    uploaders: list[Any] = dataclasses.field(default_factory=list)
    pending: ost.PendingSave = dataclasses.field(init=False)


class Saving(transformers.Trainer):  # type: ignore[misc]
    snapshot: Snapshot = "eager"
    _save_draft: _Draft | None = None  # during _save_checkpoint
    _running_save: _Running | None = None
    _is_in_loop = False
    _polls_save = False  # alike on all ranks, although one may have waited alone
    _keeps_stock_save = False

    def wait_for_checkpoint(self) -> None:
        """Returns once the last checkpoint is whole, or raises why it is not."""
        running, self._running_save = self._running_save, None
        if running is None:
            return
        with running.scratch:
            running.pending.result()
            if self.args.push_to_hub:
                self._push_when_whole(running)
        self._handler_of(running.uploaders).call_event("on_save", self.args, running.progress, self.control)

    # The loop

    def _inner_training_loop(self, *args: Any, **options: Any) -> Any:
        try:
            with replaced(self, "_is_in_loop", True), replaced(self.callback_handler, "on_save", self._announce_save):
                result = super()._inner_training_loop(*args, **options)
            self.wait_for_checkpoint()
            return result
        finally:
            self._polls_save = False
            # Another exception is on its way. A failure of the save that nobody sees is told at the exit.
            if running := self._running_save:
                self._running_save = None
                with running.scratch:
                    concurrent.futures.wait([running.pending])

    def _maybe_log_save_evaluate(self, *args: Any, **options: Any) -> None:
        if self._polls_save and not Ranks().any(
            self._running_save is not None and not self._running_save.pending.done()
        ):
            self._polls_save = False
            self.wait_for_checkpoint()
        super()._maybe_log_save_evaluate(*args, **options)

    def log(self, logs: dict[str, float], *args: Any, **options: Any) -> None:
        # The last call before the Trainer removes all but the best checkpoint, and tells callbacks of the end.
        if "train_runtime" in logs:
            self.wait_for_checkpoint()
        super().log(logs, *args, **options)

    def _handler_of(self, callbacks: list[Any]) -> Any:
        handler = copy.copy(self.callback_handler)
        handler.callbacks = callbacks
        return handler

    def _announce_save(self, args: Any, state: Any, control: Any, **options: Any) -> Any:
        """A callback may read the folder, and the model of this very step, so the loop waits if one listens."""
        callbacks = self.callback_handler.callbacks
        if self._running_save:
            self._running_save.uploaders = list(filter(_only_uploads, callbacks))
            callbacks = [callback for callback in callbacks if not _only_uploads(callback)]
            hooks = (getattr(callback.on_save, "__func__", None) for callback in callbacks)
            if any(hook is not transformers.TrainerCallback.on_save for hook in hooks):
                self.wait_for_checkpoint()
        return type(self.callback_handler).on_save(self._handler_of(callbacks), args, state, control, **options)

    # The stock save, without the state

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self.wait_for_checkpoint()
        folder = _folders.checkpoint_of(self._get_output_dir(trial=trial), self.state.global_step)
        if holds_own_state(self) and not (self.args.save_on_each_node or self._keeps_stock_save):
            try:
                self._start_save(self._write_small_files(Path(folder_to_write(folder)), model, trial))
            except UnsupportedError as error:
                self._keep_stock_save(error)
        if not self._running_save:
            if self.args.should_save:
                _folders.remove_native_state(folder)
            super()._save_checkpoint(model, trial)
        elif not self._is_in_loop:
            self.wait_for_checkpoint()

    def _keep_stock_save(self, error: Exception) -> None:
        self._keeps_stock_save = True  # stopping here would lose the training so far
        warnings.warn(f"this run keeps the stock Trainer's checkpoints, since {error}", CheckpointWarning, stacklevel=1)

    def _write_small_files(self, folder: Path, model: Any, trial: Any) -> _Draft:
        trainer = {"global_steps": self.state.global_step, "framework": {"batch": live_batch(self)._asdict()}}
        draft = _Draft(folder, self.args.save_total_limit, {"model": None, "trainer": trainer})
        self.state.train_batch_size = self._train_batch_size  # a resume leaves it at the saved run's
        self._collect_model(draft.tree)
        Ranks().on_first(lambda: _folders.make_room(folder))
        with (
            replaced(self, "_save_draft", draft),
            replaced(self.args, "save_total_limit", None),
            replaced(self.state, "save_to_json", functools.partial(_folders.write_whole, self.state.save_to_json)),
        ):
            super()._save_checkpoint(model, trial)
        return draft

    def _collect_model(self, tree: dict[str, Any]) -> None:
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        tree["model"] = self.model_wrapped
        if _adapters.has_adapters(model):
            exports = tree["trainer"]["framework"]["adapters"] = _adapters.exports_of(model)
            tree["model"] = _adapters.without_base(model, exports)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self._save_draft is None:
            super().save_model(output_dir, _internal_call)
        elif self.args.should_save or getattr(self, "is_distributed_loading_by_transformers", False):
            self._save_all_but_weights(self._save_draft)

    def _save_all_but_weights(self, draft: _Draft) -> None:
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        with contextlib.ExitStack() as stack:
            scratch = stack.enter_context(_folders.scratch_in(draft.folder.parent))
            stack.enter_context(replaced(self.args, "save_total_limit", draft.limit))  # _save pickles the arguments
            if _adapters.has_adapters(model):
                write = functools.partial(_adapters.write_configs, model, scratch)
                stack.enter_context(replaced(model, "save_pretrained", lambda *_, **__: write()))
            self._save(str(scratch), state_dict={})
            if self.args.should_save:
                _folders.remove_empty_weights(scratch)
                _folders.move_files(scratch, draft.folder)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._save_draft is None:
            super()._save_optimizer_and_scheduler(output_dir)
        else:
            self._save_draft.tree["optimizer"] = self.optimizer
            self._save_draft.tree["trainer"]["lr_scheduler"] = self.lr_scheduler

    def _save_scaler(self, output_dir: str) -> None:
        if self._save_draft is None:
            super()._save_scaler(output_dir)
        elif scaler := self.accelerator.scaler and self.accelerator.scaler.state_dict():
            self._save_draft.tree["trainer"]["loss_scale"] = scaler["scale"]
            self._save_draft.tree["trainer"]["framework"]["scaler"] = scaler

    def _save_rng_state(self, output_dir: str) -> None:
        if self._save_draft is None:
            super()._save_rng_state(output_dir)
            return
        with tempfile.TemporaryDirectory() as scratch:  # the Trainer knows every device's generator
            super()._save_rng_state(scratch)
            generators = torch.load(next(Path(scratch).iterdir()), weights_only=False)  # written just now
        self._save_draft.tree["trainer"]["framework"]["rng_state"] = ost.PerRank(generators)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._save_draft is None:
            super()._push_from_checkpoint(checkpoint_folder)

    # The state

    def _settle_small_files(self, folder: Path) -> None:
        _folders.sync_files(folder)

    def _folder_of_state(self, folder: Path) -> Location:
        return folder

    def _rotate(self, newest: Path, best: str | None, limit: int | None) -> None:
        _folders.rotate(newest, best, limit)

    def _start_save(self, draft: _Draft) -> None:
        ranks, folder = Ranks(), draft.folder
        running = _Running(folder, copy.copy(self.state), contextlib.ExitStack())
        is_pushed = self.args.push_to_hub and self.args.hub_strategy != "end"

        def finish_small_files() -> None:
            if _folders.has_weights(folder) or not ("optimizer" in draft.tree or self.args.save_only_model):
                raise UnsupportedError(f"{type(self).__name__} or its model writes the state in a way of its own")
            progress = json.loads((folder / _folders.STATE_FILE).read_bytes())
            draft.tree["trainer"]["framework"]["trainer_state"] = progress
            self._settle_small_files(folder)

        def when_whole() -> None:
            if ranks.rank == 0:
                self._rotate(folder, running.progress.best_model_checkpoint, draft.limit)
            if ranks.rank == 0 and is_pushed:
                running.export = running.scratch.enter_context(_folders.scratch_in(folder.parent)) / "model"
                with contextlib.closing(open_state(folder)) as saved:
                    _native.convert(saved, os.fsencode(running.export), "hf")

        ranks.on_first(finish_small_files)
        running.pending = start_save(
            draft.tree, self._folder_of_state(folder), ranks, self.snapshot, DEFAULT_TIMEOUT, when_whole
        )
        self._running_save, self._polls_save = running, self._is_in_loop

    def _push_when_whole(self, running: _Running) -> None:
        """The stock method copies the checkpoint's weights into the run's folder, and uploads both."""
        is_busy = self.push_in_progress is not None and not self.push_in_progress.is_done()
        if running.export is None or (is_busy and not self.args.hub_always_push):
            return
        _folders.remove_weights(Path(self.args.output_dir))
        _folders.move_files(running.export, Path(self.args.output_dir))
        with replaced(self, "state", running.progress):
            super()._push_from_checkpoint(str(running.folder))
