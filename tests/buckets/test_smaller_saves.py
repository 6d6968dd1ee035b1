"""Reuse and compression in a bucket, and the commands that read several checkpoints."""

import pytest
import torch

import optstate
import optstate.torch as ost
from support.buckets import command
from support.frozen import CHANGED_BYTES, FROZEN_BYTES, assert_resumes, lora_state, train_and_save
from support.relay import Answer
from support.runs import manage


def largest_file(step):
    files = step.files()
    return step / max(files, key=files.get)


@pytest.mark.parametrize("compress", [False, True])
def test_what_has_not_changed_is_copied_inside_the_bucket(relay, bucket, compress):
    manager, state = manage(bucket.url, compress=compress), lora_state()
    train_and_save(manager, state, 1, 2)
    for step in 3, 4, 5:
        relay.reset()
        expected = train_and_save(manager, state, step)
        assert sum(request.moved_bytes for request in relay.requests if request.method != "GET") <= 1.1 * CHANGED_BYTES
        assert relay.moved_bytes < FROZEN_BYTES / 2
    for step in range(1, 5):
        (bucket / f"step-{step:08}").clear()
    assert_resumes(manage(bucket.url), 5, expected)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_damaged_object_is_not_copied_on(bucket, restarts):
    manager, state = manage(bucket.url), lora_state()
    train_and_save(manager, state, 1, 2)
    data = bytearray((shard := largest_file(bucket / "step-00000001")).read())
    data[300_000] ^= 1
    shard.write(bytes(data))
    if restarts:
        (manager := manage(bucket.url)).resume(state)
    assert_resumes(manage(bucket.url), 3, train_and_save(manager, state, 3))
    assert [command("verify", manager.path(step)) for step in (1, 2, 3)] == [1, 0, 0]


def test_a_store_that_refuses_to_copy_is_sent_the_bytes(relay, bucket):
    manager, state = manage(bucket.url), lora_state()
    train_and_save(manager, state, 1, 2)
    relay.reset(lambda request: Answer(403, "AccessDenied") if request.headers["x-amz-copy-source"] else None)
    assert_resumes(manage(bucket.url), 3, train_and_save(manager, state, 3))
    assert any(request.headers["x-amz-copy-source"] for request in relay.requests)


def test_a_compressed_checkpoint_is_sent_once_and_fetched_in_few_requests(relay, bucket):
    master = torch.randn(4096, 2048)
    state = {"master": master, "weight": master.bfloat16()}
    ost.save(state, bucket.url, compress=True)
    assert sum(bucket.files().values()) <= relay.moved_bytes < 0.86 * master.nbytes
    relay.reset()
    ost.load(again := {name: torch.empty_like(tensor) for name, tensor in state.items()}, bucket.url)
    assert all(torch.equal(again[name], state[name]) for name in state)
    assert len(relay.requests) < 30, relay.requests


def test_an_average_and_a_plot_go_from_a_bucket_to_a_bucket(relay, bucket):
    models = [torch.nn.Linear(2048, 2048) for _ in range(3)]
    manager = manage(f"{bucket}/run")
    for step, model in enumerate(models):
        manager.save({"model": model}, step).result()
    relay.reset()
    optstate.average([manager.path(step) for step in range(3)], f"{bucket}/mean", compress=True)
    assert len(relay.requests) < 100, relay.requests
    expected = sum(model.weight.double() for model in models) / 3
    assert torch.equal(ost.read(f"{bucket}/mean")["model"]["weight"], expected.float())
    assert command("plot", bucket / "run", bucket / "run.png") == 0
    assert (bucket / "run.png").read().startswith(b"\x89PNG")
