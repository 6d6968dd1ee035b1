"""The optimizers. Each takes the arguments of its namesake in torch.optim, and those of `Options`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import ParamsT

from optstate._errors import ArgumentError
from optstate.torch._optim.native import Algorithm, Settings
from optstate.torch._optim.state import Group
from optstate.torch._optim.step import Optimizer, Options

if TYPE_CHECKING:
    from typing_extensions import Unpack

Number = float | torch.Tensor


def _check_not_negative(**settings: Number) -> None:
    for name, value in settings.items():
        if not float(value) >= 0:
            raise ArgumentError(f"Invalid {name} value: {value}; it must be at least 0")


def _checked_betas(betas: Sequence[Number]) -> tuple[Number, ...]:
    if len(betas) != 2 or not all(0 <= float(beta) < 1 for beta in betas):
        raise ArgumentError(f"Invalid betas: {betas}; they must be two numbers in [0, 1)")
    return tuple(betas)


def _common_settings(algorithm: Algorithm, group: Group, **others: Any) -> Settings:
    lr, weight_decay = float(group["lr"]), float(group["weight_decay"])
    return Settings(algorithm, lr, weight_decay, maximize=bool(group.get("maximize")), **others)


class Adam(Optimizer):
    """torch.optim.Adam. `bias_correction=False` leaves both corrections out; `foreach` and `fused` change nothing."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        bias_correction: bool = True,
        **options: Unpack[Options],
    ) -> None:
        _check_not_negative(lr=lr, eps=eps, weight_decay=weight_decay)
        defaults = {
            "lr": lr,
            "betas": _checked_betas(betas),
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        if not bias_correction:  # otherwise the groups have PyTorch's keys and no others
            defaults["bias_correction"] = False
        super().__init__(params, defaults, **options)

    def _is_decoupled(self, group: Group) -> bool:
        return bool(group.get("decoupled_weight_decay"))

    def _settings(self, group: Group) -> Settings:
        return _common_settings(
            Algorithm.ADAMW if self._is_decoupled(group) else Algorithm.ADAM,
            group,
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            eps=float(group["eps"]),
            amsgrad=bool(group.get("amsgrad")),
            bias_correction=bool(group.get("bias_correction", True)),
        )


class AdamW(Adam):
    """torch.optim.AdamW, with `bias_correction` as in Adam."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        bias_correction: bool = True,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            bias_correction=bias_correction,
            **options,
        )

    def _is_decoupled(self, group: Group) -> bool:
        return True


class SGD(Optimizer):
    """torch.optim.SGD."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: Number = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        _check_not_negative(lr=lr, momentum=momentum, weight_decay=weight_decay)
        if nesterov and (momentum == 0 or dampening != 0):
            raise ArgumentError("Nesterov momentum requires a momentum and zero dampening")
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, defaults, **options)

    def _settings(self, group: Group) -> Settings:
        momentum, dampening = float(group["momentum"]), float(group["dampening"])
        nesterov = bool(group.get("nesterov"))
        return _common_settings(Algorithm.SGD, group, momentum=momentum, dampening=dampening, nesterov=nesterov)


class Adagrad(Optimizer):
    """torch.optim.Adagrad. Like it, it has state from the start."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        numbers = {
            "lr": lr,
            "lr_decay": lr_decay,
            "eps": eps,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
        }
        _check_not_negative(**numbers)
        flags = {"foreach": foreach, "maximize": maximize, "differentiable": differentiable, "fused": fused}
        super().__init__(params, {**numbers, **flags}, **options)
        self._create_state()

    def _initial_value(self, group: Group) -> float:
        return float(group.get("initial_accumulator_value", 0))

    def _settings(self, group: Group) -> Settings:
        return _common_settings(Algorithm.ADAGRAD, group, eps=float(group["eps"]), lr_decay=float(group["lr_decay"]))


class Lion(Optimizer):
    """Lion (Chen et al., 2023): steps by the sign of a blend of momentum and gradient, with decoupled weight decay."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-4,
        betas: tuple[Number, Number] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        _check_not_negative(lr=lr, weight_decay=weight_decay)
        defaults = {"lr": lr, "betas": _checked_betas(betas), "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, defaults, **options)

    def _settings(self, group: Group) -> Settings:
        return _common_settings(Algorithm.LION, group, beta1=float(group["betas"][0]), beta2=float(group["betas"][1]))
