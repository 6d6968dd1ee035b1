"""Copies in host memory, which stand in for the tensors that the library cannot reach."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch

BATCH_BYTES = 256 << 20  # of the buffers that a load holds at once
_ASYNCHRONOUS = ("cuda", "xpu")  # devices that copy to and from pinned memory in the background


def needs_staging(local: torch.Tensor) -> bool:
    return not local.is_cpu or local.is_conj() or local.is_neg()


def step_needs_staging(weights: Iterable[torch.Tensor]) -> bool:
    return os.environ.get("OPTSTATE_STAGING") == "1" or any(map(needs_staging, weights))


def host_buffer(shape: Sequence[int], dtype: torch.dtype, devices: Collection[torch.device]) -> torch.Tensor:
    """PyTorch keeps pinned memory for reuse, so a later call pins nothing anew."""
    pinned = any(device.type in _ASYNCHRONOUS for device in devices)
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pinned)


def start_copy(target: torch.Tensor, source: torch.Tensor) -> None:
    target.copy_(source, non_blocking=(source if target.is_cpu else target).device.type in _ASYNCHRONOUS)


def record_events(devices: Collection[torch.device]) -> list[Any]:
    """Events whose synchronize() waits for the copies started so far."""
    streams = (torch.accelerator.current_stream(device) for device in devices if device.type in _ASYNCHRONOUS)
    return [stream.record_event() for stream in streams]


def wait_for_copies(devices: Collection[torch.device]) -> None:
    for event in record_events(devices):
        event.synchronize()


class Downloads:
    """Copies to the host that overlap each other."""

    def __init__(self) -> None:
        self._devices: set[torch.device] = set()

    def start(self, local: torch.Tensor) -> torch.Tensor:
        self._devices.add(local.device)
        buffer = host_buffer(local.shape, local.dtype, [local.device])
        start_copy(buffer, local.detach())
        return buffer

    def wait(self) -> None:
        wait_for_copies(self._devices)


def upload(targets: Sequence[torch.Tensor], fill: Callable[[dict[int, torch.Tensor]], None]) -> None:
    """Writes the targets a batch at a time. `fill` gets a buffer for each of a batch, by its index in `targets`."""
    buffers: dict[int, torch.Tensor] = {}
    size = 0
    for index, target in enumerate(targets):
        buffers[index] = host_buffer(target.shape, target.dtype, [target.device])
        size += target.nbytes
        if size >= BATCH_BYTES or index == len(targets) - 1:
            fill(buffers)
            for filled, buffer in buffers.items():
                start_copy(targets[filled].detach(), buffer)
            wait_for_copies({targets[filled].device for filled in buffers})
            buffers, size = {}, 0
