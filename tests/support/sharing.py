"""Small loads in which the ranks try sharing the reading, against a clock that only bytes advance."""

import math
import types

import torch

from optstate.torch._checkpoint.load import reading, sharing, targets
from optstate.torch._checkpoint.load.team_read import TeamRead
from optstate.torch._core.ranks import Team

WEIGHTS, ELEMS = 5, 50_001


def random_weights(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.nn.ParameterList(torch.rand(ELEMS, generator=generator, device="cpu") for _ in range(WEIGHTS))


class _CountingHandle:
    def __init__(self, handle, counted):
        self._handle, self._counted = handle, counted

    def __getattr__(self, name):
        return getattr(self._handle, name)

    def read(self, requests):
        for _, piece in requests:
            elems = piece.flat[1] - piece.flat[0] if piece.flat else math.prod(piece.extent)
            self._counted.read += elems * getattr(torch, piece.dtype).itemsize
        self._handle.read(requests)


def rig_the_trial(storage_cost=10):
    """For the rest of this process, a byte that is read takes `storage_cost` times as long as one that is received.

    Returns the counts of both.
    """
    counted = types.SimpleNamespace(read=0, received=0)
    pass_around, read_share = Team.pass_around, TeamRead.__init__

    def counting_pass(team, rows):
        counted.received += rows[1:].nbytes
        pass_around(team, rows)

    Team.pass_around = counting_pass
    TeamRead.__init__ = lambda self, handle, *rest: read_share(self, _CountingHandle(handle, counted), *rest)
    reading.read_targets = lambda handle, wanted: targets.read_targets(_CountingHandle(handle, counted), wanted)
    sharing.time = types.SimpleNamespace(perf_counter=lambda: counted.read * storage_cost + counted.received)
    sharing.LEAST_BYTES = 1 << 16
    return counted
