"""The manager does not write again what an earlier step holds, and each step still stands alone."""

import random
import shutil

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import optstate
import optstate.torch as ost
from support import tiers
from support.cli import optstate as tool
from support.frozen import CHANGED_BYTES, FROZEN_BYTES, assert_resumes, inodes, lora_state, shared_bytes, train_and_save
from support.ranks import run_ranks
from support.runs import manage, steps_in
from support.training import assert_same_state, whole_state

pytestmark = pytest.mark.filterwarnings("error::optstate.CheckpointWarning")
MOST_OF_FROZEN = 0.8 * FROZEN_BYTES  # compressed too


def new_bytes(run, step):
    earlier = {inode for each in steps_in(run) if each < step for inode in inodes(run / f"step-{each:08}")}
    return sum(size for inode, size in inodes(run / f"step-{step:08}").items() if inode not in earlier)


def largest_file(folder):
    return max(folder.iterdir(), key=lambda file: file.stat().st_size)


@pytest.mark.parametrize("options", [{}, {"compress": True}, {"snapshot": "lazy"}], ids=str)
def test_a_lora_run_takes_the_room_of_what_changed(tmp_path, options):
    run = tmp_path / "run"
    expected = train_and_save(manager := manage(run, keep=None, **options), lora_state(), *range(1, 7))
    assert [step for step in expected if new_bytes(run, step) > 1.1 * CHANGED_BYTES] == [1, 2]
    assert [shared_bytes(run / f"step-{step:08}", run / f"step-{step - 1:08}") for step in range(2, 7)] == [0] * 5
    for step in reversed(expected):
        tool("verify", manager.path(step))
        assert_resumes(manage(run), step, expected)
        shutil.rmtree(manager.path(step))


@pytest.mark.parametrize("keep", [1, 2, 3])
def test_retention_leaves_something_to_reuse(tmp_path, keep):
    manager, state = manage(tmp_path / "run", keep=keep), lora_state()
    for step in range(1, 7):
        held = [file.open() for file in tmp_path.rglob("*.safetensors")]  # so that no inode is given out again
        known = inodes(tmp_path)
        expected = train_and_save(manager, state, step)
        taken = sum(size for inode, size in inodes(tmp_path).items() if inode not in known)
        assert step < 3 or taken <= 1.1 * CHANGED_BYTES
        for file in held:
            file.close()
    assert steps_in(tmp_path / "run") == list(range(7 - keep, 7))
    assert_resumes(manage(tmp_path / "run"), 6, expected)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("at", [0, 70_001, -1])
def test_one_element_that_was_edited_behind_autograds_back_is_saved(tmp_path, compress, at):
    manager, state = manage(tmp_path, keep=None, compress=compress), lora_state()
    train_and_save(manager, state, 1, 2, 3)
    state["model"][2].base.weight.data.view(torch.int32).view(-1)[at] ^= 1
    assert_resumes(manage(tmp_path), 4, train_and_save(manager, state, 4))
    assert_resumes(manage(tmp_path), 7, train_and_save(manager, state, 5, 6, 7))
    assert new_bytes(tmp_path, 7) <= 1.1 * CHANGED_BYTES


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("offset", [20, 300_000, -3])
def test_a_damaged_copy_takes_one_of_the_newest_steps_and_is_not_used_again(tmp_path, compress, offset):
    manager, state = manage(tmp_path, keep=None, compress=compress), lora_state()
    train_and_save(manager, state, 1, 2, 3, 4)
    file = largest_file(tmp_path / "step-00000003")
    tiers.flip(file, offset % file.stat().st_size)
    tool("verify", manager.path(3), status=1)
    tool("verify", manager.path(4))
    expected = train_and_save(manager, state, 5, 6, 7)
    for step in expected:
        tool("verify", manager.path(step))
    assert_resumes(manage(tmp_path), 7, expected)
    assert new_bytes(tmp_path, 7) <= 1.1 * CHANGED_BYTES


def test_the_two_newest_steps_share_no_file_after_a_damaged_one_was_passed_over(tmp_path):
    train_and_save(manage(tmp_path, keep=None), lora_state(), 1, 2, 3, 4)
    tiers.flip(largest_file(tmp_path / "step-00000004"), 300_000)
    manager, state = manage(tmp_path, keep=None), lora_state(seed=1)
    with pytest.warns(optstate.CheckpointWarning, match="step-00000004"):
        assert manager.resume(state) == 3
    for step in 4, 5, 6:
        assert_resumes(manage(tmp_path), step, train_and_save(manager, state, step))
        assert shared_bytes(tmp_path / f"step-{step:08}", tmp_path / f"step-{step - 1:08}") == 0


def test_a_restarted_job_goes_on_reusing(tmp_path):
    train_and_save(manage(tmp_path, keep=None), lora_state(), 1, 2)
    manager, state = manage(tmp_path, keep=None), lora_state(seed=1)
    manager.resume(state)
    assert_resumes(manage(tmp_path), 3, train_and_save(manager, state, 3))
    assert new_bytes(tmp_path, 3) <= 1.1 * CHANGED_BYTES


def test_a_step_that_is_saved_again_leaves_the_others_as_they_were(tmp_path):
    manager, state = manage(tmp_path, keep=None), lora_state()
    train_and_save(manager, state, 1, 2, 3)
    state["model"][0].base.weight.data += 1
    assert_resumes(manage(tmp_path), 3, train_and_save(manager, state, 3, 3))
    for step in 1, 2:
        tool("verify", manager.path(step))
    assert shared_bytes(tmp_path / "step-00000003", tmp_path / "step-00000002") == 0


@pytest.mark.parametrize("form", ["state_dict", "all_require_grad"])
def test_what_stays_is_found_without_requires_grad(tmp_path, form):
    state, manager = lora_state(), manage(tmp_path, keep=None)
    state["model"].requires_grad_(True)
    for step in range(1, 7):
        state["model"](torch.ones(512)).sum().backward()
        state["optimizer"].step()
        manager.save(state if form != "state_dict" else {"weights": dict(state["model"].state_dict())}, step).result()
    assert new_bytes(tmp_path, 6) <= 1.1 * CHANGED_BYTES + 20_000  # the small frozen biases are not worth a file


def test_a_reused_weight_that_is_not_finite_is_noticed(tmp_path):
    manager, state = manage(tmp_path, keep=2), lora_state()
    manager.save(state, 1).result()
    state["model"][0].base.weight.data[0, 0] = torch.nan
    for step in range(2, 7):
        manager.save(state, step).result()
    assert steps_in(tmp_path) == [1, 5, 6]  # the last one that is finite stays


@pytest.mark.filterwarnings("ignore::optstate.CheckpointWarning")
def test_no_history_makes_a_step_share_a_file_with_the_one_that_it_continues(tmp_path):
    dice, state, reused = random.Random(0), lora_state(), 0
    for number in range(6):
        run, step = tmp_path / str(number), 0
        options = {"keep": dice.choice([None, 2, 3]), "keep_every": dice.choice([None, 4])}
        manager = manage(run, **options)
        for _ in range(25):
            if step and dice.random() < 0.3:
                manager = manage(run, **options)
                step = manager.resume(state, step=dice.choice([None, dice.choice(steps_in(run))]))
            before, step = step, step + dice.choice([1, 1, 2])
            manager.save(state, step).result()
            assert not shared_bytes(run / f"step-{step:08}", run / f"step-{before:08}")
            reused += largest_file(run / f"step-{step:08}").stat().st_nlink > 1
    assert reused > 20


def test_reuse_can_be_turned_off(tmp_path):
    train_and_save(manage(tmp_path, keep=None, reuse=False), lora_state(), 1, 2, 3)
    assert new_bytes(tmp_path, 3) > FROZEN_BYTES


def _save_sharded(run):
    state = lora_state(wrap=fully_shard)
    return train_and_save(manage(run, keep=None), state, 1, 2, 3, 4)


def test_each_rank_reuses_its_own_shards(tmp_path):
    expected = run_ranks(2, _save_sharded, tmp_path)[0]
    assert new_bytes(tmp_path, 4) <= 1.1 * CHANGED_BYTES
    manager, state = manage(tmp_path, keep=None), lora_state(seed=1)
    manager.resume(state)
    assert_same_state(whole_state(**state), expected[4])
    assert_resumes(manage(tmp_path), 5, train_and_save(manager, state, 5))


def _save_locally(folder, compress):
    manager = tiers.manager_on(folder, "ab", save_every=100, local_every=1, compress=compress)
    state, shared = lora_state(), []
    host = folder / "ab"[dist.get_rank()]
    for step in range(1, 6):
        held = [file.open() for file in host.rglob("*rank*")]
        known = inodes(host)
        state["model"](torch.ones(512)).sum().backward()
        state["optimizer"].step()
        manager.step(state, step)
        manager.wait()
        dist.barrier()
        shared.append(
            sum(size for inode, size in inodes(next(host.glob(f"step-{step:08}-*"))).items() if inode in known)
        )
        assert shared_bytes(*sorted(host.glob("step-*"))[-2:]) == 0 if step > 1 else not held
    return shared, whole_state(**state)


def _resume_locally(folder):
    state = lora_state(seed=1)
    return tiers.manager_on(folder, "cb").resume(state), whole_state(**state)


@pytest.mark.parametrize("compress", [False, True])
def test_the_local_tier_and_its_copies_on_other_hosts_are_reused(tmp_path, compress):
    for shared, _ in (outcomes := run_ranks(2, _save_locally, tmp_path, compress)):
        assert [size > MOST_OF_FROZEN for size in shared] == [False, False, True, True, True]
    shutil.rmtree(tmp_path / "a")
    for step, found in run_ranks(2, _resume_locally, tmp_path):
        assert step == 5
        assert_same_state(found, outcomes[0][1])


def test_a_reused_shard_is_plain_safetensors(tmp_path):
    from safetensors.torch import load_file

    state = lora_state()
    train_and_save(manage(tmp_path), state, 1, 2, 3)
    pieces = load_file(largest_file(tmp_path / "step-00000003")).values()
    assert any(torch.equal(piece.view(-1), state["model"][1].base.weight.view(-1)) for piece in pieces)
    assert ost.read(tmp_path / "step-00000003")["model"].keys() == state["model"].state_dict().keys()
