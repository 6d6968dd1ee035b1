"""A run whose output_dir is in a bucket. tests/buckets/test_trainers.py starts this, and the server."""

import json
import os
import uuid

import pytest
import transformers
from small_runs import OURS, STOCK, Killed, assert_same, gpt2, kill_after, state_of, train, weights, with_lora

import optstate
from support import servers
from support.buckets import Folder


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    servers.require_offline()
    monkeypatch.chdir(tmp_path)
    yield Folder(servers.client_of(os.environ["AWS_ENDPOINT_URL"]), "test", uuid.uuid4().hex[:8])
    assert not any(entry.name.startswith("s3:") for entry in tmp_path.iterdir())


def steps_in(bucket):
    return sorted({int(name.split("/")[0][11:]) for name in bucket.files() if name.startswith("checkpoint-")})


@pytest.mark.parametrize("lora", [False, True])
def test_a_killed_run_goes_on_exactly(bucket, tmp_path, lora):
    def model():
        return with_lora(gpt2()) if lora else gpt2()

    expected = state_of(train(STOCK, tmp_path / "stock", model()))
    with pytest.raises(Killed):
        train(OURS, bucket, model(), callbacks=[kill_after(5)], save_total_limit=2)
    assert steps_in(bucket) == [3]
    assert_same(state_of(train(OURS, bucket, model(), resume=True, save_total_limit=2)), expected)
    assert steps_in(bucket) == [6, 8]
    assert_same(state_of(train(OURS, tmp_path / "local", model(), resume=bucket / "checkpoint-6")), expected)


def test_a_stock_checkpoint_resumes_from_a_bucket(bucket, tmp_path):
    expected = state_of(train(STOCK, tmp_path / "stock"))
    (bucket / "checkpoint-3").upload(tmp_path / "stock/checkpoint-3")
    assert_same(state_of(train(OURS, bucket, gpt2(seed=1), resume=True)), expected)


def test_the_best_model_is_kept_loaded_and_exported(bucket, tmp_path):
    best = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True, "save_total_limit": 1}
    best |= {"metric_for_best_model": "loss", "greater_is_better": True}
    stock, ours = train(STOCK, tmp_path / "stock", **best), train(OURS, bucket, **best)
    assert_same(weights(ours.model), weights(stock.model))
    name = os.path.basename(stock.state.best_model_checkpoint)
    assert ours.state.best_model_checkpoint == f"{bucket}/{name}"
    assert json.loads((bucket / name / "trainer_state.json").read())["best_model_checkpoint"] == f"{bucket}/{name}"
    ours.save_model()
    exported = transformers.GPT2LMHeadModel.from_pretrained(bucket.download(tmp_path / "down"))
    assert_same(weights(exported), weights(stock.model))


def test_what_only_the_stock_trainer_writes_is_refused(bucket):
    with pytest.raises(optstate.ArgumentError, match="Use a local folder"):
        train(OURS, bucket, save_on_each_node=True)
