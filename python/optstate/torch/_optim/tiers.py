"""Where an optimizer's arrays of state live: in tensors in RAM, or in a store on an SSD."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import Any

import torch

from optstate._native import optim
from optstate.torch._core.placement import dtype_name

SLAB_BYTES = 8 << 20
CACHE_LINE_BYTES = 64
COUNTS = -1  # in place of a role


class StoredArray:
    """Stands in `optimizer.state` for an array on an SSD. `state_dict()` has its values."""

    def __init__(self, store: optim.Store, role: int, dtype: torch.dtype, elems: int) -> None:
        self.handle, self.stream = optim.store_add(store, role, dtype_name(dtype), elems)
        self.dtype = dtype
        self.elems = elems
        self.used = False

    def __repr__(self) -> str:
        return f"<{self.elems} elements of {dtype_name(self.dtype)} on an SSD>"

    def numel(self) -> int:
        return self.elems

    def read(self, start: int, stop: int) -> torch.Tensor:
        values = torch.empty(stop - start, dtype=self.dtype, device="cpu")
        optim.array_copy(self.handle, start * self.dtype.itemsize, values.data_ptr(), values.nbytes, False)
        return values


Array = torch.Tensor | StoredArray


def values_of(array: Array) -> torch.Tensor:
    return array.read(0, array.elems) if isinstance(array, StoredArray) else array


def locate(array: Array | None) -> int | optim.Array | None:
    """As a Row names it."""
    return array.handle if isinstance(array, StoredArray) else None if array is None else array.data_ptr()


def _empty_in_huge_pages(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    optim.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


class MemoryTier:
    store: optim.Store | None = None

    def __init__(self) -> None:
        self._slabs: dict[int, memoryview] = {}  # what is left of each role's
        self._slab_total = 0

    def _allocate(self, role: int, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
        """Small arrays of one role follow one another in a slab, so that a step streams through them as through a large
        one. Each still has a storage of its own, as torch.save and safetensors expect."""
        size = shape.numel() * dtype.itemsize
        if not 0 < size <= SLAB_BYTES // 8:
            return _empty_in_huge_pages(shape, dtype)
        if len(self._slabs.get(role, b"")) < size:
            slab_bytes = min(max(self._slab_total, size), SLAB_BYTES)  # a small optimizer stays small
            self._slabs[role] = _empty_in_huge_pages(torch.Size([slab_bytes]), torch.uint8).numpy().data
            self._slab_total += slab_bytes
        slab = self._slabs[role]
        self._slabs[role] = slab[size if role == COUNTS else size + -size % CACHE_LINE_BYTES :]
        return torch.frombuffer(slab[:size], dtype=dtype).view(shape).detach()

    def count(self, steps: Any) -> torch.Tensor:
        """A step count, which is in RAM on every tier."""
        return self._allocate(COUNTS, torch.float32, torch.Size()).fill_(float(steps))

    def reserve(self, parameter: torch.Tensor, role: int, dtype: torch.dtype, elems: int) -> None:
        """Makes sure now of the room for an array."""

    def forget(self, kept: Collection[torch.Tensor]) -> None:
        """Lets go of all other parameters."""

    @staticmethod
    def holds(array: Any, dtype: torch.dtype) -> bool:
        """Whether the library can step the array as it is."""
        return type(array) is torch.Tensor and array.dtype == dtype and array.is_cpu and array.is_contiguous()

    def create(
        self,
        parameter: torch.Tensor,
        role: int,
        dtype: torch.dtype,
        shape: torch.Size,
        start: torch.Tensor | float | None,
    ) -> Array:
        """An array that starts as a copy of a tensor, as a constant, or with None as anything."""
        array = self._allocate(role, dtype, shape)
        if isinstance(start, torch.Tensor):
            return array.copy_(start.detach().reshape(shape))
        return array if start is None else array.fill_(start)


class StoreTier(MemoryTier):
    store: optim.Store

    def __init__(self, folder: str | os.PathLike[str], buffer_bytes: int) -> None:
        super().__init__()
        self.store = optim.store_create(os.fsencode(folder), buffer_bytes)
        self._arrays: dict[torch.Tensor, dict[tuple[int, torch.dtype, int], StoredArray]] = {}

    def reserve(self, parameter: torch.Tensor, role: int, dtype: torch.dtype, elems: int) -> None:
        arrays = self._arrays.setdefault(parameter, {})
        if (role, dtype, elems) not in arrays:
            arrays[role, dtype, elems] = StoredArray(self.store, role, dtype, elems)

    def forget(self, kept: Collection[torch.Tensor]) -> None:
        self._arrays = {parameter: arrays for parameter, arrays in self._arrays.items() if parameter in kept}

    @staticmethod
    def holds(array: Any, dtype: torch.dtype) -> bool:
        return isinstance(array, StoredArray) and array.dtype == dtype

    def create(
        self,
        parameter: torch.Tensor,
        role: int,
        dtype: torch.dtype,
        shape: torch.Size,
        start: torch.Tensor | float | None,
    ) -> Array:
        self.reserve(parameter, role, dtype, shape.numel())
        array = self._arrays[parameter][role, dtype, shape.numel()]
        was_used, array.used = array.used, True
        if isinstance(start, torch.Tensor):
            values = start.detach().to("cpu", dtype).contiguous()
            optim.array_copy(array.handle, 0, values.data_ptr(), values.nbytes, True)
        elif start is not None and (was_used or start != 0):
            optim.array_fill(array.handle, start)
        return array
