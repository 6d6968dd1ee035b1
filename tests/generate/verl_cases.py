"""Usage: verl_cases.py [CASE...], with tests/ on PYTHONPATH. Has verl write corpus cases of further layouts."""

import json
import shutil
import sys

from support.paths import CORPUS
from support.verl_runs import Verl, model_config

STEPS = 3
ONE_LAYER = {"num_hidden_layers": 1}
CASES = {
    "verl-fsdp1-hybrid-dp4": (
        "FSDP1 on a mesh of 2 x 2, whose second half is a copy; a tied head, which FSDP1 stores again",
        (model_config("qwen3", tie_word_embeddings=True), 4, {"strategy": "fsdp", "fsdp_size": 2}),
    ),
    "verl-fsdp1-orig-hybrid-dp6": (
        "FSDP1 with use_orig_params on a mesh of 2 x 3",
        (model_config("qwen2", **ONE_LAYER), 6, {"strategy": "fsdp", "fsdp_size": 3, "use_orig_params": True}),
    ),
    "verl-fsdp2-hybrid-dp4": (
        "FSDP2 on a mesh of 2 x 2; fused experts; a tied head",
        (
            model_config(
                "qwen3_moe", num_experts=3, num_experts_per_tok=2, moe_intermediate_size=5, tie_word_embeddings=True
            )
            | ONE_LAYER,
            4,
            {"strategy": "fsdp2", "fsdp_size": 2},
        ),
    ),
    "verl-fsdp1-lora-dp3": (
        "FSDP1 with LoRA: each trained leaf is a flat parameter, between frozen ones that have no state",
        (model_config(), 3, {"strategy": "fsdp", "model": {"lora_rank": 2, "lora_alpha": 4}}),
    ),
    "verl-fsdp1-dp1": (
        "one rank, where FSDP1 does not shard: plain weights, and whole flat parameters",
        (model_config(**ONE_LAYER), 1, {"strategy": "fsdp"}),
    ),
    "verl-supervised-dp2": (
        "the supervised trainer's run: the tracker file, a step without roles, and each rank's data loader",
        (model_config(**ONE_LAYER), 2, {"strategy": "fsdp2"}),
    ),
}


def make(verl, name):
    covers, (config, ranks, settings) = CASES[name]
    case = CORPUS / name
    shutil.rmtree(case, ignore_errors=True)
    case.mkdir()
    is_run = "supervised" in name
    path = "checkpoint" if is_run else f"checkpoint/global_step_{STEPS}/actor"
    actions = [("train", STEPS), *[("next_samples",)] * STEPS, ("save_run" if is_run else "save", case / path)]
    values = verl.run(config, ranks, [*actions, ("dump", case / "expected.safetensors")], **settings)[-1]
    scheduler = {"last_epoch": values.pop("last_epoch")}
    facts = {
        "writer": "verl 0.9.1, torch 2.13.0, transformers 5.27.1",
        "path": path,
        "layout": {"format": "verl", "ranks": ranks, "dp": ranks, "dtype": "float32", **settings},
        "covers": covers,
        "how": "verl's FSDPEngine built, stepped and saved it over gloo, with the CPU in the place of the GPU. The "
        "answers are gathered from the live model and optimizer.",
        "values": {"step": STEPS, **{key: [item] for key, item in values.items()}, "lr_scheduler": scheduler},
    }
    (case / "case.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    with Verl() as running:
        for chosen in sys.argv[1:] or CASES:
            make(running, chosen)
