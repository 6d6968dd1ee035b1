"""The GradScaler that is stepping an optimizer. It looks for overflow on its own rank, and must hear of the others'."""

import inspect
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler, OptState

from optstate._errors import UnsupportedError
from optstate.torch._core.placement import is_instance
from optstate.torch._core.ranks import Ranks


def _calling_scaler() -> Any:
    """A scaler gives the optimizer only copies of what it found, so it has to be looked up among the callers."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "step" and isinstance(caller := frame.f_locals.get("self"), GradScaler):
            return caller
    return None


class Scaling:
    """For the length of one step of an optimizer that has been given `found_inf`."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self._scaler = optimizer, _calling_scaler()
        scaler = self._scaler
        self._record = scaler._per_optimizer_states.get(id(optimizer)) if scaler else None
        self.scale = float(scaler.get_scale() if scaler else getattr(optimizer, "grad_scale", None) or 0)
        sharded = is_instance(scaler, "torch.distributed.fsdp.sharded_grad_scaler", "ShardedGradScaler")
        self.ranks = Ranks(scaler.process_group) if sharded else None  # those that are meant to share an overflow

    def overflowed_in_group(self, here: bool) -> bool:
        """ShardedGradScaler asks its group only in unscale_, which it leaves out for an optimizer that unscales."""
        if self.ranks is None or (self._record and self._record["stage"] is OptState.UNSCALED):
            return here
        return self.ranks.any(here)

    def report(self, overflowed: bool) -> None:
        """Makes the scaler's update() act on what all ranks found."""
        if self._record is not None:
            found = self._record["found_inf_per_device"]
            if not found or (overflowed and not self._optimizer.found_inf):  # it has no entry without gradients
                device = self._scaler._scale.device
                found.setdefault(device, torch.zeros((), dtype=torch.float32, device=device)).fill_(overflowed)
        elif overflowed and not self._optimizer.found_inf:
            raise UnsupportedError(
                "another rank's gradients overflowed, and this rank's loss scaler cannot be told; step through "
                "torch.amp.GradScaler.step, or all-reduce found_inf first"
            )
