"""Parameters that go without a gradient, or change their group, cost no work for the others."""

import contextlib
import gc
import random
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import optstate.torch as ost
from optstate.torch._optim import binding
from support.ranks import run_ranks
from support.stepping import gradients, make_parameters, set_gradients, snapshot, train


@contextlib.contextmanager
def described():
    """Lists the parameters for which a slot is made."""
    made, make = [], binding._make_slot

    def record(entry, kind, parameter, *tensors):
        made.append(parameter)
        return make(entry, kind, parameter, *tensors)

    with mock.patch.object(binding, "_make_slot", record):
        yield made


def step_at_random(place=lambda tensor: tensor, **options):
    """Beside torch.optim, with idle parameters, new gradients, new rates, and groups that grow and trade parameters."""
    wholes = make_parameters(shapes=[(6, 3), (6, 3), (5,)] * 4)
    parameters = [torch.nn.Parameter(place(whole.detach().clone())) for whole in wholes]
    ours = ost.AdamW([{"params": parameters[:4]}, {"params": parameters[4:8], "weight_decay": 0.3}], **options)
    theirs = torch.optim.AdamW([{"params": wholes[:4]}, {"params": wholes[4:8], "weight_decay": 0.3}])
    chance = random.Random(0)
    with described() as made:
        for step in range(14):
            share = [0.3, 0.9, 0.0, 1.0][step % 4]
            for index, grad in enumerate(gradients(wholes, step)):
                has_grad = chance.random() < share and (index < 8 or step >= 5)
                wholes[index].grad, parameters[index].grad = (grad, place(grad.clone())) if has_grad else (None, None)
            for optimizer, listed in ((ours, parameters), (theirs, wholes)):
                groups = optimizer.param_groups
                groups[step % 2]["lr"] = 0.1 / (1 + step)
                if step == 5:
                    optimizer.add_param_group({"params": listed[8:]})
                if step % 3 == 0:
                    groups[1]["params"].insert(0, groups[0]["params"].pop(0))
                    groups[0]["params"].append(groups[1]["params"].pop())
            ours.step()
            if ours.max_grad_norm:
                norm = torch.nn.utils.clip_grad_norm_(wholes, ours.max_grad_norm)
                assert ours.grad_norm == pytest.approx(float(norm), rel=1e-6)
            theirs.step()
    assert sorted(map(id, made)) == sorted(map(id, parameters))
    torch.testing.assert_close([each.detach() for each in parameters], [place(each.detach()) for each in wholes])


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
@pytest.mark.parametrize("tier", ["cpu", "nvme", "staged"])
def test_each_parameter_is_described_once(tier, max_grad_norm, tmp_path, monkeypatch):
    monkeypatch.setenv("OPTSTATE_STAGING", str(int(tier == "staged")))
    options = {"offload": "nvme", "offload_dir": tmp_path} if tier == "nvme" else {}
    step_at_random(max_grad_norm=max_grad_norm, **options)


def step_on_two_ranks():
    mesh = init_device_mesh("cpu", (2,))
    step_at_random(shard=True, max_grad_norm=1.0)

    def place(tensor):
        return distribute_tensor(tensor, mesh, [Shard(0) if tensor.ndim == 2 else Replicate()], src_data_rank=None)

    step_at_random(place, max_grad_norm=1.0)
    step_at_random(norm_group=dist.group.WORLD, max_grad_norm=1.0)

    optimizer = train(ost.AdamW(make_parameters(), norm_group=dist.group.WORLD), 1)
    with mock.patch.object(dist, "all_gather", None), mock.patch.object(dist, "all_reduce", None):
        train(optimizer, 2)


def test_so_it_is_on_several_ranks_and_a_step_that_does_not_clip_is_not_collective():
    run_ranks(2, step_on_two_ranks)


def test_state_that_is_changed_while_its_parameter_is_idle_is_followed():
    changes = [
        lambda optimizer, weight: optimizer.state[weight].update(exp_avg=torch.ones(37, 5)),
        lambda optimizer, weight: setattr(optimizer.state[weight]["exp_avg_sq"], "data", torch.ones(37, 5)),
        lambda optimizer, weight: setattr(weight, "data", weight.data * 2),
        lambda optimizer, weight: optimizer.state.pop(weight),
    ]
    results = []
    for kind in (ost.AdamW, torch.optim.AdamW):
        parameters = make_parameters()
        optimizer = train(kind(parameters, lr=0.1), 1)
        for change in changes:
            change(optimizer, parameters[0])
            parameters[0].grad = None
            optimizer.step()
            train(optimizer, 1)
        results.append(snapshot(optimizer))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("drop", [dict.pop, lambda state, weight: state[weight].clear()], ids=["popped", "cleared"])
def test_the_state_of_a_frozen_parameter_can_be_freed(drop):
    parameters = make_parameters()
    optimizer = train(ost.AdamW(parameters), 1)
    moment = weakref.ref(optimizer.state[parameters[0]]["exp_avg"].untyped_storage())
    drop(optimizer.state, parameters[0])
    set_gradients(parameters, 1)
    parameters[0].grad = None
    optimizer.step()
    gc.collect()
    assert moment() is None
