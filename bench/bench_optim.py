"""One AdamW step on 2 threads, beside torch's fused AdamW, DeepSpeedCPUAdam, a bare loop and fio.

Arguments, if any, pick jobs: fp32, mixed, small, idle, nvme.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

THREADS = 2
os.environ.update(OMP_NUM_THREADS=str(THREADS), OPTSTATE_THREADS=str(THREADS), DS_ACCELERATOR="cpu")

import torch  # noqa: E402

import optstate.torch as ost  # noqa: E402
from gpt2 import gpt2_shapes  # noqa: E402
from measure import BUILD, Result, best_seconds, main, scratch  # noqa: E402

ELEMS = 64 << 20
TENSORS = 16
SSD_STATE_BYTES = 4 * 10**9
ROUNDS = 3
SETTINGS = {"lr": 1e-3, "weight_decay": 0.01}
TORCH, DEEPSPEED = "torch fused", "DeepSpeedCPUAdam"

Step = Callable[[], object]


def parameters(count: int, elems: int, dtype: torch.dtype = torch.float32) -> list[torch.nn.Parameter]:
    values = torch.randn(elems).to(dtype)
    made = [torch.nn.Parameter(values.clone()) for _ in range(count)]
    for parameter in made:
        parameter.grad = values.flip(0)
    return made


def peer(name: str, tensors: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
    if name == TORCH:
        return torch.optim.AdamW(tensors, fused=True, **SETTINGS)
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    return DeepSpeedCPUAdam(tensors, **SETTINGS)


def race(steps: dict[str, Step], repeats: int = 5) -> dict[str, float]:
    """The fastest time of each, taking turns. The pause lets OpenMP's threads stop spinning."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            time.sleep(0.05)
            times[name].append(best_seconds(step, repeats))
    return {name: min(taken) for name, taken in times.items()}


def bare_seconds(elems: int, *moment_bytes: int) -> float:
    return float(subprocess.check_output([BUILD / "bench" / "bare_loop", *map(str, (elems, THREADS, *moment_bytes))]))


def fp32() -> list[Result]:
    tensors = parameters(TENSORS, ELEMS // TENSORS)
    steps = {name: peer(name, tensors).step for name in (TORCH, DEEPSPEED)}
    times = race({**steps, "ours": ost.AdamW(tensors, **SETTINGS).step})
    bare = bare_seconds(ELEMS)
    job = "AdamW step, fp32, 64 Mi elements"
    beside_peers = [Result(job, times["ours"], name, times[name]) for name in steps]
    return [Result(job, times["ours"], "bare loop", bare, target=1 / 1.05), *beside_peers]


def gpt2_weights() -> list[torch.nn.Parameter]:
    sizes = [math.prod(shape) for shape in gpt2_shapes().values()]
    values = torch.randn(1 << 20).mul(0.02).bfloat16().repeat(max(sizes) // (1 << 20) + 2)
    made = [torch.nn.Parameter(values[:size].clone()) for size in sizes]
    for weight in made:
        weight.grad = values[1 : 1 + len(weight)].clone()
    return made


def mixed_step(name: str, weights: list[torch.nn.Parameter], masters: list[torch.nn.Parameter]) -> Step:
    """The fewest passes that the peer allows: clipping is folded into its update, and nothing is allocated."""
    optimizer = peer(name, masters)
    outputs = {master: weight.data for master, weight in zip(masters, weights, strict=True)}

    @torch.no_grad()
    def step() -> None:
        squares = 0.0
        for master, weight in zip(masters, weights, strict=True):
            master.grad.copy_(weight.grad)
            squares += torch.dot(master.grad, master.grad).item()
        factor = min(1 / (squares**0.5 + 1e-6), 1.0)
        if name == DEEPSPEED and optimizer.copy_supported():
            copy = (ELEMS, lambda master, start, count: outputs[master][start : start + count], lambda *_: None)
            optimizer.step(grad_scale=factor, bf16_copy=copy)
            return
        if name == DEEPSPEED:
            optimizer.step(grad_scale=factor)
        else:
            optimizer.grad_scale = torch.tensor(1 / factor)
            optimizer.step()
        torch._foreach_copy_(weights, masters)

    return step


def mixed() -> list[Result]:
    weights = gpt2_weights()
    masters = [torch.nn.Parameter(weight.detach().float()) for weight in weights]
    for master in masters:
        master.grad = torch.empty_like(master)
    steps = {name: mixed_step(name, weights, masters) for name in (TORCH, DEEPSPEED)}
    targets = {"fp32": (torch.float32, 2.0), "bf16": (torch.bfloat16, 2.5)}
    for moments, (dtype, _) in targets.items():
        steps[moments] = ost.AdamW(gpt2_weights(), max_grad_norm=1.0, state_dtype=dtype, **SETTINGS).step
    times = race(steps, repeats=3)
    best = min((TORCH, DEEPSPEED), key=times.__getitem__)
    results = []
    for moments, (dtype, target) in targets.items():
        job, ours = f"AdamW step, GPT-2 small in bf16 with clipping, {moments} moments", times[moments]
        results.append(Result(job, ours, "bare loop", bare_seconds(sum(map(len, weights)), dtype.itemsize)))
        for name in (TORCH, DEEPSPEED):
            headline = name == best and moments == "fp32"
            results.append(Result(job, ours, name, times[name], "s", target if name == best else None, headline))
    return results


def small() -> list[Result]:
    steps = {name: peer(name, parameters(5000, 1024)).step for name in (TORCH, DEEPSPEED)}
    times = race({**steps, "ours": ost.AdamW(parameters(5000, 1024), **SETTINGS).step}, repeats=10)
    best = min(steps, key=times.__getitem__)
    job = "AdamW step, 5,000 tensors of 1,024"
    return [
        Result(job, times["ours"], name, times[name], target=4.0 if name == best else None, headline=name == best)
        for name in steps
    ]


def idle() -> list[Result]:
    """Each step has new gradient tensors, as after a backward pass, and another learning rate."""
    tensors = parameters(5000, 1024)
    grads = [[tensor.grad.clone() for tensor in tensors] for _ in range(2)]
    optimizer, steps = ost.AdamW(tensors, max_grad_norm=1.0, **SETTINGS), itertools.count()

    def prepare(has_idle: bool) -> None:
        step = next(steps)
        optimizer.param_groups[0]["lr"] = SETTINGS["lr"] / (1 + step)
        for tensor, grad in zip(tensors, grads[step % 2], strict=True):
            tensor.grad = grad
        if has_idle:
            tensors[step * 37 % len(tensors)].grad = None

    turns = [
        [best_seconds(optimizer.step, 10, functools.partial(prepare, has_idle)) for has_idle in (False, True)]
        for _ in range(ROUNDS)
    ]
    usual, ours = map(min, zip(*turns, strict=True))
    job = "AdamW step, 5,000 tensors with clipping, a different one idle each time"
    return [Result(job, ours, "the usual step", usual, target=1 / 1.3)]


def memory_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def fio_seconds(path: Path, block: str, depth: int) -> float:
    """Reads the whole file and writes it, both at once. The time is fio's own, without its start-up."""
    engine = "libaio" if os.environ.get("OPTSTATE_IO") == "threads" else "io_uring"
    common = [f"--filename={path}", f"--size={SSD_STATE_BYTES}", f"--bs={block}", f"--iodepth={depth}", "--direct=1"]
    jobs = ["--name=read", "--rw=read", "--name=write", "--rw=write"]
    huge_pages = {**os.environ, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # as our buffer has
    command = ["fio", f"--ioengine={engine}", "--scramble_buffers=0", *common, *jobs]
    report = subprocess.check_output(command, text=True, env=huge_pages)
    return max(map(int, re.findall(r"run=\d+-(\d+)msec", report))) / 1000


def nvme() -> list[Result]:
    tensors = parameters(80, SSD_STATE_BYTES // 12 // 80, torch.bfloat16)
    with scratch("disk") as folder:
        ctypes.CDLL(None).malloc_trim(0)  # or the buffer would be memory that earlier jobs left resident
        Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
        before = memory_mib("VmRSS")
        optimizer = ost.AdamW(tensors, offload="nvme", offload_dir=folder, **SETTINGS)
        optimizer.step()
        turns = [
            (best_seconds(optimizer.step, repeats=1), fio_seconds(folder / "fio", *settings))
            for settings in [("1m", 32), ("4m", 8), ("4m", 32)] * 2
        ]
        ours, fio = map(min, zip(*turns, strict=True))
        grown = memory_mib("VmHWM") - before
    job = "AdamW step, 4 GB of state on the disk"
    return [Result(job, ours, "fio", fio, target=0.85), Result(f"{job}: memory", grown, "bound", 256, "MiB", 1.0)]


JOBS = {job.__name__: job for job in (fp32, mixed, small, idle, nvme)}


def run(names: tuple[str, ...] = tuple(JOBS)) -> list[Result]:
    torch.set_num_threads(THREADS)
    return [result for name in names for result in JOBS[name]()]


if __name__ == "__main__":
    main(lambda: run(tuple(sys.argv[1:] or JOBS)))
