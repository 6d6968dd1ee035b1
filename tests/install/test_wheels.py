"""Installs the Python package in each way that a user would, into a new environment outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support.commands import run
from support.paths import ROOT, case_path
from support.tensors import assert_holds_case

CASE = "deepspeed-zero3-bf16-dp4"
OFFLINE = ROOT / "scripts/offline"
WANTED = {"wheel": "{}[cloud]", "sdist": "{}", "git": "optstate[cloud] @ {}"}
CLEAN = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, ROOT, env=CLEAN)
    return next(folder.glob("*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(ROOT / "scripts/build-wheel", folder, env=CLEAN)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def git():
    return f"git+file://localhost{ROOT}"  # beside an extra, older pips take no URL without a host


def test_the_wheel_is_stable_abi_and_brings_its_libraries(wheel):
    version = re.search(r'OPTSTATE_VERSION "(.*)"', (ROOT / "include/optstate/base.h").read_text())[1]
    assert wheel.name.startswith(f"optstate-{version}-cp310-abi3-manylinux")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    for library in ("json-c", "yaml", "pcre2-8", "xxhash", "deflate", "zstd", "uring"):
        assert any(name.startswith(f"optstate.libs/lib{library}") for name in names), library
    assert "optstate/py.typed" in names


@pytest.mark.parametrize("origin", ["wheel", "sdist", "git"])
def test_an_installation_converts_and_resumes(origin, request, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python, tool = tmp_path / "venv/bin/python", tmp_path / "venv/bin/optstate"
    here = {"cwd": tmp_path, "env": CLEAN}
    source = request.getfixturevalue(origin)
    run(python, "-m", "pip", "install", "--no-compile", WANTED[origin].format(source), **here)

    run(tool, "convert", case_path(CASE), "native", **here)
    run(tool, "convert", "native", "whole.safetensors", **here)
    assert_holds_case(tmp_path / "whole.safetensors", CASE)
    reading = "import optstate; print(optstate.__file__, optstate.open('native')['trainer/global_steps'])"
    file, steps = run(python, "-c", reading, **here).split()
    assert (Path(file).is_relative_to(tmp_path), steps) == (True, "3")
    without_torch = subprocess.run([python, "-c", "import optstate.torch"], capture_output=True, text=True, **here)
    assert "optstate.torch needs PyTorch: run `pip install" in without_torch.stderr

    if origin == "sdist":
        no_extra = subprocess.run([OFFLINE, tool, "inspect", "s3://test/run"], capture_output=True, text=True, **here)
        assert "pip install 'optstate[cloud]'" in no_extra.stderr
    else:
        run(OFFLINE, python, ROOT / "tests/install/through_bucket.py", case_path(CASE), "fetched.safetensors", **here)
        assert_holds_case(tmp_path / "fetched.safetensors", CASE)

    pinned = next(line for line in (ROOT / "requirements/dev.txt").read_text().split() if line.startswith("torch=="))
    run(python, "-m", "pip", "install", "--no-compile", pinned, **here)
    assert run(python, ROOT / "tests/install/resume.py", **here) == "resumed\n"
    shutil.rmtree(tmp_path / "venv")
