"""Lightning's checkpoints in a bucket. test_trainers.py starts this with s3fs, which Lightning itself needs."""

import os
import uuid

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from optstate.lightning import CheckpointIO
from support import servers
from support.buckets import Folder
from support.lightning_runs import Net, assert_same_outcome, fit


@pytest.mark.parametrize("background", [False, True])
def test_a_run_keeps_its_best_and_last_and_resumes(tmp_path, monkeypatch, background):
    servers.require_offline()
    monkeypatch.chdir(tmp_path)
    bucket = Folder(servers.client_of(os.environ["AWS_ENDPOINT_URL"]), "test", uuid.uuid4().hex[:8])

    def run(folder, plugins, epochs, resume=None):
        keeper = ModelCheckpoint(str(folder), monitor="score", save_top_k=2, save_last=True, every_n_train_steps=2)
        return fit(tmp_path, Net(), resume, plugins=plugins, callbacks=[keeper], max_epochs=epochs)

    expected = run(tmp_path / "stock", [], 3)
    run(bucket, [CheckpointIO(background=background)], 2)
    assert_same_outcome(run(bucket, [CheckpointIO(background=background)], 3, f"{bucket}/last.ckpt"), expected)
    assert {name.partition("/")[0] for name in bucket.files()} == set(os.listdir(tmp_path / "stock"))
    assert os.listdir(tmp_path) == ["stock"]
