"""Usage: PYTHONPATH=tests python tests/generate/released_saves.py tests/released/VERSION

Keeps what users of a release have: its manual's examples, and small saves with their answers from the live objects.
Run it once, in a checkout of the release, with that release's package and command.
"""

import fractions
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

import optstate.torch as ost
from support.manual import PAGES, blocks_of
from support.released_states import (
    BUILDERS,
    CONVERTED,
    ODD_VALUES,
    best_weights_of,
    build,
    contents_of,
    modules_of,
    optimizers_of,
)


def write_manual(folder):
    folder.mkdir(parents=True)
    for page in PAGES:
        if blocks := blocks_of(page.read_text()):
            (folder / page.name).write_text("\n".join(f"```{language}\n{code}```\n" for language, code in blocks))


def train(state):
    for module in modules_of(state).values():
        module.zero_grad()
        if module.weight.requires_grad:
            module(torch.randn(4, 3, dtype=module.weight.dtype)).float().square().sum().backward()
    for optimizer in optimizers_of(state).values():
        optimizer.step()


def write_answers(state, folder, **more):
    torch.save({"contents": contents_of(state), "best": best_weights_of(state), **more}, folder / "answers.pt")


def write_run(folder):
    state = build("run", seed=0)
    with ost.CheckpointManager(folder / "checkpoint", keep=2, save_every=2) as manager:
        for step in range(1, 7):
            train(state)
            state["scheduler"].step()
            manager.step(state, step)
    write_answers(state, folder, next_random=torch.rand(3))


def write_save(name, folder):
    state = build(name, seed=0)
    for _ in range(3):
        train(state)
    ost.save(state, folder / "checkpoint")
    write_answers(state, folder)
    for file, kind in CONVERTED.items():
        subprocess.run(["optstate", "convert", folder / "checkpoint", folder / file, "--to", kind], check=True)


def write_through_dcp(folder):
    tensors = {"weight": torch.arange(6.0).view(2, 3), "empty": torch.ones(0, 2), "flag": torch.tensor(True)}
    state = {"model": tensors, "values": ODD_VALUES, "object": fractions.Fraction(1, 3)}
    dcp.save(state, storage_writer=ost.StorageWriter(folder))


if __name__ == "__main__":
    release = Path(sys.argv[1]).resolve()
    write_manual(release / "manual")
    write_run(release / "saves/run")
    for name in BUILDERS.keys() - {"run"}:
        write_save(name, release / "saves" / name)
    write_through_dcp(release / "saves/storage-writer")
