"""ZeRO-1 and tensor parallelism on real processes, against one process that holds everything."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import optstate
import optstate.torch as ost
from optstate._native import optim
from optstate.torch._optim import sharding
from support.ranks import run_ranks
from support.stepping import (
    assert_same_snapshots,
    gradients,
    make_parameters,
    parameters_of,
    set_gradients,
    snapshot,
    train,
)
from support.tensors import assert_same_bits

FUSED = {"max_grad_norm": 1.0, "state_dtype": torch.bfloat16, "lr": 0.1}


def shard_and_compare(folder):
    sharding.GATHER_BYTES = 1003  # several rounds, which cut elements in two
    for staged, options in (("0", {}), ("0", {"offload": "nvme", "offload_dir": folder}), ("1", {})):
        os.environ["OPTSTATE_STAGING"] = staged
        pair = []
        for extra in ({"shard": True, **options}, {}):
            parameters = [*make_parameters(torch.bfloat16), *make_parameters()]
            parameters[4].data = parameters[4].data.contiguous(memory_format=torch.channels_last)
            optimizer = train(ost.AdamW(parameters[:8], **FUSED, **extra), 2)
            optimizer.add_param_group({"params": parameters[8:], "amsgrad": True})
            set_gradients(parameters, 2)
            parameters[0].grad = None
            optimizer.step()
            pair.append(optimizer)
        assert_same_snapshots(*map(snapshot, pair))
        pair[0].load_state_dict(pair[1].state_dict())
        assert_same_snapshots(*(snapshot(train(optimizer, 1)) for optimizer in pair))
    return sum(state["exp_avg"].numel() for state in pair[0].state.values())


def skip_and_refuse():
    rank, parameters = dist.get_rank(), make_parameters()
    optimizer = ost.AdamW(parameters, shard=True, max_grad_norm=1.0)
    set_gradients(parameters, rank)
    with pytest.raises(optstate.MismatchError, match="DistributedDataParallel"):
        optimizer.step()
    assert not optimizer.state
    before = snapshot(train(optimizer, 1))

    for parameter in parameters if rank == 1 else ():
        parameter.grad.fill_(float("inf"))
    optimizer.step()
    assert optimizer.step_skipped

    set_gradients(parameters, 0)
    parameters[rank].grad = None
    with pytest.raises(optstate.MismatchError, match="gradients for the same ones"):
        optimizer.step()

    set_gradients(parameters, 0)
    if rank == 2:
        parameters[0].grad = parameters[0].grad.to_sparse()
    with pytest.raises(optstate.UnsupportedError, match="sparse"):
        optimizer.step()
    assert_same_snapshots(snapshot(optimizer), before)

    frozen = torch.nn.Parameter(torch.zeros(10_000), requires_grad=False)
    optimizer = ost.AdamW([frozen, parameters[3]], shard=True)
    optimizer.step()
    assert optimizer.state[parameters[3]]["exp_avg"].numel() in (23, 24)


def on_three_ranks(folder):
    skip_and_refuse()
    return shard_and_compare(folder)


def test_sharded_steps_give_the_unsharded_bits_and_fail_together(tmp_path):
    held = run_ranks(3, on_three_ranks, tmp_path)
    assert sum(held) == 2 * sum(parameter.numel() for parameter in make_parameters())
    assert max(held) - min(held) <= 2


GLOBAL_SHAPES = [(7, 6), (6, 9), (5,), (1, 4)]
AXES = [0, 1, None, 0]


def cut(tensor, axis, mesh):
    """This rank's shard, and its offset."""
    if axis is None:
        return tensor.clone(), [0] * tensor.ndim
    chunk = -(-tensor.shape[axis] // 2)
    start = mesh.get_local_rank() * chunk
    shard = tensor.narrow(axis, start, min(chunk, tensor.shape[axis] - start)).clone()
    return shard, [start if each == axis else 0 for each in range(tensor.ndim)]


def step_tensor_parallel(mesh, with_dtensors, shard):
    def local(tensor, axis):
        if with_dtensors:
            return distribute_tensor(tensor.clone(), mesh, [Replicate() if axis is None else Shard(axis)])
        return cut(tensor, axis, mesh)[0]

    wholes = make_parameters(torch.bfloat16, GLOBAL_SHAPES)
    parameters = [torch.nn.Parameter(local(whole.detach(), axis)) for whole, axis in zip(wholes, AXES, strict=True)]
    optimizer, reference = ost.AdamW(parameters, shard=shard, **FUSED), ost.AdamW(wholes, **FUSED)
    for parameter, whole, axis in zip(parameters, wholes, AXES, strict=True):
        if axis is not None and not with_dtensors:
            ost.mark_shard(parameter, whole.shape, cut(whole, axis, mesh)[1])
    for step in range(4):
        for parameter, gradient, axis in zip(parameters, gradients(wholes, step), AXES, strict=True):
            parameter.grad = local(gradient, axis)
        if with_dtensors:  # as sequence parallelism leaves a norm's gradient
            parameters[2].grad = DTensor.from_local(parameters[2].grad.to_local() / 2, mesh, [Partial()])
        if step == 2:
            optimizer.load_state_dict(optimizer.state_dict() if shard else reference.state_dict())
        optimizer.step()
        assert optimizer.grad_norm == pytest.approx(train(reference, range(step, step + 1)).grad_norm, rel=1e-12)

    found = snapshot(optimizer)
    for name, expected in snapshot(reference).items():
        if name.endswith("step"):
            assert found[name] == expected
        elif with_dtensors:
            assert_same_bits(found[name].full_tensor(), expected, name)
        else:
            assert_same_bits(found[name], local(expected, AXES[int(name[0])]), name)
    return optimizer


def on_two_by_two():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for with_dtensors in (True, False):
        for shard in (False, mesh.get_group("dp")):
            optimizer = step_tensor_parallel(mesh["tp"], with_dtensors, shard)

    whole = torch.arange(24.0).view(4, 6)
    weight = torch.nn.Parameter(distribute_tensor(whole, mesh["tp"], [Shard(0)]))
    other = ost.Lion([weight])
    for placement in (Shard(1), Replicate()):
        saved = {"step": 1, "exp_avg": distribute_tensor(whole, mesh["tp"], [placement])}
        other.load_state_dict({**other.state_dict(), "state": {0: saved}})
        assert_same_bits(other.state[weight]["exp_avg"], weight.to_local())

    before = snapshot(optimizer)
    optimizer.max_grad_norm = None
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    if dist.get_rank() == 3:
        parameters_of(optimizer)[0].grad[0, 0] = float("inf")
    scaler.step(optimizer)
    assert_same_snapshots(snapshot(optimizer), before)

    with pytest.raises(optstate.MismatchError, match="pass the data-parallel group"):
        ost.AdamW(parameters_of(optimizer), shard=True).step()


def test_clipping_and_rounding_under_tensor_parallelism_match_one_process():
    run_ranks(4, on_two_by_two)


def test_ranks_on_one_host_share_its_cores(monkeypatch):
    monkeypatch.delenv("OPTSTATE_THREADS", raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    assert optim.threads(0) == len(os.sched_getaffinity(0))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(os.cpu_count()))
    assert optim.threads(0) == 1
    monkeypatch.setenv("OPTSTATE_THREADS", "3")
    assert optim.threads(0) == 3
