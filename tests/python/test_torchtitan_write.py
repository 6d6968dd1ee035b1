"""--to torchtitan. The real trainer's own folders say which keys it asks for, and PyTorch's reader reads ours."""

import shutil
import string

import pytest
import torch
import torch.distributed.checkpoint as dcp

import optstate.torch as ost
from support.cli import inspect, optstate
from support.paths import case_names, case_path
from support.tensors import assert_same_bits
from support.torchtitan import as_release, save, stored, twin_options

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

FUSED, UNFUSED = "torchtitan-llama-dp3", "torchtitan-llama-dp2-unfused"
TIED, LAST, SPARSE = "torchtitan-llama-tp2-dp2-tied", "torchtitan-llama-last-step", "torchtitan-qwen3-moe-ep2"
NORM = "model.norm.weight"


def write(source, target, *options, status=0):
    return optstate("convert", source, target, "--to", "torchtitan", *options, status=status).stderr


def assert_same(found, expected, name=""):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), name
        for key, item in expected.items():
            assert_same(found[key], item, key)
    elif torch.is_tensor(expected):
        assert_same_bits(found, expected, name)
    else:
        assert (type(found), found) == (type(expected), expected), name


def as_foreign(case, folder, change=lambda state: None):
    """The case as a script for a transformers model would have saved it."""
    state = ost.read(case_path(case), model_layout="hf", hf_config=twin_options(case)[1])
    groups = state["optimizer"]["param_groups"]
    groups[:] = [
        {key: group[key] for key in ("params", "lr", "initial_lr", "betas", "eps", "weight_decay")} for group in groups
    ]
    for group in groups:
        group["decoupled_weight_decay"] = True
    state = {"model": state["model"], "optimizer": state["optimizer"], "global_step": 3}
    change(state)
    torch.save(state, folder / "foreign.pt")
    return folder / "foreign.pt"


def without_place_in_data(state):
    del state["dataloader"]
    state["train_state"]["ntokens_seen"] = 0
    return state


@pytest.mark.parametrize("case", case_names("torchtitan-*"))
def test_its_own_step_is_written_again_as_it_was(case, tmp_path):
    target = tmp_path / ("step-0" if case == LAST else "step-3")
    optstate("convert", case_path(case), tmp_path / "native")
    assert write(tmp_path / "native", target) == ""
    assert_same(stored(target), stored(case_path(case)))


@pytest.mark.parametrize(
    ("case", "needs_like"),
    [
        (FUSED, False),
        (TIED, False),
        (UNFUSED, True),
        ("torchtitan-qwen3-hsdp-w13", True),
        ("torchtitan-qwen3-moe-w13", True),
    ],
)
def test_another_trainers_state_gets_every_key_of_the_live_run(case, needs_like, tmp_path):
    like = ["--like", case_path(case)] if needs_like else []
    warnings = write(as_foreign(case, tmp_path), tmp_path / "step-3", *twin_options(case), *like)
    assert_same(stored(tmp_path / "step-3"), without_place_in_data(stored(case_path(case))))
    assert "--checkpoint.exclude_from_loading dataloader" in warnings
    assert "count of tokens" in warnings
    assert "schedule in its own config" in warnings
    assert ("differ in weight_decay" in warnings) == (case == TIED)


def test_a_tree_that_a_run_saved_in_another_container_is_its_own(tmp_path):
    dcp.save(stored(case_path(FUSED)), storage_writer=ost.StorageWriter(tmp_path / "native"))
    write(tmp_path / "native", tmp_path / "step-3")
    assert_same(stored(tmp_path / "step-3"), stored(case_path(FUSED)))


def test_a_runs_own_objects_stay_and_need_trust_only_from_another_container(tmp_path):
    state = stored(case_path(FUSED)) | {"curriculum": {"mix": string.Template("$a"), "weights": torch.ones(2)}}
    write(save(state, tmp_path / "own"), tmp_path / "again")
    assert stored(tmp_path / "again")["curriculum"]["mix"].template == "$a"
    assert "exclude_from_loading curriculum" in write(case_path(FUSED), tmp_path / "new", "--like", tmp_path / "own")
    torch.save(state, tmp_path / "run.pt")
    assert "--trust-objects" in write(tmp_path / "run.pt", tmp_path / "step-3", status=2)
    write(tmp_path / "run.pt", tmp_path / "step-3", "--trust-objects")
    assert "already exists" in write(tmp_path / "own", tmp_path / "run.pt", status=2)


def test_like_fuses_and_splits_the_state_of_its_own_runs(tmp_path):
    assert "--hf-config" in write(case_path(UNFUSED), tmp_path / "no", "--like", case_path(FUSED), status=2)
    warnings = write(case_path(UNFUSED), tmp_path / "fused", "--like", case_path(FUSED), *twin_options(UNFUSED))
    assert "other sizes" in warnings
    assert "is for 2 ranks, and --like's run has 3" in warnings
    assert stored(tmp_path / "fused")["optimizer"].keys() == stored(case_path(FUSED))["optimizer"].keys()
    write(tmp_path / "fused", tmp_path / "step-3", "--like", case_path(UNFUSED))  # the config has come along
    assert_same(stored(tmp_path / "step-3"), stored(case_path(UNFUSED)))


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_an_older_release_gets_its_spelling(release, tmp_path):
    old = save(as_release(stored(case_path(UNFUSED)), release), tmp_path / "old")
    write(old, tmp_path / "again")
    assert_same(stored(tmp_path / "again"), stored(old))
    write(as_foreign(UNFUSED, tmp_path), tmp_path / "foreign", "--like", old, *twin_options(UNFUSED))
    expected = stored(old)
    del expected["dataloader"]
    expected["train_state"] = {"step": 3} | ({"ntokens_seen": 0} if release == "0.2" else {})
    assert_same(stored(tmp_path / "foreign"), expected)


def test_masters_become_the_weights_and_dtype_casts_them(tmp_path):
    def mixed_precision(state):
        for name, weight in state["model"].items():
            state["optimizer"]["state"][name]["master"], state["model"][name] = weight, weight.bfloat16()

    source, expected = as_foreign(FUSED, tmp_path, mixed_precision), without_place_in_data(stored(case_path(FUSED)))
    write(source, tmp_path / "wide", *twin_options(FUSED))
    assert_same(stored(tmp_path / "wide"), expected)
    write(source, tmp_path / "half", "--dtype", "fp16", *twin_options(FUSED))
    assert_same_bits(stored(tmp_path / "half")["norm.weight"], expected["norm.weight"].half())


def test_a_router_without_a_bias_gets_zeros(tmp_path):
    warnings = write(
        as_foreign(SPARSE, tmp_path), tmp_path / "step-3", "--exclude", "*expert_bias*", *twin_options(SPARSE)
    )
    assert "start at zero" in warnings
    expected = without_place_in_data(stored(case_path(SPARSE)))
    for layer in range(2):
        expected[f"layers.{layer}.moe.expert_bias_E"].zero_()
    assert_same(stored(tmp_path / "step-3"), expected)


def test_a_parameter_that_never_had_a_gradient_begins_as_in_adam(tmp_path):
    source = as_foreign(FUSED, tmp_path, lambda state: state["optimizer"]["state"].pop(NORM))
    assert "never had a gradient" in write(source, tmp_path / "step-3", *twin_options(FUSED))
    flat = stored(tmp_path / "step-3")["optimizer"]
    assert [flat[f"state.norm.weight.{kind}"].abs().sum() for kind in ("step", "exp_avg", "exp_avg_sq")] == [0, 0, 0]


def test_a_setting_that_the_source_lacks_is_not_made_up(tmp_path):
    source = as_foreign(FUSED, tmp_path, lambda state: state["optimizer"]["param_groups"][0].pop("weight_decay"))
    hint = "optimizer/param_groups/*/weight_decay="
    assert hint in write(source, tmp_path / "no", *twin_options(FUSED), status=2)
    write(source, tmp_path / "set", *twin_options(FUSED), "--set", f"{hint}0.5")
    assert stored(tmp_path / "set")["optimizer"]["param_groups.norm.weight.weight_decay"] == 0.5
    assert "--like's: weight_decay" in write(
        source, tmp_path / "like", *twin_options(FUSED), "--like", case_path(FUSED)
    )
    assert stored(tmp_path / "like")["optimizer"]["param_groups.norm.weight.weight_decay"] == 0.1


def test_set_moves_the_step_and_says_that_a_rate_does_not_last(tmp_path):
    settings = ["--set", "trainer/global_steps=7", "--set", "optimizer/param_groups/*/lr=0.5"]
    assert "schedule in its own config" in write(case_path(FUSED), tmp_path / "step-7", *settings)
    state = stored(tmp_path / "step-7")
    assert state["train_state"]["step"] == state["lr_scheduler"]["last_epoch"] == 7


def to_sgd(state):
    state["optimizer"]["state"] = {
        name: {"momentum_buffer": own["exp_avg"]} for name, own in state["optimizer"]["state"].items()
    }
    group = state["optimizer"]["param_groups"][0]
    state["optimizer"]["param_groups"] = [{"params": group["params"], "lr": 0.1, "momentum": 0.9, "nesterov": False}]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (to_sgd, [], "--exclude optimizer"),
        (None, ["--exclude", "*/exp_avg_sq"], "--exclude optimizer"),
        (None, ["--exclude", "*/step"], "optimizer/state/*/step=N"),
        (None, ["--like", case_path("dcp-fsdp2-dp3")], "pass a step that torchtitan saved"),
        (None, ["--like", case_path(SPARSE)], "is of another model"),
        (None, ["--like", case_path(TIED)], "only the source trains lm_head.weight"),
        (None, ["--dp", "2"], "loads on any number of ranks"),
    ],
)
def test_what_the_run_could_not_load_rightly_is_refused(change, options, message, tmp_path):
    source = as_foreign(FUSED, tmp_path, change or (lambda state: None))
    assert message in write(source, tmp_path / "step-3", *twin_options(FUSED), *options, status=2)
    assert not (tmp_path / "step-3").exists()


def test_fused_state_does_not_outlive_its_weights(tmp_path):
    message = write(case_path(FUSED), tmp_path / "step-3", "--exclude", "model/layers.1.*", status=2)
    assert "layers.1.attention.qkv_linear.wqkv.weight, which the model does not have" in message


def test_the_result_goes_where_the_trainer_looks(tmp_path):
    steps = tmp_path / "outputs/checkpoint"
    assert f"written as {steps}/step-3" in write(case_path(FUSED), steps)
    assert "already exists" in write(case_path(TIED), steps, status=2)
    write(case_path(TIED), steps.parent, "--force")
    optstate("diff", steps / "step-3", case_path(TIED))
    assert "would resume" in write(case_path(LAST), steps)
    assert sorted(path.name for path in steps.iterdir()) == ["step-0", "step-3"]

    shutil.rmtree(steps)
    assert "takes only the weights from a step-0" in write(case_path(FUSED), steps / "step-0", status=2)
    assert "a restart before step 50" in write(case_path(FUSED), steps / "step-50")
    assert "only as checkpoint/step-3" in write(case_path(FUSED), tmp_path / "elsewhere")
    assert "--checkpoint.initial_load_path" in write(case_path(FUSED), tmp_path / "weights", "--exclude", "optimizer")
    assert inspect(tmp_path / "weights")["values"] == {}


@pytest.mark.parametrize("release", ["0.2", "0.3"])
def test_a_like_of_weights_alone_gives_its_releases_default_state(release, tmp_path):
    whole = as_release(stored(case_path(UNFUSED)), release) if release == "0.2" else stored(case_path(FUSED))
    like = save({key: item for key, item in whole.items() if torch.is_tensor(item)}, tmp_path / "seed")
    write(as_foreign(FUSED, tmp_path), tmp_path / "step-3", "--like", like, *twin_options(FUSED))
    assert stored(tmp_path / "step-3")["optimizer"].keys() == whole["optimizer"].keys()
