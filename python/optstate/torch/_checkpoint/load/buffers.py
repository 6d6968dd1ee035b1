"""Gives each rank its own of the buffers that differed between the ranks that saved them."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from optstate._values import RankMap, StoredTensor
from optstate.torch._checkpoint.load.reading import Reading, children, is_unsharded, torch_dtype
from optstate.torch._checkpoint.save.buffers import COPIES_KEY
from optstate.torch._core.placement import box_place, held_by, local_tensor, tensor_pieces
from optstate.torch._core.ranks import Ranks

LACKING: Any = object()
Live = torch.Tensor | Callable[[], torch.Tensor]  # a buffer, or what gives one that the load creates


class RankBuffers:
    def __init__(self, reading: Reading, root: dict[Any, Any], ranks: Ranks) -> None:
        self._reading = reading
        self._ranks = ranks
        self._saved_ranks = reading.handle.facts()["layout"]["ranks"]
        self._copies = children(root.get(COPIES_KEY))
        reading.used.add(COPIES_KEY)

    def own(self, name: str, saved: Any) -> Any:
        """This rank's of a buffer that was kept apart, and any other entry as it is. LACKING once that is reported."""
        found = children(saved) if isinstance(saved, dict) else {}
        if not found or not all(key.isdigit() and isinstance(item, StoredTensor) for key, item in found.items()):
            return saved
        count = max(self._saved_ranks if isinstance(saved, RankMap) else 0, len(found))
        if count == self._ranks.count and (own := found.get(str(self._ranks.rank))):
            return own
        self._reading.used.add(name)
        self._reading.report.per_rank.append(name)
        self._reading.lacks(
            name,
            f"this buffer differed between the {count} ranks that saved it, and none is this rank's. Load on as many "
            f"ranks, or fill it yourself from optstate.open(path)[{name + '/' + next(iter(found))!r}] and the like",
        )
        return LACKING

    def plan_copy(self, name: str, live: Live) -> None:
        """Puts this rank's statistics, if they were kept, in the place of the lowest rank's once those are loaded."""
        if name not in self._copies:
            return
        teams = [children(team) for team in children(self._copies.get(name)).values()]
        if self._saved_ranks != self._ranks.count:
            if not all(team.get("interchangeable") for team in teams):
                self._reading.warn(f"{name} differed between the ranks that saved it; all now take the lowest rank's")
            return
        for team in teams:
            holders, copies = list(children(team.get("ranks")).values()), team.get("copies")
            if self._ranks.rank in holders[1:] and isinstance(copies, StoredTensor):
                offset = tuple(children(team.get("offset")).values())
                if _starts_at(name, live, offset):  # otherwise it is sharded in another way now
                    rows = [self._read_row(copies, row) for row in (0, holders.index(self._ranks.rank))]
                    self._reading.assignments.append(functools.partial(_replace, live, *rows))

    def _read_row(self, copies: StoredTensor, row: int) -> torch.Tensor:
        values = torch.empty((1, *copies.shape[1:]), dtype=torch_dtype(copies.dtype), device="cpu")
        place = box_place(copies.shape, (row, *(0 for _ in copies.shape[1:])), tuple(values.shape))
        self._reading.handle.read([(copies.address, piece) for piece in tensor_pieces(values, place)])
        return values[0]


def _replace(live: Live, lowest: torch.Tensor, own: torch.Tensor) -> None:
    """The copies go by the name that was saved, and under `model=` or a plan that name may be another tensor's."""
    local = local_tensor(live if isinstance(live, torch.Tensor) else live()).detach()
    if local.shape == lowest.shape and torch.equal(_bytes_of(local.cpu()), _bytes_of(lowest.to(local.dtype))):
        local.copy_(own)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def _starts_at(name: str, buffer: Live, offset: tuple[int, ...]) -> bool:
    if not isinstance(buffer, torch.Tensor) or is_unsharded(buffer):
        return not any(offset)
    return [box[0] for _, place in held_by(name, buffer).shards for box in place.boxes()] == [offset]
