"""Slips that would otherwise pass for success."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

import optstate
import optstate.torch as ost


def layers(*numbers):
    return torch.nn.ModuleDict({str(number): torch.nn.Linear(2, 2) for number in numbers})


@pytest.mark.parametrize(("path", "advice"), [("ftp://host/run", "local copy"), ("~/run", "expanduser"), ("", "empty")])
@pytest.mark.parametrize("write", [ost.save, ost.async_save, lambda _, path: ost.CheckpointManager(path)])
def test_a_path_that_is_not_the_folder_it_seems_is_refused(tmp_path, monkeypatch, write, path, advice):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(optstate.ArgumentError, match=advice):
        write({"epoch": 1}, path)
    assert not list(tmp_path.iterdir())


def test_a_manager_that_is_given_one_checkpoint_does_not_start_afresh(tmp_path):
    ost.save({"epoch": 1}, tmp_path)
    with ost.CheckpointManager(tmp_path) as manager, pytest.raises(optstate.ArgumentError, match="itself a checkpoint"):
        manager.resume({"epoch": 0})


def test_a_wrong_name_is_a_key_error_that_shows_the_right_one(tmp_path):
    ost.save({"model": layers(0), "step": torch.tensor(3.0)}, tmp_path)
    with optstate.open(tmp_path) as checkpoint:
        with pytest.raises(KeyError, match=r"such as 'model/0\.weight'") as raised:
            checkpoint["0.weight"]
        assert isinstance(raised.value, optstate.Error)
        assert checkpoint.get("0.weight") is None
        assert (float(checkpoint["step"]), int(checkpoint["step"])) == (3.0, 3)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_load_into_an_expanded_view_is_refused(tmp_path):
    ost.save({"first": torch.ones(2), "grid": torch.arange(6.0).view(2, 3)}, tmp_path)
    state = {"first": torch.zeros(2), "grid": torch.zeros(3).expand(2, 3)}
    with pytest.raises(optstate.ArgumentError, match="grid is an expanded view"):
        ost.load(state, tmp_path)
    with pytest.raises(dcp.CheckpointException, match="stride 0"):
        dcp.load(state, storage_reader=ost.StorageReader(tmp_path))
    assert not any(tensor.any() for tensor in state.values())
