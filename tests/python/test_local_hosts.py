"""The local tier on several ranks, which take folders for hosts. tests/hosts has real ones."""

import collections
import json
import os
import random
import resource
import shutil
import signal
import tracemalloc
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import optstate
from optstate.torch._checkpoint.local import hosts
from optstate.torch._checkpoint.local.link import LinkError
from optstate.torch._checkpoint.local.streams import Stream
from optstate.torch._checkpoint.save import replicas
from support.ranks import run_ranks
from support.runs import steps_in
from support.tiers import flip, go_through, local_steps, manager_on, on_first, resume, state_at

FIRST_BLOCK, OTHER_BLOCK = 4096, 200_000  # offsets in a shard


def save_to(folder, names, last, **options):
    go_through(manager_on(folder, names, **options), range(1, last + 1))


def resume_on(folder, names):
    manager = manager_on(folder, names)
    return *resume(manager), manager.report.sources


def shards_on(host, step):
    return {file.name for file in host.glob(f"step-{step:08}-*/*.safetensors")}


@pytest.mark.parametrize("snapshot", ["eager", "lazy"])
def test_a_run_that_lost_a_host_resumes_on_any_layout(tmp_path, snapshot):
    run_ranks(5, save_with, tmp_path, "abbca", 10, snapshot)
    counts = collections.Counter(name for host in "abc" for name in shards_on(tmp_path / host, 10))
    assert list(counts.values()) == [2] * 5
    assert all(local_steps(tmp_path / host) == [8, 10] for host in "abc")
    assert not list(tmp_path.glob("*/*/*.part"))
    shutil.rmtree(tmp_path / "a")
    for shard in (tmp_path / "run").glob("*/*.safetensors"):
        shard.unlink()
    for names in "cb", "dcbd":
        for name, (*outcome, sources) in zip(names, run_ranks(len(names), resume_on, tmp_path, names), strict=True):
            assert outcome == [10, 10, []]
            assert set(sources) == {"peer"} if name == "d" else set(sources) - {"peer"} == {"local"}


def save_with(folder, names, last, snapshot):
    save_to(folder, names, last, snapshot=snapshot)


def test_copies_that_are_damaged_in_different_blocks_make_a_whole_one(tmp_path):
    run_ranks(2, save_to, tmp_path, "ab", 8)
    name = min(shards_on(tmp_path / "a", 8))
    for host, offset in ("a", FIRST_BLOCK), ("b", OTHER_BLOCK):
        flip(next((tmp_path / host).glob(f"step-*/{name}")), offset)
    outcomes = run_ranks(2, resume_on, tmp_path, "ab")
    assert [outcome[:2] for outcome in outcomes] == [(8, 8)] * 2
    assert any(f"{name} is damaged, so another host's copy was read" in text for text in outcomes[0][2])


def harm(folder, names, chance):
    """Loses hosts and files at random. Returns the hosts to resume on, and the newest step that they can give."""
    needed = {step: {"manifest"}.union(*(shards_on(folder / host, step) for host in names)) for step in (8, 10)}
    survivors = [host for host in sorted(set(names)) if chance.random() > 0.15]
    flaws = collections.defaultdict(list)  # of each copy: the blocks that it lacks
    rate = chance.choice([0, 0.1, 0.3])
    for file in (file for host in survivors for file in sorted((folder / host).glob("step-*/*"), key=without_id)):
        step, is_shard = int(file.parent.name.split("-")[1]), file.suffix == ".safetensors"
        fate = chance.choice(["gone", "cut", FIRST_BLOCK, OTHER_BLOCK]) if chance.random() < rate else None
        if fate in ("gone", "cut"):
            file.unlink() if fate == "gone" else os.truncate(file, 100)
        elif fate:
            flip(file, fate if is_shard else fate % file.stat().st_size)
        if not fate or (is_shard and isinstance(fate, int)):
            flaws[step, file.name if is_shard else "manifest"].append({fate} - {None})

    def is_whole(step):
        return all(flaws[step, name] and not set.intersection(*flaws[step, name]) for name in needed[step])

    again = survivors + chance.choices(
        [*survivors, "new", "newer"], k=chance.randint(not survivors, 6 - len(survivors))
    )
    return chance.sample(again, len(again)), max(filter(is_whole, needed), default=6)


def without_id(file):
    return file.parent.name[:13], file.name[32:]


def lose_at_random(root, seeds):
    groups = {count: dist.new_group(range(count)) for count in range(1, 7)}
    rank, steps = dist.get_rank(), []
    for seed in seeds:
        folder, chance = root / str(seed), random.Random(seed)
        names = chance.choices("abcd", k=chance.randint(2, 6))
        if rank < len(names):
            go_through(manager_on(folder, names, groups[len(names)]), [6, 8, 10], groups[len(names)])
        dist.barrier()
        told = [harm(folder, names, chance) if rank == 0 else None]
        dist.broadcast_object_list(told)
        again, newest = told[0]
        if rank < len(again):
            assert resume(manager_on(folder, again, groups[len(again)]), groups[len(again)])[:2] == (newest,) * 2, seed
        on_first(lambda folder=folder: shutil.rmtree(folder))
        steps.append(newest)
    return steps


def test_the_step_resumed_is_the_newest_that_could_be_had(tmp_path):
    seeds = range(300 if os.environ.get("OPTSTATE_TEST_FULL") else 24)
    assert set(run_ranks(6, lose_at_random, tmp_path, seeds, timeout=1200)[0]) == {6, 8, 10}


def save_with_a_full_disk(folder, is_of_receiver):
    """A limit on the size of files stands in for it. The run's folder gets small ones only."""
    manager = manager_on(folder, "ab")
    go_through(manager, [2, 4])
    state = {"step": 6} | ({"large": torch.zeros(1 << 20)} if dist.get_rank() == 0 else {})
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if dist.get_rank() == is_of_receiver:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, -1))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [manager.step(state, step).result() for step in ([8, 12] if is_of_receiver else [8])]
    resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
    dist.barrier()
    kept = local_steps(manager.local)
    go_through(manager, [14])
    return results, [str(each.message) for each in caught], kept, resume(manager)


@pytest.mark.parametrize("is_of_receiver", [False, True])
def test_a_full_disk_costs_the_tier_one_step(tmp_path, is_of_receiver):
    for results, texts, kept, outcome in run_ranks(2, save_with_a_full_disk, tmp_path, is_of_receiver):
        assert results == [None, tmp_path / "run/step-00000012"][: 1 + is_of_receiver]
        assert len(texts) == len(results) and all(f"on rank {is_of_receiver:d}" in text for text in texts)
        assert kept == [4]
        assert outcome == (14, 14, [])
    assert steps_in(tmp_path / "run") == [12] * is_of_receiver


def save_what_differs(folder):
    manager = manager_on(folder, "ab")
    go_through(manager, [2])
    for step in 4, 6:
        with pytest.raises(optstate.ArgumentError, match="differ between ranks"):
            manager.step(state_at(step) | {"own": dist.get_rank()}, step).result()
    with pytest.raises(optstate.ArgumentError, match="managers differ"):
        manager_on(folder, "ab", save_every=1 + dist.get_rank(), local_every=1, dir=folder / "other").step({}, 1)
    return resume(manager)


def test_a_local_save_refuses_what_any_save_does(tmp_path):
    assert run_ranks(2, save_what_differs, tmp_path) == [(2, 2, [])] * 2


def count_keys(folder):
    manager, store, counts = manager_on(folder, "abc"), dist.distributed_c10d._get_default_store(), []
    for step in 2, 4, 8:
        go_through(manager, [step])
        resume(manager)
        dist.barrier()
        counts.append(len(os.listdir("/proc/self/fd")) + store.num_keys())
        dist.barrier()
    return counts


def test_saves_and_resumes_leave_no_key_or_connection_behind(tmp_path):
    assert all(counts[1] == counts[2] for counts in run_ranks(3, count_keys, tmp_path))


@pytest.mark.parametrize("sizes", [[1], [3], [1, 1], [4, 1, 2], [2] * 9])
def test_each_rank_has_a_receiver_on_another_host_and_each_leader_a_way_to_rank_0(sizes):
    names = [host for host, size in enumerate(sizes) for _ in range(size)]
    roles = hosts.roles_of(members := hosts.group(names))
    for rank, role in enumerate(roles):
        assert (role.receiver is None) == (len(sizes) == 1)
        assert role.receiver is None or (names[role.receiver] != names[rank] and rank in roles[role.receiver].senders)
    reached = [0]
    for leader in reached:
        assert all(roles[child].parent == leader for child in roles[leader].children)
        reached += roles[leader].children
    assert sorted(reached) == [host[0] for host in members]


def test_finding_replicas_among_many_ranks_takes_memory_in_proportion_and_short_answers():
    peaks = []
    for ranks in 1024, 4096:
        offers = [replicas._packed(np.array([0, 2 + 2 * (rank % 8), 100 + 2 * rank])) for rank in range(ranks)]
        tracemalloc.start()
        verdict = replicas._find_teams(offers)[13]
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        teams = sorted(replicas._ranks_in(packed) for _, packed in verdict["ranks"])
        assert teams == [list(range(ranks)), list(range(5, ranks, 8))]
        assert len(json.dumps(verdict)) < 500
    assert peaks[1] < 5 * peaks[0]


def test_a_link_that_breaks_in_mid_file_is_not_blamed_on_the_disk(tmp_path):
    link = mock.Mock(**{"hear.side_effect": [{}, [("shard", 10)]], "finish.side_effect": LinkError("rank 1 has died")})
    stream = Stream(link)
    with pytest.raises(LinkError):
        stream.receive_files(tmp_path)
    assert stream.disk_failure is None
