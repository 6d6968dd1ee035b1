"""Ranks that load the same bytes read a share each, where that is faster."""

import contextlib
import shutil

import pytest
import torch
import torch.distributed as dist

import optstate
import optstate.torch as ost
from optstate._checkpoint import open_state
from optstate._values import Piece
from support.ranks import run_ranks
from support.sharing import ELEMS, WEIGHTS, random_weights, rig_the_trial
from support.tensors import assert_same_bits

MODEL_BYTES = 4 * ELEMS * WEIGHTS


def assert_same_weights(found, expected):
    for name, weight in expected.state_dict().items():
        assert_same_bits(found.state_dict()[name], weight, name)


def load_replicas(path, storage_cost):
    counted, model = rig_the_trial(storage_cost), random_weights(9)
    ost.load({"model": model}, path)
    assert_same_weights(model, random_weights(0))
    return counted.read


def test_each_byte_is_read_once_only_where_storage_is_the_limit(tmp_path):
    ost.save({"model": random_weights(0)}, tmp_path)
    assert MODEL_BYTES <= sum(run_ranks(3, load_replicas, tmp_path, 10)) < 1.1 * MODEL_BYTES
    # The link wins the probe here, and sharing loses the trial.
    assert min(run_ranks(3, load_replicas, tmp_path, 0.8)) > 0.95 * MODEL_BYTES
    assert run_ranks(3, load_replicas, tmp_path, 0.01) == [MODEL_BYTES] * 3


def stepped(seed, **options):
    model = random_weights(seed)
    optimizer = ost.AdamW(model.parameters(), **options)
    for weight in model:
        weight.grad = weight.detach().sin()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def load_with_optimizer(path):
    counted, read = rig_the_trial(), []
    for shard in (False, True):
        state, expected = stepped(9, shard=shard), stepped(0, shard=shard)
        ost.load(state, path)
        assert_same_weights(state["model"], expected["model"])
        for ours, theirs in zip(*(each["optimizer"].state.values() for each in (state, expected)), strict=True):
            assert_same_bits(ours["exp_avg_sq"], theirs["exp_avg_sq"])
        read.append(counted.read - sum(read))
    return read


def test_weights_are_shared_beside_replicated_or_sharded_optimizer_state(tmp_path):
    ost.save(stepped(0), tmp_path)
    for read in zip(*run_ranks(2, load_with_optimizer, tmp_path), strict=True):
        assert sum(read) < 1.1 * 3 * MODEL_BYTES


def load_columns(path):
    counted, half = rig_the_trial(), dist.get_rank() % 2
    shard = ost.mark_shard(torch.zeros(600, 250, dtype=torch.bfloat16), (600, 500), (0, 250 * half))
    ost.load({"w": shard}, path)
    assert_same_bits(shard, torch.arange(300_000.0).view(600, 2, 250)[:, half].bfloat16())
    return counted.read


@pytest.mark.parametrize("name", ["native", "w.pt"])
@pytest.mark.filterwarnings("ignore:.*narrowed")
def test_each_team_of_a_hybrid_layout_shares_its_own_shard(tmp_path, name):
    (ost.save if name == "native" else torch.save)({"w": torch.arange(300_000.0).view(600, 500)}, tmp_path / name)
    read = run_ranks(5, load_columns, tmp_path / name)
    assert sum(read) < 1.1 * 600_000


def load_other_things(path):
    counted, rank, model = rig_the_trial(), dist.get_rank(), random_weights(9)
    ost.load({"model": model}, path, model=["student", "teacher", "student"][rank])
    assert_same_weights(model, random_weights(rank % 2))
    read = counted.read
    ost.load({"student": model} if rank else {}, path)
    assert_same_weights(model, random_weights(0))
    if rank == 1:
        ost.load({"teacher": model}, path, collective=False)
        assert_same_weights(model, random_weights(1))
    return read


def test_ranks_that_take_different_tensors_under_one_name_get_their_own(tmp_path):
    ost.save({"student": random_weights(0), "teacher": random_weights(1)}, tmp_path)
    first, second, third = run_ranks(3, load_other_things, tmp_path)
    assert second == MODEL_BYTES and first + third < 1.1 * MODEL_BYTES


def test_reads_are_alike_only_if_they_take_the_same_stored_bytes(tmp_path):
    def identity(path, name="a", offset=0, dtype="float32"):
        with contextlib.closing(open_state(tmp_path / path)) as handle:
            return handle.identify([(handle.tree()[name].address, Piece((offset,), (2,), dtype, 8, None))])[0]

    state = {"a": torch.ones(4), "b": torch.ones(4)}
    for name in ("one", "other"):
        ost.save(state, tmp_path / name)
        torch.save(state, tmp_path / f"{name}.pt")
    shutil.copytree(tmp_path / "one", tmp_path / "copy")
    assert identity("one") == identity("copy") and identity("one.pt") == identity("one.pt")
    changes = [{}, {"name": "b"}, {"offset": 1}, {"dtype": "bfloat16"}]
    ids = {identity(path, **change) for path in ("one", "other", "one.pt", "other.pt") for change in changes}
    assert len(ids - {0}) == 16


def load_damaged(path, damaged):
    rig_the_trial()
    model = random_weights(9)
    for each in damaged:
        with pytest.raises(optstate.CorruptError, match=r"checksum|CRC"):
            ost.load({"model": model}, each)
        with pytest.raises(optstate.Error, match="load"):
            ost.save({"model": model}, path.parent / "never")
        ost.load({"model": model}, path)
        assert_same_weights(model, random_weights(0))


def test_damage_that_one_rank_reads_fails_all(tmp_path):
    for name in ("whole", "damaged"):
        ost.save({"model": random_weights(0)}, tmp_path / name)
    torch.save({"model": random_weights(0).state_dict()}, tmp_path / "damaged.pt")
    for file in (*(tmp_path / "damaged").glob("*.safetensors"), tmp_path / "damaged.pt"):
        data = bytearray(file.read_bytes())
        data[len(data) * 3 // 5] ^= 1
        file.write_bytes(data)
    run_ranks(3, load_damaged, tmp_path / "whole", [tmp_path / "damaged", tmp_path / "damaged.pt"], timeout=60)
