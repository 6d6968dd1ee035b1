"""The trainers' plug-ins against a bucket. Each needs other packages, and so a process of its own."""

import os
import sys

import pytest

from support.commands import run
from support.paths import ROOT

TRANSFORMERS = "tests/frameworks/trainer_plugin/check_buckets.py"
CHECKS = {".venv-transformers4": TRANSFORMERS, ".venv-trl": TRANSFORMERS}
CHECKS[".venv-s3-peers"] = "tests/buckets/check_lightning.py"


@pytest.mark.parametrize("overlay", CHECKS)
def test_the_plug_in(endpoint, overlay):
    settings = {**os.environ, "PYTHONPATH": str(ROOT / overlay), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    settings |= {"HF_HUB_OFFLINE": "1", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    run(sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", ROOT / CHECKS[overlay], env=settings)
