"""convert --job: processes that share one conversion."""

import os
import random
import resource
import shutil
import subprocess
import sys
import time

import pytest
import torch

import optstate.torch as ost
from support.cli import TOOL, optstate
from support.commands import run
from support.paths import case_path
from support.shared_jobs import CONVERSIONS, ZERO, contents, part
from support.training import trained

LAUNCHERS = ("RANK", "WORLD_SIZE", "OMPI_", "PMI_", "SLURM_")
UNLAUNCHED = {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHERS)}
COUNT_READS = "import subprocess, sys; subprocess.run(sys.argv[1:], check=True); print(open('/proc/self/io').read())"


def start(*words):
    return subprocess.Popen([TOOL, "convert", *map(str, words)], stdout=subprocess.DEVNULL)


def visible(folder):
    return [name for name in os.listdir(folder) if not name.startswith(".")]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """ZeRO's flat partitions, each one zip entry that every part reads some of."""
    folder, model = (
        tmp_path_factory.mktemp("large"),
        torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(24))),
    )
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(512)).sum().backward()
    optimizer.step()
    ost.save({"model": model, "optimizer": optimizer}, folder / "native")
    optstate("convert", folder / "native", folder / "zero", "--to", "deepspeed", "--dp", 2, "--stage", 2)
    yield folder / "zero"
    shutil.rmtree(folder)


@pytest.mark.parametrize(("case", "name", "flags"), CONVERSIONS)
def test_the_parts_make_what_one_process_does(tmp_path, case, name, flags):
    optstate("convert", case_path(case), tmp_path / "alone" / name, *flags)
    shared = tmp_path / "shared"
    for number in 2, 0:
        said = optstate("convert", case_path(case), shared / name, *flags, *part(number, 3)).stdout
        assert "appears once" in said and visible(shared) == []
    optstate("convert", case_path(case), shared / name, *flags, *part(1, 3))
    for force in True, False:
        optstate("diff", tmp_path / "alone" / name, shared / name)
        assert sorted(os.listdir(shared)) == sorted(os.listdir(tmp_path / "alone"))
        assert contents(shared) == contents(tmp_path / "alone") or (name, flags) == ("out", [])
        at_once = [
            start(case_path(case), shared / name, *flags, "--force", *part(each, 4)) for each in range(4 * force)
        ]
        assert [process.wait() for process in at_once] == [0] * 4 * force


@pytest.mark.parametrize("flags", [[], ["--to", "dcp"], ["--to", "deepspeed", "--dp", 8]], ids=str)
def test_together_they_read_the_source_once_in_equal_shares(large, tmp_path, flags):
    def bytes_read(*words):
        said = run(sys.executable, "-I", "-S", "-c", COUNT_READS, TOOL, *words)
        return int(said.partition("rchar:")[2].split()[0])

    idle = bytes_read("--version")
    reads = [bytes_read("convert", large, tmp_path / "out", *flags, *part(each, 4)) - idle for each in range(4)]
    size = sum(file.stat().st_size for file in large.rglob("*") if file.is_file())
    assert 0.7 * size < sum(reads) <= 1.1 * size
    assert max(reads) < 2 * min(reads)
    optstate("diff", large, tmp_path / "out")


def test_damage_is_found_in_an_entry_that_no_part_read_whole(large, tmp_path):
    source = shutil.copytree(large, tmp_path / "source")
    with next(source.rglob("*rank_1*optim_states.pt")).open("r+b") as file:
        file.seek(-3_000_000, os.SEEK_END)
        file.write(b"rot")
    for number in range(4):
        done = optstate("convert", source, tmp_path / "out", *part(number, 4), status=2 * (number == 3))
    assert "CRC" in done.stderr and visible(tmp_path) == ["source"]


@pytest.mark.parametrize("flags", [[], ["--to", "deepspeed", "--dp", 4]], ids=str)
def test_a_part_that_died_is_run_again_alone(large, tmp_path, flags):
    """Over an old checkpoint, whose files have the names and the sizes of the new one's."""
    out, chance, kills = tmp_path / "out", random.Random(0), 0
    old, new = ["--set", "optimizer/param_groups/*/lr=0.5"], ["--set", "optimizer/param_groups/*/lr=0.25"]
    optstate("convert", large, out, *flags, *old)
    (out / "notes").write_text("mine")
    for _ in range(12):
        words = [large, out, *flags, *new, "--force"]
        began = time.monotonic()
        optstate("convert", *words, *part(1, 2))
        seconds, process = time.monotonic() - began, start(*words, *part(0, 2))
        time.sleep(chance.uniform(0.2, 1.3) * seconds)
        process.kill()
        optstate("verify", out)
        if process.wait() and any(tmp_path.glob(".*parts/1-*")):
            kills += 1
            optstate("convert", *words, *part(0, 2))
        optstate("diff", large, out, *new)
        assert ost.read(out)["optimizer"]["param_groups"][0]["lr"] == float(new[1].partition("=")[2])
        assert (out / "notes").read_text() == "mine"
        for leftover in tmp_path.glob(".*"):
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        old, new = new, old
    assert kills


@pytest.mark.parametrize("flags", [[], ["--to", "deepspeed", "--dp", 4]], ids=str)
def test_the_last_part_writes_again_what_has_gone(tmp_path, flags):
    words = ["convert", case_path(ZERO), tmp_path / "out", *flags]
    optstate(*words, *part(0, 2))
    optstate(*words, *part(0, 2))
    for file in tmp_path.glob(".*/**/*"):
        if file.suffix in (".pt", ".safetensors"):
            file.unlink()
    optstate(*words, *part(1, 2))
    optstate("diff", case_path(ZERO), tmp_path / "out")


def test_a_full_disk_fails_only_its_part(large, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    words = ["convert", large, tmp_path / "out", "--to", "dcp"]
    optstate(*words, *part(0, 2), status=2, preexec_fn=limit)
    optstate(*words, *part(1, 2))
    optstate(*words, *part(0, 2))
    optstate("diff", large, tmp_path / "out")
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("change", ["--dtype=fp16", "--set=optimizer/param_groups/0/lr=0.5", "--part=1/3", "source"])
def test_parts_that_disagree_are_refused(tmp_path, change):
    ost.save(trained(), tmp_path / "in")
    words = ["convert", tmp_path / "in", tmp_path / "out"]
    optstate(*words, *part(0, 2))
    if change == "source":
        ost.save(trained(steps=3), tmp_path / "in")
    refusal = optstate(*words, *part(1, 2), *[change][: change != "source"], status=2).stderr
    assert "was begun with another source, other options or another number of parts" in refusal
    assert visible(tmp_path) == ["in"]


@pytest.mark.parametrize(
    "names",
    [
        ("RANK", "WORLD_SIZE"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
        ("SLURM_PROCID", "SLURM_NTASKS"),
    ],
)
def test_the_part_is_the_launchers_rank(tmp_path, names):
    allocation = {"SLURM_PROCID": "0", "SLURM_NTASKS": "1"}
    for rank in "10":
        assert not (tmp_path / "out").exists()
        variables = UNLAUNCHED | allocation | dict(zip(names, (rank, "2"), strict=True))
        optstate("convert", case_path(ZERO), tmp_path / "out", "--job", "7", env=variables)
    optstate("diff", case_path(ZERO), tmp_path / "out")


def test_under_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--no-python"]
    run(*torchrun, "--nproc-per-node=3", TOOL, "convert", case_path(ZERO), tmp_path / "out", "--job", "a")
    optstate("diff", case_path(ZERO), tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "flags", "words"),
    [
        ("out", ["--job", "a"], "--job needs --part"),
        ("out", ["--part", "0/2"], "--part needs --job"),
        *(("out", ["--job", "a", "--part", text], "from 0/8 to 7/8") for text in ["2/2", "-1/2", "1", "0/2x", "0/0"]),
        ("out", part(0, 2, "../a"), "--job takes up to 64 letters"),
        ("out", [*part(0, 2), "--dry-run"], "leave out --job"),
        ("out.safetensors", part(0, 2), "is one file"),
    ],
)
def test_mistakes_are_named(tmp_path, name, flags, words):
    assert words in optstate("convert", case_path(ZERO), tmp_path / name, *flags, status=2, env=UNLAUNCHED).stderr
    assert os.listdir(tmp_path) == []
