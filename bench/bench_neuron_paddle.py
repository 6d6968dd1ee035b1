"""Converting neuron and Paddle checkpoints, beside copying them. Neither framework has a tool for the job."""

import json
import shutil
import subprocess

import numpy as np
from safetensors.numpy import save_file

from measure import TOOL, Result, best_seconds, main, peak_mib, scratch

LAYERS, HIDDEN, WIDE, HEADS, KV_HEADS = 4, 1024, 2816, 16, 2
PLAN = {
    "split": {"*norm.weight": None, "*.o_proj.weight": 1, "*.down_proj.weight": 1, "*": 0},
    "fuse": {"*.gate_proj.weight": "gate_up_proj", "*.up_proj.weight": "gate_up_proj"},
}
SETTINGS = ("optimizer/param_groups/*/lr=0.1", "optimizer/param_groups/*/betas=[0.9,0.999]", "*/step=100")


def llama_layers(folder):
    """Writes weights and Adam's moments, 0.5 GB in all, and returns the arguments that open them."""
    shapes = {
        "self_attn.q_proj": (HIDDEN, HIDDEN),
        "self_attn.k_proj": (HIDDEN // HEADS * KV_HEADS, HIDDEN),
        "self_attn.v_proj": (HIDDEN // HEADS * KV_HEADS, HIDDEN),
        "self_attn.o_proj": (HIDDEN, HIDDEN),
        "mlp.gate_proj": (WIDE, HIDDEN),
        "mlp.up_proj": (WIDE, HIDDEN),
        "mlp.down_proj": (HIDDEN, WIDE),
        "norm": (HIDDEN,),
    }
    arrays = {name: np.random.default_rng(0).random(shape, np.float32) for name, shape in shapes.items()}
    tensors = {
        form.format(f"layers.{layer}.{name}.weight"): array
        for form in ("model/{}", "optimizer/state/{}/exp_avg", "optimizer/state/{}/exp_avg_sq")
        for layer in range(LAYERS)
        for name, array in arrays.items()
    }
    save_file(tensors, folder / "whole.safetensors")
    (folder / "plan.json").write_text(json.dumps(PLAN))
    config = json.dumps({"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS})
    settings = (*SETTINGS, f"trainer/framework/config.json={json.dumps(config)}")
    return [folder / "whole.safetensors", "--plan", folder / "plan.json", *(f"--set={text}" for text in settings)]


def quietly(*command):
    subprocess.run([str(part) for part in command], check=True, capture_output=True)


def beside_copy(job, source, *flags):
    target = source.with_name("target")
    command = (TOOL, "convert", source, target, *flags)

    def clear():
        shutil.rmtree(target, ignore_errors=True)

    ours = best_seconds(lambda: quietly(*command), 3, clear)
    copy = best_seconds(lambda: quietly("cp", "-r", source, target), 3, clear)
    clear()
    memory = peak_mib(command)
    clear()
    return [Result(job, ours, "cp -r", copy, target=1 / 1.25), Result(f"{job}: memory", memory, "bound", 128, "MiB", 1)]


def run():
    with scratch("tmpfs") as folder:
        whole, *options = llama_layers(folder)
        quietly(TOOL, "convert", whole, folder / "neuron", "--to=neuron", "--tp=8", "--dp=2", *options)
        results = beside_copy("neuron tp8 dp2 to tp4 dp3", folder / "neuron", "--to=neuron", "--tp=4", "--dp=3")
        shutil.rmtree(folder / "neuron")
        quietly(TOOL, "convert", whole, folder / "paddle", "--to=paddle", *options)
        (folder / "linear.json").write_text(json.dumps({"transpose": ["*_proj.weight"]}))
        results += beside_copy("Paddle to native", folder / "paddle")
        return results + beside_copy(
            "Paddle to native, transposed", folder / "paddle", "--plan", folder / "linear.json"
        )


if __name__ == "__main__":
    main(run)
