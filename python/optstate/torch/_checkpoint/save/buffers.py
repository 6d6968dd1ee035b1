"""Buffers that differ between the ranks that hold them. docs/python.md says how each kind is kept, and why."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.ao.quantization import FakeQuantizeBase, ObserverBase

from optstate._errors import ArgumentError, MismatchError
from optstate._values import NewTensor, RankMap, Shape

COPIES_KEY = "optstate_buffers"


class Buffer(NamedTuple):
    """Whether any rank's copy of a buffer will do, and where it is in the tree of the save."""

    is_interchangeable: bool
    entries: dict[str, Any]
    key: str


class Differing(NamedTuple):
    name: str
    buffer: Buffer
    tensor: NewTensor
    holders: list[int]


def is_statistic(key: str) -> bool:
    return key.startswith("running_") or key == "num_batches_tracked"


def interchangeable_buffers(modules: Iterable[torch.nn.Module]) -> set[int]:
    """The ids of the buffers that DDP overwrites with rank 0's, and of the statistics that a rank takes of its data."""
    found: set[int] = set()
    for module in modules:
        if isinstance(module, torch.nn.parallel.DistributedDataParallel) and module.broadcast_buffers:
            found.update(map(id, module.modules_buffers))
        observes = isinstance(module, (ObserverBase, FakeQuantizeBase))
        for key, buffer in module._buffers.items():
            if observes or is_statistic(key):
                found.add(id(buffer))
    return found


def is_counter(dtype: str, shape: Shape) -> bool:
    return math.prod(shape) == 1 and dtype in ("int32", "int64")


def _keep_copies(item: Differing, rank: int, interchangeable: bool) -> dict[int, Any]:
    """The lowest rank's stays under its name. One more tensor has a row for each rank, so the tree stays small."""
    tensor, row = item.tensor, item.holders.index(rank)
    piece = tensor.pieces[0]
    strides = None if piece.strides is None else (1, *piece.strides)
    own = piece._replace(offset=(row, *(0 for _ in piece.extent)), extent=(1, *piece.extent), strides=strides)
    entry: dict[str, Any] = {"copies": NewTensor(tensor.dtype, (len(item.holders), *piece.extent), [own], [(0, 1)], {})}
    if row == 0:
        entry |= {"ranks": item.holders, "offset": list(piece.offset), "interchangeable": interchangeable}
        tensor.shares[0] = (0, 1)
    else:
        tensor.pieces.clear()
        tensor.shares.clear()
    return {item.holders[0]: entry}


def _keep_apart(item: Differing, rank: int) -> None:
    """Nothing is left under its name, which a reader could take for every rank's."""
    tensor = item.tensor
    if tensor.pieces[0].extent != tensor.shape:
        raise MismatchError(
            f"{item.name}: the ranks {item.holders} hold the same box of this buffer, with different elements. Correct "
            "its placement, or make them equal. Nothing was saved."
        )
    tensor.shares[0] = (0, 1)
    tensor.attributes.pop("alias_of", None)
    item.buffer.entries[item.buffer.key] = RankMap({rank: tensor})


def keep_for_each_rank(differing: list[Differing], tree: dict[Any, Any], rank: int) -> list[tuple[str, NewTensor]]:
    """Changes `tree`, and returns the tensors that it has added."""
    unknown = [item for item in differing if not item.buffer.is_interchangeable]

    def layer_of(item: Differing) -> tuple[int, str]:
        return id(item.buffer.entries), item.buffer.key.rpartition(".")[0]

    # Beside a rank's own buffer, an integer may as well be its zero point or its first row.
    own_layers = {layer_of(item) for item in unknown if not is_counter(item.tensor.dtype, item.tensor.shape)}
    copies = {}
    for item in differing:
        is_known = item.buffer.is_interchangeable
        if is_known or layer_of(item) not in own_layers:
            copies[item.name] = _keep_copies(item, rank, is_known)
        else:
            _keep_apart(item, rank)
    if copies and tree.setdefault(COPIES_KEY, copies) is not copies:
        raise ArgumentError(f"the key {COPIES_KEY!r} is for buffers that differ between ranks; give yours another")
    return [(name, entry["copies"]) for name, by_holder in copies.items() for entry in by_holder.values()]
