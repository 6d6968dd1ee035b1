"""Kills, and jobs that race."""

import multiprocessing
import os
import random
import signal
import sys
import threading

import pytest
import torch

import optstate
import optstate.torch as ost
from support.buckets import command, job, on_ranks
from support.relay import LOSE, RESET
from support.runs import manage, marked, resumed

JOBS = 8


def state_of(mark, elements=1000):
    return {"mark": mark, "a": torch.full([elements], float(mark)), "b": torch.full([50], float(mark))}


def mark_at(url, elements=1000):
    state = state_of(-1, elements)
    ost.load(state, str(url))
    assert (state["a"] == state["mark"]).all() and (state["b"] == state["mark"]).all()
    return state["mark"]


def save(mark, url, elements=1000):
    try:
        ost.save(state_of(mark, elements), url)
    except optstate.StorageError as error:
        sys.exit(3 if "another job saved there" in str(error) else 4)


def convert(*words):
    sys.exit(command("convert", *words))


def run_and_kill(relay, process, number, fate, seconds=0):
    """Kills it at that request, which the server then gets or not. Whether it got that far."""

    def kill(request):
        if request.number == number:
            threading.Timer(seconds, process.kill).start() if seconds else process.kill()
            return fate

    relay.reset(kill)
    process.start()
    process.join()
    relay.reset()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def test_100_kills_during_an_overwrite_lose_nothing(bucket, relay):
    elements, chance = 3_300_000, random.Random(1)
    for _ in range(2):
        relay.reset()
        save(0, bucket.url, elements)
    requests, before, kills, commits = len(relay.requests), 0, 0, 0
    for mark in range(1, 1000):
        fate, seconds = chance.choice([(RESET, 0), (LOSE, 0), (None, chance.uniform(0.001, 0.02))])
        is_killed = run_and_kill(relay, job(save, mark, bucket.url, elements), mark % requests, fate, seconds)
        found = mark_at(bucket, elements)
        assert found in ((before, mark) if is_killed else (mark,))
        before, kills, commits = found, kills + is_killed, commits + (is_killed and found == mark)
        if kills == 100:
            break
    assert kills == 100 and 0 < commits < kills


def test_a_kill_at_any_request_of_a_conversion_leaves_the_old_or_the_new(bucket, relay, tmp_path):
    for mark in 1, 2:
        ost.save(state_of(mark), tmp_path / str(mark))
    assert command("convert", tmp_path / "1", tmp_path / "old", "--to", "dcp") == 0
    killed = []
    for number in range(100):
        out = (bucket / str(number) / "out").upload(tmp_path / "old")
        words = [tmp_path / "2", out.url, "--to", "dcp", "--force"]
        if not run_and_kill(relay, job(convert, *words), number, LOSE):
            break
        killed.append((mark_at(out), words))
    marks = [mark for mark, _ in killed]
    assert marks == sorted(marks) and set(marks) == {1, 2}

    # Each waits until the claim has expired.
    again = [job(convert, *words) for _, words in killed]
    for process in again:
        process.start()
    for number, process in enumerate(again):
        process.join()
        assert process.exitcode == 0 and mark_at(bucket / str(number) / "out") == 2
        assert sorted((bucket / str(number)).files()) == ["out/.metadata", "out/__0_0.distcp"]


def test_a_killed_first_conversion_is_not_taken_for_whole(bucket, relay, tmp_path, capfd):
    ost.save({"model": {"weight": torch.ones(3)}}, tmp_path / "in")
    process = job(convert, tmp_path / "in", bucket.url, "--to", "hf")
    relay.reset(lambda each: each.path.endswith(".safetensors") and (process.kill() or LOSE))
    process.start()
    process.join()
    relay.reset()
    assert "model.safetensors" in bucket.files()
    assert command("verify", bucket) != 0
    assert "still running, or was killed" in "".join(capfd.readouterr())


def test_a_killed_first_conversion_to_native_is_run_again(bucket, relay, tmp_path):
    ost.save(state_of(1), tmp_path / "in")
    process = job(convert, tmp_path / "in", bucket.url)
    relay.reset(lambda each: each.path.endswith(".part") and (process.kill() or LOSE))
    process.start()
    process.join()
    relay.reset()
    assert command("verify", bucket) != 0
    assert command("convert", tmp_path / "in", bucket, "--force") == 0
    assert mark_at(bucket) == 1


def race(relay, processes, is_decisive):
    """Holds each job's decisive request until all have come to theirs. Returns the exit codes."""
    together = threading.Barrier(len(processes), action=lambda: setattr(relay, "rule", lambda _: None))
    relay.reset(lambda request: together.wait(120) and None if is_decisive(request) else None)
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert not together.broken
    return [process.exitcode for process in processes]


def puts(name):
    return lambda request: request.method == "PUT" and request.path.endswith(name)


@pytest.mark.parametrize("overwrites", [False, True])
def test_of_8_jobs_that_commit_at_once_one_wins(bucket, relay, overwrites):
    if overwrites:
        save(99, bucket.url)
    codes = race(relay, [job(save, mark, bucket.url) for mark in range(JOBS)], puts("optstate.manifest"))
    assert sorted(codes) == [0] + [3] * (JOBS - 1)
    assert mark_at(bucket) == codes.index(0)
    assert len(bucket.files()) == 2


@pytest.mark.parametrize("name", ["dcp", "out.pt"])
def test_of_8_conversions_to_one_place_one_wins(bucket, relay, tmp_path, name):
    for mark in range(JOBS):
        ost.save(state_of(mark), tmp_path / str(mark))
    flags = [] if "." in name else ["--to", name]
    jobs = [job(convert, tmp_path / str(mark), (bucket / name).url, *flags) for mark in range(JOBS)]
    codes = race(relay, jobs, puts(".optstate-conversion"))
    assert sorted(codes) == [0] + [2] * (JOBS - 1)
    assert mark_at(bucket / name) == codes.index(0)


def go_on(url, mark):
    manager = manage(url)
    step = manager.resume(marked())
    try:
        manager.save(marked(mark), step + 1 + mark).result()
    except optstate.ArgumentError as error:
        sys.exit(3 if "another job" in str(error) else 4)


def test_of_8_jobs_that_continue_one_run_one_wins(bucket, relay):
    manage(bucket.url).save(marked(), 1).result()
    codes = race(relay, [job(go_on, bucket.url, mark) for mark in range(JOBS)], puts(".turn"))
    assert sorted(codes) == [0] + [3] * (JOBS - 1)
    assert resumed(bucket.url) == (2 + codes.index(0), codes.index(0))


def test_a_reader_never_mixes_two_saves(bucket):
    for name in "native", "one.safetensors":
        url = (bucket / name).url
        for mark in 1, 2:
            ost.save(state_of(mark, 500_000), (bucket / f"source{mark}").url)
        assert command("convert", bucket / "source1", url) == 0
        with optstate.open(url) as checkpoint:
            assert command("convert", bucket / "source2", url, "--force") == 0
            with pytest.raises(optstate.StorageError, match=r"replaced|changed"):
                checkpoint["a"][:]


def die_on_rank_1(url):
    state = state_of(2) | {"own": ost.PerRank(torch.ones(5))}
    if torch.distributed.get_rank() == 1:
        from optstate._buckets import store

        store.write = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(optstate.Error):
        ost.async_save(state, url, timeout=3).result()


def test_a_dead_rank_fails_the_save_and_keeps_the_old_one(bucket):
    save(1, bucket.url)
    on_ranks(2, die_on_rank_1, bucket.url, may_die=[1], collective_timeout=5)
    assert mark_at(bucket) == 1


def use_in_child(url, answers):
    try:
        optstate.open(url)
    except optstate.StorageError as error:
        answers.put(str(error))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_after_the_first_use_raises(bucket):
    save(1, bucket.url)
    context = multiprocessing.get_context("fork")
    answers = context.Queue()
    child = context.Process(target=use_in_child, args=(bucket.url, answers))
    child.start()
    assert "was forked" in answers.get(timeout=30)
    child.join(30)
    assert child.exitcode == 0
