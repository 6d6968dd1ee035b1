"""The optimizers as torch.optim.Optimizers."""

import copy
import io
import pickle
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import optstate
import optstate.torch as ost
from optstate.torch._optim import binding
from support.stepping import assert_same_snapshots, make_parameters, parameters_of, set_gradients, snapshot, train
from support.tensors import assert_same_bits


@pytest.fixture(params=["cpu", "nvme"])
def tier(request, tmp_path):
    return {"offload": request.param, "offload_dir": tmp_path if request.param == "nvme" else None}


@pytest.fixture(params=["dlpack", "methods"])
def each_accessor(request, monkeypatch):
    """A PyTorch without DLPack's exchange interface is asked about its tensors through their methods."""
    if request.param == "methods":
        monkeypatch.setattr(binding, "_ACCESSORS", (*binding._ACCESSORS[:-1], None))


def test_groups_schedulers_missing_gradients_and_added_groups(tier):
    results = []
    for kind, options in ((ost.AdamW, tier), (torch.optim.AdamW, {})):
        parameters = make_parameters()
        groups = [{"params": parameters[:2]}, {"params": parameters[2:4], "amsgrad": True, "weight_decay": 0}]
        optimizer = kind(groups, **options)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.01], total_steps=12)
        for step in range(12):
            set_gradients(parameters, step)
            parameters[step // 2 % 5].grad = None
            optimizer.step()
            if step < 6:
                schedule.step()
            elif step == 6:
                optimizer.add_param_group({"params": parameters[4], "lr": 0.5})
        results.append(snapshot(optimizer))
    assert_close(*results)


def test_closures_and_hooks_run_once():
    (weight,) = make_parameters(shapes=[3])
    optimizer, calls = ost.AdamW([("weight", weight)]), []
    for name in ("step", "state_dict", "load_state_dict"):
        for when in ("pre", "post"):
            getattr(optimizer, f"register_{name}_{when}_hook")(lambda *_, call=f"{when} {name}": calls.append(call))
    optimizer.register_state_dict_post_hook(lambda _, packed: calls.append(sorted(packed["state"][0])))

    def closure():
        weight.sum().backward()
        return 4.5

    assert optimizer.step(closure) == 4.5
    optimizer.load_state_dict(optimizer.state_dict())
    names = ["exp_avg", "exp_avg_sq", "step"]
    assert calls[:5] == ["pre step", "post step", "pre state_dict", "post state_dict", names]
    assert calls[5:] == ["pre load_state_dict", "post load_state_dict"]
    assert optimizer.param_groups[0]["param_names"] == ["weight"]


@pytest.mark.parametrize(
    ("name", "settings"),
    [("AdamW", {"amsgrad": True}), ("Adam", {}), ("SGD", {"momentum": 0.9, "dampening": 0.5}), ("Adagrad", {})],
    ids=str,
)
@pytest.mark.parametrize("modules", [(torch.optim, ost), (ost, torch.optim)], ids=["ours first", "torch first"])
def test_state_dicts_pass_to_torch_and_back(name, settings, modules):
    parameters = make_parameters()
    optimizer = getattr(modules[1], name)(parameters, lr=0.1, **settings)
    for turn, module in enumerate(2 * modules):
        file = io.BytesIO()
        torch.save(optimizer.state_dict(), file)
        optimizer = getattr(module, name)(parameters)
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        train(optimizer, range(2 * turn, 2 * turn + 2))
    reference = train(getattr(torch.optim, name)(make_parameters(), lr=0.1, **settings), 8)
    assert_close(parameters, parameters_of(reference))


@pytest.mark.parametrize("weights_first", [False, True])
def test_a_resume_keeps_the_masters_precision(weights_first, tier):
    models = [torch.nn.ParameterList(make_parameters(torch.bfloat16)) for _ in range(2)]
    first, resumed = (ost.AdamW(model.parameters(), 0.1, **tier) for model in models)
    pairs = [(resumed, train(first, 3)), (models[1], models[0])]
    for target, source in reversed(pairs) if weights_first else pairs:
        target.load_state_dict(source.state_dict())
    assert_same_snapshots(snapshot(train(resumed, 2)), snapshot(train(first, 2)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_weight_changed_from_outside_replaces_its_master(dtype, tier):
    (weight,) = make_parameters(dtype, [70])
    optimizer = train(ost.SGD([weight], **tier), 2)
    expected = snapshot(optimizer)["0/master"]
    weight.data[:5] = expected[:5] = 3
    assert_same_bits(snapshot(optimizer)["0/master"], expected)
    weight.data[5:9] = expected[5:9] = -2
    weight.grad.zero_()
    optimizer.step()
    assert_same_bits(weight, expected.to(dtype))
    assert_same_bits(snapshot(optimizer)["0/master"], expected)


@pytest.mark.usefixtures("each_accessor")
def test_strided_and_channels_last_tensors():
    results = []
    for kind in (ost.AdamW, torch.optim.AdamW):
        base, filters, square, plain = (each.detach() for each in make_parameters(shapes=[20, (2, 3, 4, 5), (4, 4), 6]))
        views = [base[::2], filters.contiguous(memory_format=torch.channels_last), square, plain]
        parameters = list(map(torch.nn.Parameter, views))
        optimizer = kind(parameters, lr=0.1)
        for step in range(4):
            set_gradients(parameters, step)
            parameters[2].grad = parameters[2].grad.t() if step % 2 else parameters[2].grad
            parameters[3].grad = torch.tensor(0.5).expand(6) if step == 2 else parameters[3].grad
            optimizer.step()
            parameters[2].data = parameters[2].data.t()
        assert parameters[1].is_contiguous(memory_format=torch.channels_last)
        results.append({**snapshot(optimizer), "base": base})
    assert_close(*results)


@pytest.mark.usefixtures("each_accessor")
def test_follows_tensors_that_are_replaced_between_steps():
    changes = [
        lambda optimizer, weight: optimizer.state[weight].update(exp_avg=torch.ones(37, 5)),
        lambda optimizer, weight: setattr(optimizer.state[weight]["exp_avg_sq"], "data", torch.ones(5, 37).t()),
        lambda optimizer, weight: setattr(weight, "data", weight.data * 2),
        lambda optimizer, weight: optimizer.state.update({weight: copy.deepcopy(optimizer.state[weight])}),
        lambda optimizer, weight: optimizer.state[weight]["step"].fill_(50),
        lambda optimizer, weight: optimizer.state.clear(),
        lambda optimizer, weight: optimizer.param_groups[0]["params"].reverse(),
        lambda optimizer, weight: optimizer.param_groups[0].update(params=make_parameters()),
    ]
    pair = [train(kind(make_parameters(), lr=0.1), 1) for kind in (ost.AdamW, torch.optim.AdamW)]
    for change in changes:
        for optimizer in pair:
            change(optimizer, parameters_of(optimizer)[0])
            train(optimizer, 2)
        assert_close(*map(parameters_of, pair))


def test_follows_a_model_that_changes_its_dtype(tier):
    model = torch.nn.ParameterList(make_parameters())
    optimizer = train(ost.AdamW(model.parameters(), **tier), 1)
    model.bfloat16()
    assert_same_bits(snapshot(train(optimizer, 1))["0/master"].bfloat16(), model[0])
    model.float()
    assert "master" not in train(optimizer, 1).state[model[0]]
    assert optimizer.state[model[0]]["step"] == 3


def test_parameters_that_share_memory_both_count():
    (weight,) = make_parameters(shapes=[60_000])
    twins = [torch.nn.Parameter(weight.data.zero_()) for _ in range(64)]
    for twin in twins:
        twin.grad = torch.ones(60_000)
    ost.SGD(twins, lr=1, threads=4).step()
    assert weight.unique().tolist() == [-64]


def test_autograd_notices_a_step():
    (weight,) = make_parameters(shapes=[3])
    loss = (weight * weight).sum()
    train(ost.AdamW([weight]), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_sparse_gradients():
    tables = []
    for kind in (ost.Adagrad, torch.optim.Adagrad):
        table = torch.nn.Embedding.from_pretrained(make_parameters()[0].detach(), freeze=False, sparse=True)
        optimizer = kind(table.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            table(torch.tensor([1, 4, 1])).sin().sum().backward()
            with torch.sparse.check_sparse_tensor_invariants():
                optimizer.step()
        tables.append(table.weight)
    assert_close(*tables)
    with pytest.raises(optstate.UnsupportedError, match="sparse"):
        ost.Adam(table.parameters()).step()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
def test_a_copy_goes_on_by_itself(clone, tier):
    optimizer = train(ost.Lion(make_parameters(torch.bfloat16), max_grad_norm=1.0, **tier), 2)
    twin = clone(optimizer)
    assert_same_snapshots(snapshot(train(twin, 2)), snapshot(train(optimizer, 2)))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"lr": -1}, "lr"),
        ({"betas": (0.9, 1.0)}, "betas"),
        ({"max_grad_norm": 0}, "max_grad_norm"),
        ({"offload": "ssd"}, "offload"),
        ({"offload": "nvme"}, "offload_dir"),
        ({"state_dtype": torch.float16}, "state_dtype"),
        ({"shard": "yes"}, "process group"),
        ({"capturable": True}, "capturable"),
    ],
)
def test_bad_options_are_named(options, words):
    with pytest.raises(optstate.Error, match=words):
        ost.AdamW(make_parameters(), **options)


def test_refuses_what_it_cannot_step_and_changes_nothing():
    with pytest.raises(optstate.UnsupportedError, match="float64"):
        ost.AdamW(make_parameters(torch.float64))
    optimizer = train(ost.AdamW(make_parameters()), 1)
    before = snapshot(optimizer)
    misfits = {
        "another kind": ost.Lion(make_parameters()),
        "exp_avg of parameter 0": ost.AdamW(make_parameters(shapes=[(5, 37), (), (0, 3), 70, (2, 3, 4, 5)])),
        "doesn't match the size": ost.AdamW(make_parameters()[:2]),
    }
    for words, other in misfits.items():
        with pytest.raises(ValueError, match=words):
            optimizer.load_state_dict(train(other, 1).state_dict())
    optimizer.param_groups[0]["lr"] = float("nan")
    with pytest.raises(optstate.ArgumentError, match="lr is nan"):
        optimizer.step()
    assert_same_snapshots(snapshot(optimizer), before)


@pytest.mark.usefixtures("each_accessor")
def test_gradients_that_change_their_dtype_size_or_layout_are_noticed():
    (weight,) = make_parameters(shapes=[(4, 4)])
    expected = weight.detach().clone()
    optimizer, grad = ost.SGD([weight], lr=1), torch.arange(16.0).view(4, 4)
    weight.grad = torch.zeros(4, 4)
    for weight.grad.data in (grad, grad.bfloat16(), grad.half(), grad, grad.t(), grad):
        optimizer.step()
        expected -= weight.grad
    weight.grad = grad.to_sparse()
    optimizer.step()
    assert_same_bits(weight, expected - grad)
    weight.grad = grad.clone()
    weight.grad.data = torch.ones(3)
    with pytest.raises(optstate.ArgumentError, match=r"has a gradient of shape \[3\]"):
        optimizer.step()


@pytest.mark.usefixtures("each_accessor")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_new_gradients_alone_need_no_new_binding(dtype):
    parameters = [torch.nn.Parameter(torch.ones(shape, dtype=dtype)) for shape in [(), (3, 1, 4), (0, 2), (7,)]]
    optimizer = train(ost.AdamW(parameters), 1)
    set_gradients(parameters, 1)
    with mock.patch.object(binding.Binding, "_place", None):
        optimizer.step()
    assert optimizer.state[parameters[0]]["step"] == 2


def test_each_array_of_state_has_a_storage_of_its_own_size():
    optimizer = train(ost.AdamW(make_parameters(shapes=[5] * 50)), 1)
    arrays = [array for state in optimizer.state.values() for array in state.values()]
    assert [array.untyped_storage().nbytes() for array in arrays] == [array.nbytes for array in arrays]


def test_lazy_modules(tier):
    model = torch.nn.LazyLinear(3)
    optimizer = ost.Adagrad(model.parameters(), **tier)
    model(torch.ones(2)).sum().backward()
    expected = model.bias.detach() - 0.01
    optimizer.step()
    assert_close(model.bias, expected)
