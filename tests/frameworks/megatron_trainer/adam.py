"""Megatron is written for Transformer Engine's FusedAdam, which needs a GPU. Here are the two ways to do without."""

import torch
from megatron.core import optimizer as factory
from megatron.core.optimizer import distrib_optimizer

MOMENTS = ("exp_avg", "exp_avg_sq")


class FusedAdam(torch.optim.Optimizer):
    """Keeps its state as that one does: the step count is a group's, and a group needs `bias_correction`."""

    def __init__(self, params, lr, weight_decay, betas, eps, capturable, adam_w_mode):
        assert adam_w_mode
        defaults = {"lr": lr, "bias_correction": True, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self):
        for group in (group for group in self.param_groups if group["params"]):
            step = group["step"] = group.get("step", 0) + 1
            assert type(step) is int, "the kernel takes an int"
            first, second = (1 - beta**step if group["bias_correction"] else 1 for beta in group["betas"])
            for weight in group["params"]:
                mean, square = (self.state[weight].setdefault(name, torch.zeros_like(weight)) for name in MOMENTS)
                mean.lerp_(weight.grad, 1 - group["betas"][0])
                square.lerp_(weight.grad.square(), 1 - group["betas"][1])
                update = mean / first / ((square / second).sqrt() + group["eps"])
                weight -= group["lr"] * (update + group["weight_decay"] * weight)


def use_fused_adam():
    factory.Adam = distrib_optimizer.Adam = FusedAdam
    factory.USING_PYTORCH_OPTIMIZER = False
    distrib_optimizer.HAVE_APEX_OR_TE = distrib_optimizer.USING_TE_OPTIMIZER = True


def load_into_torch_adam(load, optimizer):
    """With torch's AdamW, Megatron's loader looks for step counts before they exist, and then for one in each weight's
    saved state. It also gives all weights the same counter, which each of them would advance."""
    for part in optimizer.chained_optimizers:
        for master in (master for group in part.optimizer.param_groups for master in group["params"]):
            part.optimizer.state[master] = {name: torch.zeros_like(master) for name in MOMENTS}
            part.optimizer.state[master]["step"] = torch.tensor(0.0)
        if fill := getattr(part, "_set_main_param_and_optimizer_states", None):
            part._set_main_param_and_optimizer_states = lambda key, saved, fill=fill: fill(key, {**saved, "step": 0})
    result = load()
    for part in optimizer.chained_optimizers:
        for state in part.optimizer.state.values():
            state["step"] = state["step"].clone()
    return result
