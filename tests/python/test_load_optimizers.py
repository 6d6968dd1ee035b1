"""Optimizer state through ost.save and ost.load: PyTorch's classes, ours, and from one to the other."""

import functools

import pytest
import torch
from torch import nn, optim

import optstate
import optstate.torch as ost
from support.tensors import assert_same_bits
from support.training import Net, assert_same_state, fresh, train, trained, whole_state

with_options = functools.partial
STOCK = [
    optim.AdamW,
    with_options(optim.AdamW, fused=True),
    with_options(optim.Adam, amsgrad=True),
    with_options(optim.SGD, momentum=0.9),
    optim.SGD,
    optim.Adagrad,
    optim.NAdam,
    optim.RMSprop,
    optim.ASGD,
    optim.Adafactor,
]
PAIRS = [("AdamW", {}), ("Adam", {"amsgrad": True}), ("SGD", {"momentum": 0.9}), ("Adagrad", {})]


def assert_resumes(saved, loaded, path):
    ost.save(saved, path)
    loaded["optimizer"].register_step_pre_hook(lambda *_: steps.append(1))
    steps = []
    assert ost.load(loaded, path) == ost.LoadReport()
    assert steps == []
    assert_same_state(whole_state(**loaded), whole_state(**saved))
    for state in (saved, loaded):
        train(**state, start=2)
    assert_same_state(whole_state(**loaded), whole_state(**saved))


@pytest.mark.parametrize("make", STOCK)
def test_stock_optimizers_resume_fresh_or_used(tmp_path, make):
    assert_resumes(trained(make), fresh(make), tmp_path)
    assert_resumes(trained(make), trained(make, seed=4, steps=5), tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["AdamW", "SGD", "Lion", "nvme", "bf16 moments"])
def test_our_optimizers_resume(tmp_path, name, dtype):
    special = {
        "nvme": with_options(ost.AdamW, offload="nvme", offload_dir=tmp_path),
        "bf16 moments": with_options(ost.AdamW, state_dtype=torch.bfloat16),
    }
    make = special.get(name) or getattr(ost, name)
    assert_resumes(trained(make, dtype), fresh(make, dtype), tmp_path / "saved")


@pytest.mark.parametrize(("name", "options"), PAIRS)
@pytest.mark.parametrize(("source", "target"), [(ost, optim), (optim, ost)])
def test_state_passes_between_ours_and_stock(tmp_path, source, target, name, options):
    saved, loaded = trained(getattr(source, name), **options), fresh(getattr(target, name), **options)
    ost.save(saved, tmp_path)
    assert ost.load(loaded, tmp_path) == ost.LoadReport()
    found, expected = (
        {key: tensor for key, tensor in whole_state(**state).items() if name != "SGD" or not key.endswith("/step")}
        for state in (loaded, saved)
    )
    assert_same_state(found, expected)
    for state in (saved, loaded):
        train(**state, start=2)
    torch.testing.assert_close(whole_state(loaded["model"]), whole_state(saved["model"]))


def test_a_tensor_learning_rate_stays_the_same_tensor(tmp_path):
    for saved_rate in (0.25, torch.tensor(0.25)):
        ost.save(trained(lr=saved_rate), tmp_path)
        rate = torch.tensor(0.5)
        as_tensor, as_float = fresh(lr=rate), fresh()
        for state in (as_tensor, as_float):
            ost.load(state, tmp_path)
        assert as_tensor["optimizer"].param_groups[0]["lr"] is rate
        assert rate == 0.25
        assert repr(as_float["optimizer"].param_groups[0]["lr"]) == "0.25"


def test_a_save_before_the_first_step_resets_the_optimizer(tmp_path):
    for make in (optim.AdamW, optim.Adagrad, ost.AdamW):
        assert_resumes(trained(make, steps=0), trained(make, seed=3), tmp_path)


def test_an_fp32_model_takes_the_masters_and_a_stock_optimizer_does_not(tmp_path):
    saved = trained(ost.AdamW, torch.bfloat16)
    ost.save(saved, tmp_path)
    master = torch.from_numpy(optstate.open(tmp_path)["optimizer/state/up.weight/master"][...])
    assert not torch.equal(master, saved["model"].up.weight.float())
    for loaded in (fresh(), {"model": Net(9)}):
        assert ost.load(loaded, tmp_path).warnings == []
        assert_same_bits(loaded["model"].up.weight, master)
        assert not any("master" in name for name in whole_state(**loaded))
    with pytest.warns(optstate.CheckpointWarning) as caught:
        ost.load(fresh(dtype=torch.bfloat16), tmp_path)
    assert "keeps no fp32 masters" in str(caught[0].message)
    assert "exp_avg and 17 more: narrowed from float32 to bfloat16" in str(caught[1].message)


def test_masters_stay_with_their_own_model(tmp_path):
    student, teacher = trained(ost.AdamW, torch.bfloat16), Net(7).bfloat16()
    ost.save({"model": teacher, "student": student["model"], "optimizer": student["optimizer"]}, tmp_path)
    loaded = {"model": Net(9), "student": Net(9)}
    ost.load(loaded, tmp_path)
    assert_same_bits(loaded["model"].up.weight, teacher.up.weight.float())
    master = optstate.open(tmp_path)["optimizer/state/up.weight/master"][...]
    assert_same_bits(loaded["student"].up.weight, torch.from_numpy(master))


def test_our_masters_follow_weights_that_come_without_one(tmp_path):
    def master_after(load):
        state = trained(ost.AdamW, torch.bfloat16, seed=5)
        load(state)
        ost.save(state, tmp_path / "after")
        return torch.from_numpy(optstate.open(tmp_path / "after")["optimizer/state/up.weight/master"][...])

    saved = trained()
    ost.save(saved, tmp_path / "fp32")
    weight = saved["model"].up.weight
    assert_same_bits(master_after(lambda state: ost.load(state, tmp_path / "fp32")), weight)
    with pytest.warns(optstate.CheckpointWarning, match="narrowed"):
        alone = master_after(lambda state: ost.load(state["model"], tmp_path / "fp32"))
    assert_same_bits(alone, weight.bfloat16().float())


@pytest.mark.parametrize(
    "write", [ost.save, lambda s, path: torch.save({k: v.state_dict() for k, v in s.items()}, path)]
)
@pytest.mark.parametrize(
    ("source", "target"),
    [
        (optim.AdamW, optim.SGD),
        (optim.AdamW, ost.Lion),
        (optim.AdamW, with_options(optim.Adam, weight_decay=0.1)),
        (optim.RAdam, optim.Adam),
        (with_options(optim.SGD, momentum=0.9), ost.AdamW),
    ],
)
def test_another_kind_is_an_error(tmp_path, write, source, target):
    write(trained(source), tmp_path / "saved")
    with pytest.raises(optstate.MismatchError, match="the checkpoint has the state of"):
        ost.load(fresh(target), tmp_path / "saved", strict=False)


class Homemade(optim.Optimizer):
    """Keeps fp32 state for any parameter."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                state["count"] = state.get("count", 0) + 1
                state["trace"] = state.get("trace", 0) * 0.9 + parameter.grad.float()
                parameter -= group["lr"] / state["count"] * state["trace"]


def test_a_class_that_we_do_not_know_resumes_from_its_own_state_only(tmp_path):
    assert_resumes(trained(Homemade, torch.bfloat16), fresh(Homemade, torch.bfloat16), tmp_path)
    with pytest.raises(optstate.MismatchError, match="the state of Homemade"):
        ost.load(fresh(), tmp_path)
    ost.save(trained(), tmp_path)
    with pytest.raises(optstate.MismatchError, match="the state of adamw"):
        ost.load(fresh(Homemade), tmp_path)


def test_a_setting_that_the_class_lacks_is_an_error(tmp_path):
    ost.save(trained(ost.AdamW, bias_correction=False), tmp_path)
    with pytest.raises(optstate.MismatchError, match="bias_correction=False"):
        ost.load(fresh(), tmp_path)


def test_state_that_a_filter_left_out_is_missing(tmp_path):
    ost.save(trained(), tmp_path)
    for exclude, missing in [("*/up.bias/*", "up.bias"), ("*/up.bias/step", "up.bias/step")]:
        report = ost.load(fresh(), tmp_path, exclude=exclude, strict=False)
        assert report.missing == [f"optimizer/state/{missing}"]


def test_names_come_from_all_modules_or_none(tmp_path):
    def make(seed):
        torch.manual_seed(seed)
        state = {"a": nn.Linear(2, 2), "b": nn.Linear(2, 2), "scale": nn.Parameter(torch.ones(()))}
        parameters = [*state["a"].parameters(), *state["b"].parameters(), state["scale"]]
        return state | {"optimizer": optim.AdamW(parameters)}

    saved = make(0)
    (saved["b"](saved["a"](torch.ones(2))) * saved["scale"]).sum().backward()
    saved["optimizer"].step()
    ost.save(saved, tmp_path / "named")
    names = optstate.open(tmp_path / "named")["optimizer/param_groups/0/params"]
    assert names == ["a.weight", "a.bias", "b.weight", "b.bias", "scale"]
    ost.save({"optimizer": saved["optimizer"]}, tmp_path / "indexed")
    for folder in ("named", "indexed"):
        loaded = make(1)
        ost.load(loaded, tmp_path / folder, strict=False)
        found, expected = (state["optimizer"].state_dict()["state"] for state in (loaded, saved))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    with pytest.raises(optstate.ArgumentError, match="in no module of the state"):
        ost.save({"a": saved["a"], "optimizer": saved["optimizer"]}, tmp_path / "partly")


def test_wrappers_are_unwrapped_or_refused_by_name(tmp_path):
    class Wrapper:
        def __init__(self, optimizer):
            self.optimizer = optimizer
            self.zero_grad = optimizer.zero_grad

    class Partitioned(optim.Optimizer):
        def __init__(self, parameters, lr):
            super().__init__(parameters, {"lr": lr})
            self.local = optim.AdamW(self.param_groups[0]["params"][:1])

    saved, loaded = trained(), fresh()
    ost.save(saved | {"optimizer": Wrapper(saved["optimizer"])}, tmp_path)
    ost.load(loaded | {"optimizer": Wrapper(Wrapper(loaded["optimizer"]))}, tmp_path)
    assert_same_state(whole_state(**loaded), whole_state(**saved))
    for call in (ost.save, ost.load):
        with pytest.raises(optstate.UnsupportedError, match="optimizer: Partitioned"):
            call(fresh(Partitioned), tmp_path)
