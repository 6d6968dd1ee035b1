"""Usage: PYTHONPATH=tests python tests/generate/released_pickles.py FOLDER

Pickles optimizers and tables in mid-training, for tests/released. Run it with the released package.
"""

import argparse
import os
import pickle
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

import optstate.torch as ost
from support.released_pickles import go_on, make_optimizers, make_tables, make_values


def write(folder):
    items = make_optimizers() | make_tables()
    for item in items.values():
        go_on(item, range(2))
    whole = {"items": items, "others": [ost.PerRank(3), ost.LoadReport(missing=["a"])]}
    (folder / "objects.pickle").write_bytes(pickle.dumps(whole))
    torch.save(whole, folder / "objects.pt")
    torch.save({name: go_on(item, range(2, 4)) for name, item in items.items()}, folder / "answers.pt")
    values = {**make_values(), "arguments": argparse.Namespace(lr=1)}
    dcp.save(values, storage_writer=ost.StorageWriter(folder / "values"), no_dist=True)


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    target.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write(target)
