"""A lazy save and manager.step make no collective: the ranks find each other, and their faults, through the store."""

import contextlib
import os
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import optstate
import optstate.torch as ost
from optstate.torch._checkpoint.save import rendezvous
from optstate.torch._core.ranks import Ranks
from support.ranks import run_ranks
from support.runs import steps_in
from support.training import assert_same_state, fresh, train, trained, whole_state

COLLECTIVES = ("all_gather", "all_gather_object", "all_reduce", "barrier", "broadcast")


def without_collectives():
    return mock.patch.multiple(dist, **dict.fromkeys(COLLECTIVES, mock.Mock(side_effect=AssertionError)))


def lazily(state, path):
    return ost.async_save(state, path, snapshot="lazy")


def train_and_save(folder):
    state, store = trained(), Ranks().store
    if dist.get_rank() == 0:  # what a job that was killed in a save has left in torchrun's store
        store.set("optstate/saving", "00" * 16)
        store.add(f"optstate/{'00' * 16}/answers", 3)
    dist.barrier()
    with without_collectives(), ost.CheckpointManager(folder, save_every=2, snapshot="lazy") as manager:
        for step in range(1, 5):
            train(**state, steps=1, start=step)
            if step == 4 and dist.get_rank() < 3:
                manager.wait()
                store.wait(["returned"])
            manager.step(state, step, metrics={"loss": 1.0})
        if dist.get_rank() == 3:  # before any other rank has made the call
            store.set("returned", "")
    loaded = fresh()
    assert ost.CheckpointManager(folder, sigterm=False).resume(loaded) == 4
    assert_same_state(whole_state(**loaded), whole_state(**state))


def test_a_run_makes_no_collective_and_a_call_waits_for_no_rank(tmp_path):
    run_ranks(4, train_and_save, tmp_path)
    assert steps_in(tmp_path) == [2, 4]


def late_alone_and_dead(folder):
    rendezvous.BEAT_SECONDS, rendezvous.SILENCE_SECONDS = 0.05, 2.0
    rank, state = dist.get_rank(), trained()
    lazily(state, folder / "first").result()

    rendezvous.ALONE_SECONDS = 0.2
    if rank != 0:
        dist.barrier()
    pending = lazily(state, folder / "late")
    train(**state)  # its step must not wait for a rank that has given up
    with pytest.raises(optstate.ArgumentError, match="none of the 2 other ranks made the call"):
        pending.result()
    if rank == 0:
        dist.barrier()
    dist.barrier()
    if rank == 0:
        with pytest.raises(optstate.ArgumentError, match="collective=False"):
            lazily({"other": torch.ones(1)}, folder / "alone")
    rendezvous.ALONE_SECONDS = 60
    dist.barrier()
    lazily(state, folder / "again").result()

    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(optstate.StorageError, match="rank 1 has died"):
        lazily(state, folder / "dead").result(60)


def test_a_lazy_save_ends_when_a_rank_is_late_alone_or_dead(tmp_path):
    run_ranks(3, late_alone_and_dead, tmp_path, may_die=[1])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["again", "first"]


def stop_while_apart(folder):
    """Rank 0 is some steps ahead when rank 1 gets the signal."""
    rank, store = dist.get_rank(), Ranks().store
    with ost.CheckpointManager(folder, snapshot="lazy") as manager, without_collectives():
        for first in (0, 10_000):
            with contextlib.suppress(SystemExit):
                for step in range(first + 1, first + 10_000):
                    if rank == 0 and step == first + 6:
                        store.set(f"ahead {first}", "")
                    if rank == 1 and step == first + 2:
                        store.wait([f"ahead {first}"])
                        signal.raise_signal(signal.SIGTERM)
                    manager.step({"n": step}, step)
                    time.sleep(0.01)
    return step


def test_all_ranks_stop_at_one_step_that_none_is_past_and_can_stop_again(tmp_path):
    last = run_ranks(3, stop_while_apart, tmp_path)
    first, second = steps_in(tmp_path)
    assert last == [second] * 3
    assert 6 <= first < 9_000
    assert 10_006 <= second < 19_000


def signal_after_the_end(folder):
    received = []
    signal.signal(signal.SIGTERM, lambda *_: received.append(1))
    with ost.CheckpointManager(folder) as manager:
        manager.step({}, 1)
        if dist.get_rank() == 1:
            dist.barrier()
            signal.raise_signal(signal.SIGTERM)
        manager.step({}, 2)
    if dist.get_rank() == 0:
        dist.barrier()
    return received


def test_a_signal_that_comes_after_another_ranks_last_step_is_passed_on(tmp_path):
    assert run_ranks(2, signal_after_the_end, tmp_path) == [[], [1]]
