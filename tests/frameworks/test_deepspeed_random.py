"""Seeded odd models go from one random ZeRO layout to another, with the live engines as judges."""

import random
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from support.cli import optstate
from support.zero_engine import Run, adamw, assert_restored, decaying
from support.zero_files import json_file

SHAPES = [(), (1,), (2,), (3,), (7, 5), (1, 1), (16,), (2, 3, 5), (64, 9), (3, 1, 2, 2)]


class Odd(nn.Module):
    """Scalars, ties among trained and frozen parameters, and buffers, in any order."""

    def __init__(self, seed):
        super().__init__()
        choose, made = random.Random(seed), []
        self.layers = nn.ModuleList(nn.Module() for _ in range(4))
        for layer in self.layers:
            layer.forward = lambda layer=layer: sum(p.float().sin().sum() for p in layer.parameters())
            for number in range(choose.randint(1, 4)):
                fresh = nn.Parameter(
                    torch.randn(choose.choice(SHAPES)), requires_grad=not number or choose.random() < 0.7
                )
                made.append(choose.choice(made) if number and choose.random() < 0.25 else fresh)
                layer.register_parameter(f"p{number}", made[-1])
            if choose.random() < 0.5:
                layer.register_buffer("seen", torch.randint(99, choose.choice(SHAPES)))

    def forward(self, tokens):
        return sum(layer() for layer in self.layers) * tokens.float().mean() / 100


@dataclass(frozen=True)
class OddRun(Run):
    seed: int = 0

    def build(self):
        model, choose = Odd(self.seed), random.Random(self.seed)
        trained = [p for p in model.parameters() if p.requires_grad]
        choose.shuffle(trained)
        count = choose.randint(1, 3)
        optimizer = adamw([{"params": trained[i::count], "weight_decay": i / 10} for i in range(count)])
        return {"model": model, "optimizer": optimizer, "lr_scheduler": decaying(optimizer)}


def random_run(choose, seed, dtype):
    stage = choose.choice([1, 2, 3])
    zero = {"round_robin_gradients": choose.random() < 0.4, "sub_group_size": choose.choice([4, 50, 10**9])}
    zero["stage3_param_persistence_threshold"] = choose.choice([0, 10, 10**5])
    return OddRun(choose.choice([1, 2, 3, 4, 6]), stage, dtype, zero, seed=seed)


@pytest.mark.parametrize("seed", range(8))
def test_any_layout_goes_to_any_other(seed, tmp_path):
    choose = random.Random(seed)
    dtype = choose.choice(["bf16", "fp16", "fp32"])
    old, new = random_run(choose, seed, dtype), random_run(choose, seed, dtype)
    saved, _ = old.train(tmp_path / "old")
    flags = ["--to", "deepspeed", "--dp", new.dp, "--config", json_file(tmp_path, new.config())]
    optstate("convert", tmp_path / "old", tmp_path / "new", *flags)
    loaded, _ = new.resume(tmp_path / "new")
    assert_restored(loaded, saved)
