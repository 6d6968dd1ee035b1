"""A run resumes from the checkpoint of each released native format version."""

import pytest
import torch
from safetensors.torch import load_file

import optstate
import optstate.torch as ost
from support.paths import ROOT
from support.released import VALUES, make_state
from support.tensors import assert_same_bits


@pytest.mark.parametrize("version", ["native-1", "native-2"])
def test_it_resumes(version):
    folder = ROOT / "tests/released" / version
    state = {**make_state(seed=1), "values": None}
    ost.load(state, folder / "checkpoint")
    assert state["values"] == VALUES
    assert state["optimizer"].param_groups[0]["lr"] == 0.01

    expected = load_file(folder / "expected.safetensors")
    moments = state["optimizer"].state_dict()["state"]
    for index, (name, weight) in enumerate(state["model"].named_parameters()):
        assert_same_bits(weight, expected[f"model/{name}"])
        for key in ("master", "exp_avg", "exp_avg_sq", "step"):
            assert_same_bits(moments[index][key], expected[f"optimizer/state/{name}/{key}"], key)
    rows = state["table"].eval()(torch.tensor([7, -(2**63), 2**40]), torch.arange(3))
    assert_same_bits(rows, load_file(folder / "table.safetensors")["pooled"])
    with optstate.open(folder / "checkpoint") as saved:
        assert [saved[f"position/{rank}"] for rank in range(3)] == [10, 11, 12]
