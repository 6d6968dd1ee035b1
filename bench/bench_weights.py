"""Work on GPT-2 small's weights: a LoRA run's saves, the merge of its adapter, and an average of three."""

from __future__ import annotations

import itertools
import os
import shutil
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import GPT2Config, GPT2LMHeadModel

import optstate
import optstate.torch as ost
from gpt2 import gpt2_shapes
from measure import MEDIA, TOOL, Result, best_seconds, main, peak_mib, scratch

CHUNK_BYTES = 1 << 20


def cleared(target: Path) -> Callable[[], None]:
    def clear() -> None:
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir()
        os.sync()

    return clear


def room(folder: Path) -> int:
    return sum({file.stat().st_ino: file.stat().st_size for file in folder.rglob("*") if file.is_file()}.values())


def lora_saves(model: Any, folder: Path) -> list[Result]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, steps = torch.optim.AdamW(trained), itertools.count(1)
    state = {"model": model, "optimizer": optimizer}

    def train() -> None:
        for parameter in trained:
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()

    def measure(reuse: bool) -> tuple[float, float]:
        run = folder / f"reuse-{reuse}"
        manager = ost.CheckpointManager(run, reuse=reuse, sigterm=False)
        best_seconds(lambda: manager.save(state, next(steps)).result(), 2, train)
        before = room(run)
        seconds = best_seconds(lambda: manager.save(state, next(steps)).result(), 4, train)
        return (room(run) - before) / 4e6, seconds

    (ours, seconds), (whole, whole_seconds) = measure(True), measure(False)
    job, changed = "room for a LoRA run's save, from the third on", 3 * sum(each.nbytes for each in trained) / 1e6
    return [
        Result(job, ours, "the changed bytes", changed, "MB", 1 / 1.1),
        Result(job, ours, "reuse=False", whole, "MB"),
        Result("that save, disk", seconds, "reuse=False", whole_seconds),
    ]


def merge(folder: Path) -> list[Result]:
    base, adapter, out = folder / "base", folder / "adapter", folder / "out"

    def with_peft() -> None:
        PeftModel.from_pretrained(GPT2LMHeadModel.from_pretrained(base), adapter).merge_and_unload().save_pretrained(
            out
        )

    ours = best_seconds(lambda: optstate.convert(adapter, out / "m", merge_lora=base, to="hf"), before=cleared(out))
    peer = best_seconds(with_peft, 3, cleared(out))
    memory = peak_mib([TOOL, "convert", adapter, out / "m", "--merge-lora", base, "--to", "hf"])
    return [
        Result("merge of the adapter, tmpfs", ours, "PEFT, without start-up", peer),
        Result("memory, merge", memory, "bound", 128, "MiB", 1),
    ]


def read_all_and_write_one(sources: Sequence[Path], target: Path) -> None:
    """With a thread for each source."""

    def read(source: Path) -> None:
        buffer = bytearray(CHUNK_BYTES)
        with source.open("rb", buffering=0) as file:
            while size := file.readinto(buffer):
                if source is sources[0]:
                    out.write(memoryview(buffer)[:size])

    with target.open("wb", buffering=0) as out, ThreadPoolExecutor(len(sources)) as pool:
        list(pool.map(read, sources))
        os.fsync(out.fileno())


def average(folder: Path, medium: str, dtype: torch.dtype) -> list[Result]:
    sources, out = [folder / f"{number}.safetensors" for number in range(3)], folder / "out"
    for source in sources:
        save_file({name: torch.randn(shape, dtype=dtype) for name, shape in gpt2_shapes().items()}, source)

    def with_torch() -> None:
        loaded = [load_file(source) for source in sources]
        means = {name: loaded[0][name].float().add(loaded[1][name]).add_(loaded[2][name]).div_(3) for name in loaded[0]}
        save_file({name: mean.to(dtype) for name, mean in means.items()}, out / "mean.safetensors")

    ours = best_seconds(lambda: optstate.average(sources, out / "mean.safetensors"), before=cleared(out))
    bare = best_seconds(lambda: read_all_and_write_one(sources, out / "copy"), before=cleared(out))
    job = f"average of three, {str(dtype).removeprefix('torch.')}, {medium}"
    return [
        Result(job, ours, "read three and write one", bare, target=1 / 1.5),
        Result(job, ours, "PyTorch, not synced", best_seconds(with_torch, 3, cleared(out))),
    ]


def run() -> list[Result]:
    warnings.filterwarnings("ignore", module="peft")
    warnings.filterwarnings("ignore", category=optstate.CheckpointWarning)
    results = []
    with scratch("tmpfs") as folder:
        (base := GPT2LMHeadModel(GPT2Config())).save_pretrained(folder / "base")
        model = get_peft_model(base, LoraConfig(r=16, target_modules="all-linear"))
        with scratch("disk") as runs:
            results += lora_saves(model, runs)
        model.save_pretrained(str(folder / "adapter"))
        results += merge(folder)
    for medium, dtype in itertools.product(MEDIA, (torch.float32, torch.bfloat16)):
        with scratch(medium) as folder:
            results += average(folder, medium, dtype)
    return results


if __name__ == "__main__":
    main(run)
