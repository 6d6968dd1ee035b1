"""Where the elements that a rank holds lie in their global tensor."""

import functools
import itertools
import math
import operator
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch

from optstate._errors import ArgumentError, MismatchError, UnsupportedError
from optstate._values import Piece, Shape

AnyTensor = TypeVar("AnyTensor", bound=torch.Tensor)
Runs = tuple[tuple[int, int], ...]  # (first global index, length) of each stretch of an axis, in local order

PLAIN = (torch.Tensor, torch.nn.Parameter)
_MARK = "_optstate_shard"


class Place(NamedTuple):
    """Where a local tensor lies. An axis has several runs only under a strided shard, and none where it is empty."""

    shape: Shape  # of the global tensor
    runs: tuple[Runs, ...]
    described: bool  # False for an unmarked tensor, which is taken to be replicated

    @property
    def extent(self) -> Shape:
        """The shape of the local tensor."""
        return tuple(sum(length for _, length in runs) for runs in self.runs)

    def boxes(self) -> Iterator[tuple[Shape, Shape, Shape]]:
        """(global offset, extent, local offset) of each box. None is empty."""
        axes = [zip(runs, itertools.accumulate((n for _, n in runs), initial=0), strict=False) for runs in self.runs]
        for box in itertools.product(*axes):
            yield tuple(run[0] for run, _ in box), tuple(run[1] for run, _ in box), tuple(local for _, local in box)


class Span(NamedTuple):
    """One state of a parameter: the elements [begin, end) of the local parameter, counted in row-major order."""

    begin: int
    end: int  # equal to begin on a rank that holds none of it
    dtype: torch.dtype
    data: object  # a contiguous CPU tensor of those elements, or a stream from ost_py_stream_wrap
    stream_offset: int = 0  # the byte at which element `begin` lies in the stream


def mark_shard(tensor: AnyTensor, global_shape: Sequence[int], offset: Sequence[int]) -> AnyTensor:
    """Declares that `tensor` is the box at `offset` of a tensor of `global_shape`, and returns it.

    The mark is on this object, not on its views or copies. On a parameter it covers the optimizer's state too.
    """
    shape, start = tuple(map(operator.index, global_shape)), tuple(map(operator.index, offset))
    if is_dtensor(tensor):
        raise ArgumentError("mark_shard is for plain tensors: a DTensor describes itself")
    _check_mark(tuple(tensor.shape), shape, start)
    setattr(tensor, _MARK, (shape, start))
    return tensor


def is_marked(tensor: torch.Tensor) -> bool:
    return _MARK in vars(tensor)


def _check_mark(extent: Shape, shape: Shape, offset: Shape) -> None:
    if not len(extent) == len(shape) == len(offset) or any(
        start < 0 or start + length > whole for start, length, whole in zip(offset, extent, shape, strict=True)
    ):
        raise ArgumentError(
            f"mark_shard: a shard of shape {list(extent)} at offset {list(offset)} does not lie in {list(shape)}"
        )


def _is_subclass(kind: type, module: str, name: str) -> bool:
    loaded = getattr(sys.modules.get(module), name, None)
    return loaded is not None and issubclass(kind, loaded)


def is_instance(item: object, module: str, name: str) -> bool:
    """isinstance, without importing the class: if its module is not loaded, nothing is an instance."""
    return _is_subclass(type(item), module, name)


# A walk asks several times of each tensor. Modules are not cached, since a class made for one may keep it alive.
_is_tensor_subclass = functools.lru_cache(maxsize=64)(_is_subclass)


def is_dtensor(tensor: object) -> bool:
    kind: type = type(tensor)
    return kind not in PLAIN and _is_tensor_subclass(kind, "torch.distributed.tensor", "DTensor")


def is_lazy(tensor: object) -> bool:
    """Whether it belongs to a lazy module, and has no shape yet."""
    return isinstance(tensor, (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer))


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor that holds this rank's elements."""
    if type(tensor) in PLAIN:
        return tensor
    local: Any = getattr(tensor, "_local_tensor", tensor)
    waited: torch.Tensor = local.wait() if type(local).__name__ == "AsyncCollectiveTensor" else local
    return waited


@functools.lru_cache(maxsize=4096)
def box_place(shape: Shape, offset: Shape | None = None, extent: Shape | None = None) -> Place:
    """The place of one box; with a shape alone, of an unmarked tensor."""
    runs = zip(offset or (0,) * len(shape), shape if extent is None else extent, strict=True)
    return Place(shape, tuple(((start, length),) if length else () for start, length in runs), offset is not None)


def place_of(tensor: torch.Tensor) -> Place:
    """Where local_tensor(tensor) lies."""
    if is_dtensor(tensor):
        return _dtensor_place(tensor)
    mark = getattr(tensor, _MARK, None)
    if mark is None:
        return box_place(tuple(tensor.shape))
    _check_mark(tuple(tensor.shape), *mark)
    return box_place(*mark, tuple(tensor.shape))


class _Seat:
    """This rank in a mesh. It is kept, since a mesh works out its shape anew each time it is asked."""

    _of_mesh: ClassVar[dict[int, "_Seat"]] = {}  # by identity: equal meshes of two process groups may differ in this

    def __init__(self, mesh: Any) -> None:
        coordinate = mesh.get_coordinate()
        self.coordinate = None if coordinate is None else tuple(coordinate)
        self.mesh_shape = tuple(mesh.shape)
        self._of_mesh[id(mesh)] = self
        weakref.finalize(mesh, self._of_mesh.pop, id(mesh), None)

    @classmethod
    def of(cls, mesh: Any) -> "_Seat":
        return cls._of_mesh.get(id(mesh)) or cls(mesh)


def _dtensor_place(tensor: Any) -> Place:
    seat, shape = _Seat.of(tensor.device_mesh), tuple(tensor.shape)
    if seat.coordinate is None:
        return Place(shape, ((),) * max(len(shape), 1), True)
    return _mesh_place(shape, tuple(local_tensor(tensor).shape), tensor.placements, seat.mesh_shape, seat.coordinate)


class _Cut(NamedTuple):
    ways: int
    position: int
    split_factor: int


@functools.lru_cache(maxsize=4096)
def _mesh_place(shape: Shape, extent: Shape, placements: tuple[Any, ...], mesh: Shape, coordinate: Shape) -> Place:
    cuts: list[list[_Cut]] = [[] for _ in shape]
    for placement, ways, position in zip(placements, mesh, coordinate, strict=True):
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            cuts[placement.dim].append(_Cut(ways, position, int(getattr(placement, "split_factor", 1))))
        elif not placement.is_replicate():
            raise UnsupportedError(
                f"a DTensor placed as {placement!r} is no part of its global tensor; redistribute it to Shard or "
                "Replicate first"
            )
    for arrange in (_outermost_first, list):
        place = Place(shape, tuple(_cut_axis(n, arrange(axis)) for n, axis in zip(shape, cuts, strict=True)), True)
        if place.extent == extent or math.prod(place.extent) == math.prod(extent) == 0:
            return place
    raise UnsupportedError(
        f"a DTensor of shape {list(shape)} placed as {placements} should have a local shape of {list(place.extent)} "
        f"here, and has {list(extent)}; save its local tensor under mark_shard"
    )


def _outermost_first(cuts: list[_Cut]) -> list[_Cut]:
    """FSDP2 cuts what tensor parallelism left it, and records that order as a split factor."""
    if not cuts:
        return []
    first, rest = cuts[0], _outermost_first(cuts[1:])
    for count in range(len(rest) + 1):
        if math.prod(cut.ways for cut in rest[:count]) == first.split_factor:
            return [*rest[:count], first._replace(split_factor=1), *rest[count:]]
    return [first, *rest]


def _chunk(runs: Runs, ways: int, position: int) -> Runs:
    """Part `position` of torch.chunk."""
    size = -(-sum(length for _, length in runs) // ways)
    begin, kept = position * size, []
    for start, length in runs:
        first, last = max(begin, 0), min(begin + size, length)
        if first < last:
            kept.append((start + first, last - first))
        begin -= length
    return tuple(kept)


def _cut_axis(length: int, cuts: list[_Cut]) -> Runs:
    runs: Runs = ((0, length),) if length else ()
    for cut in cuts:
        parts = [_chunk(runs, cut.split_factor, part) for part in range(cut.split_factor)]
        runs = tuple(run for part in parts for run in _chunk(part, cut.ways, cut.position))
    return runs


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


_boxes = functools.lru_cache(maxsize=4096)(lambda place: tuple(place.boxes()))


def tensor_pieces(local: torch.Tensor, place: Place) -> list[Piece]:
    """The pieces of a local tensor in CPU memory."""
    boxes = _boxes(place)
    dtype, address = dtype_name(local.dtype), local.data_ptr()
    if len(boxes) == 1:
        offset, extent, _ = boxes[0]
        return [Piece(offset, extent, dtype, address, local, None if local.is_contiguous() else local.stride())]
    strides, size = local.stride(), local.element_size()
    return [
        Piece(offset, extent, dtype, address + size * sum(map(operator.mul, start, strides)), local, strides)
        for offset, extent, start in boxes
    ]


def _contiguous_boxes(place: Place) -> Iterator[tuple[Shape, Shape]]:
    """(offset, extent) of boxes that, one after another, make up the local tensor in row-major order."""
    last = max((axis for axis, runs in enumerate(place.runs) if len(runs) > 1), default=0)
    axes = [
        [(index, 1) for start, length in runs for index in range(start, start + length)] if axis < last else runs
        for axis, runs in enumerate(place.runs)
    ]
    for box in itertools.product(*axes):
        yield tuple(start for start, _ in box), tuple(length for _, length in box)


def span_pieces(span: Span, place: Place) -> list[Piece]:
    """The pieces of a span of the parameter that lies at `place`."""
    if span.begin >= span.end:
        return []
    if isinstance(span.data, torch.Tensor):
        address, stream = span.data.data_ptr(), None
    else:
        address, stream = span.stream_offset, span.data
    if all(len(runs) == 1 for runs in place.runs):  # the usual case, made quick
        [(offset, extent, _)] = _boxes(place)
        flat = None if span.end - span.begin == math.prod(extent) else (span.begin, span.end)
        return [Piece(offset, extent, dtype_name(span.dtype), address, span.data, None, flat, stream)]
    pieces, position = [], 0
    for offset, extent in _contiguous_boxes(place):
        elems = math.prod(extent)
        begin, end = max(span.begin - position, 0), min(span.end - position, elems)
        if begin < end:
            start = address + (position + begin - span.begin) * span.dtype.itemsize
            flat = None if end - begin == elems else (begin, end)
            pieces.append(Piece(offset, extent, dtype_name(span.dtype), start, span.data, None, flat, stream))
        position += elems
    return pieces


class Held(NamedTuple):
    """What this rank holds of a tensor."""

    shape: Shape
    described: bool
    shards: list[tuple[torch.Tensor, Place]]


def _check_plain(name: str, local: Any) -> None:
    if type(local) not in PLAIN:
        if is_lazy(local):
            raise ArgumentError(f"{name} belongs to a lazy module and has no shape yet; run one forward pass first")
        if type(local).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise UnsupportedError(f"{name} is a {type(local).__name__}; use the plain tensors inside it")
    if local.layout is not torch.strided or local.is_quantized or local.is_nested:
        raise UnsupportedError(f"{name} is sparse, quantized or nested; use its dense parts")
    if local.is_meta:
        raise ArgumentError(f"{name} is on the meta device, which has no memory; call to_empty(device=...) first")


def held_by(name: str, tensor: Any, place: Place | None = None) -> Held:
    """`place` is that of the parameter whose state this is."""
    kind: type = type(tensor)
    if kind not in PLAIN and _is_tensor_subclass(kind, "torch.distributed._shard.sharded_tensor", "ShardedTensor"):
        shape = tuple(tensor.size())
        shards = [
            (shard.tensor, box_place(shape, tuple(shard.metadata.shard_offsets), tuple(shard.tensor.shape)))
            for shard in tensor.local_shards()
        ]
        for local, _ in shards:
            _check_plain(name, local)
        return Held(shape, True, shards)
    local = local_tensor(tensor)
    _check_plain(name, local)
    try:
        place = place or place_of(tensor)
    except (ArgumentError, UnsupportedError) as error:
        raise type(error)(f"{name}: {error}") from None
    if local.untyped_storage().nbytes() == 0 and local.numel() > 0:
        raise ArgumentError(f"{name}: its memory has been freed, as FSDP does to gathered parameters; pass the module")
    return Held(place.shape, place.described, [(local, place)])


def is_expanded(local: torch.Tensor) -> bool:
    return not local.is_contiguous() and any(n > 1 and s == 0 for n, s in zip(local.shape, local.stride(), strict=True))


def placed_like(parameter: Any, local: torch.Tensor) -> torch.Tensor:
    """A DTensor if the parameter is one. `local` stays on its device, and is not copied."""
    if not is_dtensor(parameter):
        return local
    from torch.distributed.tensor import DTensor

    # from_local moves any tensor but a meta one to the mesh's device.
    mesh, placements = parameter.device_mesh, parameter.placements
    is_there = local.device.type == mesh.device_type
    given = local if is_there else torch.empty_like(local, device="meta")
    placed: torch.Tensor = DTensor.from_local(given, mesh, placements, shape=parameter.shape, stride=parameter.stride())
    if not is_there:
        placed = torch.empty_like(placed, device=local.device)
        local_tensor(placed).set_(local.untyped_storage(), local.storage_offset(), local.shape, local.stride())
    return placed


def _redistributed(saved: Any, parameter: Any) -> torch.Tensor:
    """The mesh's backend may send only from its own device, which then holds this one tensor for a moment."""
    if all(each.is_replicate() for each in saved.placements):
        return local_tensor(saved)
    moved = saved.to(saved.device_mesh.device_type).redistribute(placements=parameter.placements)
    return local_tensor(moved).to(saved.device)


def local_part(parameter: Any, saved: Any, what: str) -> torch.Tensor:
    """This rank's box of a saved tensor, which may be a DTensor, the local tensor or the global one."""
    if is_dtensor(saved) and is_dtensor(parameter) and saved.placements != parameter.placements:
        saved = _redistributed(saved, parameter)
    local, place = local_tensor(saved), place_of(parameter)
    if isinstance(local, torch.Tensor) and local.shape == local_tensor(parameter).shape:
        return local
    if not isinstance(local, torch.Tensor) or local.shape != place.shape:
        found = list(local.shape) if isinstance(local, torch.Tensor) else type(local).__name__
        raise MismatchError(f"{what} is {found}, and the parameter has the shape {list(parameter.shape)}")
    for axis, runs in enumerate(place.runs):
        parts = [local.narrow(axis, start, length) for start, length in runs or [(0, 0)]]
        local = parts[0] if len(parts) == 1 else torch.cat(parts, axis)
    return local
