"""Usage: PYTHONPATH=tests python tests/generate/torchtitan_cases.py [CASE...]

Has torchtitan's Trainer write cases into tests/corpus, with the live run's answers. It needs `make frameworks`.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from safetensors.torch import save_file

from support.paths import CORPUS
from support.torchtitan import Trainer, twin

STEP = 3
CASES = {
    "torchtitan-llama-tp2-dp2-tied": (
        "tensor parallelism under FSDP; a tied head; the norms in a group of their own",
        4,
        twin(num_hidden_layers=1, tie_word_embeddings=True),
        {"layout": {"tp": 2}, "norms_apart": True},
    ),
    "torchtitan-qwen3-hsdp-w13": (
        "dense Qwen3 on two replicas of two shards; gate and up fused as w13; heads wider than the model",
        4,
        twin("qwen3", num_hidden_layers=1),
        {"layout": {"replicas": 2}, "fused_w13": True},
    ),
    "torchtitan-qwen3-moe-w13": (
        "experts whose gate and up are fused as w13, without a bias on the routing",
        2,
        twin("qwen3_moe", num_hidden_layers=1),
        {"fused_w13": True, "balances": False},
    ),
    "torchtitan-llama-last-step": (
        "the last step as it is by default: only weights, cast to export_dtype",
        2,
        twin(num_hidden_layers=1),
        {"last_step": STEP, "checkpoint": {"last_save_model_only": True, "export_dtype": "bfloat16"}},
    ),
}
HOW = (
    "tests/generate/torchtitan_cases.py: torchtitan's Trainer over gloo, with the CPU standing in for the GPU, plain "
    "attention for FlexAttention and PyTorch's SiLU for Triton's. The answers are the live model's and optimizer's; "
    "expected-hf-state.safetensors has them through torchtitan's own hooks and adapter."
)


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def make(trainer, name):
    covers, ranks, config, options = CASES[name]
    folder = CORPUS / name
    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as dump:
        result = trainer.run(ranks, config, Path(dump), STEP, **options)
        shutil.copytree(Path(dump, "checkpoint"), folder / "checkpoint")
    state, has_optimizer = result["at"][STEP], "last_step" not in options
    for file, tensors in (("expected", state["tensors"]), ("expected-hf-state", state["hf"])):
        if not has_optimizer:
            tensors = {key: tensor.bfloat16() for key, tensor in tensors.items() if key.startswith("model/")}
        save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / f"{file}.safetensors")
    values = {field: [group[field] for group in state["groups"]] for field in ("lr", "betas", "eps", "weight_decay")}
    values |= {"param_groups": [group["param_names"] for group in state["groups"]], "step": STEP}
    values |= {"ntokens_seen": state["progress"]["ntokens_seen"]}
    layout = {"ranks": ranks, "dp": ranks // options.get("layout", {}).get("tp", 1), **options.get("layout", {})}
    facts = {"writer": result["version"], "path": f"checkpoint/step-{STEP}", "layout": layout, "covers": covers}
    write_json(folder / "case.json", facts | {"how": HOW, "values": values if has_optimizer else {}})
    write_json(folder / "hf-config.json", config)


if __name__ == "__main__":
    with Trainer() as server:
        for case in sys.argv[1:] or CASES:
            make(server, case)
