"""Saves and loads of GPT-2 small with Adam state on 2 ranks, beside the peers and the bare system calls."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.multiprocessing as mp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, empty

import optstate.torch as ost
from gpt2 import gpt2_shapes
from measure import BUILD, MEDIA, Result, main, peak_mib, scratch
from optstate import _native
from optstate.torch._core.placement import place_of, tensor_pieces

RANKS = 2
REPEATS = 5


class Run:
    """A rank's shards of the weights and both moments: as objects, as DCP's dict, and as plain tensors."""

    def __init__(self, axis: int) -> None:
        mesh = init_device_mesh("cpu", (RANKS,))

        def sharded(shape: tuple[int, ...]) -> torch.Tensor:
            tensor = empty(shape, device_mesh=mesh, placements=[Shard(min(axis, len(shape) - 1))])
            tensor.to_local().uniform_()
            return tensor

        model = torch.nn.ParameterList(sharded(shape) for shape in gpt2_shapes().values())
        optimizer = torch.optim.AdamW(model.parameters())
        self.tensors = {}
        for name, weight in model.named_parameters():
            moments = {key: sharded(weight.shape) for key in ("exp_avg", "exp_avg_sq")}
            optimizer.state[weight] = {"step": torch.ones(()), **moments}
            self.tensors |= {f"{name}.{key}": item for key, item in {"weight": weight.detach(), **moments}.items()}
        self.objects = {"model": model, "optimizer": optimizer}
        self.locals = {name: tensor.to_local() for name, tensor in self.tensors.items()}


def timed(work: Callable[[], object]) -> tuple[float, object]:
    """The slowest rank's seconds, and this rank's result."""
    dist.barrier()
    start = time.perf_counter()
    result = work()
    seconds = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item(), result


def race(works: dict[str, Callable[[], object]], before: Callable[[str], object]) -> dict[str, float]:
    """The best time of each, taking turns so that all meet the same machine. A future is awaited untimed."""
    best = dict.fromkeys(works, float("inf"))
    for _ in range(REPEATS):
        for name, work in works.items():
            before(name)
            seconds, result = timed(work)
            best[name] = min(best[name], seconds)
            result = getattr(result, "upload_completion", result)
            if hasattr(result, "result"):
                result.result()
    return best


def measure_checks(folder: Path, clear: Callable[[str], object]) -> dict[str, dict[str, float]]:
    """What a save spends on looking for NaNs, which it does not in buffers, and on comparing replicas."""
    torch.manual_seed(0)
    checked = torch.nn.ParameterList(torch.rand(shape) for shape in gpt2_shapes().values())
    weights, unchecked = [weight.detach() for weight in checked], torch.nn.Module()
    for number, weight in enumerate(weights):
        unchecked.register_buffer(str(number), weight)

    def save_alone(name: str, model: torch.nn.Module) -> None:
        ost.save(model, folder / name / str(dist.get_rank()), collective=False)

    pieces = [piece for weight in weights for piece in tensor_pieces(weight, place_of(weight))]
    saves = {"checked": lambda: save_alone("checked", checked), "unchecked": lambda: save_alone("unchecked", unchecked)}
    passes = {
        "hash": lambda: _native.hash_pieces(pieces),
        "read": lambda: [weight.sum() for weight in weights],
        "lazy": lambda: ost.async_save(checked, folder / "lazy", snapshot="lazy"),
    }
    return {"finite": race(saves, clear), "replicas": race(passes, clear)}


def measure_ranks(folder: Path, medium: str) -> dict[str, dict[str, float]]:
    rows = Run(axis=0)

    def own(name: str) -> Path:
        return folder / name / str(dist.get_rank())

    def clear(name: str) -> None:
        if dist.get_rank() == 0:
            shutil.rmtree(folder / name, ignore_errors=True)
            (folder / name).mkdir()
            os.sync()

    def evict(name: str) -> None:
        for path in (folder / name).iterdir():
            with open(path) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def synced(name: str, write: Callable[[Path], object]) -> None:
        write(own(name))
        with open(own(name)) as file:
            os.fsync(file.fileno())

    def write_bare(path: Path) -> None:
        with open(path, "wb", buffering=0) as file:
            for tensor in rows.locals.values():
                file.write(tensor.numpy())

    def read_bare() -> None:
        with open(own("bare"), "rb", buffering=0) as file:
            for tensor in rows.locals.values():
                file.readinto(tensor.numpy())

    def copy_from(tensors: dict[str, torch.Tensor], into: dict[str, torch.Tensor]) -> None:
        for name, tensor in into.items():
            tensor.copy_(tensors[name])

    times = {}
    saves = {
        "bare": lambda: synced("bare", write_bare),
        "optstate": lambda: ost.save(rows.objects, folder / "optstate"),
        "DCP": lambda: dcp.save(rows.tensors, checkpoint_id=folder / "DCP"),
        "safetensors": lambda: synced("safetensors", lambda path: safetensors.torch.save_file(rows.locals, path)),
        "torch.save": lambda: synced("torch.save", lambda path: torch.save(rows.locals, path)),
    }
    times["save"] = race(saves, clear)
    loads = {
        "bare": read_bare,
        "optstate": lambda: ost.load(rows.objects, folder / "optstate"),
        "DCP": lambda: dcp.load(rows.tensors, checkpoint_id=folder / "DCP"),
        "safetensors": lambda: copy_from(safetensors.torch.load_file(own("safetensors")), rows.locals),
        "torch.save": lambda: copy_from(torch.load(own("torch.save"), mmap=True), rows.locals),
    }
    times["load"] = race(loads, evict)
    for name in ("bare", "safetensors", "torch.save"):
        clear(name)
    columns = Run(axis=1)
    reshards = {
        "optstate": lambda: ost.load(columns.objects, folder / "optstate"),
        "DCP": lambda: dcp.load(columns.tensors, checkpoint_id=folder / "DCP"),
    }
    times["reshard"] = race(reshards, evict)
    if medium == "tmpfs":
        copies = {name: tensor.clone() for name, tensor in rows.locals.items()}
        # It keeps its buffers from save to save. Its other options need a GPU, or a process that does the writing.
        stager = DefaultStager(StagingOptions(False, False, False, False))
        reusing = {"checkpoint_id": folder / "DCP", "async_stager": stager, "process_group": dist.new_group()}
        stalls = {
            "bare": lambda: copy_from(rows.locals, copies),
            "optstate": lambda: ost.async_save(rows.objects, folder / "optstate"),
            "lazy": lambda: ost.async_save(rows.objects, folder / "lazy", snapshot="lazy"),
            "DCP": lambda: dcp.async_save(rows.tensors, **reusing),
        }
        times["stall"] = race(stalls, clear)
        for name in stalls:
            clear(name)
        times |= measure_checks(folder, clear)
    return times


def rank_main(rank: int, folder: Path, medium: str) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(RANKS), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    times = measure_ranks(folder, medium)
    if rank == 0:
        (folder / "times.json").write_text(json.dumps(times))
    dist.barrier()
    dist.destroy_process_group()


def on_medium(medium: str) -> Iterator[Result]:
    with scratch(medium) as folder:
        mp.spawn(rank_main, (folder, medium), RANKS)
        times = json.loads((folder / "times.json").read_text())
    in_ram = medium == "tmpfs"
    limits = {"save": ("write + fsync", 1 / 1.15 if in_ram else 1 / 1.05), "load": ("read", 1 / 1.2)}
    for job, (limit, target) in limits.items():
        ours = times[job].pop("optstate")
        yield Result(f"{job}, {medium}", ours, limit, times[job].pop("bare"), target=target)
        for peer, theirs in times[job].items():
            to_beat = 1 if in_ram and (job, peer) == ("save", "safetensors") else None
            yield Result(f"{job}, {medium}", ours, peer, theirs, target=to_beat, headline=in_ram and peer == "DCP")
    reshard = times["reshard"]
    yield Result(f"load rows as columns, {medium}", reshard["optstate"], "DCP", reshard["DCP"], target=2)
    if stall := times.get("stall"):
        yield Result("stall of an async save", stall["optstate"], "memcpy", stall["bare"], target=1 / 1.15)
        yield Result("stall of a lazy async save", stall["lazy"], "memcpy", stall["bare"], target=20)
        yield Result("stall of an async save", stall["optstate"], "DCP, buffers reused", stall["DCP"])
        finite, replicas = times["finite"], times["replicas"]
        yield Result("save that checks for NaNs", finite["checked"], "unchecked", finite["unchecked"], target=1 / 1.05)
        yield Result("hash of replicas", replicas["hash"], "one reading pass", replicas["read"], target=1 / 1.25)
        yield Result(
            "stall of a lazy save of replicas", replicas["lazy"], "one reading pass", replicas["read"], target=2
        )


def many_ranks() -> Iterator[Result]:
    with scratch("tmpfs") as folder:
        program = BUILD / "bench/many_ranks"
        _, commit, plan = (
            float(subprocess.check_output([program, step, folder])) for step in ("write", "commit", "plan")
        )
        yield Result("commit, 1,024 ranks x 1,000 tensors", commit, "bound", 2, target=1)
        yield Result("one rank of 768 opens and plans", plan, "bound", 0.1, target=1)
        yield Result("one rank of 768 opens and plans", peak_mib([program, "plan", folder]), "bound", 64, "MiB", 1)


def run() -> list[Result]:
    return [*(result for medium in sys.argv[1:] or MEDIA for result in on_medium(medium)), *many_ranks()]


if __name__ == "__main__":
    main(run)
