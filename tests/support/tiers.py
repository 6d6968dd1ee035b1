"""A state whose every element follows from its step, and managers whose ranks take folders for hosts."""

import warnings

import torch
import torch.distributed as dist

import optstate.torch as ost

ROWS, COLUMNS = 600, 1024


def state_at(step, group=None):
    """A tensor that is cut by rows, one that all ranks hold, and a value. None gives a state to load into."""
    rank, count = (dist.get_rank(group), dist.get_world_size(group)) if dist.is_initialized() else (0, 1)
    whole = torch.arange(ROWS * COLUMNS, dtype=torch.float32).view(ROWS, COLUMNS) + (step or -1)
    first, end = ROWS * rank // count, ROWS * (rank + 1) // count
    rows = whole[first:end].clone()
    ost.mark_shard(rows, global_shape=(ROWS, COLUMNS), offset=(first, 0))
    return {"rows": rows, "replica": -whole, "step": step}


def manager_on(folder, hosts, group=None, **options):
    """`hosts` has the name of each rank's."""
    local = folder / hosts[dist.get_rank(group) if dist.is_initialized() else 0]
    settings = {"save_every": 6, "local_every": 2, "sigterm": False, "rng": False, **options}
    return ost.CheckpointManager(settings.pop("dir", folder / "run"), local=local, group=group, **settings)


def go_through(manager, steps, group=None, shift=0):
    for step in steps:
        manager.step(state_at(step + shift, group), step)
    manager.wait()


def resume(manager, group=None, **options):
    """Returns the step, that of the state which was loaded, and the warnings."""
    state = state_at(None, group)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step = manager.resume(state, **options)
    expected = state_at(state["step"], group)
    assert torch.equal(state["rows"], expected["rows"]) and torch.equal(state["replica"], expected["replica"])
    return step, state["step"], [str(each.message) for each in caught]


def local_steps(host):
    return sorted(int(step.name.split("-")[1]) for step in host.glob("step-*"))


def flip(file, offset):
    with file.open("r+b") as stream:
        stream.seek(offset)
        byte = stream.read(1)[0]
        stream.seek(offset)
        stream.write(bytes([byte ^ 1]))


def on_first(work):
    dist.barrier()
    if dist.get_rank() == 0:
        work()
    dist.barrier()
