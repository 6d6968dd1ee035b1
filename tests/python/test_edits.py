"""--exclude, --include, --set and plans leave a state that PyTorch resumes from."""

import itertools
import json

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.optim import lr_scheduler

import optstate.torch as ost
from support.cli import inspect, optstate
from support.paths import case_path
from support.training import assert_same_state, trained, whole_state


def edited(source, tmp_path, *flags):
    optstate("convert", source, tmp_path / "edited.pt", "--force", *flags)
    return torch.load(tmp_path / "edited.pt")


def refusal(source, tmp_path, *flags):
    return optstate("convert", source, tmp_path / "refused", *flags, status=2).stderr


def layers(*widths):
    return nn.Sequential(*(nn.Linear(a, b) for a, b in itertools.pairwise(widths)))


def stepped(model, parameters):
    optimizer = torch.optim.AdamW(parameters)
    model(torch.ones(model[0].in_features)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


@pytest.mark.parametrize("saver", ["ost.save", "torch.save", "param_names"])
@pytest.mark.parametrize(
    "flags", [["--exclude", "net/1.*"], ["--include=net/0.*", "--include=net/2.*", "--include=opt"]]
)
def test_a_weight_that_is_left_out_leaves_its_optimizer(saver, flags, tmp_path):
    model = layers(2, 3, 4, 5)
    optimizer = stepped(model, model.named_parameters() if saver == "param_names" else model.parameters())
    if saver == "ost.save":
        ost.save({"net": model, "opt": optimizer}, tmp_path / "in")
    else:
        torch.save({"net": model.state_dict(), "opt": optimizer.state_dict()}, tmp_path / "in")
    state = edited(tmp_path / "in", tmp_path, *flags)
    smaller = nn.ModuleDict({"0": nn.Linear(2, 3), "2": nn.Linear(4, 5)})
    resumed = torch.optim.AdamW(smaller.parameters())
    smaller.load_state_dict(state["net"])
    resumed.load_state_dict(state["opt"])
    expected = {name: t for name, t in whole_state(model, optimizer).items() if "/1." not in name}
    assert_same_state(whole_state(smaller, resumed), expected)
    assert len(resumed.param_groups[0].get("param_names", "1234")) == 4


def test_indices_that_nothing_names_are_mended_only_by_the_user(tmp_path):
    model = layers(3, 3, 3)
    torch.save(
        {"model": model.state_dict(), "optimizer": stepped(model, model.parameters()).state_dict()}, tmp_path / "in"
    )
    flags = ["--exclude", "model/0.*"]
    assert "--names" in refusal(tmp_path / "in", tmp_path, *flags)
    optstate("convert", tmp_path / "in", tmp_path / "weights", "--to", "hf", *flags)
    by_index = edited(
        tmp_path / "in", tmp_path, *flags, "--exclude", "optimizer/state/0", "--exclude", "optimizer/state/1"
    )
    assert by_index["optimizer"]["param_groups"][0]["params"] == [2, 3]
    by_name = edited(tmp_path / "in", tmp_path, *flags, "--names", "model-order")
    assert by_name["optimizer"]["param_groups"][0]["params"] == ["1.weight", "1.bias"]


def test_a_flattened_optimizer_is_mended_in_its_own_form(tmp_path):
    model = layers(2, 3, 4)
    flat = StateDictOptions(flatten_optimizer_state_dict=True)
    weights, moments = get_state_dict(model, stepped(model, model.parameters()), options=flat)
    torch.save({**weights, "optimizer": moments}, tmp_path / "in")
    assert set(edited(tmp_path / "in", tmp_path, "--exclude", "1.*")["optimizer"]) == {
        k for k in moments if ".1." not in k
    }


def test_state_or_a_model_alone_can_be_left_out(tmp_path):
    state = trained()
    ost.save(state, tmp_path / "in")
    reset = edited(tmp_path / "in", tmp_path, "--exclude", "optimizer/state")["optimizer"]
    state["optimizer"].load_state_dict(reset)
    assert not state["optimizer"].state
    assert len(edited(tmp_path / "in", tmp_path, "--exclude", "model")["optimizer"]["state"]) == 9
    one_group = edited(tmp_path / "in", tmp_path, "--exclude", "optimizer/param_groups/0")["optimizer"]
    assert [group["params"] for group in one_group["param_groups"]] == [list(one_group["state"])]


def test_a_tied_weight_keeps_its_state_under_the_name_that_is_left(tmp_path):
    model = layers(3, 3, 3, 3)
    model[1].weight = model[2].weight = model[0].weight
    optimizer = stepped(model, model.parameters())
    ost.save({"model": model, "optimizer": optimizer}, tmp_path / "in")
    state = edited(tmp_path / "in", tmp_path, "--exclude", "model/0.*")
    assert state["optimizer"]["param_groups"][0]["params"] == ["1.weight", "1.bias", "2.bias"]
    assert torch.equal(state["optimizer"]["state"]["1.weight"]["exp_avg"], optimizer.state[model[0].weight]["exp_avg"])
    assert state["model"]["1.weight"].data_ptr() == state["model"]["2.weight"].data_ptr()


def test_one_of_an_optimizers_modules_can_be_left_out_or_renamed(tmp_path):
    model = layers(2, 3, 4)
    optimizer = stepped(model, model.parameters())
    ost.save({"model": model[0], "head": model[1], "optimizer": optimizer}, tmp_path / "in")
    assert "--exclude 'head'" in refusal(tmp_path / "in", tmp_path, "--to", "deepspeed")
    (tmp_path / "plan.json").write_text(json.dumps({"rename": {"weight": "w"}, "transpose": ["weight"]}))
    optstate("convert", tmp_path / "in", tmp_path / "turned", "--plan", tmp_path / "plan.json")
    optstate("convert", tmp_path / "turned", tmp_path / "zero", "--to", "deepspeed", "--exclude", "head")
    found = inspect(tmp_path / "zero")
    assert found["values"]["optimizer/param_groups/0/params"] == ["w", "bias"]
    assert found["tensors"]["optimizer/state/w/exp_avg"]["shape"] == [2, 3]


SCHEDULERS = {
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (step + 1)),
    "step": lambda o: lr_scheduler.StepLR(o, 2, 0.5),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 4, eta_min=1e-3),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=20),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 3),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1, total_iters=4), lr_scheduler.CosineAnnealingLR(o, 9, eta_min=1e-3)], [4]
    ),
}


def scheduled(name, lr=0.1):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.AdamW([{"params": [model.weight]}, {"params": [model.bias]}], lr)
    return {"model": model, "optimizer": optimizer, "scheduler": SCHEDULERS[name](optimizer)}


def rates(state, steps):
    seen = []
    for _ in range(steps):
        seen.append([float(group["lr"]) for group in state["optimizer"].param_groups])
        state["optimizer"].step()
        state["scheduler"].step()
    return torch.tensor(seen, dtype=torch.float64)


def resumed_rates(name, saved, steps):
    state = scheduled(name)
    for key in ("optimizer", "scheduler"):
        state[key].load_state_dict(saved[key])
    return rates(state, steps)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_new_learning_rate_scales_the_rest_of_its_schedule(name, tmp_path):
    state = scheduled(name)
    rates(state, 2)
    torch.save({key: item.state_dict() for key, item in state.items()}, tmp_path / "in.pt")
    planned = rates(state, 8)
    found = resumed_rates(name, edited(tmp_path / "in.pt", tmp_path, "--set", "optimizer/param_groups/*/lr=1e-4"), 8)
    torch.testing.assert_close(found, planned * 1e-4 / planned[0], rtol=1e-9, atol=0)


def test_one_groups_rate_or_the_full_rate_can_be_set(tmp_path):
    state = scheduled("lambda", torch.tensor(0.1))
    rates(state, 1)
    torch.save({key: item.state_dict() for key, item in state.items()}, tmp_path / "in.pt")
    planned = rates(state, 3)
    for setting, factors in (("1/lr=0.5", [1, 10]), ("*/initial_lr=0.2", [2, 2])):
        found = resumed_rates(
            "lambda", edited(tmp_path / "in.pt", tmp_path, f"--set=optimizer/param_groups/{setting}"), 3
        )
        torch.testing.assert_close(found, planned * torch.tensor(factors), rtol=1e-6, atol=0)


def test_a_rate_of_zero_says_nothing_of_the_schedule(tmp_path):
    state = scheduled("lambda")
    state["scheduler"] = lr_scheduler.LambdaLR(state["optimizer"], lambda step: step / 10)
    ost.save(state, tmp_path / "in")
    assert "initial_lr" in refusal(tmp_path / "in", tmp_path, "--set", "optimizer/param_groups/*/lr=1e-4")
    saved = edited(tmp_path / "in", tmp_path, "--set", "optimizer/param_groups/*/initial_lr=0.4")
    assert saved["scheduler"]["base_lrs"] == [0.4, 0.4]


def test_only_the_scheduler_of_that_optimizer_follows(tmp_path):
    state = {"g": scheduled("lambda"), "d": scheduled("lambda")}
    setting = ["--set", "d/optimizer/param_groups/*/lr=0.2"]
    ost.save(state, tmp_path / "in")
    saved = edited(tmp_path / "in", tmp_path, *setting)
    assert [saved[key]["scheduler"]["base_lrs"] for key in "gd"] == [[0.1, 0.1], [0.2, 0.2]]
    torch.save(
        {key: {k: item.state_dict() for k, item in part.items()} for key, part in state.items()}, tmp_path / "in.pt"
    )
    assert "which optimizer the scheduler g/scheduler" in refusal(tmp_path / "in.pt", tmp_path, *setting)


def test_a_rate_that_deepspeeds_scheduler_would_undo_is_refused(tmp_path):
    source, setting = case_path("deepspeed-zero2-bf16-dp3"), ["--set", "optimizer/param_groups/*/lr=1e-4"]
    assert "warmup_max_lr" in refusal(source, tmp_path, "--to", "deepspeed", *setting)
    optstate("convert", source, tmp_path / "native", *setting)
    assert "warmup_max_lr" in refusal(tmp_path / "native", tmp_path, "--to", "deepspeed")
    optstate("convert", source, tmp_path / "zero", "--to", "deepspeed", *setting, "--exclude", "trainer/lr_scheduler")
    assert inspect(tmp_path / "zero")["values"]["optimizer/param_groups/1/lr"] == 1e-4
