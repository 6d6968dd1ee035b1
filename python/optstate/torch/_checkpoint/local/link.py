"""A connection between two ranks: a gloo group of their own, which shares nothing with the training's collectives."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import ProcessGroupGloo, Store  # type: ignore[attr-defined]

from optstate._errors import StorageError
from optstate.torch._checkpoint.save.rendezvous import poll

CHUNK_BYTES = 4 << 20


class LinkError(StorageError):
    """The other rank has died, or cannot be reached."""


class _Keys(Store):
    """A link's corner of the job's store. It polls, since a call that waits would hold up the heartbeat."""

    def __init__(self, store: Any, prefix: str, seconds: float) -> None:
        super().__init__()
        self._store, self._prefix, self._seconds = store, prefix, seconds
        self._own: list[str] = []

    def set(self, key: str, value: Any) -> None:
        self._own.append(key)
        self._store.set(self._prefix + key, value)

    def get(self, key: str) -> Any:
        self.wait([key])
        return self._store.get(self._prefix + key)

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        if not poll(lambda: self._store.check([self._prefix + key for key in keys]), self._seconds, 2):
            raise RuntimeError(f"it did not answer within {self._seconds:g} s")

    def clear(self) -> None:
        for key in self._own:
            self._store.delete_key(self._prefix + key)


class Link:
    """One rank makes it with `side` 0, and the other with 1. It is for one thread at a time."""

    def __init__(self, store: Any, prefix: str, side: int, other: str, seconds: float) -> None:
        self._keys, self._other_side, self._other = _Keys(store, prefix, seconds), 1 - side, other
        self._limit = timedelta(seconds=seconds)
        with self._reporting():
            self._group: Any = ProcessGroupGloo(self._keys, side, 2, self._limit)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise LinkError(
                f"{self._other} has died or cannot be reached ({cause}). Check the network; GLOO_SOCKET_IFNAME names "
                "the interface"
            ) from None

    def start_sending(self, data: torch.Tensor) -> Any:
        with self._reporting():
            return self._group.send([data], self._other_side, 0)

    def start_receiving(self, into: torch.Tensor) -> Any:
        with self._reporting():
            return self._group.recv([into], self._other_side, 0)

    def finish(self, works: Sequence[Any], seconds: float | None = None) -> None:
        with self._reporting():
            for work in works:
                work.wait(self._limit if seconds is None else timedelta(seconds=seconds))

    def tell(self, message: Any) -> None:
        """Any JSON."""
        text = torch.frombuffer(bytearray(json.dumps(message).encode()), dtype=torch.uint8)
        self.finish([self.start_sending(torch.tensor([len(text)], device="cpu")), self.start_sending(text)])

    def hear(self, seconds: float | None = None) -> Any:
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        self.finish([self.start_receiving(size)], seconds)
        text = torch.empty(int(size), dtype=torch.uint8, device="cpu")
        self.finish([self.start_receiving(text)])
        return json.loads(text.numpy().tobytes())

    def close(self) -> None:
        self._group = None
        with contextlib.suppress(RuntimeError):  # the store has gone, and the keys with it
            self._keys.clear()
