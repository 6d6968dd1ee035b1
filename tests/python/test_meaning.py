"""Models and optimizers are found under any key, by a save's record or by evidence, and never by a guess."""

import copy
import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import optstate as library
import optstate.torch as ost
from support.cli import inspect, optstate
from support.paths import ROOT
from support.tensors import read_safetensors
from support.training import Net, assert_same_state, train, trained, whole_state

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def exported(source, folder, *flags):
    optstate("convert", source, folder, "--to", "hf", "--force", *flags)
    return load_file(folder / "model.safetensors")


def tensors_of(path, tmp_path):
    optstate("convert", path, tmp_path / "whole.safetensors", "--force")
    return load_file(tmp_path / "whole.safetensors")


def refusal(source, tmp_path, *flags):
    return optstate("convert", source, tmp_path / "refused", *flags, status=2).stderr


@pytest.fixture(scope="module")
def run():
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer)
    optimizer.zero_grad()
    return model, optimizer


TORCH_TREES = {
    "lightning": lambda weights, optimizer: {
        "state_dict": weights,
        "optimizer_states": [optimizer],
        "callbacks": {"best": {"score": torch.tensor(0.5)}},
    },
    "tutorial": lambda weights, optimizer: {
        "model_state_dict": weights,
        "optimizer_state_dict": optimizer,
        "loss": torch.tensor(1.0),
        "rng": torch.get_rng_state(),
    },
    "model is a name": lambda weights, optimizer: {"model": "resnet50", "net": weights, "opt": optimizer},
    "nested": lambda weights, optimizer: {"state": {"model": {"module": weights}, "optimizers": {"AdamW": optimizer}}},
    "list": lambda weights, optimizer: [weights, optimizer, 3],
    "top level": lambda weights, optimizer: {**weights, "optim": optimizer, "epoch": 2},
}


@pytest.mark.parametrize("tree", TORCH_TREES)
def test_a_torch_file_converts_whatever_its_keys(tree, run, tmp_path):
    model, optimizer = run
    torch.save(TORCH_TREES[tree](model.state_dict(), optimizer.state_dict()), tmp_path / "in.pt")
    assert_same_state(exported(tmp_path / "in.pt", tmp_path / "hf"), dict(model.state_dict()))
    optstate("convert", tmp_path / "in.pt", tmp_path / "zero", "--to", "deepspeed", "--dp", 2)
    found = tensors_of(tmp_path / "zero", tmp_path)
    expected = whole_state(model, optimizer)
    assert_same_state({name: found[name] for name in expected}, expected)


@pytest.mark.parametrize("case", ["dcp-app-key-dp2", "dcp-flat-optimizer-dp2"])
def test_the_dcp_recipes_convert(case, tmp_path):
    folder = ROOT / "tests" / "inputs" / case
    expected = read_safetensors(folder / "expected.safetensors")
    exported(folder / "checkpoint", tmp_path / "hf")
    weights = {name.removeprefix("model/"): tensor for name, tensor in expected.items() if name.startswith("model/")}
    assert read_safetensors(tmp_path / "hf" / "model.safetensors") == weights
    optstate("convert", folder / "checkpoint", tmp_path / "zero", "--to", "deepspeed", "--dp", 3)
    tensors_of(tmp_path / "zero", tmp_path)
    found = read_safetensors(tmp_path / "whole.safetensors")
    assert {name: found.get(name) for name in expected} == expected


def test_a_container_keeps_its_names_unless_a_branch_is_chosen(tmp_path):
    state = trained()
    flat = StateDictOptions(flatten_optimizer_state_dict=True)
    weights, moments = get_state_dict(state["model"], state["optimizer"], options=flat)
    dcp.save({"app": {"net": weights, "optim": moments}}, checkpoint_id=tmp_path / "in")
    optstate("convert", tmp_path / "in", tmp_path / "same", "--dtype", "bf16")
    kept = inspect(tmp_path / "same")["tensors"]
    assert (kept["app/net/up.weight"]["dtype"], kept["app/optim/state.up.weight.exp_avg"]["dtype"]) == ("BF16", "F32")
    chosen = inspect(tmp_path / "in", "--model", "app/net", "--optimizer", "app/optim/")
    assert {name.split("/")[0] for name in chosen["tensors"]} == {"model", "optimizer"}
    assert chosen["values"]["optimizer/param_groups/0/params"] == [
        f"{n}.weight" for n in ("embed", "up", "down", "head")
    ]
    assert chosen["values"]["optimizer/param_groups/1/weight_decay"] == 0
    assert "app/net" in refusal(tmp_path / "in", tmp_path, "--model", "net")
    assert "app/optim" in refusal(tmp_path / "in", tmp_path, "--optimizer", "app/net")


def test_an_optimizer_under_any_key_keeps_its_indices_through_dcp(run, tmp_path):
    dcp.save({"optimizers": [run[1].state_dict()]}, checkpoint_id=tmp_path / "in")
    optstate("convert", tmp_path / "in", tmp_path / "out.pt")
    assert list(torch.load(tmp_path / "out.pt")["optimizers"][0]["state"]) == list(range(9))


@pytest.mark.parametrize("other", ["state_dict_ema", "teacher"])
def test_several_models_are_listed_and_chosen_among(other, tmp_path):
    one, two = {"w": torch.ones(2)}, {"module.w": torch.zeros(2)}
    torch.save({"state_dict": one, other: two}, tmp_path / "in.pt")
    for flags in (["--to", "hf"], ["--dtype", "bf16"]):
        assert f"state_dict, {other}. Choose with --model" in refusal(tmp_path / "in.pt", tmp_path, *flags)
    assert exported(tmp_path / "in.pt", tmp_path / "hf", "--model", "state_dict")["w"].tolist() == [1, 1]
    assert exported(tmp_path / "in.pt", tmp_path / "hf", "--model", other)["w"].tolist() == [0, 0]


def test_a_pickled_module_is_not_passed_over_for_another_branch(tmp_path):
    torch.save({"model": nn.Linear(2, 2), "ema": nn.Linear(2, 2).state_dict()}, tmp_path / "in.pt")
    assert "`model` is no state dict" in refusal(tmp_path / "in.pt", tmp_path, "--to", "hf")


def averaged_run():
    state = trained(ost.AdamW, torch.bfloat16)
    masters = {name.split("/")[2]: t for name, t in whole_state(**state).items() if name.endswith("/master")}
    return state["model"], Net(3).bfloat16(), state["optimizer"], masters


@pytest.mark.parametrize("keys", [("model", "ema"), ("online", "model"), ("student", "teacher")])
@pytest.mark.parametrize("via", ["native", "torch", "dcp", "safetensors", "torch.save"])
def test_masters_go_only_to_the_model_that_is_trained(keys, via, tmp_path):
    online, averaged, optimizer, masters = averaged_run()
    state = {keys[1]: averaged, keys[0]: online, "adamw": optimizer}
    source = tmp_path / "source"
    if via == "torch.save":
        torch.save({key: item.state_dict() for key, item in state.items()}, source)
    else:
        ost.save(state, tmp_path / "saved")
        optstate("convert", tmp_path / "saved", source, "--to", via)
    assert_same_state(exported(source, tmp_path / "hf", "--model", keys[0]), masters | {"calls": online.calls})
    assert_same_state(exported(source, tmp_path / "hf", "--model", keys[1]), dict(averaged.state_dict()))
    optstate("convert", source, tmp_path / "wide.pt", "--weights", "master")
    wide = torch.load(tmp_path / "wide.pt")
    assert_same_state(wide[keys[0]], masters | {"calls": online.calls})
    assert_same_state(wide[keys[1]], averaged.state_dict())


@pytest.mark.parametrize("via", ["native", "torch", "dcp", "safetensors"])
def test_the_record_tells_apart_models_that_no_evidence_does(via, tmp_path):
    critic = trained()
    ost.save(
        {"model": copy.deepcopy(critic["model"]), "critic": critic["model"], "optimizer": critic["optimizer"]},
        tmp_path / "saved",
    )
    optstate("convert", tmp_path / "saved", tmp_path / "source", "--to", via)
    assert "--model 'critic'" in refusal(tmp_path / "source", tmp_path, "--to", "deepspeed")
    optstate("convert", tmp_path / "source", tmp_path / "zero", "--to", "deepspeed", "--dp", 2, "--model", "critic")


def test_each_of_two_optimizers_gives_its_masters(tmp_path):
    model = Net().bfloat16()
    optimizers = [ost.SGD([model.up.weight], 0.1, 0.9), ost.AdamW([model.head.weight])]
    for optimizer in optimizers:
        train(model, optimizer, 1)
    ost.save({"net": model, "optimizers": optimizers}, tmp_path / "in")
    found = exported(tmp_path / "in", tmp_path / "hf")
    for name, optimizer in zip(("up.weight", "head.weight"), optimizers, strict=True):
        assert torch.equal(found[name], optimizer.state_dict()["state"][0]["master"])
    assert found["down.weight"].dtype == torch.bfloat16
    assert "optimizers/0, optimizers/1. Choose with --optimizer" in refusal(
        tmp_path / "in", tmp_path, "--to", "deepspeed"
    )
    assert "optimizers/0: sgd" in optstate("inspect", tmp_path / "in").stdout


def test_bad_state_is_flagged_in_any_form(tmp_path):
    state = trained()
    state["optimizer"].state[state["model"].up.bias]["exp_avg_sq"][0] = -1
    flat = StateDictOptions(flatten_optimizer_state_dict=True)
    moments = get_state_dict(state["model"], state["optimizer"], options=flat)[1]
    torch.save({"a": [state["optimizer"].state_dict()], "b": moments}, tmp_path / "in.pt")
    flags = {name: stats["flags"] for name, stats in inspect(tmp_path / "in.pt", "--stats")["stats"].items()}
    assert {name: found for name, found in flags.items() if found} == {
        key: ["a negative second moment"] for key in ("a/0/state/4/exp_avg_sq", "b/state.up.bias.exp_avg_sq")
    }


@pytest.mark.parametrize(
    ("keys", "plain"),
    [
        (["module._orig_mod.a.weight", "module._orig_mod.b"], ["a.weight", "b"]),
        (["h.0._checkpoint_wrapped_module._orig_mod.weight", "b"], ["h.0.weight", "b"]),
        (["n_averaged", "module.module.a.weight"], ["a.weight"]),
        (["module.weight", "head.weight", "x.module.weight"], ["module.weight", "head.weight", "x.module.weight"]),
    ],
)
def test_an_export_has_no_wrappers_prefixes(keys, plain, tmp_path):
    torch.save({"state_dict": {key: torch.ones(2) for key in keys}}, tmp_path / "in.pt")
    assert sorted(exported(tmp_path / "in.pt", tmp_path / "hf")) == sorted(plain)


def test_weights_that_would_get_one_name_are_refused(tmp_path):
    torch.save({"_orig_mod.a.weight": torch.ones(2), "a.weight": torch.zeros(2)}, tmp_path / "in.pt")
    assert "so would another weight" in refusal(tmp_path / "in.pt", tmp_path, "--to", "hf")


def test_a_tied_head_stays_tied_when_its_model_is_chosen_and_unwrapped(tmp_path):
    embedding = torch.randn(5, 2)
    weights = {"_orig_mod.model.embed_tokens.weight": embedding, "_orig_mod.lm_head.weight": embedding}
    torch.save({"net": weights}, tmp_path / "in.pt")
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["LlamaForCausalLM"]}))
    assert list(exported(tmp_path / "in.pt", tmp_path / "hf")) == ["model.embed_tokens.weight"]


def test_an_export_refuses_weights_that_it_cannot_hold(tmp_path):
    torch.save({"model": {"w": torch.ones(2), "s": torch.eye(3).to_sparse()}}, tmp_path / "in.pt")
    assert ": s. Leave them out" in refusal(tmp_path / "in.pt", tmp_path, "--to", "hf")
    assert list(exported(tmp_path / "in.pt", tmp_path / "hf", "--exclude", "model/s")) == ["w"]


def blocks(count):
    return nn.ModuleDict({"h": nn.ModuleList(nn.Linear(2, 2, bias=False) for _ in range(count))})


@pytest.mark.parametrize("optimizer_class", [torch.optim.AdamW, ost.AdamW])
def test_state_by_index_is_not_named_by_an_order_that_may_be_another(optimizer_class, tmp_path):
    model = blocks(12).bfloat16()
    optimizer = optimizer_class([parameter for _, parameter in sorted(model.named_parameters())])
    sum(parameter.square().sum() for parameter in model.parameters()).backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "in.pt")
    assert "--names" in refusal(tmp_path / "in.pt", tmp_path, "--to", "deepspeed")
    assert_same_state(exported(tmp_path / "in.pt", tmp_path / "hf"), dict(model.state_dict()))


STOCK = ["AdamW", "Adam", "SGD", "Adagrad", "RMSprop", "Adamax", "Adadelta", "NAdam", "RAdam", "ASGD", "Rprop"]


@pytest.mark.parametrize("name", [*STOCK, "Adafactor", "Muon"])
def test_every_optimizer_of_pytorch_is_known_by_its_state(name, tmp_path):
    weight = nn.Parameter(torch.ones(2, 2))
    weight.grad = torch.ones(2, 2)
    optimizer = getattr(torch.optim, name)([weight])
    optimizer.step()
    torch.save({"opt": optimizer.state_dict()}, tmp_path / "in.pt")
    with library.open(tmp_path / "in.pt") as checkpoint:
        assert checkpoint.optimizer == name.lower()


@pytest.mark.parametrize(
    ("states", "fields"),
    [
        (["momentum_buffer"], {"momentum": 0.9, "nesterov": True}),
        (["exp_avg"], {"betas": (0.9, 0.99), "gamma": 1.0}),
        (["exp_avg", "exp_avg_sq"], {"betas": (0.9, 0.99), "eps": 1e-8, "decoupled_weight_decay": True, "caution": 1}),
        (["exp_avg", "exp_avg_sq", "slow"], {"betas": (0.9, 0.99), "eps": 1e-8, "decoupled_weight_decay": True}),
    ],
)
def test_an_optimizer_that_only_resembles_a_kind_is_not_given_it(states, fields, tmp_path):
    optimizer = {
        "state": {0: dict.fromkeys(states, torch.ones(2))},
        "param_groups": [{"lr": 1, "params": [0], **fields}],
    }
    torch.save({"optimizer": optimizer}, tmp_path / "in.pt")
    with library.open(tmp_path / "in.pt") as checkpoint:
        assert checkpoint.optimizer is None
