"""verify, diff and inspect --stats on 1 GiB of Adam state, beside the same jobs done with safetensors and PyTorch."""

from __future__ import annotations

import shutil
import subprocess
import zipfile
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from measure import TOOL, Result, best_seconds, main, scratch


def tool(*arguments: object) -> None:
    subprocess.run([TOOL, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def torch_diff(a: Path, b: Path) -> None:
    with safe_open(a, "pt") as left, safe_open(b, "pt") as right:
        assert all(torch.equal(left.get_tensor(name), right.get_tensor(name)) for name in left.keys())  # noqa: SIM118


def torch_stats(path: Path) -> None:
    with safe_open(path, "pt") as file:
        for tensor in map(file.get_tensor, file.keys()):
            tensor.aminmax()
            if not tensor.norm().isfinite():
                tensor.isnan().sum()
                tensor.isinf().sum()


def zip_test(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None


def run() -> list[Result]:
    with scratch("tmpfs") as folder:
        a, b, zipped = folder / "a.safetensors", folder / "b.safetensors", folder / "a.pt"
        save_file({f"optimizer/state/{i}/exp_avg": torch.randn(2048, 2048) for i in range(64)}, a)
        shutil.copy(a, b)
        jobs = [
            ("diff, 1 GiB", ("diff", a, b), "torch.equal", lambda: torch_diff(a, b)),
            ("inspect --stats, 1 GiB", ("inspect", a, "--stats"), "aminmax and norm", lambda: torch_stats(a)),
            ("verify a torch.save file, 1 GiB", ("verify", zipped), "zipfile.testzip", lambda: zip_test(zipped)),
        ]
        tool("convert", a, zipped, "--to", "torch")
        return [
            Result(job, best_seconds(lambda words=words: tool(*words), 3), peer, best_seconds(theirs, 3))
            for job, words, peer, theirs in jobs
        ]


if __name__ == "__main__":
    main(run)
