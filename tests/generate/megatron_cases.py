"""Writes corpus cases with Megatron's own trainer. In tests/: `python -m generate.megatron_cases [CASE...]`."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from support import megatron_twin
from support.megatron import BF16, LLAMA, ON_THE_CPU, RECIPE, UNTIED, Trainer, experts, layout, sizes
from support.paths import CORPUS

STEPS = 3
CASES = {  # the ranks, their layout, the flags, and what the case covers
    "megatron-tp2-pp2-interleaved": (
        4,
        {"tp": 2, "pp": 2, "vpp": 2},
        f"{sizes(4, 12, 4, 2, 4, 10, 27, 4)} {UNTIED} --num-layers-per-virtual-pipeline-stage 1",
        "Llama; two model chunks on each of two stages, each cut by TP",
    ),
    "megatron-qwen2-dp3-buckets": (
        3,
        {},
        f"{sizes(2, 20, 4, 2, 6, 14, 37, 4)} {UNTIED} --add-qkv-bias --global-batch-size 3 --overlap-grad-reduce"
        " --ddp-bucket-size 1500",
        "Qwen2's biases; several buckets, each padded for three ranks",
    ),
    "megatron-qwen3-pp3-uneven": (
        3,
        {"pp": 3},
        f"{sizes(4, 64, 2, 1, 4, 5, 19, 2)} --qk-layernorm --decoder-first-pipeline-num-layers 2"
        " --rotary-base 1000000 --norm-epsilon 1e-6",
        "Qwen3's norms of queries and keys; stages of two, one and one layers; a tied head",
    ),
    "megatron-qwen3moe-tp2-ep2": (
        4,
        {"tp": 2, "ep": 2},
        f"{sizes(2, 12, 4, 2, 4, 16, 27, 4)} {UNTIED} {experts()} --moe-ffn-hidden-size 6 --qk-layernorm"
        " --sequence-parallel",
        "Qwen3-MoE; experts spread over two ranks and each cut over two more",
    ),
    "megatron-mixtral-pp2-tp2-etp1": (
        4,
        {"tp": 2, "pp": 2, "ep": 2},
        f"{sizes(2, 8, 2, 2, 4, 6, 19, 2)} {UNTIED} {experts()} --expert-tensor-parallel-size 1 --sequence-parallel",
        "Mixtral on two stages; the ranks that cut attention hold whole experts",
    ),
}


def values_of(saved):
    decayed, others = (
        {name: settings for name, settings in sorted(saved["settings"].items()) if settings["wd_mult"] == multiplier}
        for multiplier in (1, 0)
    )
    groups = [next(iter(members.values())) for members in (decayed, others)]
    return {
        "step": groups[0]["step"],
        "iteration": saved["iteration"],
        "consumed_train_samples": saved["consumed_train_samples"],
        **{field: [group[field] for group in groups] for field in ("lr", "betas", "eps", "weight_decay")},
        "param_groups": [list(decayed), list(others)],
        "opt_param_scheduler": saved["scheduler"],
    }


def add_twin(case, report):
    config, saved = megatron_twin.config_of(report["args"]), report["saved"]
    save_file(megatron_twin.split(saved["tensors"], config), case / "expected-hf.safetensors")
    (case / "hf-config.json").write_text(json.dumps(config, indent=1) + "\n")
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(case / "expected-hf.safetensors", Path(folder, "model.safetensors"))
        shutil.copy(case / "hf-config.json", Path(folder, "config.json"))
        logits = megatron_twin.logits_of(folder, saved["tokens"])
    torch.testing.assert_close(logits, saved["logits"], atol=1e-4, rtol=0)


def make(trainer, name):
    ranks, sizes_of_layout, own_flags, covers = CASES[name]
    mesh = {"tp": 1, "pp": 1, "vpp": None, "ep": 1} | sizes_of_layout
    flags = f"{LLAMA} {BF16} {layout(mesh['tp'], mesh['pp'], mesh['ep'])} {own_flags}"
    case = CORPUS / name
    shutil.rmtree(case, ignore_errors=True)
    case.mkdir()
    report = trainer.run(ranks, flags, steps=STEPS + 1, save="checkpoint", save_at=STEPS, cwd=case)
    saved = report["saved"]
    save_file(saved["tensors"], case / "expected.safetensors")
    add_twin(case, report)
    facts = {
        "writer": f"Megatron-Core 0.19.2, torch {torch.__version__.split('+')[0]}",
        "path": "checkpoint",
        "layout": {
            "format": "megatron torch_dist",
            "ranks": ranks,
            "dp": ranks // (mesh["tp"] * mesh["pp"]),
            **mesh,
            "dtype": "bf16",
            "optimizer_sharding": "dp_reshardable",
            "vocab_size": saved["logits"].shape[-1],
            "padded_vocab_size": len(saved["tensors"]["model/embedding.word_embeddings.weight"]),
        },
        "covers": covers,
        "how": "tests/generate/megatron_cases.py: megatron.training over gloo, with the local layers. The CPU stands "
        "in for the GPU, and torch's AdamW for the fused one. The answers are gathered from the live run, whose "
        "logits the twin gives.",
        "flags": " ".join(f"{ON_THE_CPU} {RECIPE} {flags}".split()),
        "values": values_of(saved) | {"next_loss": report["losses"][-1]},
    }
    (case / "case.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    with Trainer() as megatron:
        for case_name in sys.argv[1:] or CASES:
            make(megatron, case_name)
