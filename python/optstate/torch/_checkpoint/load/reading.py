"""What a load will read and assign, gathered before anything is overwritten."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from optstate import _native
from optstate._checkpoint import Globs
from optstate._errors import ArgumentError, CheckpointWarning, UnsupportedError, escaped_lines
from optstate._values import InertObject, Shape, StoredTensor, WithClass, join_name
from optstate.torch._checkpoint.load.growth import Growth
from optstate.torch._checkpoint.load.targets import Request, Target, read_targets
from optstate.torch._checkpoint.save.describe import NUMPY
from optstate.torch._checkpoint.subclasses import SavedWrapper, inner_tensors, is_wrapper
from optstate.torch._core import staging
from optstate.torch._core.placement import (
    PLAIN,
    Held,
    Place,
    Span,
    box_place,
    dtype_name,
    held_by,
    is_dtensor,
    is_expanded,
    is_instance,
    is_lazy,
    is_marked,
    local_tensor,
    span_pieces,
    tensor_pieces,
)

ABSENT: Any = object()
# ost.StorageWriter keeps a value that the tree has no type for as the bytes of torch.save, in an object of this class.
TORCH_SAVED = {"module": "optstate", "name": "TorchSaved", "call": "reduce"}


@dataclass
class LoadReport:
    """How a load went. The first three are lists of names."""

    missing: list[str] = field(default_factory=list)  # wanted, but absent or misshapen: left as they were
    unexpected: list[str] = field(default_factory=list)  # in the checkpoint, and not asked for
    per_rank: list[str] = field(default_factory=list)  # saved by another number of ranks: left as they were
    warnings: list[str] = field(default_factory=list)
    # The bytes of a native checkpoint that this rank read: from "dir", its host's "local" folder, or a "peer".
    sources: dict[str, int] = field(default_factory=dict, compare=False)
    grown: list[str] = field(default_factory=list)  # the weights that had more rows than were saved

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of an earlier release has fewer fields."""
        vars(self).update(vars(LoadReport()) | state)


@functools.cache
def torch_dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedError(f"this version of PyTorch has no {name}; upgrade it, or use optstate convert --dtype")
    return dtype


@functools.cache
def loses_precision(stored: torch.dtype, live: torch.dtype) -> bool:
    if stored == live:
        return False
    if stored.is_floating_point or stored.is_complex:
        return torch.finfo(live).eps > torch.finfo(stored).eps or torch.finfo(live).max < torch.finfo(stored).max
    return live.is_floating_point or live.itemsize <= stored.itemsize


def is_branch(saved: Any) -> bool:
    if isinstance(saved, (list, tuple)):
        return any(isinstance(item, StoredTensor) or is_branch(item) for item in saved)
    return isinstance(saved, dict) and not isinstance(saved, InertObject)


def children(saved: Any) -> dict[str, Any]:
    """A branch's entries by how their keys print, since some formats keep no key's type."""
    if isinstance(saved, dict):
        return {str(key): item for key, item in saved.items()}
    return {str(i): item for i, item in enumerate(saved)} if isinstance(saved, (list, tuple)) else {}


def is_unsharded(live: Any) -> bool:
    """Whether it is a tensor in whose place a whole saved one may stand."""
    if type(live) in PLAIN:
        return not (live.is_meta or is_marked(live))
    if is_lazy(live):
        return True
    if not isinstance(live, torch.Tensor) or is_instance(
        live, "torch.distributed._shard.sharded_tensor", "ShardedTensor"
    ):
        return False
    return not (is_dtensor(live) or live.is_meta or is_marked(live))


def parse_torch_saved(data: bytes, with_classes: bool) -> Any:
    """What torch.load would give, but with inert objects for classes: nothing is run."""
    with contextlib.closing(_native.parse_torch(data)) as handle:
        handle.guard_reads()
        tree = handle.tree_with_classes() if with_classes else handle.tree()
        return Reading(handle).new(tree["value"], now=True, unwrap=False)


def torch_saved_bytes(saved: InertObject) -> bytes | None:
    arguments = saved.get("args")
    fits = TORCH_SAVED.items() <= saved.items() and isinstance(arguments, tuple) and len(arguments) == 1
    return saved["args"][0] if fits and isinstance(saved["args"][0], bytes) else None


class Reading:
    def __init__(
        self,
        handle: _native.State,
        with_classes: bool = False,
        is_strict: bool = True,
        is_filtered: bool = False,
        grow: Globs = (),
    ) -> None:
        """Under `is_filtered`, what is absent may have been left out by an option."""
        self.handle = handle
        self.is_strict = is_strict
        self.is_filtered = is_filtered
        self.is_native = handle.facts()["format"] == "native"
        self._with_classes = with_classes
        self.report = LoadReport()
        self.growth = Growth(handle, grow, self.report.grown)
        self.problems: list[str] = []  # a line for each reason why a strict load fails
        self.used: set[str] = set()  # names of leaves and of whole branches
        self.beginnings: list[Callable[[], object]] = []  # run once all ranks agree that the checkpoint fits
        self.placements: list[Callable[[], object]] = []  # run once all ranks have read it: they put tensors in place
        self.assignments: list[Callable[[], object]] = []  # run after those and the modules' own code
        self.written: list[torch.Tensor] = []
        self.touched: list[Any] = []  # the tensors and objects that may have been changed so far
        self.staged_bytes = 0
        self.wanted: list[Target | Request] = []  # in the order of the state, which is mostly that of the files
        self._narrowed: dict[tuple[torch.dtype, torch.dtype], list[str]] = {}
        facts = handle.facts()
        if facts["partial"]:
            raise ArgumentError(f"{facts['partial']}. exclude='other_parts' takes the file as it is")
        self.report.warnings += map(escaped_lines, facts["warnings"])

    def warn(self, text: str) -> None:
        if (text := escaped_lines(text)) not in self.report.warnings:
            self.report.warnings.append(text)

    def note_sources(self) -> None:
        self.report.sources = self.handle.report_reads()
        for text in self.handle.facts()["warnings"]:
            self.warn(text)

    def issue_warnings(self) -> None:
        for text in self.report.warnings:
            warnings.warn(text, CheckpointWarning, stacklevel=4)

    def lacks(self, name: str, why: str = "not in the checkpoint") -> None:
        self.report.missing.append(name)
        self.problems.append(f"{name}: {why}")

    def has_no_place(self, name: str, why: str) -> None:
        self.problems.append(f"{name}: {why}")

    def outgrows(self, saved: Any, live: torch.Tensor) -> bool:
        """Whether the live tensor is an empty start, which the saved one replaces."""
        is_empty = type(live) is torch.Tensor and not live.numel() and not live.requires_grad and is_unsharded(live)
        return (
            is_empty
            and isinstance(saved, StoredTensor)
            and (saved.shape, saved.dtype) != (live.shape, dtype_name(live.dtype))
        )

    def fits(self, name: str, saved: Any, shape: Shape, dtype: torch.dtype, narrows_quietly: bool = False) -> bool:
        """Whether `saved` can fill a tensor of this global shape and dtype. If not, that is reported."""
        self.used.add(name)
        if saved is ABSENT:
            self.lacks(name)
        elif not isinstance(saved, StoredTensor):
            self.lacks(name, f"saved as a {type(saved).__name__}, wanted as a tensor")
        elif saved.shape != shape:
            hint = "; grow= loads the saved rows" if saved.shape[1:] == shape[1:] and () < saved.shape < shape else ""
            self.lacks(name, f"saved with shape {list(saved.shape)}, wanted with {list(shape)}{hint}")
        elif (stored := torch_dtype(saved.dtype)) == dtype:
            return True
        elif stored.is_complex != dtype.is_complex or (stored.is_floating_point and not dtype.is_floating_point):
            self.lacks(name, f"saved as {saved.dtype}, wanted as {dtype_name(dtype)}")
        else:
            if loses_precision(stored, dtype) and not narrows_quietly:
                self._narrowed.setdefault((stored, dtype), []).append(name)
            return True
        return False

    def into_held(self, saved: StoredTensor, tensor: torch.Tensor, held: Held) -> None:
        for local, place in held.shards:
            self.written.append(local)
            if is_staged := staging.needs_staging(local):
                self.staged_bytes += local.nbytes
            if is_staged or local.is_contiguous():
                kind = (isinstance(tensor, torch.nn.Parameter), place.described, is_staged)
                self.wanted.append(Target(saved.address, local, place, 0, local.numel(), kind))
            else:
                self.wanted += [(saved.address, piece) for piece in tensor_pieces(local, place)]
        if local_tensor(tensor) is not tensor:
            self.written.append(tensor)

    def into_tensor(self, name: str, saved: Any, tensor: torch.Tensor, narrows_quietly: bool = False) -> bool:
        if type(tensor) not in PLAIN and is_wrapper(tensor) and is_unsharded(tensor):
            return self._into_wrapper(name, saved, tensor)
        held = held_by(name, tensor)
        for local, _ in held.shards:
            if is_expanded(local):
                raise ArgumentError(f"{name} is an expanded view, whose elements share memory; load into its clone()")
        if fits := self.fits(name, saved, held.shape, tensor.dtype, narrows_quietly):
            self.into_held(saved, tensor, held)
        return fits

    def _into_wrapper(self, name: str, saved: Any, tensor: torch.Tensor) -> bool:
        self.used.add(name)
        wrapper = SavedWrapper.of(saved)
        if wrapper is None or not wrapper.is_of_class(tensor):
            self.lacks(name, "not in the checkpoint" if saved is ABSENT else f"not saved as a {type(tensor).__name__}")
        elif wrapper.shape != tensor.shape:
            self.lacks(name, f"saved with shape {list(wrapper.shape)}, wanted with {list(tensor.shape)}")
        elif wrapper.fills(tensor):
            inner = inner_tensors(tensor).items()
            fits = [self.into_tensor(f"{name}/{key}", wrapper.attributes[key], item) for key, item in inner]
            return all(fits)
        elif wrapper.dtype != dtype_name(tensor.dtype):
            self.lacks(
                name, f"a {type(tensor).__name__} saved as {wrapper.dtype}, wanted as {dtype_name(tensor.dtype)}"
            )
        else:
            rebuilt = self._rebuilt(wrapper, tensor.device)
            self.written.append(tensor)
            self.placements.append(lambda: vars(tensor).update(vars(rebuilt)))
            return True
        return False

    def _rebuilt(self, wrapper: SavedWrapper, device: torch.device) -> torch.Tensor:
        """It is read at once, since its constructor may look at the elements."""
        try:
            return wrapper.rebuilt(lambda saved: self.new(saved, now=True), device)
        except UnsupportedError as error:
            raise UnsupportedError(
                f"the checkpoint has a {wrapper.class_name}, which cannot be made: {error}. Import its library and "
                "build the state as the saved run did, or leave the entry out with exclude=."
            ) from None

    def like(self, name: str, saved: Any, live: torch.Tensor | None) -> Any:
        """As `new`, for an entry that takes the place of `live`: a tensor is on that one's device."""
        self.used.add(name)
        device = torch.device("cpu") if live is None else live.device
        if wrapper := SavedWrapper.of(saved):
            return self._rebuilt(wrapper, device)
        if device.type == "cpu" or not isinstance(saved, StoredTensor):
            return self.new(saved)
        tensor = torch.empty(saved.shape, dtype=torch_dtype(saved.dtype), device=device)
        self.into_tensor(name, saved, tensor)
        return tensor

    def into_span(self, saved: StoredTensor, span: Span, place: Place) -> None:
        if isinstance(span.data, torch.Tensor):
            kind = ("span", place.described)
            self.wanted.append(Target(saved.address, span.data, place, 0, span.end - span.begin, kind, span.begin))
        else:
            self.wanted += [(saved.address, piece) for piece in span_pieces(span, place)]

    def new(self, saved: Any, now: bool = False, unwrap: bool = True) -> Any:
        """`saved` with a new CPU tensor for each stored one. Unless `now`, those are filled by `read`."""
        if isinstance(saved, StoredTensor):
            tensor = torch.empty(saved.shape, dtype=torch_dtype(saved.dtype), device="cpu")
            requests = [(saved.address, piece) for piece in tensor_pieces(tensor, box_place(saved.shape))]
            if now:
                self.handle.read(requests)
            else:
                self.wanted += requests
            return tensor.numpy() if self.handle.attributes(saved.address).get(NUMPY) else tensor
        if unwrap and isinstance(saved, InertObject) and (data := torch_saved_bytes(saved)):
            return parse_torch_saved(data, self._with_classes)
        if unwrap and not self._with_classes and (wrapper := SavedWrapper.of(saved)):
            return self._rebuilt(wrapper, torch.device("cpu"))
        if isinstance(saved, WithClass):
            return WithClass(saved.name, self.new(saved.value, now, unwrap), saved.factory)
        if isinstance(saved, dict):
            entries = {key: self.new(item, now, unwrap) for key, item in saved.items()}
            return InertObject(entries) if isinstance(saved, InertObject) else entries
        if isinstance(saved, (list, tuple)):
            return type(saved)(self.new(item, now, unwrap) for item in saved)
        return saved

    def _unused(self, name: str, saved: Any) -> Iterator[str]:
        if name in self.used or name == "trainer/framework":
            return
        if not is_branch(saved):
            yield name
            return
        for key, item in children(saved).items():
            yield from self._unused(join_name(name, key), item)

    def close_report(self, root: dict[Any, Any]) -> None:
        self.report.unexpected = list(self._unused("", root))
        self.warn_of_narrowing()

    def warn_of_narrowing(self) -> None:
        for (stored, live), names in self._narrowed.items():
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            self.warn(f"{names[0]}{others}: narrowed from {dtype_name(stored)} to {dtype_name(live)}")

    def begin(self) -> None:
        """From here on the state is overwritten."""
        self.touched += self.written
        for begin in self.beginnings:
            begin()
        torch.autograd.graph.increment_version([tensor for tensor in self.written if not tensor.is_inference()])
        self.beginnings, self.written = [], []

    def read(self) -> None:
        """Reads what has been asked for since the last call."""
        self.begin()
        read_targets(self.handle, self.wanted)
        self.wanted, self.staged_bytes = [], 0
