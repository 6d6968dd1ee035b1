"""The Trainer finds its place in the data from the step count, so a resumed run must keep its global batch."""

import math
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate.data_loader import DataLoaderDispatcher, SeedableRandomSampler, get_sampler
from torch.utils.data import IterableDataset, SequentialSampler
from transformers.trainer_utils import has_length

import optstate
from optstate._errors import CheckpointWarning, MismatchError
from optstate.transformers._folders import state_of

_MOST_ACCUMULATION = 4096
_RESTART = "or pass ignore_data_skip=True, which starts the epoch again with the batch of the arguments"


class Batch(NamedTuple):
    size: int  # of one rank
    accumulation: int
    ranks: int  # that each take their own samples

    @property
    def total(self) -> int:
        return self.size * self.accumulation * self.ranks

    def __str__(self) -> str:
        return f"{self.total} ({self.ranks} ranks x {self.size} samples x {self.accumulation} accumulation steps)"


def _data_ranks(trainer: Any) -> int:
    if trainer.accelerator.split_batches:
        return 1
    args = trainer.args
    return int(
        trainer.get_total_train_batch_size(args) // trainer._train_batch_size // args.gradient_accumulation_steps
    )


def _saved_data_ranks(trainer: Any, processes: int) -> int:
    """Takes the model to have been split over as many as it is now."""
    ranks = processes * _data_ranks(trainer) // int(trainer.args.world_size)
    return 1 if trainer.accelerator.split_batches else max(ranks, 1)


def live_batch(trainer: Any) -> Batch:
    return Batch(trainer._train_batch_size, trainer.args.gradient_accumulation_steps, _data_ranks(trainer))


def recorded_batch(checkpoint: Path) -> Batch | None:
    with optstate.open(state_of(checkpoint)) as saved:
        fields = [saved.get(f"trainer/framework/batch/{field}") for field in Batch._fields]
    return Batch(*fields) if all(fields) else None  # type: ignore[arg-type]


def _batch_of_arguments(trainer: Any, file: Path) -> Batch:
    """The pickle is read as data. A resize copies it as it is, and keeps the global batch."""
    with optstate.open(file) as saved:
        fields = saved["value"]["state"]
    processes = (fields.get("distributed_state") or {}).get("state", {}).get("num_processes", 1)
    size = fields["per_device_train_batch_size"] * max(fields.get("_n_gpu", 1), 1)
    return Batch(size, fields["gradient_accumulation_steps"], _saved_data_ranks(trainer, processes))


def _count_epoch(samples: int, batch: Batch, drop_last: bool) -> tuple[int, int]:
    """Its batches on each rank, and its steps."""
    batches = max((math.floor if drop_last else math.ceil)(samples / (batch.size * batch.ranks)), 1)
    return batches, math.ceil(batches / batch.accumulation)


def _explains_epoch(trainer: Any, batch: Batch, progress: Any) -> bool:
    batches, steps = _count_epoch(len(trainer.train_dataset), batch, trainer.args.dataloader_drop_last)
    epochs, step = divmod(progress.global_step, steps)
    return math.isclose(epochs + step * batch.accumulation / batches, progress.epoch or 0)


def stock_batch(trainer: Any, checkpoint: Path, progress: Any) -> Batch | None:
    """No file is sure to have it: sharded FSDP saves no arguments, and after a resume they and trainer_state.json
    may differ on the size. So it is the one that gives the saved epoch."""
    file, size = checkpoint / "training_args.bin", progress.train_batch_size
    named = _batch_of_arguments(trainer, file) if file.exists() else None
    if not size or not has_length(trainer.train_dataset):
        return named
    if named:
        return next(
            (each for each in (named, named._replace(size=size)) if _explains_epoch(trainer, each, progress)), named
        )
    with optstate.open(state_of(checkpoint)) as saved:
        ranks = _saved_data_ranks(trainer, saved.layout["ranks"] or 1)
    batches = (Batch(size, accumulation, ranks) for accumulation in range(1, _MOST_ACCUMULATION + 1))
    fitting = [each for each in batches if _explains_epoch(trainer, each, progress)]
    asked = trainer.args.train_batch_size * trainer.args.gradient_accumulation_steps * _data_ranks(trainer)
    return next((each for each in fitting if each.total == asked or len(fitting) == 1), None)


def keep_global_batch(trainer: Any, checkpoint: Path, saved: Batch) -> None:
    """Changes the arguments if they give another global batch. One rank's batch never grows, since it may not fit."""
    args, ranks = trainer.args, _data_ranks(trainer)
    asked = Batch(args.train_batch_size, args.gradient_accumulation_steps, ranks)
    largest = min(asked.size, saved.size) if args.auto_find_batch_size else asked.size
    if asked.total == saved.total and asked.size == largest:
        return
    devices = max(args.n_gpu, 1)
    if saved.total % (ranks * devices):
        raise MismatchError(
            f"{checkpoint} was trained with a global batch of {saved}, which {ranks * devices} ranks cannot share. "
            f"Resume on a number of ranks that divides {saved.total}, {_RESTART}"
        )
    share = saved.total // (ranks * devices)
    size = next(size for size in range(max(largest // devices, 1), 0, -1) if share % size == 0)
    settings = f"per_device_train_batch_size={size} and gradient_accumulation_steps={share // size}"
    cause = f"{checkpoint} was trained with a global batch of {saved}, and the arguments give {asked}"
    if type(trainer).get_train_dataloader.__module__ != "transformers.trainer":  # it may derive more from them
        raise MismatchError(f"{cause}. To keep the place in the data, set {settings}; {_RESTART}")
    warnings.warn(f"{cause}. To keep the place in the data, the run takes {settings}", CheckpointWarning, stacklevel=1)
    args.per_device_train_batch_size, args.gradient_accumulation_steps = size, share // size
    if trainer.is_deepspeed_enabled:
        config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
        config.update(train_micro_batch_size_per_gpu=size, gradient_accumulation_steps=share // size)
        config["train_batch_size"] = share * args.world_size


def _has_same_order(loader: Any, saved: Batch, live: Batch) -> bool:
    """Whether the samples come in one order, however they are dealt out."""
    if not isinstance(loader.dataset, IterableDataset):
        return type(get_sampler(loader)) in (SeedableRandomSampler, SequentialSampler, range, list)
    # Workers take turns batch by batch, and without dispatching a data set may be shared out by its files.
    is_one_stream = isinstance(loader, DataLoaderDispatcher) or saved.ranks == live.ranks
    return is_one_stream and (loader.num_workers <= 1 or saved.size == live.size)


def check_place(
    trainer: Any, loader: torch.utils.data.DataLoader[Any], checkpoint: Path, saved: Batch, step: int
) -> None:
    """Raises unless skipping `step` steps of this loader leads to the saved run's next global batch."""
    live = live_batch(trainer)
    if live == saved:
        return
    places = [(0, step)] * 2
    if has_length(loader):
        samples, drop_last = trainer.num_examples(loader), trainer.args.dataloader_drop_last
        places = [divmod(step, _count_epoch(samples, each, drop_last)[1]) for each in (saved, live)]
    if live.total != saved.total:
        cause = "the global batch differs"
    elif places[0] != places[1]:
        cause = "dataloader_drop_last gives an epoch another number of steps"
    elif places[0][1] and not _has_same_order(loader, saved, live):
        cause = "the order of this loader's samples may depend on how they are dealt out"
    else:
        return
    raise MismatchError(
        f"{checkpoint} was trained with a global batch of {saved}. With {live} its place in the data is lost: {cause}. "
        f"Resume with the saved ranks and sizes, {_RESTART}"
    )
