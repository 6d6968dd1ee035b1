"""The device of tests/gpu: a real one, or the stand-in under OPTSTATE_STAND_IN=1."""

import contextlib
import os

import torch
import torch.distributed as dist

from support.ranks import run_ranks
from support.stand_in import StandIn

USES_STAND_IN = os.environ.get("OPTSTATE_STAND_IN") == "1"


class RealGpu(contextlib.nullcontext):
    """It has none of the stand-in's counters."""

    is_real = True

    def __init__(self, index=0):
        super().__init__(self)
        self.device = torch.device("cuda", index)

    def keep_busy(self):
        """Work that is queued next on the current stream starts late, by about a tenth of a second."""
        torch.cuda._sleep(200_000_000)


def open_gpu():
    return StandIn() if USES_STAND_IN else RealGpu()


def _nccl_rank(uses_stand_in, function, arguments):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    with StandIn(nccl_only=True) if uses_stand_in else RealGpu() as gpu:
        gpu.device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(gpu.device)
        if gpu.is_real:
            store = dist.PrefixStore("nccl", dist.distributed_c10d._get_default_store())
            dist.destroy_process_group()
            dist.init_process_group("nccl", store=store, rank=rank, world_size=ranks, device_id=gpu.device)
        return function(gpu, *arguments)


def run_nccl_ranks(function, *arguments, ranks=2):
    """Runs `function(gpu, *arguments)` in a process group that has only NCCL. Real NCCL takes a GPU for each rank, so
    with too few there are fewer ranks."""
    ranks = ranks if USES_STAND_IN else min(ranks, torch.cuda.device_count())
    return run_ranks(ranks, _nccl_rank, USES_STAND_IN, function, arguments)
