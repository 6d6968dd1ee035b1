"""Which local steps belong to a run, and which stay. One process is one host."""

import shutil

import pytest
import torch

import optstate
import optstate.torch as ost
from support.cli import optstate as tool
from support.runs import statuses, steps_in
from support.tiers import flip, go_through, local_steps, manager_on, resume, state_at
from support.training import assert_same_state, fresh, train, trained, whole_state


def run_to(folder, last, host="a", **options):
    manager = manager_on(folder, [host], **options)
    go_through(manager, range(resume(manager)[0] + 1, last + 1))
    return manager


def resumed(folder, host="a", **options):
    return resume(manager_on(folder, [host], **options))


@pytest.mark.parametrize("snapshot", ["eager", "lazy"])
def test_each_tier_has_its_steps(tmp_path, snapshot):
    manager = run_to(tmp_path, 15, snapshot=snapshot)
    assert steps_in(tmp_path / "run") == [6, 12]
    assert local_steps(tmp_path / "a") == [12, 14]
    assert resume(manager) == (14, 14, [])
    assert set(manager.report.sources) == {"local"}
    assert manager.latest().parent == tmp_path / "a"
    tool("diff", manager.path(12), min((tmp_path / "a").glob("step-*")))


def test_a_save_goes_to_both_and_the_local_one_is_taken(tmp_path):
    manager = manager_on(tmp_path, ["a"])
    assert manager.save(state_at(3), 3).result() == manager.path(3)
    assert manager.step(state_at(4), 4).result().parent == tmp_path / "a"
    assert resume(manager, step=3) == (3, 3, [])
    assert set(manager.report.sources) == {"local"}
    with pytest.raises(optstate.ArgumentError, match=r"no finished step 5.* Its hosts have \[3, 4\]"):
        resume(manager, step=5)


def test_without_the_host_the_run_resumes_from_its_folder(tmp_path):
    run_to(tmp_path, 10)
    manager = manager_on(tmp_path, ["fresh"])
    step, _, (warning,) = resume(manager)
    assert step == 6 and "had saved step 10 to its hosts' own disks, but none of these hosts has it" in warning
    assert set(manager.report.sources) == {"dir"}
    step, _, (warning,) = resume(ost.CheckpointManager(tmp_path / "run", sigterm=False, rng=False))
    assert step == 6 and "this manager has no `local`" in warning


def test_a_run_with_only_local_steps_never_starts_afresh_by_mistake(tmp_path):
    run_to(tmp_path, 4)
    assert resumed(tmp_path) == (4, 4, [])
    with pytest.raises(optstate.CorruptError, match=r"remove local-save\.json from it to start afresh"):
        resumed(tmp_path, "not mounted")
    with pytest.raises(optstate.ArgumentError, match="has reached step 4, and this job has loaded nothing"):
        go_through(manager_on(tmp_path, ["a"]), [2])
    (tmp_path / "run/local-save.json").unlink()
    assert resumed(tmp_path) == (0, None, [])


@pytest.mark.parametrize("is_same_path", [False, True])
def test_another_runs_steps_are_not_used(tmp_path, is_same_path):
    run_to(tmp_path, 10)
    if is_same_path:
        shutil.rmtree(tmp_path / "run")
    other = {} if is_same_path else {"dir": tmp_path / "other"}
    assert resumed(tmp_path, **other) == (0, None, [])
    go_through(manager_on(tmp_path, ["a"], **other), [2, 4], shift=100)
    assert resumed(tmp_path, **other) == (4, 104, [])
    assert local_steps(tmp_path / "a") == ([2, 4] if is_same_path else [2, 4, 8, 10])


def test_a_folder_that_serves_many_runs_stays_bounded(tmp_path):
    (tmp_path / "a/step-mine").mkdir(parents=True)
    for number in range(5):
        run_to(tmp_path, 8, dir=tmp_path / f"run{number}")
    assert len(list((tmp_path / "a").glob("step-0*"))) == 4
    assert (tmp_path / "a/step-mine").exists()


def test_a_run_that_was_moved_keeps_its_steps_and_a_copy_gets_no_later_ones(tmp_path):
    manager = run_to(tmp_path, 8)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    go_through(manager, [10])
    assert resumed(tmp_path, dir=tmp_path / "copy") == (8, 8, [])
    assert resumed(tmp_path, dir=(tmp_path / "run").rename(tmp_path / "moved")) == (10, 10, [])


@pytest.mark.parametrize("how", ["local", "durable", "without the tier"])
def test_a_rollback_elsewhere_abandons_a_hosts_steps(tmp_path, how):
    run_to(tmp_path, 16)
    manager = manager_on(tmp_path, ["b"])
    if how == "without the tier":
        manager = ost.CheckpointManager(tmp_path / "run", sigterm=False, rng=False)
    resume(manager, step=6)
    (manager.step if how == "local" else manager.save)(state_at(108), 8).result()
    assert resumed(tmp_path)[:2] == ((6, 6) if how == "local" else (8, 108))
    assert statuses(tmp_path / "run")[12] == "abandoned"


def test_a_step_that_was_out_of_reach_is_not_used_once_the_run_has_gone_on(tmp_path):
    run_to(tmp_path, 10)
    manager = manager_on(tmp_path, ["b"])
    assert resume(manager)[0] == 6
    go_through(manager, [8], shift=100)
    for step in (tmp_path / "a").glob("step-*"):
        step.rename(tmp_path / "b" / step.name)
    assert resumed(tmp_path, "b") == (8, 108, [])


def test_a_save_that_was_never_committed_is_not_used(tmp_path, monkeypatch):
    manager = run_to(tmp_path, 6, local_every=None)
    manager._local_every = 2
    monkeypatch.setattr(optstate._native, "job_commit_local_save", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        manager.step(state_at(10), 10).result()
    monkeypatch.undo()
    assert list((tmp_path / "a").glob("step-00000010-*/optstate.manifest"))
    manager = manager_on(tmp_path, ["b"])
    resume(manager)
    go_through(manager, [8], shift=100)
    assert resumed(tmp_path)[:2] == (6, 6)


@pytest.mark.parametrize(("first", "second"), [(10, 10), (10, 12), (12, 10)])
def test_a_second_job_is_refused(tmp_path, first, second):
    run_to(tmp_path, 8)
    one, two = manager_on(tmp_path, ["a"]), manager_on(tmp_path, ["a"])
    resume(one), resume(two)
    go_through(one, [first])
    with pytest.raises(optstate.ArgumentError, match="another job has saved"):
        go_through(two, [second], shift=100)
    assert resumed(tmp_path) == (first, first, [])


def test_damaged_and_diverged_steps_are_passed_over(tmp_path):
    manager = run_to(tmp_path, 8)
    diverged = torch.nn.Linear(2, 2)
    torch.nn.init.constant_(diverged.weight, float("nan"))
    manager.step(state_at(10) | {"model": diverged}, 10).result()
    flip(next((tmp_path / "a").glob("step-00000008-*/*.safetensors")), 10_000)
    step, _, warnings = resumed(tmp_path)
    assert step == 6 and len(warnings) == 2
    assert "local step 10 cannot be used" in warnings[0] and "NaN" in warnings[0]
    assert "local step 8 cannot be used" in warnings[1] and "checksum" in warnings[1]


def test_a_higher_step_of_the_folder_comes_first_unless_it_is_damaged(tmp_path):
    run_to(tmp_path, 12)
    shutil.rmtree(max((tmp_path / "a").glob("step-*")))
    assert resumed(tmp_path) == (12, 12, [])
    flip(next((tmp_path / "run/step-00000012").glob("*.safetensors")), 10_000)
    assert resumed(tmp_path)[:2] == (10, 10)


def test_a_local_folder_that_cannot_be_written_never_costs_the_durable_save(tmp_path):
    (tmp_path / "a").write_text("a file in its place")
    manager = manager_on(tmp_path, ["a"])
    with pytest.warns(optstate.CheckpointWarning, match="was not saved to the hosts' own disks"):
        assert manager.step(state_at(2), 2).result() is None
    with pytest.warns(optstate.CheckpointWarning, match="step 6 was not saved to the hosts' own disks"):
        assert manager.step(state_at(6), 6).result() == manager.path(6)
    assert resume(manager) == (6, 6, [])


@pytest.mark.parametrize("snapshot", ["eager", "lazy"])
def test_state_on_an_ssd_and_tables_reach_both_tiers_as_they_were(tmp_path, snapshot):
    options, ids = {"offload": "nvme", "offload_dir": tmp_path}, torch.arange(500)
    state = trained(ost.AdamW, **options) | {"table": ost.KVEmbedding(8, seed=1)}
    state["table"](ids).sum().backward()
    expected, rows = whole_state(**state), state["table"](ids).detach().clone()
    pending = manager_on(tmp_path, ["a"], snapshot=snapshot).save(state, 1)
    train(state["model"], state["optimizer"])
    state["table"](ids).sum().backward()
    pending.result()
    for host in "a", "fresh":
        again = fresh(ost.AdamW, **options) | {"table": ost.KVEmbedding(8, seed=2)}
        assert manager_on(tmp_path, [host]).resume(again) == 1
        assert_same_state(whole_state(**again), expected)
        assert torch.equal(again["table"](ids), rows)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"local_every": 5}, "needs `local`"), ({"local": "run"}, "are both"), ({"local": "~/fast"}, "expanduser")],
)
def test_mistaken_settings_are_refused(tmp_path, monkeypatch, options, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(optstate.ArgumentError, match=words):
        ost.CheckpointManager("run", **options)
