"""Reading today's DeepSpeed checkpoints."""

import re
import resource
import shutil
import subprocess
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import optstate as package
from support.cli import TOOL, inspect, optstate
from support.paths import CORPUS, case_facts, case_names, case_path
from support.tensors import assert_same_bits
from support.zero_files import assert_scalars, copy_case, edit, json_file, load, write_zero, wrong_tensors

ZERO2 = "deepspeed-zero2-bf16-dp3"
ZERO3 = "deepspeed-zero3-bf16-dp4"
AUTOTP = "deepspeed-autotp-tp2-dp2"
MOE = "deepspeed-moe-ep2-dp4"
EXPERT = "blocks.1.deepspeed_moe.experts.deepspeed_experts.3.0.weight"


def attributes(path, name):
    with package.open(path) as checkpoint:
        return checkpoint[f"model/{name}"].attributes


@pytest.mark.parametrize("case", case_names("deepspeed-*"))
def test_corpus_case(case, tmp_path):
    copy_case(case, tmp_path)
    assert wrong_tensors(tmp_path / case) == []
    assert_scalars(CORPUS / case)
    optstate("verify", case_path(case))

    facts = case_facts(case)
    values = facts["values"] | facts.get("values_not_in_files", {})
    with package.open(case_path(case)) as checkpoint:
        trained = {name.split("/")[2] for name in checkpoint if name.startswith("optimizer/state/")}
        steps = [checkpoint[name].item() for name in checkpoint if name.endswith("/step") and "/state/" in name]
    assert steps == [values.get("optimizer_step", values.get("step"))] * (len(trained) if "step" in values else 0)


@pytest.mark.parametrize("case", [ZERO2, ZERO3, "deepspeed-universal-from-zero3", MOE])
def test_any_window_is_read_right(case):
    generator = np.random.default_rng(0)
    with package.open(case_path(case)) as checkpoint:
        for name, expected in load_file(CORPUS / case / "expected.safetensors").items():
            window = tuple(slice(*sorted(generator.integers(length + 1, size=2).tolist())) for length in expected.shape)
            assert np.array_equal(checkpoint[name][window], expected[window].float().numpy()), (name, window)


@pytest.mark.parametrize(
    ("case", "name", "expected"),
    [
        *[(case, "embed.weight", {"role": "parameter"}) for case in (ZERO2, ZERO3)],
        *[(case, "head.weight", {"role": "parameter", "alias_of": "model/embed.weight"}) for case in (ZERO2, ZERO3)],
        *[(case, "pos.weight", {"role": "frozen"}) for case in (ZERO2, ZERO3)],
        ("deepspeed-zero1-fp32-sgd-dp3", "pos.weight", {"role": "parameter"}),  # stage 1 does not record more
        *[(case, "calls", {"role": "buffer"}) for case in (ZERO2, ZERO3)],
        ("deepspeed-v0.3.4-zero1-dp3", "gain", {}),
        (AUTOTP, "lm_head.weight", {"role": "parameter", "split_axis": 0, "split_sizes": [19, 18]}),
        (AUTOTP, "model.layers.0.mlp.down_proj.weight", {"role": "parameter", "split_axis": 1}),
        (AUTOTP, "model.norm.weight", {"role": "parameter", "split_axis": None}),
        (
            "deepspeed-autotp-fused-tp2",
            "blocks.0.qkv_proj.weight",
            {"role": "parameter", "split_axis": 0, "fused_sizes": [12, 4, 4]},
        ),
        ("deepspeed-pipe-pp2-dp2", "4.bias", {"role": "parameter", "stage": 1}),
        (
            "deepspeed-pipe-tied-pp2-dp2",
            "5.weight",
            {"role": "parameter", "stage": 1, "alias_of": "model/tied_modules.table.weight"},
        ),
        (MOE, EXPERT, {"role": "parameter", "expert": 3, "deepspeed.moe_layer": 1}),
    ],
)
def test_attributes(case, name, expected):
    assert attributes(case_path(case), name) == expected


def test_the_folder_or_its_tag_may_be_passed(tmp_path):
    tag = copy_case(ZERO2, tmp_path)
    report = inspect(tag.parent)
    assert inspect(tag) == inspect(f"{tag}/") == report
    (tag.parent / "latest").write_text(f"{tag.name}\n")
    shutil.copytree(case_path(ZERO3) / "global_step3", tag.parent / "global_step9")
    assert inspect(tag.parent) == report
    (tag.parent / "latest").unlink()
    assert "global_step3, global_step9" in optstate("inspect", tag.parent, status=2).stderr
    for marker in ("global_step4", f"../../{ZERO2}/checkpoint/global_step3"):
        (tag.parent / "latest").write_text(marker)
        assert f'latest names "{marker}"' in optstate("inspect", tag.parent, status=2).stderr


FILES = [
    (ZERO2, "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"),
    (ZERO2, "bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt"),
    (ZERO2, "mp_rank_00_model_states.pt"),
    (ZERO3, "bf16_zero_pp_rank_3_mp_rank_00_optim_states.pt"),
    (ZERO3, "zero_pp_rank_3_mp_rank_00_model_states.pt"),
    (AUTOTP, "bf16_zero_pp_rank_1_mp_rank_01_optim_states.pt"),
    (AUTOTP, "mp_rank_01_model_states.pt"),
    (MOE, "layer_1_expert_3_mp_rank_00_model_states.pt"),
    (MOE, "bf16_zero_pp_rank_3_mp_rank_00_optim_states.pt"),
    ("deepspeed-pipe-pp2-dp2", "layer_05-model_states.pt"),
    ("deepspeed-universal-from-zero2", "zero/embed.weight/exp_avg.pt"),
    ("deepspeed-universal-from-zero2", "zero/norm.bias/exp_avg_sq.pt"),
    ("deepspeed-universal-from-zero3", "zero/norm.bias/fp32.pt"),
    ("deepspeed-zero3-nvme-dp2", "offloaded_tensors/rank01/exp_avg-*.swp"),
    ("deepspeed-v0.2.0-zero1-dp2", "zero_pp_rank_1_mp_rank_00optim_states.pt"),
    ("deepspeed-v0.2.0-zero2-dp2", "zero_pp_rank_1_mp_rank_00optim_states.pt"),
    ("deepspeed-v0.3.3-zero1-dp4", "zero_pp_rank_3_mp_rank_00optim_states.pt"),
]


@pytest.mark.parametrize(("case", "glob"), FILES)
def test_a_truncated_or_missing_file_is_named(case, glob, tmp_path):
    tag = copy_case(case, tmp_path)
    path = min(tag.glob(glob))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
    assert str(path) in optstate("inspect", tag, status=2).stderr
    path.unlink()
    assert f"{path} is missing" in optstate("convert", tag, tmp_path / "result", status=2).stderr
    optstate("verify", tag, status=1)
    assert not (tmp_path / "result").exists()


def test_experts_are_missed_when_all_their_files_are_gone(tmp_path):
    tag = copy_case(MOE, tmp_path)
    for path in tag.glob("layer_*"):
        path.unlink()
    assert "layer_0_expert_0_mp_rank_00_model_states.pt is missing" in optstate("inspect", tag, status=2).stderr


def test_weights_outlive_their_optimizer_files(tmp_path):
    tag = copy_case(ZERO2, tmp_path)
    for path in tag.glob("*optim_states.pt"):
        path.unlink()
    assert {name.split("/")[0] for name in wrong_tensors(tmp_path / ZERO2, "--exclude=optimizer")} == {"optimizer"}
    assert "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt is missing" in inspect(tag)["warnings"][0]
    optstate("verify", tag, status=1)


def advance_step(content):
    fields = content["optimizer_state_dict"]
    for state in fields.get("base_optimizer_state", fields.get("optimizer_state_dict"))["state"].values():
        state["step"] += 1


@pytest.mark.parametrize(
    ("case", "name", "change"),
    [
        (ZERO2, "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt", advance_step),
        (ZERO3, "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt", advance_step),
        (ZERO3, "zero_pp_rank_2_mp_rank_00_model_states.pt", lambda content: content.update(global_steps=4)),
        (AUTOTP, "mp_rank_01_model_states.pt", lambda content: content.update(global_steps=4)),
        (AUTOTP, "bf16_zero_pp_rank_*_mp_rank_01_optim_states.pt", advance_step),
    ],
)
def test_counters_show_files_of_two_saves(case, name, change, tmp_path):
    tag = copy_case(case, tmp_path)
    edit(tag, name, change)
    message = optstate("inspect", tag, status=2).stderr
    assert "two different saves" in message
    assert str(min(tag.glob(name))) in message


@pytest.mark.parametrize(
    ("case", "other", "name"),
    [
        (ZERO2, "deepspeed-zero1-bf16-dp2", "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        (ZERO2, "deepspeed-zero1-fp32-sgd-dp3", "zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        (ZERO2, ZERO3, "zero_pp_rank_0_mp_rank_00_model_states.pt"),
        ("deepspeed-zero1-bf16-dp2", AUTOTP, "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"),
    ],
)
def test_a_file_of_another_run_is_named(case, other, name, tmp_path):
    tag = copy_case(case, tmp_path)
    shutil.copy(case_path(other) / "global_step3" / name, tag)
    assert name in optstate("inspect", tag, status=2).stderr


def test_files_of_further_ranks_are_reported(tmp_path):
    tag = copy_case("deepspeed-zero1-bf16-dp2", tmp_path)
    shutil.copy(case_path(ZERO2) / "global_step3" / "bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt", tag)
    assert wrong_tensors(tag.parents[1]) == []
    assert "left from another save" in inspect(tag)["warnings"][0]


def test_verify_finds_a_foreign_rank_where_the_optimizer_does_not_count(tmp_path):
    tag = copy_case("deepspeed-zero1-fp32-sgd-dp3", tmp_path)
    edit(tag, "mp_rank_00_model_states.pt", lambda content: content["module"]["norm.weight"].clamp_(max=0.5))
    optstate("verify", tag, "--exclude", "model/norm.weight")
    name = "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    edit(
        tag, name, lambda content: content["optimizer_state_dict"]["single_partition_of_fp32_groups"][0].data.add_(1e-4)
    )
    run = optstate("verify", tag, status=1)
    assert f"{name} do not round to the weights" in run.stdout + run.stderr


def test_verify_compares_tensor_parallel_replicas(tmp_path):
    tag = copy_case(AUTOTP, tmp_path)
    assert optstate("verify", tag).stderr == ""
    edit(tag, "mp_rank_01_model_states.pt", lambda content: content["module"]["model.norm.weight"].add_(1))
    assert wrong_tensors(tmp_path / AUTOTP) == []
    assert "model/model.norm.weight" in optstate("verify", tag).stderr


def set_split_info(tag, info):
    edit(tag, "mp_rank_*", lambda content: content.update(universal_checkpoint_info=info))


def test_unrecorded_splits_take_a_plan(tmp_path):
    tag = copy_case(AUTOTP, tmp_path)
    set_split_info(tag, None)
    message = optstate("inspect", tag, status=2).stderr
    assert "--plan" in message
    assert "down_proj.weight" in message
    plan = {"split": {"*norm*": None, "*embed*": None, "*o_proj*": 1, "*down_proj*": 1, "*": 0}}
    assert wrong_tensors(tmp_path / AUTOTP, "--plan", json_file(tmp_path, plan)) == []


def test_megatron_patterns(tmp_path):
    tag = copy_case(AUTOTP, tmp_path)
    info = {
        "tp_replicated_parameter_patterns": [r"model.layers.\d+.\w+_layernorm.weight", r"model\.(norm|embed_tokens)"],
        "parameter_with_row_parallelism_patterns": [r".*\.(o|down)_proj"],
        "vocabulary_parameter_patterns": ["lm_head"],
        "parameter_with_2_sub_params_cat_dim_0": [r".*\.[0]\.self_attn.q_proj"],
        "original_vocab_size": 30,
    }
    set_split_info(tag, info)
    fused = "model.layers.0.self_attn.q_proj.weight"
    wrong = wrong_tensors(tmp_path / AUTOTP)
    assert {name.removeprefix("optimizer/state/").removeprefix("model/").split("/")[0] for name in wrong} == {
        fused,
        "lm_head.weight",
    }
    found, expected = (load_file(tmp_path / AUTOTP / f"{name}.safetensors") for name in ("read", "expected"))
    for name in wrong:
        quarters = expected[name].chunk(4)
        whole = torch.cat([quarters[i] for i in (0, 2, 1, 3)]) if fused in name else expected[name][:30]
        assert_same_bits(found[name], whole, name)
    assert attributes(tag, "lm_head.weight")["deepspeed.padded_rows"] == 37


def edit_affine_pieces(tag, weight, change):
    def visit(content):
        maps = content["universal_checkpoint_info"]["affine_map"]["params"]
        change([rank["pieces"] for rank in maps[f"^{re.escape(weight)}$"]["ranks"].values()])

    edit(tag, "mp_rank_*", visit)


def test_affine_maps_that_no_category_describes(tmp_path):
    def swap_key_blocks(by_rank):
        by_rank[0][1]["source"], by_rank[1][1]["source"] = by_rank[1][1]["source"], by_rank[0][1]["source"]

    case, weight = "deepspeed-autotp-fused-tp2", "blocks.0.qkv_proj.weight"
    tag = copy_case(case, tmp_path)
    edit_affine_pieces(tag, weight, swap_key_blocks)
    wrong = wrong_tensors(tmp_path / case)
    assert len(wrong) == 4
    found, expected = (load_file(tmp_path / case / f"{name}.safetensors") for name in ("read", "expected"))
    for name in wrong:
        assert_same_bits(found[name], expected[name][[*range(12), 14, 15, 12, 13, *range(16, 20)]], name)
    runs = [[[0, 6], [14, 2], [16, 2]], [[6, 6], [12, 2], [18, 2]]]
    assert attributes(tag, weight)["deepspeed.tp_runs"] == runs

    edit_affine_pieces(tag, weight, lambda by_rank: by_rank[0][0].update(scale=0.5))
    assert weight in optstate("inspect", tag, status=2).stderr


def test_a_nested_module_is_flattened_and_written_nested(tmp_path):
    def nest(content):
        flat, content["module"] = content["module"], {}
        for name, tensor in flat.items():
            first, _, rest = name.partition(".")
            (content["module"].setdefault(first, {}) if rest else content["module"])[rest or first] = tensor

    def keys_in(folder):
        module = load(next(folder.rglob("mp_rank_*")))["module"]
        return {key: list(item) if isinstance(item, dict) else None for key, item in module.items()}

    tag = copy_case(ZERO2, tmp_path)
    edit(tag, "mp_rank_*", nest)
    assert wrong_tensors(tmp_path / ZERO2) == []
    optstate("convert", tag, tmp_path / "out", "--to", "deepspeed", "--dp", 2)
    assert keys_in(tmp_path / "out") == keys_in(tag)


def test_nvme_files_may_not_lie_outside_the_checkpoint(tmp_path):
    def redirect(content):
        for flat in content["optimizer_state_dict"]["fp32_flat_groups"]:
            flat.ds_id = f"../../../../{flat.ds_id}"

    tag = copy_case("deepspeed-zero3-nvme-dp2", tmp_path)
    shutil.copytree(tag / "offloaded_tensors/rank00", tag.parents[1], dirs_exist_ok=True)
    edit(tag, "*rank_0_*optim_states.pt", redirect)
    assert "../../../../" in optstate("inspect", tag, status=2).stderr


def test_a_pattern_that_cannot_be_matched_is_refused(tmp_path):
    tag = copy_case(AUTOTP, tmp_path)
    set_split_info(tag, {"tp_replicated_parameter_patterns": ["(lm_head"]})
    assert "(lm_head" in optstate("inspect", tag, status=2).stderr


def test_client_state_is_kept(tmp_path):
    tag = copy_case(AUTOTP, tmp_path)
    ranks = iter(range(2))
    edit(tag, "mp_rank_*", lambda content: content.update(loss_scale="mine", epoch=7, seed=next(ranks)))
    values = inspect(tag)["values"]
    assert (values["trainer/epoch"], values["trainer/seed"], values["trainer/loss_scale"]) == (7, 0, 1.0)
    assert values["trainer/framework/client_state/loss_scale"] == "mine"
    assert {name: value for name, value in values.items() if "rank_client_state" in name} == {
        "trainer/framework/rank_client_state/1/seed": 1
    }


def test_an_alias_without_its_weight_shows_that_frozen_ones_were_excluded(tmp_path):
    tag = copy_case(ZERO2, tmp_path)
    assert "trainer/framework/frozen_excluded" not in inspect(tag)["values"]
    edit(tag, "mp_rank_*", lambda content: content["shared_params"].update({"pos.weight": "excluded.weight"}))
    assert inspect(tag)["values"]["trainer/framework/frozen_excluded"] is True


def test_stage3_parameters_that_were_not_saved_are_absent(tmp_path):
    def age(content):
        content.update(frozen_param_fragments=None, shared_params=None)
        # torch.load does not keep empty tensors tied, as they were in the file.
        content["module"]["head.weight"] = content["module"]["embed.weight"]

    tag = copy_case(ZERO3, tmp_path)
    edit(tag, "*model_states.pt", age)
    assert wrong_tensors(tmp_path / ZERO3) == ["model/pos.weight"]
    report = inspect(tag)
    assert "model/pos.weight" not in report["tensors"]
    assert "pos.weight" in report["warnings"][0]
    assert attributes(tag, "head.weight")["alias_of"] == "model/embed.weight"


def test_state_that_is_not_elementwise_is_absent(tmp_path):
    def quantize(content):
        content["optimizer_state_dict"]["base_optimizer_state"]["state"][0]["absmax"] = torch.ones(3)

    tag = copy_case("deepspeed-zero1-bf16-dp2", tmp_path)
    edit(tag, "*optim_states.pt", quantize)
    absent = wrong_tensors(tag.parents[1], "--exclude", "optimizer/state/*/absmax")
    assert {name.split("/")[-1] for name in absent} == {"exp_avg", "exp_avg_sq"}
    assert "absmax" in inspect(tag)["warnings"][0]


def test_stage0_keeps_indices_that_shapes_do_not_settle(tmp_path):
    def regroup(content):
        (group,) = content["optimizer"]["param_groups"]
        content["optimizer"]["param_groups"] = [group | {"params": [1]}, group | {"params": [0, *range(2, 17)]}]

    case = "deepspeed-zero0-fp32-dp2"
    tag = copy_case(case, tmp_path)
    edit(tag, "*.pt", regroup)
    assert inspect(tag)["tensors"]["optimizer/state/1/exp_avg"]["shape"] == [101, 13]
    first, second, *rest = case_facts(case)["values"]["param_groups"][0]
    assert wrong_tensors(tmp_path / case, "--names", json_file(tmp_path, [second, first, *rest])) == []


def test_universal_files_that_round_robin_misplaced_are_refused(tmp_path):
    tag = copy_case("deepspeed-universal-from-zero2", tmp_path)
    edit(tag, "mp_rank_*", lambda content: content["ds_config"]["zero_optimization"].update(round_robin_gradients=True))
    assert wrong_tensors(tag.parents[1]) == []
    shutil.copy(tag / "zero/blocks.0.up.weight/fp32.pt", tag / "zero/blocks.1.up.weight")
    assert "round_robin_gradients" in optstate("inspect", tag, status=2).stderr


def test_repacked_rank_files(tmp_path):
    for path in copy_case(ZERO3, tmp_path).iterdir():
        with zipfile.ZipFile(path) as stored:
            entries = {name: stored.read(name) for name in stored.namelist()}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as deflated:
            for name, data in entries.items():
                deflated.writestr(name, data)
    assert wrong_tensors(tmp_path / ZERO3) == []


def numbered(key, positions):
    return positions.float() + {"master": 0.0, "exp_avg": 0.25, "exp_avg_sq": 0.5}[key]


@pytest.mark.parametrize("stage", [2, 3])
def test_2000_ranks_need_few_open_files_and_little_memory(stage, tmp_path):
    shapes = {f"layer{i}.weight": (41, 97) if i % 2 else (97,) for i in range(200)}
    write_zero(tmp_path / "tag", stage, 2000, [shapes], numbered)
    result = tmp_path / "result.safetensors"
    # Stage 3 has a few bytes of each tensor in each file, so only the last tensors are gathered.
    first, only = (190, ["--include", "*layer19?.*"]) if stage == 3 else (0, [])
    subprocess.run(
        ["/usr/bin/time", "-f", "%M", "-o", tmp_path / "peak", TOOL, "convert", tmp_path / "tag", result, *only],
        check=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)),
    )
    assert int((tmp_path / "peak").read_text()) <= 128 * 1024
    found = load_file(result)
    for key in ("master", "exp_avg", "exp_avg_sq"):
        joined = torch.cat([found[f"optimizer/state/{name}/{key}"].flatten() for name in list(shapes)[first:]])
        assert_same_bits(joined, numbered(key, torch.arange(first * 21 * 97, 200 * 21 * 97)), key)
