"""The library's view of the parameters. Each keeps its slot for as long as nothing about it changes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from optstate._native import optim
from optstate.torch._core import staging
from optstate.torch._core.placement import PLAIN, is_dtensor, local_tensor
from optstate.torch._optim.native import Row
from optstate.torch._optim.pipeline import Remote
from optstate.torch._optim.tiers import Array

_ACCESSORS = (
    torch.nn.Parameter,
    torch.Tensor,
    *(getattr(torch.Tensor, name) for name in ("data_ptr", "is_contiguous", "grad", "dtype", "nbytes")),
    getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
)


class Tensors(NamedTuple):
    """A step's rows: the parameters that have gradients, and the local tensors of both."""

    positions: list[int]  # among all parameters
    parameters: list[torch.Tensor]
    weights: list[torch.Tensor]  # those that the library steps in place are row-major
    grads: list[torch.Tensor]
    copied: list[tuple[torch.Tensor, torch.Tensor]]  # a weight in another order, and its stand-in
    remote: dict[int, Remote]  # by row, those on a device

    def write_back(self) -> None:
        for weight, stand_in in self.copied:
            weight.copy_(stand_in)
        torch.autograd.graph.increment_version(self.parameters)


class Entry(NamedTuple):
    """The range that this rank steps of one parameter, and its state."""

    row: Row
    state: dict[str, Any]
    arrays: tuple[Array | None, ...]  # by role
    digest: float  # of what must be equal on the ranks that share it


class Slot(NamedTuple):
    handle: optim.Slot  # first, where the extension looks for it
    entry: Entry
    layout: object
    is_staged: bool
    kept: object  # what the handle borrows; and aliases of the state, so that an equal address is the same memory


Describe = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor], Entry]  # group, parameter, weight, gradient


def _placed_grad(parameter: Any, grad: Any) -> torch.Tensor:
    if is_dtensor(grad) and grad.placements != parameter.placements:
        grad = grad.redistribute(placements=parameter.placements)
    return local_tensor(grad)


def _layout(weight: torch.Tensor, grad: torch.Tensor) -> tuple[Any, ...]:
    address = weight.data_ptr() if weight.is_contiguous() else 0
    return address, weight.dtype, weight.shape, weight.device, grad.dtype, grad.shape, grad.device, grad.layout


def _flatten(mapping: Mapping[Any, Any]) -> list[Any]:
    return list(itertools.chain.from_iterable(mapping.items()))


def _make_slot(entry: Entry, kind: int, parameter: torch.Tensor, weight: torch.Tensor, grad: torch.Tensor) -> Slot:
    is_staged, layout = staging.step_needs_staging([weight]), _layout(weight, grad)
    arrays = tuple(array if isinstance(array, torch.Tensor) else None for array in entry.arrays)
    state = kind, entry.state, _flatten(entry.state), arrays
    is_direct = type(parameter) in PLAIN and not is_staged
    handle = optim.make_slot(entry.row, state, (layout[0], weight.numel(), is_direct, weight.dtype, grad.dtype))
    aliases = [tensor.detach() for tensor in (*arrays, entry.state["step"]) if tensor is not None]
    return Slot(handle, entry, layout, is_staged, (state, aliases))


class Binding:
    """A step costs one sweep in C, and work in Python only for the parameters that are new, changed or not plain."""

    def __init__(self) -> None:
        self.table, self._capacity = optim.make_table(0), 0
        self._listed: list[torch.Tensor] = []
        self._slots: list[Slot | None] = []  # by position
        self._state_items: list[Any] = []
        self._shares_memory: bool | None = None

    def follow(self, groups: Sequence[Mapping[str, Any]], state: Mapping[Any, Any], copies: dict[int, int]) -> bool:
        """Takes in what has been done to `param_groups` and `state`, and returns whether there was anything.

        `copies` is by position. A count follows its parameter, and one that takes another's place takes its count.
        """
        lists = [group["params"] for group in groups]
        is_relisted = not optim.hold_same_objects(lists, self._listed)
        if is_relisted:
            slots = dict(zip(map(id, self._listed), self._slots, strict=True))
            listed = list(itertools.chain.from_iterable(lists))
            if copies:
                counts = {id(each): copies.pop(at, None) for at, each in enumerate(self._listed)}
                inherited = itertools.chain(counts.values(), itertools.repeat(None))
                found = map(counts.get, map(id, listed), inherited)
                copies.update((at, count) for at, count in enumerate(found) if count is not None)
            self._listed, self._slots = listed, list(map(slots.get, map(id, listed)))
            self._shares_memory = None
            if len(listed) > self._capacity:
                self.table, self._capacity = optim.make_table(len(listed)), len(listed)
        if optim.hold_same_objects([state], self._state_items):
            return is_relisted
        entries = dict(zip(map(id, state), state.values(), strict=True))
        pairs = zip(map(entries.get, map(id, self._listed)), self._slots, strict=True)
        self._slots = [slot if slot and slot.entry.state is entry else None for entry, slot in pairs]
        self._state_items = _flatten(state)
        return True

    def bind(
        self,
        groups: list[tuple[int, int]],
        state: Mapping[Any, Any],
        copies: dict[int, int],
        describe: Describe,
        is_sharded: bool,
    ) -> Tensors:
        """Fills the table. `groups` has each group's size, and its kind: a slot is good for one kind only."""
        positions, parameters, grads, unplaced = optim.sweep(
            self.table, groups, self._listed, self._slots, copies, _ACCESSORS
        )
        tensors = Tensors(positions, parameters, parameters.copy() if unplaced else parameters, grads, [], {})
        for row in unplaced:  # it may be collective, so it comes before anything that can fail on one rank
            grads[row] = _placed_grad(parameters[row], grads[row])
        ends, group = list(itertools.accumulate(size for size, _ in groups)), 0
        for row in unplaced:
            position, parameter, grad = positions[row], parameters[row], grads[row]
            weight, slot = local_tensor(parameter), self._slots[position]
            if slot is None or slot.layout != _layout(weight, grad):
                while ends[group] <= position:
                    group += 1
                entry = describe(group, parameter, weight, grad)
                slot = self._slots[position] = _make_slot(entry, groups[group][1], parameter, weight, grad)
                self._shares_memory = None
                if len(self._state_items) < 2 * len(state):
                    self._state_items += parameter, entry.state
            self._place(tensors, row, slot, weight, is_sharded)
        return tensors

    def _place(self, tensors: Tensors, row: int, slot: Slot, weight: torch.Tensor, is_sharded: bool) -> None:
        grad = tensors.grads[row]
        if grad.layout is not torch.strided:
            grad = grad.to_dense()
        if (is_sharded or not slot.is_staged) and not weight.is_contiguous():  # shards are gathered as flat ranges
            tensors.copied.append((weight, weight := weight.contiguous()))
        if slot.is_staged:
            tensors.remote[row] = Remote(weight, grad, slot.entry.row.begin)
            optim.place(self.table, row, slot.handle, 0, 0)
        else:
            grad = grad.contiguous()
            optim.place(self.table, row, slot.handle, weight.data_ptr(), grad.data_ptr())
        tensors.weights[row], tensors.grads[row] = weight, grad

    def entries(self, tensors: Tensors) -> list[Entry]:
        return [slot.entry for slot in map(self._slots.__getitem__, tensors.positions) if slot]

    @property
    def shares_memory(self) -> bool:
        """Whether two parameters overlap. They are then stepped in turn, as torch.optim does."""
        if self._shares_memory is None:
            self._shares_memory = optim.share_memory(self._slots)
        return self._shares_memory
