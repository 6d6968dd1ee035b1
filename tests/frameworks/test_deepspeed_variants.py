"""Variants that the corpus lacks, saved by the installed DeepSpeed and compared with its live engine."""

import subprocess
import sys

import pytest

from support.cli import optstate
from support.paths import ROOT
from support.zero_files import assert_scalars, json_file, wrong_tensors

VARIANTS = [
    "zero0-bf16",
    "zero0-fp32",
    "zero1-nadam",
    "zero3-adagrad",
    "zero2-muon",
    "zero2-lora",
    "moe-zero0",
    "moe-zero0-bf16",
    "moe-data-first",
    "autoep-zero2",
    "autoep-zero3",
    "autoep-universal",
    "autotp-uneven",
    "autotp-fused-uneven",
    "autotp-zero0",
    "autotp-zero3",
    "autotp-universal",
    "pipe-zero0",
    "pipe-zero0-bf16",
    "pipe-universal",
]
MEGATRON = ["megatron-tp2-dp2", "megatron-tp2-pp2"]
# A second name of the router, which the files neither hold values for nor record as tied.
NOT_SAVED = {"autoep-zero3": ["model/model.layers.0.mlp.gate.gate.weight"]}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """In a process of its own, which forks its ranks."""
    folder = tmp_path_factory.mktemp("deepspeed")
    command = [sys.executable, "-m", "generate.deepspeed_cases", folder, *VARIANTS, *MEGATRON]
    subprocess.run(command, cwd=ROOT / "tests", check=True)
    return folder


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant(variant, cases):
    assert wrong_tensors(cases / variant) == NOT_SAVED.get(variant, [])
    assert_scalars(cases / variant)
    optstate("verify", cases / variant / "checkpoint")


@pytest.mark.parametrize("variant", MEGATRON)
def test_splits_that_are_not_recorded(variant, cases, tmp_path):
    assert "--plan" in optstate("inspect", cases / variant / "checkpoint", status=2).stderr
    plan = json_file(tmp_path, {"split": {"*.up": 0, "*.down": 1, "*": None}, "fuse": {"*.up": [1, 1]}})
    assert wrong_tensors(cases / variant, "--plan", plan) == []
    assert_scalars(cases / variant, "--plan", plan)
