"""ost.optimizer_from_config."""

import copy
import json

import pytest
import torch

import optstate
import optstate.torch as ost
from support.ranks import run_ranks

PARAMS = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-6, "weight_decay": 0.1}


def make_model():
    torch.manual_seed(0)
    return torch.nn.ModuleDict({"linear": torch.nn.Linear(4, 4), "norm": torch.nn.LayerNorm(4)})


def make_config(device="none", type_="Adam", params=PARAMS, **others):
    zero = {"stage": 1, "offload_optimizer": {"device": device}}
    return {"optimizer": {"type": type_, "params": params}, "zero_optimization": zero, **others}


def backward(model):
    model.zero_grad()
    (model["norm"](model["linear"](torch.eye(4))) * torch.arange(4.0)).square().sum().backward()


def assert_steps_like_clipped_adamw(model, step):
    """The norm is near eps, since Adam would otherwise hide whether gradients were scaled."""
    twin = make_model()
    reference = torch.optim.AdamW(twin.parameters(), **PARAMS)
    for _ in range(3):
        step()
        backward(twin)
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 1e-5)
        reference.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(("device", "expected"), [("none", torch.optim.AdamW), ("cpu", ost.AdamW), ("nvme", ost.AdamW)])
def test_steps_as_the_config_says(tmp_path, device, expected):
    config = make_config(device, gradient_clipping=1e-5)
    config["zero_optimization"].update(stage=3)
    config["zero_optimization"]["offload_optimizer"]["nvme_path"] = str(tmp_path)
    (tmp_path / "ds.json").write_text(json.dumps(config))
    model = make_model()
    optimizer = ost.optimizer_from_config(tmp_path / "ds.json", model)
    assert type(optimizer) is expected
    assert_steps_like_clipped_adamw(model, lambda: (backward(model), optimizer.step()))


def test_a_device_optimizer_clips_after_its_closure():
    model = make_model()
    optimizer = ost.optimizer_from_config(make_config(gradient_clipping=1e-5), model.parameters())
    assert_steps_like_clipped_adamw(model, lambda: optimizer.step(lambda: backward(model)))


def test_auto_is_filled_from_keyword_arguments():
    config = make_config("cpu", params=dict.fromkeys(PARAMS, "auto"), gradient_clipping="auto")
    before = copy.deepcopy(config)
    with pytest.raises(optstate.Error, match='betas, eps, weight_decay, gradient_clipping to "auto"'):
        ost.optimizer_from_config(config, make_model(), lr=0.1)
    with pytest.raises(optstate.Error, match=r'gradient_clipping to "auto".*max_grad_norm=\.\.\.'):
        ost.optimizer_from_config(config, make_model(), **PARAMS)
    ost.optimizer_from_config(config, make_model(), **PARAMS, max_grad_norm=None)
    model = make_model()
    optimizer = ost.optimizer_from_config(config, model, **PARAMS, max_grad_norm=1e-5)
    assert_steps_like_clipped_adamw(model, lambda: (backward(model), optimizer.step()))
    assert config == before


@pytest.mark.filterwarnings("ignore::optstate.torch.ConfigWarning")
def test_an_open_offload_device_is_an_error_where_it_decides(tmp_path):
    config = make_config("auto")
    config["zero_optimization"]["offload_optimizer"]["nvme_path"] = str(tmp_path)
    with pytest.raises(optstate.Error, match=r'offload_optimizer.device to "auto".*offload=\.\.\.'):
        ost.optimizer_from_config(config, make_model())
    assert type(ost.optimizer_from_config(config, make_model(), offload="none")) is torch.optim.AdamW
    assert type(ost.optimizer_from_config(config, make_model(), offload="nvme")) is ost.AdamW
    assert type(ost.optimizer_from_config(make_config("auto", "cpu_adam"), make_model())) is ost.AdamW


@pytest.mark.parametrize("device", ["none", "cpu"])
@pytest.mark.parametrize(("given", "norm"), [({}, 1), ({"gradient_clipping": 0}, 5), ({"gradient_clipping": 2}, 2)])
def test_gradients_are_clipped_to_1_unless_the_config_says_otherwise(device, given, norm):
    weight = torch.nn.Parameter(torch.zeros(2))
    optimizer = ost.optimizer_from_config(make_config(device, "SGD", {"lr": 1}, **given), [weight])
    weight.grad = torch.tensor([3.0, 4.0])
    optimizer.step()
    assert weight.norm().item() == pytest.approx(norm, rel=1e-5)


def test_arctic_exempts_biases_and_norms_from_decay():
    model = make_model()
    optimizer = ost.optimizer_from_config({"optimizer": {"type": "cpu_adam", "learning_rate": 1e-5}}, model)
    assert type(optimizer) is ost.AdamW
    groups = [(len(group["params"]), group["weight_decay"], group["lr"]) for group in optimizer.param_groups]
    assert groups == [(1, 0.1, 1e-5), (3, 0.0, 1e-5)]
    assert optimizer.param_groups[0]["params"][0] is model["linear"].weight


@pytest.mark.parametrize(
    ("type_", "params", "device", "expected"),
    [
        ("Adam", {"adam_w_mode": False, "bias_correction": True}, "none", torch.optim.Adam),
        ("SGD", {"momentum": 0.9}, "none", torch.optim.SGD),
        ("SGD", {"momentum": 0.9}, "cpu", ost.SGD),
        ("Adagrad", {"lr_decay": 0.1}, "cpu", ost.Adagrad),
        ("RMSprop", {"alpha": 0.5}, "none", torch.optim.RMSprop),
    ],
)
def test_other_algorithms_get_their_options(type_, params, device, expected):
    optimizer = ost.optimizer_from_config(make_config(device, type_, params), make_model())
    assert type(optimizer) is expected
    assert all(optimizer.defaults[key] == value for key, value in params.items() if isinstance(value, float))


@pytest.mark.parametrize(
    ("type_", "params", "expected"), [("Lion", {}, ost.Lion), ("Adam", {"bias_correction": False}, ost.AdamW)]
)
def test_what_torch_lacks_runs_on_the_cpu_with_a_warning(type_, params, expected):
    with pytest.warns(ost.ConfigWarning, match="torch.optim has no"):
        optimizer = ost.optimizer_from_config(make_config("none", type_, params), make_model())
    assert type(optimizer) is expected
    assert params.items() <= optimizer.defaults.items()


@pytest.mark.filterwarnings("ignore::optstate.torch.ConfigWarning")
@pytest.mark.parametrize(
    ("config", "words"),
    [
        (make_config("cpu", "fused_adam"), "cpu_adam"),
        (make_config("none", "OneBitAdam"), "only DeepSpeed"),
        (make_config("nvme"), "nvme_path"),
        ("no-such-file.json", "does not exist"),
    ],
)
def test_refusals(config, words):
    with pytest.raises(optstate.Error, match=words):
        ost.optimizer_from_config(config, make_model())


def sharded_state_elems():
    model = make_model()
    open_stage = make_config("cpu")
    open_stage["zero_optimization"]["stage"] = "auto"
    with pytest.raises(optstate.Error, match="shard=True or shard=False"):
        ost.optimizer_from_config(open_stage, model)
    ost.optimizer_from_config(open_stage, model, shard=False)
    optimizer = ost.optimizer_from_config(make_config("cpu", gradient_clipping=1e-5), model)
    assert_steps_like_clipped_adamw(model, lambda: (backward(model), optimizer.step()))
    return sum(state["exp_avg"].numel() for state in optimizer.state.values() if "exp_avg" in state)


def test_a_zero_stage_shards_the_state():
    assert sum(run_ranks(2, sharded_state_elems)) == sum(p.numel() for p in make_model().parameters())
