"""A table's rows as tensors in FBGEMM's names and shapes: snapshots, and the checks on an import."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy
import torch

from optstate._errors import ArgumentError
from optstate._native import table as native
from optstate.torch._table.settings import Info, parse_info

Rows = dict[str, torch.Tensor]

PARTS = ("weight", "weight_id", "metadata", "momentum1", "momentum2")
_UNFILLED = -1
_SAMPLE_ROWS = 1024


class Part(NamedTuple):
    dtype: torch.dtype
    row_shape: tuple[int, ...]


class RowForm:
    """The tensors that make up one table's rows."""

    def __init__(self, dim: int, dtype: torch.dtype, optimizer: str) -> None:
        rowwise, full = Part(torch.float32, ()), Part(torch.float32, (dim,))
        states = {
            "rowwise_adagrad": [rowwise],
            "adagrad": [full],
            "partial_rowwise_adam": [full, rowwise],
            "adam": [full, full],
        }
        parts = [Part(dtype, (dim,)), Part(torch.int64, (1,)), Part(torch.int64, (1,)), *states.get(optimizer, [])]
        self.parts = dict(zip(PARTS, parts, strict=False))
        self.states = list(self.parts)[3:]

    def shown_by(self, info: Info) -> "RowForm":
        """A table that was loaded for serving has no state."""
        weight = self.parts["weight"]
        return RowForm(weight.row_shape[0], weight.dtype, "sgd") if info.settings.weights_only else self

    def allocate(self, count: int, names: Iterable[str]) -> Rows:
        parts = {name: self.parts[name] for name in names}
        return {
            name: torch.empty(count, *part.row_shape, dtype=part.dtype, device="cpu") for name, part in parts.items()
        }

    def blank(self, count: int, buckets: int) -> Rows:
        """Buffers for a loader to fill, marked so that `filled` can tell which of them it has."""
        rows = self.allocate(count, self.parts)
        rows["bucket"] = torch.empty(buckets, 1, dtype=torch.int64, device="cpu")
        rows["step"] = torch.empty((), dtype=torch.int64, device="cpu")
        for tensor in rows.values():
            tensor.fill_(torch.nan if tensor.is_floating_point() else _UNFILLED)
        return rows

    def checked(self, window: Mapping[str, torch.Tensor]) -> Rows:
        """The window's parts as the extension takes them."""
        if not isinstance(window, Mapping):
            raise ArgumentError(f"rows to load are a mapping such as export() gives, not {type(window).__name__}")
        if unknown := sorted(set(window) - {*self.parts, "bucket", "step", "sightings"}):
            raise ArgumentError(f"this table has no {', '.join(unknown)}; was it made with the same optimizer?")
        if missing := [name for name in self.parts if name not in window and name != "metadata"]:
            raise ArgumentError(f"the rows to load lack {', '.join(missing)}")
        count = torch.as_tensor(window["weight_id"], device="cpu").numel()
        if "bucket" in window and int(window["bucket"].sum()) != count:
            raise ArgumentError(f"the counts in bucket add up to {int(window['bucket'].sum())}, not to {count} rows")
        return {name: self._checked_part(name, window[name], count) for name in self.parts if name in window}

    def _checked_part(self, name: str, given: torch.Tensor, count: int) -> torch.Tensor:
        part, tensor = self.parts[name], torch.as_tensor(given, device="cpu")
        shapes = [(count,), (count, 1)] if part.row_shape in ((), (1,)) else [(count, *part.row_shape)]
        if tuple(tensor.shape) not in shapes:
            raise ArgumentError(f"{name} must have the shape {[count, *part.row_shape]}, not {list(tensor.shape)}")
        if not (tensor.is_floating_point() if part.dtype.is_floating_point else tensor.dtype == part.dtype):
            raise ArgumentError(f"{name} must be of {part.dtype}, not {tensor.dtype}")
        return tensor.detach().to("cpu", part.dtype).contiguous()


def filled(buffers: Rows) -> Rows:
    """Those of RowForm.blank's buffers that have been written. Unwritten ids show as repeats."""

    def is_blank(tensor: torch.Tensor) -> bool:
        return bool(tensor.numel() and (tensor.isnan() if tensor.is_floating_point() else tensor == _UNFILLED).all())

    return {name: tensor for name, tensor in buffers.items() if name == "weight_id" or not is_blank(tensor)}


def addresses(count: int, rows: Rows) -> tuple[int, ...]:
    return (count, *(rows[name].data_ptr() if name in rows else 0 for name in PARTS))


def int64_tensor(data: bytearray | memoryview) -> torch.Tensor:
    """Shares the memory."""
    return (
        torch.from_numpy(numpy.frombuffer(data, numpy.int64))
        if data
        else torch.empty(0, dtype=torch.int64, device="cpu")
    )


class Snapshot:
    """This rank's rows at one moment. The table may train on."""

    def __init__(self, table: "native.Table", form: RowForm) -> None:
        self.handle, info, counts = native.snapshot(table)
        self.info: Info = parse_info(info)
        self.form = form.shown_by(self.info)
        self._counts = int64_tensor(counts)

    def read(self, first: int, count: int, names: Iterable[str]) -> Rows:
        rows = self.form.allocate(count, names)
        native.read_snapshot(self.handle, first, addresses(count, rows))
        return rows

    def window(self, first: int, count: int) -> Rows:
        rows = self.read(first, min(count, self.info.rows - first), self.form.parts)
        ends = self._counts.cumsum(0)
        inside = ends.clamp(first, first + count) - (ends - self._counts).clamp(first, first + count)
        if self.info.sightings_elems and not first:
            rows["sightings"] = int64_tensor(native.read_sightings(self.handle)).view(-1, self.info.sightings_elems)
        return {**rows, "bucket": inside[:, None], "step": torch.tensor(self.info.settings.step, device="cpu")}

    def windows(self, count: int) -> Iterator[Rows]:
        for first in range(0, max(self.info.rows, 1), count):
            yield self.window(first, count)

    def sample(self) -> bytes:
        """A hash of the bucket counts and of three windows, by which replicas are compared."""
        digest = hashlib.blake2b(self._counts.numpy().tobytes())
        digest.update(native.read_sightings(self.handle))
        last = max(self.info.rows - _SAMPLE_ROWS, 0)
        for first in (0, last // 2, last) if self.info.rows else ():
            for tensor in self.read(first, min(_SAMPLE_ROWS, self.info.rows), self.form.parts).values():
                digest.update(tensor.view(torch.uint8).numpy().tobytes())
        return digest.digest()
