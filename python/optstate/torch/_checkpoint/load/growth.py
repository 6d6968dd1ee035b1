"""ost.load(grow=): stands a larger tensor in for a saved one, so that the rest of the load finds that it fits."""

import fnmatch
from collections.abc import Iterable
from typing import Any

import torch

from optstate import _native
from optstate._checkpoint import Globs
from optstate._errors import ArgumentError
from optstate._values import InertObject, Piece, Shape, StoredTensor
from optstate.torch._checkpoint.subclasses import is_wrapper
from optstate.torch._core.placement import box_place, dtype_name, held_by, is_lazy, place_of, tensor_pieces


def _has_fewer_rows(saved: Any, shape: Shape) -> bool:
    return (
        isinstance(saved, StoredTensor)
        and len(saved.shape) == len(shape) > 0
        and saved.shape[0] < shape[0]
        and saved.shape[1:] == shape[1:]
    )


def _new_rows(name: str, tensor: torch.Tensor, first: int) -> list[Piece]:
    """Copies of what this rank holds of them, since the load writes over the tensor."""
    pieces = []
    for local, place in held_by(name, tensor).shards:
        for offset, extent, start in place.boxes():
            if (skipped := max(first - offset[0], 0)) < extent[0]:
                box = local.detach()[tuple(slice(at, at + length) for at, length in zip(start, extent, strict=True))]
                rows = box[skipped:].to("cpu", copy=True)
                pieces += tensor_pieces(rows, box_place(place.shape, (offset[0] + skipped, *offset[1:]), rows.shape))
    return pieces


class Growth:
    def __init__(self, handle: _native.State, globs: Globs, grown: list[str]) -> None:
        """`grown` gets the names of the weights that grow."""
        given: list[Any] = list(globs) if isinstance(globs, Iterable) and not isinstance(globs, str) else [globs]
        if not all(isinstance(glob, str) for glob in given):
            raise ArgumentError(f'grow is {globs!r}; pass globs for the names that may grow, such as ["*embed*"]')
        self._globs = [glob.replace("[", "[[]") for glob in given]  # as in `include`, only * and ? are special
        self._handle, self._grown = handle, grown
        self._saved_rows: dict[int, int] = {}  # by the id of each weight that grows

    def _matches(self, names: Iterable[str]) -> bool:
        spellings = (spelling for name in names for spelling in (name, name.partition("/")[2]))
        return any(fnmatch.fnmatchcase(spelling, glob) for spelling in spellings for glob in self._globs)

    def applies(self, names: Iterable[str], saved: Any, tensor: torch.Tensor) -> bool:
        if not self._globs or is_lazy(tensor) or is_wrapper(tensor) or not self._matches(names):
            return False
        return _has_fewer_rows(saved, held_by("a tensor to grow", tensor).shape)

    def of_weight(self, names: list[str], saved: Any, tensor: torch.Tensor) -> Any:
        """Its new rows have the values that `tensor` has now. What does not grow is returned as it is."""
        if not self.applies(names, saved, tensor):
            return saved
        if names[0] not in self._grown:
            self._grown.append(names[0])
        self._saved_rows[id(tensor)] = saved.shape[0]
        return self._keeping(names[0], saved, tensor)

    def _keeping(self, name: str, saved: StoredTensor, tensor: torch.Tensor) -> StoredTensor:
        stored = getattr(torch, saved.dtype)
        are_floats = stored.is_floating_point and tensor.is_floating_point() and stored != tensor.dtype
        dtype = dtype_name(torch.float64 if torch.float64 in (stored, tensor.dtype) else torch.float32)
        rows, pieces = held_by(name, tensor).shape[0], _new_rows(name, tensor, saved.shape[0])
        return self._handle.grow(saved.address, rows, dtype if are_floats else saved.dtype, pieces)

    def with_zeros(self, saved: StoredTensor, rows: int) -> StoredTensor:
        return self._handle.grow(saved.address, rows, saved.dtype, [])

    def of_states(self, name: str, entries: dict[str, Any], parameter: torch.Tensor) -> dict[str, Any]:
        """A parameter's saved states. One that would have to grow, and cannot, becomes None."""
        if not self._globs or is_lazy(parameter):
            return entries
        shape, rows = place_of(parameter).shape, self._saved_rows.get(id(parameter))
        if rows is None:  # as when the optimizer is loaded without its model
            smaller = (field for field, saved in entries.items() if _has_fewer_rows(saved, shape))
            rows = next(
                (entries[field].shape[0] for field in smaller if self._matches([name, f"{name}/{field}"])), None
            )
        if rows is None:
            return entries
        return {field: self._of_state(name, field, saved, parameter, rows) for field, saved in entries.items()}

    def _of_state(self, name: str, field: str, saved: Any, parameter: torch.Tensor, rows: int) -> Any:
        shape = place_of(parameter).shape
        if not isinstance(saved, StoredTensor):
            return None if isinstance(saved, InertObject | dict) else saved
        is_like_weight = saved.shape == (rows, *shape[1:]) and field != "step"
        if field == "master" and is_like_weight:
            return self._keeping(name, saved, parameter)
        is_by_row = "row" in field and saved.shape[:1] == (rows,)  # Adafactor's
        if (is_like_weight or is_by_row) and getattr(torch, saved.dtype).is_floating_point:
            return self.with_zeros(saved, shape[0])
        return saved if "col" in field or all(length == 1 for length in saved.shape) else None
