"""A run is a line of saves: rollbacks, second jobs, steps out of reach, metrics, health and `optstate ls`."""

import math
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import optstate
import optstate.torch as ost
from support.cli import optstate as tool
from support.paths import ROOT
from support.ranks import run_ranks
from support.runs import KILLS, cut_short, listing, manage, marked, resumed, save_and_die, saved, statuses, steps_in

quietly = pytest.mark.filterwarnings("ignore::optstate.CheckpointWarning")


def as_released(folder, *steps):
    """Empty marks, and no other file of the manager's."""
    for step in steps:
        path = manage(folder).path(step)
        ost.save(marked(step), path)
        (path / f".managed-{path.name}").touch()


@pytest.mark.parametrize("write", [saved, as_released])
@pytest.mark.parametrize("how", ["resume", "load", "load first", "load by a link", "load the manifest"])
def test_a_rollback_is_resumed_and_leaves_the_old_steps(tmp_path, write, how):
    run, state = tmp_path / "run", marked()
    write(run, 10, 20, 50, 60)
    step = run / "step-00000020"
    (tmp_path / "best").symlink_to(step)
    if how == "load first":
        ost.load(state, step)
    manager = manage(run, keep=2)
    if how == "resume":
        assert manager.resume(state, step=20) == 20
    elif how != "load first":
        ost.load(state, {"load": step, "load by a link": tmp_path / "best"}.get(how, step / "optstate.manifest"))
    manager.save(state | {"mark": "again"}, 30).result()
    assert resumed(run) == (30, "again")
    assert tool("latest", run).stdout == f"{run}/step-00000030\n"
    for number in (55, 70):
        manager.save(state, number).result()
    assert statuses(run) == {50: "abandoned", 55: "whole", 60: "abandoned", 70: "whole"}
    cut_short(manager.path(70))
    with pytest.warns(optstate.CheckpointWarning, match="70, which is damaged"):
        assert resumed(run)[0] == 55
    cut_short(manager.path(55))
    with pytest.raises(optstate.CorruptError, match=r"abandoned.*step=N"):
        resumed(run)
    assert resumed(run, step=60) == (60, 60)


def test_only_a_load_into_the_saved_state_is_a_rollback(tmp_path):
    manager, state, teacher = saved(tmp_path, 1, 2, 3), marked(), marked()
    ost.load(teacher, manager.path(1))
    manager.save(state, 4).result()
    assert set(statuses(tmp_path).values()) == {"whole"}
    ost.load({"model": state["model"]}, manager.path(2))
    ost.load(teacher, manager.path(1))
    manager.save(state, 5).result()
    assert statuses(tmp_path) == {1: "whole", 2: "whole", 3: "abandoned", 4: "abandoned", 5: "whole"}


def test_a_step_that_is_asked_for_has_no_fallback(tmp_path):
    cut_short(saved(tmp_path, 0, 1, 2).path(2))
    assert resumed(tmp_path, step=0) == (0, 0)
    with pytest.raises(optstate.CorruptError):
        resumed(tmp_path, step=2)
    with pytest.raises(optstate.ArgumentError, match="no finished step 7; its highest are 2, 1, 0"):
        resumed(tmp_path, step=7)


def test_a_job_that_loaded_nothing_neither_overwrites_nor_prunes(tmp_path):
    first = saved(tmp_path, 10, 20, keep=2)
    for step in (5, 20):
        with pytest.raises(optstate.ArgumentError, match=r"reached step 20.*resume"):
            saved(tmp_path, step)
    first.save(marked(), 30).result()
    saved(tmp_path, 100, 200, keep=1)
    with pytest.raises(optstate.ArgumentError, match="another job has saved step-00000200"):
        first.save(marked(), 40)
    assert steps_in(tmp_path) == [20, 30, 200]


@pytest.mark.parametrize("step", [2, 3, 4])
@pytest.mark.parametrize("look", ["save", "resume", "load"])
def test_a_job_that_another_has_overtaken_is_refused(tmp_path, look, step):
    ours, theirs, state = saved(tmp_path, 1, 2, 3), manage(tmp_path), marked()
    theirs.resume(marked(), step=1)
    if look == "resume":
        ours.resume(state)
    elif look == "load":
        ost.load(state, ours.path(3))
    save_and_die("after the commit", theirs, marked("theirs"), step)
    with pytest.raises(optstate.ArgumentError, match="another job"):
        ours.save(state, 5)
    assert ours.resume(state) == step
    ours.save(state, 5).result()
    assert resumed(tmp_path) == (5, "theirs")


def refuse_and_roll_back(folder):
    manager, state = saved(folder, 1, 2, 3), marked()
    with pytest.raises(optstate.ArgumentError, match="loaded nothing"):
        saved(folder, 3)
    ost.load(state, manager.path(1))
    manager.save(state, 2, metrics={"rank": dist.get_rank()}).result()
    with pytest.raises(optstate.ArgumentError, match="no finished step"):
        resumed(folder, step=9)
    return resumed(folder), resumed(folder, step=3)


def test_all_ranks_get_the_same_answers(tmp_path):
    assert run_ranks(2, refuse_and_roll_back, tmp_path) == [((2, 1), (3, 3))] * 2
    assert listing(tmp_path)[1]["metrics"] == {"rank": 0}


@quietly
@pytest.mark.parametrize("when", KILLS[:2])
def test_a_run_whose_first_saves_never_finished_starts_at_0(tmp_path, when):
    for step in (20, 10):
        save_and_die(when, manage(tmp_path), marked(), step)
    assert statuses(tmp_path) == {10: "unfinished", 20: "unfinished"}
    assert resumed(tmp_path) == (0, None)
    saved(tmp_path, 20)
    assert [path.name for path in tmp_path.iterdir()] == ["step-00000020"]
    assert len(list(tmp_path.glob("*/*.safetensors"))) == 1


def test_a_killed_second_save_of_a_step_leaves_the_first(tmp_path):
    manager = saved(tmp_path, 1, 2, 3)
    manager.resume(marked(), step=1)
    save_and_die("before the commit", manager, marked("killed"), 2, metrics={"loss": 1})
    assert [(row["status"], row["metrics"]) for row in listing(tmp_path)] == [("whole", {})] * 3
    assert len(list(manager.path(2).glob("*.safetensors"))) == 2
    assert manager.resume(marked()) == 3
    manager.save(marked(), 4).result()
    assert len(list(manager.path(2).glob("*.safetensors"))) == 1
    assert resumed(tmp_path, step=2) == (2, 2)


@quietly
def test_a_released_first_save_that_was_killed_starts_at_0(tmp_path):
    save_and_die("before the commit", manage(tmp_path), marked(), 10)
    for file in tmp_path.glob("*/.*"):
        file.unlink()
    (tmp_path / "step-00000010/.managed-step-00000010").touch()
    assert resumed(tmp_path) == (0, None)
    saved(tmp_path, 20)
    assert statuses(tmp_path) == {20: "whole"}


def lose_manifests(run, steps):
    for step in steps:
        (step / "optstate.manifest").unlink()


def purge_files(run, steps):
    for file in run.glob("*/*"):
        file.unlink()


def unmount(run, paths):
    for path in paths:
        path.rename(run.parent.parent / f"moved-{path.name}")
        path.symlink_to(run.parent.parent / "unmounted" / path.name)


@pytest.mark.parametrize("write", [saved, as_released])
@pytest.mark.parametrize(
    "lose",
    [
        lose_manifests,
        purge_files,
        unmount,
        lambda run, steps: unmount(run, steps[-1:]),
        lambda run, steps: unmount(run, [run]),
        lambda run, steps: unmount(run, [run.parent]),
    ],
)
def test_steps_out_of_reach_are_an_error(tmp_path, write, lose):
    run = tmp_path / "disk/run"
    write(run, 10, 20)
    lose(run, sorted(run.iterdir()))
    with pytest.raises(optstate.Error, match=r"restore"):
        resumed(run)
    tool("latest", run, status=2)
    with pytest.raises(optstate.Error):
        saved(run, 10)


def test_what_is_left_of_a_run_shows_that_it_is_not_new(tmp_path):
    lose_manifests(None, [saved(tmp_path / "one", 10).path(10)])
    manager = saved(tmp_path / "two", 10)
    save_and_die("before the commit", manager, marked(), 20)
    shutil.rmtree(manager.path(10))
    for name in ("one", "two"):
        with pytest.raises(optstate.CorruptError):
            resumed(tmp_path / name)


def test_a_dead_link_matters_only_if_it_may_be_the_last_save(tmp_path):
    run = tmp_path / "disk/run"
    manager = saved(run, 1, 2, 5)
    unmount(run, [manager.path(1)])
    assert resumed(run) == (5, 5)
    manager.resume(marked(), step=2)
    manager.save(marked(), 3).result()
    unmount(run, [manager.path(3)])
    with pytest.raises(optstate.StorageError, match="leads nowhere"):
        resumed(run)


def test_exports_are_no_steps(tmp_path):
    manager = saved(tmp_path, 1, 2, keep=1)
    exports = ["step-00000002.safetensors", "step_9.pt", "checkpoint-9", "step-00000008"]
    for name in exports:
        tool("convert", manager.path(2), tmp_path / name, "--include", "model/*")
    with pytest.warns(optstate.CheckpointWarning, match="00000008, which this run's manager did not save"):
        assert manager.resume(marked()) == 2
    manager.save(marked(), 10).result()
    assert statuses(tmp_path) == {10: "whole"}
    assert {path.name for path in tmp_path.iterdir()} == {*exports, "step-00000010"}


@quietly
def test_a_run_goes_on_from_another_trainers_steps(tmp_path):
    for step in (4, 5):
        torch.save({"model": marked()["model"].state_dict(), "mark": step}, tmp_path / f"step_{step}.pt")
    assert statuses(tmp_path) == {4: "whole", 5: "whole"}
    assert resumed(tmp_path, step=4) == (4, 4)
    manager = manage(tmp_path, keep=1)
    assert manager.resume(marked()) == 5
    save_and_die("before the commit", manager, marked(), 6)
    assert manager.resume(marked()) == 5
    manager.save(marked(), 7).result()
    cut_short(manager.path(7))
    assert resumed(tmp_path) == (5, 5)


def test_a_released_manager_may_go_on_after_this_one(tmp_path):
    saved(tmp_path, 1, 2)
    as_released(tmp_path, 3)
    manager = manage(tmp_path, keep=3)
    assert manager.resume(marked()) == 3
    manager.save(marked(), 4).result()
    assert statuses(tmp_path) == {2: "whole", 3: "whole", 4: "whole"}


def test_a_released_run_is_listed_and_rolled_back(tmp_path):
    run = shutil.copytree(ROOT / "tests/released/0.1.0/saves/run/checkpoint", tmp_path / "run")
    assert statuses(run) == {4: "whole", 6: "whole"}
    manager = manage(run, keep=1)
    assert manager.resume({}, step=4, strict=False) == 4
    manager.save(marked(), 5).result()
    assert statuses(run) == {5: "whole", 6: "abandoned"}


def test_a_step_whose_record_is_damaged_is_passed_over_and_kept(tmp_path):
    (saved(tmp_path, 1, 2).path(2) / ".managed-step-00000002").write_text('{"order": 1, "line": [[0]]')
    manager = manage(tmp_path, keep=1)
    with pytest.warns(optstate.CheckpointWarning, match="record"):
        assert manager.resume(marked()) == 1
    manager.save(marked(), 3).result()
    assert statuses(tmp_path) == {2: "damaged", 3: "whole"}
    assert resumed(tmp_path, step=2) == (2, 2)


@pytest.mark.parametrize("options", [{}, {"keep": 2, "keep_every": 2, "keep_best": ("loss", 2)}])
def test_a_save_does_not_read_the_old_steps(tmp_path, options):
    def read_calls():
        return int(Path("/proc/self/io").read_text().split("syscr: ")[1].split()[0])

    manager, state, calls = manage(tmp_path, **options), marked(), []
    for step in range(1, 62):
        before = read_calls()
        manager.save(state, step, metrics={"loss": step}).result()
        calls.append(read_calls() - before)
    assert min(calls[-5::2]) <= max(calls[8:13]) + 2


@pytest.mark.parametrize(("keep_best", "kept"), [(("loss", 2), [2, 4, 7]), (("loss", 1, "max"), [1, 7])])
def test_the_best_steps_stay_across_restarts(tmp_path, keep_best, kept):
    losses = [9, torch.tensor(1.0, requires_grad=True), math.nan, np.float32(2), 2.0, None, 5]
    for step, loss in enumerate(losses, 1):
        with manage(tmp_path, keep=1, keep_best=keep_best, save_every=1) as manager:
            manager.resume(marked())
            manager.step(marked(), step, metrics=None if loss is None else {"loss": loss})
            manager.save(marked(), step)
    assert {row["step"]: row["metrics"] for row in listing(tmp_path)} == {
        step: {"loss": losses[step - 1]} for step in kept
    }


def test_bad_metrics_are_refused_before_anything_is_written(tmp_path):
    for keep_best in ("loss", ("loss", 0), ("loss", 1, "highest"), (2, "loss")):
        with pytest.raises(optstate.ArgumentError, match="keep_best"):
            manage(tmp_path, keep_best=keep_best)
    for metrics in (0.5, {"loss": "0.5"}, {"loss": torch.ones(2)}, {1: 0.5}):
        with pytest.raises(optstate.ArgumentError, match="metrics"):
            manage(tmp_path).save(marked(), 1, metrics=metrics)
    assert not list(tmp_path.iterdir())
    with pytest.warns(optstate.CheckpointWarning, match="'loss', but step 1 has only"):
        manage(tmp_path, keep_best=("loss", 1)).save(marked(), 1, metrics={"val_loss": 1}).result()


def test_a_run_that_has_gone_nan_keeps_and_resumes_its_last_healthy_step(tmp_path):
    manager = saved(tmp_path, 1, 2, keep=2)
    for step in range(3, 7):
        manager.save(marked(step, math.nan), step).result()
    assert {row["step"]: row.get("finite") for row in listing(tmp_path)} == {2: None, 5: False, 6: False}
    with pytest.warns(optstate.CheckpointWarning, match="not finite: model/weight") as caught:
        assert resumed(tmp_path) == (2, 2)
    assert len(caught) == 2
    assert tool("latest", tmp_path).stdout == f"{manager.path(2)}\n"
    shutil.rmtree(manager.path(2))
    with pytest.raises(optstate.CorruptError, match="not finite"):
        resumed(tmp_path)
    assert resumed(tmp_path, step=6) == (6, 6)


def test_ls(tmp_path):
    manager, start = manage(tmp_path), time.time()
    manager.save(marked(), 5, metrics={"loss": 0.25, "\x1b[2J": math.inf}).result()
    [row] = listing(tmp_path)
    assert start <= row.pop("time") <= time.time()
    size = sum(file.stat().st_size for file in manager.path(5).iterdir())
    metrics = {"loss": 0.25, "\x1b[2J": "Infinity"}
    assert row == {"step": 5, "path": str(manager.path(5)), "status": "whole", "bytes": size, "metrics": metrics}
    text = tool("ls", tmp_path).stdout
    assert text.splitlines()[1].split()[:2] == ["5", "whole"]
    assert "loss=0.25" in text
    assert "\x1b" not in text
    assert "does not exist" in tool("ls", tmp_path / "missing", status=2).stderr
    assert "itself a checkpoint" in tool("ls", manager.path(5), status=2).stderr


def test_the_generators_resume_under_another_default_device(tmp_path, monkeypatch):
    """A CPU generator stands for CUDA's, which takes the same kind of state."""
    gpu, state = torch.Generator(), marked()
    for name in ("is_initialized", "is_available"):
        monkeypatch.setattr(torch.cuda, name, lambda: True)
    monkeypatch.setattr(torch.cuda, "get_rng_state", gpu.get_state)
    monkeypatch.setattr(torch.cuda, "set_rng_state", gpu.set_state)
    manager = manage(tmp_path, rng=True)
    with torch.device("meta"):
        manager.save(state, 1).result()
    expected = torch.rand(2).tolist(), torch.rand(2, generator=gpu).tolist()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    with torch.device("meta"):
        manager.resume(state)
    assert (torch.rand(2).tolist(), torch.rand(2, generator=gpu).tolist()) == expected
