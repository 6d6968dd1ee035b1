"""Small states for a run's folder, and ways to look at it and to harm it."""

import json
import os
import resource
import signal

import torch

import optstate.torch as ost
from optstate import _native
from support.cli import optstate

KILLS = ("before the first write", "in mid-write", "after the commit")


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

    if (child := os.fork()) == 0:
        try:
            if when == "before the first write":
                begin = _native.job_begin_save
                _native.job_begin_save = lambda *arguments: die(begin(*arguments))
            elif when == "in mid-write":
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                resource.setrlimit(resource.RLIMIT_FSIZE, (16384, 16384))
                signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            else:
                _native.job_end_save = die
            manager.save(state, step, **options).exception()
            die()
        finally:
            os._exit(1)
    assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
