"""The share of a training loop's time that is lost to saving every 10 steps. Usage: bench_training.py [LAYERS [ROUNDS]]

The loop trains GPT-2 small with PyTorch's fused AdamW, and saves 1.5 GB to the disk. It runs on one thread, so that a
core is left for background work, as on the host of a GPU. The CPU seconds tell what that work costs where none is.

DCP gets its best settings for a CPU: buffers that are reused, staging on a thread of its own that the next optimizer
step waits for, cached plans, and plain state_dict()s. It writes from a thread, or from a process over shared memory.
DCP and optstate sync their files; torch.save does not. Each has saved once before it is timed, and old checkpoints are
removed while no clock runs.

A save's loss is the wall time from its call to the end of the last step that its background work overlaps, less as many
undisturbed steps. So it includes waits for the GIL, the cores and the memory. The steps after that lose nothing and are
not run; a save that outlasts 10 steps is waited for. Against the drift of a shared machine, the undisturbed step is the
mean of the one before and the one after, the savers take turns, and each counts its median over the rounds. Noise
cannot bring that below what is measured directly: the call, and the time for which the training thread did not run.
The allocator keeps freed memory, as a GPU's does, since page faults vary much.
"""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import optstate.torch as ost
from measure import Result, main, scratch

SAVE_EVERY = 10
LAYERS, ROUNDS, TOKENS = 12, 4, 32
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


class Gpt2(nn.Module):
    def __init__(self, layers: int, width: int = 768) -> None:
        super().__init__()
        self.tokens = nn.Embedding(50257 * layers // LAYERS, width)
        self.positions = nn.Embedding(1024, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 12, 4 * width, 0.0, "gelu", norm_first=True) for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.tokens(tokens) + self.positions.weight[: len(tokens)]
        mask = nn.Transformer.generate_square_subsequent_mask(len(tokens))
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.norm(hidden) @ self.tokens.weight.T


class Saving(NamedTuple):
    done: Future[Any] | None = None
    staged: Future[Any] | None = None  # the optimizer's step must wait for it


class Loop:
    def __init__(self, layers: int) -> None:
        self.model = Gpt2(layers)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)

    def step(self, staged: Future[Any] | None = None) -> float:
        start = time.perf_counter()
        tokens = torch.randint(self.model.tokens.num_embeddings, (TOKENS + 1,))
        nn.functional.cross_entropy(self.model(tokens[:-1]), tokens[1:]).backward()
        if staged:
            staged.result()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return time.perf_counter() - start

    def state_dicts(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}


def savers_of(loop: Loop) -> dict[str, Callable[[Path], Saving]]:
    state = {"model": loop.model, "optimizer": loop.optimizer}

    def with_dcp(kind: AsyncCheckpointerType) -> Callable[[Path], Saving]:
        shares = kind == AsyncCheckpointerType.PROCESS
        options = StagingOptions(False, use_shared_memory=shares, use_async_staging=True, use_non_blocking_copy=False)
        settings = {
            "async_stager": DefaultStager(options),
            "async_checkpointer_type": kind,
            "planner": dcp.DefaultSavePlanner(enable_plan_caching=True),
            "process_group": dist.new_group(),
        }

        def save(path: Path) -> Saving:
            response = dcp.async_save(loop.state_dicts(), checkpoint_id=path, **settings)
            return Saving(response.upload_completion, response.staging_completion)

        return save

    return {
        "lazy": lambda path: Saving(ost.async_save(state, path, snapshot="lazy")),
        "DCP async_save, thread": with_dcp(AsyncCheckpointerType.THREAD),
        "eager": lambda path: Saving(ost.async_save(state, path)),
        "DCP async_save, process": with_dcp(AsyncCheckpointerType.PROCESS),
        "torch.save": lambda path: Saving(torch.save(loop.state_dicts(), path / "state.pt")),
    }


def background_seconds() -> float:
    """The CPU time of every other thread of this process, and of its children."""
    stats = (Path(f"/proc/{child.pid}/stat").read_text() for child in multiprocessing.active_children())
    ticks = sum(int(field) for stat in stats for field in stat.rpartition(")")[2].split()[11:13])
    return time.process_time() - time.thread_time() + ticks / os.sysconf("SC_CLK_TCK")


class Cost(NamedTuple):
    lost: float
    call: float
    stalled: float  # in the call, or not running
    background: float
    step: float


def empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    os.sync()


def cost_of(save: Callable[[Path], Saving], loop: Loop, folder: Path, step_before: float) -> tuple[Cost, float]:
    """Also gives the time of the undisturbed step after it."""
    background, start, steps = background_seconds(), time.perf_counter(), 0
    done, staged = save(folder)
    call, running = time.perf_counter() - start, time.thread_time()
    while done and not done.done() and steps < SAVE_EVERY:
        loop.step(staged)
        steps += 1
    if done:
        done.result()
    seconds, running = time.perf_counter() - start, time.thread_time() - running
    background = background_seconds() - background
    empty(folder)
    step_after = loop.step()
    step = (step_before + step_after) / 2
    return Cost(seconds - steps * step, call, seconds - running, background, step), step_after


def measure(folder: Path, layers: int, rounds: int) -> dict[str, Cost]:
    loop = Loop(layers)
    loop.step()
    savers = savers_of(loop)
    for name, save in savers.items():
        if name != "torch.save":  # it keeps nothing
            save(folder).done.result()
        empty(folder)
    loop.step()
    costs: dict[str, list[Cost]] = {name: [] for name in savers}
    step = loop.step()
    for _ in range(rounds):
        for name, save in savers.items():
            cost, step = cost_of(save, loop, folder, step)
            costs[name].append(cost)
    for name, each in costs.items():
        print(f"{name}: seconds lost in each round:", *(f"{cost.lost:.3f}" for cost in each), file=sys.stderr)
    return {name: Cost(*map(statistics.median, zip(*each, strict=True))) for name, each in costs.items()}


def run() -> list[Result]:
    layers, rounds = [*map(int, sys.argv[1:]), *(LAYERS, ROUNDS)[len(sys.argv) - 1 :]]
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0), libc.mallopt(M_TRIM_THRESHOLD, -1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with scratch("disk") as folder:
        costs = measure(folder / "saved", layers, rounds)
    steps = SAVE_EVERY * statistics.median(cost.step for cost in costs.values())
    lost = {name: max(cost.lost, cost.stalled) for name, cost in costs.items()}
    share = {name: 100 * seconds / (steps + seconds) for name, seconds in lost.items()}
    peers = [name for name in costs if name.startswith("DCP")]
    best = min(peers, key=share.__getitem__)
    job = f"training time lost to a save every {SAVE_EVERY} steps of {steps / SAVE_EVERY:.2g} s"
    results = [
        Result(f"{job}, lazy", share["lazy"], peer, share[peer], "%", 4 if peer in peers else None, peer == best)
        for peer in (*peers, "torch.save")
    ]
    results.append(Result(f"{job}, eager", share["eager"], best, share[best], "%"))
    results.append(Result("time in the call, lazy", costs["lazy"].call, best, costs[best].call))
    background = "CPU time of a lazy save's background work"
    return results + [Result(background, costs["lazy"].background, peer, costs[peer].background) for peer in peers]


if __name__ == "__main__":
    main(run)
