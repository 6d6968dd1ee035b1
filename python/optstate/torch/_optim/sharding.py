"""How ranks share an optimizer: who owns which elements, and whose gradients make up the norm."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch

from optstate._errors import ArgumentError, MismatchError
from optstate.torch._core.placement import is_dtensor, local_tensor, place_of
from optstate.torch._core.ranks import Grid, Ranks, digest, is_distributed
from optstate.torch._optim.native import shard_ranges

GATHER_BYTES = 64 << 20  # received in one round, from all ranks together
SAMPLE_ELEMS = 64


def sample_digest(tensors: Iterable[torch.Tensor]) -> float:
    flats = (tensor.view(-1) for tensor in tensors)
    samples = (flat[:: flat.numel() // SAMPLE_ELEMS + 1].to("cpu", torch.float32) for flat in flats)
    return digest(b"".join(sample.numpy().tobytes() for sample in samples))


def count_holders(peers: Grid, parameters: Sequence[torch.Tensor]) -> list[int]:
    """For each parameter, how many ranks hold the same box of it as this one."""
    places = [place_of(parameter) for parameter in parameters]
    if peers.exchange([digest([place.shape for place in places])]).unique().numel() > 1:
        raise MismatchError(
            "the ranks' optimizers hold parameters of different global shapes, as pipeline stages do, so there is "
            "no one gradient norm over them; leave out max_grad_norm and clip before step()"
        )
    own = [digest(place.runs) for place in places]
    counts: list[int] = (peers.exchange(own) == torch.tensor(own, dtype=torch.float64, device="cpu")).sum(0).tolist()
    return counts


class Sharding(Grid):
    """ZeRO-1: the ranks of a group own flat ranges of the parameters, laid end to end."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__([ranks])
        self.ranks = ranks
        self.rank, self.members = ranks.rank, ranks.members
        self._owners: dict[torch.Tensor, dict[int, range]] = {}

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
        device = self.ranks.device_for(wholes[0].device)
        buffer = torch.empty((len(shares), round_bytes), dtype=torch.uint8, device=device)
        sent = buffer.new_zeros(round_bytes)
        rounds = [_rounds(share, round_bytes) for share in shares]
        for _ in range(0, longest, round_bytes):
            parts = [next(remaining, []) for remaining in rounds]
            for at, part in parts[self.rank]:
                sent[at].copy_(part)
            self.ranks.gather_into(buffer, sent)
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


def model_peers(parameters: Sequence[torch.Tensor], sharding: Sharding | None) -> Grid | None:
    """The ranks that between them step the whole model. None if this rank does alone."""
    if not is_distributed():
        return None
    everyone = Grid([Ranks()])
    if any(not is_dtensor(parameter) and place_of(parameter).described for parameter in parameters):
        return everyone
    dtensors: list[Any] = [parameter for parameter in parameters if is_dtensor(parameter)]
    meshes = {mesh: set(mesh.mesh.flatten().tolist()) for mesh in dict.fromkeys(each.device_mesh for each in dtensors)}
    if not meshes:
        return sharding
    widest = max(meshes, key=lambda mesh: len(meshes[mesh]))
    if not all(ranks <= meshes[widest] for ranks in meshes.values()):
        return everyone
    axes = list(map(Ranks, widest.get_all_groups()))
    if sharding is None or set(sharding.members) <= meshes[widest]:
        return Grid(axes)
    crosses = len(meshes[widest].intersection(sharding.members)) == 1
    return Grid([*axes, sharding.ranks]) if crosses else everyone
