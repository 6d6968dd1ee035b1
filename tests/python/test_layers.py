"""`make lint` holds the package's folders to their order."""

import shutil
import subprocess
import sys

import pytest

from support.paths import ROOT


def check(root):
    return subprocess.run([sys.executable, root / "scripts/check_layers.py"], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("file", "line", "allowed"),
    [
        ("torch/_optim/a.py", "from optstate.torch._core import ranks", True),
        ("torch/_plugins/a.py", "from .._checkpoint.load import tree", True),
        ("torch/_core/a.py", "from optstate.torch._optim.step import Optimizer", False),
        ("torch/_table/a.py", "import optstate.torch._optim", False),
        ("torch/_checkpoint/load/a.py", "def f():\n    from ..._table import rows", False),
        ("torch/_optim/a.py", "from optstate.torch import save", False),
        ("torch/_optim/a.py", "from optstate import torch", False),
        ("torch/_new/a.py", "", False),
        ("_a.py", "import torch.nn", False),
    ],
)
def test_an_import_against_the_order_fails(file, line, allowed, tmp_path):
    (tmp_path / "scripts").mkdir()
    shutil.copy(ROOT / "scripts/check_layers.py", tmp_path / "scripts")
    source = tmp_path / "python/optstate" / file
    source.parent.mkdir(parents=True)
    source.write_text(line)
    done = check(tmp_path)
    assert (done.returncode, done.stderr.startswith(f"python/optstate/{file} ")) == (int(not allowed), not allowed)
