"""A run that trains a small part of its model, and what its steps have in common."""

import torch
from torch import nn

from support.training import assert_same_state, whole_state

WIDTH, RANK, LAYERS = 512, 4, 4


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.down, self.up = nn.Linear(WIDTH, RANK, bias=False), nn.Linear(RANK, WIDTH, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def lora_state(seed=0, wrap=lambda model: model):
    torch.manual_seed(seed)
    model = wrap(nn.Sequential(*(Adapted() for _ in range(LAYERS))))
    return {"model": model, "optimizer": torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])}


CHANGED_BYTES = 3 * 2 * LAYERS * WIDTH * RANK * 4
FROZEN_BYTES = LAYERS * (WIDTH + 1) * WIDTH * 4


def train_and_save(manager, state, *steps):
    """Returns what each step should hold."""
    expected = {}
    for step in steps:
        state["optimizer"].zero_grad()
        state["model"](torch.ones(WIDTH)).square().sum().backward()
        state["optimizer"].step()
        expected[step] = whole_state(**state)
        manager.save(state, step).result()
    return expected


def assert_resumes(manager, step, expected):
    state = lora_state(seed=1)
    assert manager.resume(state) == step
    assert_same_state(whole_state(**state), expected[step])


def inodes(folder):
    """The size of each file, by what makes it the same file under any name."""
    return {file.stat().st_ino: file.stat().st_size for file in folder.rglob("*") if file.is_file()}


def shared_bytes(folder, other):
    return sum(size for inode, size in inodes(folder).items() if inode in inodes(other))
