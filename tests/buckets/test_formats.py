"""Every format is read from a bucket and written to one, with the result that local files give."""

import json
import os
import pty
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp

import optstate.torch as ost
from support.buckets import Folder, command
from support.cli import TOOL, optstate
from support.paths import CORPUS, case_facts, case_names, case_path
from support.shared_jobs import CONVERSIONS, ZERO, contents
from support.tensors import assert_holds_case, read_safetensors
from support.training import assert_same_state, flip_a_bit, fresh, trained, whole_state

TARGETS = [(ZERO, "out.safetensors", []), (ZERO, "out.pt", []), *CONVERSIONS[1:]]


def uploaded(bucket, case):
    (bucket / "in").upload(CORPUS / case)
    return bucket / "in" / case_facts(case)["path"]


@pytest.mark.parametrize("case", case_names())
def test_every_case_is_converted_in_the_bucket_with_the_same_bits(bucket, tmp_path, case):
    assert command("convert", uploaded(bucket, case), bucket / "native") == 0
    assert command("convert", bucket / "native", bucket / "out.safetensors") == 0
    (tmp_path / "out.safetensors").write_bytes((bucket / "out.safetensors").read())
    assert_holds_case(tmp_path / "out.safetensors", case)


@pytest.mark.parametrize(("case", "name", "flags"), TARGETS)
def test_each_writer_gives_the_files_that_it_gives_on_a_disk(bucket, judge, tmp_path, case, name, flags):
    assert command("convert", case_path(case), tmp_path / "local" / name, *flags) == 0
    expected, source = contents(tmp_path / "local"), uploaded(bucket, case)
    elsewhere = Folder(judge, "other", bucket.key)
    for origin, folder in [(case_path(case), bucket / "up"), (source, elsewhere)]:
        for force in [], ["--force"]:
            assert command("convert", origin, folder / name, *flags, *force) == 0
            assert {file: (folder / file).read() for file in folder.files()} == expected
    assert command("convert", source, tmp_path / "down" / name, *flags) == 0
    assert contents(tmp_path / "down") == expected
    elsewhere.clear()


def test_zips_that_were_sent_in_parts_open_in_pytorch(bucket, tmp_path):
    state = {"large": torch.randn(7_000_001), "small": torch.randn(3), "last": torch.randn(2_000_000)}
    ost.save(state, tmp_path / "native")
    assert command("convert", tmp_path / "native", bucket / "state.pt") == 0
    assert command("convert", tmp_path / "native", bucket / "dcp", "--to", "dcp") == 0
    bucket.download(tmp_path)
    assert_same_state(torch.load(tmp_path / "state.pt"), state)
    assert subprocess.run([sys.executable, "-m", "zipfile", "-t", tmp_path / "state.pt"]).returncode == 0
    found = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    dcp.load(found, checkpoint_id=tmp_path / "dcp", no_dist=True)
    assert_same_state(found, state)


@pytest.mark.parametrize("words", [["inspect", "--json"], ["inspect", "--stats"], ["verify"], ["ls"], ["latest"]])
def test_a_command_says_what_it_says_of_local_files(bucket, tmp_path, capfd, words):
    with ost.CheckpointManager(tmp_path / "run", sigterm=False) as manager:
        for step in 1, 2:
            manager.save(trained(steps=step), step)
    inner = "" if words[0] in ("ls", "latest") else "/step-00000002"
    printed = []
    for run in tmp_path / "run", (bucket / "run").upload(tmp_path / "run"):
        assert command(*words, f"{run}{inner}") == 0
        printed.append(capfd.readouterr().out.replace(str(run), "RUN"))
    assert printed[0] == printed[1] != ""


def test_diff_and_config_take_urls(bucket, tmp_path):
    ost.save(trained(), (bucket / "a").url)
    ost.save(trained(), tmp_path / "same")
    ost.save(trained(steps=3), (bucket / "b").url)
    assert command("diff", bucket / "a", tmp_path / "same") == 0
    assert command("diff", bucket / "a", bucket / "b") == 1
    (bucket / "config.json").write(json.dumps({"optimizer": {"type": "AdamW", "params": {"lr": 0.125}}}).encode())
    assert "0.125" in optstate("config", bucket / "config.json").stdout


def test_damage_is_found_and_not_copied(bucket, tmp_path, capfd):
    ost.save(trained(), tmp_path / "native")
    shard = flip_a_bit(tmp_path / "native")
    source = (bucket / "in").upload(tmp_path / "native")
    assert command("verify", source) == 1
    for name, flags in [("out.pt", []), ("out", []), ("out", ["--to", "dcp"])]:
        assert command("convert", source, bucket / "to" / name, *flags) != 0
        assert shard.name in capfd.readouterr().err
        assert (bucket / "to").files() == {}


def test_force_keeps_the_users_files_and_changes_the_format(bucket, tmp_path):
    out = bucket / "out"
    assert command("convert", case_path(ZERO), out, "--to", "deepspeed", "--dp", 4) == 0
    (out / "notes.txt").write(b"mine")
    assert command("convert", case_path(ZERO), out, "--to", "dcp") == 2
    for target in "dcp", "native", "native", "deepspeed":
        assert command("convert", case_path(ZERO), out, "--to", target, "--force") == 0
        assert command("convert", case_path(ZERO), tmp_path / target, "--to", target, "--force") == 0
        locks = len(list((tmp_path / target).glob("*.lock")))
        assert len(bucket.files()) == len(contents(tmp_path / target)) - locks + 1
        assert command("diff", out, tmp_path / target) == 0
    assert (out / "notes.txt").read() == b"mine"


@pytest.mark.parametrize("name", ["a b", "100%25", "plus+and&", "née/😀", "a#b", "[x]*", "q?", "x~{y}|^"])
def test_a_name_reaches_the_store_as_it_was_typed(bucket, name):
    ost.save(trained(), f"{bucket}//{name}/")
    assert "optstate.manifest" in (bucket / name).files()
    state = fresh()
    ost.load(state, (bucket / name).url)
    assert_same_state(whole_state(**state), whole_state(**trained()))


def test_the_program_and_the_module_stage_nothing_on_a_disk(bucket, tmp_path):
    source, variables = uploaded(bucket, ZERO), os.environ | {"TMPDIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    no_files = ["sh", "-c", 'ulimit -f 0 && exec "$@"', "sh"]
    for name, program in [("a.safetensors", [TOOL]), ("b.safetensors", [sys.executable, "-m", "optstate"])]:
        words = [*no_files, *program, "convert", source.url, (bucket / name).url]
        assert subprocess.run(words, cwd=tmp_path, env=variables, capture_output=True).returncode == 0
    assert not list(tmp_path.iterdir())
    assert len(read_safetensors(bucket.download(tmp_path) / "a.safetensors")) > 10
    assert (tmp_path / "a.safetensors").read_bytes() == (tmp_path / "b.safetensors").read_bytes()


def test_a_long_transfer_shows_progress(bucket, relay, tmp_path):
    ost.save({"weight": torch.zeros(20_000_000)}, tmp_path / "native")
    relay.delay = 0.4
    ours, theirs = pty.openpty()
    words = [TOOL, "convert", tmp_path / "native", (bucket / "out.pt").url, "--memory", "20MiB"]
    assert subprocess.run(words, stderr=theirs, stdout=subprocess.DEVNULL).returncode == 0
    assert b"%" in os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
