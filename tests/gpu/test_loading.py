"""Loads into tensors on a device."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import optstate
import optstate.torch as ost
from optstate.torch._checkpoint.load import targets
from optstate.torch._core import staging
from support.gpu import run_nccl_ranks
from support.sharing import ELEMS, WEIGHTS, random_weights, rig_the_trial
from support.tensors import assert_same_bits
from support.training import flip_a_bit

SLOT_BYTES = 1 << 16


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(targets, "SLOT_BYTES", SLOT_BYTES)
    ost.save({"model": random_weights(0)}, tmp_path / "saved")
    return tmp_path / "saved"


def assert_loaded(model):
    for found, expected in zip(model, random_weights(0), strict=True):
        assert_same_bits(found.cpu(), expected)


def test_a_load_goes_through_two_slots(gpu, saved):
    model = random_weights(9).to(gpu.device)
    with torch.cuda.stream(torch.cuda.Stream(gpu.device)), torch.no_grad():
        gpu.keep_busy()
        model[0].add_(1)
        ost.load({"model": model}, saved)
    torch.cuda.synchronize()
    assert_loaded(model)
    assert gpu.is_real or gpu.peak_pinned_bytes == 2 * SLOT_BYTES


def test_any_stream_may_use_what_has_been_loaded(gpu, saved):
    model = random_weights(9).to(gpu.device)
    ost.load({"model": model}, saved)
    with torch.cuda.stream(torch.cuda.Stream(gpu.device)):
        assert_loaded(model)


def test_views_and_other_dtypes_are_filled(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(targets, "SLOT_BYTES", 256)
    whole = torch.arange(35.0 * 9).view(35, 9)
    ost.save({"turned": whole, "gaps": whole, "wide": whole.half(), "part": whole, "none": whole[:0]}, tmp_path)
    around = torch.zeros(35, 18, device=gpu.device)
    state = {
        "turned": torch.zeros(9, 35, device=gpu.device).t(),
        "gaps": around[:, ::2],
        "wide": torch.zeros(35, 9, dtype=torch.float64, device=gpu.device),
        "part": ost.mark_shard(torch.zeros(30, 4, device=gpu.device), (35, 9), (5, 3)),
        "none": torch.zeros(0, 9, device=gpu.device),
    }
    ost.load(state, tmp_path)
    expected = [whole, whole, whole.half().double(), whole[5:, 3:7], whole[:0]]
    for (name, found), tensor in zip(state.items(), expected, strict=True):
        assert_same_bits(found.cpu(), tensor, name)
    assert not around[:, 1::2].any()


def test_a_device_without_streams_takes_whole_tensors(gpu, saved, monkeypatch):
    monkeypatch.setattr(staging, "ASYNCHRONOUS", ())
    model = random_weights(9).to(gpu.device)
    ost.load({"model": model}, saved)
    assert gpu.is_real or not gpu.pinnings
    assert_loaded(model)


def test_no_copy_is_left_running_by_a_damaged_checkpoint(gpu, saved):
    flip_a_bit(saved)
    model = random_weights(9).to(gpu.device)
    with pytest.raises(optstate.CorruptError):
        ost.load({"model": model}, saved)
    assert gpu.is_real or not gpu.pending()


def test_dcp_loads_through_our_reader(gpu, saved):
    model = random_weights(9).to(gpu.device)
    with torch.device(gpu.device):
        dcp.load({"model": model.state_dict()}, storage_reader=ost.StorageReader(saved), no_dist=True)
    assert_loaded(model)


def load_replicas(gpu, path, on_host):
    counted, model = rig_the_trial(), random_weights(9).to("cpu" if on_host else gpu.device)
    torch.cuda.synchronize()
    # With three ranks, two form a team without the first.
    state = {"model": model} if dist.get_rank() or dist.get_world_size() < 3 else {}
    with torch.device(gpu.device), torch.cuda.stream(torch.cuda.Stream(gpu.device)):
        ost.load(state, path)
    if state:
        assert_loaded(model)
    return counted.read


@pytest.mark.parametrize(("ranks", "on_host"), [(2, False), (3, False), (2, True)])
def test_replicas_are_read_once_and_passed_on_by_nccl(saved, ranks, on_host):
    assert sum(run_nccl_ranks(load_replicas, saved, on_host, ranks=ranks)) < 1.1 * 4 * ELEMS * WEIGHTS


def test_rows_that_were_added_on_the_device_keep_their_values(gpu, tmp_path):
    ost.save({"embed": (saved := torch.randn(5, 8))}, tmp_path)
    state = {"embed": (start := torch.randn(7, 8)).to(gpu.device)}
    ost.load(state, tmp_path, grow="embed")
    assert torch.equal(state["embed"].cpu(), torch.cat([saved, start[5:]]))
