"""Loads a Trainer's model from any checkpoint-N, whose names need not be those of the live model."""

import contextlib
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

import optstate
import optstate.torch as ost
from optstate._errors import MismatchError
from optstate.torch._checkpoint.objects import listed, plain_name
from optstate.torch._core.placement import is_dtensor
from optstate.transformers import _adapters
from optstate.transformers._folders import MODEL_FILES, entries_like, is_native, state_of


def load_weights(model: Any, checkpoint: Path) -> None:
    if _adapters.has_adapters(model):
        _load_adapters(model, checkpoint)
        return
    is_pretrained = isinstance(model, transformers.PreTrainedModel) and bool(entries_like(checkpoint, MODEL_FILES))
    if is_pretrained and _is_rearranged_in_place(model):
        _load_pretrained(model, checkpoint)
        return
    try:
        ost.load({"model": model}, state_of(checkpoint))
    except MismatchError:
        if not is_pretrained:
            raise
        _load_pretrained(model, checkpoint)  # a family that has no table, or weights that its files leave out


def _is_rearranged_in_place(model: Any) -> bool:
    """transformers 5 transposes or cuts a few weights for their files, under the same names."""
    if transformers.__version__.startswith("4."):
        return False
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter

    converters = (step for step in get_model_conversion_mapping(model) if isinstance(step, WeightConverter))
    return any(step.source_patterns == step.target_patterns for step in converters)


def _share_out(module: nn.Module, entries: dict[str, Any], prefix: str, *_: Any) -> None:
    from torch.distributed.tensor import distribute_tensor

    for name, live in module._parameters.items():
        whole: Any = entries.get(prefix + name)
        if live is not None and is_dtensor(live) and whole is not None and not is_dtensor(whole):
            sharded: Any = live
            entries[prefix + name] = distribute_tensor(whole, sharded.device_mesh, sharded.placements)


@contextlib.contextmanager
def _taking_whole_tensors(model: nn.Module) -> Iterator[None]:
    """Lets load_state_dict fill shards."""
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_load_state_dict_pre_hook(_share_out))
        yield


def _refuse(checkpoint: Path, missing: list[str], unexpected: list[str]) -> None:
    problems = [f"{key}: not in the checkpoint" for key in sorted(missing)]
    problems += [f"{key}: in the checkpoint, and the model has no place for it" for key in sorted(unexpected)]
    if problems:
        raise MismatchError(
            f"{checkpoint} does not fit the model:{listed(problems, 10)}\nBuild the model as the saved run did. "
            "transformers.Trainer would leave these weights as they are, and go on."
        )


def _load_pretrained(model: Any, checkpoint: Path) -> None:
    """Only the model's class knows what it did to the names, so it builds a second model on the CPU."""
    kind: Any = next(base for base in type(model).__mro__ if not base.__name__.startswith("FSDP"))
    config = copy.deepcopy(model.config)
    saved, report = kind.from_pretrained(checkpoint, config=config, dtype=model.dtype, output_loading_info=True)
    _refuse(checkpoint, report["missing_keys"], report["unexpected_keys"])
    with _taking_whole_tensors(model):
        model.load_state_dict(saved.state_dict())


def _saved_keys(checkpoint: Path) -> set[str]:
    with optstate.open(state_of(checkpoint)) as saved:
        return {plain_name(None, name.removeprefix("model/")) for name in saved if name.startswith("model/")}


def _read_weights(checkpoint: Path) -> dict[str, torch.Tensor]:
    state: dict[str, Any] = {"model": None}
    ost.load(state, state_of(checkpoint))
    return dict(state["model"])


def _load_adapters(model: Any, checkpoint: Path) -> None:
    trained, saved = _adapters.trained_keys(model), _saved_keys(checkpoint)
    if trained <= saved or is_native(checkpoint):
        ost.load({"model": _adapters.part_of(model, saved | trained)}, state_of(checkpoint))
        return
    before = {key: item._version for key, item in _adapters.entries_of(model).items() if key in trained}
    with _taking_whole_tensors(model):
        unexpected = _adapters.load_exports(model, checkpoint, lambda: _read_weights(checkpoint))
    after = _adapters.entries_of(model)
    _refuse(checkpoint, [key for key, version in before.items() if after[key]._version == version], unexpected)
