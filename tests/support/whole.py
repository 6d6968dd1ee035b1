"""A checkpoint's tensors as PyTorch's, by way of the command-line tool and the safetensors package."""

import json
import tempfile
from pathlib import Path

from safetensors.torch import load

from support.cli import optstate
from support.tensors import assert_same_bits


def whole_tensors(path, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "whole.safetensors")
        optstate("convert", path, target, *arguments)
        return load(target.read_bytes())


def assert_same_tensors(found, expected):
    assert sorted(found) == sorted(expected)
    for name, tensor in expected.items():
        assert_same_bits(found[name], tensor, name)


def plan_option(folder, **rules):
    (folder / "plan.json").write_text(json.dumps(rules))
    return ("--plan", folder / "plan.json")
