"""Exports Megatron checkpoints of 64 layers of 64 experts to Hugging Face, beside cp of the same folder.

The experts are far smaller than a real model's, so what each tensor costs weighs more here than it does there.
"""

from __future__ import annotations

import sys
from pathlib import Path

from bench_convert import EXPORT, MEMORY_BOUND_MIB, memory, seconds
from measure import ROOT, TOOL, Result, main, scratch

SOURCES = {  # the optimizer's form, the hidden size and an expert's
    "weights alone": (None, 512, 128),
    "with dp_reshardable state": ("dp_reshardable", 256, 64),
}


def make_checkpoint(folder: Path, form: str | None, hidden: int, expert: int) -> Path:
    """Qwen3-MoE as Transformer Engine's layers save it, on 8 expert-parallel ranks."""
    sys.path.insert(0, str(ROOT / "tests"))
    from support.megatron_files import Run

    sizes = {"num_layers": 64, "num_experts": 64, "hidden_size": hidden, "ffn_hidden_size": expert, "kv_channels": 32}
    run = Run(**sizes, qk_layernorm=True, moe_grouped_gemm=True, expert_model_parallel_size=8, data_parallel_size=1)
    return Path(run.write(folder, form))


def run() -> list[Result]:
    results = []
    for name, settings in SOURCES.items():
        with scratch("tmpfs") as folder:
            source, target = make_checkpoint(folder / "source", *settings), folder / "target"
            gib = sum(path.stat().st_size for path in source.glob("*/*")) / 2**30
            job = f"Megatron to Hugging Face, 64 layers of 64 experts, {name}, {gib:.1f} GiB, tmpfs"
            export = [TOOL, "convert", source, target, *EXPORT]
            copied = seconds(target, 3, ["cp", "-r", "--reflink=never", source, target])
            results += [
                Result(job, seconds(target, 3, export), "cp -r", copied, target=0.8),
                Result(f"{job}: peak memory", memory(target, export), "bound", MEMORY_BOUND_MIB, "MiB", target=1),
            ]
    return results


if __name__ == "__main__":
    main(run)
