"""Our optimizers with their parameters on a GPU, against the same steps on the CPU."""

import contextlib
import copy
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import optstate
import optstate.torch as ost
from optstate._native import optim
from optstate.torch._core.placement import local_tensor
from optstate.torch._optim import native, pipeline
from support.gpu import USES_STAND_IN, run_nccl_ranks
from support.stepping import SHAPES, assert_same_snapshots, gradients, make_parameters, parameters_of, snapshot, train
from support.tensors import assert_same_bits

LARGE = [*SHAPES, (7, 100_001)]
BUCKET_BYTES = 8 * optim.BLOCK_ELEMS
FUSED = {"max_grad_norm": 1.0, "state_dtype": torch.bfloat16, "lr": 0.1}
needs_counters = pytest.mark.skipif(not USES_STAND_IN, reason="only the stand-in shows which copies are queued")


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(pipeline, "MOST_BUCKET_BYTES", BUCKET_BYTES)


def on_ssd(folder):
    return {"offload": "nvme", "offload_dir": folder, "offload_buffer_bytes": 1 << 20}


def moved(parameters, place):
    return [torch.nn.Parameter(place(parameter.detach().clone())) for parameter in parameters]


def train_on(gpu, optimizer, steps, step=None, wholes=None, place=None):
    """The gradients are written late, and freed as soon as the step returns."""
    parameters = parameters_of(optimizer)
    for number in range(steps) if isinstance(steps, int) else steps:
        with torch.device("cpu"):
            grads = gradients(wholes or parameters, number)
        grads = [place(grad) if place else grad.to(each.device) for grad, each in zip(grads, parameters, strict=True)]
        gpu.keep_busy()
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(grad)
        (step or type(optimizer).step)(optimizer)
        optimizer.zero_grad()
    return optimizer


def assert_same_as_on_the_cpu(optimizer, reference):
    found = snapshot(optimizer)
    assert [name for name, tensor in found.items() if not tensor.is_cpu and not name.endswith("weight")] == []
    assert_same_snapshots({name: tensor.cpu() for name, tensor in found.items()}, snapshot(reference))
    assert optimizer.grad_norm == reference.grad_norm


@pytest.mark.parametrize("tier", ["cpu", "nvme"])
@pytest.mark.parametrize(
    ("kind", "dtype", "settings"),
    [
        (ost.AdamW, torch.bfloat16, FUSED),
        (ost.Adam, torch.float32, {"amsgrad": True}),
        (ost.Adagrad, torch.float16, {}),
    ],
)
def test_gives_the_bits_of_the_cpu(gpu, kind, dtype, settings, tier, tmp_path):
    wholes, options = make_parameters(dtype, LARGE), on_ssd(tmp_path) if tier == "nvme" else {}
    optimizer = kind(moved(wholes, lambda each: each.to(gpu.device)), **settings, **options)
    assert_same_as_on_the_cpu(train_on(gpu, optimizer, 3), train(kind(wholes, **settings), 3))


@pytest.mark.parametrize("setting", ["default device", "side stream", "strides", "several devices"])
def test_gives_them_in_any_setting(gpu, setting):
    wholes = make_parameters(torch.bfloat16, LARGE)
    stream = torch.cuda.stream(torch.cuda.Stream(gpu.device)) if setting == "side stream" else contextlib.nullcontext()
    with stream:
        parameters = moved(wholes, lambda each: each.to(gpu.device))
        if setting == "strides":
            parameters[4].data = parameters[4].data.contiguous(memory_format=torch.channels_last)
            parameters[5].data = parameters[5].data.t().contiguous().t()
            parameters[3].data = parameters[3].data.repeat_interleave(2)[::2]
        if setting == "several devices":
            last = torch.device("cuda", torch.cuda.device_count() - 1)
            parameters[0], parameters[4] = moved(wholes[:1], lambda each: each.to(last)) + moved(
                wholes[4:5], torch.clone
            )
        with gpu.device if setting == "default device" else contextlib.nullcontext():
            optimizer = train_on(gpu, ost.AdamW(parameters, **FUSED), 2)
            optimizer.load_state_dict(optimizer.state_dict())
            train_on(gpu, optimizer, range(2, 3))
        assert_same_as_on_the_cpu(optimizer, train(ost.AdamW(wholes, **FUSED), 3))


def test_follows_weights_that_are_changed_or_moved(gpu):
    pair = [ost.AdamW(make_parameters(torch.bfloat16, LARGE), **FUSED) for _ in range(2)]
    for step, device in enumerate(["cpu", gpu.device, gpu.device, "cpu"]):
        for optimizer, target in zip(pair, (device, "cpu"), strict=True):
            for parameter in parameters_of(optimizer):
                parameter.data = parameter.data.to(target)
                parameter.data.clamp_(-1 + step / 8, 1)
            train_on(gpu, optimizer, range(step, step + 1))
    assert_same_as_on_the_cpu(*pair)


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_a_scaler_unscales_and_skips(gpu, max_grad_norm):
    pair = []
    for device in (gpu.device, torch.device("cpu")):
        parameters = moved(make_parameters(torch.float16, LARGE), lambda each, device=device: each.to(device))
        scaler, skipped = torch.amp.GradScaler(device.type, init_scale=4.0), []

        def step(optimizer, scaler=scaler, skipped=skipped, last=parameters[-1]):
            scaler.scale(torch.ones((), device=last.device))
            if len(skipped) == 1:
                last.grad[-1, -1:].fill_(float("inf"))
            scaler.step(optimizer)
            scaler.update()
            skipped.append(optimizer.step_skipped)

        pair.append(train_on(gpu, ost.AdamW(parameters, max_grad_norm=max_grad_norm), 3, step))
        assert (skipped, scaler.get_scale()) == ([False, True, False], 2)
    assert_same_as_on_the_cpu(*pair)


def test_parameters_that_share_memory_both_count(gpu):
    weight = torch.zeros(200_000, device=gpu.device)
    twins = [torch.nn.Parameter(weight) for _ in range(5)]
    for twin in twins:
        twin.grad = torch.ones_like(weight)
    ost.SGD(twins, lr=1).step()
    assert weight.cpu().unique().tolist() == [-5]


def test_a_bad_setting_changes_nothing_and_a_later_failure_is_remembered(gpu):
    wholes = make_parameters(shapes=LARGE[::-1])
    optimizer = train_on(gpu, ost.AdamW(moved(wholes, lambda each: each.to(gpu.device))), 1)
    with mock.patch.dict(optimizer.param_groups[0], lr=float("nan")), pytest.raises(optstate.ArgumentError):
        train_on(gpu, optimizer, 1)
    assert_same_as_on_the_cpu(optimizer, train(ost.AdamW(wholes), 1))
    optimizer.state[parameters_of(optimizer)[-1]]["step"].fill_(-1)
    with pytest.raises(optstate.ArgumentError, match="step count"):
        optimizer.step()
    with pytest.raises(optstate.StorageError, match="halfway"):
        optimizer.step()


@needs_counters
@pytest.mark.parametrize("tier", ["cpu", "nvme"])
@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_the_three_parts_overlap_through_bounded_memory(gpu, max_grad_norm, tier, tmp_path):
    """Each update but the first and the last two holds on until copies are queued in both directions."""
    buckets, options = 10, on_ssd(tmp_path) if tier == "nvme" else {}
    weight = torch.nn.Parameter(torch.zeros(buckets * BUCKET_BYTES // 4, dtype=torch.bfloat16, device=gpu.device))
    optimizer = train_on(gpu, ost.AdamW([weight], max_grad_norm=max_grad_norm, **options), 1)
    weight.grad = torch.ones_like(weight)
    overlapped, run, pause = [], native.Batch.run, threading.Event()

    def watch(batch, operation, *arguments):
        if operation == native.Operation.STEP:
            for _ in range(2000 if 0 < len(overlapped) < buckets - 2 else 0):
                if {each.direction for each in gpu.pending()} == {"down", "up"}:
                    overlapped.append(True)
                    break
                pause.wait(0.001)
            else:
                overlapped.append(False)
        return run(batch, operation, *arguments)

    pinnings, down, up = gpu.pinnings, gpu.bytes_down, gpu.bytes_up
    with mock.patch.object(native.Batch, "run", watch), mock.patch.object(torch.cuda, "synchronize", None):
        optimizer.step()
    assert overlapped == [False, *[True] * (buckets - 3), False, False]
    assert {each.direction for each in gpu.pending()} == {"up"}, "the step must not wait for the last weights"
    assert (gpu.pinnings, gpu.peak_pinned_bytes) == (pinnings, pipeline.BUFFERS * BUCKET_BYTES)
    assert (gpu.bytes_down - down, gpu.bytes_up - up) == ((3 if max_grad_norm else 2) * weight.nbytes, weight.nbytes)


def sharded(mesh, axis):
    def place(whole):
        local = whole.chunk(mesh.size(), axis)[mesh.get_local_rank()].contiguous().cuda()
        return DTensor.from_local(local, mesh, [Shard(axis)], shape=whole.shape, stride=whole.stride())

    return place


def assert_state_stays_on_the_host(gpu, folder, options):
    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    wholes = make_parameters(torch.bfloat16, [(8, 6), (64, 32)])
    reference = train(ost.AdamW(moved(wholes, torch.clone), **FUSED), 2)
    expected = snapshot(reference)

    def fresh(axis):
        model = torch.nn.ParameterList(moved(wholes, sharded(mesh, axis)))
        return {"model": model, "optimizer": ost.AdamW(model.parameters(), **FUSED, **options)}

    def check(entries, axis):
        for index, entry in enumerate(entries["state"].values()):
            for name in ("master", "exp_avg", "exp_avg_sq"):
                whole, local = expected[f"{index}/{name}"], local_tensor(entry[name])
                assert local.is_cpu and entry[name].is_cpu and entry[name].shape == whole.shape
                assert_same_bits(local, whole.chunk(mesh.size(), axis)[mesh.get_local_rank()], name)

    state = fresh(0)
    model, optimizer = state["model"], train_on(gpu, state["optimizer"], 2, wholes=wholes, place=sharded(mesh, 0))
    sent = gpu.is_real or gpu.bytes_up
    check(optimizer.state_dict(), 0)
    check(copy.deepcopy(optimizer.state_dict()), 0)
    check(get_optimizer_state_dict(model, optimizer), 0)
    optimizer.load_state_dict(optimizer.state_dict())
    set_optimizer_state_dict(model, optimizer, get_optimizer_state_dict(model, optimizer))
    optimizer.load_state_dict(reference.state_dict())
    check(copy.deepcopy(optimizer).state_dict(), 0)
    assert gpu.is_real or gpu.bytes_up == sent

    ost.save(state, folder / "native")
    other = fresh(1)
    ost.load(other, folder / "native")
    check(other["optimizer"].state_dict(), 1)
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder / "dcp")
    other = fresh(1)
    entries = get_optimizer_state_dict(*other.values())
    dcp.load(entries, checkpoint_id=folder / "dcp")
    set_optimizer_state_dict(*other.values(), entries)
    for weight, saved in zip(other["model"], parameters_of(reference), strict=True):
        weight.detach().copy_(sharded(mesh, 1)(saved.detach()))
    check(other["optimizer"].state_dict(), 1)
    if gpu.is_real:  # the stand-in lacks DTensor's own collectives
        other["optimizer"].load_state_dict(optimizer.state_dict())
        check(other["optimizer"].state_dict(), 1)
    ost.save({"model": model, "optimizer": optimizer.state_dict()}, folder / "packed")
    with optstate.open(folder / "packed") as saved:
        assert saved["optimizer/state/1/master"][:].tolist() == expected["1/master"].tolist()


def keep_state_on_the_host(gpu, folder):
    if not gpu.is_real:
        torch.cuda.nccl.version = lambda: (0,)  # for DCP's log
    for name, options in (("ram", {}), ("ssd", on_ssd(folder))):
        assert_state_stays_on_the_host(gpu, folder / name, options)

    wholes = make_parameters(torch.bfloat16)
    parameters = moved(wholes, lambda each: each.to(gpu.device))
    parameters[4].data = parameters[4].data.contiguous(memory_format=torch.channels_last)
    optimizer = train_on(gpu, ost.AdamW(parameters, shard=True, **FUSED), 2)
    reference = train(ost.AdamW(wholes, **FUSED), 2)
    optimizer.grad_norm = pytest.approx(optimizer.grad_norm, rel=1e-12)
    assert_same_as_on_the_cpu(optimizer, reference)

    optimizer = train_on(gpu, ost.AdamW(parameters, max_grad_norm=1.0), 1)
    made = gpu.is_real or len(gpu.collectives)
    train_on(gpu, optimizer, 2)
    assert gpu.is_real or len(gpu.collectives) == made


def test_under_nccl_state_stays_on_the_host_and_reshards(tmp_path):
    run_nccl_ranks(keep_state_on_the_host, tmp_path)
