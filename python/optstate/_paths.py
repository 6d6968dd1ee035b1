"""The paths that users pass."""

import os
from pathlib import Path

from optstate._errors import ArgumentError


def folder_to_write(path: str | os.PathLike[str]) -> Path:
    """As an absolute path, since the working folder may change while it is written.

    Missing folders are made, so a path that only a shell or an object store understands would end up in a local
    folder that nobody looks for.
    """
    if not isinstance(path, (str, os.PathLike)):
        raise ArgumentError(f"the path must be a str or a Path, not a {type(path).__name__}; it comes after the state")
    text = os.fspath(path)
    if not text:
        raise ArgumentError('the path is empty; name a folder, or pass "." for the working folder')
    if "://" in text:
        raise ArgumentError(f"{text} is not a local path; save to a folder that all ranks share, then upload it")
    if Path(text).parts[:1] == ("~",):
        raise ArgumentError(f"{text} would make a folder named ~; pass os.path.expanduser(path)")
    return Path(text).absolute()
