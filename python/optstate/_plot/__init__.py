"""optstate plot. The command measures each step, and calls the methods of a Picture."""

import importlib.util
import os
from pathlib import Path
from typing import Any

from optstate import _native
from optstate._buckets import store
from optstate._errors import escaped
from optstate._plot.layers import History, Step

FORMATS = ("png", "svg", "pdf")


class Picture:
    """Each method returns None, or why it failed."""

    def begin(self, run: bytes, path: bytes) -> bytes | None:
        self._run, self._path = run, path
        self._format = os.fsdecode(path).rpartition(".")[2].lower()
        self._steps: list[Step] = []
        if not importlib.util.find_spec("matplotlib"):
            return b"plot needs matplotlib; run `pip install matplotlib`"
        if self._format not in FORMATS:
            return path + b": a picture's name ends in .png, .svg or .pdf"
        if not _native.is_url(path) and not Path(os.fsdecode(path)).absolute().parent.is_dir():
            return path + b": its folder does not exist"
        return None

    def add_step(self, listed: dict[str, Any], weights: dict[str, dict[str, Any]]) -> None:
        self._steps.append(Step(listed["step"], listed["metrics"], weights))

    def finish(self) -> bytes | None:
        from optstate._plot.drawing import draw

        history = History(self._steps)
        data = draw(history, escaped(os.fsdecode(self._run)), self._format)
        try:
            if _native.is_url(self._path):
                store.put(self._path, data, None)
            else:
                Path(os.fsdecode(self._path)).write_bytes(data)
        except Exception as error:
            if _native.is_url(self._path):
                return store.report(self._path, error)[1]
            return self._path + f": cannot write it: {getattr(error, 'strerror', error)}".encode()
        print(f"wrote {escaped(os.fsdecode(self._path))}: {history.summary}", flush=True)
        return None
