"""ost.save and ost.load in one process: modules, values, Stateful objects and refusals."""

import collections
import math
import pathlib
import random

import numpy as np
import pytest
import torch
from torch import nn

import optstate
import optstate.torch as ost
from support.tensors import assert_same_bits
from support.training import Net, assert_same_state, flip_a_bit, fresh, train, trained, whole_state


def test_values_keep_their_types(tmp_path):
    values = {
        "none": None,
        "flag": True,
        "numbers": [2**63 - 1, -(2**63), 2**63, -(2**200), -0.0, math.inf],
        "text": "a/b\\c \u00e9 \ud800",
        "a/b": {1: b"\0\xff", "pair": (1, (2.5, [])), "empty": {}},
        "set": {"x", "y"},
        "python rng": random.getstate(),
    }
    ost.save({**values, "nan": math.nan, "scalar": np.float32(0.5)}, tmp_path)
    state = dict.fromkeys([*values, "nan", "scalar"])
    assert ost.load(state, tmp_path) == ost.LoadReport()
    assert math.isnan(state.pop("nan"))
    assert state.pop("scalar") == 0.5
    assert state == values
    assert repr(state["numbers"]) == repr(values["numbers"])


def test_tensors_of_every_form_load_in_place(tmp_path):
    base = torch.randn(6, 5, 4, 3)
    tensors = {
        "transposed": base.transpose(0, 2),
        "strided": base[1::2, :, 1],
        "expanded": base[0, 0, 0].expand(4, 3),
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
        "scalar": torch.tensor(7),
        "empty": torch.empty(0, 3),
        **{str(dtype): base.abs().to(dtype) for dtype in (torch.bfloat16, torch.bool, torch.float8_e4m3fn)},
    }
    ost.save({"t": tensors, "array": np.arange(6).reshape(2, 3).T, "list": [base, 3]}, tmp_path)
    into = {name: torch.zeros(tensor.shape, dtype=tensor.dtype) for name, tensor in tensors.items()}
    array, channels_last = np.zeros((3, 2), np.int64), torch.zeros_like(base, memory_format=torch.channels_last)
    state = {"t": dict(into), "array": array, "list": [channels_last, 0]}
    ost.load(state, tmp_path)
    for name, tensor in tensors.items():
        assert_same_bits(into[name], tensor.resolve_conj(), name)
    assert array.tolist() == [[0, 3], [1, 4], [2, 5]]
    assert torch.equal(channels_last, base)
    assert state["list"][1] == 3


def test_placeholders_take_whole_branches(tmp_path):
    ost.save({"rng": np.random.RandomState(5).get_state(), "extra": {"t": torch.ones(2), "n": 1}}, tmp_path)
    state = {"rng": None, "extra": {}}
    ost.load(state, tmp_path)
    restored = np.random.RandomState()
    restored.set_state(state["rng"])
    assert restored.rand() == np.random.RandomState(5).rand()
    assert (state["extra"]["t"].tolist(), state["extra"]["n"]) == ([1, 1], 1)


def test_schedulers_scalers_and_generators_resume(tmp_path):
    def make(state):
        schedulers = torch.optim.lr_scheduler
        parts = [schedulers.LinearLR(state["optimizer"]), schedulers.MultiStepLR(state["optimizer"], [2, 3])]
        state["scheduler"] = schedulers.SequentialLR(state["optimizer"], parts, [2])
        return state | {"scaler": torch.amp.GradScaler("cpu"), "generator": torch.Generator()}

    def rates(state, steps):
        for _ in range(steps):
            train(state["model"], state["optimizer"], 1)
            state["scheduler"].step()
            yield state["optimizer"].param_groups[0]["lr"], torch.rand((), generator=state["generator"]).item()

    saved, loaded = make(trained()), make(fresh())
    saved["scaler"] = torch.amp.GradScaler("cpu", init_scale=8.0)
    list(rates(saved, 3))
    ost.save(saved, tmp_path)
    assert ost.load(loaded, tmp_path) == ost.LoadReport()
    assert list(rates(loaded, 4)) == list(rates(saved, 4))
    assert isinstance(loaded["scheduler"]._schedulers[1].milestones, collections.Counter)
    assert loaded["scaler"].get_scale() == 8.0


class Tied(nn.Module):
    def __init__(self, note):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 3), nn.Linear(3, 5)
        self.head.weight = self.embed.weight
        self.head.bias.requires_grad_(False)
        self.module = nn.BatchNorm1d(3)
        self.note = note

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


def test_names_roles_ties_and_extra_state(tmp_path):
    saved, loaded = Tied("saved"), Tied("fresh")
    ost.save({"model": nn.DataParallel(torch.compile(saved, backend="eager"))}, tmp_path)
    with optstate.open(tmp_path) as checkpoint:
        assert checkpoint["model/head.weight"].attributes == {"role": "parameter", "alias_of": "model/embed.weight"}
        assert checkpoint["model/head.bias"].attributes == {"role": "frozen"}
        assert checkpoint["model/module.running_var"].attributes == {"role": "buffer"}
    assert ost.load(loaded, tmp_path) == ost.LoadReport()
    assert loaded.note == "saved"
    assert loaded.head.weight is loaded.embed.weight
    assert torch.equal(loaded.head.weight, saved.embed.weight)


def test_a_misfit_lists_every_name_and_overwrites_nothing(tmp_path):
    saved = trained()
    ost.save(saved | {"epoch": 3, "unasked": 1}, tmp_path)
    model = Net(seed=5, hidden=13)
    model.extra = nn.Parameter(torch.zeros(2))
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.5), "epoch": 0, "best": 1.0}
    before = whole_state(**state)
    with pytest.raises(optstate.MismatchError) as caught:
        ost.load(state, tmp_path)
    wanted = ["best", "model/extra", "model/up.weight", "optimizer/state/extra", "optimizer/state/up.bias/exp_avg"]
    assert [name for name in wanted if f"\n  {name}: " not in str(caught.value)] == []
    assert "saved with shape [18, 7], wanted with [13, 7]" in str(caught.value)
    assert_same_state(whole_state(**state), before)
    assert (state["epoch"], state["optimizer"].param_groups[0]["lr"]) == (0, 0.5)

    with pytest.warns(optstate.CheckpointWarning, match="differ in weight_decay"):
        report = ost.load(state, tmp_path, strict=False)
    assert set(wanted) <= set(report.missing)
    assert report.unexpected == ["unasked"]
    assert (state["epoch"], state["best"]) == (3, 1.0)
    assert torch.equal(model.embed.weight, saved["model"].embed.weight)
    assert torch.equal(model.up.weight, before["model/up.weight"])
    assert model.up.weight not in state["optimizer"].state


def test_narrowing_warns_and_floats_do_not_become_integers(tmp_path):
    ost.save({"t": torch.tensor([1.001])}, tmp_path)
    with pytest.warns(optstate.CheckpointWarning, match="t: narrowed from float32 to bfloat16"):
        ost.load({"t": torch.zeros(1, dtype=torch.bfloat16)}, tmp_path)
    with pytest.raises(optstate.MismatchError, match="saved as float32, wanted as int64"):
        ost.load({"t": torch.zeros(1, dtype=torch.int64)}, tmp_path)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (pathlib.PurePosixPath("x"), r"bad/item is a pathlib\S*PurePosixPath"),
        (torch.empty(2, device="meta"), "bad/item is on the meta device"),
        (torch.eye(2).to_sparse(), "bad/item is sparse"),
        ({1: 1, "1": 2}, "bad/item/1"),
    ],
)
def test_what_cannot_be_saved_is_named_and_the_old_save_stays(tmp_path, item, message):
    ost.save({"n": 1}, tmp_path)
    files = sorted(tmp_path.iterdir())
    with pytest.raises(optstate.Error, match=message):
        ost.save({"n": 2, "t": torch.ones(3), "bad": {"item": item}}, tmp_path)
    assert optstate.open(tmp_path)["n"] == 1
    assert sorted(tmp_path.iterdir()) == files


def test_a_flipped_bit_names_its_file(tmp_path):
    ost.save(trained(), tmp_path)
    shard = flip_a_bit(tmp_path)
    with pytest.raises(optstate.CorruptError, match=shard.name):
        ost.load(fresh(), tmp_path)


def test_a_lone_shard_is_not_taken_for_the_whole(tmp_path):
    with pytest.raises(optstate.Error, match="half"):
        ost.save({"half": ost.mark_shard(torch.ones(2, 3), (4, 3), (2, 0))}, tmp_path)
    with pytest.raises(optstate.ArgumentError, match="does not lie in"):
        ost.mark_shard(torch.ones(2, 3), (4, 3), (3, 0))
