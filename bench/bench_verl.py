"""Exporting verl's FSDP files beside verl's own model merger, and resharding them beside a copy."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from measure import ROOT, TOOL, Result, best_seconds, main, peak_mib, scratch

LAYERS, HIDDEN, WIDE, VOCABULARY, RANKS = 8, 1024, 2816, 16000, 4
CONFIG = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "tie_word_embeddings": False}
SIZES = {"num_hidden_layers": LAYERS, "hidden_size": HIDDEN, "intermediate_size": WIDE, "vocab_size": VOCABULARY}
GROUP = {"lr": 0.1, "betas": [0.9, 0.95], "eps": 1e-8, "weight_decay": 0.1}
# Its time leaves out the seconds that Python takes to import it. The model has no tokenizer.
MERGER = """
import os, pathlib, shutil, sys, time
os.environ["USE_HUB_KERNELS"] = "NO"
from verl.model_merger import base_model_merger as base, fsdp_model_merger as fsdp
base.hf_tokenizer = base.hf_processor = lambda *_, **__: None
source, target, report = sys.argv[1:]
times = []
for _ in range(3):
    shutil.rmtree(target, ignore_errors=True)
    start = time.perf_counter()
    where = {"target_dir": target, "local_dir": source, "hf_model_config_path": source + "/huggingface"}
    fsdp.FSDPModelMerger(base.ModelMergerConfig("merge", "fsdp", **where)).merge_and_save()
    times.append(time.perf_counter() - start)
pathlib.Path(report).write_text(str(min(times)))
"""


def call(*command: object) -> None:
    subprocess.run([str(part) for part in command], check=True, capture_output=True)


def make_role(folder: Path) -> Path:
    """A Llama of 136 million parameters under FSDP1: 0.5 GB of weights, and twice that of moments."""
    layer = {f"self_attn.{part}_proj": (HIDDEN, HIDDEN) for part in "qkvo"}
    layer |= {"mlp.gate_proj": (WIDE, HIDDEN), "mlp.up_proj": (WIDE, HIDDEN), "mlp.down_proj": (HIDDEN, WIDE)}
    shapes: dict[str, tuple[int, ...]] = {"model.norm": (HIDDEN,)}
    for index in range(LAYERS):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
        shapes |= {f"model.layers.{index}.{name}_layernorm": (HIDDEN,) for name in ("input", "post_attention")}
    shapes |= dict.fromkeys(["model.embed_tokens", "lm_head"], (VOCABULARY, HIDDEN))
    arrays = {shape: np.random.default_rng(0).random(shape, np.float32) for shape in set(shapes.values())}
    forms = ("model/{}.weight", "optimizer/state/{}.weight/exp_avg", "optimizer/state/{}.weight/exp_avg_sq")
    whole, config, role = folder / "whole.safetensors", folder / "model.json", folder / "actor"
    save_file({form.format(name): arrays[shape] for form in forms for name, shape in shapes.items()}, whole)
    config.write_text(json.dumps(CONFIG | SIZES | {"num_attention_heads": 16}))
    settings = [f"--set=optimizer/param_groups/*/{key}={value}" for key, value in GROUP.items()]
    call(TOOL, "convert", whole, role, "--to=verl", f"--dp={RANKS}", "--hf-config", config, "--set=*/step=9", *settings)
    whole.unlink()
    return role


def run() -> list[Result]:
    with scratch("tmpfs") as folder:
        role, target, report = make_role(folder), folder / "target", folder / "seconds"

        def clear() -> None:
            shutil.rmtree(target, ignore_errors=True)
            target.mkdir()

        def seconds(*command: object) -> float:
            return best_seconds(lambda: call(*command), 3, clear)

        def memory(*command: object) -> float:
            clear()
            return peak_mib(command)

        export = (TOOL, "convert", role, target / "out", "--to=hf", "--dtype=bf16")
        reshard = (TOOL, "convert", role, target / "out", "--to=verl", "--dp=3")
        merge = ("env", f"PYTHONPATH={ROOT / '.venv-verl'}", sys.executable, "-c", MERGER, role, target, report)
        exported, merger_memory = seconds(*export), memory(*merge)
        first, second = f"verl dp{RANKS} to Hugging Face in bf16", f"verl dp{RANKS} to dp3"
        return [
            Result(first, exported, "model_merger", float(report.read_text()), target=1),
            Result(first, exported, "cp of the weights", seconds("cp", *role.glob("model_*"), target), target=1 / 1.25),
            Result(f"{first}: memory", memory(*export), "model_merger", merger_memory, "MiB", 1),
            Result(second, seconds(*reshard), "cp -r", seconds("cp", "-r", role, target), target=1 / 1.25),
            Result(f"{second}: memory", memory(*reshard), "bound", 128, "MiB", 1),
        ]


if __name__ == "__main__":
    main(run)
