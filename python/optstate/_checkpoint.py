"""optstate.open: a checkpoint of any format as a mapping of names, read into NumPy."""

import json
import math
import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from optstate import _native
from optstate._errors import ArgumentError, Error, UnsupportedError, escaped_lines
from optstate._values import Piece, Shape, StoredTensor

Path = str | os.PathLike[str]
Globs = str | Iterable[str]
Settings = Mapping[str, object] | Globs


def _strings(given: Globs) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def open_state(
    path: Path,
    include: Globs = (),
    exclude: Globs = (),
    set: Settings = (),
    names: Path | None = None,
    plan: Path | None = None,
    model: str | None = None,
    optimizer: str | None = None,
    model_layout: str | None = None,
    hf_config: Path | None = None,
    as_stored: bool = False,
    copies: tuple[tuple[bytes, str], ...] = (),
) -> _native.State:
    if isinstance(set, Mapping):
        set = [f"{glob}={json.dumps(value)}" for glob, value in set.items()]
    globs = _strings(include), _strings(exclude), _strings(set)
    names_file, plan_file, config_file = (os.fsencode(file or "") for file in (names, plan, hf_config))
    return _native.open_state(
        os.fsencode(path), *globs, names_file, plan_file, model, optimizer, model_layout, config_file, as_stored, copies
    )


def _numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16" or name.startswith("float8"):
        return np.dtype(np.float32)
    if name in ("complex32", "float4_e2m1fn_x2"):
        raise UnsupportedError(f"NumPy has no dtype that holds {name}; read this tensor with optstate.torch.load")
    return np.dtype(name)


def _axis_window(index: Any, length: int) -> tuple[int, int, Any]:
    """The start and length of what must be read on one axis, and the index that then picks from it."""
    if isinstance(index, slice):
        picked = range(length)[index]
        if not picked:
            return 0, 0, slice(None)
        return min(picked[0], picked[-1]), abs(picked[-1] - picked[0]) + 1, slice(None, None, picked.step)
    if isinstance(index, bool) or np.ndim(index) != 0:
        raise ArgumentError("a stored tensor takes integers, slices, None and ...; read a range, then index that")
    position = operator.index(index)
    if not -length <= position < length:
        raise IndexError(f"index {position} is out of bounds for an axis of length {length}")
    return position % length, 1, 0


class Tensor:
    """A stored tensor. Indexing reads just the box that the index spans; `tensor[...]` reads it all."""

    def __init__(self, state: _native.State, name: str, stored: StoredTensor) -> None:
        self._state = state
        self._address = stored.address
        self.name = name
        self.shape: Shape = stored.shape
        self.stored_dtype = stored.dtype

    @property
    def dtype(self) -> np.dtype[Any]:
        """Of the arrays that reading gives: float32 where bf16 or fp8 is stored."""
        return _numpy_dtype(self.stored_dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def attributes(self) -> dict[str, Any]:
        return self._state.attributes(self._address)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-dim tensor has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<optstate.Tensor {self.name!r} {self.stored_dtype} {list(self.shape)}>"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ArgumentError("a stored tensor cannot become an array without being read")
        return np.asarray(self[...], dtype)

    def __getitem__(self, index: Any) -> Any:
        given = list(index) if isinstance(index, tuple) else [index]
        ellipses = [i for i, part in enumerate(given) if part is Ellipsis]
        spare = self.ndim - sum(part is not None and part is not Ellipsis for part in given)
        if spare < 0 or len(ellipses) > 1:
            raise IndexError(f"too many indices for {self!r}")
        at = ellipses[0] if ellipses else len(given)
        given[at : at + 1] = [slice(None)] * spare
        lengths = iter(self.shape)
        windows = [None if part is None else _axis_window(part, next(lengths)) for part in given]
        offset, extent = (tuple(window[field] for window in windows if window) for field in (0, 1))
        box = np.empty(extent, self.dtype)
        requests = [(self._address, Piece(offset, extent, box.dtype.name, box.ctypes.data, box))] if box.size else []
        self._state.read(requests)
        return box[(*(window[2] if window else None for window in windows), *([...] if ellipses else []))]

    def item(self) -> Any:
        """The only element, as a Python number."""
        return self[...].item()

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())


class _NoSuchLeafError(Error, KeyError):
    """Looks for a hint only when it is printed, so that `in` and `get` stay quick."""

    def __init__(self, name: object, names: Iterable[str] = ()) -> None:
        super().__init__(name)
        self._names = names

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args

    def __str__(self) -> str:
        name = str(self.args[0])
        similar = next((known for known in self._names if name in known), None)
        hint = f"a name is a leaf's whole path, such as {similar!r}" if similar else "list(checkpoint) has the names"
        return f"the checkpoint has no {name!r}; {hint}"


class Checkpoint(Mapping[str, Any]):
    """Maps each leaf's name to a `Tensor` or a small value. Only metadata has been read."""

    def __init__(self, state: _native.State) -> None:
        self._state = state
        self._leaves = state.leaves()
        facts = state.facts()
        self.format = facts["format"]
        self.optimizer = facts["optimizer"]
        self.layout = {key: None if count < 0 else count for key, count in facts["layout"].items()}
        self.warnings = list(map(escaped_lines, facts["warnings"]))

    def __getitem__(self, name: str) -> Any:
        if name not in self._leaves:
            raise _NoSuchLeafError(name, self._leaves)
        leaf = self._leaves[name]
        return Tensor(self._state, name, leaf) if isinstance(leaf, StoredTensor) else leaf

    def __iter__(self) -> Iterator[str]:
        return iter(self._leaves)

    def __len__(self) -> int:
        return len(self._leaves)

    def __repr__(self) -> str:
        return f"<optstate.Checkpoint {self.format}, {len(self)} entries>"

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._state.close()


def open(
    path: Path,
    *,
    include: Globs = (),
    exclude: Globs = (),
    set: Settings = (),
    names: Path | None = None,
    plan: Path | None = None,
    model: str | None = None,
    optimizer: str | None = None,
    model_layout: str | None = None,
    hf_config: Path | None = None,
    check: bool = True,
) -> Checkpoint:
    """Opens a checkpoint of any format, read-only. The options are those of the command line.

    The first read from a zip entry checks its CRC, which takes all of its bytes. `check=False` skips that.
    """
    state = open_state(path, include, exclude, set, names, plan, model, optimizer, model_layout, hf_config)
    if check:
        state.guard_reads()
    return Checkpoint(state)
