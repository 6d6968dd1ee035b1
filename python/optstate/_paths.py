"""The paths that users pass."""

import os
import posixpath
from pathlib import Path

from optstate import _native
from optstate._errors import ArgumentError


class Url(str):
    """A path in a bucket. It is a string, since a Path would drop a slash of "s3://"."""

    def __fspath__(self) -> str:
        return str(self)

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self}/{name}")

    @property
    def name(self) -> str:
        return self.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        return Url(self.rpartition("/")[0]) if self.count("/") > 2 else self


Location = Path | Url


def is_url(path: str | os.PathLike[str]) -> bool:
    """Raises for one that no store takes."""
    return _native.is_url(os.fsencode(path))


def absolute(path: str | os.PathLike[str]) -> Location:
    """The working folder may change while a path is in use."""
    if not is_url(path):
        return Path(os.fsdecode(path)).absolute()
    scheme, _, rest = os.fsdecode(path).partition("://")
    return Url(f"{scheme.lower()}://{posixpath.normpath(rest)}")


def real(path: Location) -> Location:
    """Without symbolic links."""
    return path if isinstance(path, Url) else Path(os.path.realpath(path))


def folder_to_write(path: str | os.PathLike[str]) -> Location:
    """Missing folders are made, so a path that only a shell understands would end up where nobody looks for it."""
    if not isinstance(path, (str, os.PathLike)):
        raise ArgumentError(f"the path must be a str or a Path, not a {type(path).__name__}; it comes after the state")
    text = os.fspath(path)
    if not text:
        raise ArgumentError('the path is empty; name a folder, or pass "." for the working folder')
    if Path(text).parts[:1] == ("~",):
        raise ArgumentError(f"{text} would make a folder named ~; pass os.path.expanduser(path)")
    return absolute(text)


def local_folder(path: str | os.PathLike[str], what: str) -> Path:
    if is_url(path):
        raise ArgumentError(f"{what} is {os.fspath(path)}, but must be on a local disk")
    return Path(path).absolute()


def sync(path: Path) -> None:
    """Of a local file or folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
