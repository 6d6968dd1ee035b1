"""State on an SSD, and the path that parameters on a GPU take."""

import os
import resource
import signal

import pytest
import torch

import optstate
import optstate.torch as ost
from optstate._native import optim
from optstate.torch._optim import pipeline
from support.ranks import run_ranks
from support.stepping import SHAPES, assert_same_snapshots, make_parameters, parameters_of, snapshot, train

LARGE = [*SHAPES, (3, 100_001)]
OPTIMIZERS = [
    (ost.AdamW, torch.bfloat16, {"max_grad_norm": 1.0, "state_dtype": torch.bfloat16}),
    (ost.Adam, torch.float32, {"amsgrad": True}),
    (ost.SGD, torch.float16, {"momentum": 0.9, "dampening": 0.1}),
    (ost.Adagrad, torch.float32, {"initial_accumulator_value": 0.25}),
    (ost.Lion, torch.bfloat16, {}),
]


def on_ssd(folder):
    return {"offload": "nvme", "offload_dir": folder, "offload_buffer_bytes": 1 << 20}


@pytest.mark.parametrize(("kind", "dtype", "settings"), OPTIMIZERS)
def test_every_tier_gives_the_same_bits(kind, dtype, settings, monkeypatch, tmp_path):
    def run(**options):
        return snapshot(train(kind(make_parameters(dtype, LARGE), **settings, **options), 3))

    expected = run(threads=1)
    assert_same_snapshots(run(threads=3), expected)
    assert_same_snapshots(run(**on_ssd(tmp_path)), expected)
    monkeypatch.setenv("OPTSTATE_STAGING", "1")
    monkeypatch.setattr(pipeline, "MOST_BUCKET_BYTES", 8 * optim.BLOCK_ELEMS)
    assert_same_snapshots(run(), expected)
    assert_same_snapshots(run(**on_ssd(tmp_path)), expected)


def test_staging_with_pytorchs_own_copies_skips_a_bad_step(monkeypatch):
    expected = snapshot(train(ost.AdamW(make_parameters(torch.bfloat16), max_grad_norm=1.0), 2))
    monkeypatch.setenv("OPTSTATE_STAGING", "1")
    optimizer = train(ost.AdamW(make_parameters(torch.bfloat16), max_grad_norm=1.0), 2)
    parameters_of(optimizer)[4].grad[1, 2, 3, 4] = float("nan")
    optimizer.step()
    assert optimizer.step_skipped
    assert_same_snapshots(snapshot(optimizer), expected)


@pytest.mark.parametrize(("kind", "dtype", "settings"), OPTIMIZERS)
def test_checkpoints_pass_between_the_tiers(kind, dtype, settings, tmp_path):
    def fresh(**options):
        model = torch.nn.ParameterList(make_parameters(dtype))
        return {"model": model, "optimizer": kind(model.parameters(), **settings, **options)}

    state = fresh(**on_ssd(tmp_path))
    for turn, options in enumerate([on_ssd(tmp_path), {}, on_ssd(tmp_path)]):
        train(state["optimizer"], range(turn, turn + 1))
        ost.save(state, tmp_path / "checkpoint")
        state = fresh(**options)
        ost.load(state, tmp_path / "checkpoint")
    assert_same_snapshots(snapshot(train(state["optimizer"], range(3, 4))), snapshot(train(fresh()["optimizer"], 4)))


def test_cleared_state_on_an_ssd_starts_afresh(tmp_path):
    pair = [train(ost.AdamW(make_parameters(), **options), 2) for options in ({}, on_ssd(tmp_path))]
    for optimizer in pair:
        optimizer.state.clear()
    assert_same_snapshots(*(snapshot(train(optimizer, 2)) for optimizer in pair))


def test_two_optimizers_share_a_folder_and_name_no_file(tmp_path):
    first, second = (ost.AdamW(make_parameters(), lr, **on_ssd(tmp_path / "new")) for lr in (0.1, 0.2))
    for step in range(2):
        train(first, range(step, step + 1))
        train(second, range(step, step + 1))
    assert os.listdir(tmp_path / "new") == []
    assert_same_snapshots(snapshot(first), snapshot(train(ost.AdamW(make_parameters(), 0.1), 2)))


def die_in_training(folder):
    optimizer = train(ost.AdamW(make_parameters(), **on_ssd(folder)), 1)
    assert optimizer.state
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_job_leaves_nothing(tmp_path):
    assert run_ranks(1, die_in_training, tmp_path / "ssd", may_die=[0]) == [None]
    assert os.listdir(tmp_path / "ssd") == []


def limit_file_size(size):
    """Makes the kernel fail every write and allocation beyond `size`."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def fail_on_the_last_rank(folder):
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    model = torch.nn.ParameterList(make_parameters(torch.bfloat16, LARGE))
    optimizer = train(ost.AdamW(model.parameters(), shard=True, **on_ssd(folder)), 1)
    state = {"model": model, "optimizer": optimizer}
    ost.save(state, folder / "good")
    expected = snapshot(train(optimizer, 1))

    if rank == ranks - 1:
        limit_file_size(200_000)
        with pytest.raises(optstate.StorageError, match="cannot reserve"):
            ost.AdamW(model.parameters(), **on_ssd(folder))
    with pytest.raises(optstate.StorageError, match="cannot write the optimizer's state in"):
        optimizer.step()
    limit_file_size(resource.RLIM_INFINITY)
    for refused in (optimizer.step, optimizer.state_dict, lambda: ost.save(state, folder / "bad")):
        with pytest.raises(optstate.StorageError, match="reload"):
            refused()

    ost.load(state, folder / "good")
    assert_same_snapshots(snapshot(train(optimizer, 1)), expected)


@pytest.mark.parametrize("ranks", [1, 2])
def test_after_an_io_error_every_rank_refuses_until_it_is_reloaded(ranks, tmp_path):
    run_ranks(ranks, fail_on_the_last_rank, tmp_path)


@pytest.mark.parametrize("save", [ost.save, lambda *arguments: ost.async_save(*arguments).result()])
@pytest.mark.parametrize("offload", ["cpu", "nvme"])
def test_no_stale_master_is_saved(save, offload, tmp_path):
    model = torch.nn.ParameterList(make_parameters(torch.bfloat16, [1000] * 3))
    optimizer = train(ost.AdamW(model.parameters(), **(on_ssd(tmp_path) if offload == "nvme" else {})), 2)
    expected = [snapshot(optimizer)[f"{index}/master"] for index in range(3)]
    model[0].detach()[:2] = expected[0][:2] = 7
    model[1].data[:] = expected[1][:] = 8
    save({"model": model, "optimizer": optimizer}, tmp_path / "checkpoint")
    with optstate.open(tmp_path / "checkpoint") as checkpoint:
        for index, master in enumerate(expected):
            assert checkpoint[f"optimizer/state/{index}/master"][:].tolist() == master.tolist()
