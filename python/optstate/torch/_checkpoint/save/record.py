"""What a save writes down of a state's meaning: its models, and the kind and the weights of each optimizer."""

import collections
from typing import Any

import torch

from optstate import _native
from optstate._native import training
from optstate._values import encode_name, join_name
from optstate.torch._checkpoint.kinds import live_kind
from optstate.torch._checkpoint.objects import ModuleView


class Record:
    """Is told of each object under the name that it is saved by, in any order. `write` may run on any thread."""

    def __init__(self) -> None:
        self._models: list[tuple[str, ModuleView]] = []
        self._tensors: dict[int, tuple[str, torch.Tensor]] = {}
        self._optimizers: list[tuple[str, str | None, str, dict[int, Any]]] = []
        self._optimizer_names: dict[int, str] = {}
        self._schedulers: list[tuple[str, Any]] = []

    def add_model(self, name: str, view: ModuleView) -> None:
        self._models.append((name, view))

    def add_tensor(self, name: str, tensor: torch.Tensor) -> None:
        self._tensors.setdefault(id(tensor), (name, tensor))

    def add_optimizer(self, name: str, wrappers: tuple[Any, ...], holder: Any, keys: dict[int, Any]) -> None:
        """`keys` has the key of each parameter's state, by the parameter's id."""
        kind = live_kind(holder)
        self._optimizers.append((name, kind.name if kind else None, type(holder).__name__, keys))
        self._optimizer_names.update(dict.fromkeys(map(id, (*wrappers, holder)), name))

    def add_stateful(self, name: str, item: Any) -> None:
        scheduler = getattr(item, "scheduler", item)  # as Accelerate wraps one
        if isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler):
            self._schedulers.append((name, getattr(scheduler, "optimizer", None)))

    def write(self, handle: _native.State) -> None:
        places: dict[int, tuple[str, str]] = {}
        for name, view in reversed(self._models):  # the first that holds a parameter owns it
            places.update({ours: (name, key) for ours, key in view.parameters.items()})
        for name, _ in self._models:
            training.record_model(handle, encode_name(name))
        for name, kind, class_name, keys in self._optimizers:
            self._write_optimizer(handle, encode_name(name), (kind, class_name), keys, places)
        for name, optimizer in self._schedulers:
            if id(optimizer) in self._optimizer_names:
                training.record_scheduler(handle, encode_name(name), encode_name(self._optimizer_names[id(optimizer)]))

    def _write_optimizer(
        self,
        handle: _native.State,
        name: bytes,
        what: tuple[str | None, str],
        keys: dict[int, Any],
        places: dict[int, tuple[str, str]],
    ) -> None:
        models = collections.Counter(places[ours][0] for ours in keys if ours in places)
        # Tensors that are in no module have their full names as keys, which suits the top level as their model.
        is_loose = any(ours in self._tensors for ours in keys)
        model = models.most_common(1)[0][0] if models else "" if is_loose else None
        owner = None if model is None else encode_name(model)
        training.record_optimizer(handle, name, *what, owner)
        for ours, key in keys.items():
            place = places.get(ours)
            if place != (model, key) and isinstance(key, str) and (place or ours in self._tensors):
                weight = join_name(*place) if place else self._tensors[ours][0]
                training.record_owner(handle, name, encode_name(key), encode_name(weight))
