"""What `--to torch` and `--to dcp` write, stock PyTorch resumes from."""

import json
import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from support.cli import inspect, optstate
from support.paths import CORPUS, case_facts, case_names, case_path
from support.ranks import run_ranks
from support.tensors import assert_holds_case, assert_same_bits, read_safetensors

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

CPU_ADAM = "deepspeed-zero2-fp16-offload-dp2"
SGD = "deepspeed-zero1-fp32-sgd-dp3"


@pytest.mark.parametrize("case", case_names())
def test_nothing_is_lost(case, tmp_path):
    optstate("convert", case_path(case), tmp_path / "source.safetensors")
    tensors, values = read_safetensors(tmp_path / "source.safetensors"), inspect(case_path(case))["values"]
    for target in ("torch", "dcp"):
        optstate("convert", case_path(case), tmp_path / target, "--to", target)
        optstate("verify", tmp_path / target)
        optstate("convert", tmp_path / target, tmp_path / f"{target}.safetensors")
        assert_holds_case(tmp_path / f"{target}.safetensors", case)
        assert read_safetensors(tmp_path / f"{target}.safetensors") == tensors
        found = inspect(tmp_path / target)["values"]
        assert [name for name in values if name not in found or str(found[name]) != str(values[name])] == []
        assert all(re.fullmatch(r"optimizer/param_groups/\d+/\w+", name) for name in found.keys() - values.keys())
    torch.load(tmp_path / "torch", weights_only=case != "torch-save-adamw")  # that one holds NumPy values


def answers(case):
    return load_file(CORPUS / case / "expected.safetensors")


def fresh_run(case, optimizer_class, prepare=lambda model: None):
    """An fp32 model with the case's names and shapes, and a stock optimizer with other settings than the case's."""
    groups = case_facts(case)["values"]["param_groups"]
    model = torch.nn.Module()
    for name, tensor in answers(case).items():
        if name.startswith("model/"):
            *path, leaf = name.removeprefix("model/").split(".")
            module = model
            for part in path:
                if not hasattr(module, part):
                    module.add_module(part, torch.nn.Module())
                module = getattr(module, part)
            blank = torch.zeros_like(tensor, dtype=torch.float32 if tensor.is_floating_point() else None)
            if any(".".join([*path, leaf]) in group for group in groups):
                module.register_parameter(leaf, torch.nn.Parameter(blank))
            else:
                module.register_buffer(leaf, blank)
    prepare(model)
    settings = {"momentum": 0.5} if optimizer_class is torch.optim.SGD else {}
    groups = [{"params": [model.get_parameter(name) for name in group]} for group in groups]
    return model, optimizer_class(groups, lr=7.0, **settings)


def assert_resumed(case, model, optimizer):
    def whole(tensor):
        return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor

    expected, values = answers(case), case_facts(case)["values"]
    counts_steps = not isinstance(optimizer, torch.optim.SGD)
    for name, parameter in model.named_parameters():
        prefix = f"optimizer/state/{name}/"
        assert_same_bits(whole(parameter), expected[f"{prefix}master"], name)
        state = dict(optimizer.state[parameter])
        assert not counts_steps or state.pop("step") == values["step"]
        assert {*state, "master"} == {key.removeprefix(prefix) for key in expected if key.startswith(prefix)}
        for key, tensor in state.items():
            assert_same_bits(whole(tensor), expected[prefix + key], prefix + key)
        parameter.grad = torch.ones_like(parameter)
    for field in {"lr", "betas", "eps", "weight_decay", "momentum"} & values.keys():
        assert json.loads(json.dumps([group[field] for group in optimizer.param_groups])) == values[field]
    optimizer.step()
    assert not counts_steps or all(state["step"] == values["step"] + 1 for state in optimizer.state.values())


@pytest.mark.parametrize(("case", "optimizer_class"), [(CPU_ADAM, torch.optim.AdamW), (SGD, torch.optim.SGD)])
def test_load_state_dict_resumes(case, optimizer_class, tmp_path):
    optstate("convert", case_path(case), tmp_path / "state.pt", "--to", "torch", "--weights", "master")
    state = torch.load(tmp_path / "state.pt", weights_only=True)
    model, optimizer = fresh_run(case, optimizer_class)
    assert all(group.keys() >= optimizer.defaults.keys() for group in state["optimizer"]["param_groups"])
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    assert_resumed(case, model, optimizer)


def resume_from_dcp(case, optimizer_class, folder, is_sharded):
    model, optimizer = fresh_run(case, optimizer_class, fully_shard if is_sharded else lambda model: None)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert_resumed(case, model, optimizer)


@pytest.mark.parametrize(
    ("case", "optimizer_class", "ranks"),
    [(CPU_ADAM, torch.optim.AdamW, 1), (CPU_ADAM, torch.optim.AdamW, 3), (SGD, torch.optim.SGD, 2)],
)
def test_dcp_load_resumes_at_any_world_size(case, optimizer_class, ranks, tmp_path):
    optstate("convert", case_path(case), tmp_path / "dcp", "--to", "dcp", "--weights", "master")
    if ranks == 1:
        resume_from_dcp(case, optimizer_class, tmp_path / "dcp", False)
    else:
        run_ranks(ranks, resume_from_dcp, case, optimizer_class, tmp_path / "dcp", True)


SWITCHES = [
    "amsgrad",
    "maximize",
    "foreach",
    "capturable",
    "differentiable",
    "fused",
    "decoupled_weight_decay",
    "dampening",
    "lr_decay",
    "initial_accumulator_value",
]


@pytest.mark.parametrize("name", ["AdamW", "Adam", "SGD", "Adagrad", "RMSprop", "Adamax", "Adadelta", "NAdam"])
def test_groups_get_the_fields_of_their_class(name, tmp_path):
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    optimizer = getattr(torch.optim, name)([weight], **({"momentum": 0.9} if name == "SGD" else {}))
    optimizer.step()
    state = optimizer.state_dict()
    expected = state["param_groups"][0]
    state["param_groups"] = [{key: value for key, value in expected.items() if key not in SWITCHES}]
    torch.save({"optimizer": state}, tmp_path / "bare.pt")
    optstate("convert", tmp_path / "bare.pt", tmp_path / "full.pt", "--to", "torch")
    if name in ("Adam", "AdamW"):
        expected["decoupled_weight_decay"] = None  # nothing in the file tells the two apart
    assert torch.load(tmp_path / "full.pt")["optimizer"]["param_groups"] == [expected]


@pytest.mark.parametrize("target", ["torch", "dcp"])
def test_kept_masters_are_warned_of(target, tmp_path):
    source = case_path(CPU_ADAM)
    assert "--weights master" in optstate("convert", source, tmp_path / "a", "--to", target).stderr
    assert "master" not in optstate("convert", source, tmp_path / "b", "--to", target, "--weights", "master").stderr


def test_settings_that_the_source_lacks_are_asked_for(tmp_path):
    source = case_path("deepspeed-v0.3.4-zero1-dp3")
    assert "torch.optim needs each group's lr" in optstate("convert", source, tmp_path / "a", "--to", "torch").stderr
    assert "lr" not in torch.load(tmp_path / "a")["optimizer"]["param_groups"][0]
    run = optstate("convert", source, tmp_path / "b", "--to", "torch", "--set", "optimizer/param_groups/*/lr=0.5")
    assert "torch.optim needs each group's lr" not in run.stderr
    assert torch.load(tmp_path / "b")["optimizer"]["param_groups"][0]["lr"] == 0.5


def test_dcp_asks_for_names_where_state_is_indexed(tmp_path):
    source, names = case_path("torch-save-adamw"), case_facts("torch-save-adamw")["values"]["param_names"]
    assert "--names" in optstate("convert", source, tmp_path / "indexed", "--to", "dcp").stderr
    (tmp_path / "names.json").write_text(json.dumps(names))
    optstate("convert", source, tmp_path / "named", "--to", "dcp", "--names", tmp_path / "names.json")
    keys = dcp.FileSystemReader(tmp_path / "named").read_metadata().state_dict_metadata
    assert all(f"optimizer.state.{name}.exp_avg" in keys for name in names)
