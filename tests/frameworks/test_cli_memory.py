"""The commands hold little memory, however large a tensor is."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.cli import TOOL
from support.sparse import sparse_safetensors

LIMIT_KIB = 128 * 1024
# A child's peak starts at its parent's size, so a bare interpreter has to be the parent, not pytest.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
"""


def run_within_limit(*arguments):
    command = [sys.executable, "-I", "-S", "-c", MEASURE, TOOL, *arguments]
    run = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "OPTSTATE_THREADS": "64"})
    assert run.returncode == 0, run.stderr
    assert int(run.stderr.split()[-1]) <= LIMIT_KIB
    return run.stdout


@pytest.mark.parametrize("target", ["native", "torch"])
def test_a_tensor_over_4_gib(target):
    with tempfile.TemporaryDirectory() as folder:
        source, out = sparse_safetensors(Path(folder, "sparse.safetensors"), 2**30 + 12345), Path(folder, "out")
        run_within_limit("convert", source, out, "--to", target)
        run_within_limit("verify", out)
        run_within_limit("diff", source, out)
        stats = json.loads(run_within_limit("inspect", out, "--stats", "--json"))["stats"]["model/w"]
    assert (stats["min"], stats["max"], stats["norm"]) == (0, 1.5, 1.5)
