"""Run inside a fresh installation: resumes a small run, and checks that it goes on as if it had never stopped."""

import torch

import optstate.torch as ost


def start(seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(4, 3)
    return {"model": model, "optimizer": ost.AdamW(model.parameters(), lr=0.1)}


def step(state):
    state["optimizer"].zero_grad()
    state["model"](torch.ones(4)).square().sum().backward()
    state["optimizer"].step()


first, second = start(0), start(1)
step(first)
ost.save(first, "run")
ost.load(second, "run")
step(first)
step(second)
assert torch.equal(first["model"].weight, second["model"].weight)
print("resumed")
