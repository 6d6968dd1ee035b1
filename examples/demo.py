"""The main job in a minute: take in a real ZeRO checkpoint, then train on 4 processes, save, and resume on 3.

Run it with `make demo`.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn

import optstate
import optstate.torch as ost

ROOT = Path(__file__).resolve().parents[1]
ZERO_CASE = ROOT / "tests/corpus/deepspeed-zero3-bf16-dp4"
WIDTH, CONTEXT = 64, 48
GLOBAL_BATCH = 24  # shared evenly by 4 ranks and by 3
SAVED_STEP, LAST_STEP = 60, 70


def tool(*arguments: str, folder: Path) -> None:
    print("$ optstate", *arguments, flush=True)
    subprocess.run([ROOT / "build/optstate", *arguments], check=True, cwd=folder)


def convert_zero_checkpoint(folder: Path) -> None:
    print("1. A checkpoint that DeepSpeed wrote with ZeRO-3 on 4 ranks\n")
    (folder / "zero3").symlink_to(ZERO_CASE / "checkpoint")
    tool("convert", "zero3", "converted", folder=folder)
    tool("verify", "converted", folder=folder)
    tool("diff", "zero3", "converted", folder=folder)
    with optstate.open(folder / "converted") as converted, optstate.open(ZERO_CASE / "expected.safetensors") as live:
        wrong = [name for name in live if converted[name][...].tobytes() != live[name][...].tobytes()]
        if wrong:
            sys.exit(f"These tensors differ from the live run's: {wrong}")
        print(f"All {len(live)} tensors recorded from the live DeepSpeed run are there, bit for bit.")


class Transformer(nn.Module):
    """Predicts the next byte."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, WIDTH)
        self.position = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True) for _ in range(2)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.embed(tokens) + self.position.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(self.norm(hidden))


def read_text() -> torch.Tensor:
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    return torch.tensor(list(b"".join(page.read_bytes() for page in sorted(pages))))


def make_state(seed: int) -> dict:
    torch.manual_seed(seed)
    model = nn.parallel.DistributedDataParallel(Transformer())
    optimizer = ost.AdamW(model.parameters(), lr=5e-3, max_grad_norm=1.0, shard=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * LAST_STEP)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}


def train(state: dict, text: torch.Tensor, until: int) -> list[float]:
    """A step's global batch depends on its number alone, so every rank count sees the same data."""
    losses = []
    while state["step"] < until:
        generator = torch.Generator().manual_seed(state["step"])
        starts = torch.randint(len(text) - CONTEXT, (GLOBAL_BATCH, 1), generator=generator)
        rows = text[starts.chunk(dist.get_world_size())[dist.get_rank()] + torch.arange(CONTEXT + 1)]
        loss = nn.functional.cross_entropy(state["model"](rows[:, :-1]).transpose(1, 2), rows[:, 1:])
        state["optimizer"].zero_grad()
        loss.backward()
        state["optimizer"].step()
        state["scheduler"].step()
        state["step"] += 1
        total = loss.detach().clone()
        dist.all_reduce(total)
        losses.append(total.item() / dist.get_world_size())
    return losses


def fingerprint(state: dict) -> str:
    """A hash of every weight, moment, count and setting, gathered in memory and not through a checkpoint."""
    optimizer = state["optimizer"].state_dict()
    moments = [entry[key] for _, entry in sorted(optimizer["state"].items()) for key in sorted(entry)]
    settings = [optimizer["param_groups"], state["scheduler"].state_dict(), state["step"]]
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for tensor in [*state["model"].state_dict().values(), *moments]:
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()[:32]


def first_run(folder: Path) -> dict:
    state, text = make_state(seed=0), read_text()
    before = train(state, text, SAVED_STEP)
    ost.save(state, folder / "checkpoint")
    return {"before": before, "fingerprint": fingerprint(state), "after": train(state, text, LAST_STEP)}


def resumed_run(folder: Path) -> dict:
    state = make_state(seed=1)
    ost.load(state, folder / "checkpoint")
    return {"fingerprint": fingerprint(state), "after": train(state, read_text(), LAST_STEP)}


def rank_main(rank: int, ranks: int, run, folder: Path) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store-{ranks}", rank=rank, world_size=ranks)
    result = run(folder)
    if rank == 0:
        (folder / "result.json").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


def launch(ranks: int, run, folder: Path) -> dict:
    sys.stdout.flush()
    mp.start_processes(rank_main, (ranks, run, folder), ranks, start_method="fork")
    return json.loads((folder / "result.json").read_text())


def train_and_resume(folder: Path) -> None:
    print("\n2. A small transformer learns this project's docs on 4 processes, with sharded ost.AdamW\n")
    first = launch(4, first_run, folder)
    print(f"The loss went from {first['before'][0]:.3f} to {first['before'][-1]:.3f}. Saved at step {SAVED_STEP}.")

    print("\n3. It resumes on 3 processes\n")
    resumed = launch(3, resumed_run, folder)
    print(f"state saved on 4:    {first['fingerprint']}\nstate restored on 3: {resumed['fingerprint']}")
    if first["fingerprint"] != resumed["fingerprint"]:
        sys.exit("The restored state differs.")
    print("The restored state is bit-identical.\n\nstep   uninterrupted on 4   resumed on 3")
    pairs = list(zip(first["after"], resumed["after"], strict=True))
    for step, (straight, restarted) in enumerate(pairs, SAVED_STEP + 1):
        print(f"{step:4}   {straight:18.6f}   {restarted:12.6f}")
    gap = max(abs(straight - restarted) for straight, restarted in pairs)
    if gap > 1e-3:
        sys.exit(f"The losses are {gap:.1e} apart, which is more than rounding explains.")
    print(f"\nThe largest gap is {gap:.1e}: 3 ranks add up the same gradients in another order than 4.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="optstate-demo-") as scratch:
        convert_zero_checkpoint(Path(scratch))
        train_and_resume(Path(scratch))
