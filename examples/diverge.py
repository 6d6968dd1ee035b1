"""Usage: diverge.py RUN

Trains a small transformer on the bytes of this folder's files. From step 130 on, a planted fault raises one layer's
learning rate. `optstate plot RUN run.png` then shows which layer that was.
"""

import sys
from pathlib import Path

import torch
from torch import nn

import optstate.torch as ost

WIDTH, LENGTH, BATCH, LAYERS = 48, 32, 16, 8


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True) for _ in range(LAYERS)
        )
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden, mask = self.embed(tokens), nn.Transformer.generate_square_subsequent_mask(LENGTH)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        logits: torch.Tensor = self.head(hidden)
        return logits


def main(run: str) -> None:
    torch.manual_seed(0)
    text = torch.tensor(list(b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))))
    model = Model()
    parts = [*model.layers, model.embed, model.head]
    optimizer = ost.AdamW([{"params": part.parameters()} for part in parts], lr=1e-3, betas=(0.9, 0.95))
    with ost.CheckpointManager(run, save_every=10) as manager:
        for step in range(1, 201):
            optimizer.param_groups[5]["lr"] *= 1.13 if 130 < step < 170 else 1
            tokens = text[torch.randint(len(text) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH + 1)]
            loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            manager.step({"model": model, "optimizer": optimizer}, step, metrics={"loss": loss})


if __name__ == "__main__":
    main(sys.argv[1])
