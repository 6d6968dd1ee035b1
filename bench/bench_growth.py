"""A save and a load of 500, 5,000 and 50,000 small tensors: the time and the memory for each one must not grow.

The state is a model of many layers with AdamW, replicated on 2 ranks, on tmpfs. Each size runs in fresh processes.
A first save works out the layout and the shares; the others are the best of 2. Memory is the rise of rank 0's peak.
"""

from __future__ import annotations

import ctypes
import itertools
import json
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import optstate.torch as ost
from measure import Result, main, scratch

RANKS = 2
SIZES = (500, 5_000, 50_000)
TENSORS_OF_A_LAYER = 8  # a weight and a bias, each with two moments and a step count


def make_state(tensors: int) -> dict[str, object]:
    torch.manual_seed(0)
    model = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(tensors // TENSORS_OF_A_LAYER))
    optimizer = torch.optim.AdamW(model.parameters())
    for weight in model.parameters():
        moments = {key: torch.rand_like(weight) for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = {"step": torch.ones(()), **moments}
    return {"model": model, "optimizer": optimizer}


def status_bytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def best_of(repeats: int, work: Callable[[], object]) -> float:
    times = []
    for _ in range(repeats):
        dist.barrier()
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
        if isinstance(result, ost.PendingSave):
            result.result()
    return min(times)


def with_memory(work: Callable[[], object]) -> tuple[float, int]:
    ctypes.CDLL(None).malloc_trim(0)  # or else a small job would fit into what is free
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_bytes("VmRSS")
    return best_of(1, work), status_bytes("VmHWM") - before


def rank_main(rank: int, folder: Path, tensors: int) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(RANKS))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    path, small = folder / "saved", make_state(TENSORS_OF_A_LAYER)
    ost.load(small, ost.async_save(small, path, snapshot="lazy").result())  # brings in the code
    state, found = make_state(tensors), {}
    found["first save"], found["memory of a save"] = with_memory(lambda: ost.save(state, path))
    found["later save"] = best_of(2, lambda: ost.save(state, path))
    found["stall of a lazy save"] = best_of(2, lambda: ost.async_save(state, path, snapshot="lazy"))
    first_load, found["memory of a load"] = with_memory(lambda: ost.load(state, path))
    found["load"] = min(first_load, best_of(1, lambda: ost.load(state, path)))
    if rank == 0:
        (folder / "found.json").write_text(json.dumps(found))
    dist.barrier()
    dist.destroy_process_group()


def per_tensor(tensors: int) -> dict[str, float]:
    with scratch("tmpfs") as folder:
        mp.start_processes(rank_main, (folder, tensors), RANKS, start_method="fork")
        return {job: cost / tensors for job, cost in json.loads((folder / "found.json").read_text()).items()}


def run() -> list[Result]:
    torch.optim.AdamW([torch.zeros(1)])  # its imports are then made once
    found = {tensors: per_tensor(tensors) for tensors in SIZES}
    results = []
    for job, (fewer, more) in itertools.product(found[SIZES[0]], itertools.pairwise(SIZES)):
        unit, scale = ("bytes", 1) if "memory" in job else ("us", 1e6)
        ours, theirs = found[more][job] * scale, found[fewer][job] * scale
        results.append(Result(f"{job}, for each of {more:,} tensors", ours, f"of {fewer:,}", theirs, unit, 1 / 1.5))
    return results


if __name__ == "__main__":
    main(run)
