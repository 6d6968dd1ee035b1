"""Which of the library's kinds a live optimizer is."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from optstate._native import training
from optstate.torch._core.protocols import SpanOptimizer


class KindState(NamedTuple):
    name: str
    is_like_weight: bool
    is_optional: bool
    enabled_by: str | None


class Kind(NamedTuple):
    """An optstate_optimizer_kind."""

    name: str
    torch_class: str | None
    counts_steps: bool
    states: list[KindState]

    @property
    def is_adam(self) -> bool:
        return self.name in ("adam", "adamw")

    def required_states(self, group: Mapping[str, Any]) -> list[str]:
        """What a parameter that has stepped must have, besides `step`."""
        wanted = (state for state in self.states if not state.is_optional)
        return [state.name for state in wanted if state.enabled_by is None or group.get(state.enabled_by)]

    def is_like_weight(self, field: str) -> bool:
        return any(state.name == field and state.is_like_weight for state in self.states)


KINDS = {row[0]: Kind(*row[:3], list(map(KindState._make, row[3]))) for row in training.kinds()}
_OF_CLASS = {getattr(torch.optim, kind.torch_class or "", None): kind for kind in KINDS.values()}


def inherited_kind(optimizer: Any) -> Kind | None:
    """That of the class of torch.optim that it is or extends. A subclass may do anything in its step."""
    kind = next((_OF_CLASS[base] for base in type(optimizer).__mro__ if base in _OF_CLASS), None)
    decoupled = any(group.get("decoupled_weight_decay") for group in optimizer.param_groups)
    return KINDS["adamw"] if kind and kind.is_adam and decoupled else kind


def live_kind(optimizer: Any) -> Kind | None:
    """None unless its update is known to be that kind's. A class's name proves nothing."""
    if isinstance(optimizer, SpanOptimizer):
        return KINDS[optimizer._kind()]
    stock: Any = next((base for base in type(optimizer).__mro__ if base in _OF_CLASS), None)
    # PyTorch puts a wrapper of `step` on each class that it has made an instance of.
    keeps_step = stock is not None and inspect.unwrap(type(optimizer).step) is inspect.unwrap(stock.step)
    return inherited_kind(optimizer) if keeps_step else None
