"""What ranks must agree on in a save or a load, and what happens when one of them fails."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import optstate
import optstate.torch as ost
from optstate import _native
from optstate.torch._checkpoint.save import background, rendezvous, replicas
from support.ranks import run_ranks
from support.training import Net, assert_same_state, flip_a_bit, fresh, train, trained, two_groups, whole_state


def replicas_are_compared(path):
    rank = dist.get_rank()
    odd = torch.zeros(300, 300)
    odd[-1, -1] = rank == 2
    differing = {
        "elements": odd,
        "shape": torch.zeros(rank + 1),
        "value": rank,
        "marked": ost.mark_shard(torch.full((2,), rank), (2,), (0,)),
    }
    for name, item in differing.items():
        with pytest.raises(
            optstate.MismatchError, match=rf"differ between ranks:\n  {name} \(ranks 0 and \d\)\nDeclare"
        ):
            ost.save({"same": torch.ones(3), name: item}, path)
    with pytest.raises(optstate.MismatchError, match=r"model/up\.weight"):
        ost.save({"model": Net(seed=rank)}, path)
    assert not path.exists()

    model = Net()
    model.calls += 10 + rank
    ost.save({"model": model, f"only {rank}": torch.tensor(rank), "big": torch.zeros(1 << 18)}, path)
    with optstate.open(path) as checkpoint:
        assert checkpoint["model/calls"].item() == 10
        assert [checkpoint[f"only {other}"].item() for other in range(3)] == [0, 1, 2]
    assert sum(file.stat().st_size for file in path.iterdir()) < 1.1 * (1 << 20)


def per_rank_entries(path):
    rank = dist.get_rank()
    ost.save({"mine": ost.PerRank({"position": rank, "t": torch.full((rank + 1,), rank)}), "n": 1}, path)
    state = {"mine": ost.PerRank({"position": -1, "t": torch.zeros(rank + 1, dtype=torch.int64)})}
    assert ost.load(state, path).per_rank == []
    assert (state["mine"].value["position"], state["mine"].value["t"].tolist()) == (rank, [rank] * (rank + 1))


def one_failure_is_everyones(path):
    rank = dist.get_rank()
    state = trained()
    ost.save(state, path)
    for call in (ost.save, ost.async_save):
        with pytest.raises(optstate.UnsupportedError, match=r"bad is a builtins\.object"):
            call(state | {"bad": object() if rank == 1 else 0}, path)
    with pytest.raises(optstate.ArgumentError, match="different folders"):
        ost.save(state, f"{path}{rank}")
    with pytest.raises(optstate.Error, match="part"):
        ost.save({"part": ost.mark_shard(torch.ones(1), (4,), (rank,))}, path)

    loaded = fresh()
    before = whole_state(**loaded)
    with pytest.raises(optstate.MismatchError, match="absent: not in the checkpoint"):
        ost.load(loaded | ({"absent": 0} if rank == 2 else {}), path)
    ost.save(trained(seed=1), path.with_name("other"))
    with pytest.raises(optstate.StorageError, match="different saves"):
        ost.load(loaded, path.with_name("other") if rank else path)
    assert_same_state(whole_state(**loaded), before)

    if rank == 0:
        flip_a_bit(path)
    dist.barrier()
    with pytest.raises(optstate.CorruptError):
        ost.load(loaded if rank == 1 else {}, path)


def idle_ranks_and_reused_plans(path):
    rank, plans = dist.get_rank(), []
    find_shares = replicas._find_shares
    replicas._find_shares = lambda *arguments: plans.append(1) or find_shares(*arguments)
    for value, size in [(1, 3), (2, 3), (3, 4)]:
        ost.save({"t": ost.mark_shard(torch.full((size,), value), (size,), (0,))} if rank else {}, path)
        state = {"t": torch.zeros(size, dtype=torch.int64)} if rank != 1 else {}
        ost.load(state, path)
        assert rank == 1 or state["t"].tolist() == [value] * size
    assert len(plans) == 2
    pair = dist.new_group([1, 2])
    if rank:
        ost.save({"n": 5}, path.with_name("pair"), group=pair)
    else:
        ost.save({"n": 6}, path.with_name("alone"), collective=False)
    dist.barrier()
    assert [optstate.open(path.with_name(name))["n"] for name in ("pair", "alone")] == [5, 6]


def pytorchs_own_wrappers(path):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def redundant(seed, lr):
        model = Net(seed)
        optimizer = ZeroRedundancyOptimizer(two_groups(model), torch.optim.AdamW, lr=lr)
        return {"model": nn.parallel.DistributedDataParallel(model), "optimizer": optimizer}

    saved, stock, loaded = redundant(0, 0.01), fresh(), redundant(9, 0.5)
    train(**saved)
    with pytest.raises(optstate.ArgumentError, match="ZeroRedundancyOptimizer keeps part of its state"):
        ost.save(saved, path, collective=False)
    ost.save(saved, path)
    assert ost.load(stock, path) == ost.load(loaded, path) == ost.LoadReport()
    torch.testing.assert_close(whole_state(**stock), whole_state(**trained()))
    for state in (saved, loaded):
        train(**state, start=2)
    assert_same_state(whole_state(loaded["model"]), whole_state(saved["model"]))

    for use_orig_params in (False, True):
        inner = Net()
        model = FullyShardedDataParallel(inner, device_id=torch.device("cpu"), use_orig_params=use_orig_params)
        optimizer = torch.optim.AdamW(model.parameters())
        for state in ({"model": model}, {"model": inner}, {"optimizer": optimizer}):
            with pytest.raises(optstate.UnsupportedError, match="FSDP1"):
                ost.save(state, path)


def async_saves_meet_through_the_store(path):
    state = trained(ost.AdamW, shard=True)
    expected = whole_state(**state)
    for snapshot in ("eager", "lazy"):
        pending = ost.async_save(state, path, snapshot=snapshot)
        train(**state)  # whose collectives run while the save does
        ost.load(state, pending.result())
        assert_same_state(whole_state(**state), expected)


@pytest.mark.parametrize(
    "scenario",
    [
        replicas_are_compared,
        one_failure_is_everyones,
        idle_ranks_and_reused_plans,
        pytorchs_own_wrappers,
        async_saves_meet_through_the_store,
    ],
)
def test_on_three_ranks(tmp_path, scenario):
    run_ranks(3, scenario, tmp_path / "saved")


def test_per_rank_entries_load_at_the_same_count_and_are_reported_at_another(tmp_path):
    run_ranks(2, per_rank_entries, tmp_path)
    state = {"mine": ost.PerRank({"position": -1}), "n": 0}
    with pytest.warns(optstate.CheckpointWarning, match="mine was saved for each of 2 ranks"):
        report = ost.load(state, tmp_path)
    assert (report.per_rank, report.missing, state["mine"].value, state["n"]) == (["mine"], [], {"position": -1}, 1)
    assert optstate.open(tmp_path)["mine/1/position"] == 1


def die_in_the_second_save(folder, in_background):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    state = trained(ost.AdamW, shard=True)
    manager = ost.CheckpointManager(folder, keep=1, timeout=1, sigterm=False)
    manager.save(state, 2).result()
    rendezvous.BEAT_SECONDS, rendezvous.SILENCE_SECONDS = 0.05, 1.5
    expected = whole_state(**state)
    train(**state)
    if dist.get_rank() == 2:
        _native.save_part = background._release_once_copied = die
    start = time.monotonic()
    with pytest.raises(optstate.StorageError):
        manager.save(state, 4).result() if in_background else ost.save(state, manager.path(2))
    assert time.monotonic() - start < 30
    return expected


def resume(folder):
    state = fresh(ost.AdamW, shard=True)
    with pytest.warns(optstate.CheckpointWarning, match="each of 3 ranks"):
        return ost.CheckpointManager(folder, sigterm=False).resume(state), whole_state(**state)


@pytest.mark.parametrize("in_background", [False, True])
def test_a_rank_killed_in_mid_save_fails_the_others_and_fewer_resume(tmp_path, in_background):
    expected = run_ranks(3, die_in_the_second_save, tmp_path, in_background, may_die=[2], collective_timeout=20)[0]
    for step, found in run_ranks(2, resume, tmp_path):
        assert step == 2
        assert_same_state(found, expected)
