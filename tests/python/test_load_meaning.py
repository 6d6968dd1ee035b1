"""ost.load and ost.StorageReader take each weight's own master, and find models and optimizers under any key."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

import optstate
import optstate.torch as ost
from support.paths import ROOT
from support.ranks import run_ranks
from support.stepping import assert_same_snapshots, parameters_of, snapshot, train
from support.tensors import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def layer(dtype=torch.bfloat16):
    return nn.Linear(6, 6, bias=False).to(dtype)


def master_of(optimizer, parameter):
    master = optimizer.state[parameter]["master"]
    assert not torch.equal(master, parameter.float())
    return master


def wide_weights(path, *keys):
    """The fp32 `weight` under a path of keys, which every loader must agree on."""
    module, tensors = layer(torch.float32), [torch.zeros(6, 6), torch.zeros(6, 6)]
    states = [module, {"weight": tensors[0]}, {"weight": tensors[1]}]
    for key in reversed(keys):
        states = [{key: state} for state in states]
    for state in states[:2]:
        assert not ost.load(state, path, strict=False, collective=False).missing
    dcp.load(states[2], storage_reader=ost.StorageReader(path), no_dist=True)
    for tensor in tensors:
        assert_same_bits(tensor, module.weight)
    return module.weight


@pytest.mark.parametrize("save", [ost.save, lambda *both: ost.async_save(*both, snapshot="lazy").result()])
def test_each_weight_takes_its_own_master_under_any_keys(save, tmp_path):
    first, second, third, loose = layer(), layer(), layer(), layer().weight
    shared = train(ost.AdamW([first.weight, second.weight, loose]), 2)
    own = train(ost.Lion(third.parameters()), 2)
    twin = copy.deepcopy(third)  # no evidence tells it from the one that is trained
    nets = {"a/b": first, "c": second}
    save({"opts": [shared, own], "model": twin, "nets": nets, "online": third, "x": {"weight": loose}}, tmp_path)
    assert_same_bits(wide_weights(tmp_path, "nets", "a/b"), master_of(shared, first.weight))
    assert_same_bits(wide_weights(tmp_path, "nets", "c"), master_of(shared, second.weight))
    assert_same_bits(wide_weights(tmp_path, "x"), master_of(shared, loose))
    assert_same_bits(wide_weights(tmp_path, "online"), master_of(own, third.weight))
    assert_same_bits(wide_weights(tmp_path, "model"), twin.weight.float())


def test_a_live_optimizer_does_not_bring_another_models_master(tmp_path):
    online, averaged, wide = layer(), layer(), layer(torch.float32)
    ost.save({"model": averaged, "online": online, "optimizer": train(ost.AdamW(online.parameters()), 1)}, tmp_path)
    ost.load({"model": wide, "optimizer": torch.optim.AdamW(wide.parameters())}, tmp_path)
    assert_same_bits(wide.weight, averaged.weight.float())


def test_a_weight_of_two_modules_takes_its_master_in_either_order(tmp_path):
    body, head, wide_body, wide_head = layer(), layer(), layer(torch.float32), layer(torch.float32)
    head.weight, wide_head.weight = body.weight, wide_body.weight
    optimizer = train(ost.AdamW(body.parameters()), 2)
    ost.save({"body": body, "head": head, "optimizer": optimizer}, tmp_path)
    for state in ({"body": wide_body, "head": wide_head}, {"head": wide_head, "body": wide_body}):
        wide_body.weight.detach().zero_()
        ost.load(state, tmp_path)
        assert_same_bits(wide_body.weight, master_of(optimizer, body.weight))


def test_a_state_dict_beside_a_named_optimizer_keeps_its_masters(tmp_path):
    model = layer()
    optimizer = train(ost.AdamW(model.named_parameters()), 2)
    ost.save({"model": model.state_dict(), "optimizer": optimizer}, tmp_path)
    assert_same_bits(wide_weights(tmp_path, "model"), master_of(optimizer, model.weight))


def save_stage(folder):
    stage, rank = layer(), dist.get_rank()
    optimizer = train((ost.AdamW, ost.Lion)[rank](stage.parameters()), 2)
    with ost.CheckpointManager(folder, sigterm=False) as manager:
        manager.save({f"stage{rank}": stage, f"optimizer{1 - rank}": optimizer}, 1)
    return master_of(optimizer, stage.weight)


def test_pipeline_stages_each_record_their_own(tmp_path):
    for rank, master in enumerate(run_ranks(2, save_stage, tmp_path)):
        assert_same_bits(wide_weights(tmp_path / "step-00000001", f"stage{rank}"), master)


def outside_class(name, base, fields, **settings):
    """It keeps fp32 states for any parameter, and counts its steps in a Python number."""

    def start(self, parameters):
        torch.optim.Optimizer.__init__(self, parameters, settings)

    def step(self):
        for parameter in parameters_of(self):
            self.state[parameter] = {field: 3 if field == "step" else torch.randn(parameter.shape) for field in fields}

    return type(name, (base,), {"__init__": start, "step": step})


ADAM = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8}


@pytest.mark.parametrize("through", ["ost.save", "torch.save"])
@pytest.mark.parametrize(
    "kind",
    [
        outside_class("Adam", torch.optim.Optimizer, ["m", "v"], **ADAM),
        outside_class("AdamW", torch.optim.Optimizer, ["exp_avg", "exp_avg_sq", "master"], **ADAM),
        outside_class("Muon", torch.optim.Optimizer, ["momentum_buffer", "step"], lr=0.1, momentum=0.9),
        outside_class("SGD", torch.optim.SGD, ["velocity", "step"], lr=0.1, momentum=0.9),
        outside_class("Lion", torch.optim.Optimizer, ["beta1_pow_acc", "beta2_pow_acc"], lr=0.1),
    ],
)
def test_an_unknown_optimizer_loads_as_it_is(kind, through, tmp_path):
    model, path = layer(), tmp_path / "saved"
    saved, loaded = kind(model.parameters()), kind(model.parameters())
    saved.step()
    if through == "ost.save":
        ost.save({"model": model, "optimizer": saved}, path)
    else:
        torch.save({"model": model.state_dict(), "optimizer": saved.state_dict()}, path)
    ost.load({"model": model, "optimizer": loaded}, path)
    torch.testing.assert_close(loaded.state[model.weight], saved.state[model.weight], rtol=0, atol=0)
    assert list(map(type, loaded.state[model.weight].values())) == list(map(type, saved.state[model.weight].values()))
    if "master" not in saved.state[model.weight]:
        with optstate.open(path) as checkpoint:
            assert checkpoint.optimizer is None
        with pytest.raises(optstate.MismatchError):
            ost.load({"model": model, "optimizer": torch.optim.Adam(model.parameters())}, path)


class Renamed(torch.optim.RMSprop):
    pass


class Logging(torch.optim.AdamW):
    def step(self):
        return super().step()


def test_a_subclass_is_of_its_bases_kind_or_takes_its_state(tmp_path):
    model = layer()
    ost.save({"model": model, "optimizer": train(Renamed(model.parameters()), 1)}, tmp_path)
    with optstate.open(tmp_path) as checkpoint:
        assert checkpoint.optimizer == "rmsprop"
    with pytest.raises(optstate.MismatchError, match=r"rmsprop.*Logging"):
        ost.load({"model": model, "optimizer": Logging(model.parameters())}, tmp_path)
    ost.save({"model": model, "optimizer": train(ost.AdamW(model.parameters()), 2)}, tmp_path)
    optimizer = Logging(model.parameters())
    with pytest.warns(optstate.CheckpointWarning):
        ost.load({"model": model, "optimizer": optimizer}, tmp_path)
    assert "master" not in train(optimizer, 1).state[model.weight]
    assert optimizer.state[model.weight]["step"] == 3


def test_the_storage_reader_refuses_another_kind(tmp_path):
    model = layer(torch.float32)
    ost.save({"model": model, "adamw": train(torch.optim.AdamW(model.parameters()), 1)}, tmp_path)
    state = {"adamw": get_optimizer_state_dict(model, torch.optim.SGD(model.parameters(), lr=0.5))}
    with pytest.raises(dcp.CheckpointException, match="has the state of adamw"):
        dcp.load(state, storage_reader=ost.StorageReader(tmp_path))


def run(steps=0):
    model = layer(torch.float32)
    return {"model": model, "optimizer": train(torch.optim.AdamW(model.parameters()), steps)}


@pytest.mark.parametrize(
    "arrange",
    [
        lambda model, optimizer: {"state_dict": model, "optimizer_states": [optimizer]},
        lambda model, optimizer: {"model_state_dict": model, "optimizer_state_dict": optimizer},
        lambda model, optimizer: {"app": {"net": model, "optim": optimizer, "seen": 5}},
    ],
)
def test_they_are_found_under_other_keys(arrange, tmp_path):
    saved, loaded = run(2), run()
    torch.save(arrange(saved["model"].state_dict(), saved["optimizer"].state_dict()), tmp_path / "saved.pt")
    ost.load(loaded, tmp_path / "saved.pt")
    assert_same_snapshots(snapshot(loaded["optimizer"]), snapshot(saved["optimizer"]))


def test_of_several_none_is_guessed_and_each_can_be_chosen(tmp_path):
    first, second, loaded = run(1), run(2), run()
    with ost.CheckpointManager(tmp_path) as manager:
        path = manager.save({"g": first, "d": second}, 1).result()
        with pytest.raises(optstate.MismatchError, match=r"'g/model', 'd/model'.*model='g/model'"):
            ost.load(loaded["model"], path)
        manager.resume(loaded, model="d/model", optimizer="d/optimizer")
    assert_same_snapshots(snapshot(loaded["optimizer"]), snapshot(second["optimizer"]))
    ost.load({**loaded, "d": run()}, path)  # the only ones that are left
    assert_same_snapshots(snapshot(loaded["optimizer"]), snapshot(first["optimizer"]))
    plain = {"model": {"weight": torch.zeros(6, 6)}}
    dcp.load(plain, storage_reader=ost.StorageReader(path, model="d/model"))
    with optstate.open(path, model="d/model") as checkpoint:
        assert checkpoint["model/weight"][...].tolist() == plain["model"]["weight"].tolist()
    assert_same_bits(plain["model"]["weight"], second["model"].weight)


def test_an_averaged_copy_does_not_stand_in_for_a_model_that_is_missing(tmp_path):
    ost.save({"model": layer(), "ema": layer()}, tmp_path / "both")
    ost.save({"ema": layer()}, tmp_path / "one")
    assert ost.load(layer(), tmp_path / "both", exclude="model/*", strict=False).missing == ["model/weight"]
    assert ost.load({"model": layer(), "ema": layer()}, tmp_path / "one", strict=False).missing == ["model/weight"]


def test_a_flattened_optimizer_is_nested_for_ost_load_and_stays_flat_for_dcp(tmp_path):
    def flat(state):
        options = StateDictOptions(flatten_optimizer_state_dict=True)
        return {"adamw": get_optimizer_state_dict(*state.values(), options=options)}

    saved, loaded = run(2), run()
    dcp.save({"model": saved["model"].state_dict(), **flat(saved)}, checkpoint_id=tmp_path)
    ost.load({"model": loaded["model"], "adamw": loaded["optimizer"]}, tmp_path)
    assert_same_snapshots(snapshot(loaded["optimizer"]), snapshot(saved["optimizer"]))
    state = flat(run())
    dcp.load(state, storage_reader=ost.StorageReader(tmp_path))
    assert_same_bits(state["adamw"]["state.weight.exp_avg"], flat(saved)["adamw"]["state.weight.exp_avg"])


def module_with(weights):
    root = nn.Module()
    for name, tensor in sorted(weights.items(), reverse=True):  # the embedding before its tied head
        *path, last = name.split(".")
        node = root
        for key in path:
            if not hasattr(node, key):
                node.add_module(key, nn.Module())
            node = getattr(node, key)
        node.register_parameter(last, nn.Parameter(torch.zeros_like(tensor)))
    return root


@pytest.mark.parametrize("case", ["dcp-app-key-dp2", "dcp-flat-optimizer-dp2"])
def test_fsdp2_runs_in_other_layouts_resume(case):
    folder = ROOT / "tests/inputs" / case
    expected = load_file(folder / "expected.safetensors")
    model = module_with({name[6:]: tensor for name, tensor in expected.items() if name.startswith("model/")})
    model.lm_head.weight = model.model.embed_tokens.weight
    optimizer = torch.optim.AdamW(model.parameters())
    ost.load({"model": model, "optimizer": optimizer}, folder / "checkpoint")
    for name, parameter in model.named_parameters():
        assert_same_bits(parameter, expected[f"model/{name}"])
        assert optimizer.state[parameter]["step"] == 3
        for field in ("exp_avg", "exp_avg_sq"):
            assert_same_bits(optimizer.state[parameter][field], expected[f"optimizer/state/{name}/{field}"])


def test_a_new_rate_reaches_the_scheduler_of_its_own_optimizer(tmp_path):
    def make():
        state = {"g": run(1), "d": run(1)}
        for key, other in ("gd", "dg"):  # each beside the optimizer that it does not drive
            state[other]["schedule"] = torch.optim.lr_scheduler.LambdaLR(state[key]["optimizer"], lambda _: 1)
        return state

    ost.save(make(), tmp_path)
    state = make()
    ost.load(state, tmp_path, set={"g/optimizer/param_groups/*/lr": 0.25})
    for key in "gd":
        train(state[key]["optimizer"], 1)
    for key in "gd":
        state[key]["schedule"].step()
    assert [state[key]["optimizer"].param_groups[0]["lr"] for key in "gd"] == [0.25, 0.001]
