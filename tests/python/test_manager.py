"""ost.CheckpointManager: resuming, falling back, retention and SIGTERM."""

import random
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist

import optstate
import optstate.torch as ost
from support.cli import optstate as tool
from support.ranks import run_ranks
from support.training import assert_same_state, flip_a_bit, fresh, trained, whole_state


def noisy_run(folder, last_step, seed):
    """Each step depends on the three generators, the scheduler and the position in the data."""
    state = trained(ost.AdamW, seed=seed, steps=0)
    state |= {"scheduler": torch.optim.lr_scheduler.StepLR(state["optimizer"], 2), "position": 0}
    random.seed(seed)
    np.random.seed(seed)
    with ost.CheckpointManager(folder, save_every=3, snapshot="lazy") as manager:
        for step in range(manager.resume(state) + 1, last_step + 1):
            tokens = (torch.randint(11, (4,)) + state["position"] + random.randrange(11) + np.random.randint(11)) % 11
            state["optimizer"].zero_grad()
            state["model"](tokens).square().mean().backward()
            state["optimizer"].step()
            state["scheduler"].step()
            state["position"] += 4
            manager.step(state, step)
    return whole_state(**state)


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    noisy_run(tmp_path / "broken", 4, seed=0)
    assert_same_state(noisy_run(tmp_path / "broken", 8, seed=5), noisy_run(tmp_path / "unbroken", 8, seed=0))


def test_retention_keeps_the_newest_the_milestones_and_what_is_not_its_own(tmp_path):
    ost.save({"n": 0}, tmp_path / "step-00000000")
    (tmp_path / "notes.txt").write_text("mine")
    with ost.CheckpointManager(tmp_path, keep=2, keep_every=4) as manager:
        for step in range(1, 8):
            manager.save({"n": step}, step)
        assert manager.latest() == manager.path(7)
    kept = [manager.path(step) for step in (0, 4, 6, 7)]
    assert sorted(tmp_path.iterdir()) == [tmp_path / "notes.txt", *kept]
    assert tool("latest", tmp_path).stdout.strip() == str(manager.path(7))


def fall_back(folder):
    manager = ost.CheckpointManager(folder, keep=3, sigterm=False)
    for step in (1, 2, 3):
        state = trained(ost.AdamW, steps=step, shard=True)
        manager.save(state, step).result()
    if dist.get_rank() == 0:
        next(manager.path(3).glob("*.safetensors")).unlink()
        flip_a_bit(manager.path(2))
    dist.barrier()
    state = fresh(ost.AdamW, shard=True)
    with pytest.warns(optstate.CheckpointWarning) as caught:
        assert manager.resume(state) == 1
    assert all(manager.path(step).name in str(each.message) for step, each in zip((3, 2), caught, strict=True))
    assert_same_state(whole_state(**state), whole_state(**trained(ost.AdamW, steps=1)))

    manager.save(state, 2).result()
    assert manager.latest() == manager.path(2)
    if dist.get_rank() == 0:
        flip_a_bit(manager.path(1))
        flip_a_bit(manager.path(2))
    dist.barrier()
    with pytest.warns(optstate.CheckpointWarning), pytest.raises(optstate.CorruptError):
        manager.resume(state)


def test_all_ranks_fall_back_together_and_never_start_afresh(tmp_path):
    run_ranks(2, fall_back, tmp_path)


def stop_on_sigterm(folder):
    with pytest.raises(SystemExit) as stopped, ost.CheckpointManager(folder) as manager:
        for step in range(1, 10):
            if step == 3 and dist.get_rank() == 1:
                signal.raise_signal(signal.SIGTERM)
            dist.barrier()  # as the gradients' all-reduce does
            manager.step({"n": step}, step)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    return stopped.value.code


def test_sigterm_on_one_rank_saves_on_all_within_a_step(tmp_path):
    assert run_ranks(2, stop_on_sigterm, tmp_path) == [143, 143]
    assert [optstate.open(folder)["n"] for folder in tmp_path.iterdir()] in ([3], [4])


def test_a_sigterm_that_no_step_met_is_passed_on(tmp_path):
    received = []
    earlier = signal.signal(signal.SIGTERM, lambda *_: received.append(1))
    try:
        with ost.CheckpointManager(tmp_path):
            signal.raise_signal(signal.SIGTERM)
            assert received == []
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert received == [1]
