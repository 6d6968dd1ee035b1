"""ost.load from other frameworks' checkpoints, into live models and optimizers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import optstate
import optstate.torch as ost
from support.cli import optstate as tool
from support.paths import CORPUS, case_facts, case_names, case_path
from support.tensors import assert_same_bits
from support.training import Net, assert_same_state, fresh, trained, whole_state

pytestmark = pytest.mark.filterwarnings("ignore::optstate.CheckpointWarning")


def module_like(tensors, trained_names, dtype=None):
    """A module with an entry of each name and shape."""
    root = nn.Module()
    for name, tensor in tensors.items():
        *path, leaf = name.split(".")
        module = root
        for part in path:
            if part not in module._modules:
                module.add_module(part, nn.Module())
            module = module._modules[part]
        if name in trained_names:
            module.register_parameter(leaf, nn.Parameter(torch.zeros_like(tensor, dtype=dtype)))
        else:
            module.register_buffer(leaf, torch.zeros_like(tensor))
    return root


class Case:
    """A model and an optimizer of the shapes, groups and kind that a corpus case has."""

    def __init__(self, name, package, dtype=None):
        self.expected = load_file(CORPUS / name / "expected.safetensors")
        facts = case_facts(name)
        self.values = facts["values"] | facts.get("not_stored", {}) | facts.get("values_not_in_files", {})
        plan = CORPUS / name / "plan.json"
        self.options = {"plan": plan} if plan.exists() else {}
        with optstate.open(case_path(name), **self.options) as checkpoint:
            groups = [checkpoint[key] for key in checkpoint if key.startswith("optimizer/") and key.endswith("/params")]
        stateful = dict.fromkeys(key.split("/")[2] for key in self.expected if key.startswith("optimizer/state/"))
        groups = (groups or [list(stateful)]) if stateful else []
        self.keys = {self._name(key): str(key) for group in groups for key in group}
        weights = {key[6:]: tensor for key, tensor in self.expected.items() if key.startswith("model/")}
        self.state = {"model": module_like(weights, self.keys, dtype)}
        self.parameters = dict(self.state["model"].named_parameters())
        if groups:
            groups = [{"params": [self.parameters[self._name(key)] for key in group]} for group in groups]
            momentum = any(key.endswith("/momentum_buffer") for key in self.expected)
            betas = tuple(facts.get("not_stored", {}).get("betas", (0.9, 0.999)))
            options = {"momentum": 0.5} if momentum else {"betas": betas, "weight_decay": 0.1}
            kind = "SGD" if momentum else "Adam" if checkpoint.optimizer == "adam" else "AdamW"
            self.state["optimizer"] = getattr(package, kind)(groups, lr=0.123, **options)

    def _name(self, key):
        return self.values["param_names"][key] if isinstance(key, int) else key

    def answer(self, name, field):
        key = self.keys.get(name)
        return self.expected.get(f"optimizer/state/{name}/{field}", self.expected.get(f"optimizer/state/{key}/{field}"))


# Only torchtitan's own modules save a parameter in parts. test_torchtitan_folders.py loads those cases.
UNFUSED = [name for name in case_names() if "wqkv" not in json.dumps(case_facts(name)["values"])]


@pytest.mark.parametrize("package", [torch.optim, ost], ids=["fp32 stock", "ours"])
@pytest.mark.parametrize("name", UNFUSED)
def test_every_case_resumes(name, package):
    stock = package is torch.optim
    case = Case(name, package, torch.float32 if stock else None)
    assert ost.load(case.state, case_path(name), **case.options).missing == []
    found = whole_state(**case.state)
    for key, weight in case.expected.items():
        if key.startswith("model/") and key[6:] in case.parameters:
            master = case.answer(key[6:], "master")
            assert_same_bits(found[key], (weight.float() if master is None else master) if stock else weight, key)
    assert "optimizer" in case.state or not any(key.startswith("optimizer/") for key in case.expected)
    step = case.values.get("optimizer_step", case.values.get("step"))
    for parameter in case.keys:
        for field in ("exp_avg", "exp_avg_sq", "momentum_buffer", "master"):
            answer = case.answer(parameter, field)
            wide = case.parameters[parameter].dtype == torch.float32
            if answer is not None and not (field == "master" and wide):
                assert_same_bits(found[f"optimizer/state/{parameter}/{field}"], answer.float(), parameter)
        if case.answer(parameter, "exp_avg") is not None:
            assert found[f"optimizer/state/{parameter}/step"] == step
    if case.keys:
        for parameter in case.parameters.values():
            parameter.grad = torch.ones_like(parameter)
        case.state["optimizer"].step()


def test_a_zero_checkpoint_gives_groups_and_client_state():
    case = Case("deepspeed-zero2-bf16-dp3", torch.optim, torch.float32)
    state = case.state | {"epoch": 0, "global_steps": 0, "loss_history": []}
    report = ost.load(state, case_path("deepspeed-zero2-bf16-dp3"))
    assert (state["epoch"], state["global_steps"], state["loss_history"]) == (1, 3, [4.75, 4.5])
    groups = state["optimizer"].param_groups
    assert [group["lr"] for group in groups] == case.values["lr"]
    assert [(group["betas"], group["weight_decay"]) for group in groups] == [((0.9, 0.95), 0.1), ((0.9, 0.95), 0.0)]
    assert "trainer/note" in report.unexpected
    assert not any(name.startswith(("trainer/framework", "optimizer")) for name in report.unexpected)


def test_hyperparameters_that_old_files_lack_stay_or_are_set():
    name = "deepspeed-v0.3.3-zero1-dp4"
    case = Case(name, torch.optim, torch.float32)
    with pytest.warns(optstate.CheckpointWarning, match="lacks lr, betas, eps, weight_decay for group 0"):
        ost.load(case.state, case_path(name))
    assert case.state["optimizer"].param_groups[0]["lr"] == 0.123
    ost.load(case.state, case_path(name), set={"optimizer/param_groups/*/lr": 0.5})
    assert case.state["optimizer"].param_groups[0]["lr"] == 0.5


def test_paddles_count_needs_the_right_betas_or_a_setting():
    name = "paddle-pdparams-adamw"
    case = Case(name, torch.optim)
    optimizer = case.state["optimizer"]
    optimizer.param_groups[0]["betas"] = (0.9, 0.999)
    with pytest.raises(optstate.MismatchError, match=r"/step: .*betas.*set=\{'optimizer/state/\*/step': N\}"):
        ost.load(case.state, case_path(name))
    ost.load(case.state, case_path(name), set={"optimizer/state/*/step": 7})
    assert {float(state["step"]) for state in optimizer.state.values()} == {7}


def test_lost_optimizer_state_is_an_error():
    case = Case("neuron-tp2-zero1-incomplete", torch.optim)
    parameter = nn.Parameter(torch.zeros(1))
    with pytest.raises(optstate.MismatchError, match=r"(?s)optimizer.*reader warns.*ZeRO"):
        ost.load(
            {"optimizer": torch.optim.AdamW([parameter])}, case_path("neuron-tp2-zero1-incomplete"), **case.options
        )


def test_indices_bind_by_position_or_by_a_names_file(tmp_path):
    saved = trained()
    torch.save(saved["optimizer"].state_dict(), tmp_path / "optimizer.pt")
    loaded = fresh()
    ost.load(loaded, tmp_path / "optimizer.pt", strict=False)
    assert_same_state(
        whole_state(saved["model"], saved["optimizer"]), whole_state(**loaded) | whole_state(saved["model"])
    )

    model = Net(9)
    regrouped = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    torch.save({"optimizer": saved["optimizer"].state_dict()}, tmp_path / "state.pt")
    with pytest.raises(optstate.MismatchError, match=r"saved groups have \[4, 5\] parameters"):
        ost.load(regrouped, tmp_path / "state.pt", strict=False)
    names = {parameter: name for name, parameter in saved["model"].named_parameters()}
    order = [names[parameter] for group in saved["optimizer"].param_groups for parameter in group["params"]]
    (tmp_path / "names.json").write_text(json.dumps(order))
    ost.load(regrouped, tmp_path / "state.pt", strict=False, names=tmp_path / "names.json")
    assert_same_state(whole_state(**regrouped) | whole_state(saved["model"]), whole_state(**saved))


@pytest.mark.parametrize("format", ["safetensors", "torch", "dcp", "deepspeed"])
def test_a_converted_save_resumes(tmp_path, format):
    saved, loaded = trained(ost.AdamW, torch.bfloat16), fresh(ost.AdamW, torch.bfloat16)
    ost.save(saved | {"trainer": {"epoch": 3, "global_steps": 2}}, tmp_path / "native")
    tool("convert", tmp_path / "native", tmp_path / format, "--to", format)
    state = loaded | {"epoch": 0}
    ost.load(state, tmp_path / format)
    assert_same_state(whole_state(**loaded), whole_state(**saved))
    assert loaded["optimizer"].state_dict()["param_groups"] == saved["optimizer"].state_dict()["param_groups"]
    assert state["epoch"] == 3


def test_a_bare_state_dict_loads_into_the_model(tmp_path):
    saved = Net(1)
    torch.save(nn.DataParallel(saved).state_dict(), tmp_path / "model.pt")
    save_file(saved.state_dict(), tmp_path / "model.safetensors")
    for file in ("model.pt", "model.safetensors"):
        loaded = Net(2)
        assert ost.load({"model": loaded}, tmp_path / file) == ost.LoadReport()
        assert_same_state(whole_state(loaded), whole_state(saved))
