"""Tables that are sharded over real processes."""

import pytest
import torch
import torch.distributed as dist

import optstate
import optstate.torch as ost
from support.cli import optstate as tool
from support.ranks import run_ranks
from support.tables import PLACES, assert_same_rows, batch, joined, make, train

OPTIONS = {"optimizer": "adam", "lr": 0.1, "max_gradient": 1.5, "buckets": 7}


def loss_of(bag, step, rank):
    """Rank 1 has no ids in step 1."""
    ids, offsets, gradient = batch(10 * step + rank, bags=0 if (step, rank) == (1, 1) else 12)
    weights = torch.linspace(0, 1, len(ids), requires_grad=True)
    bag.prefetch(ids)
    return (bag(ids, offsets, weights) * gradient).sum() + bag.lookup(ids[:5]).sum(), weights


def train_and_save(folder):
    bag, weight_gradients = make(folder / "ssd", PLACES[2], **OPTIONS), []
    for step in range(4):
        loss, weights = loss_of(bag, step, dist.get_rank())
        loss.backward()
        weight_gradients.append(weights.grad)
    exported = bag.export()
    ost.async_save({"bag": bag}, folder / "checkpoint").result()
    rows = bag.eval().lookup(batch(99)[0])
    bag.evict(max_rows=60)
    return exported, weight_gradients, rows, bag.export()


@pytest.fixture(scope="module")
def three_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    return folder, run_ranks(3, train_and_save, folder)


def test_three_ranks_train_and_evict_as_one(three_ranks):
    exports, weight_gradients, rows, evicted = zip(*three_ranks[1], strict=True)
    assert [len(each["bucket"]) for each in exports] == [3, 2, 2]
    one = ost.KVEmbeddingBag(6, **OPTIONS)
    for step in range(4):
        losses, weights = zip(*(loss_of(one, step, rank) for rank in range(3)), strict=True)
        sum(losses).backward()
        torch.testing.assert_close([each[step] for each in weight_gradients], [each.grad for each in weights])
    torch.testing.assert_close(joined(exports), one.export())
    torch.testing.assert_close(rows, (one.eval().lookup(batch(99)[0]),) * 3)
    one.evict(max_rows=60)
    torch.testing.assert_close(joined(evicted), one.export())


def load_and_save(folder, place):
    bag = make(folder / "ssd", place, optimizer="adam", buckets=7)
    ost.load({"bag": bag}, folder / "checkpoint")
    ost.save({"bag": bag}, folder / "again")
    return bag.export()


@pytest.mark.parametrize(("ranks", "place"), [(1, PLACES[1]), (2, PLACES[0]), (4, PLACES[3])])
def test_a_load_at_any_rank_count_is_bit_identical(three_ranks, ranks, place):
    folder, results = three_ranks
    assert_same_rows(joined(run_ranks(ranks, load_and_save, folder, place)), joined([each[0] for each in results]))
    tool("diff", folder / "checkpoint", folder / "again")


def save_with_empty_shards(folder):
    def tables():
        return ost.KVTables({"a": ost.KVEmbeddingBag(6, buckets=2, bucket_size=100), "b": ost.KVEmbedding(2)})

    saved, loaded = tables(), tables()
    train(saved["a"], [dist.get_rank()], universe=torch.arange(100, 200))
    ost.save({"model": saved}, folder)
    ost.load({"model": loaded}, folder)
    for name, exported in saved.export().items():
        assert_same_rows(loaded[name].export(), exported)
    return loaded["a"].num_rows > 0, len(loaded["a"].export()["bucket"])


def test_ranks_without_rows_or_buckets(tmp_path):
    assert run_ranks(3, save_with_empty_shards, tmp_path) == [(False, 1), (True, 1), (False, 0)]


def make_mistakes(folder):
    rank = dist.get_rank()
    bag = train(ost.KVEmbeddingBag(6), [rank])
    before, (ids, offsets, _) = bag.export(), batch(5)
    with pytest.raises(ValueError, match=["rank 1 gave the table a bad batch", "offsets must start with 0"][rank]):
        bag(ids, offsets + rank)
    with pytest.raises(optstate.Error, match="not making the same call"):
        bag.train(rank == 0)(ids, offsets)
    with pytest.raises(optstate.Error, match="not making the same call"):
        ost.KVEmbeddingBag(6, seed=rank)(ids, offsets)
    with pytest.raises(optstate.Error, match=r"use ost\.save"):
        bag.state_dict()
    with pytest.raises(optstate.Error, match=f"belongs to rank {1 - rank}"):
        bag.stage_load(train(ost.KVEmbeddingBag(6, shard=False), [0]).export())
    assert_same_rows(bag.export(), before)

    if rank == 1:
        bag.stage_load(0)
    with pytest.raises(optstate.Error, match=["failed on another rank", "a load is staged"][rank]):
        bag.train()(ids, offsets)
    with pytest.raises(optstate.Error, match="a load is staged"):
        ost.save({"bag": bag}, folder)
    with pytest.raises(optstate.Error, match=["failed on another rank", "a load is staged"][rank]):
        bag.evict(max_rows=1)

    with pytest.raises(optstate.Error, match="different copies"):
        ost.save({"bag": train(ost.KVEmbeddingBag(6, shard=False), [rank])}, folder)
    replica, loaded = train(ost.KVEmbeddingBag(6, shard=False), [0]), ost.KVEmbeddingBag(6, shard=False)
    ost.save({"bag": replica}, folder)
    ost.load({"bag": loaded}, folder)
    assert_same_rows(loaded.export(), replica.export())


def test_a_mistake_on_one_rank_raises_on_all(tmp_path):
    run_ranks(2, make_mistakes, tmp_path)
