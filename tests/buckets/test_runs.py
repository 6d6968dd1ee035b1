"""Training against a bucket: background saves, the manager, ranks, tables and DCP's plug-ins."""

import concurrent.futures

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard

import optstate
import optstate.torch as ost
from support import tiers
from support.buckets import command, on_ranks
from support.runs import manage, marked, resumed, saved, statuses
from support.training import Net, assert_same_state, fresh, train, trained, two_groups, whole_state


def steps_in(bucket):
    return sorted(int(name[5:13]) for name in bucket.files() if name.endswith("/optstate.manifest"))


@pytest.mark.parametrize("snapshot", ["eager", "lazy"])
def test_training_goes_on_during_a_background_save(bucket, snapshot):
    state, again = trained(ost.AdamW), fresh(ost.AdamW)
    expected = whole_state(**state)
    pending = ost.async_save(state, bucket.url, snapshot=snapshot)
    train(**state)
    pending.result()
    ost.load(again, bucket.url)
    assert_same_state(whole_state(**again), expected)
    assert torch.equal(ost.read(bucket.url)["model"]["up.weight"], expected["model/up.weight"])


def test_retention_removes_whole_steps(bucket):
    assert resumed(bucket.url) == (0, None)
    with manage(bucket.url, keep=2, keep_every=4, keep_best=("loss", 1)) as manager:
        for step in range(1, 8):
            manager.save(marked(step), step, metrics={"loss": abs(step - 2)})
    assert steps_in(bucket) == [2, 4, 6, 7]
    assert len({name.partition("/")[0] for name in bucket.files() if "/" in name}) == 4
    assert manager.latest() == f"{bucket}/step-00000007"
    assert resumed(bucket.url) == (7, 7)


@pytest.mark.parametrize("by_load", [False, True])
def test_a_rollback_abandons_the_later_steps(bucket, by_load):
    saved(bucket.url, 1, 2, 5)
    manager, state = manage(bucket.url), marked()
    ost.load(state, manager.path(2)) if by_load else manager.resume(state, step=2)
    manager.save(state | {"mark": 30}, 3).result()
    assert resumed(bucket.url) == (3, 30)
    assert statuses(bucket) == {1: "whole", 2: "whole", 3: "whole", 5: "abandoned"}


def test_a_job_that_loaded_nothing_may_not_overwrite_the_run(bucket):
    saved(bucket.url, 1, 2)
    with pytest.raises(optstate.ArgumentError, match="has loaded nothing"):
        saved(bucket.url, 2)


def test_a_damaged_step_is_passed_over_and_lost_steps_are_no_new_run(bucket):
    saved(bucket.url, 1, 2)
    first, second = sorted(name for name in bucket.files() if name.endswith(".safetensors"))
    (bucket / second).remove()
    with pytest.warns(optstate.CheckpointWarning, match="step-00000002"):
        assert resumed(bucket.url) == (1, 1)
    (bucket / first).write(b"short")
    with pytest.raises(optstate.CorruptError):
        resumed(bucket.url)


def test_listings_are_paged(bucket, relay):
    saved(bucket.url, 7)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: (bucket / f"log-{number}").write(b""), range(1005)))
    relay.reset()
    assert resumed(bucket.url) == (7, 7)
    assert any("continuation-token" in request.path for request in relay.requests)


def test_the_steps_of_a_long_run_are_read_together_and_once(bucket, relay, tmp_path):
    saved(tmp_path, *range(1, 41))
    bucket.upload(tmp_path)
    relay.delay, manager = 0.02, manage(bucket.url)
    assert manager.resume(marked()) == 40
    assert relay.most_in_flight > 8
    manager.save(marked(), 41).result()
    relay.reset()
    manager.save(marked(), 42).result()
    assert len(relay.requests) < 40


def run_sharded(url, steps):
    model = fully_shard(Net(steps))
    state = {"model": model, "optimizer": torch.optim.AdamW(two_groups(model))}
    with ost.CheckpointManager(url, keep=1, save_every=1) as manager:
        start = manager.resume(state)
        at_start = whole_state(**state)
        for step in range(start + 1, steps + 1):
            train(**state, steps=1, start=step)
            manager.step(state, step)
    return at_start, whole_state(**state)


@pytest.mark.filterwarnings("ignore::optstate.CheckpointWarning")
def test_a_run_resumes_on_other_ranks(bucket):
    _, left = on_ranks(2, run_sharded, bucket.url, 2)[0]
    found, _ = on_ranks(3, run_sharded, bucket.url, 4)[0]
    assert_same_state(found, left)
    assert steps_in(bucket) == [4]


def go_on_in_tiers(folder, url, hosts, last):
    manager = tiers.manager_on(folder, hosts, dir=url)
    step, _, _ = tiers.resume(manager)
    tiers.go_through(manager, range(step + 1, last + 1))
    return step, manager.report and set(manager.report.sources)


def test_the_local_tier_goes_with_a_bucket(bucket, relay, tmp_path):
    on_ranks(2, go_on_in_tiers, tmp_path, bucket.url, "ab", 8)
    relay.reset()
    assert on_ranks(2, go_on_in_tiers, tmp_path, bucket.url, "cb", 10) == [(8, {"peer"}), (8, {"local"})]
    assert not [request for request in relay.requests if request.path.endswith(".safetensors")]
    assert go_on_in_tiers(tmp_path, bucket.url, "d", 0) == (6, {"dir"})


def load_replicas(url):
    state = {"weight": torch.zeros(2_000_000)}
    with pytest.raises(optstate.CorruptError, match="rank00000"):
        ost.load(state, url)
    dist.barrier()


def test_damage_that_one_rank_fetches_is_raised_on_all(bucket):
    ost.save({"weight": torch.ones(2_000_000)}, bucket.url)
    (shard,) = (bucket / name for name in bucket.files() if name.endswith(".safetensors"))
    shard.write(shard.read()[:7_000_000] + b"!" + shard.read()[7_000_001:])
    on_ranks(3, load_replicas, bucket.url)


def test_dcps_plug_ins_take_urls(bucket):
    state = {"weight": torch.randn(5, 3), "step": 7}
    dcp.save(state, storage_writer=ost.StorageWriter(bucket.url), no_dist=True)
    found = {"weight": torch.zeros(5, 3), "step": 0}
    dcp.load(found, storage_reader=ost.StorageReader(bucket.url), no_dist=True)
    assert found["step"] == 7 and torch.equal(found["weight"], state["weight"])


def test_a_table_is_saved_and_loaded(bucket):
    ids, table, again = torch.arange(0, 300_000, 3), ost.KVEmbedding(16, seed=1), ost.KVEmbedding(16, seed=2)
    table(ids).square().sum().backward()
    ost.save({"table": table}, bucket.url)
    assert command("verify", bucket) == 0
    ost.load({"table": again}, bucket.url)
    assert torch.equal(again.eval()(ids), table.eval()(ids))


def test_scratch_space_must_be_local(bucket):
    with pytest.raises(optstate.ArgumentError, match="must be on a local disk"):
        ost.AdamW(Net().parameters(), offload="nvme", offload_dir=bucket.url)
