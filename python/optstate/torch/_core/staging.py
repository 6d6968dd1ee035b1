"""Which memory stands behind a tensor, and the copies that stand in where the library cannot reach it."""

from typing import Any, NamedTuple

import torch

from optstate._errors import ArgumentError, UnsupportedError
from optstate._values import Shape
from optstate.torch._core.placement import PLAIN, Place, box_place, is_instance, local_tensor, place_of


class Held(NamedTuple):
    """What this rank holds of a tensor."""

    shape: Shape
    described: bool
    shards: list[tuple[torch.Tensor, Place]]


def _check_plain(name: str, local: Any) -> None:
    if type(local) not in PLAIN:
        if torch.nn.parameter.is_lazy(local):  # type: ignore[attr-defined,unused-ignore]
            raise ArgumentError(f"{name} belongs to a lazy module and has no shape yet; run one forward pass first")
        if type(local).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise UnsupportedError(f"{name} is a {type(local).__name__}; use the plain tensors inside it")
    if local.layout is not torch.strided or local.is_quantized or local.is_nested:
        raise UnsupportedError(f"{name} is sparse, quantized or nested; use its dense parts")
    if local.is_meta:
        raise ArgumentError(f"{name} is on the meta device, which has no memory; call to_empty(device=...) first")


def held_by(name: str, tensor: Any, place: Place | None = None) -> Held:
    """`place` is that of the parameter whose state this is."""
    if type(tensor) not in PLAIN and is_instance(tensor, "torch.distributed._shard.sharded_tensor", "ShardedTensor"):
        shape = tuple(tensor.size())
        shards = [
            (shard.tensor, box_place(shape, tuple(shard.metadata.shard_offsets), tuple(shard.tensor.shape)))
            for shard in tensor.local_shards()
        ]
        for local, _ in shards:
            _check_plain(name, local)
        return Held(shape, True, shards)
    local = local_tensor(tensor)
    _check_plain(name, local)
    try:
        place = place or place_of(tensor)
    except (ArgumentError, UnsupportedError) as error:
        raise type(error)(f"{name}: {error}") from None
    if local.untyped_storage().nbytes() == 0 and local.numel() > 0:
        raise ArgumentError(f"{name}: its memory has been freed, as FSDP does to gathered parameters; pass the module")
    return Held(place.shape, place.described, [(local, place)])


def is_expanded(local: torch.Tensor) -> bool:
    return not local.is_contiguous() and any(n > 1 and s == 0 for n, s in zip(local.shape, local.stride(), strict=True))


def needs_staging(local: torch.Tensor) -> bool:
    return not local.is_cpu or local.is_conj() or local.is_neg()


def staging_for(local: torch.Tensor) -> torch.Tensor:
    """PyTorch keeps pinned memory for reuse, so a later save pins nothing anew."""
    return torch.empty(local.shape, dtype=local.dtype, device="cpu", pin_memory=local.is_cuda)


class Downloads:
    """Copies to the CPU that overlap each other."""

    def __init__(self) -> None:
        self._devices: set[torch.device] = set()

    def start(self, local: torch.Tensor) -> torch.Tensor:
        if local.is_cuda:
            self._devices.add(local.device)
        return staging_for(local).copy_(local.detach(), non_blocking=local.is_cuda)

    def wait(self) -> None:
        for device in self._devices:
            torch.cuda.synchronize(device)
