"""Jobs of 2 ranks on each of several hosts, which lose hosts, disks and their network."""

import contextlib
import shutil
from pathlib import Path

import pytest

from support.cluster import Cluster
from support.commands import run
from support.runs import steps_in
from support.tiers import local_steps

JOB = Path(__file__).with_name("job.py")
TIMEOUT = 24  # the job's


@pytest.fixture
def cluster(tmp_path):
    with contextlib.closing(Cluster(tmp_path)) as cluster:
        yield cluster


def wipe(host):
    for entry in host.disk.iterdir():
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def shards_of(step, host):
    return {shard.name for shard in host.disk.glob(f"step-{step:08}-*/*.safetensors")}


def assert_resumed(job, step, digests, places, act="resume"):
    notes = job.notes_on(act)
    assert {(note["step"], note["digest"]) for note in notes} == {(step, digests[str(step)])}
    assert {place for note in notes for place in note["sources"]} == places
    return notes


def test_a_job_outlives_a_host_a_partition_and_both_copies(cluster, tmp_path):
    a, b, c, new = (cluster.new_host() for _ in range(4))
    job = cluster.start([a, b, c], JOB, tmp_path, "save_plainly", "train_to:6", "stall_in_copy")
    (plain,), digests = set(job.notes_on("save_plainly")), job.notes_on("train_to:6")[0]
    job.notes_on("copying")
    b.kill_all()
    wipe(b)
    job.kill()
    assert local_steps(a.disk) == [5, 6, 7] and steps_in(tmp_path / "run") == [4]

    shards = list((tmp_path / "run").glob("*/*.safetensors"))
    for shard in shards:  # so that not a byte of them can be read
        shard.rename(shard.with_suffix(".away"))
    job = cluster.start([c, a], JOB, tmp_path, "resume", "load_plainly")
    assert not any(note["warnings"] for note in assert_resumed(job, 6, digests, {"local", "peer"}))
    assert job.notes_on("load_plainly") == [[plain] * 2] * 4
    job.kill()

    job = cluster.start([new, a, c], JOB, tmp_path, "resume", "train_to:7", "stall_in_copy")
    assert list(assert_resumed(job, 6, digests, {"local", "peer"})[0]["sources"]) == ["peer"]
    digests |= job.notes_on("train_to:7")[0]
    job.notes_on("copying")
    c.connect(False)
    job.tell("harmed")
    assert all(note["error"] and note["seconds"] < TIMEOUT for note in job.notes_on("stall_in_copy", 60))
    job.kill()
    c.connect(True)

    for shard in shards:
        shard.with_suffix(".away").rename(shard)
    job = cluster.start([a, c], JOB, tmp_path, "resume", "wait_for:wiped", "resume:")
    assert_resumed(job, 7, digests, {"local", "peer"})
    wipe(c)
    job.tell("wiped")
    notes = assert_resumed(job, 4, digests, {"dir"}, "resume:")
    kept, gone = shards_of(7, a), shards_of(7, new) - shards_of(7, a)
    cause = f"no host has {len(gone)} of its {len(kept | gone)} shards"
    assert f"the local step 7 cannot be used and is passed over: {cause}" in notes[0]["warnings"][0]


def test_a_disk_that_is_really_full_costs_only_the_local_steps(cluster, tmp_path):
    a, b = cluster.new_host(), cluster.new_host()
    run(*b.inside, "mount", "-t", "tmpfs", "-o", "size=5m", "small", cluster.local)
    job = cluster.start([a, b], JOB, tmp_path, "train_to:5", "resume")
    assert_resumed(job, 4, job.notes_on("train_to:5")[0], {"dir"})
    assert local_steps(a.disk) == [] and run(*b.inside, "ls", cluster.local) == ""
    assert "No space left" in (tmp_path / "job0/log0").read_text()
