"""The commands hold little memory, however large a tensor is, and convert however many tensors or ranks there are."""

import json
import tempfile
from pathlib import Path

import pytest

from support.cli import optstate
from support.memory import expert_safetensors, measure
from support.sparse import sparse_safetensors


def run_within_limit(*arguments):
    peak_mib, printed = measure(*arguments, OPTSTATE_THREADS="64")
    assert peak_mib <= 128, arguments
    return printed


def convert_in_turn(source, targets):
    """Each result is the next source."""
    for number, target in enumerate(targets):
        out = source.with_name(f"step-{number}")
        run_within_limit("convert", source, out, "--to", *target.split())
        source = out
    return source


@pytest.mark.parametrize("target", ["native", "torch"])
def test_a_tensor_over_4_gib(target):
    with tempfile.TemporaryDirectory() as folder:
        source, out = sparse_safetensors(Path(folder, "sparse.safetensors"), 2**30 + 12345), Path(folder, "out")
        run_within_limit("convert", source, out, "--to", target)
        run_within_limit("verify", out)
        run_within_limit("diff", source, out)
        stats = json.loads(run_within_limit("inspect", out, "--stats", "--json"))["stats"]["model/w"]
    assert (stats["min"], stats["max"], stats["norm"]) == (0, 1.5, 1.5)


def test_500_000_tensors():
    with tempfile.TemporaryDirectory() as folder:
        source = expert_safetensors(Path(folder, "source.safetensors"), 500_000)
        last = convert_in_turn(source, ["native", "torch", "dcp", "deepspeed --stage 2 --dp 1024", "hf"])
        optstate("diff", source, last, "--include", "model/*")


def test_1024_ranks():
    with tempfile.TemporaryDirectory() as folder:
        source = expert_safetensors(Path(folder, "source.safetensors"), 1200, columns=1024)
        last = convert_in_turn(source, ["deepspeed --stage 3 --dp 1024", "deepspeed --stage 1 --dp 1024", "dcp"])
        optstate("diff", source, last, "--include", "model/*", "--include", "optimizer/state/*/exp_avg*")
