"""Loads of GPT-2 small's weights on 2 ranks that each want all of them, beside each rank reading alone."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import optstate.torch as ost
from bench_checkpoint import RANKS, race
from gpt2 import gpt2_shapes
from measure import Result, main, scratch
from optstate.torch._checkpoint.load import api

SLOW_BYTES_PER_SECOND = 300e6


def bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


class SlowStorage:
    """An open checkpoint whose reads take as long as from a server on a slow link."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handle, name)

    def read(self, requests: list[Any]) -> None:
        start, before = time.perf_counter(), bytes_read()
        self._handle.read(requests)
        time.sleep(max(0, start + (bytes_read() - before) / SLOW_BYTES_PER_SECOND - time.perf_counter()))


def rank_main(rank: int, folder: Path) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(RANKS), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    model = torch.nn.ParameterList(torch.ones(shape) for shape in gpt2_shapes().values())
    ost.save(model, folder / "saved")
    loads = {
        "together": lambda: ost.load(model, folder / "saved"),
        "alone": lambda: ost.load(model, folder / "saved", collective=False),
    }
    times = {"tmpfs": race(loads, lambda _: None)}
    read_shared = api.read_shared

    def slowly(reading: Any, *rest: Any) -> None:
        reading.handle = SlowStorage(reading.handle)
        read_shared(reading, *rest)

    api.read_shared = slowly
    times[f"throttled to {SLOW_BYTES_PER_SECOND / 1e6:.0f} MB/s a rank"] = race(loads, lambda _: None)
    if rank == 0:
        (folder / "times.json").write_text(json.dumps(times))
    dist.barrier()
    dist.destroy_process_group()


def results() -> Iterator[Result]:
    with scratch("tmpfs") as folder:
        mp.spawn(rank_main, (folder,), RANKS)
        times = json.loads((folder / "times.json").read_text())
    for (storage, each), target in zip(times.items(), (1 / 1.1, 1), strict=True):
        yield Result(f"replicated load, {storage}", each["together"], "each rank alone", each["alone"], target=target)


def run() -> list[Result]:
    return list(results())


if __name__ == "__main__":
    main(run)
