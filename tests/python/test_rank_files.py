"""Files in which each rank saved its own shards: one is never the whole, and a folder of them is joined."""

import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import optstate.torch as ost
from optstate import ArgumentError
from support.cli import inspect, optstate
from support.paths import CORPUS, case_path
from support.ranks import run_ranks
from support.tensors import read_safetensors
from support.verl_files import tensors_of

MATRIX = torch.arange(35.0).view(5, 7)


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(5, 6), torch.nn.Linear(6, 3))


def save_on_ranks(folder):
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = parallelize_module(network(), mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    cuts = {"grid": [Shard(1), Shard(0)], "nested": [Shard(0), Shard(0)], "copied": [Shard(1), Replicate()]}
    state = {name: distribute_tensor(MATRIX, mesh, placements) for name, placements in cuts.items()}
    state |= {"model": model.state_dict(), "step": 7, "seed": rank, "scale": torch.ones(2)}
    state["optimizer"] = {"state": {0: {"exp_avg": torch.zeros(4)}}, "param_groups": [{"params": [0]}]}
    torch.save(state, folder / "lettered" / f"{'zyxw'[rank]}.bin")
    torch.save({"w": distribute_tensor(MATRIX, mesh, [Replicate()] * 2)}, folder / f"whole{rank}.pt")
    torch.save({"w": DTensor.from_local(MATRIX, mesh, [Partial()] * 2)}, folder / "partial" / f"{rank}.pt")
    writer = dcp.HuggingFaceStorageWriter(str(folder / "sharded"), save_distributed=True)
    dcp.save({"w": state["grid"]}, storage_writer=writer)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "lettered").mkdir(), (folder / "partial").mkdir()
    run_ranks(4, save_on_ranks, folder)
    return folder


def test_a_folder_is_joined_whatever_the_names_and_the_placements(saved):
    tree = ost.read(saved / "lettered", include=["model/*", "grid", "nested", "copied", "step", "scale"])
    wanted = {"model": network().state_dict(), "grid": MATRIX, "nested": MATRIX, "copied": MATRIX}
    torch.testing.assert_close(tree, wanted | {"step": 7, "scale": torch.ones(2)}, rtol=0, atol=0)


def test_what_is_not_proved_to_be_a_copy_is_kept_for_each_rank(saved):
    found = inspect(saved / "lettered")
    assert [found["values"][f"seed/{rank}"] for rank in range(4)] == [0, 1, 2, 3]
    assert sum(name.startswith("optimizer/state/0/exp_avg/") for name in found["tensors"]) == 4


def renamed(case, folder, kinds=("model",)):
    folder.mkdir()
    for kind in kinds:
        for path in case_path(case).glob(f"{kind}_*"):
            shutil.copy(path, folder / f"{kind}-rank{path.stem.rpartition('_')[2]}.pth")
    return folder


@pytest.mark.parametrize("case", ["verl-fsdp1-nomesh-dp2", "verl-fsdp2-hybrid-dp4"])
def test_each_set_of_files_is_a_branch(case, tmp_path):
    found = tensors_of(renamed(case, tmp_path / "in", ("model", "optim")), tmp_path)
    wanted = read_safetensors(CORPUS / case / "expected.safetensors")
    assert [name for name in wanted if name.startswith("model/") and found[name] != wanted[name]] == []
    assert any(name.startswith("optim/state/0/exp_avg") for name in found)


def test_a_folder_with_too_few_or_too_many_files(saved, tmp_path):
    folder = renamed("verl-fsdp2-dp3", tmp_path / "in")
    shutil.copy(folder / "model-rank1.pth", folder / "model-rank7.pth")
    assert "both of rank 1" in optstate("inspect", folder, status=2).stderr
    (folder / "model-rank1.pth").unlink(), (folder / "model-rank7.pth").unlink()
    assert "one of 3 ranks' files" in optstate("inspect", folder, status=2).stderr
    assert "other than Shard and Replicate" in optstate("inspect", saved / "partial", status=2).stderr


PARTS = {
    "flat slices": lambda saved: case_path("verl-fsdp1-dp3") / "optim_world_size_3_rank_0.pt",
    "DTensors": lambda saved: saved / "lettered/z.bin",
    "partial sums": lambda saved: saved / "partial/0.pt",
    "ShardedTensors": lambda saved: shutil.copy(
        next(case_path("verl-fsdp1-nomesh-dp2").glob("model_*")), saved / "a.pt"
    ),
    "safetensors": lambda saved: min((saved / "sharded").rglob("*.safetensors")),
    "renamed safetensors": lambda saved: shutil.copy(
        max((saved / "sharded").rglob("*.safetensors")), saved / "a.safetensors"
    ),
}


@pytest.mark.parametrize("kind", PARTS)
def test_one_ranks_file_is_never_the_whole(kind, saved, tmp_path):
    part, words = PARTS[kind](saved), "only one rank's part"
    assert words in inspect(part)["warnings"][-1]
    for options in ((), ("--to", "hf"), ("--include", "*", "--ignore-checks")):
        assert words in optstate("convert", part, tmp_path / "out", *options, status=2).stderr.partition("error:")[2]
    verified = optstate("verify", part, status=1)
    assert words in verified.stdout + verified.stderr
    with pytest.raises(ArgumentError, match=words):
        ost.load({"w": None, "state": None}, part, strict=False)
    with pytest.raises(ArgumentError, match=words):
        ost.read(part, include="*")
    optstate("convert", part, tmp_path / "out", "--exclude", "other_parts")


def test_a_model_folder_with_one_ranks_weights_is_not_the_whole(tmp_path):
    shutil.copy(case_path("verl-fsdp2-dp3") / "model_world_size_3_rank_0.pt", tmp_path / "pytorch_model.bin")
    with pytest.raises(ArgumentError, match="only one rank's part"):
        ost.read(tmp_path)


def test_a_file_that_has_all_of_its_tensors_is_whole(saved):
    assert torch.equal(ost.read(saved / "whole3.pt")["w"], MATRIX)
    assert "lm_head.weight" in ost.read(case_path("verl-fsdp1-dp1") / "model_world_size_1_rank_0.pt")
