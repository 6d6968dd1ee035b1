"""A safetensors file of many small tensors, where the header is the cost."""

import subprocess

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from measure import TOOL, Result, best_seconds, main, peak_mib, scratch

TENSORS = 100_000


def run():
    with scratch("tmpfs") as folder:
        source, target = folder / "in.safetensors", folder / "out.safetensors"
        save_file({f"layers.{index}.weight": np.ones((4, 4), np.float32) for index in range(TENSORS)}, source)
        listing = [TOOL, "inspect", source, "--json"]
        copying = [TOOL, "convert", source, target, "--force"]

        def ours(command):
            return best_seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL), 3)

        def list_shapes():
            with safe_open(source, "np") as file:
                return [file.get_slice(name).get_shape() for name in file.keys()]  # noqa: SIM118

        def copy():
            save_file(load_file(source), target)

        return [
            Result("list 100,000 tensors", ours(listing), "safetensors", best_seconds(list_shapes, 3)),
            Result("rewrite 100,000 tensors", ours(copying), "safetensors", best_seconds(copy, 3)),
            Result("memory to rewrite them", peak_mib(copying), "bound", 128, "MiB", target=1),
        ]


if __name__ == "__main__":
    main(run)
