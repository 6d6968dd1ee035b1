"""ost.ElasticLoader: each sample once an epoch, and the same batches after a resume."""

import collections
import dataclasses
import itertools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import optstate
import optstate.torch as ost
from optstate.torch._data.fetch import Fetcher
from optstate.torch._data.order import Split, Task, shuffled
from support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Augmented:
    """A sample is its index and a draw from each global generator."""

    def __init__(self, length):
        self.length, self.fetched, self.shift = length, [], 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.fetched.append(index)
        return torch.tensor([index + self.shift, random.random(), np.random.rand(), torch.rand(()).item()])


def take(loader, steps):
    batches = []
    while len(batches) < steps:
        batches += [batch.tolist() for batch in itertools.islice(loader, steps - len(batches))]
    return batches


def indices(batches):
    return [int(sample[0]) for batch in batches for sample in batch]


def test_every_layout_gives_each_sample_once_in_equal_steps_from_any_position():
    for length, batch_size, ranks in itertools.product(range(1, 30), range(1, 5), range(1, 6)):
        for position in range(length):
            splits = [Split(length, batch_size, False, rank, ranks) for rank in range(ranks)]
            steps = list(zip(*(split.batches(position) for split in splits), strict=True))
            assert [each for step in steps for batch in step for each in batch] == list(range(position, length))
            assert len(steps) == splits[0]._replace(length=length - position).steps()
            sizes = {len(batch) for step in steps for batch in step}
            assert max(sizes) <= batch_size
            assert min(sizes) > 0 or batch_size == 1 or length - position < ranks


def test_the_shuffle_is_an_even_permutation_that_stays_as_saved_positions_knew_it():
    def order(length, seed=0, epoch=0):
        return shuffled(np.arange(length, dtype=np.uint64), length, seed, epoch).tolist()

    for length in (1, 2, 1024, 1025, 10_000):
        assert sorted(order(length)) == list(range(length))
    assert order(10) == [3, 8, 1, 2, 9, 0, 5, 6, 4, 7] and order(2000, 1, 2)[:4] == [1293, 1813, 738, 1015]
    assert order(50) != order(50, seed=1) != order(50, epoch=1)
    assert abs(np.corrcoef(order(10_007), range(10_007))[0, 1]) < 0.04
    counts = collections.Counter(tuple(order(3, epoch=epoch)) for epoch in range(240))
    assert len(counts) == 6 and min(counts.values()) > 20


def test_a_resume_deep_in_a_huge_data_set_fetches_only_its_batch():
    loader = ost.ElasticLoader(range(2**62), 4, shuffle=True)
    loader.load_state_dict({**loader.state_dict(), "position": 2**61})
    assert len(set(next(iter(loader)).tolist())) == 4 and loader.position == 2**61 + 4
    assert len(loader) == 2**60

    dataset = Augmented(1000)
    loader = ost.ElasticLoader(dataset, 4)
    loader.load_state_dict({**loader.state_dict(), "position": 900})
    take(loader, 1)
    assert dataset.fetched == [900, 901, 902, 903]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 3, "persistent_workers": True}])
def test_a_resume_gives_the_same_batches_and_augmentation_on_any_workers(tmp_path, options):
    expected = take(ost.ElasticLoader(Augmented(22), 4, True, seed=5), 14)
    assert sorted(indices(expected[:6])) == sorted(indices(expected[6:12])) == list(range(22))
    assert indices(expected[:6]) != indices(expected[6:12])
    draws = [draw for batch in expected for sample in batch for draw in sample[1:]]
    assert len(set(draws)) == len(draws)

    first = ost.ElasticLoader(Augmented(22), 4, True, seed=5, num_workers=2)
    for step, _ in enumerate(first, 1):  # the workers are ahead at each save
        ost.save({"data": first}, tmp_path / str(step))
    second = ost.ElasticLoader(Augmented(22), 4, True, seed=5, **options)
    for step in (2, 6):
        ost.load({"data": second}, tmp_path / str(step))
        assert take(second, 14 - step) == expected[step:]


@pytest.mark.parametrize("workers", [0, 1])
def test_the_global_generators_are_left_alone(workers):
    def draws(loop):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        return [(random.gauss(0, 1), np.random.randn(), torch.randn(()).item()) for _ in loop]

    assert draws(ost.ElasticLoader(Augmented(9), 3, True, num_workers=workers)) == draws(range(3))


def test_an_epoch_ends_with_its_loop():
    loader = ost.ElasticLoader(range(5), 2)
    states = [loader.state_dict() for _ in loader]
    assert [(state["epoch"], state["position"]) for state in states] == [(0, 2), (0, 4), (0, 5)]
    assert (loader.epoch, loader.position, len(loader)) == (1, 0, 3)
    loader.load_state_dict(states[-1])
    assert list(loader) == [] and loader.epoch == 1

    for _ in loader:
        break
    assert take(loader, 2) == [[2, 3], [4]] and loader.epoch == 2
    held = iter(loader)
    assert len([next(held) for _ in range(3)]) == len(list(loader)) == 3
    del held
    assert (loader.epoch, loader.position) == (4, 0)


def test_a_load_inside_the_loop_drops_what_was_fetched_ahead():
    loader, seen = ost.ElasticLoader(range(6), num_workers=1, persistent_workers=True), []
    for batch in loader:
        seen.append(batch.item())
        if len(seen) == 4:
            loader.load_state_dict({**loader.state_dict(), "position": 1})
    assert seen == [0, 1, 2, 3, 1, 2, 3, 4, 5]


def test_a_batch_that_failed_is_not_seen():
    dataset = {0: 0, 1: 1, "lost": 2}
    loader = ost.ElasticLoader(dataset)
    with pytest.raises(KeyError):
        list(loader)
    dataset[2] = dataset.pop("lost")
    assert take(loader, 1) == [[2]]


def shift_samples(_):
    get_worker_info().dataset.shift = 100


class Batched(list):
    def __getitems__(self, indices):
        return [-index for index in indices]


def test_it_takes_the_arguments_of_a_data_loader():
    dataset = Augmented(7)
    options = {"collate_fn": lambda samples: indices([samples]), "worker_init_fn": shift_samples, "prefetch_factor": 1}
    loader = ost.ElasticLoader(dataset, 3, drop_last=True, num_workers=1, **options)
    assert isinstance(loader, DataLoader) and loader.dataset is dataset and len(loader) == 2
    assert list(loader) == list(loader) == [[100, 101, 102], [103, 104, 105]]
    assert take(ost.ElasticLoader(Batched(range(3)), 3), 1) == [[0, -1, -2]]


@dataclasses.dataclass
class Packed:
    tokens: torch.Tensor
    offsets: np.ndarray
    count: int


def test_a_rank_without_samples_gets_an_empty_batch_of_the_usual_form():
    def empty(sample, collate):
        return Fetcher([sample], collate, None)[Task([], (0, 0, 0))]

    def pack(samples):
        return Packed(torch.cat(samples), np.cumsum([0, *map(len, samples)]), len(samples))

    batch = empty({"pair": (torch.ones(3), 1), "text": "a"}, torch.utils.data.default_collate)
    assert [each.shape for each in batch["pair"]] == [(0, 3), (0,)] and batch["text"] == []
    assert empty({"x": torch.ones(3)}, list) == []
    assert empty(torch.ones(3), torch.nn.utils.rnn.pad_sequence).shape == (3, 0)
    batch = empty(torch.ones(3), pack)
    assert (batch.tokens.tolist(), batch.offsets.tolist(), batch.count) == ([], [0], 0)
    with pytest.raises(optstate.UnsupportedError, match="drop_last=True"):
        empty(1, set)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(3))

    def __len__(self):
        return 3


def test_what_would_repeat_or_skip_samples_is_refused(tmp_path):
    with pytest.raises(optstate.UnsupportedError, match="PerRank"):
        ost.ElasticLoader(Stream())
    for options in ({"sampler": [0]}, {"in_order": False}, {"batch_size": None}, {"seed": -1}, {"group": "dp"}):
        with pytest.raises(optstate.ArgumentError, match=next(iter(options))):
            ost.ElasticLoader(range(3), **options)
    with pytest.raises(optstate.ArgumentError, match="drop_last"):
        iter(ost.ElasticLoader(range(3), 4, drop_last=True))

    dataset = [0, 1, 2]
    loader = ost.ElasticLoader(dataset)
    with pytest.raises(optstate.UnsupportedError, match="no sampler"):
        list(DataLoader(dataset, batch_sampler=loader.batch_sampler))
    ost.save({"data": loader}, tmp_path)
    for changed, options in (("length", {"dataset": range(4)}), ("seed", {"seed": 1}), ("shuffle", {"shuffle": True})):
        with pytest.raises(optstate.MismatchError, match=f"saved with {changed}="):
            ost.load({"data": ost.ElasticLoader(**{"dataset": dataset, **options})}, tmp_path)
    for state in ({}, {**loader.state_dict(), "position": 4}):
        with pytest.raises(optstate.MismatchError, match="afresh"):
            loader.load_state_dict(state)
    dataset.append(3)
    with pytest.raises(optstate.MismatchError, match="now has 4"):
        iter(loader)


def train_for(folder, steps, batch_size, tensor_parallel):
    """The epoch and the samples of each of this rank's batches."""
    mesh = (
        init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
        if tensor_parallel
        else None
    )
    workers = {"num_workers": 1, "multiprocessing_context": "fork"}
    loader = ost.ElasticLoader(range(23), batch_size, True, group=mesh and mesh["dp"], **workers)
    state, seen = {"data": loader}, []
    with ost.CheckpointManager(folder) as manager:
        done = manager.resume(state)
        while True:
            for batch in loader:
                seen.append((loader.epoch, batch.tolist()))
                if len(seen) == steps:
                    manager.save(state, done + steps)
                    return seen


def test_each_epoch_has_every_sample_once_across_rank_counts(tmp_path):
    runs = run_ranks(4, train_for, tmp_path, 3, 3, True)  # 18 samples
    assert runs[0] == runs[1] and runs[2] == runs[3]
    runs = runs[::2] + run_ranks(1, train_for, tmp_path, 1, 3, False)  # 2 are left, for three ranks
    runs += run_ranks(3, train_for, tmp_path, 5, 2, False)
    assert runs[-1][0] == (0, [])
    for epoch in (0, 1):
        samples = [sample for run in runs for at, batch in run if at == epoch for sample in batch]
        assert sorted(samples) == list(range(23))
