"""optstate.convert does what the command does."""

import filecmp
import os
import re
import signal
import time

import pytest
import torch

import optstate
import optstate.torch as ost
from support.cli import optstate as tool
from support.paths import case_path

SOURCE = case_path("deepspeed-zero2-bf16-dp3")


@pytest.mark.filterwarnings("ignore::optstate.CheckpointWarning")
@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"to": "hf", "dtype": torch.bfloat16, "max_shard_size": 9000}, "--to hf --dtype bf16 --max-shard-size 9000"),
        ({"to": "deepspeed", "dp": 2, "stage": 3, "force": False, "like": None}, "--to deepspeed --dp 2 --stage 3"),
        ({"to": "hf", "exclude": ["*norm*", "*bias*"]}, "--to hf --exclude *norm* --exclude *bias*"),
        ({"to": "deepspeed", "set": {"trainer/note": "a b"}}, '--to deepspeed --set trainer/note="a\\u0020b"'),
    ],
)
def test_keywords_are_the_commands_options(tmp_path, keywords, words):
    sizes = optstate.convert(SOURCE, tmp_path / "ours", **keywords)
    tool("convert", SOURCE, tmp_path / "tool", *words.split())
    files = [str(file.relative_to(tmp_path / "tool")) for file in (tmp_path / "tool").rglob("*") if file.is_file()]
    assert filecmp.cmpfiles(tmp_path / "ours", tmp_path / "tool", files, shallow=False)[0] == files
    assert sizes == {name: (tmp_path / "ours" / name).stat().st_size for name in files}


def test_every_option_has_a_keyword(tmp_path):
    for flag in set(re.findall(r"^ +--([a-z-]+)", tool("convert", "--help").stdout, re.MULTILINE)) - {"help"}:
        with pytest.raises(optstate.Error):
            optstate.convert(tmp_path / "absent", tmp_path / "out", **{flag.replace("-", "_"): "1"})
    with pytest.raises(TypeError, match="dytpe"):
        optstate.convert(SOURCE, tmp_path / "out", dytpe="bf16")


def test_errors_and_warnings_are_pythons_and_nothing_is_printed(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.warns(optstate.CheckpointWarning, match="optimizer"):
        optstate.average([SOURCE, SOURCE], "--force")
    with pytest.raises(optstate.Error, match="exists"):
        optstate.convert(SOURCE, "--force")
    with pytest.raises(optstate.ArgumentError, match="bf17"):
        optstate.convert(SOURCE, "out", dtype="bf17")
    assert capfd.readouterr() == ("", "")


@pytest.fixture
def large(tmp_path):
    ost.save({"x": torch.ones(2**23)}, tmp_path / "source")
    return tmp_path / "source"


def test_progress_reaches_the_end(large, tmp_path):
    calls = []
    optstate.convert(large, tmp_path / "out.pt", progress=lambda *counts: calls.append(counts))
    assert calls[-1][0] == calls[-1][1] >= 2**25


@pytest.fixture
def interruptible():
    """A shell starts a background job with SIGINT ignored, and Python then leaves it so."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def interrupt(*_):
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.5)


@pytest.mark.parametrize(
    ("progress", "raised"), [(lambda *_: 1 / 0, ZeroDivisionError), (interrupt, KeyboardInterrupt)]
)
def test_a_conversion_that_is_stopped_leaves_nothing(large, interruptible, tmp_path, progress, raised):
    with pytest.raises(raised):
        optstate.convert(large, tmp_path / "out", progress=progress)
    assert list(tmp_path.iterdir()) == [large]
