"""A drop-in for DeepSpeed's CPU optimizer under ZeRO-Offload. Importing this module imports DeepSpeed."""

from typing import Any

import torch
from deepspeed.ops import adam  # type: ignore[import-untyped, import-not-found, unused-ignore]
from deepspeed.runtime.zero import utils  # type: ignore[import-untyped, import-not-found, unused-ignore]
from torch.optim.optimizer import ParamsT

from optstate.torch._optim.algorithms import Adam
from optstate.torch._optim.state import Group

__all__ = ["DeepSpeedCPUAdam"]


class _PassesAsTheirs(adam.DeepSpeedCPUAdam):  # type: ignore[misc]
    """ZeRO-Offload accepts only instances of its own class. This is one, without its behaviour or compiled code."""

    __init__ = torch.optim.Optimizer.__init__
    __setstate__ = torch.optim.Optimizer.__setstate__
    add_param_group = torch.optim.Optimizer.add_param_group
    load_state_dict = torch.optim.Optimizer.load_state_dict

    def __del__(self) -> None:
        pass


class DeepSpeedCPUAdam(Adam, _PassesAsTheirs):
    """Takes the arguments of deepspeed.ops.adam.DeepSpeedCPUAdam, and keeps its state in the same form."""

    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
        *,
        threads: int = 0,
    ) -> None:
        self.adam_w_mode = adamw_mode
        self.fp32_optimizer_states = fp32_optimizer_states  # either way ZeRO's fp32 partitions get fp32 moments
        super().__init__(model_params, lr, betas, eps, weight_decay, amsgrad, threads=threads)
        for group in (self.defaults, *self.param_groups):
            group.setdefault("bias_correction", bias_correction)
            group["decoupled_weight_decay"] = adamw_mode

    def _is_decoupled(self, group: Group) -> bool:
        return self.adam_w_mode

    def __getstate__(self) -> dict[str, Any]:
        flags = {"adam_w_mode": self.adam_w_mode, "fp32_optimizer_states": self.fp32_optimizer_states}
        return {**super().__getstate__(), **flags}

    def _counts_to_numbers(self) -> None:
        for state in self.state.values():
            if "step" in state:
                state["step"] = int(state["step"])

    def _step_once(self) -> None:
        try:
            super()._step_once()
        finally:
            self._counts_to_numbers()

    def _make_whole(self, packed: dict[str, Any]) -> None:
        """The state is whole as it is, and ZeRO may have swapped its tensors out."""

    def _install(self, incoming: Any) -> None:
        super()._install(incoming)
        self._counts_to_numbers()


utils.ZERO_SUPPORTED_OPTIMIZERS.append(DeepSpeedCPUAdam)
