"""SIGTERM with other processes around: a loader's workers, and pools."""

import multiprocessing
import os
import signal
import time
import traceback
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import optstate.torch as ost
from support.ranks import run_ranks
from support.runs import steps_in


def in_a_group_of_its_own(work):
    """Returns the exit status of a child that leads a new process group, and nothing of that group is left."""
    if (child := os.fork()) == 0:
        status = 1
        try:
            os.setpgid(0, 0)
            work()
            status = 0
        except SystemExit as stop:
            status = stop.code
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    deadline = time.monotonic() + 3  # less than PyTorch's own watch on the parent takes
    while members(child) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not members(child)
    return status


def members(group):
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, its_group = path.read_text().rpartition(")")[2].split()[:3]
        except OSError:
            continue
        if int(its_group) == group and state != "Z":
            found.append(path.parent.name)
    return found


def signal_the_group():
    """From another process, as a scheduler does: to a worker, SIGTERM from its trainer means that the loader ends."""
    if (sender := os.fork()) == 0:
        os.killpg(os.getpgrp(), signal.SIGTERM)
        os._exit(0)
    os.waitpid(sender, 0)


def stop_with_workers(folder, make_loader, context, workers_first, managed):
    def train():
        workers = 1 if context == "spawn" else 2
        loader = make_loader(
            torch.arange(100), num_workers=workers, multiprocessing_context=context, persistent_workers=workers_first
        )
        if workers_first:
            next(iter(loader))
        manager = ost.CheckpointManager(folder) if managed else None
        batches = iter(loader)
        if not workers_first and make_loader is DataLoader:
            signal_the_group()  # while the workers are still starting
        for step, _ in enumerate(batches, 1):
            if step == 4:
                signal_the_group()
            if step % 20 == 0:  # as with accumulated gradients: more batches than the workers had ready
                manager.step({"n": step}, step)

    return in_a_group_of_its_own(train)


@pytest.mark.parametrize(
    ("make_loader", "context", "workers_first"),
    [
        (DataLoader, "fork", False),
        (DataLoader, "fork", True),
        (DataLoader, "spawn", False),
        (ost.ElasticLoader, "fork", False),
    ],
)
def test_sigterm_to_the_whole_group_gives_a_last_save(tmp_path, make_loader, context, workers_first):
    assert run_ranks(1, stop_with_workers, tmp_path, make_loader, context, workers_first, True) == [143]
    assert steps_in(tmp_path) == [20]


def test_without_a_manager_it_ends_the_workers_at_once(tmp_path):
    assert run_ranks(1, stop_with_workers, tmp_path, DataLoader, "fork", True, False) == [-signal.SIGTERM]


def end_children(folder):
    with ost.CheckpointManager(folder / "a"), ost.CheckpointManager(folder / "b") as manager:
        statuses = []
        for delay in (0, 0, 0, 0.05):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
            child.start()
            time.sleep(delay)
            child.terminate()
            child.join()
            statuses.append(child.exitcode)
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(SystemExit):
            manager.step({"n": 1}, 1)
    return statuses


def test_a_forked_child_has_no_handler_and_the_parent_keeps_its_own(tmp_path):
    assert run_ranks(1, end_children, tmp_path) == [[-signal.SIGTERM] * 4]


def test_managers_close_in_any_order(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    first, second = ost.CheckpointManager(tmp_path), ost.CheckpointManager(tmp_path)
    first.close()
    signal.raise_signal(signal.SIGTERM)
    with pytest.raises(SystemExit):
        second.step({"n": 1}, 1)
    second.close()
    assert signal.getsignal(signal.SIGTERM) == before
