"""What `--to megatron` writes, and what it refuses. tests/frameworks/test_megatron.py has the trainer judge it."""

import argparse
import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from support.cli import optstate
from support.megatron import LLAMA3_ROPE
from support.paths import CORPUS, case_facts, case_names, case_path
from support.tensors import assert_holds_case, assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

COMMON = "trainer/framework/megatron"
DENSE, SPARSE, OLD = "megatron-tp2-dp2", "megatron-moe-ep2-dp4", "megatron-v0.14-tp2-dp2"
EMBEDDING = "embedding.word_embeddings.weight"
SCHEDULE = {"min_lr": 0, "lr_warmup_steps": 8, "lr_decay_steps": 80, "lr_decay_style": "linear"}
NO_LIKE = ["--set", f"{COMMON}/opt_param_scheduler={json.dumps(SCHEDULE)}", "--set", "trainer/global_samples=40"]


def convert(source, destination, *options, status=0):
    return optstate("convert", source, destination, "--to", "megatron", *options, status=status).stderr


def step_of(run):
    tracker = (run / "latest_checkpointed_iteration.txt").read_text()
    return run / (tracker if tracker == "release" else f"iter_{int(tracker):07}")


def common_of(run):
    """As a release of Megatron that knows none of another release's classes loads it."""
    with torch.serialization.safe_globals([argparse.Namespace]):
        return torch.load(step_of(run) / "common.pt", weights_only=True)


def metadata_of(run):
    return dcp.FileSystemReader(step_of(run)).read_metadata()


def tensor_of(run, key):
    item = metadata_of(run).state_dict_metadata[key]
    state = {key: torch.empty(item.size, dtype=item.properties.dtype)}
    dcp.load(state, checkpoint_id=step_of(run), planner=dcp.DefaultLoadPlanner(flatten_state_dict=False), no_dist=True)
    return state[key]


def hf_folder(folder, case, **config):
    folder.mkdir()
    shutil.copy(CORPUS / case / "expected-hf.safetensors", folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((CORPUS / case / "hf-config.json").read_text()) | config))
    return folder


def foreign_run(folder, case=DENSE, change=lambda optimizer: None):
    """The source and its options: the case's twin, with an AdamW that has made five steps."""
    weights = load_file(CORPUS / case / "expected-hf.safetensors")
    group = {"lr": 0.01, "initial_lr": 0.02, "betas": (0.8, 0.9), "eps": 1e-7, "amsgrad": False}
    optimizer = {
        "state": {
            name: {"step": torch.tensor(5.0), "exp_avg": weight.float() / 2, "exp_avg_sq": weight.float().square()}
            for name, weight in weights.items()
        },
        "param_groups": [
            group | {"params": [name for name in weights if weights[name].ndim == axes], "weight_decay": decay}
            for axes, decay in ((2, 0.1), (1, 0.0))
        ],
    }
    change(optimizer)
    torch.save({"model": weights, "optimizer": optimizer, "trainer": {"global_steps": 5}}, folder / "run.pt")
    return folder / "run.pt", folder / "out", "--hf-config", CORPUS / case / "hf-config.json"


@pytest.mark.parametrize("case", case_names("megatron-*"))
def test_a_case_keeps_its_state(case, tmp_path):
    convert(case_path(case), tmp_path / "out")
    optstate("convert", tmp_path / "out", tmp_path / "back.safetensors")
    assert_holds_case(tmp_path / "back.safetensors", case)
    common, values = common_of(tmp_path / "out"), case_facts(case)["values"]
    assert common["opt_param_scheduler"] == values["opt_param_scheduler"]
    assert common["args"].consumed_train_samples == values["consumed_train_samples"]
    assert common["content_metadata"]["distrib_optim_sharding_type"] == "fully_reshardable"


@pytest.mark.parametrize("twin", sorted(CORPUS.glob("megatron-*/hf-config.json")), ids=lambda path: path.parent.name)
def test_a_model_alone_is_a_release_that_records_its_config(twin, tmp_path):
    convert(hf_folder(tmp_path / "hf", twin.parent.name), tmp_path / "out")
    assert step_of(tmp_path / "out").name == "release"
    config = json.loads(twin.read_text())
    for name, expected in load_file(twin.parent / "expected.safetensors").items():
        if name.startswith("model/"):
            rows = config["vocab_size"] if name.endswith((EMBEDDING, "output_layer.weight")) else None
            assert_same_bits(tensor_of(tmp_path / "out", name.removeprefix("model/")), expected[:rows], name)
    optstate("convert", tmp_path / "out", tmp_path / "back", "--to", "hf")
    assert json.loads((tmp_path / "back/config.json").read_text()).items() >= config.items()


def test_the_generators_stay_only_on_the_same_ranks(tmp_path):
    for name, options, count in (("same", [], 2), ("other", ["--tp", "4"], 0)):
        convert(case_path(DENSE), tmp_path / name, *options)
        assert sum(key.startswith("rng_state/") for key in metadata_of(tmp_path / name).state_dict_metadata) == count
        assert common_of(tmp_path / name)["args"].no_save_rng == (count == 0)


def test_another_tp_that_pads_otherwise_is_pointed_out(tmp_path):
    rows = case_facts(DENSE)["layout"]["padded_vocab_size"]
    assert f"--padded-vocab-size {rows}" in convert(case_path(DENSE), tmp_path / "out", "--tp", "5")


def test_transformer_engine_finds_its_keys_at_no_cost(tmp_path):
    convert(case_path(SPARSE), tmp_path / "out")
    metadata = metadata_of(tmp_path / "out")
    places = {index.fqn: place for index, place in metadata.storage_data.items()}
    own, other = "decoder.layers.mlp.linear_fc1.layer_norm_weight", "decoder.layers.pre_mlp_layernorm.weight"
    assert places[own] == places[other]
    assert places[f"optimizer.state.param.{own}"] == places[f"optimizer.state.fp32_param.{other}"]
    assert places.keys() >= {
        "decoder.layers.pre_mlp_layernorm._extra_state/shard_1_2",
        "decoder.layers.self_attention.core_attention._extra_state/shard_0_2",
        "decoder.layers.mlp.experts.experts.linear_fc2._extra_state/shard_1.3_2.4",
        "decoder.final_layernorm._extra_state/shard_0_1",
    }
    assert "pre_mlp_layernorm.weight" not in optstate("inspect", tmp_path / "out").stdout


def test_like_a_checkpoint_of_0_14_gives_that_releases_form(tmp_path):
    assert "0.15 and later" in convert(case_path(OLD), tmp_path / "new")
    convert(case_path(OLD), tmp_path / "old", "--like", case_path(OLD))
    assert common_of(tmp_path / "old")["optimizer"]["param_state_sharding_type"] == "fully_sharded_model_space"
    key = "decoder.layers.mlp.linear_fc1.weight"
    expected = load_file(CORPUS / OLD / "expected.safetensors")[f"optimizer/state/{key}/master"]
    key = f"optimizer.state.fp32_param.{key}"
    assert_same_bits(tensor_of(tmp_path / "old", key), expected.reshape(len(expected), 2, 1, -1))
    assert metadata_of(tmp_path / "old").mcore_data[key] == {"nd_reformulated_orig_global_shape": expected.shape}
    optstate("convert", tmp_path / "old", tmp_path / "back.safetensors")
    assert_holds_case(tmp_path / "back.safetensors", OLD)


def test_like_gives_the_schedule_and_the_padding_and_the_source_the_rest(tmp_path):
    assert not convert(*foreign_run(tmp_path), "--like", case_path(DENSE)).count("Megatron decays")
    common, facts = common_of(tmp_path / "out"), case_facts(DENSE)
    assert common["opt_param_scheduler"] == facts["values"]["opt_param_scheduler"] | {"num_steps": 20}
    assert (common["iteration"], common["args"].consumed_train_samples) == (5, 20)
    groups = common["optimizer"]["optimizer"]["param_groups"]
    fields = ("wd_mult", "max_lr", "min_lr", "betas", "eps", "step", "bias_correction")
    assert [[group[field] for field in fields] for group in groups] == [
        [wd_mult, 0.02, 0.002, (0.8, 0.9), 1e-7, 5, True] for wd_mult in (1, 0)
    ]
    weight, master = (tensor_of(tmp_path / "out", prefix + EMBEDDING) for prefix in ("", "optimizer.state.param."))
    assert_same_bits(master, weight.float())
    assert len(weight) == facts["layout"]["padded_vocab_size"]
    assert not weight[facts["layout"]["vocab_size"] :].any()


def test_without_like_the_schedule_must_be_set(tmp_path):
    source = foreign_run(tmp_path)
    assert "min_lr, lr_warmup_steps, lr_decay_steps, lr_decay_style. Pass --like" in convert(*source, status=2)
    assert "--set trainer/global_samples=N" in convert(*source, *NO_LIKE[:2], status=2)
    assert not (tmp_path / "out").exists()
    convert(*source, *NO_LIKE)
    assert common_of(tmp_path / "out")["opt_param_scheduler"] == SCHEDULE | {"max_lr": 0.02, "num_steps": 40}


def test_experts_get_a_second_optimizer_only_with_expert_parallelism(tmp_path):
    source = foreign_run(tmp_path, SPARSE)
    assert "for a run without expert parallelism" in convert(*source, *NO_LIKE)
    assert len(common_of(tmp_path / "out")["optimizer"]["optimizer"]["param_groups"]) == 2
    convert(*source, *NO_LIKE, "--force", "--set", f"{COMMON}/args/expert_model_parallel_size=4")
    assert {
        number: [(group["wd_mult"], group["is_expert_parallel"]) for group in values["optimizer"]["param_groups"]]
        for number, values in common_of(tmp_path / "out")["optimizer"].items()
    } == {0: [(1, False), (0, False)], 1: [(1, True)]}


def test_a_new_rate_is_set_in_the_schedule_and_reaches_the_groups(tmp_path):
    refusal = convert(case_path(DENSE), tmp_path / "out", "--set", "optimizer/param_groups/*/lr=0.5", status=2)
    assert "Set max_lr" in refusal
    convert(case_path(DENSE), tmp_path / "out", "--set", f"{COMMON}/opt_param_scheduler/max_lr=0.5")
    assert {group["max_lr"] for group in common_of(tmp_path / "out")["optimizer"]["optimizer"]["param_groups"]} == {0.5}


def as_lion(optimizer):
    for state in optimizer["state"].values():
        del state["exp_avg_sq"]
    for group in optimizer["param_groups"]:
        del group["eps"], group["amsgrad"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (as_lion, "only from Adam or AdamW"),
        (lambda optimizer: optimizer["param_groups"][1].update(maximize=True), "only from Adam or AdamW"),
        (lambda optimizer: optimizer["param_groups"][1].update(eps=1e-3), "differ in their eps"),
        (lambda optimizer: optimizer["state"]["lm_head.weight"].update(step=torch.tensor(4.0)), "has made"),
        (lambda optimizer: [state.pop("step") for state in optimizer["state"].values()], "how many steps"),
    ],
)
def test_an_optimizer_that_megatron_cannot_continue_is_refused(tmp_path, change, words):
    assert words in convert(*foreign_run(tmp_path, change=change), *NO_LIKE, status=2)


def test_a_change_of_weight_decay_is_pointed_out(tmp_path):
    source = foreign_run(tmp_path, change=lambda optimizer: optimizer["param_groups"][1].update(weight_decay=0.1))
    assert "decoder.final_layernorm.weight" in convert(*source, *NO_LIKE).partition("That is a change for")[2]


def test_the_arguments_follow_the_config(tmp_path):
    scaling = LLAMA3_ROPE | {"rope_theta": 500000.0}
    source = hf_folder(tmp_path / "hf", DENSE, model_type="mistral", sliding_window=8, rope_parameters=scaling)
    advice = convert(source, tmp_path / "out", "--like", case_path(DENSE))
    assert "rotary_base=500000, use_rope_scaling=True, window_size=(7, 0)" in advice
    assert common_of(tmp_path / "out")["args"].window_size == (7, 0)


def test_a_factor_that_the_stock_script_drops_needs_the_users_word(tmp_path):
    scaling = LLAMA3_ROPE | {"factor": 32.0}
    source = hf_folder(tmp_path / "hf", DENSE, rope_scaling=scaling)
    assert "args/rope_scaling_factor=VALUE" in convert(source, tmp_path / "out", status=2)
    convert(source, tmp_path / "out", "--set", "trainer/framework/megatron/args/rope_scaling_factor=32")
    assert common_of(tmp_path / "out")["args"].rope_scaling_factor == 32


@pytest.mark.parametrize("config", [{"hidden_act": "gelu"}, {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}])
def test_a_model_that_the_arguments_cannot_describe_is_refused(tmp_path, config):
    source = hf_folder(tmp_path / "hf", DENSE, **config)
    assert "would compute something else" in convert(source, tmp_path / "out", status=2)


def test_like_must_be_a_megatron_run_of_the_same_kind_of_model(tmp_path):
    source = hf_folder(tmp_path / "hf", DENSE)
    assert "takes a Megatron checkpoint" in convert(source, tmp_path / "out", "--like", source, status=2)
    convert(case_path(DENSE), tmp_path / "other", "--set", f"{COMMON}/args/layernorm_zero_centered_gamma=true")
    assert "zero_centered" in convert(source, tmp_path / "out", "--like", tmp_path / "other", status=2)


def test_force_replaces_one_step_and_never_a_run_of_several(tmp_path):
    run = tmp_path / "run"
    assert "named like one step" in convert(case_path(DENSE), run / "iter_0000003", status=2)
    convert(case_path(DENSE), run)
    assert "iteration 0, not 3" in convert(case_path(DENSE), run, "--force", "--exclude", "optimizer")
    assert sorted(entry.name for entry in run.iterdir()) == ["latest_checkpointed_iteration.txt", "release"]
    shutil.copytree(step_of(case_path(DENSE)), run / "iter_0000003")
    assert "a further checkpoint" in convert(case_path(DENSE), run, "--force", status=2)
