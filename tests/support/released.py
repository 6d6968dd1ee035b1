"""What the checkpoints in tests/released hold."""

import torch

import optstate.torch as ost

VALUES = {"none": None, 3: (1, [2.5, True]), "a/b": b"\0\xff", "huge": -(2**100), "inf": float("inf"), "set": {"é"}}


def make_state(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Linear(4, 5)).bfloat16()
    model[1].weight = model[0].weight
    return {
        "model": model,
        "optimizer": ost.AdamW(model.parameters(), lr=0.01 * (seed + 1), shard=torch.distributed.is_initialized()),
        "table": ost.KVEmbeddingBag(dim=6, optimizer="rowwise_adagrad", lr=0.1, mode="sum"),
    }
