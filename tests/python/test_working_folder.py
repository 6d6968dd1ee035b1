"""What was given by a relative path stays where it was when the working folder changes."""

import copy
import os

import pytest
import torch
import torch.distributed.checkpoint as dcp

import optstate
import optstate.torch as ost
from support.paths import CORPUS, case_path
from support.stepping import make_parameters, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "first")
    return tmp_path / "second"


@pytest.mark.parametrize(
    "case", ["dcp-fsdp2-dp3", "deepspeed-zero3-nvme-dp2", "hf-sharded", "neuron-tp2-pp1-xser", "paddle-tp2"]
)
def test_an_open_checkpoint_still_reads(case, monkeypatch):
    monkeypatch.chdir(CORPUS)
    plan = next((CORPUS / case).glob("plan.json"), None)
    with (
        optstate.open(os.path.relpath(case_path(case)), plan=plan) as moved,
        optstate.open(case_path(case), plan=plan) as fixed,
    ):
        os.chdir("/")
        for name, leaf in moved.items():
            if isinstance(leaf, optstate.Tensor):
                assert leaf[...].tobytes() == fixed[name][...].tobytes()


@pytest.mark.parametrize("save", [ost.save, torch.save])
def test_a_namesake_in_the_new_folder_is_not_read(save, elsewhere):
    save({"w": torch.ones(4)}, "saved")
    save({"w": torch.zeros(4)}, elsewhere / "saved")
    with optstate.open("saved") as checkpoint:
        os.chdir(elsewhere)
        assert checkpoint["w"][...].tolist() == [1] * 4


def test_savers_loaders_and_scratch_folders_stay(elsewhere):
    state = {"w": torch.ones(4)}
    writer, reader = ost.StorageWriter("through-dcp"), ost.StorageReader("through-dcp", plan="plan.json")
    (elsewhere.parent / "first/plan.json").write_text("{}")
    optimizer = ost.AdamW(make_parameters(), offload="nvme", offload_dir="offload")
    table = ost.KVEmbedding(4, tier="ssd", path="rows")
    with ost.CheckpointManager("run") as manager:
        pending = ost.async_save(state, "background", snapshot="lazy")
        os.chdir(elsewhere)
        pending.result()
        manager.save({"table": table}, 1)
        assert manager.resume({"table": table}) == 1
    dcp.save(state, storage_writer=writer)
    loaded = {"w": torch.zeros(4)}
    dcp.load(loaded, storage_reader=reader)
    assert loaded["w"].tolist() == [1] * 4
    train(copy.deepcopy(train(optimizer, 1)), 1)
    copy.deepcopy(table).close()
    table.close()
    assert not list(elsewhere.iterdir())
