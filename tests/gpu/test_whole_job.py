"""The whole package in a job that has only NCCL, a default device, and a current stream that is not the default."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import optstate
import optstate.torch as ost
from optstate.torch._core.ranks import Ranks
from support.gpu import run_nccl_ranks
from support.tensors import assert_same_bits
from support.training import Net, assert_same_state, two_groups, whole_state


@contextlib.contextmanager
def awkward_settings(gpu):
    with torch.device(gpu.device), torch.cuda.stream(torch.cuda.Stream(gpu.device)):
        yield


def make_state(optimizer_class, seed):
    model = Net(seed)
    model.up.weight.data = model.up.weight.data.t().contiguous().t()
    optimizer = optimizer_class(two_groups(model), lr=0.01)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    return {
        "model": model,
        "optimizer": optimizer,
        "columns": ost.mark_shard(torch.full((3, 8), float(seed + rank))[:, ::2], (3, 4 * ranks), (0, 4 * rank)),
        "own": ost.PerRank(torch.tensor([seed, rank])),
        "loader": ost.ElasticLoader(list(range(40)), batch_size=2, shuffle=True),
    }


def step(gpu, state):
    gpu.keep_busy()
    for weight in state["model"].parameters():
        weight.grad = torch.randn_like(weight)
    state["optimizer"].step()


def contents(state):
    tensors = whole_state(**state) | {"columns": state["columns"], "own": state["own"].value}
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}


def save_and_load(gpu, folder, optimizer_class):
    saves = {
        "blocking": ost.save,
        "eager": lambda *both: ost.async_save(*both).result(),
        "lazy": lambda *both: ost.async_save(*both, snapshot="lazy").result(),
    }
    for name, save in saves.items():
        saved = make_state(optimizer_class, 0)
        step(gpu, saved)
        save(saved, folder / name)
        loaded = make_state(optimizer_class, 9)
        ost.load(loaded, folder / name)
        assert_same_state(contents(loaded), contents(saved))
        assert {each["step"].device.type for each in loaded["optimizer"].state.values()} == {"cpu"}


def resume(gpu, folder):
    def run(name, last_step, seed):
        state = make_state(ost.AdamW, seed)
        with ost.CheckpointManager(folder / name, save_every=2, snapshot="lazy") as manager:
            for number in range(manager.resume(state) + 1, last_step + 1):
                step(gpu, state)
                manager.step(state, number)
        return contents(state)

    run("broken", 3, seed=0)
    assert_same_state(run("broken", 4, seed=5), run("unbroken", 4, seed=0))


def resume_from_a_peer(gpu, folder):
    saved, loaded, rank = make_state(ost.AdamW, 0), make_state(ost.AdamW, 5), dist.get_rank()
    step(gpu, saved)
    with ost.CheckpointManager(folder / "run", local=folder / f"host{rank}", local_every=1, snapshot="lazy") as manager:
        manager.step(saved, 1)
    with ost.CheckpointManager(folder / "run", local=folder / ("fresh" if rank == 1 else f"host{rank}")) as manager:
        assert manager.resume(loaded) == 1
    assert_same_state(contents(loaded), contents(saved))


def use_dcp(gpu, folder):
    saved, loaded = ({"w": torch.arange(12.0 + seed)[seed:].view(3, 4).t()} for seed in (0, 1))
    gpu.keep_busy()
    saved["w"].mul_(2)
    dcp.save(saved, storage_writer=ost.StorageWriter(folder / "dcp"))
    dcp.load(loaded, storage_reader=ost.StorageReader(folder / "dcp"))
    assert_same_bits(loaded["w"].cpu(), saved["w"].cpu())


def use_table(gpu, folder):
    table, ids = ost.KVEmbedding(4, optimizer="sgd", lr=1.0).cpu(), torch.arange(12)[::2] + dist.get_rank()
    before = table(ids.cpu())
    before.sum().backward()
    ost.save({"table": table}, folder / "table")
    loaded = ost.KVEmbedding(4, optimizer="sgd", lr=1.0).eval()
    ost.load({"table": loaded}, folder / "table")
    with torch.no_grad():
        rows = loaded(ids)
    assert rows.device == gpu.device
    assert_same_bits(rows.cpu(), before - 1)


def fail_on_one_rank(gpu, folder):
    last = dist.get_world_size() - 1
    ost.save({"w": torch.ones(3)}, folder / "small")
    with pytest.raises(optstate.MismatchError, match="shape"):
        ost.load({"w": torch.ones(3 + (dist.get_rank() == last))}, folder / "small")
    assert Ranks().gather("x" * 600 * dist.get_rank()) == ["x" * 600 * rank for rank in range(last + 1)]


def in_awkward_settings(gpu, job, *arguments):
    with awkward_settings(gpu):
        job(gpu, *arguments)


@pytest.mark.parametrize("optimizer_class", [torch.optim.AdamW, ost.AdamW], ids=["stock", "ours"])
def test_every_kind_of_save_loads(tmp_path, optimizer_class):
    run_nccl_ranks(in_awkward_settings, save_and_load, tmp_path, optimizer_class)


@pytest.mark.parametrize("job", [resume, resume_from_a_peer, use_dcp, use_table, fail_on_one_rank])
def test_other_parts(tmp_path, job):
    run_nccl_ranks(in_awkward_settings, job, tmp_path)
