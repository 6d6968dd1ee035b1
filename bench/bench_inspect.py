"""`inspect` on ZeRO checkpoints of 10 GB and 64 ranks, warm.

The files have their real size and metadata. Their tensor data is holes, which `inspect` does not read.
"""

import subprocess
import sys

import torch

from gpt2 import gpt2_shapes
from measure import ROOT, TOOL, Result, best_seconds, main, scratch

sys.path.append(str(ROOT / "tests"))
from support.zero_files import write_zero

RANKS, WIDTH, LAYERS = 64, 1280, 40


def transformer():
    """GPT-2's tensors, in a group with weight decay and one without."""
    shapes = gpt2_shapes(LAYERS, width=WIDTH)
    return [{name: shape for name, shape in shapes.items() if len(shape) == ndim} for ndim in (2, 1)]


def measure_stage(stage):
    with scratch("disk") as folder:
        tag = folder / "global_step5"
        with torch.serialization.skip_data():
            write_zero(tag, stage, RANKS, transformer())
        files = list(tag.iterdir())
        job = f"inspect, ZeRO-{stage}, {sum(path.stat().st_size for path in files) / 1e9:.1f} GB on {RANKS} ranks"
        ours = best_seconds(lambda: subprocess.run([TOOL, "inspect", tag], check=True, stdout=subprocess.DEVNULL))
        theirs = best_seconds(lambda: [torch.load(path, mmap=True, weights_only=False) for path in files], repeats=2)
    return [Result(job, ours, "bound", 0.2, target=1), Result(job, ours, "torch.load(mmap=True) of each file", theirs)]


def run():
    return measure_stage(2) + measure_stage(3)


if __name__ == "__main__":
    main(run)
