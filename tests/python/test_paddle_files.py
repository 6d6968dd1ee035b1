"""PaddlePaddle's checkpoints, without Paddle. tests/frameworks/test_paddle.py has it as the judge."""

import pickle
import shutil

import numpy as np
import pytest
import torch

from support.cli import inspect, optstate
from support.paths import case_facts, case_names, case_path
from support.tensors import assert_holds_case
from support.whole import assert_same_tensors, plan_option, whole_tensors

CASES = case_names("paddle-*")
SAVED = "paddle-pdparams-adamw"


def set_betas(betas):
    return ("--set", f"optimizer/param_groups/*/betas={list(betas)}")


def steps_of(path, *arguments):
    return {tensor.item() for name, tensor in whole_tensors(path, *arguments).items() if name.endswith("/step")}


@pytest.mark.parametrize("case", CASES)
def test_corpus_case(case, tmp_path):
    optstate("convert", case_path(case), tmp_path / "out.safetensors")
    assert_holds_case(tmp_path / "out.safetensors", case)
    optstate("verify", case_path(case))


@pytest.mark.parametrize("case", CASES)
def test_the_step_follows_from_the_betas(case):
    facts = case_facts(case)["not_stored"]
    assert steps_of(case_path(case)) == set()
    assert any("betas" in warning for warning in inspect(case_path(case))["warnings"])
    assert steps_of(case_path(case), *set_betas(facts["betas"])) == {facts["step"]}


def test_other_betas_are_refused_unless_the_step_is_given():
    assert "other betas" in optstate("inspect", case_path(SAVED), *set_betas([0.9, 0.95]), status=2).stderr
    assert steps_of(case_path(SAVED), *set_betas([0.9, 0.95]), "--set", "*/step=11") == {11}


def test_underflowed_powers_give_no_step(tmp_path):
    tiny = np.array([1e-44], np.float32)
    state = {"p.w_0_beta1_pow_acc_0": tiny, "p.w_0_beta2_pow_acc_0": tiny}
    (tmp_path / "a.pdopt").write_bytes(pickle.dumps(state))
    found = inspect(tmp_path / "a.pdopt", *set_betas([0.9, 0.95]))
    assert sorted(found["tensors"]) == [f"optimizer/state/p.w_0/beta{n}_pow_acc" for n in (1, 2)]
    assert any("underflowed" in warning for warning in found["warnings"])


@pytest.mark.parametrize("name", ["run.pdparams", "run.pdopt"])
def test_either_file_brings_the_other(name):
    optstate("diff", case_path(SAVED), case_path(SAVED) / name)
    assert inspect(case_path(SAVED) / name)["values"]["trainer/lr_scheduler/last_epoch"] == 5


def test_a_lone_optimizer_file_keeps_generated_names(tmp_path):
    shutil.copy(case_path(SAVED) / "run.pdopt", tmp_path)
    found = inspect(tmp_path)
    assert "optimizer/state/linear_0.w_0/exp_avg" in found["tensors"]
    assert any("generated names" in warning for warning in found["warnings"])
    renamed = inspect(tmp_path, *plan_option(tmp_path, rename={"linear_0.w_0": "up.weight"}))
    assert "optimizer/state/up.weight/exp_avg" in renamed["tensors"]


def test_several_saves_in_one_folder_are_not_mixed(tmp_path):
    for name in ("a.pdparams", "b.pdparams"):
        shutil.copy(case_path(SAVED) / "run.pdparams", tmp_path / name)
    assert "several" in optstate("inspect", tmp_path, status=2).stderr


@pytest.mark.parametrize("protocol", [2, 5])
def test_arrays_in_slices(protocol, tmp_path):
    whole = np.arange(12, dtype=np.float32)
    record = {"w": {"OriginShape": (3, 4), "slices": ["w@@.0", "w@@.1"]}}
    state = {"w@@.0": whole[:7], "w@@.1": whole[7:], "UnpackBigParamInfor@@": record}
    (tmp_path / "a.pdparams").write_bytes(pickle.dumps(state, protocol))
    assert_same_tensors(whole_tensors(tmp_path), {"model/w": torch.arange(12.0).reshape(3, 4)})


@pytest.mark.parametrize("case", CASES)
def test_round_trip(case, tmp_path):
    optstate("convert", case_path(case), tmp_path / "out", "--to", "paddle", "--max-shard-size", 1000)
    assert len(list((tmp_path / "out").glob("*.distcp"))) > 2
    assert_same_tensors(whole_tensors(tmp_path / "out"), whole_tensors(case_path(case)))


def test_computed_powers_equal_paddles(tmp_path):
    betas = set_betas(case_facts(SAVED)["not_stored"]["betas"])
    optstate("convert", case_path(SAVED), tmp_path / "out", "--to", "paddle", *betas, "--exclude", "*_pow_acc")
    assert_same_tensors(whole_tensors(tmp_path / "out", "--exclude", "*/step"), whole_tensors(case_path(SAVED)))


def test_what_paddle_needs_or_cannot_hold_is_said(tmp_path):
    source = case_path("neuron-tp2-pp1-xser")
    command = ("convert", source, tmp_path / "out", "--to", "paddle")
    assert "--set 'optimizer/param_groups/*/betas" in optstate(*command, "--exclude", "*/betas", status=2).stderr
    assert "optimizer/param_groups/0/lr" in optstate(*command).stderr
    optstate("diff", source, tmp_path / "out", "--exclude", "*_acc")
    (tmp_path / "out" / "optstate_remainder.pt").unlink()
    assert_same_tensors(
        whole_tensors(tmp_path / "out", *set_betas([0.9, 0.999]), "--exclude", "*_acc"), whole_tensors(source)
    )


@pytest.mark.parametrize("lost", ["0.metadata", "1_0.distcp"])
def test_a_lost_file_is_named(lost, tmp_path):
    source = shutil.copytree(case_path("paddle-tp2"), tmp_path / "copy")
    (source / lost).unlink()
    assert lost in optstate("inspect", source, status=2).stderr
    optstate("verify", source, status=1)


def test_data_that_does_not_fit_the_metadata_is_refused(tmp_path):
    source = shutil.copytree(case_path("paddle-tp2"), tmp_path / "copy")
    arrays = pickle.loads((source / "1_0.distcp").read_bytes())
    arrays["model.embed.weight"] = arrays["model.embed.weight"][1:]
    (source / "1_0.distcp").write_bytes(pickle.dumps(arrays))
    assert "1_0.distcp: model.embed.weight" in optstate("inspect", source, status=2).stderr


def test_no_file_outside_the_folder_is_read(tmp_path):
    source = shutil.copytree(case_path("paddle-tp2"), tmp_path / "copy")
    (source / "1_0.distcp").rename(tmp_path / "outside")
    (source / "0.metadata").write_bytes((source / "0.metadata").read_bytes().replace(b"1_0.distcp", b"../outside"))
    assert "../outside" in optstate("inspect", source, status=2).stderr
