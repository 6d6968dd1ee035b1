"""Clipping and loss scaling on a model that ranks hold in parts, against PyTorch in one process."""

import copy
import itertools
import math
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.amp import GradScaler
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import optstate
import optstate.torch as ost
from optstate.torch._core.placement import local_part, local_tensor
from optstate.torch._optim import replicas
from support.ranks import run_ranks
from support.stepping import gradients, make_parameters, set_gradients, train

# Two stages of equal shapes and equal first weights. The last parameter is tied: both stages hold it.
SHAPES = [(6, 4), (5,), (1,), (6, 4), (5,), (1,), (8, 3)]
STAGES = [[0, 1, 2, 6], [3, 4, 5, 6]]
SETTINGS = {"lr": 0.1, "momentum": 0.9}
SCALING = {"init_scale": 256.0, "growth_interval": 2}
ON_DEVICE = {"optimizer": {"type": "SGD", "params": {"lr": 1.0}}, "gradient_clipping": 1.0}
SCALERS = [(kind, unscale) for kind in (GradScaler, ShardedGradScaler) for unscale in (False, True)]


def whole_model():
    wholes = make_parameters(shapes=SHAPES)
    wholes[1].data.fill_(1)
    for first, second in zip(wholes[:3], wholes[3:6], strict=True):
        second.data.copy_(first.data)
    return wholes


def whole_gradients(wholes, step, overflows):
    grads = gradients(wholes, step)
    grads[1].fill_(step + 1)  # as uniform as its weight
    grads[6][:7] = 0
    if step == 0:
        grads[6].zero_()  # nothing shows the tie yet
    if step == 2 and overflows:
        grads[3][-1, -1] = math.inf
    if step == 3:
        grads[:3] = [None] * 3
        grads[6] = None
    return grads


def part_of(tensor, way, mesh):
    """Matrices are cut by rows over the mesh, and vectors are replicated."""
    tensor = tensor.detach().clone()
    if way == "dtensor":
        return distribute_tensor(tensor, mesh, [Shard(0) if tensor.ndim == 2 else Replicate()], src_data_rank=None)
    return tensor.chunk(2)[mesh.get_local_rank()].clone() if way != "whole" and tensor.ndim == 2 else tensor


def make_stage(wholes, numbers, way, mesh):
    stage = {number: torch.nn.Parameter(part_of(wholes[number], way, mesh)) for number in numbers}
    for number, parameter in stage.items():
        if way == "marked" and parameter.ndim == 2:
            ost.mark_shard(parameter, SHAPES[number], (mesh.get_local_rank() * len(parameter), 0))
    return stage


def scaled_step(scaler, unscale, *optimizers):
    for optimizer in optimizers:
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
    scaler.update()


def compare_with_one_process(numbers, way, mesh, scaling=None, max_grad_norm=1.0, **options):
    wholes = whole_model()
    stage = make_stage(wholes, numbers, way, mesh)
    optimizer = ost.SGD(stage.values(), **SETTINGS, max_grad_norm=max_grad_norm, **options)
    reference, its_scaler = torch.optim.SGD(wholes, **SETTINGS), GradScaler("cpu", **SCALING)
    kind, unscale = scaling or (GradScaler, False)
    scaler = kind("cpu", **SCALING, enabled=bool(scaling))
    for step in range(6):
        for number, grad in enumerate(whole_gradients(wholes, step, bool(scaling))):
            wholes[number].grad = None if grad is None else its_scaler.scale(grad)
            if number in stage:
                stage[number].grad = None if grad is None else part_of(scaler.scale(grad), way, mesh)
        if step == 4 and numbers == STAGES[1] and options.get("norm_group"):
            optimizer.add_param_group({"params": []})  # on this stage alone
        its_scaler.unscale_(reference)
        norm = torch.nn.utils.clip_grad_norm_(wholes, max_grad_norm or math.inf).item()
        scaled_step(its_scaler, False, reference)
        scaled_step(scaler, unscale, optimizer)

        case = f"step {step} of {way}, {scaling}, {max_grad_norm}, {options}"
        assert optimizer.step_skipped == (not math.isfinite(norm)), case
        assert not max_grad_norm or optimizer.grad_norm == pytest.approx(norm, rel=1e-6), case
        assert not scaling or scaler.state_dict() == its_scaler.state_dict(), case
        for number, parameter in stage.items():
            expected = local_tensor(part_of(wholes[number], way, mesh))
            torch.testing.assert_close(local_tensor(parameter).data, expected, msg=case)


def match_under_every_layout():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "inner"))
    inner, stage, everything = mesh["inner"], STAGES[mesh.get_local_rank("pp")], range(len(SHAPES))
    layouts = [
        (everything, "whole", {}),
        (everything, "whole", {"shard": True}),
        (everything, "dtensor", {}),
        (everything, "marked", {}),
        (everything, "marked", {"norm_group": inner}),
        (everything, "marked", {"shard": mesh["pp"]}),
    ]
    for group in (mesh["pp"], dist.group.WORLD):
        layouts += [(stage, way, {"norm_group": group}) for way in ("whole", "dtensor", "marked")]
        layouts.append((stage, "whole", {"norm_group": group, "shard": inner}))
    for way in ("dtensor", "marked"):  # the other stage is not split
        layouts.append((stage, way if stage == STAGES[0] else "whole", {"norm_group": mesh["pp"]}))
    for number, (numbers, way, options) in enumerate(layouts):
        compare_with_one_process(numbers, way, inner, **options)
        compare_with_one_process(numbers, way, inner, SCALERS[number % 4], **options)
        if way != "whole" or options:
            compare_with_one_process(numbers, way, inner, SCALERS[(number + 1) % 4], None, **options)
    compare_with_one_process(stage, "whole", inner, (ShardedGradScaler, False), None)


def test_every_layout_clips_and_scales_as_one_process_does():
    run_ranks(4, match_under_every_layout)


def train_wrapped_models():
    rank = dist.get_rank()
    hybrid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    wrappers = {
        "ddp": torch.nn.parallel.DistributedDataParallel,
        "fsdp2": lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (4,))),
        "hsdp": lambda model: fully_shard(model, mesh=hybrid),
    }
    for (name, wrap), (kind, unscale) in zip(wrappers.items(), SCALERS, strict=False):
        torch.manual_seed(0)
        whole = torch.nn.Sequential(torch.nn.Linear(3, 6), torch.nn.Linear(6, 2))
        model = wrap(copy.deepcopy(whole))
        layers = list(getattr(model, "module", model))
        optimizers = [ost.SGD(layer.parameters(), **SETTINGS, max_grad_norm=0.1) for layer in layers]
        references = [torch.optim.SGD(layer.parameters(), **SETTINGS) for layer in whole]
        scaler, its_scaler = kind("cpu", **SCALING), GradScaler("cpu", **SCALING)
        for step in range(4):
            inputs = torch.randn(4, 2, 3)
            model.zero_grad(), whole.zero_grad()
            scaler.scale(model(inputs[rank]).square().mean()).backward()
            its_scaler.scale(whole(inputs).square().mean()).backward()
            if step == 1:
                whole[0].weight.grad[0, 0] = math.inf
                if rank == 0 or name == "ddp":
                    local_tensor(layers[0].weight.grad)[0, 0] = math.inf
            for layer, reference in zip(whole, references, strict=True):
                its_scaler.unscale_(reference)
                torch.nn.utils.clip_grad_norm_(layer.parameters(), 0.1)
            scaled_step(its_scaler, False, *references)
            scaled_step(scaler, unscale, *optimizers)
            assert scaler.state_dict() == its_scaler.state_dict(), name
        for parameter, expected in zip(model.parameters(), whole.parameters(), strict=True):
            torch.testing.assert_close(local_tensor(parameter).data, local_part(parameter, expected.data, name))

    for kind in (ShardedGradScaler, GradScaler):
        model = FullyShardedDataParallel(torch.nn.Linear(4, 4), device_id=torch.device("cpu"))
        optimizer, scaler = ost.SGD(model.parameters()), kind("cpu", init_scale=8.0)
        scaler.scale(model(torch.ones(4)).sum()).backward()
        next(model.parameters()).grad[0] = math.inf if rank == 3 else 1
        scaled_step(scaler, False, optimizer)
        if kind is ShardedGradScaler:
            assert optimizer.step_skipped and scaler.get_scale() == 4
        else:
            with pytest.raises(optstate.MismatchError, match="ShardedGradScaler"):
                scaled_step(scaler, False, optimizer)


def test_two_optimizers_under_one_scaler_match_one_process_under_ddp_and_fsdp():
    run_ranks(4, train_wrapped_models)


def refuse_what_would_be_wrong():
    replicas.PATIENCE = 60
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "inner"))
    inner, stage = mesh["inner"], STAGES[mesh.get_local_rank("pp")]
    layouts = [("whole", False), ("whole", inner), ("dtensor", False), ("marked", False)]
    for seed, ((way, shard), clips) in enumerate(itertools.product(layouts, (True, False))):
        if way == "marked" and not clips:  # all ranks share an overflow
            continue
        wholes = whole_model()
        parameters = make_stage(wholes, stage, way, inner)
        optimizer = ost.SGD(parameters.values(), shard=shard, max_grad_norm=1.0 if clips else None)
        scaler = GradScaler("cpu", enabled=not clips)
        for number, parameter in parameters.items():
            parameter.grad = part_of(scaler.scale(gradients(wholes, seed)[number]), way, inner)
        with pytest.raises(optstate.MismatchError, match="norm_group="):
            for _ in range(2):
                scaled_step(scaler, False, optimizer)
        assert not hasattr(optimizer, "grad_scale")
        for group in (False, inner) if way == "marked" else ():  # neither reaches the other stage
            with pytest.raises(optstate.MismatchError, match="same shards"):
                ost.SGD(parameters.values(), max_grad_norm=1.0, norm_group=group).step()

    parameters = make_parameters()
    alone = pickle.loads(pickle.dumps(ost.SGD(parameters, max_grad_norm=1.0, norm_group=False)))
    train(alone, range(4 * dist.get_rank(), 4 * dist.get_rank() + 4))

    optimizer = ost.SGD(parameters, max_grad_norm=1.0 if stage == STAGES[0] else None, norm_group=mesh["pp"])
    with pytest.raises(optstate.MismatchError, match="max_grad_norm must be the same"):
        train(optimizer, 1)
    optimizer.max_grad_norm = 1.0
    scaler = GradScaler("cpu", init_scale=2.0 if dist.get_rank() < 2 else 4.0)
    scaler.scale(torch.ones(()))
    with pytest.raises(optstate.MismatchError, match="loss scales differ"):
        scaler.step(optimizer)
    optimizer.grad_scale, optimizer.found_inf = torch.tensor(2.0), torch.tensor(float(stage == STAGES[1]))
    if stage == STAGES[0]:
        with pytest.raises(optstate.UnsupportedError, match="cannot be told"):
            optimizer.step()
    else:
        optimizer.step()
    with pytest.raises(optstate.UnsupportedError, match="norm_group"):
        copy.deepcopy(optimizer)
    with pytest.raises(optstate.ArgumentError, match="norm_group"):
        ost.SGD(parameters, norm_group=mesh)

    with pytest.raises(optstate.MismatchError, match="norm_group="):
        train(ost.optimizer_from_config(ON_DEVICE, parameters), range(stage[0], stage[0] + 2))
    train(ost.optimizer_from_config(ON_DEVICE, parameters, norm_group=False), range(stage[0], stage[0] + 2))
    with pytest.warns(ost.ConfigWarning, match="norm_group"):
        assert type(ost.optimizer_from_config(ON_DEVICE, parameters, norm_group=mesh["pp"])) is ost.SGD

    # Each rank's part of the gradient is finite, and their sum is not.
    weight = torch.nn.Parameter(distribute_tensor(torch.ones(2, dtype=torch.float16), inner, [Replicate()]))
    weight.grad = DTensor.from_local(torch.full((2,), 40000.0, dtype=torch.float16), inner, [Partial()])
    optimizer, scaler = ost.SGD([weight]), GradScaler("cpu", init_scale=8.0)
    scaler.scale(torch.ones(()))
    scaled_step(scaler, False, optimizer)
    assert optimizer.step_skipped and scaler.get_scale() == 4


def test_stages_without_a_norm_group_and_ranks_that_disagree_are_refused():
    run_ranks(4, refuse_what_would_be_wrong)


def step_as_replicas():
    replicas.PATIENCE = 0.2
    parameters = make_parameters()
    optimizer, scaler = ost.SGD(parameters, max_grad_norm=1.0), GradScaler("cpu")
    extra = ost.SGD(make_parameters(shapes=[(3,)]), max_grad_norm=1.0)
    scaler.scale(torch.ones(()))
    for step in range(replicas.FIRST_STEPS):
        dist.barrier()  # as DDP's backward pass is
        if dist.get_rank() == 0:
            train(extra, range(step, step + 1))
        set_gradients(parameters, step)
        with mock.patch.object(dist, "all_gather", None), mock.patch.object(dist, "all_reduce", None):
            scaled_step(scaler, False, optimizer)
    dist.barrier()
    store = dist.distributed_c10d._get_default_store()
    keys = store.num_keys()
    for step in range(20, 23):
        set_gradients(parameters, step)
        scaled_step(scaler, False, optimizer)
    return store.num_keys() - keys, optimizer.step_skipped


def test_replicas_make_no_collective_and_one_rank_may_step_alone():
    assert run_ranks(3, step_as_replicas) == [(0, False)] * 3


def test_a_configs_fused_optimizer_is_clipped_by_the_unscaled_norm():
    weight, scaler = torch.nn.Parameter(torch.zeros(4)), GradScaler("cpu")
    optimizer = ost.optimizer_from_config(ON_DEVICE, [weight], fused=True)
    scaler.scale(weight.sum()).backward()
    scaler.step(optimizer)
    torch.testing.assert_close(weight.data, torch.full((4,), -0.5))
