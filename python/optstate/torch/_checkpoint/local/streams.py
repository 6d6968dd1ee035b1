"""Files on their way through a link. A disk's failure is kept until the end, so that both sides stay in step."""

import collections
import contextlib
import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from optstate import _native
from optstate._errors import Error
from optstate._paths import sync
from optstate.torch._checkpoint.local.link import CHUNK_BYTES, Link, LinkError

CHUNKS_IN_FLIGHT = 2
LARGEST_HEADER_BYTES = 100_000_000


def _header_digest(shard: Path) -> str:
    with shard.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return hashlib.sha256(file.read(min(length, LARGEST_HEADER_BYTES))).hexdigest()


def _earlier_names(files: Sequence[Path], earlier: Iterable[Path]) -> dict[str, tuple[str, str]]:
    """For each file that is a link to an earlier one: that one's name, and the digest of its header."""
    with contextlib.suppress(OSError):
        names = {old.stat().st_ino: old.name for old in earlier}
        return {file.name: (old, _header_digest(file)) for file in files if (old := names.get(file.stat().st_ino))}
    return {}


def _link_own_copy(old: Path, header_digest: str, new: Path) -> bool:
    with contextlib.suppress(OSError, Error):
        if _header_digest(old) == header_digest:
            _native.save_link_shard(os.fsencode(old), os.fsencode(new))
            return True
    return False


class Stream:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.disk_failure: OSError | None = None
        self._buffers = torch.empty((CHUNKS_IN_FLIGHT, CHUNK_BYTES), dtype=torch.uint8, device="cpu")

    @contextlib.contextmanager
    def _on_disk(self, path: Path) -> Iterator[None]:
        try:
            yield
        except LinkError:  # an OSError too, but no fault of the disk
            raise
        except OSError as error:
            self.disk_failure = self.disk_failure or OSError(error.errno, error.strerror, str(path))

    def _chunks(self, size: int) -> Iterator[torch.Tensor]:
        for number, at in enumerate(range(0, size, CHUNK_BYTES)):
            yield self._buffers[number % CHUNKS_IN_FLIGHT, : size - at]

    def send_range(self, path: Path, offset: int, size: int) -> None:
        """The next chunk is read while one is on its way."""
        works: collections.deque[Any] = collections.deque()
        with contextlib.ExitStack() as files:
            with self._on_disk(path):
                file = files.enter_context(path.open("rb"))
                file.seek(offset)
            for chunk in self._chunks(size):
                if len(works) == CHUNKS_IN_FLIGHT:
                    self.link.finish([works.popleft()])
                with self._on_disk(path):
                    if not self.disk_failure and file.readinto(chunk.numpy().data) < len(chunk):
                        raise OSError(0, "The file is cut short")
                works.append(self.link.start_sending(chunk))
            self.link.finish(works)

    def _receive_file(self, path: Path, size: int) -> None:
        chunks = self._chunks(size)
        due = collections.deque(
            (each, self.link.start_receiving(each)) for _, each in zip(self._buffers, chunks, strict=False)
        )
        with self._on_disk(path), contextlib.ExitStack() as files:
            with self._on_disk(path):
                file = files.enter_context(path.open("wb"))
            while due:
                chunk, work = due.popleft()
                self.link.finish([work])
                with self._on_disk(path):
                    if not self.disk_failure:
                        file.write(chunk.numpy().data)
                if (later := next(chunks, None)) is not None:
                    due.append((later, self.link.start_receiving(later)))
            if not self.disk_failure:
                file.flush()
                os.fsync(file.fileno())

    def send_files(self, files: Sequence[Path], earlier: Iterable[Path] = ()) -> None:
        """What is a link to one of `earlier` is not sent if the other side can link to its own copy of that."""
        self.link.tell(offered := _earlier_names(files, earlier))
        linked = self.link.hear() if offered else []
        sizes = {}
        for file in (file for file in files if file.name not in linked):
            with self._on_disk(file):
                sizes[file] = file.stat().st_size
        self.link.tell([(file.name, size) for file, size in sizes.items()])
        for file, size in sizes.items():
            self.send_range(file, 0, size)
        self.link.hear()  # a link that closed now could lose what is still on its way

    def receive_files(self, folder: Path, earlier: Path | None = None) -> None:
        if offered := self.link.hear():
            linked = [
                name
                for name, (old, digest) in offered.items()
                if earlier and _link_own_copy(earlier / Path(old).name, digest, folder / Path(name).name)
            ]
            self.link.tell(linked)
        for name, size in self.link.hear():
            self._receive_file(folder / Path(name).name, size)
        with self._on_disk(folder):
            sync(folder)
        self.link.tell(None)
