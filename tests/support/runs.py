"""Small states for a run's folder, and ways to look at it and to harm it."""

import fcntl
import json
import os
import signal
import time

import torch

import optstate.torch as ost
from optstate import _native
from support.cli import optstate

KILLS = ("before the first write", "before the commit", "after the commit")


def marked(mark=0, weight=1.0):
    """`mark` tells which save was loaded."""
    model = torch.nn.Linear(96, 96, bias=False)
    torch.nn.init.constant_(model.weight, weight)
    return {"model": model, "mark": mark}


def manage(folder, **options):
    return ost.CheckpointManager(folder, **{"sigterm": False, "rng": False, **options})


def saved(folder, *steps, **options):
    """Each step has its own number as its mark."""
    manager = manage(folder, **options)
    for step in steps:
        manager.save(marked(step), step).result()
    return manager


def resumed(folder, **options):
    state = marked(None)
    return manage(folder).resume(state, **options), state["mark"]


def steps_in(folder):
    return sorted(int(manifest.parent.name[5:]) for manifest in folder.glob("step-*/optstate.manifest"))


def listing(folder, *flags):
    return json.loads(optstate("ls", folder, "--json", *flags).stdout)["steps"]


def statuses(folder, *flags):
    return {row["step"]: row["status"] for row in listing(folder, *flags)}


def cut_short(checkpoint):
    for shard in checkpoint.glob("*.safetensors"):
        os.truncate(shard, 100)


def save_and_die(when, manager, state, step, **options):
    """A copy of this process makes the save, and is killed at that point of KILLS."""

    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def begin_and_block_the_commit(*arguments):
        begin(*arguments)
        fcntl.lockf(os.open(path / "optstate.lock", os.O_RDWR | os.O_CREAT), fcntl.LOCK_EX)

    begin, path = _native.job_begin_save, manager.path(step)
    old_parts = set(path.glob("*.part"))
    if (child := os.fork()) == 0:
        try:
            if when == "before the first write":
                _native.job_begin_save = lambda *arguments: die(begin(*arguments))
            elif when == "before the commit":
                _native.job_begin_save = begin_and_block_the_commit
            else:
                _native.job_end_save = die
            pending = manager.save(state, step, **options)
            while not pending.done():
                if when == "before the commit" and set(path.glob("*.part")) - old_parts:
                    die()
                time.sleep(0.002)
        finally:
            os._exit(1)
    assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
