"""What crosses to and from the extension besides Python's own types. The extension reads the tuples by position."""

from dataclasses import dataclass
from typing import Any, NamedTuple

Shape = tuple[int, ...]


class Piece(NamedTuple):
    """A box of a global tensor, and where the caller keeps it: the C library's optstate_piece."""

    offset: Shape
    extent: Shape
    dtype: str  # in PyTorch's spelling: "bfloat16"
    address: int  # of the first element; with a stream, its byte offset there
    owner: object  # keeps the memory alive
    strides: Shape | None = None  # in elements; None for row-major
    flat: tuple[int, int] | None = None  # only the elements [begin, end) of the box
    stream: object = None
    stable: bool = False  # the memory is the save's own, so it takes no snapshot of it


class NewTensor(NamedTuple):
    """A tensor to save, as far as this rank holds it."""

    dtype: str
    shape: Shape
    pieces: list[Piece]
    shares: list[tuple[int, int]]  # for each piece: this rank's number among its holders, and their count
    attributes: dict[str, Any]
    lazy: bool = False


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A tensor of an open state."""

    address: int  # of the optstate_tensor; valid until the state is closed
    dtype: str
    shape: Shape


@dataclass(frozen=True, slots=True)
class WithClass:
    """A value that was of a class such as frozenset, under the name that optstate_value_class gives that."""

    name: str
    value: Any
    factory: Any  # of a defaultdict


class RankMap(dict[int, Any]):
    """One entry for each rank that saved it."""


class InertObject(dict[str, Any]):
    """A pickled object, kept as data: "module", "name", "call" and perhaps "args", "state", "items" and "entries"."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash((str(self.get("module")), str(self.get("name"))))


def encode_big_int(number: int) -> bytes:
    bits = (number if number >= 0 else ~number).bit_length() + 1
    return number.to_bytes((bits + 7) // 8, "little", signed=True)


def decode_big_int(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def join_name(parent: str, key: object) -> str:
    """The name of the entry `key` of the branch `parent`, which is "" for the root."""
    text = str(key)
    if "/" in text or "\\" in text:
        text = text.replace("\\", "\\\\").replace("/", "\\/")
    return f"{parent}/{text}" if parent else text


def encode_name(name: str) -> bytes:
    """As the tree keeps it."""
    return name.encode("utf-8", "surrogatepass")
