"""The few files that a trainer's plug-in handles itself, beside a checkpoint at a URL."""

import contextlib
import ctypes
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from optstate._buckets import store
from optstate._errors import StorageError
from optstate._paths import Url

_PIECE_BYTES = 64 << 20


@contextlib.contextmanager
def _reporting(url: Url) -> Iterator[bytes]:
    try:
        yield os.fsencode(url)
    except Exception as error:
        raise StorageError(store.report(os.fsencode(url), error)[1].decode()) from None


def folders_in(folder: Url) -> list[str]:
    with _reporting(folder) as path:
        return [entry.name.decode() for entry in store.list_folder(path) if entry.is_folder]


def files_under(folder: Url) -> list[str]:
    """At any depth, relative to it."""
    with _reporting(folder) as path:
        entries = store.list_folder(path)
    inner = (Path(entry.name.decode()) for entry in entries if entry.is_folder)
    files = [entry.name.decode() for entry in entries if not entry.is_folder]
    return files + [f"{name}/{file}" for name in inner for file in files_under(folder / str(name))]


def is_file(url: Url) -> bool:
    with _reporting(url) as path:
        return store.stat(path) is not None


def remove(urls: Iterable[Url]) -> None:
    if listed := list(urls):
        with _reporting(listed[0]) as first:
            store.remove(first, [os.fsencode(url) for url in listed])


def remove_checkpoint(url: Url) -> None:
    """The manifest goes first, so that what a kill leaves does not look whole."""
    files = files_under(url)
    remove([url / "optstate.manifest" if files else url])
    remove(url / file for file in files)


def upload(file: Path, url: Url) -> None:
    def fill(offset: int, address: int, size: int) -> bool:
        source.seek(offset)
        return source.readinto((ctypes.c_char * size).from_address(address)) == size

    with file.open("rb") as source, _reporting(url) as path:
        store.write(path, file.stat().st_size, _PIECE_BYTES, fill)


def download(url: Url, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as target, _reporting(url) as path:
        if (entry := store.stat(path)) is None:
            raise StorageError("the file is missing")
        for offset in range(0, entry.size, _PIECE_BYTES):
            piece = bytearray(min(_PIECE_BYTES, entry.size - offset))
            store.read(path, entry.stamp, offset, memoryview(piece))
            target.write(piece)
