"""Saves of tensors on a GPU: what is pinned and copied, who waits for whom, and the checksums of replicas."""

import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import optstate
import optstate.torch as ost
from optstate.torch._checkpoint.save import checksums, downloads, job
from optstate.torch._core.placement import box_place
from support.gpu import USES_STAND_IN, run_nccl_ranks
from support.tensors import assert_same_bits

MIB = 1 << 20
needs_counters = pytest.mark.skipif(not USES_STAND_IN, reason="only the stand-in counts waits and holds copies back")
SAVES = {
    "blocking": lambda state, path: ost.save(state, path),
    "eager": lambda state, path: ost.async_save(state, path).result(),
    "lazy": lambda state, path: ost.async_save(state, path, snapshot="lazy").result(),
}


@pytest.fixture(autouse=True)
def _nothing_pinned():
    downloads._spare.clear()
    yield
    downloads._spare.clear()


def make_model(dtype=torch.float32, rows=40):
    torch.manual_seed(0)
    with torch.device("cpu"):
        model = nn.Module()
        model.weight = model.tied = nn.Parameter(torch.randn(rows, 1024).to(dtype))
        model.turned = nn.Parameter(torch.randn(1024, rows + 1).to(dtype).t())
        model.bias = nn.Parameter(torch.randn(7).to(dtype))
        model.register_buffer("running_mean", torch.zeros(5))
    return model


def step(optimizer):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()


def make_state(gpu, make=torch.optim.AdamW, dtype=torch.float32, rows=40, **options):
    model = make_model(dtype, rows).to(gpu.device)
    optimizer = make(model.parameters(), lr=0.25, **options)
    step(optimizer)
    return {"model": model, "optimizer": optimizer, "loose": torch.arange(6.0, device=gpu.device)[::2]}


def on_host(state):
    names = [name for name, _ in state["model"].named_parameters()]
    tensors = {f"model/{name}": tensor for name, tensor in state["model"].state_dict().items()}
    for index, entry in state["optimizer"].state_dict()["state"].items():
        tensors |= {f"optimizer/state/{names[index]}/{field}": tensor for field, tensor in entry.items()}
    return {name: tensor.to("cpu", copy=True) for name, tensor in (tensors | {"loose": state["loose"]}).items()}


def assert_saved(path, expected):
    tree = ost.read(path)
    for name, tensor in expected.items():
        found = tree
        for key in name.split("/"):
            found = found[key]
        assert_same_bits(found, tensor.contiguous(), name)


@pytest.mark.parametrize("snapshot", ["eager", "lazy"])
@pytest.mark.parametrize("tier", ["stock", "cpu", "nvme"])
def test_a_save_holds_the_moment_of_the_call_on_any_stream_and_default_device(gpu, tmp_path, snapshot, tier):
    options = {"offload": "nvme", "offload_dir": tmp_path} if tier == "nvme" else {}
    with torch.cuda.stream(torch.cuda.Stream()), torch.device(gpu.device):
        state = make_state(gpu, torch.optim.AdamW if tier == "stock" else ost.AdamW, torch.bfloat16, **options)
        for _ in range(2):
            expected, weight = on_host(state), state["model"].weight
            gpu.keep_busy()
            weight.data[3, 3:4].fill_(9)  # still queued at the call. A master takes it in
            for name in {"model/weight", "model/tied", "optimizer/state/weight/master"} & set(expected):
                expected[name][3, 3:4].fill_(9)
            pending = ost.async_save(state, tmp_path / "saved", snapshot=snapshot)
            state["loose"].add_(1), state["model"].running_mean.add_(1)
            if snapshot == "eager":
                weight.data.mul_(2)
            step(state["optimizer"])
            assert_saved(pending.result(), expected)


@pytest.fixture
def held_back():
    """Until it is set, the save's thread does not wait for its copies, so on the stand-in they do not run."""
    gate, wait = threading.Event(), job.Job.wait_for_downloads
    with mock.patch.object(job.Job, "wait_for_downloads", lambda own: gate.wait(60) and wait(own)):
        yield gate
        gate.set()


@needs_counters
def test_a_lazy_save_and_the_next_step_never_wait_on_the_host(gpu, tmp_path, held_back):
    state = make_state(gpu)
    held_back.set()
    with ost.CheckpointManager(tmp_path, save_every=2, snapshot="lazy") as manager:
        manager.save(state, 0).result()
        held_back.clear()
        expected, waiting = on_host(state), []
        wait = gpu.runtime.scheduler.wait
        gpu.runtime.scheduler.wait = lambda *point: (waiting.append(threading.current_thread()), wait(*point))
        manager.step(state, 1, metrics={"loss": state["loose"][1]})
        pending = manager.step(state, 2, metrics={"loss": state["loose"][1]})
        step(state["optimizer"])
        assert threading.current_thread() not in waiting
        torch.cuda.current_stream().synchronize()  # the step runs, and the copies only if it waits for them
        held_back.set()
        assert_saved(pending.result(), expected)


@needs_counters
@pytest.mark.parametrize("change", [lambda p: p.detach()[3, 3:4].add_(1), lambda p: p.data.mul_(2)])
@pytest.mark.parametrize("name", ["weight", "turned"])
def test_a_change_before_the_copy_fails_a_lazy_save(gpu, tmp_path, held_back, change, name):
    state = make_state(gpu)
    pending = ost.async_save(state, tmp_path, snapshot="lazy")
    change(getattr(state["model"], name))
    torch.cuda.current_stream().synchronize()  # the change runs, and the copies stay behind
    step(state["optimizer"])
    held_back.set()
    with pytest.raises(optstate.Error, match=rf"changed before a lazy save had copied them:\n  model/{name}\n"):
        pending.result()


def checksum(local):
    [piece] = downloads.device_pieces(local, box_place(tuple(local.shape)))
    return checksums.Checksums([(piece, False)], None).result()[0]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.complex128])
def test_a_checksum_follows_the_bits_and_their_order_and_not_the_strides(gpu, monkeypatch, dtype):
    monkeypatch.setattr(checksums, "ROW_WORDS", 16)
    monkeypatch.setattr(checksums, "ROWS_AT_ONCE", 4)
    values = (torch.arange(15 * 37) % 251).to(dtype).view(15, 37)
    flat = values.flatten()
    shifted = torch.cat([flat[:1], flat]).to(gpu.device)[1:]
    same = [values.to(gpu.device), values.t().contiguous().to(gpu.device).t(), shifted]
    assert len(set(map(checksum, same))) == 1
    others = [flat, flat.roll(64 // dtype.itemsize), flat.roll(256 // dtype.itemsize), flat.flip(0)]
    for places in ([0], [-1], [3, 7], [3, 67]):
        others.append(flipped := flat.clone())
        flipped.view(torch.uint8)[places] ^= 0x80  # of a float32, the sign
    assert len({checksum(other.to(gpu.device)) for other in others}) == len(others)


@needs_counters
def test_a_checksum_takes_bounded_memory(gpu, monkeypatch):
    monkeypatch.setattr(checksums, "ROWS_AT_ONCE", 1)
    turned = torch.empty(2048, 1024, device=gpu.device).t()
    checksum(turned)
    assert gpu.peak_device_bytes < turned.nbytes + 3 * MIB


def written_by(rank, path):
    return sum(file.stat().st_size for file in path.glob(f"*rank{rank:05}*.safetensors"))


def with_manager(state, path):
    ost.CheckpointManager(path.parent, sigterm=False).save(state, 1).result()


def shares_and_replicas(gpu, folder):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    state = make_state(gpu, rows=1024)
    expected = on_host(state)
    total = sum(tensor.nbytes for name, tensor in expected.items() if name != "model/tied")
    for name, save in (*SAVES.items(), ("lazy again", SAVES["lazy"]), ("run/step-00000001", with_manager)):
        down, collectives = (0, 0) if gpu.is_real else (gpu.bytes_down, len(gpu.collectives))
        save(state, folder / name)
        own = written_by(rank, folder / name)
        assert own < 1.05 * total / ranks
        if not gpu.is_real:
            assert gpu.peak_pinned_bytes <= 1.1 * own
            assert gpu.bytes_down - down <= 1.1 * own
            assert "lazy" not in name or len(gpu.collectives) == collectives
    if rank == 0:
        assert_saved(folder / "lazy again", expected)

    state = make_state(gpu, ost.AdamW, torch.bfloat16, rows=600)
    state["model"].running_mean += rank
    state["loose"] = state["loose"].cpu() if rank == 1 else state["loose"]
    expected = on_host(state)
    for name in ("blocking", "lazy", "lazy"):
        SAVES[name](state, folder / "masters")
        if rank == 0:
            assert_saved(folder / "masters", expected)
    loaded = make_model(torch.bfloat16, rows=600)
    ost.load({"model": loaded}, folder / "masters")
    assert loaded.running_mean.tolist() == [rank] * 5

    state = make_state(gpu)
    SAVES["lazy"](state, folder / "equal")
    moment = state["optimizer"].state[state["model"].turned]["exp_avg"]
    if rank == ranks - 1:
        moment[17, 500:501].neg_()
    for save in SAVES.values() if ranks > 1 else ():
        with pytest.raises(optstate.MismatchError, match=r"ranks:\n  optimizer/state/turned/exp_avg \(ranks 0 and"):
            save(state, folder / "differing")


def test_each_rank_pins_and_copies_only_what_it_writes_and_replicas_are_compared(tmp_path):
    run_nccl_ranks(shares_and_replicas, tmp_path, ranks=4)


@needs_counters
def test_one_buffer_is_used_again_and_written_with_no_second_copy(gpu, tmp_path, held_back):
    state = {"weight": nn.Parameter(torch.ones(MIB, device=gpu.device))}
    ost.save(state, tmp_path)
    [buffer] = downloads._spare
    pending = ost.async_save(state, tmp_path)
    buffer.reserve(4 * MIB, gpu.device).zero_()  # a snapshot of the buffer would have been taken by now
    held_back.set()
    assert not ost.read(pending.result())["weight"].any()
    assert gpu.pinnings == 1


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_dcps_writer_takes_tensors_from_the_device(gpu, tmp_path):
    model = make_model().to(gpu.device)
    dcp.save({"model": model.state_dict()}, storage_writer=ost.StorageWriter(tmp_path), no_dist=True)
    assert_saved(tmp_path, {f"model/{name}": tensor for name, tensor in make_model().state_dict().items()})
    assert gpu.is_real or gpu.peak_pinned_bytes <= 1.1 * written_by(0, tmp_path)


@pytest.mark.parametrize("snapshot", ["eager", "lazy"])
@pytest.mark.parametrize("compress", [False, True])
def test_frozen_weights_are_reused_until_they_are_edited(gpu, tmp_path, snapshot, compress):
    state = make_state(gpu, ost.AdamW, torch.bfloat16)
    frozen = state["model"].frozen = nn.Parameter(torch.randn(100, 1024).to(gpu.device), requires_grad=False)
    manager = ost.CheckpointManager(tmp_path, snapshot=snapshot, compress=compress, sigterm=False, rng=False)
    for number in range(1, 5):
        step(state["optimizer"])
        frozen.data[7, 7:8].add_(number == 4)
        assert_saved(path := manager.save(state, number).result(), on_host(state))
        assert max(file.stat().st_nlink for file in path.iterdir()) == 1 + (number == 3)
