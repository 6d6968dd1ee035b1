"""Streams whose work runs in the worst order that CUDA allows: only when something waits for it, and newest first."""

import collections
import itertools
import threading
from collections.abc import Callable
from typing import NamedTuple

import torch


class Work(NamedTuple):
    serial: int
    run: Callable[[], object] | None
    behind: "tuple[Queue, int] | None"  # a wait for that much of another stream's work
    copy: "HostCopy | None"


class HostCopy(NamedTuple):
    direction: str  # "down" or "up"
    address: int  # on the host
    nbytes: int


class Queue:
    def __init__(self):
        self.work = collections.deque()
        self.done = 0

    @property
    def end(self):
        return self.done + len(self.work)

    def can_start(self):
        return bool(self.work) and (not (behind := self.work[0].behind) or behind[0].done >= behind[1])


class Scheduler:
    def __init__(self):
        self.lock = threading.RLock()
        self.queues = []
        self.syncs = 0
        self._serials = itertools.count()

    def new_queue(self):
        with self.lock:
            self.queues.append(Queue())
            return self.queues[-1]

    def add(self, queue, run=None, behind=None, copy=None):
        with self.lock:
            queue.work.append(Work(next(self._serials), run, behind, copy))

    def pending(self):
        with self.lock:
            return [work.copy for queue in self.queues for work in queue.work if work.copy]

    def _needed(self, queue, end):
        needed, unseen = {}, [(queue, end)]
        while unseen:
            queue, end = unseen.pop()
            if end > (seen := needed.get(queue, queue.done)):
                needed[queue] = end
                stretch = itertools.islice(queue.work, seen - queue.done, end - queue.done)
                unseen += [work.behind for work in stretch if work.behind]
        return needed

    def run(self, queue, end=None):
        """Runs the stream up to `end`. Newer kernels of other streams overtake it, and other copies stay behind."""
        with self.lock, torch._C.DisableTorchFunction(), torch.inference_mode():
            end = queue.end if end is None else end
            needed = self._needed(queue, end)
            while queue.done < end:
                ready = (q for q in self.queues if q.can_start() and (q.done < needed.get(q, 0) or not q.work[0].copy))
                chosen = max(ready, key=lambda q: q.work[0].serial)
                work = chosen.work.popleft()
                chosen.done += 1
                if work.run:
                    work.run()

    def wait(self, queue, end=None):
        """As `run`, for a call that makes the host wait on a real device too."""
        with self.lock:
            self.syncs += 1
            self.run(queue, end)
