"""The optimizers' numbers, against torch.optim and against fp64."""

import pytest
import torch
from torch.testing import assert_close

import optstate.torch as ost
from support.stepping import assert_same_snapshots, make_parameters, parameters_of, set_gradients, snapshot, train
from support.tensors import assert_same_bits

STEPS = 1000


@pytest.fixture(scope="module")
def history():
    """A gradient for each step, with elements of very different sizes."""
    return torch.randn(STEPS, 67, generator=torch.Generator().manual_seed(1)) * torch.logspace(-4, 0, 67)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Adam", {}),
        ("Adam", {"weight_decay": 0.1, "betas": (0.5, 0.9), "eps": 1e-3}),
        ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
        ("Adam", {"amsgrad": True, "maximize": True, "weight_decay": 0.01}),
        ("AdamW", {}),
        ("AdamW", {"amsgrad": True, "betas": (0.0, 0.95)}),
        ("AdamW", {"maximize": True, "lr": torch.tensor(3e-3)}),
        ("SGD", {"weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5, "maximize": True}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("Adagrad", {"maximize": True}),
        ("Adagrad", {"lr_decay": 0.01, "weight_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 1e-3}),
    ],
    ids=str,
)
def test_1000_steps_agree_with_torch(name, settings, history):
    (ours,), (theirs,) = make_parameters(shapes=[67]), make_parameters(shapes=[67])
    optimizer, reference = getattr(ost, name)([ours], **settings), getattr(torch.optim, name)([theirs], **settings)
    for ours.grad, theirs.grad in zip(history, history, strict=True):
        optimizer.step()
        reference.step()
    assert_close(ours, theirs, rtol=1e-5, atol=1e-6)
    for key, expected in reference.state[theirs].items():
        assert_close(optimizer.state[ours][key], expected, rtol=3e-5, atol=1e-6)
    assert optimizer.defaults.keys() == reference.defaults.keys()


def lion_step(weight, state, grad):
    blend = 0.9 * state["exp_avg"] + 0.1 * grad
    return weight * (1 - 1e-3 * 0.1) - 1e-3 * blend.sign(), {"exp_avg": 0.99 * state["exp_avg"] + 0.01 * grad}


def uncorrected_adamw_step(weight, state, grad):
    first, second = 0.9 * state["exp_avg"] + 0.1 * grad, 0.999 * state["exp_avg_sq"] + 0.001 * grad**2
    return weight * (1 - 1e-3 * 0.1) - 1e-3 * first / (second.sqrt() + 1e-8), {"exp_avg": first, "exp_avg_sq": second}


@pytest.mark.parametrize(
    ("kind", "settings", "formula"),
    [
        (ost.Lion, {}, lion_step),
        (ost.Lion, {"maximize": True}, lambda weight, state, grad: lion_step(weight, state, -grad)),
        (ost.AdamW, {"bias_correction": False}, uncorrected_adamw_step),
    ],
)
def test_each_of_1000_steps_agrees_with_fp64(kind, settings, formula, history):
    (weight,) = make_parameters(shapes=[67])
    optimizer = kind([weight], lr=1e-3, weight_decay=0.1, **settings)
    state = {"exp_avg": torch.zeros(67), "exp_avg_sq": torch.zeros(67)}
    for weight.grad in history:
        before = {name: tensor.double() for name, tensor in state.items()}
        expected, moments = formula(weight.detach().double(), before, weight.grad.double())
        optimizer.step()
        state = optimizer.state[weight]
        assert torch.allclose(weight.double(), expected, rtol=2e-7, atol=1e-8)
        assert all(torch.allclose(state[name].double(), moments[name], rtol=3e-7, atol=3e-8) for name in moments)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_weights_follow_a_clipped_fp32_master_for_1000_steps(dtype, history):
    (ours,) = make_parameters(dtype, [67])
    master = torch.nn.Parameter(ours.detach().float())
    optimizer, reference = ost.AdamW([ours], max_grad_norm=2.0), torch.optim.AdamW([master])
    for ours.grad in history.to(dtype):
        master.grad = ours.grad.float()
        norm = torch.nn.utils.clip_grad_norm_([master], 2.0)
        optimizer.step()
        reference.step()
        assert optimizer.grad_norm == pytest.approx(norm.item(), rel=1e-6)
    assert_close(optimizer.state[ours]["master"], master, rtol=1e-5, atol=1e-6)
    assert_same_bits(ours, optimizer.state[ours]["master"].to(dtype))


@pytest.mark.parametrize("bad", [float("inf"), float("nan")])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_gradient_that_is_not_finite_changes_nothing_under_clipping(bad, steps_before):
    parameters = make_parameters(torch.bfloat16)
    optimizer = train(ost.AdamW(parameters, max_grad_norm=1.0), steps_before)
    before = snapshot(optimizer)
    set_gradients(parameters, 9)
    parameters[3].grad[69] = bad
    optimizer.step()
    assert optimizer.step_skipped
    assert_same_snapshots(snapshot(optimizer), before)
    expected = train(ost.AdamW(make_parameters(torch.bfloat16), max_grad_norm=1.0), 4)
    assert_same_snapshots(snapshot(train(optimizer, range(steps_before, 4))), snapshot(expected))
    assert not optimizer.step_skipped


@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("max_grad_norm", [None, 0.5])
def test_grad_scaler(unscale_first, max_grad_norm):
    ours, theirs = make_parameters(), make_parameters()
    optimizer = ost.SGD(ours, 0.1, 0.9, max_grad_norm=max_grad_norm)
    reference = torch.optim.SGD(theirs, 0.1, 0.9)
    scalers = [torch.amp.GradScaler("cpu", init_scale=1000.0, growth_interval=2) for _ in range(2)]
    for step in range(7):
        for parameters, stepper, scaler in zip((ours, theirs), (optimizer, reference), scalers, strict=True):
            stepper.zero_grad()
            loss = sum(parameter.sin().sum() for parameter in parameters)
            scaler.scale(loss * (float("inf") if step in (0, 4) else 1)).backward()
            if unscale_first or stepper is reference:
                scaler.unscale_(stepper)
            if max_grad_norm and stepper is reference:
                torch.nn.utils.clip_grad_norm_(parameters, max_grad_norm)
            scaler.step(stepper)
            scaler.update()
        assert optimizer.step_skipped == (step in (0, 4))
    assert scalers[0].get_scale() == scalers[1].get_scale()
    assert_close(ours, theirs)


def test_grad_scaler_with_fp16_gradients():
    weight = torch.nn.Parameter(torch.zeros(9, dtype=torch.float16))
    optimizer, scaler = ost.SGD([weight], 1.0), torch.amp.GradScaler("cpu")
    scaler.scale(weight.float().sum() * 2.0**-26).backward()
    scaler.step(optimizer)
    assert_same_bits(optimizer.state[weight]["master"], torch.full((9,), -(2.0**-26)))


def test_bf16_moments_decay_as_in_fp32():
    means = {}
    for state_dtype in (torch.float32, torch.bfloat16):
        (weight,) = make_parameters(shapes=[20000])
        optimizer = ost.Adam([weight], betas=(0.999, 0.9995), state_dtype=state_dtype)
        weight.grad = torch.ones(20000)
        for _ in range(STEPS):
            optimizer.step()
            weight.grad.zero_()
        moments = [optimizer.state[weight][name] for name in ("exp_avg", "exp_avg_sq")]
        assert {moment.dtype for moment in moments} == {state_dtype}
        means[state_dtype] = [moment.double().mean().item() for moment in moments]
    assert means[torch.bfloat16] == pytest.approx(means[torch.float32], rel=2e-3)
    assert abs(torch.corrcoef(torch.stack(moments).double())[0, 1]) < 0.03


def test_bf16_moments_train_as_fp32_ones_do(history):
    moves = []
    for state_dtype in (torch.float32, torch.bfloat16):
        weight = torch.nn.Parameter(torch.zeros(67))
        optimizer = ost.AdamW([weight], state_dtype=state_dtype)
        for weight.grad in history + history.std(0):
            optimizer.step()
        moves.append(weight.detach())
    assert_close(*moves, rtol=0.1, atol=0)
    assert moves[1].mean().item() == pytest.approx(moves[0].mean().item(), rel=0.01)


def test_rounding_follows_the_saved_seed_and_differs_between_parameters():
    first, resumed = (train(ost.AdamW(make_parameters(), state_dtype=torch.bfloat16, seed=seed), 2) for seed in (1, 2))
    assert not torch.equal(snapshot(first)["0/exp_avg"], snapshot(resumed)["0/exp_avg"])
    resumed.load_state_dict(first.state_dict())
    for ours, theirs in zip(parameters_of(resumed), parameters_of(first), strict=True):
        ours.data.copy_(theirs)
    assert_same_snapshots(snapshot(train(resumed, 2)), snapshot(train(first, 2)))

    twins = make_parameters(shapes=[500, 500])
    twins[0].grad = twins[1].grad = torch.full((500,), 0.123)
    optimizer = ost.AdamW(twins, state_dtype=torch.bfloat16)
    optimizer.step()
    assert not torch.equal(*(optimizer.state[twin]["exp_avg"] for twin in twins))


def test_subnormals_survive_a_thread_that_flushes_them():
    (weight,) = make_parameters(shapes=[8])
    weight.grad = torch.full((8,), 1e-20)
    optimizer = ost.Adam([weight])
    torch.set_flush_denormal(True)
    try:
        optimizer.step()
    finally:
        torch.set_flush_denormal(False)
    assert optimizer.state[weight]["exp_avg_sq"].min() > 0


def test_a_moment_that_is_any_nan_makes_its_weight_one():
    """A GPU's NaN has all bits set, so that rounding it up would give a zero."""
    weight = torch.nn.Parameter(torch.ones(256, dtype=torch.bfloat16))
    weight.grad = torch.zeros_like(weight)
    optimizer = ost.AdamW([weight], weight_decay=0)
    optimizer.step()
    optimizer.state[weight]["exp_avg"].view(torch.int32)[::7] = 0x7FFFFFFF
    optimizer.step()
    assert weight.isnan().tolist() == [index % 7 == 0 for index in range(256)]
