"""Usage: PYTHONPATH=tests python tests/generate/released_native.py FOLDER

Writes a compressed checkpoint from 3 ranks, with its answers, for tests/released. Run it once for each format version.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

import optstate.torch as ost
from support.ranks import run_ranks
from support.released import VALUES, make_state


def write(folder):
    state = make_state(seed=0)
    model, optimizer = state["model"], state["optimizer"]
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.arange(5)).float().square().sum().backward()
        optimizer.step()
    state["table"](torch.tensor([7, -(2**63), 2**40, 7]), torch.tensor([0, 2])).square().sum().backward()
    wide = torch.arange(51000, dtype=torch.float32).view(3, 17000)
    rank = dist.get_rank()
    row = ost.mark_shard(wide[rank : rank + 1], wide.shape, (rank, 0))
    ost.save(
        {**state, "wide": row, "position": ost.PerRank(10 + rank), "values": VALUES},
        folder / "checkpoint",
        compress=True,
    )

    answers = {f"model/{name}": tensor for name, tensor in model.state_dict().items()} | {"wide": wide}
    moments = optimizer.state_dict()["state"]
    for index, (name, _) in enumerate(model.named_parameters()):
        answers |= {f"optimizer/state/{name}/{key}": item for key, item in moments[index].items()}
    answers["pooled"] = state["table"].eval()(torch.tensor([7, -(2**63), 2**40]), torch.arange(3))
    if rank == 0:
        save_file({"pooled": answers.pop("pooled").detach()}, folder / "table.safetensors")
        save_file({name: tensor.clone() for name, tensor in answers.items()}, folder / "expected.safetensors")


if __name__ == "__main__":
    run_ranks(3, write, Path(sys.argv[1]))
