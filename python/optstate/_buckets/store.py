"""The functions of optstate/store.h, which the extension calls from any thread. A path is a URL, as bytes."""

import os
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from optstate._buckets.failures import REQUEST_SIGNS, Failure, MissingError
from optstate._errors import Error, StorageError, escaped

if TYPE_CHECKING:
    from optstate._buckets.bucket import Bucket, Entry, Fill

_SETTINGS = (b"AWS_", b"GOOGLE_", b"STORAGE_EMULATOR_", b"AZURE_", b"OPTSTATE_RETRIES")
_buckets: dict[bytes, tuple[object, "Bucket"]] = {}
_opening = threading.Lock()
_users: list[int] = []  # the process that has used the client


def _key(path: bytes) -> str:
    try:
        key = b"".join(path.split(b"/", 3)[3:]).decode()
    except UnicodeDecodeError:
        raise StorageError("a name in a bucket must be UTF-8; choose another") from None
    if any(letter < " " or letter == "\x7f" for letter in key):
        raise StorageError("a name in a bucket cannot hold a control character; choose another")
    return key


def _bucket(path: bytes) -> "Bucket":
    """It is opened again when the environment's settings have changed."""
    if _users and _users[0] != os.getpid():
        raise StorageError(
            "this process was forked after its parent had used a bucket, and the client does not survive a fork. Start "
            'it with the method "spawn" or "forkserver", or fork before the first use'
        )
    from optstate._buckets.bucket import Bucket

    _users[:] = [os.getpid()]
    scheme, _, name = (part.decode(errors="replace") for part in path.split(b"/", 3)[:3])
    if not (name.isascii() and name.replace("-", "").replace(".", "").replace("_", "").isalnum()):
        raise StorageError("a bucket's name has only letters, digits, dots, dashes and underscores; correct it")
    root = f"{scheme}{name}".encode()
    settings = [(variable, os.environb.get(variable)) for variable in os.environb if variable.startswith(_SETTINGS)]
    with _opening:
        if root not in _buckets or _buckets[root][0] != settings:
            _buckets[root] = settings, Bucket(scheme.rstrip(":"), name)
        return _buckets[root][1]


def stat(path: bytes) -> "Entry | None":
    return _bucket(path).stat(_key(path))


def list_folder(path: bytes) -> "list[Entry]":
    return _bucket(path).list_folder(_key(path))


def read(path: bytes, stamp: int, offset: int, into: memoryview) -> None:
    with into:
        _bucket(path).read(_key(path), stamp, offset, into)


def write(path: bytes, size: int, memory_bytes: int, fill: "Fill") -> None:
    _bucket(path).write(_key(path), size, memory_bytes, fill)


def put(path: bytes, data: bytes, stamp: int | None) -> bool:
    return _bucket(path).put(_key(path), data, stamp)


def remove(first: bytes, paths: Sequence[bytes]) -> None:
    _bucket(first).remove([_key(path) for path in paths])


def copy(source: bytes, target: bytes, size: int) -> bool:
    bucket = _bucket(source)
    return bucket is _bucket(target) and bucket.copy(_key(source), _key(target), size)


def report(path: bytes, error: BaseException) -> tuple[bool, bytes]:
    """Whether the file is missing, and the message."""
    if isinstance(error, ImportError):
        cause = "a bucket needs the extra optstate[cloud]; install it with pip install 'optstate[cloud]'"
    elif isinstance(error, Error):
        cause = str(error)
    elif isinstance(error, ConnectionError) or any(sign in str(error) for sign in REQUEST_SIGNS):
        cause = Failure.of(error).describe()
    else:
        cause = f"the bucket client raised {type(error).__name__}; check the cloud's variables and credential files"
    return isinstance(error, MissingError), f"{escaped(os.fsdecode(path))}: {cause}".encode()
