"""The command line as a whole: help, bad arguments, bad paths, and output that is safe."""

import gzip
import os
import re
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import save_file

from support.cli import TOOL, optstate
from support.paths import ROOT, case_path

COMMANDS = ["inspect", "verify", "diff", "convert", "average", "config", "latest", "ls", "plot", "info"]
ZERO2 = case_path("deepspeed-zero2-bf16-dp3")
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_help_manual_and_completion_agree(command):
    text = optstate(command, "--help").stdout
    assert text == optstate("help", command).stdout
    assert f"optstate {command}" in text.split("Example:")[1]
    assert f"  {command} " in optstate("--help").stdout
    flags = set(re.findall(r"^  (--[a-z-]+)", text, re.MULTILINE))
    script = f"COMP_WORDS=(optstate {command} --); COMP_CWORD=2; _optstate; echo ${{COMPREPLY[@]}}"
    completed = subprocess.check_output(["bash", "-c", f". cli/completion.bash; {script}"], cwd=ROOT, text=True)
    assert set(completed.split()) == flags
    for page in ("cli/optstate.1", "docs/cli.md"):
        manual = (ROOT / page).read_text().replace("\\-", "-")
        assert [flag for flag in flags if flag not in manual] == [], page


def test_every_format_that_is_written_is_offered_and_every_one_is_in_the_manual():
    facts = dict(re.split(r"  +", line) for line in optstate("info").stdout.splitlines())
    pages = [(ROOT / page).read_text() for page in ("cli/optstate.1", "cli/completion.bash", "docs/cli.md")]
    for text in (optstate("convert", "--help").stdout, *pages):
        [offer] = [line for line in text.splitlines() if "native" in line and "deepspeed" in line]
        assert set(facts["writes"].split()) <= set(re.findall(r"\w+", offer))
    rows = re.findall(r"^\| \[`([\w-]+)`\]", (ROOT / "docs/formats.md").read_text(), re.MULTILINE)
    assert sorted(rows) == sorted(facts["reads"].split())


def test_info_shows_what_the_environment_forces():
    forced = {**os.environ, "OPTSTATE_ISA": "portable", "OPTSTATE_IO": "threads", "OPTSTATE_THREADS": "3"}
    facts = dict(re.split(r"  +", line) for line in optstate("info", env=forced).stdout.splitlines())
    assert (facts["instruction set"], facts["I/O backend"], facts["threads"]) == ("portable", "threads", "3")
    assert optstate("--version").stdout == f"optstate {facts['version']}\n"
    assert set(facts["reads"].split()) - set(facts["writes"].split()) == {"accelerate", "paddleformers", "torch-ranks"}
    assert "OPTSTATE_ISA" in optstate("info", env={**os.environ, "OPTSTATE_ISA": "mmx"}, status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Usage"),
        (["inpsect"], "inspect"),
        (["inspect"], "takes PATH"),
        (["diff", ZERO2], "takes A B"),
        (["inspect", ZERO2, "--force"], "no option --force"),
        (["inspect", ZERO2, "--include"], "needs a value"),
        (["inspect", ZERO2, "--include", "a", "b"], "in quotes"),
        (["inspect", ZERO2, "--json=1"], "takes no value"),
        (["inspect", ""], "empty"),
        (["diff", ZERO2, ZERO2, "--atol", "-1"], "zero or more"),
        (["convert", ZERO2, "out", "--dp", "0"], "1 or more"),
        (["convert", ZERO2, "out", "--dp", "2.5"], "1 or more"),
        (["convert", ZERO2, "out", "--stage", "4"], "1, 2 or 3"),
        (["convert", ZERO2, "out", "--dtype", "int8"], "floating"),
        (["convert", ZERO2, "out", "--weights", "model"], "master"),
        (["convert", ZERO2, "out", "--memory", "lots"], "such as 500MB"),
        (["convert", ZERO2, "out", "--to", "onnx"], "native, safetensors, torch"),
        (["convert", ZERO2, "out", "--dp", "2"], "--to deepspeed or neuron"),
        (["convert", ZERO2, "out", "--to", "dcp", "--stage", "3"], "--to deepspeed"),
        (["convert", ZERO2, "out", "--to", "torch", "--max-shard-size", "1GB"], "--to hf"),
    ],
)
def test_bad_arguments_say_what_to_do(tmp_path, arguments, words):
    run = optstate(*arguments, status=2, cwd=tmp_path)
    assert words in run.stderr
    assert run.stdout == ""
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("files", "path", "words"),
    [
        ({}, "gone", "does not exist"),
        ({}, ".", "the folder is empty"),
        ({"notes.txt": b"hello"}, ".", "no known format"),
        ({"notes.txt": b"hello"}, "notes.txt", "no known format"),
        ({"state.pt": b""}, "state.pt", "is empty"),
        ({"state.pt": bytes(9000)}, "state.pt", "did not finish"),
        ({"state.pt": LFS_POINTER.encode()}, "state.pt", "git lfs pull"),
        ({"state.pt": b"<!DOCTYPE html><html>403"}, "state.pt", "web page"),
        ({"state.pt.crdownload": b"PK"}, "state.pt", "download that did not finish"),
        ({"run.tgz": gzip.compress(b"data", mtime=0)}, "run.tgz", "unpack it"),
    ],
)
@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_a_path_that_is_no_checkpoint_is_named_as_such(tmp_path, command, files, path, words):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    message = optstate(command, tmp_path / path, status=2).stderr
    assert words in message
    assert str(tmp_path / path) in message


def test_a_path_just_above_or_inside_a_checkpoint_leads_to_it(tmp_path):
    shutil.copytree(case_path("dcp-fsdp2-dp3"), tmp_path / "step_5")
    assert f"pass {tmp_path}/step_5" in optstate("inspect", tmp_path, status=2).stderr
    assert f"pass {ZERO2}" in optstate("inspect", ZERO2 / "latest", status=2).stderr
    assert "one part of a checkpoint" in optstate("inspect", next(ZERO2.rglob("*rank_1*"))).stderr
    shutil.copytree(tmp_path / "step_5", tmp_path / "step_9")
    assert "optstate latest" in optstate("inspect", tmp_path, status=2).stderr


@pytest.mark.parametrize(
    ("case", "pattern"),
    [
        ("hf-sharded", "*00002*.safetensors"),
        ("deepspeed-zero2-bf16-dp3", "*rank_1_*.pt"),
        ("dcp-fsdp2-dp3", "__1_0.distcp"),
    ],
)
def test_unfinished_downloads_inside_a_folder(tmp_path, case, pattern):
    folder = shutil.copytree(case_path(case), tmp_path / "copy")
    (victim,) = folder.rglob(pattern)
    victim.write_text(LFS_POINTER)
    assert f"{victim} is a Git LFS pointer" in optstate("inspect", folder, status=2).stderr
    assert victim.name in optstate("verify", folder, status=1).stdout
    victim.unlink()
    victim.with_name(victim.name + ".incomplete").write_bytes(b"PK")
    assert "download that did not finish" in optstate("inspect", folder, status=2).stderr


def test_control_characters_never_reach_the_terminal(tmp_path):
    name = "a\x1b]0;title\x07\x9b31m\x7f\u202e\rb"
    path = tmp_path / "evil\x1b[2J.pt"
    torch.save({name: torch.full([2], torch.nan), "text": name, "nested": {name: 1}}, path)
    save_file({"other": torch.zeros(1)}, tmp_path / "other.safetensors")
    runs = [
        optstate("inspect", path),
        optstate("inspect", path, "--json"),
        optstate("inspect", path, "--stats"),
        optstate("inspect", path, "--layout", name),
        optstate("inspect", path, "--set", "a*=1", status=2),
        optstate("verify", path),
        optstate("diff", path, tmp_path / "other.safetensors", status=1),
        optstate("convert", path, tmp_path / f"{name}.safetensors", "--dry-run"),
    ]
    for run in runs:
        assert not re.search("[\0-\t\v-\x1f\x7f-\x9f\u202e]", run.stdout + run.stderr), run.args
    assert r"a\x1b]0;title\x07\x9b31m" in runs[0].stdout


def test_a_failed_write_to_standard_output_is_an_error():
    with open("/dev/full", "w") as full:
        run = subprocess.run([TOOL, "inspect", ZERO2, "--json"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert run.returncode == 2
    assert "cannot write to standard output" in run.stderr
