"""What each writer keeps of a state that is at the edge of its format, and what it refuses."""

import json
import shutil

import numpy as np
import pytest
import torch

import optstate.torch as ost
from optstate import open as open_checkpoint
from support.cli import inspect, optstate
from support.odd_values import assert_same, every_type
from support.paths import case_path

TRAINERS = {"deepspeed": ["--dp", 2], "neuron": [], "paddle": []}


def trained(optimizer_class=torch.optim.AdamW):
    model = torch.nn.Linear(3, 2)
    optimizer = optimizer_class(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def convert(source, target, *flags, status=0):
    out = source.with_name(target)
    return optstate("convert", source, out, "--to", target, *TRAINERS.get(target, []), *flags, status=status).stderr


def nested(levels):
    return {"d": nested(levels - 1)} if levels else torch.ones(2)


@pytest.mark.parametrize("target", ["torch", "deepspeed", "neuron"])
def test_a_pickle_is_written_only_as_deep_as_it_is_read(target, tmp_path):
    ost.save(trained() | {"deep": nested(88)}, tmp_path / "fits")
    ost.save(trained() | {"deep": nested(89)}, tmp_path / "deeper")
    assert "deep/d/d: it nests deeper" in convert(tmp_path / "deeper", target, status=2)
    convert(tmp_path / "fits", target)
    assert any(name.endswith("deep" + "/d" * 88) for name in inspect(tmp_path / target)["tensors"])


@pytest.mark.parametrize(("key", "fits"), [("k" * 4095, True), ("k" * 4096, False), ("k\0", False)], ids=range(3))
def test_a_dcp_key_is_written_only_if_it_is_read_back(key, fits, tmp_path):
    ost.save({key: torch.ones(2)}, tmp_path / "source")
    said = convert(tmp_path / "source", "dcp", status=0 if fits else 2)
    assert optstate("diff", tmp_path / "source", tmp_path / "dcp") if fits else "starts with k" in said


@pytest.mark.parametrize("through", ["native", "safetensors", "dcp"])
def test_every_type_reaches_torch_load_by_way_of(through, tmp_path):
    torch.save({"values": every_type()}, tmp_path / "source.pt")
    convert(tmp_path / "source.pt", through, "--trust-objects")
    assert "needs weights_only=False" in convert(tmp_path / through, "torch", "--trust-objects")
    assert_same(torch.load(tmp_path / "torch", weights_only=False), {"values": every_type()})


def test_an_array_of_a_torch_file_loads_as_an_array(tmp_path):
    torch.save({"order": np.arange(3)}, tmp_path / "source.pt")
    state = {"order": None}
    ost.load(state, tmp_path / "source.pt")
    assert_same(state, {"order": np.arange(3)})


def test_a_managers_generators_do_not_stand_in_the_way_of_weights_only(tmp_path):
    with ost.CheckpointManager(tmp_path / "run") as manager:
        manager.save(trained(), 1)
    (step,) = (path for path in (tmp_path / "run").iterdir() if path.is_dir())
    optstate("convert", step, tmp_path / "out.pt")
    assert "optstate_rng" in torch.load(tmp_path / "out.pt", weights_only=True)


@pytest.mark.parametrize("target", TRAINERS)
@pytest.mark.parametrize(("optimizer_class", "kind"), [(ost.Adam, "adam"), (ost.AdamW, "adamw")])
def test_the_optimizers_kind_survives(target, optimizer_class, kind, tmp_path):
    ost.save(trained(optimizer_class), tmp_path / "source")
    convert(tmp_path / "source", target, "--exclude", "*/decoupled_weight_decay")
    with open_checkpoint(tmp_path / target) as written:
        assert written.optimizer == kind


def test_deepspeed_refuses_what_an_optimizer_keeps_beside_its_states(tmp_path):
    state = {key: item.state_dict() for key, item in trained().items()}
    torch.save(state | {"optimizer": state["optimizer"] | {"slow_steps": 3}}, tmp_path / "source.pt")
    assert "optimizer/slow_steps would be lost" in convert(tmp_path / "source.pt", "deepspeed", status=2)
    convert(tmp_path / "source.pt", "deepspeed", "--exclude", "optimizer/slow_steps")


def test_joining_tensor_parallel_ranks_does_not_drop_their_client_state(tmp_path):
    source, name = case_path("deepspeed-autotp-tp2-dp2"), "trainer/framework/rank_client_state"
    optstate("convert", source, tmp_path / "source", "--set", f"{name}/1/seed=7")
    assert f"--exclude '{name}/*'" in convert(tmp_path / "source", "deepspeed", "--tp", 1, status=2)
    convert(tmp_path / "source", "deepspeed", "--tp", 1, "--exclude", f"{name}/*")


def test_neurons_trainer_gets_the_step_count_and_the_scheduler(tmp_path):
    ost.save(trained() | {"trainer": {"global_steps": 4}, "scheduler": {"last_epoch": 4}}, tmp_path / "source")
    convert(tmp_path / "source", "neuron")
    assert torch.load(tmp_path / "neuron/scheduler.pt") == {"last_epoch": 4}
    optstate("convert", tmp_path / "neuron", tmp_path / "later", "--to", "neuron", "--set", "trainer/global_steps=9")
    assert json.loads((tmp_path / "later/trainer_state.json").read_text()) == {"global_step": 9}


def test_paddles_powers_survive_neuron(tmp_path):
    source = case_path("paddle-pdparams-adamw")
    optstate("convert", source, tmp_path / "neuron", "--to", "neuron")
    optstate("diff", source, tmp_path / "neuron", "--include", "optimizer/state/*")


def test_a_later_save_of_paddles_own_does_not_get_our_remainder(tmp_path):
    ost.save(trained() | {"epoch": 3}, tmp_path / "source")
    convert(tmp_path / "source", "paddle")
    assert inspect(tmp_path / "paddle")["values"]["epoch"] == 3
    shutil.copy(tmp_path / "paddle/0.metadata", tmp_path / "paddle/1.metadata")
    assert "epoch" not in inspect(tmp_path / "paddle")["values"]
