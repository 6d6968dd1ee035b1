"""Makes sure that all ranks load one save, whether they share its files or each host has a copy."""

import contextlib
import hashlib
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from optstate import _native
from optstate._checkpoint import Path, open_state
from optstate._errors import StorageError
from optstate._paths import is_url
from optstate._values import Piece, StoredTensor
from optstate.torch._checkpoint.load.reading import torch_dtype
from optstate.torch._core.ranks import Ranks

_CHUNK_BYTES = 32 << 20


class Copy(NamedTuple):
    """Equal for ranks that are known to have the same save."""

    format: str
    identity: str
    inode: int  # since sizes and times, which are a foreign format's identity, may be equal by chance or by rsync


def copy_of(handle: _native.State, path: Path) -> Copy:
    facts = handle.facts()
    return Copy(
        facts["format"], facts["identity"], 0 if facts["format"] == "native" or is_url(path) else os.stat(path).st_ino
    )


def _contents(saved: Any) -> Iterator[Any]:
    """Its structure and values as text, and each tensor once for each of its chunks."""
    if isinstance(saved, StoredTensor):
        yield f"{saved.dtype} {saved.shape}"
        elems, step = math.prod(saved.shape), _CHUNK_BYTES // torch_dtype(saved.dtype).itemsize
        yield from ((saved, begin, min(begin + step, elems)) for begin in range(0, elems, step))
    elif isinstance(saved, (dict, list, tuple)):
        yield f"{len(saved)} entries"
        for item in saved.items() if isinstance(saved, dict) else saved:
            yield from _contents(item)
    else:
        yield repr(sorted(map(repr, saved)) if isinstance(saved, (set, frozenset)) else saved)


def _digest(handle: _native.State, share: int, shares: int) -> int:
    """Of a share of the contents. The sum over all shares does not depend on their number."""
    buffer = torch.empty(_CHUNK_BYTES, dtype=torch.uint8, device="cpu")
    total, chunks = 0, 0
    for position, part in enumerate(_contents(handle.tree())):
        chunks += isinstance(part, tuple)
        if chunks % shares != share:
            continue
        if isinstance(part, tuple):
            saved, begin, end = part
            piece = Piece(
                (0,) * len(saved.shape), saved.shape, saved.dtype, buffer.data_ptr(), buffer, None, (begin, end)
            )
            handle.read([(saved.address, piece)])
            part = str(_native.hash_pieces([piece]))
        text = f"{position} {part}".encode(errors="surrogatepass")
        total += int.from_bytes(hashlib.blake2b(text, digest_size=16).digest(), "little")
    return total


def require_one_save(path: Path, copies: list[Copy], ranks: Ranks, options: Mapping[str, Any]) -> None:
    """Collective. A foreign format has no id, so the ranks that see one copy share the work of hashing it."""
    if len(set(copies)) == 1:
        return
    own = copies[ranks.rank]

    def digest() -> int | None:
        # Anew, since each rank may have left out something else.
        with contextlib.closing(open_state(path, names=options.get("names"))) as handle:
            is_unchanged = handle.facts()["identity"] == own.identity
            return _digest(handle, copies[: ranks.rank].count(own), copies.count(own)) if is_unchanged else None

    if own.format != "native" and all(copy.format == own.format for copy in copies):
        digests = ranks.agree(digest)
        totals = dict.fromkeys(copies, 0)
        for copy, part in zip(copies, digests, strict=True):
            totals[copy] += part or 0
        if None not in digests and len(set(totals.values())) == 1:
            return
    raise StorageError(
        f"{os.fspath(path)}: the ranks see different saves. Nothing was loaded. Check that all name one folder, or "
        "whole copies of it, and that no job is saving there; then load again."
    )
