"""Walks a state beside a checkpoint's tree, and plans what a load reads and assigns."""

import os
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from optstate import _native
from optstate._checkpoint import Path
from optstate._errors import ArgumentError, MismatchError, escaped
from optstate._values import RankMap, StoredTensor, join_name
from optstate.torch._checkpoint.load import branches
from optstate.torch._checkpoint.load.optimizer import OptimizerLoad
from optstate.torch._checkpoint.load.reading import ABSENT, Reading, children, is_branch
from optstate.torch._checkpoint.load.values import refilled, sequence_like, typed_like
from optstate.torch._checkpoint.load.weights import Weights
from optstate.torch._checkpoint.objects import (
    ModuleView,
    Names,
    PerRank,
    is_optimizer,
    is_stateful,
    listed,
    plain_name,
)
from optstate.torch._core.protocols import SubtreeModule, leaving_subtrees_out
from optstate.torch._core.ranks import Ranks


def _is_plain_module(item: Any) -> bool:
    return isinstance(item, torch.nn.Module) and not isinstance(item, SubtreeModule)


def _loads_in_place(item: Any) -> bool:
    """Whether it is, or holds, something that a load fills rather than replaces."""
    if isinstance(item, (Mapping, list, tuple)):
        return any(map(_loads_in_place, item.values() if isinstance(item, Mapping) else item))
    return isinstance(item, (torch.Tensor, torch.Generator, PerRank)) or is_stateful(item) or is_optimizer(item)


class TreeLoad:
    """Plans a load. Each method takes a live item and what was saved for it, and returns what it will have become."""

    def __init__(self, handle: _native.State, state: Mapping[Any, Any], ranks: Ranks, searches: bool) -> None:
        """With `searches`, a `model` or an `optimizer` that the checkpoint lacks is looked for under other keys."""
        self.subtrees: list[tuple[str, SubtreeModule]] = []
        self._ranks = ranks
        self._names = Names(state)
        branches.nest_flattened(handle, state)
        self._root = handle.tree()
        self._top_keys = list(children(self._root))
        if searches:
            self._take_branches(handle, state)
        self.reading = Reading(handle)
        self._facts = handle.facts()
        self._saved_optimizers = branches.saved_optimizers(handle)
        self._modules: list[tuple[str, ModuleView, Any]] = []
        self._optimizers: list[OptimizerLoad] = []
        self._weights = Weights(self.reading, self._names, self._optimizers)
        self._later: list[Any] = []  # assignments that follow the modules' and the optimizers'

    def _take_branches(self, handle: _native.State, state: Mapping[Any, Any]) -> None:
        for key, suits, take in (
            ("optimizer", is_optimizer, branches.take_optimizer),
            ("model", _is_plain_module, branches.take_model),
        ):
            if suits(state.get(key)) and self._top_level(state, key)[1] is ABSENT and take(handle, state):
                self._root = handle.tree()

    def plan(self, state: Mapping[Any, Any], optional: Mapping[str, Any], filtered: bool) -> None:
        for key, item in state.items():
            self._assign(state, key, self._item(*self._top_level(state, key), item))
        for key, item in optional.items():
            if key in self._root:
                self._item(key, self._root[key], item)
        for name, view, saved in self._modules:
            self._module(name, view, saved)
        for load in self._optimizers:
            load.plan(self._weights.sources, filtered)
        self.reading.assignments += [self._weights.refresh_masters, *self._later]
        self.reading.close_report(self._root)

    def surplus_weights(self) -> list[str]:
        """What was saved for one of the state's modules and has no place in it."""
        prefixes = tuple(f"{name}/" for name, _, _ in self._modules if name)
        return [name for name in self.reading.report.unexpected if name.startswith(prefixes)]

    def misfit(self, path: Path) -> MismatchError:
        tops = escaped(", ".join(self._top_keys[:12])) or "nothing"
        notes = f"\nIts reader warns:{listed(self._facts['warnings'], 5)}" if self._facts["warnings"] else ""
        return MismatchError(
            f"{os.fspath(path)} does not fit the state:{listed(self.reading.problems)}{notes}\n"
            f"At its top level it has {tops}; `optstate inspect` lists every name. Nothing was loaded. "
            "model= and optimizer= take a branch of another name; strict=False loads the rest."
        )

    def _top_level(self, state: Mapping[Any, Any], key: Any) -> tuple[str, Any]:
        """The name and the contents of the branch that a key of the state stands for."""
        root, name, item = children(self._root), join_name("", key), state[key]
        if str(key) in root:
            return name, root[str(key)]
        if str(key) in (trainer := children(root.get("trainer"))):
            return join_name("trainer", key), trainer[str(key)]
        # A file may hold one state_dict() and nothing around it.
        if (
            is_optimizer(item)
            and sum(map(is_optimizer, state.values())) == 1
            and root.keys() >= {"state", "param_groups"}
        ):
            return "", self._root
        if _is_plain_module(item) and sum(map(_is_plain_module, state.values())) == 1:
            tensors = {plain_name(None, key) for key, saved in root.items() if isinstance(saved, StoredTensor)}
            if not tensors.isdisjoint(self._names.view(name, item).keys):
                return "", self._root
        return name, ABSENT

    def _assign(self, container: Any, key: Any, result: Any) -> None:
        if result is container[key]:
            return
        if not isinstance(container, (MutableMapping, list)):
            raise ArgumentError(f"{key!r} is in a {type(container).__name__}, which cannot be assigned to; use a dict")
        self._later.append(lambda: container.__setitem__(key, result))

    def _item(self, name: str, saved: Any, item: Any, own: bool = False) -> Any:
        """`own` is true inside a state_dict(), whose containers are not the caller's and may be rebuilt."""
        if _is_plain_module(item):
            self._modules.append((name, self._names.view(name, item), saved))
        elif saved is ABSENT:
            if not (isinstance(item, Mapping) and not item):  # some formats drop an empty dict
                self._absent(name, item)
        elif isinstance(item, SubtreeModule):
            self.reading.used.add(name)
            self.subtrees.append((name, item))
        elif isinstance(item, torch.Tensor):
            self._tensor(name, saved, item)
        elif is_optimizer(item):
            self._optimizer(name, saved, item)
        elif isinstance(item, PerRank):
            self._per_rank(name, saved, item)
        elif isinstance(item, torch.Generator):
            self._through(name, saved, item.get_state(), item.set_state)
        elif is_stateful(item):
            self._through(name, saved, item.state_dict(), item.load_state_dict)
        elif isinstance(item, Mapping) and (_loads_in_place(item) if own else item):
            return self._mapping(name, saved, item, own)
        elif isinstance(item, (list, tuple)) and _loads_in_place(item):
            return self._sequence(name, saved, item, own)
        else:
            return self._value(name, saved, item, own)
        return item

    def _absent(self, name: str, item: Any) -> None:
        if isinstance(item, Mapping) and not is_stateful(item):
            for key, child in item.items():
                self._item(join_name(name, key), ABSENT, child)
        else:
            self.reading.lacks(name)

    def _value(self, name: str, saved: Any, item: Any, own: bool) -> Any:
        self.reading.used.add(name)
        if isinstance(item, (int, float)) and isinstance(saved, StoredTensor) and saved.shape in ((), (1,)):
            return self.reading.new(saved, now=True).item()
        if isinstance(item, np.ndarray) and not own and item.flags.writeable and item.flags.c_contiguous:
            self._tensor(name, saved, torch.from_numpy(item))
            return item
        return typed_like(item, self.reading.new(saved))

    def _tensor(self, name: str, saved: Any, tensor: torch.Tensor) -> None:
        if isinstance(saved, (int, float)) and tensor.dim() == 0:
            self.reading.used.add(name)
            self._later.append(lambda: tensor.detach().fill_(saved))
            return
        if isinstance(saved, StoredTensor):
            saved = self._weights.masters.source_of([name], saved, tensor.dtype)
        if self.reading.into_tensor(name, saved, tensor):
            self._weights.sources[id(tensor)] = saved

    def _through(self, name: str, saved: Any, live: Any, restore: Any) -> None:
        """For an object that gives its state and takes it back."""
        known_problems = len(self.reading.problems)
        result = (
            self._mapping(name, saved, live, True) if isinstance(live, Mapping) else self._item(name, saved, live, True)
        )
        if isinstance(live, Mapping) or len(self.reading.problems) == known_problems:
            self._later.append(lambda: restore(result))

    def _mapping(self, name: str, saved: Any, mapping: Mapping[Any, Any], own: bool) -> Any:
        if not is_branch(saved):
            self.reading.lacks(name, "saved as a single entry, wanted as a dict")
            return mapping
        found, results = children(saved), {}
        for key, item in mapping.items():
            entry = found.pop(str(key), ABSENT)
            # PyTorch's schedulers gain and lose private fields from version to version.
            private = entry is ABSENT and own and str(key).startswith("_") and not _loads_in_place(item)
            results[key] = item if private else self._item(join_name(name, key), entry, item, own)
        if not own:
            for key, result in results.items():
                self._assign(mapping, key, result)
            return mapping
        for key in saved if isinstance(saved, dict) else ():
            if str(key) in found:
                results[key] = self._value(join_name(name, key), saved[key], None, own)
        return refilled(mapping, results) if isinstance(mapping, dict) else results

    def _sequence(self, name: str, saved: Any, items: list[Any] | tuple[Any, ...], own: bool) -> Any:
        found = children(saved)
        results = [self._item(join_name(name, i), found.get(str(i), ABSENT), item, own) for i, item in enumerate(items)]
        if own:
            results += [self._value(join_name(name, key), found[key], None, own) for key in list(found)[len(items) :]]
        elif isinstance(items, list):
            for i, result in enumerate(results):
                self._assign(items, i, result)
            return items
        return sequence_like(items, results)

    def _per_rank(self, name: str, saved: Any, entry: PerRank[Any]) -> None:
        found = children(saved) if isinstance(saved, dict) else {}
        if not found or not all(key.isdigit() for key in found):
            self.reading.lacks(name, "saved once for all ranks, wanted as ost.PerRank")
            return
        self.reading.used.add(name)
        count = max(self._facts["layout"]["ranks"] if isinstance(saved, RankMap) else 0, len(found))
        if count != self._ranks.count:
            self.reading.report.per_rank.append(name)
            self.reading.warn(
                f"{name} was saved for each of {count} ranks and there are now {self._ranks.count}, so it is left as "
                f"it is; optstate.open reads it as {name}/<rank>"
            )
            return
        rank = self._ranks.rank
        self._assign(vars(entry), "value", self._item(join_name(name, rank), found.get(str(rank), ABSENT), entry.value))

    def _optimizer(self, name: str, saved: Any, item: Any) -> None:
        if not isinstance(saved, dict) or "state" not in saved:
            self.reading.lacks(join_name(name, "state"))
            return
        self._optimizers.append(
            OptimizerLoad(self.reading, name, item, saved, self._names, self._saved_optimizers.get(name))
        )

    def _module(self, name: str, view: ModuleView, branch: Any) -> None:
        found = children(branch)
        saved_keys = {plain_name(None, key): key for key in found} | {key: key for key in found}
        tied: dict[int, list[tuple[str, Any]]] = {}
        results = dict(view.state_dict)
        indirect = view.has_load_hooks
        for plain, key in view.keys.items():
            item, saved_key = view.state_dict[key], saved_keys.get(plain, plain)
            entry = (join_name(name, saved_key), found.get(saved_key, ABSENT))
            if item is not None and (id(item) in view.parameters or id(item) in view.buffers):
                tied.setdefault(id(item), []).append(entry)
            else:
                indirect = True
                results[key] = self._item(*entry, item, own=True)
        for item in view.state_dict.values():
            if entries := tied.pop(id(item), None):
                self._weights.plan(item, entries)
        for path, subtree in view.subtrees.items():
            self._item(join_name(name, path) if path else name, found.get(path, ABSENT) if path else branch, subtree)
        if indirect:
            self.reading.assignments.append(lambda: _load_state_dict(view, results))


def _load_state_dict(view: ModuleView, results: dict[str, Any]) -> None:
    """For entries that only the module can put in place. The rest are its own tensors, so copying them does nothing."""
    with leaving_subtrees_out():
        view.module.load_state_dict(refilled(view.state_dict, results), strict=False)
