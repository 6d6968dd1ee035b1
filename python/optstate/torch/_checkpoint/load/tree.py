"""Walks a state beside a checkpoint's tree, and plans what a load reads and assigns."""

import collections
import functools
import os
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from optstate import _native
from optstate._checkpoint import Globs, Path
from optstate._errors import ArgumentError, MismatchError, escaped
from optstate._native import training
from optstate._values import RankMap, StoredTensor, join_name
from optstate.torch._checkpoint.load import branches
from optstate.torch._checkpoint.load.buffers import RankBuffers
from optstate.torch._checkpoint.load.embeddings import Embeddings
from optstate.torch._checkpoint.load.forms import (
    is_data,
    is_data_tensor,
    is_of_other_form,
    is_plain_module,
    is_sequence,
    loads_in_place,
)
from optstate.torch._checkpoint.load.live_names import fit_model
from optstate.torch._checkpoint.load.modules import NO_PLACE, ModuleLoad, partly_loaded
from optstate.torch._checkpoint.load.optimizer import OptimizerLoad
from optstate.torch._checkpoint.load.reading import (
    ABSENT,
    Reading,
    children,
    is_branch,
    loses_precision,
    torch_dtype,
)
from optstate.torch._checkpoint.load.surplus import Keys, Surplus
from optstate.torch._checkpoint.load.values import example_in, refilled, sequence_like, typed_like
from optstate.torch._checkpoint.load.weights import Weights
from optstate.torch._checkpoint.objects import (
    Names,
    PerRank,
    is_optimizer,
    is_stateful,
    listed,
    plain_name,
)
from optstate.torch._core.placement import PLAIN, held_by, is_expanded
from optstate.torch._core.protocols import SubtreeModule
from optstate.torch._core.ranks import Ranks

_NO_OBJECT = "in the checkpoint, and the state has no object to load it into"


class TreeLoad:
    """Plans a load. Each method takes a live item and what was saved for it, and returns what it will have become."""

    def __init__(
        self,
        handle: _native.State,
        state: Mapping[Any, Any],
        ranks: Ranks,
        strict: bool,
        options: Mapping[str, Any],
        grow: Globs,
    ) -> None:
        self.modules: list[ModuleLoad] = []
        self.surplus = Surplus()
        self.subtrees: list[tuple[str, SubtreeModule]] = []
        self._ranks = ranks
        self._names = Names(state)
        branches.nest_flattened(handle, state)
        self._root = handle.tree()
        self._tops = children(self._root)
        self._top_keys = list(self._tops)
        self._sorts = collections.Counter(
            sort for item in state.values() for sort in (is_optimizer, is_plain_module) if sort(item)
        )
        # What `exclude` left out must not be replaced by its likeness, as a model by its averaged copy.
        if not options.get("exclude"):
            self._take_branches(handle, state)
        self._fit_models(handle, state)
        filtered = bool(options.get("include") or options.get("exclude"))
        self.reading = Reading(handle, is_strict=strict, is_filtered=filtered, grow=grow)
        self.embeddings = Embeddings(self.reading, self._root, self.subtrees)
        self._may_shrink = strict and not filtered
        self._facts = handle.facts()
        self._saved_optimizers = branches.saved_optimizers(handle)
        self._saved_models = set(training.branches(handle)[0])
        self._optimizers: list[OptimizerLoad] = []
        self._weights = Weights(self.reading, self._names, self._optimizers)
        self._buffers = RankBuffers(self.reading, self._root, ranks)
        self._later: list[Any] = []  # assignments that follow the modules' and the optimizers'
        self._objects: list[Any] = []  # those that take their state back
        self._reshaped: list[str] = []  # names of what is replaced by something of another form
        self._dropped: list[str] = []  # names of live entries that the saved object no longer had
        self._twins: set[int] = set()  # ids of the tensors that stand in for one whose memory another entry fills

    def _take_branches(self, handle: _native.State, state: Mapping[Any, Any]) -> None:
        for key, suits, take in (
            ("optimizer", is_optimizer, branches.take_optimizer),
            ("model", is_plain_module, branches.take_model),
        ):
            if suits(state.get(key)) and self._top_level(state, key)[1] is ABSENT and take(handle, state):
                self._root = handle.tree()
                self._tops = children(self._root)

    def _fit_models(self, handle: _native.State, state: Mapping[Any, Any]) -> None:
        found: dict[int, str] = {}
        for key, item in state.items():
            if is_plain_module(item):
                name, saved = self._top_level(state, key)
                # A bare state_dict() may have no name in common with its model yet.
                found[id(item)] = "" if saved is ABSENT and self._sorts[is_plain_module] == 1 else name
        changes = [fit_model(handle, found.get(id(view.module), view.name), view) for view in self._names.views()]
        if any(changes):
            self._root = handle.tree()
            self._tops = children(self._root)

    def plan(self, state: Mapping[Any, Any], optional: Mapping[str, Any]) -> None:
        for key, item in state.items():
            self._assign(state, key, self._item(*self._top_level(state, key), item))
        own_objects = len(self._objects)
        for key, item in optional.items():
            if key in self._root:
                self._item(key, self._root[key], item)
        del self._objects[own_objects:]  # a later load need not have these, so nothing would clear their marks
        for module in self.modules:
            module.plan(self._item, self.surplus, self.embeddings)
        for load in self._optimizers:
            load.plan(self._weights.sources, self.surplus, self.embeddings.states)

    def read(self) -> None:
        self.reading.close_report(self._root)
        self.reading.read()

    def assign(self) -> Keys:
        """Returns the saved keys that each module's own code had no place for."""
        self.reading.touched += [*self._weights.handed_over, *self._objects]
        self.reading.touched += [module.view.module for module in self.modules]
        self.reading.touched += [load.holder for load in self._optimizers]
        for placement in self.reading.placements:
            placement()
        refused = {module.name: module.finish() for module in self.modules if module.runs_own_code}
        self.reading.report.unexpected += [join_name(name, key) for name, keys in refused.items() for key in keys]
        for assignment in (*self.reading.assignments, self._weights.refresh_masters, *self._later):
            assignment()
        return refused

    def misfit(self, path: Path) -> MismatchError:
        tops = escaped(", ".join(self._top_keys[:12])) or "nothing"
        notes = f"\nIts reader warns:{listed(self._facts['warnings'], 5)}" if self._facts["warnings"] else ""
        return MismatchError(
            f"{os.fspath(path)} does not fit the state:{listed(self.reading.problems)}{notes}\n"
            f"At its top level it has {tops}; `optstate inspect` lists every name. Nothing was loaded. "
            "model= and optimizer= take a branch of another name; exclude= leaves out what is not wanted; "
            "None in the state takes whatever was saved; strict=False loads the rest."
        )

    def _top_level(self, state: Mapping[Any, Any], key: Any) -> tuple[str, Any]:
        """The name and the contents of the branch that a key of the state stands for."""
        root, name, item = self._tops, join_name("", key), state[key]
        if str(key) in root:
            return name, root[str(key)]
        if str(key) in (trainer := children(root.get("trainer"))):
            return join_name("trainer", key), trainer[str(key)]
        # A file may hold one state_dict() and nothing around it.
        if is_optimizer(item) and self._sorts[is_optimizer] == 1 and root.keys() >= {"state", "param_groups"}:
            return "", self._root
        if is_plain_module(item) and self._sorts[is_plain_module] == 1:
            tensors = {plain_name(None, key) for key, saved in root.items() if isinstance(saved, StoredTensor)}
            view = self._names.view(name, item)
            if not tensors.isdisjoint([*view.keys, *(f"{path}.weight" for path in view.subtrees)]):
                return "", self._root
        return name, ABSENT

    def _assign(self, container: Any, key: Any, result: Any) -> None:
        if result is container[key]:
            return
        if not isinstance(container, (MutableMapping, list)):
            raise ArgumentError(f"{key!r} is in a {type(container).__name__}, which cannot be assigned to; use a dict")

        def assign() -> None:
            if not (id(result) in self._twins and torch.equal(result, container[key])):
                container[key] = result

        self._later.append(assign)

    def _item(self, name: str, saved: Any, item: Any, own: bool = False) -> Any:
        """`own` is true inside a state_dict(), whose containers are not the caller's and may be rebuilt."""
        if is_plain_module(item):
            self.modules.append(
                ModuleLoad(name, self._names.view(name, item), saved, self.reading, self._weights, self._buffers)
            )
        elif saved is ABSENT:
            if not (isinstance(item, Mapping) and not item):  # some formats drop an empty dict
                self._absent(name, item)
        elif isinstance(item, SubtreeModule):
            self.reading.used.add(name)
            self.subtrees.append((name, item))
        elif isinstance(item, torch.Tensor):
            return self._tensor(name, saved, item, own)
        elif is_optimizer(item):
            self._optimizer(name, saved, item)
        elif isinstance(item, PerRank):
            self._per_rank(name, saved, item)
        elif isinstance(item, torch.Generator):
            self._through(name, saved, item, item.get_state(), item.set_state)
        elif is_stateful(item):
            self._through(name, saved, item, item.state_dict(), item.load_state_dict)
        elif own and self.reading.is_strict and is_of_other_form(saved, item) and is_data(item):
            return self._value(name, saved, item, own)
        elif isinstance(item, Mapping) and own and loads_in_place(item):
            return self._own_mapping(name, saved, item, may_shrink=True)
        elif isinstance(item, Mapping) and not own and item:
            self._mapping(name, saved, item)
        elif isinstance(item, (list, tuple)) and loads_in_place(item):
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
        if isinstance(item, np.ndarray) and not own and item.size and item.flags.writeable and item.flags.c_contiguous:
            self.reading.into_tensor(name, saved, torch.from_numpy(item))
            return item
        return typed_like(item, self.reading.new(saved))

    @functools.cached_property
    def _addresses(self) -> set[int]:
        """Of the memory that is filled in place: the modules', and that of the tensors planned so far."""
        tensors = (
            item
            for view in self._names.views()
            for item in view.state_dict.values()
            if type(item) in PLAIN and (id(item) in view.parameters or id(item) in view.buffers)
        )
        return {tensor.data_ptr() for tensor in tensors if tensor.layout is torch.strided}

    def _is_replaced(self, saved: Any, tensor: torch.Tensor, own: bool) -> bool:
        """An object's load_state_dict is given what was saved, where that does not go into the live tensor."""
        if self.reading.outgrows(saved, tensor):
            return True
        if not (own and is_data_tensor(tensor)):
            return False
        if not isinstance(saved, StoredTensor):
            is_number = isinstance(saved, int) or (isinstance(saved, float) and tensor.is_floating_point())
            return self.reading.is_strict and not (is_number and tensor.dim() == 0)
        if saved.shape != tensor.shape:
            return self.reading.is_strict
        stored = torch_dtype(saved.dtype)
        is_narrower = stored.is_floating_point != tensor.is_floating_point() or stored.is_complex != tensor.is_complex()
        return is_narrower or loses_precision(stored, tensor.dtype) or is_expanded(tensor)

    def _tensor(self, name: str, saved: Any, tensor: torch.Tensor, own: bool) -> Any:
        growth = self.reading.growth
        grows = growth.applies([name], saved, tensor)
        if not grows and self._is_replaced(saved, tensor, own):
            self._reshaped.append(name)
            return self.reading.like(name, saved, tensor)
        if isinstance(saved, (int, float)) and tensor.dim() == 0:
            self.reading.used.add(name)
            self._later.append(lambda: tensor.detach().fill_(saved))
            return tensor
        if isinstance(saved, StoredTensor) and self._weights.masters.are_known:
            saved = self._weights.masters.source_of([name], saved, tensor.dtype)
        if grows:
            is_moment = self._in_optimizer(name) and not name.endswith(("/master", ".master"))
            saved = (
                growth.with_zeros(saved, held_by(name, tensor).shape[0])
                if is_moment
                else growth.of_weight([name], saved, tensor)
            )
        target = tensor
        if is_data_tensor(tensor) and tensor.numel():
            # Such as `best = model.state_dict()`, which shares the weights' memory until the run first replaces it.
            if (address := tensor.data_ptr()) in self._addresses:
                target = torch.empty_like(tensor)
                self._twins.add(id(target))
            self._addresses.add(address)
        if not self.reading.into_tensor(name, saved, target):
            self._twins.discard(id(target))
            return tensor
        self._weights.note(tensor, saved)
        return target

    def _through(self, name: str, saved: Any, item: Any, live: Any, restore: Any) -> None:
        """For an object that gives its state and takes it back."""
        problems, reshaped, dropped = len(self.reading.problems), len(self._reshaped), len(self._dropped)
        if isinstance(live, Mapping):
            result = self._own_mapping(name, saved, live, may_shrink=False)
        else:
            result = self._item(name, saved, live, own=True)
        changes, gone = self._reshaped[reshaped:], self._dropped[dropped:]

        def hand_over() -> None:
            try:
                restore(result)
            except Exception as error:
                if not changes and not gone:
                    raise
                raise MismatchError(
                    f"{name}: {type(item).__name__} does not take what was saved ({type(error).__name__}: {error}). "
                    f"These differ from its own:{listed(changes + gone, 10)}"
                ) from error
            now = branches.entries(name, item.state_dict()) if gone else ()
            present = {ancestor for entry, _ in now for ancestor in branches.lineage(entry)}
            if kept := [entry for entry in gone if entry in present]:
                raise partly_loaded([f"{entry}: not in the checkpoint" for entry in kept])

        if isinstance(live, Mapping) or len(self.reading.problems) == problems:
            self._later.append(hand_over)
            self._objects.append(item)

    def _in_optimizer(self, name: str) -> bool:
        """Whether it is in an optimizer's state_dict(), whose form PyTorch fixes."""
        return any(ancestor in self._saved_optimizers for ancestor in branches.lineage(name))

    def _is_of_module(self, name: str, mapping: Mapping[Any, Any], found: dict[str, Any]) -> bool:
        if name == "model" or hasattr(mapping, "_metadata"):
            return True
        first = next((saved for saved in found.values() if isinstance(saved, StoredTensor)), None)
        if first is None or not self.reading.is_native:
            return name in self._saved_models
        return "role" in self.reading.handle.attributes(first.address)

    def _own_mapping(self, name: str, saved: Any, mapping: Mapping[Any, Any], may_shrink: bool) -> Any:
        """The keys at the top of a state_dict() are the object's fields, and those below them are its data."""
        if not is_branch(saved):
            self.reading.lacks(name, "saved as a single entry, wanted as a dict")
            return mapping
        found, results = children(saved), {}
        may_shrink = may_shrink and self._may_shrink and not self._in_optimizer(name)
        may_shrink = may_shrink and not self._is_of_module(name, mapping, found)
        for key, item in mapping.items():
            entry, child = found.get(str(key), ABSENT), join_name(name, key)
            if entry is ABSENT and may_shrink and is_data(item):
                self._dropped.append(child)
            elif entry is ABSENT and str(key).startswith("_") and not loads_in_place(item):
                results[key] = item  # PyTorch's schedulers gain and lose private fields from version to version
            else:
                results[key] = self._item(child, entry, item, own=True)
        keys = {str(key): key for key in mapping}
        for key in saved if isinstance(saved, dict) else ():
            if str(key) not in keys:
                keys[str(key)] = key
                results[key] = self._gained(name, key, saved[key], mapping)
        if self.reading.is_native:  # whose order is the saved one
            results = {keys[key]: results[keys[key]] for key in found if key in keys} | results
        return refilled(mapping, results) if isinstance(mapping, dict) else results

    def _gained(self, parent: str, key: Any, saved: Any, container: Any) -> Any:
        """An entry that the live container lacks. A tensor goes to the device of the first one there."""
        name = join_name(parent, key)
        if isinstance(saved, RankMap):
            entry: PerRank[Any] = PerRank(None)
            self._per_rank(name, saved, entry)
            return entry
        is_mapping = isinstance(container, Mapping)
        first = next(iter(container.values() if is_mapping else container), None)
        loaded = self.reading.like(name, saved, first if torch.is_tensor(first) else None)
        return typed_like(example_in(container, key), loaded) if is_mapping else loaded

    def _mapping(self, name: str, saved: Any, mapping: Mapping[Any, Any]) -> None:
        if not is_branch(saved):
            self.reading.lacks(name, "saved as a single entry, wanted as a dict")
            return
        found, keys = children(saved), set(map(str, mapping))
        for key, item in mapping.items():
            self._assign(mapping, key, self._item(join_name(name, key), found.get(str(key), ABSENT), item))
        # `trainer` is where a reader puts whatever a framework kept, to be picked from.
        is_fixed = self._in_optimizer(name) and name.removesuffix("/state") not in self._saved_optimizers
        is_fixed |= name in self._saved_optimizers or (name == "trainer" and "framework" in found)
        if not is_fixed and isinstance(saved, dict):
            left = [key for key in found if key not in keys]
            self.surplus.offer(name, left, lambda unclaimed: self._grow(name, saved, mapping, unclaimed))

    def _grow(self, name: str, saved: dict[Any, Any], mapping: Any, unclaimed: list[str]) -> None:
        keys = {str(key): key for key in saved}
        is_of_module = self._is_of_module(name, mapping, children(saved))
        has_modules = any(map(is_plain_module, mapping.values()))
        has_optimizers = any(map(is_optimizer, mapping.values()))
        are_objects = not (has_modules or has_optimizers) and all(map(is_stateful, mapping.values()))
        for key in map(keys.__getitem__, unclaimed):
            child, entry = join_name(name, key), saved[key]
            is_optimizers = child in self._saved_optimizers
            is_modules = not is_optimizers and self._is_of_module(child, {}, children(entry))
            if is_of_module:
                self.reading.has_no_place(child, NO_PLACE)
            elif (
                (is_optimizers and has_optimizers) or (is_modules and has_modules) or (are_objects and is_branch(entry))
            ):
                self.reading.has_no_place(child, _NO_OBJECT)
            elif is_optimizers or (is_modules and not is_data(mapping)):
                continue  # as at the top level, a load may take the model and leave the optimizer
            elif not isinstance(mapping, MutableMapping):
                self.reading.has_no_place(child, f"in the checkpoint, and a {type(mapping).__name__} cannot gain it")
            else:
                self._later.append(functools.partial(mapping.__setitem__, key, self._gained(name, key, entry, mapping)))

    def _sequence(self, name: str, saved: Any, items: list[Any] | tuple[Any, ...], own: bool) -> Any:
        found, kept = children(saved), items
        holds_data = is_data(items)
        is_whole = is_sequence(saved)
        if holds_data and is_whole and self._may_shrink:
            kept = items[: len(found)]
        left = list(found)[len(items) :] if is_whole or own else []
        # Once the length differs, an item need not be the one that was saved at its position.
        is_rebuilt = own or (holds_data and (len(kept) < len(items) or bool(left)))
        if len(kept) < len(items) or left:
            self._reshaped.append(name)
        if is_whole and not is_branch(saved):
            self.reading.used.add(name)
        results = [
            self._item(join_name(name, i), found.get(str(i), ABSENT), item, is_rebuilt) for i, item in enumerate(kept)
        ]
        if is_rebuilt:
            results += [self._gained(name, key, found[key], items) for key in left]
        else:
            self.surplus.offer(name, left, functools.partial(self._refuse_items, name))
        if own or not isinstance(items, list):
            return sequence_like(items, results)
        if is_rebuilt:
            self._later.append(lambda: items.__setitem__(slice(None), results))
        else:
            for i, result in enumerate(results):
                self._assign(items, i, result)
        return items

    def _refuse_items(self, name: str, keys: list[str]) -> None:
        for key in keys:
            self.reading.has_no_place(join_name(name, key), _NO_OBJECT)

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
