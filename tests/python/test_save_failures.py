"""A save that cannot succeed says so soon, blocks no other, and shows in the exit status."""

import os
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

import optstate
import optstate.torch as ost
from optstate import _native
from optstate.torch._checkpoint.save import background, rendezvous
from optstate.torch._core.ranks import Ranks
from support.ranks import run_ranks


def with_a_gap():
    return {"half": ost.mark_shard(torch.ones(2), (4,), (0,))}


@pytest.mark.parametrize("next_save", [ost.save, lambda *arguments: ost.async_save(*arguments).result()])
def test_an_unseen_failure_is_told_once_and_blocks_no_save(tmp_path, next_save):
    ost.async_save(with_a_gap(), tmp_path)
    with pytest.raises(optstate.UnsupportedError):
        next_save({"n": object()}, tmp_path)
    with pytest.warns(optstate.CheckpointWarning, match=r"(?s)an earlier async_save failed.*half"):
        next_save({"n": 1}, tmp_path)
    assert optstate.open(tmp_path)["n"] == 1
    background.finish_pending()


def test_the_second_unseen_failure_in_a_row_raises(tmp_path):
    ost.async_save(with_a_gap(), tmp_path)
    with pytest.warns(optstate.CheckpointWarning):
        ost.async_save(with_a_gap(), tmp_path)
    with pytest.raises(optstate.Error, match="the two before it failed"):
        ost.async_save({"n": 1}, tmp_path)
    background.finish_pending()
    assert optstate.open(tmp_path)["n"] == 1


EXITS = """
import atexit, gc, multiprocessing, os, sys, torch
atexit.register(print, "handled")
import optstate.torch as ost
gc.freeze()  # each exit is quicker

def fail():
    return ost.async_save({"half": ost.mark_shard(torch.ones(2), (4,), (0,))}, sys.argv[1])

for work in (fail, lambda: fail().exception(), lambda: (fail(), sys.exit(7)), lambda: ost.async_save({}, sys.argv[1])):
    if (pid := os.fork()) == 0:
        work()
        sys.exit()
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
child = multiprocessing.get_context("fork").Process(target=fail)
child.start(), child.join()
print(child.exitcode)
"""


def test_a_failed_last_save_that_nobody_saw_is_a_failed_exit(tmp_path):
    done = subprocess.run([sys.executable, "-c", EXITS, tmp_path], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["handled", "1", "handled", "0", "handled", "7", "handled", "0", "1", "handled"]
    assert done.stderr.count("the last async_save failed") == 3


def be_impatient():
    rendezvous.BEAT_SECONDS, rendezvous.SILENCE_SECONDS = 0.05, 1.5


def before_writing_ends(rank, act):
    release = background._release_once_copied
    if dist.get_rank() == rank:
        background._release_once_copied = lambda *arguments: (act(), release(*arguments))
    return lambda: setattr(background, "_release_once_copied", release)


def slow_alone_and_unshared(folder):
    be_impatient()
    rank, store = dist.get_rank(), Ranks().store
    state = {"mine": ost.PerRank(torch.ones(3))}
    undo = before_writing_ends(1, lambda: time.sleep(2))
    ost.async_save(state, folder / "slow").result()
    with pytest.raises(optstate.StorageError, match="pass a longer `timeout`"):
        ost.async_save(state, folder / "late", timeout=0.2).result()
    undo()
    dist.barrier()
    assert not list((folder / "late").iterdir())

    with pytest.raises(optstate.StorageError, match="check that all ranks see this folder"):
        ost.async_save(state, folder / f"host{rank}" / "saved").result()
    assert not list((folder / f"host{rank}").rglob("*.safetensors"))

    if rank == 0:
        rendezvous.ALONE_SECONDS = 0.2
        for save in (ost.save, ost.async_save, lambda state, path: ost.CheckpointManager(path).save(state, 1)):
            with pytest.raises(optstate.ArgumentError, match="collective=False"):
                save(state, folder / "alone")
        rendezvous.ALONE_SECONDS = 60
    dist.barrier()

    ost.async_save(state, folder / "again").result()
    dist.barrier()
    keys = store.num_keys()
    dist.barrier()
    ost.async_save(state, folder / "again").result()
    dist.barrier()
    assert store.num_keys() <= keys

    Ranks.store = None  # as under MPI
    assert ost.async_save(state, folder / "storeless").result(0) == folder / "storeless"


def test_a_slow_rank_is_awaited_and_a_hopeless_save_is_not(tmp_path):
    run_ranks(3, slow_alone_and_unshared, tmp_path)
    assert optstate.open(tmp_path / "slow")["mine/1"][...].sum() == 3


def one_dies(path, victim, in_commit):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    be_impatient()
    ost.save({"n": 1}, path)
    if in_commit:
        _native.save_commit = die
    else:
        before_writing_ends(victim, die)
    with pytest.raises(optstate.StorageError, match=f"rank {victim} has died.*[Rr]estart the job"):
        ost.async_save({"n": 2}, path).result(20)


@pytest.mark.parametrize(("victim", "in_commit"), [(0, False), (0, True)])
def test_a_dead_rank_fails_the_rest_without_the_timeout(tmp_path, victim, in_commit):
    run_ranks(3, one_dies, tmp_path, victim, in_commit, may_die=[victim])
    assert optstate.open(tmp_path)["n"] == 1


def over_tcp(folder):
    """Rank 0 holds the store, PyTorch waits on it for longer than a rank may be silent, and the group goes first."""
    be_impatient()
    rank = dist.get_rank()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) if rank == 0 else None
    ports = [store.port if store else 0]
    dist.broadcast_object_list(ports)
    store = store or dist.TCPStore("127.0.0.1", ports[0])
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    before_writing_ends(0, lambda: time.sleep(2.5))
    pending = ost.async_save({"n": 1}, folder)
    if rank == 0:
        time.sleep(2.2)
        store.set("late", "")
    store.wait(["late"])
    dist.destroy_process_group()
    del store
    pending.result()


@pytest.mark.skipif(not hasattr(dist.Store, "clone"), reason="this PyTorch gives a store only one connection")
def test_a_save_outlasts_what_else_is_done_with_the_store(tmp_path):
    run_ranks(2, over_tcp, tmp_path)
    assert optstate.open(tmp_path)["n"] == 1
