"""optstate.open, on every corpus case and with every kind of index."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import optstate
from support.paths import CORPUS, case_names, case_path


@pytest.mark.parametrize("case", case_names())
def test_every_case_reads_as_its_answers(case):
    plan = CORPUS / case / "plan.json"
    with optstate.open(case_path(case), plan=plan if plan.exists() else None) as checkpoint:
        for name, expected in load_file(CORPUS / case / "expected.safetensors").items():
            widened = expected.dtype == torch.bfloat16 or "float8" in str(expected.dtype)
            wanted, found = (expected.float() if widened else expected).numpy(), checkpoint[name][...]
            assert (found.dtype, found.shape, found.tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes()), name


@pytest.fixture
def cube(tmp_path):
    array = np.arange(5 * 6 * 7, dtype=np.float32).reshape(5, 6, 7)
    save_file({"cube": torch.from_numpy(array), "one": torch.tensor(3)}, tmp_path / "a.safetensors")
    with optstate.open(tmp_path / "a.safetensors") as checkpoint:
        yield checkpoint, array


def test_indexing_is_numpys(cube):
    checkpoint, array = cube
    at = np.s_
    for index in (
        at[:],
        at[1:3],
        at[-1],
        at[..., 2],
        at[4:1:-2, ::3],
        at[None, 1, ..., None],
        at[3:3],
        at[1, 2, 3],
        (),
    ):
        found = checkpoint["cube"][index]
        assert type(found) is type(array[index])
        np.testing.assert_array_equal(found, array[index], strict=True)
    np.testing.assert_array_equal(np.asarray(checkpoint["cube"]), array, strict=True)
    assert checkpoint["one"].item() == 3
    assert (len(checkpoint["cube"]), sorted(checkpoint), checkpoint.format) == (5, ["cube", "one"], "safetensors")


def test_bad_requests_raise(cube, tmp_path):
    checkpoint, _ = cube
    tensor = checkpoint["cube"]
    for index in (5, (0, 0, 0, 0)):
        with pytest.raises(IndexError):
            tensor[index]
    with pytest.raises(optstate.Error, match="integers, slices"):
        tensor[[1, 2]]
    with pytest.raises(KeyError):
        checkpoint["nothing"]
    checkpoint.close()
    with pytest.raises(optstate.Error, match="closed"):
        tensor[0]
    with pytest.raises(optstate.Error, match="absent"):
        optstate.open(tmp_path / "absent")


def test_options_filter_and_set():
    options = {"include": ["optimizer/*"], "exclude": "*/exp_avg", "set": {"optimizer/param_groups/*/lr": 0.25}}
    with optstate.open(case_path("deepspeed-zero2-bf16-dp3"), **options) as checkpoint:
        assert all(name.startswith("optimizer/") and not name.endswith("/exp_avg") for name in checkpoint)
        assert checkpoint["optimizer/param_groups/1/lr"] == 0.25
        assert (checkpoint.layout["dp"], checkpoint.layout["zero_stage"]) == (3, 2)


def test_without_pytorch():
    script = (
        "import sys; sys.modules['torch'] = None; import optstate\n"
        "print(optstate.open(sys.argv[1])['model/lm_head.weight'][:2].shape)\n"
        "import optstate.torch"
    )
    command = [sys.executable, "-c", script, os.fspath(case_path("hf-sharded"))]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.stdout == "(2, 24)\n"
    assert "pip install torch" in run.stderr
