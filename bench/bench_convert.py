"""Reshards and exports a ZeRO-2 checkpoint of GPT-2 small, beside cp and DeepSpeed's own tools.

optstate syncs what it writes and the peers do not, so on disk cp is timed both with and without a sync.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from gpt2 import gpt2_shapes
from measure import MEDIA, TOOL, Result, best_seconds, main, peak_mib, scratch

MEMORY_BOUND_MIB = 128
SCALE = 10
RESHARD = ["--to", "deepspeed", "--dp", "3", "--stage", "3"]
EXPORT = ["--to", "hf"]

# Each peer prints the seconds that its work took once everything was imported.
TO_UNIVERSAL = """
import os, sys, time
from deepspeed.checkpoint import ds_to_universal
source, target = sys.argv[1:]
workers = str(len(os.sched_getaffinity(0)))
sys.argv[1:] = ["--input_folder", source + "/global_step1", "--output_folder", target + "/universal"]
sys.argv += ["--num_extract_workers", workers, "--num_merge_workers", workers, "--inject_missing_state"]
start = time.perf_counter()
ds_to_universal.main(ds_to_universal.parse_arguments())
print(time.perf_counter() - start)
"""
TO_FP32 = """
import sys, time
from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict
start = time.perf_counter()
convert_zero_checkpoint_to_fp32_state_dict(*sys.argv[1:])
print(time.perf_counter() - start)
"""


def make_checkpoint(folder: Path, scale: int = 1) -> Path:
    """Writes ZeRO-2 on four ranks, in bf16, from a small file in which each tensor repeats one random row."""
    import torch

    shapes = gpt2_shapes(12 * scale, 50257 * scale)

    def tensor(shape: Sequence[int]) -> torch.Tensor:
        return torch.rand(shape[-1]).expand(*shape)

    model = {name: tensor(shape) for name, shape in shapes.items()}
    model["lm_head.weight"] = model["transformer.wte.weight"]
    states = {
        name: {"step": 1, "exp_avg": tensor(shape), "exp_avg_sq": tensor(shape)} for name, shape in shapes.items()
    }
    settings = {"lr": 1e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
    groups = [settings | {"params": [name for name in shapes if len(shapes[name]) == ndim]} for ndim in (2, 1)]
    seed, source = folder / "seed.pt", folder / "source"
    torch.save({"model": model, "optimizer": {"state": states, "param_groups": groups}, "global_steps": 1}, seed)
    execute([TOOL, "convert", seed, source, "--to", "deepspeed", "--dp", "4", "--stage", "2", "--dtype", "bf16"])
    return source


def execute(command: Sequence[object]) -> str:
    environment = os.environ | {"DS_ACCELERATOR": "cpu"}
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, env=environment)
    if done.returncode != 0:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout


def clear(target: Path) -> None:
    """Leaves no earlier run's pages for the next one to write out."""
    shutil.rmtree(target, ignore_errors=True)
    os.sync()


def seconds(target: Path, repeats: int, *commands: Sequence[object]) -> float:
    return best_seconds(lambda: [execute(command) for command in commands], repeats, before=lambda: clear(target))


def memory(target: Path, command: Sequence[object]) -> float:
    clear(target)
    return peak_mib(command)


def peer_seconds(script: str, source: Path, target: Path) -> tuple[float, float]:
    """With and without start-up."""
    clear(target)
    target.mkdir()
    start = time.perf_counter()
    output = execute([sys.executable, "-c", script, source, target])
    return time.perf_counter() - start, float(output.split()[-1])


def reshard(medium: str, source: Path, target: Path, repeats: int) -> list[Result]:
    job, copy = f"ZeRO-2 dp 4 to ZeRO-3 dp 3, GPT-2 small, {medium}", ["cp", "-r", "--reflink=never", source, target]
    ours = seconds(target, repeats, [TOOL, "convert", source, target, *RESHARD])
    if medium == "disk":
        results = [
            Result(job, ours, "cp -r, then sync", seconds(target, repeats, copy, ["sync", "-f", target]), target=0.8),
            Result(job, ours, "cp -r, not synced", seconds(target, repeats, copy)),
        ]
    else:
        results = [Result(job, ours, "cp -r", seconds(target, repeats, copy), target=0.8)]
    whole, work = peer_seconds(TO_UNIVERSAL, source, target)
    return [
        *results,
        Result(job, ours, "ds_to_universal", whole),
        Result(job, ours, "ds_to_universal without start-up", work, headline=medium == "tmpfs"),
    ]


def export(medium: str, source: Path, target: Path, repeats: int) -> list[Result]:
    job = f"fp32 weights out, GPT-2 small, {medium}"
    ours = seconds(target, repeats, [TOOL, "convert", source, target, *EXPORT])
    whole, work = peer_seconds(TO_FP32, source, target)
    results = [Result(job, ours, "zero_to_fp32", whole)]
    if medium == "disk":
        synced = work + best_seconds(lambda: execute(["sync", "-f", target]), repeats=1)
        results.append(Result(job, ours, "zero_to_fp32 without start-up, then sync", synced))
    return [*results, Result(job, ours, "zero_to_fp32 without start-up", work, target=2, headline=medium == "tmpfs")]


def memory_bounds(source: Path, target: Path) -> list[Result]:
    return [
        Result(
            f"memory, {job}",
            memory(target, [TOOL, "convert", source, target, *flags]),
            "bound",
            MEMORY_BOUND_MIB,
            "MiB",
            1,
        )
        for job, flags in (("reshard", RESHARD), ("fp32 weights out", EXPORT))
    ]


def scaled(small_seconds: float, small_bytes: int) -> list[Result]:
    """Where source and result would not fit the disk together, the job is scaled down and says so."""
    scale = min(SCALE, int(shutil.disk_usage(MEDIA["disk"]).free * 0.8 / (2 * small_bytes)))
    if scale < 2:
        raise RuntimeError(f"{MEDIA['disk']} needs {5 * small_bytes / 1e9:.0f} GB free")
    with scratch("disk") as folder:
        command = [TOOL, "convert", make_checkpoint(folder, scale), folder / "target", *RESHARD]
        start = time.perf_counter()
        peak = peak_mib(command)
        took = time.perf_counter() - start
    job = f"reshard at {scale} times the size, disk"
    return [
        Result(job, took, f"{scale} x the small job", scale * small_seconds, target=0.8),
        Result(f"memory, {job}", peak, "bound", MEMORY_BOUND_MIB, "MiB", target=1),
    ]


def run() -> list[Result]:
    with scratch("tmpfs") as folder:
        source, target = make_checkpoint(folder), folder / "target"
        size = sum(file.stat().st_size for file in source.rglob("*.pt"))
        results = (
            reshard("tmpfs", source, target, 3) + export("tmpfs", source, target, 3) + memory_bounds(source, target)
        )
    with scratch("disk") as folder:
        source, target = make_checkpoint(folder), folder / "target"
        on_disk = reshard("disk", source, target, 2) + export("disk", source, target, 2)
    return results + on_disk + scaled(on_disk[0].ours, size)


if __name__ == "__main__":
    main(run)
