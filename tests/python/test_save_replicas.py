"""Replicas are compared in full, and buffers that differ are kept for each rank."""

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import optstate
import optstate.torch as ost
from support import cli
from support.ranks import run_ranks

SAVES = {
    "blocking": ost.save,
    "eager": lambda state, path: ost.async_save(state, path).result(),
    "lazy": lambda state, path: ost.async_save(state, path, snapshot="lazy").result(),
}


def stepped(make, dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = nn.Linear(700, 900, bias=False).to(dtype)
    optimizer = make(model.parameters(), **options)
    model.weight.grad = torch.ones_like(model.weight)
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def one_element_differs(folder):
    rank, path = dist.get_rank(), folder / "saved"
    ost.save({"n": 1}, path)
    for save in SAVES.values():
        for name in ("weight", "exp_avg", "master", "on an SSD"):
            tier = {"offload": "nvme", "offload_dir": folder / "ssd"} if name == "on an SSD" else {}
            state = stepped(ost.AdamW, torch.bfloat16, **tier)
            weight, held = state["model"].weight, state["optimizer"].state[state["model"].weight]
            if tier:
                weight.grad[431, 77] += rank == 2
                state.pop("model"), state["optimizer"].step()
            elif rank == 2:
                held.get(name, weight).view(torch.int16 if name == "weight" else torch.int32)[431, 77] ^= 1
            with pytest.raises(optstate.MismatchError, match=rf"{'exp_avg' if tier else name} \(ranks 0 and 2\)"):
                save(state, path)
    with pytest.raises(dcp.CheckpointException, match=r"model\.0\.codes \(ranks 0 and 1\)\nGive"):
        dcp.save({"model": expert(rank).state_dict()}, storage_writer=ost.StorageWriter(path))
    dist.barrier()
    assert list(optstate.open(path)) == ["n"]
    assert len(list(path.iterdir())) == 1

    for save in SAVES.values():
        values = torch.arange(600_000.0).view(1000, 600)
        save({"t": nn.Parameter(values.t().contiguous().t() if rank else values)}, path)
        swapped = torch.arange(2.0).repeat_interleave(1 << 16).roll(rank << 16)  # whole blocks of the hash
        with pytest.raises(optstate.MismatchError):
            save({"t": swapped}, path)


def test_one_differing_element_fails_every_kind_of_save_and_strides_do_not(tmp_path):
    run_ranks(3, one_element_differs, tmp_path)


def normed():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model.register_buffer("average", torch.zeros(4, 3).t())
    return model


def expert(fill):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    nn.init.ones_(model[0].weight), nn.init.ones_(model[0].bias)
    model[0].register_buffer("codes", torch.zeros(300, 300, dtype=torch.int8))
    model[0].codes[123, 45] = fill
    model[0].register_buffer("zero_point", torch.tensor(fill))
    model[1].running_mean += fill
    return model


def save_and_load_buffers(folder):
    rank = dist.get_rank()
    model = nn.parallel.DistributedDataParallel(normed())
    model(torch.randn(8, 4) + rank)
    model.module.average += torch.arange(12.0).view(3, 4) + rank
    for save in SAVES.values():
        for name, saved, loaded in (("normed", model, normed()), ("expert", expert(rank + 1), expert(0))):
            save({"model": saved}, folder / name)
            assert ost.load({"model": loaded}, folder / name) == ost.LoadReport()
            torch.testing.assert_close(
                loaded.state_dict(), getattr(saved, "module", saved).state_dict(), rtol=0, atol=0
            )
    ost.save({"model": model, "ema": normed()}, folder / "two")
    ost.load({"model": (averaged := normed())}, folder / "two", model="ema")
    assert not averaged[1].running_mean.any()
    late = expert(0)
    late[0].codes = late[1].running_mean = None
    ost.load({"model": late}, folder / "expert")
    assert late[0].codes.sum() == late[1].running_mean[0] == rank + 1

    def halves(fill):
        model = nn.Module()
        model.register_buffer("running_sum", ost.mark_shard(torch.full((2,), fill), (4,), (rank // 2 * 2,)))
        return model

    ost.save(halves(rank + 1.0), folder / "halves")
    ost.load(loaded := halves(0.0), folder / "halves")
    assert loaded.running_sum.tolist() == [rank + 1.0] * 2
    counted = nn.Module()
    counted.register_buffer("calls", torch.tensor(rank + 5))
    ost.save({"model": counted}, folder / "counted")
    return {key: item.tolist() for key, item in model.module.state_dict().items()}


@pytest.fixture(scope="module")
def saved_buffers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("buffers")
    states = run_ranks(3, save_and_load_buffers, folder)
    assert states[0]["1.running_mean"] != states[1]["1.running_mean"]
    return folder, states[0]


def test_statistics_load_on_another_count_and_export_as_rank_0s(saved_buffers, tmp_path):
    folder, first = saved_buffers
    model = normed()
    assert ost.load({"model": model}, folder / "normed") == ost.LoadReport()
    assert {key: item.tolist() for key, item in model.state_dict().items()} == first
    cli.optstate("convert", folder / "normed", tmp_path / "hf", "--to", "hf")
    exported = safetensors.torch.load_file(tmp_path / "hf/model.safetensors")
    assert {key: item.tolist() for key, item in exported.items()} == first

    counted = nn.Module()
    counted.register_buffer("calls", torch.tensor(0))
    with pytest.warns(optstate.CheckpointWarning, match="model/calls differed"):
        ost.load({"model": counted}, folder / "counted")
    assert counted.calls == 5


def load_expert(path):
    model = expert(0)
    ost.load({"model": model}, path)
    return model[0].codes.sum().item()


def test_an_experts_buffer_is_never_another_ranks(saved_buffers, tmp_path):
    path = saved_buffers[0] / "expert"
    model = expert(0)
    with pytest.raises(optstate.MismatchError, match=r"model/0\.codes: this buffer differed between the 3 ranks"):
        ost.load({"model": model}, path)
    report = ost.load({"model": model}, path, strict=False)
    assert report.missing == report.per_rank == ["model/0.codes", "model/0.zero_point"]
    assert (model[0].codes.sum(), model[0].zero_point, model[1].running_mean[0]) == (0, 0, 1)

    for target in ("hf", "deepspeed"):
        assert "codes" in cli.optstate("convert", path, tmp_path / target, "--to", target, status=2).stderr
    cli.optstate("convert", path, tmp_path / "all.pt")
    assert run_ranks(3, load_expert, tmp_path / "all.pt") == [1, 2, 3]
