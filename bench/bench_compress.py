"""Compresses real mixed-precision Adam state on one core, beside ZipNN and DCP with zstd.

The state is that of a small transformer, trained here on the bytes of src/. Run alone, the script also takes a
safetensors file with `model/NAME` in bf16 and `optimizer/state/NAME/{master,exp_avg,exp_avg_sq}`.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint._extension import ZStandard

import optstate.torch as ost
from measure import BUILD, ROOT, Result, best_seconds, main, scratch

WIDTH, LAYERS, STEPS, BATCH = 256, 4, 100, (8, 64)
FIELDS = ("exp_avg", "exp_avg_sq", "master")
Tensors = dict[str, torch.Tensor]


def trained_state() -> Tensors:
    torch.manual_seed(0)
    text = torch.tensor(list(b"".join(file.read_bytes() for file in sorted(ROOT.glob("src/**/*.c")))))
    embed, head = nn.Embedding(256, WIDTH), nn.Linear(WIDTH, 256)
    layers = [
        nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True) for _ in range(LAYERS)
    ]
    model = nn.ModuleList([embed, *layers, head]).bfloat16()
    optimizer = ost.AdamW(model.parameters(), lr=6e-4, betas=(0.9, 0.95), weight_decay=0.1, max_grad_norm=1.0)
    mask = nn.Transformer.generate_square_subsequent_mask(BATCH[1], dtype=torch.bfloat16)
    for _ in range(STEPS):
        tokens = text[torch.randint(len(text) - BATCH[1], (BATCH[0], 1)) + torch.arange(BATCH[1] + 1)]
        hidden = embed(tokens[:, :-1])
        for layer in layers:
            hidden = layer(hidden, mask, is_causal=True)
        optimizer.zero_grad()
        nn.functional.cross_entropy(head(hidden).float().flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
    states = optimizer.state_dict()["state"]
    return {f"model/{index}": weight.detach() for index, weight in enumerate(model.parameters())} | {
        f"optimizer/state/{index}/{field}": states[index][field] for index in states for field in FIELDS
    }


def in_order(named: Tensors) -> Tensors:
    """Each weight follows its master, as block_codec.c wants it."""
    names = [name.removeprefix("model/") for name in named if name.startswith("model/")]
    keys = [
        key for name in names for key in (*(f"optimizer/state/{name}/{field}" for field in FIELDS), f"model/{name}")
    ]
    return {f"t{number}": named[key].clone() for number, key in enumerate(keys)}


def bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


def with_zipnn(state: Tensors) -> tuple[int, float, float]:
    """The size, and the seconds in and out. Its input is all tensors of one kind at once, which suits it best."""
    sys.path.append(str(ROOT / ".venv-zipnn"))
    zipnn = __import__("zipnn").ZipNN(input_format="torch", threads=1)
    tensors = list(state.values())
    kinds = [torch.cat([tensor.view(-1) for tensor in tensors[first::4]]) for first in range(4)]
    inputs, packed = kinds.copy(), [b""] * len(kinds)

    def renew() -> None:  # it works in place
        inputs[:] = [kind.clone() for kind in kinds]

    def compress() -> None:
        packed[:] = map(zipnn.compress, inputs)

    seconds_in = best_seconds(compress, before=renew)
    if not all(map(torch.equal, map(zipnn.decompress, packed), kinds)):
        raise RuntimeError("ZipNN gave back other numbers")
    return sum(map(len, packed)), seconds_in, best_seconds(lambda: list(map(zipnn.decompress, packed)))


def with_dcp(state: Tensors, folder: Path) -> tuple[int, float, float]:
    def save() -> None:
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, _extensions=[ZStandard()]))

    seconds_in = best_seconds(save, before=lambda: shutil.rmtree(folder, ignore_errors=True))
    return bytes_in(folder), seconds_in, best_seconds(lambda: dcp.load(state, checkpoint_id=folder))


def with_optstate(state: Tensors, folder: Path, compress: bool) -> tuple[int, float, float]:
    seconds_in = best_seconds(
        lambda: ost.save(state, folder, compress=compress), 9, before=lambda: shutil.rmtree(folder, ignore_errors=True)
    )
    return bytes_in(folder), seconds_in, best_seconds(lambda: ost.load(state, folder), 9)


def run() -> list[Result]:
    os.environ["OPTSTATE_THREADS"] = "1"
    warnings.filterwarnings("ignore", module="torch")
    state = in_order(load_file(sys.argv[1]) if sys.argv[1:] else trained_state())
    torch.set_num_threads(1)
    total = sum(tensor.nbytes for tensor in state.values())
    with scratch("tmpfs") as folder:
        ours, plain = with_optstate(state, folder / "ours", True), with_optstate(state, folder / "plain", False)
        zipnn, zstd = with_zipnn(state), with_dcp(state, folder / "dcp")
        codec = [
            float(word) for word in subprocess.check_output([BUILD / "bench/block_codec", folder / "plain"]).split()
        ]

    def speed(job: str, seconds: float, peer: str, theirs: float, target: float | None = None) -> Result:
        return Result(job, seconds * 1e9 / total, peer, theirs * 1e9 / total, "s/GB", target)

    size = "size, as a share of the tensors'"
    return [
        Result(size, ours[0] / total, "bound", 0.72, "x", 1),
        Result(size, ours[0] / total, "ZipNN", zipnn[0] / total, "x"),
        Result(size, ours[0] / total, "DCP with zstd", zstd[0] / total, "x"),
        speed("the codec, in", codec[0], "bound", total / 2e9, 1),
        speed("the codec, in", codec[0], "ZipNN", zipnn[1]),
        speed("the codec, out", codec[1], "bound", total / 3e9, 1),
        speed("the codec, out", codec[1], "ZipNN", zipnn[2]),
        speed("a whole save, tmpfs", ours[1], "DCP with zstd", zstd[1]),
        speed("a whole save, tmpfs", ours[1], "optstate, not compressed", plain[1]),
        speed("a whole load, tmpfs", ours[2], "DCP with zstd", zstd[2]),
        speed("a whole load, tmpfs", ours[2], "optstate, not compressed", plain[2]),
    ]


if __name__ == "__main__":
    main(run)
