"""Code written for torch.distributed.checkpoint, with ost.StorageWriter and ost.StorageReader."""

import fractions

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import optstate.torch as ost
from support.cli import inspect, optstate
from support.paths import CORPUS, case_facts, case_path
from support.ranks import run_ranks
from support.tensors import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def sharded_run(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.LayerNorm(7), torch.nn.Linear(7, 2))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return model, torch.optim.AdamW(model.parameters(), lr=0.01 * (seed + 1))


def whole(tree):
    if isinstance(tree, dict):
        return {key: whole(item) for key, item in tree.items()}
    return tree.full_tensor() if isinstance(tree, DTensor) else tree


def train_and_save(folder):
    model, optimizer = sharded_run(0)
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
    for step in range(3):
        model(torch.randn(4, 5)).square().sum().backward()
        optimizer.step()
        weights, moments = get_state_dict(model, optimizer)
        state = {"model": weights, "optimizer": moments, "step": step, "mixed": [torch.ones(2), 5]}
        state[f"own{dist.get_rank()}"] = dist.get_rank()
        dcp.save(state, storage_writer=ost.StorageWriter(folder / "cached"), planner=planner)
    dcp.async_save(state, storage_writer=ost.StorageWriter(folder / "async")).result()
    dcp.save(state, storage_writer=ost.StorageWriter(), checkpoint_id=folder / "plain")
    dcp.save(state, checkpoint_id=folder / "stock")
    return whole(state)


def resume(path):
    model, optimizer = sharded_run(1)
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments, "step": None, "own2": None}
    dcp.load(state, storage_reader=ost.StorageReader(path))
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    return whole(get_state_dict(model, optimizer)[0]), whole(get_state_dict(model, optimizer)[1]), whole(state)


def test_fsdp2_saves_on_three_ranks_and_loads_on_two(tmp_path):
    saved = run_ranks(3, train_and_save, tmp_path)[0]
    for name in ("cached", "async", "plain"):
        assert inspect(tmp_path / name)["format"] == "native"
        optstate("diff", tmp_path / name, tmp_path / "stock")
    assert [name for name in inspect(tmp_path / "plain")["tensors"] if name.startswith("model/")] == [
        f"model/{name}" for name in saved["model"]
    ]
    for weights, moments, state in run_ranks(2, resume, tmp_path / "cached"):
        torch.testing.assert_close(weights, saved["model"], rtol=0, atol=0)
        torch.testing.assert_close(moments["state"], saved["optimizer"]["state"], rtol=0, atol=0)
        assert moments["param_groups"] == saved["optimizer"]["param_groups"]
        assert (state["step"], state["own2"]) == (2, 2)


def test_any_value_and_any_strides_round_trip(tmp_path):
    state = {"turned": torch.randn(3, 4).t(), "odd": fractions.Fraction(1, 3), "pair": (torch.ones(2), "x"), "n": None}
    dcp.save(state, storage_writer=ost.StorageWriter(tmp_path))
    loaded = {"turned": torch.zeros(4, 6)[:, ::2], "odd": 0, "pair": 0, "n": 1}
    dcp.load(loaded, storage_reader=ost.StorageReader(tmp_path))
    assert_same_bits(loaded["turned"], state["turned"])
    assert (loaded["odd"], loaded["pair"][0].tolist(), loaded["n"]) == (fractions.Fraction(1, 3), [1, 1], None)


def test_a_tuple_in_a_list_stays_one_value(tmp_path):
    dcp.save({"stages": [("warm-up", {"steps": 5})]}, storage_writer=ost.StorageWriter(tmp_path))
    loaded = {"stages": [("none", {"steps": 0})]}
    dcp.load(loaded, storage_reader=ost.StorageReader(tmp_path))
    assert loaded == {"stages": [("warm-up", {"steps": 5})]}


def save_changing_states(folder):
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
    for step, (length, dtype) in enumerate([(2, torch.float16), (2, torch.float16), (3, torch.float16), (3, None)]):
        size = length if dist.get_rank() == 1 else 2
        state = {f"own{dist.get_rank()}": torch.full((size,), step + 0.1, dtype=dtype)}
        dcp.save(state, storage_writer=ost.StorageWriter(folder), planner=planner)


def test_a_cached_plan_follows_one_ranks_shape_and_a_new_dtype(tmp_path):
    run_ranks(2, save_changing_states, tmp_path)
    loaded = {"own0": torch.zeros(2), "own1": torch.zeros(3)}
    dcp.load(loaded, storage_reader=ost.StorageReader(tmp_path))
    assert_same_bits(torch.cat(list(loaded.values())), torch.full((5,), 3.1))


def test_a_zero_checkpoint_loads_with_masters_as_weights_and_whole_groups():
    case = "deepspeed-zero2-fp16-offload-dp2"
    expected = load_file(CORPUS / case / "expected.safetensors")
    group = {**torch.optim.AdamW([torch.zeros(1)]).defaults, "params": []}
    shape = expected["model/embed.weight"].shape
    moments = {"exp_avg": torch.zeros(shape), "step": torch.zeros(())}
    state = {
        "model": {"embed.weight": torch.zeros(shape)},
        "optimizer": {"state": {"embed.weight": moments}, "param_groups": [group]},
    }
    dcp.load(state, storage_reader=ost.StorageReader(case_path(case)))
    assert_same_bits(state["model"]["embed.weight"], expected["optimizer/state/embed.weight/master"])
    assert_same_bits(moments["exp_avg"], expected["optimizer/state/embed.weight/exp_avg"])
    values = case_facts(case)["values"]
    assert (moments["step"].item(), list(group["betas"])) == (values["step"], values["betas"][0])


def test_a_flipped_bit_fails_the_load(tmp_path):
    dcp.save({"x": torch.ones(5000)}, storage_writer=ost.StorageWriter(tmp_path))
    (shard,) = tmp_path.glob("*.safetensors")
    data = bytearray(shard.read_bytes())
    data[10000] ^= 4
    shard.write_bytes(data)
    with pytest.raises(dcp.CheckpointException, match=shard.name):
        dcp.load({"x": torch.zeros(5000)}, storage_reader=ost.StorageReader(tmp_path))
