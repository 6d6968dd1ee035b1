"""What a release saved or converted opens, loads and exports with the values of the run that it came from."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import optstate
import optstate.torch as ost
from support.cli import optstate as command
from support.paths import ROOT
from support.released_states import BUILDERS, CONVERTED, ODD_VALUES, build, contents_of, modules_of

SAVES = ROOT / "tests/released/0.1.0/saves"
CASES = [(name, file) for name in BUILDERS if name != "run" for file in ("checkpoint", *CONVERTED)]


def answers_of(name):
    return torch.load(SAVES / name / "answers.pt", weights_only=True)


def assert_equal(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_equal(found[key], expected[key])
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    else:
        assert (type(found), found) == (type(expected), expected)


@pytest.mark.parametrize(("name", "file"), CASES)
def test_it_verifies_and_loads(name, file):
    command("verify", SAVES / name / file)
    state = build(name, seed=1)
    report = ost.load(state, SAVES / name / file)
    assert_equal(contents_of(state), answers_of(name)["contents"])
    assert report.warnings == []


@pytest.mark.parametrize(("name", "file"), CASES)
def test_an_fp32_model_takes_its_own_masters(name, file):
    for key, module in modules_of(build(name, seed=1)).items():
        ost.load({key: module.float()}, SAVES / name / file)
        assert_equal(module.state_dict(), {n: weight.float() for n, weight in answers_of(name)["best"][key].items()})


@pytest.mark.parametrize(("name", "file"), CASES)
def test_each_model_exports_its_own_masters(name, file, tmp_path):
    best = answers_of(name)["best"]
    command("convert", SAVES / name / file, tmp_path / "all.safetensors", "--weights", "master")
    whole = load_file(tmp_path / "all.safetensors")
    for key, expected in best.items():
        assert_equal({weight: whole[f"{key}/{weight}"] for weight in expected}, expected)
        choice = [] if key == "model" else ["--model", key]
        command("convert", SAVES / name / file, tmp_path / key, "--to", "hf", *choice)
        assert_equal(load_file(tmp_path / key / "model.safetensors"), expected)


def test_a_managers_run_goes_on(tmp_path):
    run = shutil.copytree(SAVES / "run/checkpoint", tmp_path / "run")
    assert command("latest", run).stdout == f"{run}/step-00000006\n"
    state, answers = build("run", seed=1), answers_of("run")
    with ost.CheckpointManager(run, keep=2) as manager:
        assert manager.resume(state) == 6
        assert_equal(contents_of(state), answers["contents"])
        assert_equal(torch.rand(3), answers["next_random"])
        manager.save(state, 8)
    assert sorted(step.name for step in run.glob("step-*")) == ["step-00000006", "step-00000008"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_save_through_dcp_loads():
    tensors = {"weight": torch.zeros(2, 3), "empty": torch.ones(0, 2), "flag": torch.tensor(False)}
    state = {"model": tensors, "values": dict.fromkeys(ODD_VALUES, 0)}
    dcp.load(state, storage_reader=ost.StorageReader(SAVES / "storage-writer"))
    assert_equal(state["values"], ODD_VALUES)
    assert_equal(
        tensors, {"weight": torch.arange(6.0).view(2, 3), "empty": torch.ones(0, 2), "flag": torch.tensor(True)}
    )
    with optstate.open(SAVES / "storage-writer") as saved:
        assert saved["values/huge"] == ODD_VALUES["huge"]
        assert any(name.startswith("object") for name in saved)
