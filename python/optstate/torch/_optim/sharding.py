"""What an optimizer's ranks say to each other: who owns which elements, small numbers, and gathered ranges."""

import hashlib
import socket
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from optstate._errors import ArgumentError, Error, MismatchError
from optstate.torch._core.placement import is_dtensor, local_tensor, place_of
from optstate.torch._optim.native import shard_ranges

GATHER_BYTES = 64 << 20  # received in one round, from all ranks together
SAMPLE_ELEMS = 64


def digest(item: object) -> float:
    """A hash of 48 bits, which a float64 holds exactly."""
    data = item if isinstance(item, bytes) else repr(item).encode()
    return float(int.from_bytes(hashlib.blake2b(data, digest_size=6).digest(), "little"))


def sample_digest(tensors: Iterable[torch.Tensor]) -> float:
    flats = (tensor.view(-1) for tensor in tensors)
    samples = (flat[:: flat.numel() // SAMPLE_ELEMS + 1].to("cpu", torch.float32) for flat in flats)
    return digest(b"".join(sample.numpy().tobytes() for sample in samples))


def _device_for(group: Any, preferred: torch.device) -> torch.device:
    """`preferred` if the group's backend can send from there, or else a device from which it can."""
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return preferred if preferred.type in kinds else torch.device(kinds[0])


def _all_gather(tensor: torch.Tensor, group: Any) -> torch.Tensor:
    tensor = tensor.to(_device_for(group, tensor.device))
    gathered = tensor.new_empty((dist.get_world_size(group), *tensor.shape))
    dist.all_gather(list(gathered.unbind()), tensor, group)
    return gathered


class Peers:
    """The ranks of one process group, or of several that are the axes of a grid."""

    def __init__(self, groups: Sequence[Any]) -> None:
        self.groups = groups

    def exchange(self, numbers: Sequence[float]) -> torch.Tensor:
        """A row for each rank, in an order that is the same on all."""
        rows = torch.tensor([numbers], dtype=torch.float64, device="cpu")
        for group in self.groups:
            rows = _all_gather(rows, group).flatten(0, 1)
        return rows.cpu()

    def agree(self, failure: Exception | None, numbers: Sequence[float] = ()) -> torch.Tensor:
        """As exchange, but raises on every rank if any has failed."""
        rows = self.exchange([failure is not None, *numbers])
        if not rows[:, 0].any():
            return rows[:, 1:]
        kind = type(failure) if isinstance(failure, Error) else Error
        reports: list[Any] = [(kind, f"the step failed on rank {dist.get_rank()}: {failure}")] if failure else []
        for group in self.groups:
            gathered: list[Any] = [None] * dist.get_world_size(group)
            dist.all_gather_object(gathered, reports, group)
            reports = [report for part in gathered for report in part][:1]
        raise failure or reports[0][0](reports[0][1])

    def count_holders(self, parameters: Sequence[torch.Tensor]) -> list[int]:
        """For each parameter, how many ranks hold the same box of it as this one."""
        places = [place_of(parameter) for parameter in parameters]
        if self.exchange([digest([place.shape for place in places])]).unique().numel() > 1:
            raise MismatchError(
                "the ranks' optimizers hold parameters of different global shapes, as pipeline stages do, so there is "
                "no one gradient norm over them; leave out max_grad_norm and clip before step()"
            )
        mine = [digest(place.runs) for place in places]
        counts: list[int] = (
            (self.exchange(mine) == torch.tensor(mine, dtype=torch.float64, device="cpu")).sum(0).tolist()
        )
        return counts

    def count_on_this_host(self) -> int:
        host = digest(socket.gethostname())
        return int((self.exchange([host]) == host).sum())


class Sharding(Peers):
    """ZeRO-1: the ranks of a group own flat ranges of the parameters, laid end to end."""

    def __init__(self, group: Any) -> None:
        super().__init__([group])
        self.group = group
        self.rank = dist.get_rank(group)
        self.members: list[int] = dist.get_process_group_ranks(group)
        self._owners: dict[torch.Tensor, dict[int, range]] = {}

    @staticmethod
    def over(shard: Any) -> "Sharding | None":
        """None where there is nobody to share with."""
        if shard is None or shard is False or (shard is True and not (dist.is_available() and dist.is_initialized())):
            return None
        group = dist.group.WORLD if shard is True else shard.get_group() if hasattr(shard, "get_group") else shard
        if not isinstance(group, dist.ProcessGroup):
            raise ArgumentError(f"shard must be True, or a process group that this rank is in; it is {shard!r}")
        return Sharding(group) if dist.get_world_size(group) > 1 else None

    def assign(self, parameters: Sequence[torch.Tensor]) -> None:
        """Shares out those that are new. Frozen ones go apart, or a rank might be left with nothing else."""
        new = [parameter for parameter in parameters if parameter not in self._owners]
        for trained in (True, False):
            alike = [parameter for parameter in new if parameter.requires_grad == trained]
            sizes = [local_tensor(parameter).numel() for parameter in alike]
            self._owners.update(zip(alike, shard_ranges(sizes, len(self.members)), strict=True))

    def forget(self, kept: Collection[torch.Tensor]) -> None:
        self._owners = {parameter: owners for parameter, owners in self._owners.items() if parameter in kept}

    def owned(self, parameter: torch.Tensor) -> range:
        owners = self._owners[parameter]
        if sum(map(len, owners.values())) != local_tensor(parameter).numel():
            raise ArgumentError("a parameter has changed its size since it was sharded; make a new optimizer")
        return owners.get(self.rank, range(0))

    def gather(self, parameters: Sequence[torch.Tensor], wholes: Sequence[torch.Tensor]) -> None:
        """Completes each contiguous tensor, of which this rank has the range that it owns of that parameter."""
        shares: list[list[torch.Tensor]] = [[] for _ in self.members]
        for parameter, whole in zip(parameters, wholes, strict=True):
            for rank, owned in self._owners[parameter].items():
                shares[rank].append(whole.view(-1)[owned.start : owned.stop].view(torch.uint8))
        longest = max(sum(map(torch.Tensor.numel, share)) for share in shares)
        if longest == 0:
            return
        round_bytes = min(longest, GATHER_BYTES // len(shares))
        device = _device_for(self.group, wholes[0].device)
        buffer = torch.empty((len(shares), round_bytes), dtype=torch.uint8, device=device)
        sent = buffer.new_zeros(round_bytes)
        rounds = [_rounds(share, round_bytes) for share in shares]
        for _ in range(0, longest, round_bytes):
            parts = [next(remaining, []) for remaining in rounds]
            for at, part in parts[self.rank]:
                sent[at].copy_(part)
            dist.all_gather(list(buffer.unbind()), sent, self.group)
            for rank, received in enumerate(buffer.unbind()):
                for at, part in parts[rank] if rank != self.rank else ():
                    part.copy_(received[at])


def _rounds(share: Sequence[torch.Tensor], round_bytes: int) -> Iterator[list[tuple[slice, torch.Tensor]]]:
    """Cuts a rank's bytes into rounds: each part with its place in the round's buffer."""
    parts, used = [], 0
    for rest in share:
        while rest.numel():
            taken = min(rest.numel(), round_bytes - used)
            parts.append((slice(used, used + taken), rest[:taken]))
            rest, used = rest[taken:], used + taken
            if used == round_bytes:
                yield parts
                parts, used = [], 0
    yield parts


def model_peers(parameters: Sequence[torch.Tensor], sharding: Sharding | None) -> Peers | None:
    """The ranks that between them step the whole model. None if this rank does alone."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    everyone = Peers([dist.group.WORLD])
    if any(not is_dtensor(parameter) and place_of(parameter).described for parameter in parameters):
        return everyone
    dtensors: list[Any] = [parameter for parameter in parameters if is_dtensor(parameter)]
    meshes = {mesh: set(mesh.mesh.flatten().tolist()) for mesh in dict.fromkeys(each.device_mesh for each in dtensors)}
    if not meshes:
        return sharding
    widest = max(meshes, key=lambda mesh: len(meshes[mesh]))
    if not all(ranks <= meshes[widest] for ranks in meshes.values()):
        return everyone
    if sharding is None or set(sharding.members) <= meshes[widest]:
        return Peers(widest.get_all_groups())
    crosses = len(meshes[widest].intersection(sharding.members)) == 1
    return Peers([*widest.get_all_groups(), sharding.group]) if crosses else everyone
