"""The local tier, with GPT-2 small and Adam state on 3 ranks that are each a host; and conversions in parts."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, empty

import optstate.torch as ost
from bench_checkpoint import race, timed
from bench_convert import make_checkpoint
from bench_replicas import bytes_read
from gpt2 import gpt2_shapes
from measure import MEDIA, TOOL, Result, best_seconds, main, scratch
from optstate.torch._checkpoint.load import reading

HOSTS = 3
REPEATS = 3


def sharded_state() -> dict[str, torch.Tensor]:
    mesh, state = init_device_mesh("cpu", (HOSTS,)), {}
    for name, shape in gpt2_shapes().items():
        for kind in "weight", "exp_avg", "exp_avg_sq":
            state[f"{name}.{kind}"] = empty(shape, device_mesh=mesh, placements=[Shard(0)])
            state[f"{name}.{kind}"].to_local().uniform_()
    return state


def drop_from_cache(folder: Path) -> None:
    for file in folder.rglob("*.safetensors"):
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def throttle(bytes_per_second: float) -> None:
    def slowly(*arguments: Any) -> None:
        start, before = time.perf_counter(), bytes_read()
        read(*arguments)
        time.sleep(max(0, start + (bytes_read() - before) / bytes_per_second - time.perf_counter()))

    read, reading.read_targets = reading.read_targets, slowly


def rank_main(rank: int, folder: Path) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(HOSTS), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=HOSTS)
    state, steps = sharded_state(), iter(range(1, 1000))

    def manager(local: str | None) -> ost.CheckpointManager:
        tier = {"local": folder / local, "local_every": 1} if local else {}
        return ost.CheckpointManager(folder / "run", **tier, sigterm=False)

    def resume_seconds(local: str | None) -> float:
        times = []
        for _ in range(REPEATS):
            drop_from_cache(folder)
            times.append(timed(lambda: manager(local).resume(state))[0])
        return min(times)

    tiered = manager(f"host{rank}")
    saves = {"local": lambda: tiered.step(state, next(steps)), "plain": lambda: ost.async_save(state, folder / "plain")}
    untiered = ost.CheckpointManager(folder / "untiered", keep=1, sigterm=False)
    saves["managed"] = lambda: untiered.save(state, next(steps))
    times = race(saves, lambda _: None)
    times["whole"] = min(timed(lambda: tiered.step(state, next(steps)).result())[0] for _ in range(REPEATS))
    times["whole plain"] = min(timed(lambda: saves["plain"]().result())[0] for _ in range(REPEATS))
    tiered.save(state, next(steps)).result()
    times["no loss"] = resume_seconds(f"host{rank}")
    times["loss"] = resume_seconds(f"host{rank}" if rank else "fresh")
    throttle(sum(tensor.to_local().nbytes for tensor in state.values()) / times["no loss"] / 10)
    times["dir"] = resume_seconds(None)
    if rank == 0:
        (folder / "times.json").write_text(json.dumps(times))
    dist.barrier()
    dist.destroy_process_group()


def tiers(medium: str) -> Iterator[Result]:
    with scratch(medium) as folder:
        mp.spawn(rank_main, (folder,), HOSTS)
        times = json.loads((folder / "times.json").read_text())
    yield Result(
        f"stall of a local save, {medium}",
        times["local"],
        "the manager's other saves",
        times["managed"],
        target=1 / 1.05,
    )
    yield Result(f"stall of a local save, {medium}", times["local"], "async_save", times["plain"])
    yield Result(f"a local save with its copies, {medium}", times["whole"], "one save", times["whole plain"])
    job = f"resume after losing a host, {medium}"
    yield Result(job, times["loss"], "from dir at a tenth of the speed", times["dir"], target=5)
    yield Result(job, times["loss"], "with no host lost", times["no loss"])


def parts(folder: Path, source: Path, name: str, flags: list[str]) -> Iterator[Result]:
    out = folder / "out"

    def convert(count: int) -> None:
        shared = [["--job", "bench", "--part", f"{number}/{count}"] for number in range(count)]
        words, quiet = (
            [TOOL, "convert", source, out, *flags],
            {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL},
        )
        processes = [subprocess.Popen([*words, *each], env={"OPTSTATE_THREADS": "1"}, **quiet) for each in shared]
        assert [process.wait() for process in processes] == [0] * count

    def clear() -> None:
        shutil.rmtree(out, ignore_errors=True)

    one, two = (best_seconds(lambda count=count: convert(count), before=clear) for count in (1, 2))
    yield Result(f"to {name} in 2 parts", two, "one part", one, target=1 / 0.6)
    clear()
    before = bytes_read()
    convert(8)
    size = sum(file.stat().st_size for file in source.rglob("*") if file.is_file())
    yield Result(f"to {name}, read by 8 parts", (bytes_read() - before) / 1e6, "the source", size / 1e6, "MB", 1 / 1.1)


def copies(folder: Path, source: Path) -> Result:
    """How well this machine's memory takes two writers at all."""
    files, out = sorted(source.rglob("*optim_states.pt")), folder / "out"

    def copy(count: int) -> None:
        for process in [subprocess.Popen(["cp", *files[number::count], out]) for number in range(count)]:
            process.wait()

    def clear() -> None:
        shutil.rmtree(out)
        out.mkdir()

    one, two = (best_seconds(lambda count=count: copy(count), before=clear) for count in (1, 2))
    return Result("cp of the source, in 2 processes", two, "one", one)


def run() -> list[Result]:
    results = [result for medium in MEDIA for result in tiers(medium)]
    with scratch("tmpfs") as folder:
        source = make_checkpoint(folder)
        for name, flags in {
            "native": [],
            "DCP": ["--to", "dcp"],
            "ZeRO-2 on 8": ["--to", "deepspeed", "--dp", "8"],
        }.items():
            results += parts(folder, source, name, flags)
        return [*results, copies(folder, source)]


if __name__ == "__main__":
    main(run)
