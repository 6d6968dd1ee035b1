"""How ranks share an optimizer: who owns which elements."""

from collections.abc import Collection, Iterator, Sequence

import torch

from optstate._errors import ArgumentError
from optstate.torch._core.placement import local_tensor
from optstate.torch._core.ranks import Grid, Ranks
from optstate.torch._optim.native import shard_ranges

GATHER_BYTES = 64 << 20  # received in one round, from all ranks together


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
