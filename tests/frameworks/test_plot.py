"""optstate plot: its numbers are PyTorch's, and it names the layer that blew up first."""

import math
import os
import shutil
import subprocess
import sys

import pytest
import torch
from torch import nn

import optstate.torch as ost
from optstate import _native, _plot
from support.cli import optstate
from support.paths import ROOT
from support.runs import manage
from support.tiers import flip
from support.training import whole_state

STEPS = range(10, 90, 10)


@pytest.fixture(scope="module", params=["adamw", "masters"])
def run(request, tmp_path_factory):
    """Layer 10 gets a hundred times its gradients before step 60, and all others before step 70."""
    torch.manual_seed(0)
    folder, expected = tmp_path_factory.mktemp("run$1$"), {}
    kind, dtype = (ost.AdamW, torch.bfloat16) if request.param == "masters" else (torch.optim.AdamW, torch.float32)
    model = nn.ModuleDict({"layers": nn.Sequential(*(nn.Linear(16, 16) for _ in range(12)))}).to(dtype)
    state, manager = {"model": model, "optimizer": kind(model.parameters(), betas=(0.9, 0.5))}, manage(folder)
    for step in range(1, STEPS[-1] + 1):
        for name, parameter in model.named_parameters():
            parameter.grad = torch.randn_like(parameter) * (100 if step > (55 if ".10." in name else 65) else 1)
        state["optimizer"].step()
        if step in STEPS:
            manager.save(state, step, metrics={"loss": 1 / step, r"$\frac{": math.nan}).result()
            expected[step] = whole_state(**state)
    return folder, expected


def test_the_numbers_are_pytorchs(run, tmp_path, monkeypatch):
    (folder, expected), found = run, {}
    monkeypatch.setattr(_plot.Picture, "add_step", lambda _, listed, weights: found.update({listed["step"]: weights}))
    monkeypatch.setattr(_plot.Picture, "finish", lambda _: None)
    assert (
        _native.run_command((b"optstate", b"plot", bytes(folder), bytes(tmp_path / "x.png"), b"--include=*.3.*")) == 0
    )

    def weight(step, name):
        return expected[step].get(f"optimizer/state/{name}/master", expected[step][f"model/{name}"]).double()

    assert {step: sorted(weights) for step, weights in found.items()} == {
        step: ["layers.3.bias", "layers.3.weight"] for step in STEPS
    }
    for step, weights in found.items():
        for name, numbers in weights.items():
            moved = (weight(step, name) - weight(step - 10, name)).norm().item() if step > 10 else None
            moment = expected[step][f"optimizer/state/{name}/exp_avg_sq"].double().mean().item()
            assert numbers["norm"] == pytest.approx(weight(step, name).norm().item())
            assert numbers["update"] == (moved and pytest.approx(moved))
            assert numbers["second_moment"] == pytest.approx(moment)


@pytest.mark.parametrize(("ending", "start"), [("png", b"\x89PNG"), ("svg", b"<?xml")])
def test_the_layer_that_blew_up_first_is_named(run, tmp_path, ending, start):
    said = optstate("plot", run[0], tmp_path / f"run.{ending}")
    assert "layers.10 jumped first, at step 60: the second moment" in said.stdout
    assert said.stderr == ""
    assert (tmp_path / f"run.{ending}").read_bytes().startswith(start)


def test_a_damaged_step_is_left_out_and_other_trainers_steps_are_read(run, tmp_path):
    for step in 10, 20:
        optstate("convert", run[0] / f"step-{step:08}", tmp_path / f"checkpoint-{step}", "--to", "hf")
    shutil.copytree(run[0] / "step-00000030", tmp_path / "checkpoint-30")
    for shard in tmp_path.glob("checkpoint-30/*.safetensors"):
        for offset in range(8192, shard.stat().st_size, 64):
            flip(shard, offset)
    said = optstate("plot", tmp_path, tmp_path / "run.png")
    assert "step 30 is left out" in said.stderr and "no layer jumped" in said.stdout


def test_a_longer_wait_between_two_steps_is_no_jump(tmp_path):
    model, manager = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), manage(tmp_path)
    for step in 1, 2, 3, 50, 51:
        nn.init.constant_(model[0].weight, 100 + step)
        manager.save({"model": model}, step).result()
    assert "no layer jumped" in optstate("plot", tmp_path, tmp_path / "run.png").stdout


def test_the_manuals_example_finds_its_planted_fault(tmp_path):
    example = [sys.executable, ROOT / "examples/diverge.py", tmp_path]
    subprocess.run(example, check=True, env=os.environ | {"OMP_NUM_THREADS": "1", "OPTSTATE_THREADS": "1"})
    assert "layers.5 jumped first" in optstate("plot", tmp_path, tmp_path / "run.png").stdout


def test_mistakes_are_named(run, tmp_path):
    assert "no whole step" in optstate("plot", tmp_path, tmp_path / "x.png", status=2).stderr
    assert ".png" in optstate("plot", run[0], tmp_path / "x.manifest", status=2).stderr
    assert "matches no weight" in optstate("plot", run[0], tmp_path / "x.png", "--include", "q", status=2).stderr
    assert not list(tmp_path.iterdir())
