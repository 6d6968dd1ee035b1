"""Trains a small click model whose embeddings are keyed by raw 64-bit ids, and resumes it on any number of ranks.

    torchrun --standalone --nproc-per-node 3 examples/click_model.py run --tier ssd --steps 40
    torchrun --standalone --nproc-per-node 2 examples/click_model.py run --tier ram --steps 80

The second command goes on from the checkpoint of the first. Each prints a digest of all rows and their optimizer
state, so you can see that the second starts with exactly what the first ended with.
"""

import argparse
import hashlib
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import optstate.torch as ost

DIM = 16
BATCH = 384  # over all ranks
HISTORY = 8


class ClickModel(torch.nn.Module):
    def __init__(self, **storage):
        super().__init__()
        # The tables sum the ranks' gradients, where DDP averages them.
        shared = {"lr": 0.05, "gradient_scale": 1 / dist.get_world_size(), **storage}
        self.ads = ost.KVEmbedding(DIM, "partial_rowwise_adam", name="ads", **shared)
        self.history = ost.KVEmbeddingBag(DIM, "rowwise_adagrad", mode="mean", name="history", **shared)
        self.head = torch.nn.Sequential(torch.nn.Linear(2 * DIM, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))

    def forward(self, ads, history):
        return self.head(torch.cat([self.ads(ads), self.history(history)], dim=1)).squeeze(1)

    def prefetch(self, ads, history):
        self.ads.prefetch(ads)
        self.history.prefetch(history)


def impressions(step):
    """This rank's share of a step's made-up traffic: a few ids are common, most are rare, and each has an appeal."""
    generator = torch.Generator().manual_seed(step)
    popularity = (5000 ** torch.rand(BATCH, 1 + HISTORY, generator=generator)).long()
    ids, appeal = popularity * 0x5851F42D4C957F2D, torch.sin(popularity * 12.9898)
    clicks = torch.bernoulli(torch.sigmoid(4 * appeal[:, 0] + appeal[:, 1:].sum(1) / 2), generator=generator)
    share = slice(dist.get_rank(), None, dist.get_world_size())
    return (ids[share, 0], ids[share, 1:]), clicks[share]


def describe(model):
    """The number of rows on all ranks, and a sum of their hashes, which does not depend on who holds which."""
    totals = torch.zeros(2, dtype=torch.int64)
    for table in (model.ads, model.history):
        for window in table.export_windows():
            parts = [tensor for name, tensor in window.items() if name not in ("bucket", "step")]
            for row in zip(*(part.numpy() for part in parts), strict=True):
                hashed = hashlib.blake2b(b"".join(field.tobytes() for field in row), digest_size=5)
                totals += torch.tensor([1, int(hashed.hexdigest(), 16)])
    dist.all_reduce(totals)
    return f"{totals[0]} rows, digest {totals[1]:x}"


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the checkpoint and the SSD tier")
    parser.add_argument("--tier", choices=["ram", "ssd"], default="ram")
    parser.add_argument("--steps", type=int, default=40, help="the step to stop at")
    arguments = parser.parse_args()
    checkpoint = arguments.folder / "checkpoint"

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = ClickModel(tier=arguments.tier, path=arguments.folder / "rows", cache_bytes=64 << 10)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    state = {"model": model, "optimizer": optimizer, "step": 0}
    if checkpoint.exists():
        ost.load(state, checkpoint)
        say(f"resumed at step {state['step']}: {describe(model)}")

    parallel = DistributedDataParallel(model)
    features, clicks = impressions(state["step"])
    while state["step"] < arguments.steps:
        loss = torch.nn.functional.binary_cross_entropy_with_logits(parallel(*features), clicks)
        state["step"] += 1
        features, clicks = impressions(state["step"])
        model.prefetch(*features)
        optimizer.zero_grad()
        loss.backward()  # this also updates the tables
        optimizer.step()
        if state["step"] % 10 == 0 or state["step"] == 1:
            say(f"step {state['step']}: loss {loss.item():.3f}")

    ost.save(state, checkpoint)
    say(f"saved at step {state['step']}: {describe(model)}")
    # Left as the group's last owner, DDP would free it under the GIL, which a gloo thread may be waiting for.
    del parallel
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
