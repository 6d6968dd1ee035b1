"""A snapshot, a load and an offloaded step of GPT-2 small on one GPU, each beside the hardware's limit.

Under OPTSTATE_STAND_IN=1 it runs a tiny model on the tests' stand-in device. Those times mean nothing.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import optstate.torch as ost
from gpt2 import gpt2_shapes
from measure import ROOT, Result, best_seconds, main, scratch

Shapes = list[tuple[int, ...]]
READ_BYTES = 4 << 20


def device_seconds(work: Callable[[], object], before: Callable[[], object] = lambda: None) -> float:
    """From an idle device until it is idle again."""
    return best_seconds(lambda: (work(), torch.cuda.synchronize()), before=lambda: (before(), torch.cuda.synchronize()))


def copy_seconds(size: int) -> tuple[float, float]:
    """Of one copy to pinned memory, and of one back."""
    local, host = torch.zeros(size, dtype=torch.uint8, device="cuda"), torch.zeros(size, dtype=torch.uint8).pin_memory()
    down = device_seconds(lambda: host.copy_(local, non_blocking=True))
    return down, device_seconds(lambda: local.copy_(host, non_blocking=True))


def read_seconds(file: Path) -> float:
    """Into pinned memory, on every core."""
    size = file.stat().st_size
    host = torch.zeros(size, dtype=torch.uint8).pin_memory().numpy()
    with open(file, "rb", buffering=0) as source, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:

        def read(start: int) -> int:
            return os.preadv(source.fileno(), [host[start : start + READ_BYTES]], start)

        return best_seconds(lambda: list(threads.map(read, range(0, size, READ_BYTES))))


def with_gradients(shapes: Shapes, dtype: torch.dtype, device: str) -> torch.nn.ParameterList:
    model = torch.nn.ParameterList(torch.rand(shape, dtype=dtype, device=device) for shape in shapes)
    for weight in model:
        weight.grad = torch.rand_like(weight)
    return model


def checkpoints(shapes: Shapes, folder: Path) -> Iterator[Result]:
    model = with_gradients(shapes, torch.float32, "cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.step()
    state, pending = {"model": model, "optimizer": optimizer}, []

    def clear() -> None:
        while pending:
            pending.pop().result()
        shutil.rmtree(folder / "snapshot", ignore_errors=True)

    snapshot = device_seconds(lambda: pending.append(ost.async_save(state, folder / "snapshot")), clear)
    clear()
    down, up = copy_seconds(3 * sum(weight.nbytes for weight in model))
    yield Result("snapshot of a GPU's state", snapshot, "one pinned copy", down, target=1 / 1.15)
    ost.save(state, folder / "saved")
    load = device_seconds(lambda: ost.load(state, folder / "saved"))
    read = sum(map(read_seconds, (folder / "saved").glob("*.safetensors")))
    yield slowest("load to a GPU, tmpfs", load, {"read": read, "one pinned copy": up}, 1.2)


def offloaded_step(shapes: Shapes) -> Result:
    steps = {}
    for device in ("cuda", "cpu"):
        model = with_gradients(shapes, torch.bfloat16, device)
        steps[device] = device_seconds(ost.AdamW(model.parameters()).step)
    down, up = copy_seconds(sum(weight.nbytes for weight in model))
    parts = {"gradients down": down, "the update": steps["cpu"], "weights up": up}
    return slowest("offloaded AdamW step, bf16", steps["cuda"], parts, 1.3)


def slowest(job: str, ours: float, parts: dict[str, float], most: float) -> Result:
    name = max(parts, key=parts.__getitem__)
    return Result(job, ours, f"its slowest part, {name}", parts[name], target=1 / most)


def run() -> list[Result]:
    device, shapes = contextlib.nullcontext(), gpt2_shapes()
    if os.environ.get("OPTSTATE_STAND_IN") == "1":
        sys.path.append(str(ROOT / "tests"))
        from support.stand_in import StandIn

        device, shapes = StandIn(), gpt2_shapes(layers=0, vocabulary=64, width=8)
    with device, scratch("tmpfs") as folder:
        if not torch.cuda.is_available():
            print("SKIPPED: PyTorch sees no GPU.")
            return []
        return [*checkpoints(list(shapes.values()), folder), offloaded_step(list(shapes.values()))]


if __name__ == "__main__":
    main(run)
