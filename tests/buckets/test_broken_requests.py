"""The Nth request fails, or its answer is lost, for every N."""

import itertools

import pytest
import torch

import optstate
import optstate.torch as ost
from support.buckets import command
from support.relay import CUT, LOSE, RESET, Answer
from support.runs import manage, marked, resumed

PASSING = {
    "throttled": Answer(503, "SlowDown"),
    "reset": RESET,
    "lost": LOSE,
    "cut": CUT,
    "expired": Answer(400, "ExpiredToken"),
}
DENIED = Answer(403, "AccessDenied")


def state_of(mark):
    """Large enough to be sent in parts."""
    return {"mark": mark, "weight": torch.full([3_300_000], float(mark))}


def mark_at(url):
    state = state_of(-1)
    ost.load(state, str(url))
    assert torch.equal(state["weight"], state_of(state["mark"])["weight"])
    return state["mark"]


def each_request(relay, work, fate, is_for_good=False):
    """Runs `work(n)` with request n broken, until it makes no more than n. Yields n, and the error or None."""
    for number in itertools.count():
        relay.reset(lambda each, n=number: fate if each.number == n or (is_for_good and each.number > n) else None)
        try:
            work(number)
            error = None
        except optstate.Error as caught:
            error = caught
        made = len(relay.requests)
        relay.reset()
        yield number, error
        if made <= number:
            assert number > 0 and error is None
            return


def convert(*words):
    if command("convert", *words) != 0:
        raise optstate.Error("the conversion failed")


@pytest.mark.parametrize("fate", PASSING.values(), ids=PASSING)
def test_a_save_and_a_load_go_on(bucket, relay, fate):
    ost.save(state_of(0), bucket.url)
    for number, error in each_request(relay, lambda number: ost.save(state_of(number + 1), bucket.url), fate):
        assert error is None, number
        assert mark_at(bucket) == number + 1
        assert len(bucket.files()) == 2, number
        # An upload whose start got no answer has no parts, and only the store knows of it.
        assert len(bucket.unfinished_uploads()) <= (fate in (LOSE, CUT)), number
    assert {error for _, error in each_request(relay, lambda _: mark_at(bucket), fate)} == {None}


@pytest.mark.parametrize("is_for_good", [False, True], ids=["once", "for-good"])
@pytest.mark.parametrize("fate", [DENIED, LOSE], ids=["denied", "lost"])
def test_a_save_that_fails_leaves_one_whole_checkpoint(bucket, relay, monkeypatch, fate, is_for_good):
    monkeypatch.setenv("OPTSTATE_RETRIES", "0")
    ost.save(state_of(0), bucket.url)
    before, failures = 0, 0
    for number, error in each_request(relay, lambda n: ost.save(state_of(n + 1), bucket.url), fate, is_for_good):
        found = mark_at(bucket)
        assert found in ((before, number + 1) if error else (number + 1,)), number
        assert is_for_good or bucket.unfinished_uploads() == [], number
        before, failures = found, failures + (error is not None)
    assert failures > 5


@pytest.mark.parametrize("fate", [LOSE, DENIED], ids=["lost", "denied"])
@pytest.mark.parametrize("name", ["dcp", "out.pt"])
def test_a_conversion_leaves_the_old_result_or_the_new(bucket, relay, tmp_path, fate, name):
    flags = [] if "." in name else ["--to", name]
    for mark in 1, 2:
        ost.save(marked(mark, mark), tmp_path / str(mark))
    convert(tmp_path / "1", tmp_path / name, *flags)
    for number in range(60):
        (bucket / str(number) / name).upload(tmp_path / name)

    def overwrite(number):
        convert(tmp_path / "2", bucket / str(number) / name, *flags, "--force")

    for number, error in each_request(relay, overwrite, fate):
        state = marked(None)
        ost.load(state, (bucket / str(number) / name).url)
        assert (state["model"].weight == state["mark"]).all()
        assert error is None or fate is DENIED, number
        assert error or state["mark"] == 2
        assert fate is DENIED or not any("optstate" in file for file in (bucket / str(number)).files())


@pytest.mark.parametrize("fate", [LOSE, DENIED], ids=["lost", "denied"])
def test_a_run_goes_on_from_its_last_committed_step(bucket, relay, fate, recwarn):
    manager = manage(bucket.url, keep=1)
    manager.save(marked(1), 1).result()
    before = 1
    for number, error in each_request(relay, lambda n: manager.save(marked(n + 2), n + 2).result(), fate):
        step, mark = resumed(bucket.url)
        assert error is None or fate is DENIED, number
        assert step == mark and step in ((before, number + 2) if error else (number + 2,)), number
        before = step
    assert {name.partition("/")[0] for name in bucket.files()} == {".optstate-run.turn", manager.path(step).name}


@pytest.mark.parametrize("is_for_good", [False, True], ids=["once", "for-good"])
def test_a_refusal_is_never_taken_for_no_checkpoint_or_an_older_one(bucket, relay, is_for_good):
    manager = manage(bucket.url)
    for step in 1, 2:
        manager.save(marked(step), step).result()

    def resume(_):
        assert resumed(bucket.url) == (2, 2)

    errors = [error for _, error in each_request(relay, resume, DENIED, is_for_good) if error]
    assert errors
    assert all(isinstance(error, optstate.StorageError) and "403" in str(error) for error in errors), errors


def test_retries_are_bounded(bucket, relay, monkeypatch):
    monkeypatch.setenv("OPTSTATE_RETRIES", "2")
    relay.reset(lambda _: PASSING["throttled"])
    with pytest.raises(optstate.StorageError, match=r"503 SlowDown; .* try again later"):
        optstate.open(bucket.url)
    assert 3 <= len(relay.requests) <= 12
