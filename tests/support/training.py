"""A small model with awkward sizes, and ways to train it and to compare whole states."""

import torch
from torch import nn

from support.tensors import assert_same_bits


class Net(nn.Module):
    """`head` has two rows, so that some ranks hold none of it, and half of `up` is an odd number of rows."""

    def __init__(self, seed=0, hidden=18):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(11, 7)
        self.up = nn.Linear(7, hidden)
        self.down = nn.Linear(hidden, 7)
        self.norm = nn.LayerNorm(7)
        self.head = nn.Linear(7, 2)
        self.register_buffer("calls", torch.tensor(seed))

    def forward(self, tokens):
        self.calls += 1
        return self.head(self.norm(self.down(self.up(self.embed(tokens)).tanh())))


def two_groups(model):
    matrices = [p for p in model.parameters() if p.dim() > 1]
    return [{"params": matrices}, {"params": [p for p in model.parameters() if p.dim() <= 1], "weight_decay": 0.0}]


def train(model, optimizer, steps=2, start=0):
    """Every rank sees the same batches, so gradients agree without being reduced."""
    for step in range(start, start + steps):
        tokens = torch.randint(11, (4, 5), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model(tokens).float().square().mean().backward()
        optimizer.step()


def trained(make_optimizer=torch.optim.AdamW, dtype=torch.float32, seed=0, steps=2, **options):
    model = Net(seed).to(dtype)
    optimizer = make_optimizer(two_groups(model), **{"lr": 0.01, **options})
    train(model, optimizer, steps)
    return {"model": model, "optimizer": optimizer}


def fresh(make_optimizer=torch.optim.AdamW, dtype=torch.float32, **options):
    return trained(make_optimizer, dtype, seed=9, steps=0, **{"lr": 0.5, **options})


def whole_state(model, optimizer=None, **_):
    """Each tensor under its full name, gathered by PyTorch or by the optimizer's own state_dict(). Collective."""
    tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    if optimizer is not None:
        names = {parameter: name for name, parameter in model.named_parameters()}
        ordered = [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/state/{ordered[index]}/{field}": entry for field, entry in state.items()}
    return {
        name: (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()
        for name, tensor in sorted(tensors.items())
        if torch.is_tensor(tensor)
    }


def assert_same_state(found, expected):
    assert sorted(found) == sorted(expected)
    for name, tensor in expected.items():
        assert_same_bits(found[name], tensor, name)


def flip_a_bit(checkpoint):
    """Damages the last tensor bytes of a native checkpoint's largest shard, and returns that file."""
    shard = max(checkpoint.glob("*.safetensors"), key=lambda file: file.stat().st_size)
    data = bytearray(shard.read_bytes())
    data[(4096 + len(data)) // 2 if len(data) < 8192 else -1000] ^= 4
    shard.write_bytes(data)
    return shard
