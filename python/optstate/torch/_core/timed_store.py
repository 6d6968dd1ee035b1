"""torch.distributed's store, with a limit on each call. Its own wait for as long as TCP does when a host is cut off."""

import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

SHORTEST_SECONDS, LONGEST_SECONDS = 2.0, 60.0
_SLICE_SECONDS = 0.5  # a wait is counted in these, so that a pause of the whole job fails nothing


def _serve(calls: "queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]") -> None:
    for future, call in iter(calls.get, None):
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)


def patience(timeout: float) -> float:
    """For one answer. It is less than the ranks wait for each other, so that the error can say what failed."""
    return min(max(timeout / 3, SHORTEST_SECONDS), LONGEST_SECONDS)


class TimedStore:
    """The calls run on a thread that may be left behind. After one has timed out, all fail."""

    def __init__(self, store: Any, timeout: float) -> None:
        self._store, self._seconds = store, patience(timeout)
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._is_stuck = False
        self._thread = threading.Thread(target=_serve, args=(self._calls,), name="optstate-store", daemon=True)
        with contextlib.suppress(RuntimeError):  # Python 3.12.0 to 3.12.2 start none once the main thread has ended
            self._thread.start()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *arguments: self._run(lambda: getattr(self._store, name)(*arguments))

    def _run(self, call: Callable[[], Any]) -> Any:
        if not self._thread.is_alive():
            return call()
        future: Future[Any] = Future()
        self._calls.put((future, call))
        for _ in range(int(self._seconds / _SLICE_SECONDS) + 1):
            if not self._is_stuck and wait([future], _SLICE_SECONDS).done:
                return future.result()
        self._is_stuck = True
        raise RuntimeError(f"the store gave no answer for {self._seconds:g} s")

    def close(self) -> None:
        self._calls.put(None)
        if self._thread.is_alive() and not self._is_stuck:
            self._thread.join()
