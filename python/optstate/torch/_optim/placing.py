"""Between the local tensors of an optimizer's state and the DTensors or global tensors of a state_dict."""

from typing import Any

import torch

from optstate._errors import MismatchError
from optstate.torch._core.placement import is_dtensor, local_tensor, place_of


def placed_like(parameter: Any, local: torch.Tensor) -> torch.Tensor:
    if not is_dtensor(parameter):
        return local
    from torch.distributed.tensor import DTensor

    mesh, placements = parameter.device_mesh, parameter.placements
    return DTensor.from_local(local, mesh, placements, shape=parameter.shape, stride=parameter.stride())


def local_part(parameter: Any, saved: Any, what: str) -> torch.Tensor:
    """This rank's box of a saved tensor, which may be a DTensor, the local tensor or the global one."""
    if is_dtensor(saved) and is_dtensor(parameter) and saved.placements != parameter.placements:
        saved = saved.redistribute(placements=parameter.placements)
    local, place = local_tensor(saved), place_of(parameter)
    if isinstance(local, torch.Tensor) and local.shape == local_tensor(parameter).shape:
        return local
    if not isinstance(local, torch.Tensor) or local.shape != place.shape:
        found = list(local.shape) if isinstance(local, torch.Tensor) else type(local).__name__
        raise MismatchError(f"{what} is {found}, and the parameter has the shape {list(parameter.shape)}")
    for axis, runs in enumerate(place.runs):
        local = torch.cat([local.narrow(axis, start, length) for start, length in runs or [(0, 0)]], axis)
    return local
