"""ost.load(grow=): a vocabulary that has grown since the save."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import optstate
import optstate.torch as ost
from support.cli import optstate as tool
from support.ranks import run_ranks
from support.tensors import assert_same_bits
from support.training import assert_same_state, train, whole_state

pytestmark = pytest.mark.filterwarnings("error::optstate.CheckpointWarning")
OLD, NEW, GROW = 11, 20, ["*embed*", "head.*"]


class Words(nn.Module):
    def __init__(self, rows, tied=False):
        super().__init__()
        torch.manual_seed(rows)
        self.embed, self.middle, self.head = nn.Embedding(rows, 6), nn.Linear(6, 6), nn.Linear(6, rows)
        self.head.weight = self.embed.weight if tied else self.head.weight

    def forward(self, tokens):
        return self.head(self.middle(self.embed(tokens)))


def make(rows, kind=torch.optim.AdamW, dtype=torch.float32, tied=False, wrap=lambda model: model, **options):
    model = wrap(Words(rows, tied).to(dtype))
    return {"model": model, "optimizer": kind(model.parameters(), lr=0.01, **options)}


def save_trained(folder, **options):
    train(**(state := make(OLD, **options)))
    ost.save(state, folder)
    return whole_state(**state)


def grown(saved, start):
    """By torch.cat: new rows of weights and masters as they were, and of moments zero."""
    expected = {}
    for name, tensor in saved.items():
        weight = start["model/" + name.removeprefix("optimizer/state/").removeprefix("model/").partition("/")[0]]
        if tensor.shape[:1] == (OLD,):
            keeps = name.startswith("model/") or name.endswith("/master")
            rows = weight[OLD:].to(tensor.dtype) if keeps else tensor.new_zeros(NEW - OLD, *tensor.shape[1:])
            tensor = torch.cat([tensor, rows])
        expected[name] = tensor
    return expected


def assert_grows(folder, saved, **options):
    state = make(NEW, **options)
    start = whole_state(state["model"])
    report = ost.load(state, folder, grow=GROW)
    assert_same_state(whole_state(**state), grown(saved, start))
    train(**state)
    return report


CASES = {
    "adamw": {},
    "amsgrad": {"amsgrad": True},
    "sgd": {"kind": torch.optim.SGD, "momentum": 0.9},
    "adafactor": {"kind": torch.optim.Adafactor},
    "tied": {"tied": True},
    "ours": {"kind": ost.AdamW},
    "masters": {"kind": ost.AdamW, "dtype": torch.bfloat16},
    "tied masters": {"kind": ost.AdamW, "dtype": torch.bfloat16, "tied": True},
}


@pytest.mark.parametrize("case", CASES)
def test_saved_rows_are_loaded_and_new_ones_keep_their_values(tmp_path, case):
    report = assert_grows(tmp_path, save_trained(tmp_path, **CASES[case]), **CASES[case])
    assert {"model/embed.weight", "model/head.bias"} <= set(report.grown)
    assert not [name for name in report.grown if "middle" in name]


def test_state_on_an_ssd_grows(tmp_path):
    saved = save_trained(tmp_path / "saved", **CASES["masters"])
    assert_grows(tmp_path / "saved", saved, **CASES["masters"], offload="nvme", offload_dir=tmp_path / "ssd")


@pytest.mark.parametrize("target", ["dcp", "torch", "deepspeed --dp 3 --stage 3", "native --compress"])
def test_any_format_grows(tmp_path, target):
    saved = save_trained(tmp_path / "saved", **CASES["masters"])
    tool("convert", tmp_path / "saved", tmp_path / "other", "--to", *target.split())
    assert_grows(tmp_path / "other", saved, **CASES["masters"])


def by_columns(model):
    return fully_shard(
        model, shard_placement_fn=lambda parameter: Shard(parameter.ndim - 1) if parameter.ndim > 1 else None
    )


def _grow_sharded(folder, saved):
    for wrap in fully_shard, by_columns:
        assert_grows(folder / "adamw", saved["adamw"], wrap=wrap)
        assert_grows(folder / "masters", saved["masters"], **CASES["masters"], wrap=wrap)
    assert_grows(folder / "masters", saved["masters"], **CASES["masters"], shard=True)


def test_sharded_tensors_grow(tmp_path):
    saved = {case: save_trained(tmp_path / case, **CASES[case]) for case in ("adamw", "masters")}
    run_ranks(3, _grow_sharded, tmp_path, saved)


def test_an_fp32_model_takes_the_masters_of_its_saved_rows(tmp_path):
    saved = save_trained(tmp_path, **CASES["masters"])
    state = make(NEW)
    start = state["model"].embed.weight.detach().clone()
    ost.load(state, tmp_path, grow=GROW)
    expected = torch.cat([saved["optimizer/state/embed.weight/master"], start[OLD:]])
    assert_same_bits(state["model"].embed.weight, expected)


def test_a_plain_tensor_grows_and_the_manager_passes_it_on(tmp_path):
    ost.CheckpointManager(tmp_path, sigterm=False).save({"counts": torch.arange(3), "x": torch.ones(2)}, 1).result()
    state = {"counts": torch.full([5], 9), "x": torch.zeros(2)}
    assert ost.CheckpointManager(tmp_path, sigterm=False).resume(state, grow="counts") == 1
    assert state["counts"].tolist() == [0, 1, 2, 9, 9]


@pytest.mark.parametrize(("rows", "grow"), [(NEW, ()), (NEW, ["embed.*"]), (OLD - 1, GROW)])
def test_what_may_not_grow_is_an_error_and_nothing_changes(tmp_path, rows, grow):
    save_trained(tmp_path)
    state = make(rows)
    before = copy.deepcopy(state["model"].state_dict())
    with pytest.raises(optstate.MismatchError, match=r"head\.weight"):
        ost.load(state, tmp_path, grow=grow)
    assert_same_state(state["model"].state_dict(), before)


def test_a_checkpoint_that_fits_loads_as_it_is(tmp_path):
    saved = save_trained(tmp_path)
    state = make(OLD)
    assert ost.load(state, tmp_path, grow=GROW) == ost.LoadReport()
    assert_same_state(whole_state(**state), saved)
