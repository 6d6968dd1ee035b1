"""What the pickles in tests/released hold, and how each goes on training."""

import collections
import datetime
import fractions
import io

import numpy as np
import torch

import optstate.torch as ost
from support.stepping import make_parameters, snapshot, train

SHAPES = [(3, 5), ()]
IDS = torch.tensor([[7, -(2**63)], [2**40, 7]])


def make_optimizers():
    def narrow():
        return make_parameters(torch.bfloat16, SHAPES)

    def wide():
        return make_parameters(torch.float32, SHAPES)

    return {
        "adam": ost.Adam(wide(), amsgrad=True, weight_decay=0.1, bias_correction=False),
        "adamw": ost.AdamW(narrow(), max_grad_norm=1.0, shard=True),
        "adamw with bf16 state": ost.AdamW(narrow(), state_dtype=torch.bfloat16, seed=5),
        "adamw on nvme": ost.AdamW(narrow(), offload="nvme", offload_dir="offload"),
        "sgd": ost.SGD(narrow(), momentum=0.9, nesterov=True),
        "adagrad": ost.Adagrad(wide(), lr_decay=0.1),
        "lion": ost.Lion(wide(), weight_decay=0.1),
    }


def make_tables():
    """A table keeps its path as an absolute one. This one is the working folder of whoever loads it."""
    on_ssd = ost.KVEmbeddingBag(4, "partial_rowwise_adam", buckets=2, tier="ssd", path="/proc/self/cwd/rows")
    pair = {"a": ost.KVEmbeddingBag(4, "sgd", mode="mean", buckets=2), "b": ost.KVEmbedding(4, buckets=2)}
    return {
        "embedding": ost.KVEmbedding(4, "adam", dtype=torch.bfloat16, buckets=2, seed=3),
        "bag on an ssd": on_ssd,
        "tables": ost.KVTables(pair),
        "model": torch.nn.Sequential(ost.KVEmbeddingBag(4, buckets=2), torch.nn.ReLU()),
    }


def go_on(item, steps):
    """Trains an optimizer or a module, and returns all its tensors."""
    if isinstance(item, torch.optim.Optimizer):
        return snapshot(train(item, steps))
    for step in steps:
        for module in item.values() if isinstance(item, ost.KVTables) else [item]:
            (module(IDS) * (step + 1)).sum().backward()
    return {name: entry for name, entry in item.state_dict().items() if torch.is_tensor(entry)}


def make_values():
    """Plain data that the tree has no type for, or that DCP's planner does not look into."""
    return {
        "set": {1, "a"},
        "frozen": frozenset([2]),
        "size": torch.Size([2, 3]),
        "pair": (torch.arange(3).bfloat16(), collections.OrderedDict(a=torch.ones(2, 3).t())),
        "generator": ("MT19937", np.arange(5, dtype=np.uint32), 3),
        "array": np.ones((2, 2), np.float32),
        "rate": np.float64(0.5),
        "dtype": torch.bfloat16,
        "device": torch.device("cuda", 1),
        "complex": 1 + 2j,
        "range": range(1, 9, 2),
        "fraction": fractions.Fraction(1, 3),
        "recent": collections.deque([1.0, 2.0], maxlen=5),
        "started": datetime.datetime(2024, 2, 29, 12),
        "stream": io.BytesIO(b"\0extra"),
    }
