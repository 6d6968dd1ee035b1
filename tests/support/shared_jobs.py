"""Conversions that several processes share."""

from support.paths import CORPUS

ZERO = "deepspeed-zero2-bf16-dp3"
# A corpus case, the result's name and the options, for each format of several files.
CONVERSIONS = [
    (ZERO, "out", []),
    (ZERO, "out", ["--to", "dcp"]),
    (ZERO, "out", ["--to", "deepspeed", "--dp", 5, "--stage", 3]),
    ("hf-sharded", "out", ["--to", "hf", "--max-shard-size", "20KB"]),
    ("accelerate-zero2-dp2", "out", ["--to", "deepspeed", "--dp", 3]),
    ("megatron-tp2-dp2", "out", ["--to", "megatron", "--tp", 1]),
    ("megatron-tp2-dp2", "out", ["--to", "hf", "--hf-config", CORPUS / "megatron-tp2-dp2/hf-config.json"]),
    ("verl-fsdp2-dp3", "out", ["--to", "verl", "--dp", 2]),
    ("torchtitan-llama-dp3", "out", ["--to", "torchtitan"]),
    ("neuron-tp2-pp1-xser", "out", ["--to", "neuron", "--tp", 1]),
    ("paddle-tp2", "out", ["--to", "paddle"]),
    ("paddle-pdparams-adamw", "out.pdparams", []),
    ("paddleformers-unified-bf16", "out", ["--to", "paddle"]),
]


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def part(number, count, job="job-1"):
    return "--job", job, "--part", f"{number}/{count}"
