"""PyTorch's own formats, beside PyTorch: merging a distributed checkpoint, splitting one file, listing and checking."""

from __future__ import annotations

import os
import shutil
import subprocess
import warnings
import zipfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save, torch_save_to_dcp

from measure import TOOL, Result, best_seconds, main, peak_mib, scratch

WIDTH = 768
LAYERS = 12


def training_state() -> dict[str, object]:
    """The layers of GPT-2 small with AdamW's moments: 1 GB."""
    shapes = {"qkv": (3 * WIDTH, WIDTH), "out": (WIDTH, WIDTH), "up": (4 * WIDTH, WIDTH), "down": (WIDTH, 4 * WIDTH)}
    model = {}
    for layer in range(LAYERS):
        for name, shape in shapes.items():
            model[f"{layer}.{name}.weight"] = torch.rand(shape)
            model[f"{layer}.{name}.bias"] = torch.rand(shape[0])
    state = {name: {"step": torch.tensor(3.0), "exp_avg": 0.1 * w, "exp_avg_sq": w * w} for name, w in model.items()}
    group = {**torch.optim.AdamW([torch.ones(1)]).defaults, "params": list(model)}
    return {"model": model, "optimizer": {"state": state, "param_groups": [group]}}


def tool(*arguments: object) -> None:
    subprocess.run([TOOL, *map(str, arguments)], check=True, capture_output=True)


def check_crcs(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None


def run() -> list[Result]:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    with scratch("tmpfs") as folder:
        whole, sharded, out = folder / "state.pt", folder / "dcp", folder / "out"
        state = training_state()
        torch.save(state, whole)
        dcp.save(state, checkpoint_id=sharded)
        del state

        def clear() -> None:
            if out.exists():
                (shutil.rmtree if out.is_dir() else os.remove)(out)

        pairs = [
            ("DCP to torch.save, 1 GB", lambda: tool("convert", sharded, out, "--to", "torch"),
             "dcp_to_torch_save", lambda: dcp_to_torch_save(sharded, out)),
            ("torch.save to DCP, 1 GB", lambda: tool("convert", whole, out, "--to", "dcp"),
             "torch_save_to_dcp", lambda: torch_save_to_dcp(whole, out)),
            ("list a torch.save file", lambda: tool("inspect", whole),
             "torch.load(mmap=True), imported", lambda: torch.load(whole, mmap=True)),
            ("check a torch.save file's CRCs, 1 GB", lambda: tool("verify", whole),
             "zipfile.testzip", lambda: check_crcs(whole)),
        ]  # fmt: skip
        results = [
            Result(job, best_seconds(ours, 3, clear), peer, best_seconds(theirs, 3, clear))
            for job, ours, peer, theirs in pairs
        ]
        clear()
        memory = peak_mib([TOOL, "convert", sharded, out, "--to", "torch"])
        return [*results, Result("DCP to torch.save, peak memory", memory, "bound", 128, "MiB", target=1)]


if __name__ == "__main__":
    main(run)
