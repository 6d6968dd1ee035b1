"""The peak memory of a command, and a checkpoint of very many tensors to try it on."""

import json
import os
import struct
import subprocess
import sys

from support.cli import TOOL

# A child's peak starts at its parent's size, so a bare interpreter has to be the parent, not pytest.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
"""


def measure(*arguments, **environment):
    """Runs the tool. Returns its peak resident size in MiB, and what it printed."""
    command = [sys.executable, "-I", "-S", "-c", MEASURE, TOOL, *map(str, arguments)]
    run = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **environment})
    assert run.returncode == 0, run.stderr
    return int(run.stderr.split()[-1]) / 1024, run.stdout


def expert_safetensors(path, tensors, columns=4):
    """Experts' weights with AdamW's state, four tensors for each. Every weight and moment has values of its own."""
    kinds = ["gate", "up", "down"]
    names = [
        f"model.layers.{i // 768}.mlp.experts.{i // 3 % 256}.{kinds[i % 3]}_proj.weight" for i in range(tensors // 4)
    ]
    model = ["map"]
    for name in names:
        model += [name, ["tensor", "attributes", ["map", "role", "parameter"]]]
    group = ["map", "params", ["list", *names], "lr", 1e-3, "betas", ["tuple", 0.9, 0.999], "eps", 1e-8]
    optimizer = ["map", "state", ["map"], "param_groups", ["list", [*group, "weight_decay", 0.01]]]
    outline = {"version": 1, "optimizer": "adamw", "tree": ["map", "model", model, "optimizer", optimizer]}
    header = {"__metadata__": {"optstate": json.dumps(outline, separators=(",", ":"))}}
    data = bytearray()

    def add(key, shape, elements):
        header[key] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + len(elements)]}
        data.extend(elements)

    numbers = struct.pack(f"<{tensors + 4 * columns}f", *range(tensors + 4 * columns))
    for i, name in enumerate(names):
        add(f"optimizer/state/{name}/step", [], struct.pack("<f", 3))
        keys = [f"model/{name}", f"optimizer/state/{name}/exp_avg", f"optimizer/state/{name}/exp_avg_sq"]
        for first, key in enumerate(keys, 4 * i):
            add(key, [4, columns], numbers[4 * first : 4 * (first + 4 * columns)])
    text = json.dumps(header, separators=(",", ":")).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path
