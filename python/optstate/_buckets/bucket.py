"""The requests to one bucket. The client retries throttling and most broken connections, and this retries the rest."""

import contextlib
import hashlib
import os
import random
import threading
import time
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import numpy as np
import obstore
from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError

from optstate._buckets.clouds import CLOUDS
from optstate._buckets.failures import NO_CREDENTIALS, Failure, MissingError
from optstate._errors import CheckpointWarning, StorageError

T = TypeVar("T")
Fill = Callable[[int, int, int], bool]  # offset, address and size; whether it could
MIB = 1 << 20
PART_BYTES, LEAST_PART_BYTES, MOST_PARTS = 12 * MIB, 5 * MIB, 10_000
MOST_PARTS_IN_FLIGHT = 7
CHUNK_BYTES = 256 << 10  # of a download: it stays in the cache until it is copied
RETRIES = 12
OWN_RETRIES = 4  # each of which has the client's
UPLOAD_TAG = "optstateupload"


class Entry(NamedTuple):
    name: bytes
    is_folder: bool
    size: int = 0
    modified_ns: int = 0
    stamp: int = 0


class _NotFilled(Exception):
    """The library has the reason."""


def _stamp(meta: Mapping[str, Any]) -> int:
    """A listing may give an ETag without its quotes."""
    tag = (meta["e_tag"] or "").strip('"') or f"{meta['size']} {int(meta['last_modified'].timestamp())}"
    return int.from_bytes(hashlib.blake2b(tag.encode(), digest_size=8).digest(), "little") | 1


def _entry(meta: Mapping[str, Any]) -> Entry:
    name = meta["path"].rpartition("/")[2]
    return Entry(name.encode(), False, meta["size"], int(meta["last_modified"].timestamp() * 1e9), _stamp(meta))


def _retries() -> int:
    text = os.environ.get("OPTSTATE_RETRIES") or str(RETRIES)
    if not (text.isascii() and text.isdigit() and len(text) < 7):
        raise StorageError("OPTSTATE_RETRIES is not a number from 0 to 999999; correct it, or unset it")
    return int(text)


def _parts(size: int, part_bytes: int, fill: Fill) -> Iterator[Any]:
    """A buffer is used again once the client has dropped its part."""
    spare: list[Any] = []
    for offset in range(0, size, part_bytes):
        buffer = spare.pop() if spare else np.empty(part_bytes, np.uint8)
        part = buffer[: size - offset]
        if not fill(offset, part.ctypes.data, len(part)):
            raise _NotFilled
        weakref.finalize(part, spare.append, buffer).atexit = False
        yield part
        del part


class Bucket:
    def __init__(self, scheme: str, name: str) -> None:
        self._url = f"{scheme}://{name}"
        self._cloud = CLOUDS[scheme](name)
        self._retries = _retries()
        self._connecting = threading.Lock()
        self._keeps_conditions: bool | None = None
        if self._cloud.finds_credentials_late:
            self._require_credentials()
        self._store = self._connect(self._retries)

    def _connect(self, retries: int) -> Any:
        backoff = {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=15), "base": 3}
        # A retry is not signed anew, and a signature lasts five minutes on some stores.
        return self._cloud.connect({"max_retries": retries, "backoff": backoff, "retry_timeout": timedelta(minutes=4)})

    def _require_credentials(self) -> None:
        """With all its retries, the client would ask a metadata server that is not there for minutes."""
        try:
            obstore.head(self._connect(min(self._retries, 3)), "optstate")
        except (BaseError, FileNotFoundError) as error:
            if Failure.of(error).code == NO_CREDENTIALS:
                raise

    def _recovers(self, failure: Failure, store: object, attempt: int) -> bool:
        if failure.is_other_region or (failure.may_be_expired and attempt < 2):
            with self._connecting:
                if store is self._store and (not failure.is_other_region or self._cloud.find_region()):
                    self._store = self._connect(self._retries)
            return store is not self._store
        if not failure.may_pass or failure.retries >= self._retries:
            return False
        time.sleep(random.uniform(0, 0.1 * 2**attempt))
        return True

    def _send(self, request: Callable[[Any], T]) -> T:
        """`request` may be made again."""
        attempt = 0
        while True:
            store = self._store
            try:
                return request(store)
            except (BaseError, FileNotFoundError, ConnectionError) as error:
                if attempt == OWN_RETRIES or not self._recovers(Failure.of(error), store, attempt):
                    raise
            attempt += 1

    def _unless_missing(self, request: Callable[[Any], T]) -> T | None:
        try:
            return self._send(request)
        except FileNotFoundError as error:
            if not Failure.of(error).is_missing_file:
                raise
            return None

    def stat(self, key: str) -> Entry | None:
        meta = self._unless_missing(lambda store: obstore.head(store, key))
        return _entry(meta) if meta else None

    def list_folder(self, key: str) -> list[Entry]:
        found = self._send(lambda store: obstore.list_with_delimiter(store, key or None))
        folders = [Entry(path.rpartition("/")[2].encode(), True) for path in found["common_prefixes"] if path != key]
        # Consoles mark a folder with an empty object of its name.
        return folders + [_entry(meta) for meta in found["objects"] if meta["path"] != key]

    def read(self, key: str, stamp: int, offset: int, into: memoryview) -> None:
        def download(store: Any) -> bool:
            try:
                answer = obstore.get(store, key, options={"range": (offset, offset + len(into))})
            except BaseError as error:
                if Failure.of(error).status != 416:
                    raise
                return False
            if stamp and _stamp(answer.meta) != stamp:
                return False
            done = 0
            for chunk in answer.stream(min_chunk_size=CHUNK_BYTES):
                into[done : done + len(chunk)] = chunk
                done += len(chunk)
            if done < len(into):
                raise ConnectionError
            return True

        is_same = self._unless_missing(download)
        if is_same is None:
            raise MissingError("the file is missing; restore it or copy it again")
        if not is_same:
            raise StorageError("the file changed after it was opened; wait for its writer, and open it again")

    def _has_arrived(self, key: str, tag: str) -> bool:
        with contextlib.suppress(BaseError, FileNotFoundError):
            answer = self._send(lambda store: obstore.get(store, key, options={"head": True}))
            return tag in answer.attributes.values()
        return False

    def write(self, key: str, size: int, memory_bytes: int, fill: Fill) -> None:
        part_bytes = max(min(PART_BYTES, memory_bytes // 4), LEAST_PART_BYTES, -(-size // MOST_PARTS))
        in_flight = max(min(memory_bytes // part_bytes - 1, MOST_PARTS_IN_FLIGHT), 1)
        tag, failures = uuid.uuid4().hex, []

        def upload(store: Any) -> None:
            try:
                parts = _parts(size, part_bytes, fill)
                obstore.put(
                    store, key, parts, attributes={UPLOAD_TAG: tag}, chunk_size=part_bytes, max_concurrency=in_flight
                )
            except (BaseError, FileNotFoundError) as error:
                failures.append(error)
                # The answer to its completion may have been lost.
                if not self._has_arrived(key, tag):
                    raise

        try:
            if size <= part_bytes:
                self.put(key, next(_parts(size, max(size, 1), fill), b""), None)
            else:
                self._send(upload)
        finally:
            if failures:
                self._cloud.abort_uploads(key)

    def _put_if(self, key: str, data: Any, mode: Any) -> bool:
        def request(store: Any) -> bool:
            try:
                obstore.put(store, key, data, mode=mode, use_multipart=False)
            except (AlreadyExistsError, PreconditionError) as error:
                if Failure.of(error).may_pass:
                    raise
                return False
            return True

        return self._send(request)

    def _note_no_conditions(self) -> None:
        self._keeps_conditions = False
        with contextlib.suppress(CheckpointWarning):  # as an error it could only fail a save that is in order
            warnings.warn(
                f"{self._url} ignores conditional writes. A kill still leaves the old checkpoint or the new one, but "
                "two jobs that write to one folder at the same moment may both be told that they did",
                CheckpointWarning,
                stacklevel=1,
            )

    def put(self, key: str, data: Any, stamp: int | None) -> bool:
        """`stamp` is what the file must have, or 0 if it must be missing."""
        mode: Any = "overwrite" if stamp is None else "create"
        if stamp or (stamp == 0 and self._keeps_conditions is False):
            meta = self._unless_missing(lambda store: obstore.head(store, key))
            if (_stamp(meta) if meta else 0) != stamp:
                return False
            mode = {name: meta[name] for name in ("e_tag", "version") if meta[name]} if meta else mode
        try:
            is_stored = self._put_if(key, data, "overwrite" if self._keeps_conditions is False else mode)
        except BaseError as error:
            if mode == "overwrite" or Failure.of(error).status != 501:
                raise
            self._note_no_conditions()
            return self.put(key, data, stamp)
        if is_stored and mode == "create" and self._keeps_conditions is None:
            self._keeps_conditions = not self._put_if(key, data, mode)
            if not self._keeps_conditions:
                self._note_no_conditions()
        return is_stored

    def remove(self, keys: Sequence[str]) -> None:
        def delete(some: Sequence[str]) -> bool | None:
            return self._unless_missing(lambda store: obstore.delete(store, some) or True)  # type: ignore[func-returns-value]

        # Some stores stop at the first file that is missing.
        if not delete(keys) and len(keys) > 1:
            for key in keys:
                delete([key])

    def copy(self, source: str, target: str, size: int) -> bool:
        if size >= self._cloud.largest_copy_bytes:
            return self._cloud.copy_in_parts(source, target, size)
        self._send(lambda store: obstore.copy(store, source, target))
        return True
