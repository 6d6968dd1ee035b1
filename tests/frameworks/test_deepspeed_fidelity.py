"""What `convert --to deepspeed` writes resumes with the same values and types in a real engine, or is refused."""

import json
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

import optstate.torch as ost
from support.cli import optstate
from support.odd_values import assert_same, every_type
from support.ranks import run_ranks
from support.zero_engine import Net, Run, adamw, assert_restored, batch, decay_groups, prepare_deepspeed, snapshot


def convert(source, target, *flags, status=0):
    return optstate("convert", source, target, "--to", "deepspeed", *flags, status=status).stderr


def plan(folder, roles):
    (folder / "plan.json").write_text(json.dumps({"role": roles}))
    return "--plan", folder / "plan.json"


@dataclass(frozen=True)
class Partial(Run):
    """The tied embedding is outside the optimizer, frozen or not."""

    freezes: bool = False

    def build(self):
        model = Net()
        model.embed.requires_grad_(not self.freezes)
        trained = [p for p in model.parameters() if p.requires_grad and p is not model.embed.weight]
        return {"model": model, "optimizer": adamw(trained)}


@pytest.mark.parametrize("stage", [1, 2])
def test_a_parameter_outside_the_optimizer_reaches_stage_3_only_if_it_is_frozen(stage, tmp_path):
    saved, _ = Partial(2, stage).train(tmp_path / "source")
    convert(tmp_path / "source", tmp_path / "stage2", "--dp", 1, "--stage", 2)
    optstate("convert", tmp_path / "stage2", tmp_path / "native")
    # Stage 1 does not record that `pos` is frozen, and no conversion may make that look known.
    lost = "embed.weight, pos.weight:" if stage == 1 else "embed.weight:"
    for source in ("source", "stage2", "native"):
        assert f"would lose {lost}" in convert(tmp_path / source, tmp_path / "out", "--stage", 3, status=2)
    assert_restored(Partial(1, 2).resume(tmp_path / "stage2")[0], saved)
    roles = plan(tmp_path, {"embed.weight": "frozen", "pos.weight": "frozen"})
    convert(tmp_path / "source", tmp_path / "out", "--stage", 3, *roles)
    assert_restored(Partial(2, 3, freezes=True).resume(tmp_path / "out")[0], saved)


@pytest.mark.parametrize("freezes", [False, True])
def test_a_native_save_knows_what_is_frozen(freezes, tmp_path):
    state = Partial(1, 0, freezes=freezes).build()
    state["model"](batch(0, 0, 1)).backward()
    state["optimizer"].step()
    ost.save(state, tmp_path / "native")
    said = convert(tmp_path / "native", tmp_path / "out", "--dp", 2, "--stage", 3, status=0 if freezes else 2)
    if not freezes:
        assert "would lose embed.weight:" in said
        return
    loaded = Partial(2, 3, "fp32", freezes=True).resume(tmp_path / "out")[0]
    for name, weight in state["model"].state_dict().items():
        assert torch.equal(loaded[f"weight/{name}"], weight), name


def test_what_stage_3_never_saved_stays_at_stage_3(tmp_path):
    saved, _ = Partial(2, 3).train(tmp_path / "source")
    assert "never saved embed.weight, head.weight" in convert(
        tmp_path / "source", tmp_path / "out", "--stage", 2, status=2
    )
    convert(tmp_path / "source", tmp_path / "partial", "--stage", 2, "--exclude", "trainer/framework/unsaved")
    assert "absent: embed.weight" in convert(tmp_path / "source", tmp_path / "out", "--dp", 1)
    assert_restored(Partial(1, 3).resume(tmp_path / "out")[0], saved, ("weight/embed", "weight/head"))


def _engine(stage, make_optimizer, zero=()):
    deepspeed = prepare_deepspeed()
    run, model = Run(1, stage, "fp32", dict(zero), {"zero_force_ds_cpu_optimizer": False}), Net()
    optimizer = make_optimizer(decay_groups(model))
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 1, 3], 0.5)
    return run, deepspeed.initialize(config=run.config(), model=model, optimizer=optimizer, lr_scheduler=scheduler)[0]


def _save_client_state(folder):
    run, engine = _engine(2, adamw)
    run.step(engine)
    engine.save_checkpoint(folder, client_state=every_type())
    return engine.lr_scheduler.state_dict()


def _load_client_state(folders):
    for stage, folder in folders:
        engine = _engine(stage, adamw)[1]
        client = engine.load_checkpoint(folder)[1]
        assert_same({key: client[key] for key in every_type()}, every_type())
    return engine.lr_scheduler.state_dict()


def test_client_and_scheduler_state_keep_their_types(tmp_path):
    scheduler = run_ranks(1, _save_client_state, tmp_path / "source")[0]
    convert(tmp_path / "source", tmp_path / "direct", "--dp", 2, "--stage", 3)
    optstate("convert", tmp_path / "source", tmp_path / "native")
    optstate("convert", tmp_path / "native", tmp_path / "one.safetensors")
    convert(tmp_path / "one.safetensors", tmp_path / "indirect", "--dp", 2)
    folders = [(3, tmp_path / "direct"), (2, tmp_path / "indirect")]
    for loaded in run_ranks(2, _load_client_state, folders):
        assert_same(loaded, scheduler)


class Lion(torch.optim.Optimizer):
    """Keeps what the lion-pytorch package does, which has no step count."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 0.01, "betas": (0.9, 0.99), "weight_decay": 0.0})

    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                self.state[p]["exp_avg"] = p.grad.clone()


def _optimizer(name, groups):
    """DeepSpeed's classes run as they are, but for the compiled kernel that they hand their state to."""
    if name == "Lion":
        return Lion(groups)
    if hasattr(torch.optim, name):
        return getattr(torch.optim, name)(groups, lr=0.01)
    from deepspeed.ops import adagrad, adam, lion

    made = next(getattr(module, name) for module in (adam, adagrad, lion) if hasattr(module, name))
    scope = made.__init__.__globals__
    builders = {key: mock.MagicMock() for key in scope if key.endswith("Builder")}
    with mock.patch.dict(scope, builders):
        return made(groups, lr=0.01)


def _swap_optimizer(name, offloads, source, target):
    zero = {"offload_optimizer": {"device": "cpu"}} if offloads else {}
    run, engine = _engine(2, lambda groups: _optimizer(name, groups), zero)
    if source:
        engine.load_checkpoint(source)
    before = snapshot(engine) if source else None
    run.step(engine)
    if target:
        engine.save_checkpoint(target)
    return before, snapshot(engine)


@pytest.mark.parametrize(
    ("stock", "own", "kind", "state"),
    [
        ("AdamW", "DeepSpeedCPUAdam", "AdamW", "exp_avg_sq"),
        ("AdamW", "FusedAdam", "AdamW", "exp_avg_sq"),
        ("Adagrad", "DeepSpeedCPUAdagrad", "Adagrad", "sum"),
        ("Lion", "DeepSpeedCPULion", "Lion", "exp_avg"),
    ],
)
def test_deepspeeds_own_optimizers_and_the_stock_ones_take_each_others_state(stock, own, kind, state, tmp_path):
    offloads = "CPU" in own
    flags = {}
    for side, device in (("own", "cpu"), ("stock", "none")):
        config = {
            "zero_optimization": {"stage": 2, "offload_optimizer": {"device": device}},
            "optimizer": {"type": kind},
        }
        (tmp_path / side).write_text(json.dumps(config))
        flags[side] = ["--config", tmp_path / side] if kind == "Adagrad" else []
    saved = run_ranks(1, _swap_optimizer, stock, False, None, tmp_path / "a")[0][1]
    convert(tmp_path / "a", tmp_path / "b", *flags["own"])
    there, stepped = run_ranks(1, _swap_optimizer, own, offloads, tmp_path / "b", tmp_path / "c")[0]
    convert(tmp_path / "c", tmp_path / "d", *flags["stock"])
    back = run_ranks(1, _swap_optimizer, stock, False, tmp_path / "d", None)[0][0]
    assert stepped["step/gain"] == there["step/gain"] + 1
    assert saved[f"{state}/gain"] != 0
    assert there[f"{state.replace('sum', 'exp_avg_sq')}/gain"] == saved[f"{state}/gain"] == back[f"{state}/gain"]
