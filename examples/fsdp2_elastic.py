"""FSDP2 under torchrun, which restarts the job when a rank dies. It goes on from the newest whole checkpoint.

    torchrun --standalone --nproc-per-node 3 --max-restarts 1 examples/fsdp2_elastic.py run --die-at 25

Run it again with more --steps and another number of processes, and it resumes at that size.
"""

import argparse
import os
import signal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import optstate.torch as ost

GLOBAL_BATCH = 48


def join_ranks() -> tuple[torch.device, int]:
    """Each attempt gets keys of its own in torchrun's store, where the dead ranks' addresses still are."""
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    store, rank, ranks = next(dist.rendezvous("env://"))
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.PrefixStore(f"attempt{attempt}", store), rank=rank, world_size=ranks)
    return device, attempt


def batch(step: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The step's number is the data position, so it resumes at any size."""
    inputs = torch.randn(GLOBAL_BATCH, 8, generator=torch.Generator().manual_seed(step))
    inputs = inputs.chunk(dist.get_world_size())[dist.get_rank()].to(device)
    return inputs, inputs.sin().sum(1, keepdim=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--die-at", type=int, help="the last rank is killed at this step of the first attempt")
    arguments = parser.parse_args()
    device, attempt = join_ranks()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 100), nn.GELU(), nn.Linear(100, 1)).to(device)
    fully_shard(model, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    with ost.CheckpointManager(arguments.folder, keep=2, save_every=10, snapshot="lazy") as manager:
        done = manager.resume(state)
        if dist.get_rank() == 0:
            print(f"attempt {attempt} on {dist.get_world_size()} ranks starts after step {done}", flush=True)
        for step in range(done + 1, arguments.steps + 1):
            inputs, targets = batch(step, device)
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
            scheduler.step()
            manager.step(state, step)
            if (attempt, step, dist.get_rank()) == (0, arguments.die_at, dist.get_world_size() - 1):
                os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
