"""Real PaddlePaddle, in its own environment, as the judge of what we read and write."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import torch

from support.cli import TOOL, optstate
from support.paths import CORPUS, ROOT, case_path
from support.whole import plan_option

PYTHON = ROOT / ".venv-paddle" / "bin" / "python"


def run_paddle(*arguments):
    run = subprocess.run([PYTHON, *arguments], capture_output=True, text=True, timeout=280)
    assert run.returncode == 0, run.stderr[-4000:]


def judge(job, folder):
    run_paddle(Path(__file__).with_name("paddle_judge.py"), job, TOOL, folder)


def test_paddle_resumes_bit_for_bit(tmp_path):
    judge("resume", tmp_path)


def test_other_optimizers_forms_and_late_steps(tmp_path):
    judge("other_optimizers,other_forms,late_step", tmp_path)


def test_paddle_continues_a_pytorch_run(tmp_path):
    layer, inputs = torch.nn.Linear(3, 4), torch.randn(5, 3)
    optimizer = torch.optim.AdamW(layer.named_parameters(), lr=0.01, betas=(0.8, 0.95), weight_decay=0.1)
    for _ in range(4):
        torch.save({"model": layer.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "run.pt")
        layer(inputs).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    np.save(tmp_path / "inputs.npy", inputs.numpy())
    plan = plan_option(tmp_path, transpose=["weight"])
    optstate("convert", tmp_path / "run.pt", tmp_path / "paddle", "--to", "paddle", *plan)
    judge("continue_pytorch", tmp_path)
    np.testing.assert_allclose(np.load(tmp_path / "weight.npy").T, layer.weight.detach().numpy(), rtol=0, atol=2e-7)


def test_two_paddle_processes_load_their_shards(tmp_path):
    optstate("convert", case_path("paddle-3.0-tp2"), tmp_path / "paddle", "--to", "paddle")
    shutil.copy(CORPUS / "paddle-3.0-tp2" / "expected.safetensors", tmp_path)
    keys = {
        "model.embed.weight": "model/embed.weight",
        "optimizer.linear_1.w_0_moment2_0": "optimizer/state/down.weight/exp_avg_sq",
    }
    (tmp_path / "keys.json").write_text(json.dumps(keys))
    judge("two_ranks", tmp_path)
