"""Which live entries a load fills, which it may replace, and whether a saved one has their form."""

from collections.abc import Mapping
from typing import Any

import torch

from optstate.torch._checkpoint.load.reading import (
    children,
    is_branch,
    is_unsharded,
)
from optstate.torch._checkpoint.objects import (
    PerRank,
    is_optimizer,
    is_stateful,
)
from optstate.torch._core.protocols import SubtreeModule


def is_plain_module(item: Any) -> bool:
    return isinstance(item, torch.nn.Module) and not isinstance(item, SubtreeModule)


def loads_in_place(item: Any) -> bool:
    """Whether it is, or holds, something that a load fills rather than replaces."""
    if isinstance(item, (Mapping, list, tuple)):
        return any(map(loads_in_place, item.values() if isinstance(item, Mapping) else item))
    return isinstance(item, (torch.Tensor, torch.Generator, PerRank)) or is_stateful(item) or is_optimizer(item)


def is_data_tensor(item: Any) -> bool:
    """Whether another tensor can take its place: no optimizer holds it, and it is all of what was saved."""
    return type(item) is torch.Tensor and not item.requires_grad and item.layout is torch.strided and is_unsharded(item)


def is_data(item: Any) -> bool:
    if isinstance(item, (Mapping, list, tuple)) and not is_stateful(item):
        return all(map(is_data, item.values() if isinstance(item, Mapping) else item))
    return is_data_tensor(item) or not loads_in_place(item)


def is_sequence(saved: Any) -> bool:
    """Some formats keep a list as a dict of its positions."""
    keys = list(children(saved))
    return isinstance(saved, (list, tuple)) or (bool(keys) and keys == list(map(str, range(len(keys)))))


def is_of_other_form(saved: Any, item: Any) -> bool:
    if not is_branch(saved):
        return True
    if isinstance(item, (list, tuple)):
        return not is_sequence(saved)
    return isinstance(item, Mapping) and not isinstance(saved, dict) and children(saved).keys() != set(map(str, item))
