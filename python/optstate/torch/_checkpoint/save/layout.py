"""What a save works out about the tensors of a state, kept for the next one.

A layout follows from the walk's labels and from `_facts_of` alone, and is used again only where both are equal. It
holds no tensor and no address, so it cannot keep memory alive, or point a save at memory that has moved.
"""

import weakref
from typing import Any, NamedTuple

import torch

from optstate.torch._checkpoint.save.walk import Label, attributes_in
from optstate.torch._core import staging
from optstate.torch._core.placement import PLAIN, Place, dtype_name, held_by, is_dtensor, is_marked, place_of
from optstate.torch._core.staging import has_streams

MOST_KEPT = 2  # a job may save its weights alone in between


class Entry(NamedTuple):
    """A tensor of a save, apart from its memory."""

    name: str
    dtype: str
    place: Place
    attributes: dict[str, Any]
    lazy: bool  # only a step changes it
    is_buffer: bool
    is_staged: bool


def _box_of(tensor: torch.Tensor) -> object:
    return place_of(tensor) if is_marked(tensor) else None


def _placements_of(tensor: Any) -> object:
    """All that place_of asks of a DTensor, besides its local tensor's shape."""
    mesh = tensor.device_mesh  # equal meshes may seat this rank differently, and a dead one's id is used again
    return tensor.placements, tensor.shape, id(mesh), weakref.ref(mesh)


def _facts_of(tensors: list[torch.Tensor], locals_: list[torch.Tensor]) -> list[object] | None:
    """None if a tensor cannot answer, as a sparse one does. Making its entry then says what is wrong."""
    needs_staging = staging.needs_staging
    placement_of = {
        kind: _box_of if kind in PLAIN else _placements_of if is_dtensor(tensor) else place_of
        for kind, tensor in dict(zip(map(type, tensors), tensors, strict=True)).items()
    }
    try:
        return [
            (
                type(local),
                local.dtype,
                local.shape,
                local.device,
                local.untyped_storage().nbytes() > 0,
                needs_staging(local),
                placement_of[type(tensor)](tensor),
            )
            for tensor, local in zip(tensors, locals_, strict=True)
        ]
    except Exception:
        return None


class Layout:
    """The lists of numbers are indices of `entries`."""

    def __init__(self, labels: list[Label], facts: list[object] | None, tensors: list[torch.Tensor]) -> None:
        self.labels, self.facts = labels, facts
        self.entries: list[Entry] = []
        self.devices: set[torch.device] = set()  # of the staged ones
        self.without_streams: list[int] = []  # on a device that only the caller's thread may copy from
        self.lazy_on_host: list[int] = []
        self.lazy_staged: list[int] = []
        self.eager_groups: dict[object, list[int]] = {}  # those that are not lazy, by device, dtype and shape
        self.eager_bytes = 0
        self.agreed_as: tuple[int, int] | None = None  # the rank and the rank count of the last save that accepted it
        for label, tensor in zip(labels, tensors, strict=True):
            self._add(label, tensor)

    def _add(self, label: Label, tensor: torch.Tensor) -> None:
        name, role, alias_of, lazy, is_buffer, given_place = label
        [(local, place)] = held_by(name, tensor, given_place).shards
        index, is_staged, device = len(self.entries), staging.needs_staging(local), local.device
        if not has_streams(local):
            self.without_streams.append(index)
            is_staged = False
        elif lazy:
            (self.lazy_staged if is_staged else self.lazy_on_host).append(index)
        else:
            self.eager_groups.setdefault((device, local.dtype, local.shape), []).append(index)
            self.eager_bytes += local.nbytes
        if is_staged:
            self.devices.add(device)
        attributes = attributes_in(role, alias_of)
        self.entries.append(Entry(name, dtype_name(local.dtype), place, attributes, lazy, is_buffer, is_staged))


_kept: list[Layout] = []  # the latest first


def layout_of(labels: list[Label], tensors: list[torch.Tensor], locals_: list[torch.Tensor]) -> Layout:
    facts = _facts_of(tensors, locals_)
    fitting = (each for each in tuple(_kept) if facts is not None and (each.labels, each.facts) == (labels, facts))
    layout = next(fitting, None) or Layout(labels, facts, tensors)
    _kept[:] = [layout, *(each for each in _kept if each is not layout)][:MOST_KEPT]
    return layout
