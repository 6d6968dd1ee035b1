"""Goes through the objects of a state, and takes their values and a list of their tensors.

It runs in full at every save, on the caller's thread, so it does little for each tensor: it notes a label. What follows
from the labels is kept between saves in layout.py, and describe.py makes the pieces.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from optstate._errors import UnsupportedError
from optstate._values import InertObject, RankMap, Shape, join_name
from optstate.torch._checkpoint import subclasses
from optstate.torch._checkpoint.load_hooks import UNVERSIONED, VERSIONS, versions_of
from optstate.torch._checkpoint.objects import (
    SCALARS,
    Names,
    PerRank,
    is_optimizer,
    is_stateful,
    parameters_of,
    refusal,
    unwrap_optimizer,
)
from optstate.torch._checkpoint.save.buffers import interchangeable_buffers
from optstate.torch._checkpoint.save.record import Record
from optstate.torch._core.placement import PLAIN, Place, Span, held_by, is_dtensor, is_instance, is_marked, place_of
from optstate.torch._core.protocols import SpanOptimizer, SubtreeModule
from optstate.torch._core.ranks import Ranks

NUMPY = "numpy"  # the attribute of a tensor that was a NumPy array
_SCALAR_TYPES = frozenset(SCALARS)

# Of a tensor: its name and role, the name that it is tied to, whether only a step changes it, whether it is a module's
# buffer, and its place if that is another tensor's. A named tuple takes several times as long to make.
Label = tuple[str, str | None, str | None, bool, bool, Place | None]


class Ref(int):
    """Stands in the tree for the tensor of this index."""

    __slots__ = ()


class Shards(NamedTuple):
    """Stands in the tree for a ShardedTensor."""

    name: str
    dtype: torch.dtype
    shape: Shape
    refs: list[Ref]
    attributes: dict[str, Any]


class SpanState(NamedTuple):
    """Stands in the tree for what one of our optimizers keeps of a parameter."""

    name: str
    place: Place
    step: int
    spans: dict[str, Span]
    weight: Ref | None  # if it has a master


class _OrderedSet(frozenset[Any]):
    """Iterates alike in every process, whatever its hash seed."""

    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=repr))

    def __repr__(self) -> str:
        return repr(list(self))


@dataclasses.dataclass
class Facts:
    """What every rank must know about each one's part."""

    # The name, rank and rank count of each ZeroRedundancyOptimizer.
    partitions: list[tuple[str, int, int]] = dataclasses.field(default_factory=list)
    sharded_optimizer: bool = False
    sharded_tensors: bool = False
    has_subtrees: bool = False
    has_buffers: bool = False


def has_only_scalars(items: list[Any] | tuple[Any, ...]) -> bool:
    return _SCALAR_TYPES.issuperset(map(type, items))


class Walk:
    """Nothing in it changes with the state, except the elements of `tensors` and of spans."""

    def __init__(self, state: Mapping[Any, Any], ranks: Ranks) -> None:
        self.tensors: list[torch.Tensor] = []
        self.labels: list[Label] = []
        self.attributes: dict[int, dict[str, Any]] = {}  # besides those in a label, by index
        self.values: list[tuple[str, Any]] = []
        self.interchangeable: set[int] = set()  # the ids of the buffers of which any rank's will do
        self.subtrees: list[tuple[str, SubtreeModule]] = []
        self.has_spans = False
        self.has_stored_spans = False
        self.facts = Facts()
        self.record = Record()
        self._ranks = ranks
        self._whole_kinds: set[type] = set(PLAIN)  # of tensors that have one local tensor
        self._parameters: dict[int, Ref] = {}  # by id
        self._names = Names(state)
        self.tree: dict[Any, Any] = self._mapping("", state)
        self.facts.has_subtrees = bool(self.subtrees)

    def _item(self, name: str, item: Any) -> Any:
        if isinstance(item, np.generic):
            item = item.item()
        if isinstance(item, SCALARS):
            return self._value(name, item)
        if isinstance(item, torch.Tensor):
            self.record.add_tensor(name, item)
            return self._tensor(item, (name, None, None, isinstance(item, torch.nn.Parameter), False, None))
        if isinstance(item, SubtreeModule):
            self.subtrees.append((name, item))
            return {}
        if isinstance(item, torch.nn.Module):
            return self._module(name, item)
        if is_optimizer(item):
            return self._optimizer(name, item)
        if isinstance(item, PerRank):
            return RankMap({self._ranks.rank: self._item(join_name(name, self._ranks.rank), item.value)})
        if is_stateful(item):
            self.record.add_stateful(name, item)
            return self._item(name, item.state_dict())
        if isinstance(item, Mapping):
            return self._mapping(name, item)
        return self._other(name, item)

    def _other(self, name: str, item: Any) -> Any:
        if isinstance(item, (list, tuple)):
            plain = list if isinstance(item, list) else tuple
            if has_only_scalars(item):
                return self._value(name, plain(item))
            self._value(name, f"a sequence of {len(item)}")
            return plain(self._item(join_name(name, i), member) for i, member in enumerate(item))
        if isinstance(item, (set, frozenset)):
            return self._value(name, _OrderedSet(item))
        if isinstance(item, torch.Generator):
            return self._tensor(item.get_state(), (name, None, None, False, False, None))
        if isinstance(item, np.ndarray) and item.dtype.kind in "biufc":
            array = np.require(item, item.dtype.newbyteorder("="), ("C", "W"))
            ref = self._tensor(torch.from_numpy(array), (name, None, None, False, False, None))
            self._attributes_of(ref)[NUMPY] = True
            return ref
        raise UnsupportedError(
            f"{name} is a {type(item).__module__}.{type(item).__qualname__}, which cannot be saved: nothing is "
            "pickled. Turn it into numbers, strings, lists, dicts and tensors, or give it state_dict() and "
            "load_state_dict()."
        )

    def _value(self, name: str, value: Any) -> Any:
        self.values.append((name, value))
        return value

    def _mapping(self, name: str, mapping: Mapping[Any, Any]) -> dict[Any, Any]:
        entries = {
            key.item() if isinstance(key, np.generic) else key: self._item(join_name(name, key), item)
            for key, item in mapping.items()
        }
        if isinstance(getattr(mapping, "_metadata", None), dict):
            self._mark_state_dict(name, mapping, entries)
        return InertObject(entries) if isinstance(mapping, InertObject) else entries

    def _attributes_of(self, tensor: Ref | Shards) -> dict[str, Any]:
        return tensor.attributes if isinstance(tensor, Shards) else self.attributes.setdefault(tensor, {})

    def _mark_state_dict(self, name: str, state_dict: Any, entries: dict[Any, Any]) -> None:
        """Records what a module's state_dict() shows without its module: the versions, and which entries are tied."""
        tensors = {key: entry for key, entry in entries.items() if isinstance(entry, (Ref, Shards))}
        if tensors:
            versions = {path: dict(entry) for path, entry in state_dict._metadata.items() if entry != UNVERSIONED}
            self._attributes_of(next(iter(tensors.values())))[VERSIONS] = versions
        first_keys: dict[object, Any] = {}
        for key, entry in tensors.items():
            tensor = state_dict[key]
            is_dense = type(tensor) in PLAIN and tensor.layout is torch.strided and not tensor.is_nested
            if is_dense and tensor.numel() and not is_marked(tensor):
                view = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
                if (first := first_keys.setdefault(view, key)) != key:
                    self._attributes_of(entry)["alias_of"] = join_name(name, first)

    def _tensor(self, tensor: torch.Tensor, label: Label) -> Any:
        if type(tensor) not in self._whole_kinds and (parts := self._composite(tensor, label)) is not None:
            return parts
        self.tensors.append(tensor)
        self.labels.append(label)
        return Ref(len(self.labels) - 1)

    def _composite(self, tensor: torch.Tensor, label: Label) -> InertObject | Shards | None:
        """What stands for a tensor that is made of several."""
        name, role, alias_of, lazy, _, place = label
        if is_dtensor(tensor):
            self._whole_kinds.add(type(tensor))
        elif place is None and subclasses.is_wrapper(tensor) and not place_of(tensor).described:
            return subclasses.taken_apart(
                name, tensor, lambda key, inner: self._tensor(inner, (key, role, None, lazy, False, None))
            )
        elif is_instance(tensor, "torch.distributed._shard.sharded_tensor", "ShardedTensor"):
            held = held_by(name, tensor)
            refs = [self._tensor(local, (name, None, None, lazy, False, where)) for local, where in held.shards]
            return Shards(name, tensor.dtype, held.shape, refs, attributes_in(role, alias_of))
        return None

    def _module(self, name: str, module: torch.nn.Module) -> dict[str, Any]:
        view = self._names.view(name, module)
        self.record.add_model(name, view)
        entries: dict[str, Any] = {}
        first_names: dict[int, str] = {}
        for plain, item in zip(view.keys, view.state_dict.values(), strict=True):
            full_name, ours = join_name(name, plain), id(item)
            is_parameter = ours in view.parameters
            if not is_parameter and (item is None or ours not in view.buffers):
                entries[plain] = self._item(full_name, item)
                continue
            role = "buffer" if not is_parameter else "parameter" if item.requires_grad else "frozen"
            alias_of = None if (first := first_names.setdefault(ours, full_name)) is full_name else first
            entry = entries[plain] = self._tensor(
                item, (full_name, role, alias_of, is_parameter, not is_parameter, None)
            )
            if is_parameter and type(entry) is Ref:
                self._parameters[ours] = entry
        if (carrier := next((each for each in entries.values() if isinstance(each, (Ref, Shards))), None)) is not None:
            self._attributes_of(carrier)[VERSIONS] = {path: dict(entry) for path, entry in versions_of(view).items()}
        if self._ranks.count > 1 and not view.buffers.isdisjoint(first_names):
            self.interchangeable |= interchangeable_buffers(view.children.values())
        for path, subtree in view.subtrees.items():
            self.subtrees.append((join_name(name, path) if path else name, subtree))
            entries.update({path: {}} if path else {})
        return entries

    def _optimizer(self, name: str, item: Any) -> dict[str, Any]:
        optimizer, holder = unwrap_optimizer(name, item)
        parameters = parameters_of(optimizer)
        names = self._names.of_optimizer(name, optimizer)
        keys: dict[int, Any] = dict(zip(map(id, parameters), names or range(len(parameters)), strict=True))
        self.record.add_optimizer(name, (item, optimizer), holder, keys)
        if holder is not optimizer:
            self.facts.sharded_optimizer = True
            self.facts.partitions.append((name, optimizer.rank, optimizer.world_size))
        if isinstance(holder, SpanOptimizer):
            states, rest = self._span_states(join_name(name, "state"), holder, keys), {}
        else:
            rest = dict(holder.state_dict())
            states = self._stock_states(join_name(name, "state"), holder, keys, rest)
        groups = [
            {field: setting for field, setting in group.items() if field != "param_names"}
            | {"params": list(map(keys.__getitem__, map(id, group["params"])))}
            for group in optimizer.param_groups
        ]
        return {"state": states, **self._mapping(name, {"param_groups": groups, **rest})}

    def _stock_states(self, name: str, holder: Any, keys: dict[int, Any], whole: dict[str, Any]) -> dict[Any, Any]:
        """Takes the state and the groups out of `whole`, which is the optimizer's state_dict()."""
        parameters = parameters_of(holder)
        indices = [index for group in whole.pop("param_groups", ()) for index in group["params"]]
        by_index = whole.pop("state", None)
        if by_index is None or len(indices) != len(parameters) or not set(by_index) <= set(indices):
            raise refusal(name, type(holder).__name__, "its state_dict() does not have the form of PyTorch's")
        states: dict[Any, dict[Any, Any]] = {}
        for index, parameter in zip(indices, parameters, strict=True):
            if entries := by_index.get(index):
                key = keys[id(parameter)]
                branch, state = join_name(name, key), states.setdefault(key, {})
                is_placed = is_dtensor(parameter) or is_marked(parameter)
                for field, entry in entries.items():
                    full_name = join_name(branch, field)
                    state[field] = self._stock_state(full_name, holder, parameter if is_placed else None, entry)
        return states

    def _stock_state(self, name: str, holder: Any, placed: torch.Tensor | None, entry: Any) -> Any:
        """`placed` is its parameter, if that has a place of its own."""
        if type(entry) not in self._whole_kinds:
            if not isinstance(entry, torch.Tensor):
                return self._item(name, entry)
            if subclasses.is_wrapper(entry):
                subclasses.require_rebuildable(name, entry)
        place = None
        if (has_axes := entry.ndim > 0) and placed is not None and not is_dtensor(entry):
            place = place_of(placed)
            if entry.shape != place.extent:
                what = f"{type(holder).__name__}, whose state does not have the shape of its sharded parameter,"
                raise refusal(name, what, "save ost.PerRank(optimizer.state_dict()) to resume on the same layout")
        return self._tensor(entry, (name, None, None, has_axes, False, place))

    def _span_states(self, name: str, holder: SpanOptimizer, keys: dict[int, Any]) -> dict[Any, Any]:
        self.facts.sharded_optimizer |= holder._shard_count() > 1
        states = {}
        for group in holder.param_groups:
            for parameter, step, spans in holder._held_states(group):
                key = keys[id(parameter)]
                branch = join_name(name, key)
                weight = self._weight_of(branch, parameter) if "master" in spans else None
                states[key] = SpanState(branch, place_of(parameter), step, spans, weight)
        kinds = {type(span.data) for state in states.values() for span in state.spans.values()}
        self.has_spans |= bool(kinds)
        self.has_stored_spans |= not all(issubclass(kind, torch.Tensor) for kind in kinds)
        return states

    def _weight_of(self, branch: str, parameter: torch.Tensor) -> Ref:
        if id(parameter) not in self._parameters:
            self._parameters[id(parameter)] = Ref(len(self.labels))
            self.tensors.append(parameter)
            self.labels.append((f"the weight of {branch}/master", None, None, True, False, None))
        return self._parameters[id(parameter)]


def attributes_in(role: str | None, alias_of: str | None) -> dict[str, Any]:
    return {key: item for key, item in (("role", role), ("alias_of", alias_of)) if item is not None}
