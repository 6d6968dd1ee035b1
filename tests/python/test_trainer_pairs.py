"""Megatron's, verl's and torchtitan's runs go to each other, and through the other targets and back, with no loss."""

import pytest

from support.cli import optstate
from support.paths import case_path
from support.torchtitan import twin_options
from support.whole import assert_same_tensors, whole_tensors

SOURCES = {"megatron": "megatron-pp2-dp2-tied", "verl": "verl-fsdp2-dp3", "torchtitan": "torchtitan-llama-dp3"}
TARGETS = {
    "megatron": ["--like", case_path("megatron-tp2-dp2")],
    "verl": ["--dp", 2],
    "torchtitan": [],
    "trainer": ["--set", "trainer/framework/trainer_state/train_batch_size=1"],
    "deepspeed": ["--stage", 3, "--dp", 2, "--model-layout", "hf"],
    "dcp": [],
    "native": [],
}


def masters_and_moments(path, *options):
    tensors = whole_tensors(path, "--model-layout", "hf", "--weights", "master", *options)
    return {name: tensor for name, tensor in tensors.items() if name.startswith(("model/", "optimizer/state/"))}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("source", SOURCES)
def test_there_and_back(source, target, tmp_path):
    case = SOURCES[source]
    config = twin_options(case) if source == "torchtitan" else []
    expected = masters_and_moments(case_path(case), *config)
    assert any(name.endswith("q_proj.weight/exp_avg_sq") for name in expected)
    optstate("convert", case_path(case), tmp_path / "there", "--to", target, *TARGETS[target], *config)
    assert_same_tensors(masters_and_moments(tmp_path / "there"), expected)
    optstate("convert", tmp_path / "there", tmp_path / "back", "--to", source, "--like", case_path(case))
    assert_same_tensors(masters_and_moments(tmp_path / "back"), expected)
