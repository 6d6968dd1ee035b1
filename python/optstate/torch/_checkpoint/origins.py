"""What ost.load has taken from a run's folder, so that a manager's next save there continues it."""

import contextlib
import os
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from optstate import _native
from optstate._errors import Error
from optstate._paths import Location, absolute, real
from optstate.torch._checkpoint.objects import PerRank, is_stateful


def _filled_objects(item: Any) -> Iterator[object]:
    if isinstance(item, (torch.Tensor, np.ndarray, PerRank)) or is_stateful(item):
        yield item
    elif isinstance(item, (Mapping, list, tuple)):
        for inner in item.values() if isinstance(item, Mapping) else item:
            yield from _filled_objects(inner)


class _Load:
    """It holds no tensor alive."""

    def __init__(self, job: "_native.Job", state: Any) -> None:
        self.job = job
        self.objects: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        found = list(_filled_objects(state))
        for item in found:
            with contextlib.suppress(TypeError):  # a class with __slots__
                self.objects[id(item)] = item
        self._values = None if found else state

    def went_into(self, state: Any) -> bool:
        return state is self._values or any(id(item) in self.objects for item in _filled_objects(state))


_loads: dict[str, list[_Load]] = {}  # by the run's real path, oldest first
os.register_at_fork(after_in_child=_loads.clear)


def note_load(state: Any, path: str | os.PathLike[str]) -> None:
    given = absolute(path)
    given = given.parent if given.name == "optstate.manifest" else given
    # A step may be a link out of its run, and a link such as "best" may lead into one.
    for step in {real(given.parent) / given.name, real(given)}:
        if _native.run_step_number(os.fsencode(step.name)) >= 0:
            with contextlib.suppress(Error):  # the load is good, and a manager would meet the same trouble
                job = _native.job_open(os.fsencode(step.parent))
                _native.job_continue(job, os.fsencode(step.name))
                new, earlier = _Load(job, state), _loads.get(str(step.parent), [])
                _loads[str(step.parent)] = [*(old for old in earlier if set(old.objects) - set(new.objects)), new]


def forget_loads(folder: Location) -> None:
    _loads.pop(str(real(folder)), None)


def take_job(folder: Location, state: Any, has_origin: bool) -> "_native.Job | None":
    """The job of the last load into `state`.

    A load into other objects, such as a teacher or a model to evaluate, is no rollback. It counts only for a manager
    that has no origin yet, since the user may have copied from there.
    """
    loads = _loads.pop(str(real(folder)), []) if _loads else []
    fitting = [load for load in loads if load.went_into(state)] or ([] if has_origin else loads)
    return fitting[-1].job if fitting else None
