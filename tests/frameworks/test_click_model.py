"""examples/click_model.py, run as its docstring says."""

import os
import re
import shutil
import subprocess
import sys

from support.cli import inspect, optstate
from support.paths import ROOT


def click_model(folder, ranks, tier, steps):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", ranks, "--rdzv-backend=c10d"]
    local = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = [ROOT / "examples" / "click_model.py", folder, "--tier", tier, "--steps", steps]
    command = [sys.executable, *map(str, [*launch, *local, *script])]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    run = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_three_ranks_on_the_ssd_resume_as_two_in_ram(tmp_path):
    first = click_model(tmp_path, 3, "ssd", 30)
    assert os.listdir(tmp_path / "rows") == []
    shutil.copytree(tmp_path / "checkpoint", tmp_path / "of-three")
    saved = re.search(r"saved (at step 30: \d+ rows, digest \w+)", first)[1]

    assert f"resumed {saved}" in click_model(tmp_path, 2, "ram", 30)
    optstate("diff", tmp_path / "of-three", tmp_path / "checkpoint")
    assert inspect(tmp_path / "checkpoint")["tensors"]["model/history/momentum1"]["shape"][0] > 3000

    losses = [float(loss) for loss in re.findall(r"loss (\S+)", first + click_model(tmp_path, 2, "ram", 40))]
    assert len(losses) == 5
    assert losses[-1] < 0.8 * losses[0]
