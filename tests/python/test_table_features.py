"""KVTables: many features in one lookup, against the same tables used one by one."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist

import optstate
import optstate.torch as ost
from optstate.torch._core import staging
from support.ranks import run_ranks
from support.tables import assert_same_rows, batch, joined, train
from support.tensors import assert_same_bits

SHARED = {"viewed": "item", "bought": "item"}
NAMES = ["user", "item", "tag", "viewed", "bought"]


class Jagged:
    """The methods of TorchRec's KeyedJaggedTensor that a table calls."""

    def __init__(self, features, weights=None, inverse=None):
        lengths = [torch.diff(offsets, append=torch.tensor([len(ids)])).int() for ids, offsets in features.values()]
        self.keys, self.values = lambda: list(features), lambda: torch.cat([ids for ids, _ in features.values()])
        self.lengths, self.weights_or_none = lambda: torch.cat(lengths), lambda: weights
        self.stride_per_key, self.inverse_indices_or_none = lambda: list(map(len, lengths)), lambda: inverse
        self.variable_stride_per_key = lambda: len(set(map(len, lengths))) > 1


def make_tables(mode="mean", **options):
    return ost.KVTables(
        {
            "user": ost.KVEmbeddingBag(19, "adam", 0.1, name="user", max_gradient=1, **options),
            "item": ost.KVEmbeddingBag(8, "partial_rowwise_adam", 0.1, name="item", **options),
            "tag": ost.KVEmbeddingBag(1, "sgd", 0.1, mode, name="tag", dtype=torch.bfloat16, **options),
        },
        features=SHARED,
    )


def make_features(number, names=NAMES, bags=12):
    return {name: batch(100 * number + place, bags=bags)[:2] for place, name in enumerate(names)}


def one_by_one(tables, features):
    return {name: tables[SHARED.get(name, name)](*arguments) for name, arguments in features.items()}


def loss_of(outputs):
    return sum((out * torch.arange(out.numel()).view(out.shape).sin()).sum() for out in outputs)


def assert_same_tables(found, expected):
    for name in expected:
        assert_same_rows(found[name].export(), expected[name].export())


WAYS = {
    "dict": lambda tables, features: tables(features),
    "jagged": lambda tables, features: tables(Jagged({"other": batch(7)[:2], **features})),
    "concatenated": lambda tables, features: dict(
        zip(NAMES, tables.concatenated(Jagged(features), NAMES).split([19, 8, 1, 8, 8], 1), strict=True)
    ),
    "through cat": lambda tables, features: dict(
        zip(NAMES, torch.cat(list(tables(features).values()), 1).split([19, 8, 1, 8, 8], 1), strict=True)
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("bags", "threads"), [(12, 1), (700, 3)])
def test_one_lookup_gives_the_bits_of_many(way, bags, threads):
    tables, expected = make_tables(threads=threads), make_tables()
    for number in range(3):
        features = make_features(number, bags=bags)
        tables.prefetch(features)
        outputs, wanted = WAYS[way](tables, features), one_by_one(expected, features)
        assert_same_rows(outputs, wanted)
        loss_of(outputs.values()).backward()
        loss_of(wanted.values()).backward()
    assert_same_tables(tables, expected)


def test_unused_and_frozen_features_move_no_row():
    tables, expected = make_tables(), make_tables()
    tables["tag"].requires_grad_(False)
    outputs = tables(make_features(0))
    assert not outputs["tag"].requires_grad
    loss_of([outputs["viewed"].relu_(), outputs["tag"]]).backward()
    expected["tag"].eval()
    loss_of([one_by_one(expected, make_features(0))["viewed"].relu()]).backward()
    assert_same_tables(tables, expected)
    assert [table.step_count for table in tables.values()] == [0, 1, 0]


def test_the_forms_of_a_feature():
    class OneJagged:
        lengths, values, offsets, weights_or_none = (
            None,
            lambda _: ids.view(-1),
            lambda _: torch.tensor([0, 2, 4]),
            lambda _: None,
        )

    bag, plain, ids = ost.KVEmbeddingBag(3), ost.KVEmbedding(2), torch.tensor([[5, 6], [7, 5]])
    tables = ost.KVTables({"bag": bag, "same": bag, "plain": plain})
    outputs = tables({"plain": ids, "same": OneJagged(), "bag": ids})
    assert list(outputs) == ["plain", "same", "bag"]
    assert_same_rows(outputs, {"plain": plain(ids), "same": bag(ids), "bag": bag(ids)})
    loss_of(outputs.values()).backward()
    assert bag.step_count == plain.step_count == 1
    assert_same_bits(tables(Jagged({"plain": (ids.view(-1), torch.tensor([0, 1]))}))["plain"], plain(ids.view(-1)))
    assert tables({}) == {}


def test_keys_with_their_own_numbers_of_bags_are_spread_over_the_samples():
    tables, features = make_tables(), {"user": batch(0, bags=2)[:2], "item": batch(1, bags=3)[:2]}
    alone, inverse = one_by_one(tables, features), torch.tensor([[2, 0, 1, 1], [1, 1, 0, 1]])
    assert_same_rows(tables(Jagged(features)), alone)
    spread = tables.concatenated(Jagged(features, inverse=(["item", "user"], inverse)), ["user", "item"])
    assert_same_bits(spread, torch.cat([alone["user"][inverse[1]], alone["item"][inverse[0]]], 1))


@pytest.mark.parametrize("learned", [False, True])
def test_weighted_features(learned):
    tables, expected, features = make_tables("sum"), make_tables("sum"), make_features(0)
    counts = [len(ids) for ids, _ in features.values()]
    ours, theirs = (torch.linspace(-1, 2, sum(counts), requires_grad=learned) for _ in range(2))
    loss_of(tables(Jagged(features, ours)).values()).backward()
    weighted = {name: (*features[name], part) for name, part in zip(NAMES, theirs.split(counts), strict=True)}
    loss_of(one_by_one(expected, weighted).values()).backward()
    assert_same_tables(tables, expected)
    torch.testing.assert_close(ours.grad, theirs.grad)


def test_tensors_of_another_device_go_through_staging(monkeypatch):
    """The stand-in device carries out a copy only when it is waited for."""

    def step(tables):
        features = make_features(0)
        weights = torch.linspace(-1, 2, sum(len(ids) for ids, _ in features.values()), requires_grad=True)
        outputs = [*tables(features).values(), tables.concatenated(Jagged(features, weights), NAMES)]
        outputs.append(tables["user"].lookup(features["user"][0].int()))
        loss_of(outputs).backward()
        return dict(enumerate([*outputs, weights.grad]))

    def wait_for_copies(devices):
        while started:
            torch.Tensor.copy_(*started.pop())

    def start_copy(target, source):
        target.fill_(-1)
        started.append((target, source))
        copied.append(target.dtype)

    tables, expected, started, copied = make_tables("sum"), make_tables("sum"), [], []
    wanted = step(expected)
    monkeypatch.setattr(staging, "needs_staging", lambda local: True)
    monkeypatch.setattr(staging, "start_copy", start_copy)
    monkeypatch.setattr(staging, "wait_for_copies", wait_for_copies)
    assert_same_rows(step(tables), wanted)
    assert_same_tables(tables, expected)
    assert copied.count(torch.int64) == 13 and copied.count(torch.float32) > 2 * 7 and not started


def test_tables_are_saved_loaded_and_pickled_with_their_features(tmp_path):
    tables, loaded = make_tables(), make_tables()
    loss_of(tables(make_features(0)).values()).backward()
    ost.save({"tables": tables}, tmp_path)
    ost.load({"tables": loaded}, tmp_path)
    copies = [loaded, pickle.loads(pickle.dumps(tables)), copy.deepcopy(tables)]
    for each in [tables, *copies]:
        loss_of(each(make_features(1)).values()).backward()
    for each in copies:
        assert_same_tables(each, tables)


def test_a_closed_table_is_freed_while_its_outputs_live(tmp_path):
    bag = ost.KVEmbeddingBag(2, tier="ssd", path=tmp_path)
    out = bag(torch.tensor([[1]]))
    bag.close()
    assert not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match="closed"):
        out.sum().backward()


IDS, STARTS = torch.tensor([901, 902, 903]), torch.tensor([0, 1])


def with_lengths(*lengths):
    jagged = Jagged({"user": (IDS, STARTS), "item": (IDS, STARTS)})
    jagged.lengths = lambda: torch.tensor(lengths)
    return jagged


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"user": (IDS, STARTS), "usr": (IDS, STARTS)}, "no table has the feature 'usr'"),
        ({"user": (IDS, STARTS), "item": (IDS.float(), STARTS)}, "the feature 'item': ids must be an int64"),
        ({"user": (IDS, STARTS), "item": (IDS, STARTS + 1)}, "must start with 0"),
        ({"user": ()}, "takes"),
        ([IDS], "a dict of features or a KeyedJaggedTensor"),
        (Jagged({"usr": (IDS, STARTS)}), "none of the keys"),
        (Jagged({"tag": (IDS, STARTS)}, torch.ones(3)), "pooled by their sum"),
        (Jagged({"user": (IDS, STARTS)}, torch.ones(2)), "the ids' shape"),
        (with_lengths(1, 2, 3), "do not divide"),
        (with_lengths(1, 2, 3, 1), "add up to its 6 values"),
        (with_lengths(7, 0, -1, 0), "0 or more"),
        (with_lengths(1, 2, 4, -1), r"offsets\[1\] is 7"),
    ],
)
def test_bad_features_raise_before_anything_changes(features, message):
    tables = make_tables()
    with pytest.raises(ValueError, match=message):
        tables(features)
    assert not any(table.num_rows for table in tables.values())


def test_other_mistakes():
    with pytest.raises(ValueError, match="names the table 'items'"):
        ost.KVTables({"item": ost.KVEmbedding(1)}, features={"viewed": "items"})
    features = {"user": (IDS, STARTS), "item": (IDS, STARTS[:1])}
    with pytest.raises(ValueError, match="as many rows"):
        make_tables().concatenated(features, ["user", "item"])
    with pytest.raises(ValueError, match="no feature 'tag'"):
        make_tables().concatenated(features, ["user", "tag"])


def train_26_tables():
    def make():
        return ost.KVTables({f"t{n}": ost.KVEmbeddingBag(1 + 3 * n, lr=0.1, name=f"t{n}") for n in range(26)})

    tables, expected, group = make(), make(), dist.group.WORLD
    for number in range(2):
        features = make_features(2 * number + dist.get_rank(), list(tables))
        before = group._get_sequence_number_for_group()
        outputs = tables(dict(reversed(features.items())) if dist.get_rank() else features)
        loss_of(outputs.values()).backward()
        collectives = group._get_sequence_number_for_group() - before
        loss_of(one_by_one(expected, features).values()).backward()
    assert_same_tables(tables, expected)
    return collectives


def test_26_tables_on_two_ranks_take_five_collectives():
    assert run_ranks(2, train_26_tables) == [5, 5]


USED = [["user", "viewed"], ["bought"], ["user", "bought"]]


def loss_of_rank(tables, number, rank):
    outputs = tables(make_features(3 * number + rank, bags=0 if (number, rank) == (1, 2) else 12))
    return loss_of(outputs[name] for name in USED[rank])


def use_other_outputs():
    tables = make_tables()
    tables["own"] = ost.KVEmbeddingBag(6, shard=False)
    for number in range(3):
        loss_of_rank(tables, number, dist.get_rank()).backward()
    features = make_features(9, ["own", "user"])
    with torch.no_grad():
        assert_same_bits(
            tables.concatenated(features, ["own", "user"]), torch.cat(list(one_by_one(tables, features).values()), 1)
        )
    return tables.export()


def test_each_rank_may_use_other_outputs():
    exports, expected = run_ranks(3, use_other_outputs), make_tables()
    for number in range(3):
        sum(loss_of_rank(expected, number, rank) for rank in range(3)).backward()
    for name, table in expected.items():
        torch.testing.assert_close(joined([each[name] for each in exports]), table.export())


def use_other_tables():
    rank, (ids, offsets, gradient) = dist.get_rank(), batch(0)
    bags, expected = [ost.KVEmbeddingBag(6) for _ in range(2)], train(ost.KVEmbeddingBag(6), [0])
    with pytest.raises(optstate.Error, match="not making the same call on the same table"):
        bags[rank](ids, offsets)
    for used in ([rank], [0, 1][: rank + 1]):
        outputs = [bag(ids, offsets) for bag in bags]
        with pytest.raises(optstate.Error, match="reached a lookup that the other's did not"):
            loss_of(outputs[each] for each in used).backward()
    out = bags[0](ids, offsets)
    with pytest.raises(optstate.Error, match="reached a lookup that the other's did not"):
        bags[0](ids, offsets) if rank else out.backward(gradient)
    assert [bag.step_count for bag in bags] == [0, 0]

    # Autograd reaches the two lookups in the opposite order on each rank.
    outputs = [bag(ids, offsets) for bag in bags]
    outputs[0].grad_fn._set_sequence_nr(outputs[1].grad_fn._sequence_nr() + (1 if rank else -1))
    torch.autograd.backward(outputs, [gradient, torch.zeros_like(gradient)])
    assert_same_rows(bags[0].export(), expected.export())
    assert not bags[1].export()["momentum1"].any()


def test_ranks_that_use_other_tables_raise_and_can_go_on():
    run_ranks(2, use_other_tables, collective_timeout=30)
