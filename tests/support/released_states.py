"""The states that tests/released/*/saves hold. Each builder gives the live objects, and other numbers for each seed."""

import copy

import torch

import optstate.torch as ost


class Tracker(torch.optim.Optimizer):
    """An optimizer that optstate does not know, with state of several shapes and types."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "schedule": ("warm", 3)})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                state["trace"] = state.get("trace", 0) + weight.grad
                state["row_peaks"] = weight.grad.reshape(len(weight), -1).amax(1)
                state["calls"] = state.get("calls", 0) + 1
                weight -= group["lr"] * state["trace"]


def _layer(outputs=3):
    return torch.nn.Linear(3, outputs).bfloat16()


def _run(lr):
    model = _layer()
    optimizer = ost.AdamW(model.parameters(), lr=lr)
    return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)}


def _ema(lr):
    model = _layer()
    return {"model": model, "ema": _layer().requires_grad_(False), "optimizer": ost.AdamW(model.parameters(), lr=lr)}


def _ema_as_model(lr):
    online = _layer()
    average = copy.deepcopy(online).requires_grad_(False)
    return {"model": average, "online": online, "optimizer": ost.AdamW(online.parameters(), lr=lr)}


def _two_optimizers(lr):
    generator, critic = _layer(), _layer()
    return {
        "generator": generator,
        "critic": critic,
        "opt_g": ost.AdamW(generator.parameters(), lr=lr),
        "opt_c": ost.SGD(critic.parameters(), lr=lr / 2, momentum=0.9),
    }


def _two_modules(lr):
    model, head = _layer(), _layer(2)
    return {"model": model, "head": head, "optimizer": ost.AdamW([*model.parameters(), *head.parameters()], lr=lr)}


def _unknown_optimizer(lr):
    model = torch.nn.Linear(3, 2)
    return {"model": model, "optimizer": Tracker(model.parameters(), lr)}


BUILDERS = {
    "run": _run,
    "ema": _ema,
    "ema-as-model": _ema_as_model,
    "two-optimizers": _two_optimizers,
    "two-modules": _two_modules,
    "unknown-optimizer": _unknown_optimizer,
}
CONVERTED = {"converted.safetensors": "safetensors", "converted.pt": "torch", "converted-dcp": "dcp"}
ODD_VALUES = {"none": None, "mixed": (1, [2.5, True]), "bytes": b"\0\xff", "huge": -(2**100), "inf": float("inf")}
ODD_VALUES |= {"set": {"é"}, "a/b": "", "dotted.key": 1}


def build(name, seed):
    torch.manual_seed(seed)
    return BUILDERS[name](lr=0.03 * (seed + 1))


def modules_of(state):
    return {key: item for key, item in state.items() if isinstance(item, torch.nn.Module)}


def optimizers_of(state):
    return {key: item for key, item in state.items() if isinstance(item, torch.optim.Optimizer)}


def contents_of(state):
    """A copy of every weight, optimizer state and setting, from PyTorch's own state dicts."""
    found = {key: module.state_dict() for key, module in modules_of(state).items()}
    for key, optimizer in optimizers_of(state).items():
        whole = optimizer.state_dict()
        groups = [{field: group.get(field) for field in ("lr", "betas", "schedule")} for group in whole["param_groups"]]
        found[key] = {"state": whole["state"], "groups": groups}
    if "scheduler" in state:
        found["scheduler"] = state["scheduler"].last_epoch
    return copy.deepcopy(found)


def best_weights_of(state):
    """For each module, the fp32 master of each weight that has one, and else the weight."""
    masters = {}
    for optimizer in optimizers_of(state).values():
        masters |= {weight: item["master"] for weight, item in optimizer.state.items() if "master" in item}
    return {
        key: {name: masters.get(weight, weight).detach().clone() for name, weight in module.named_parameters()}
        for key, module in modules_of(state).items()
    }
