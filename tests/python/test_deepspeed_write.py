"""`convert --to deepspeed`, as far as it shows without DeepSpeed. tests/frameworks has the real loader."""

import json

import pytest
import torch

from optstate import open as open_checkpoint
from support.cli import inspect, optstate
from support.paths import case_facts, case_names, case_path
from support.tensors import assert_holds_case, read_safetensors

STAGE_2 = case_path("deepspeed-zero2-bf16-dp3")


def to_deepspeed(source, target, *flags, status=0):
    return optstate("convert", source, target, "--to", "deepspeed", *flags, status=status)


def tensors_of(checkpoint, tmp_path):
    optstate("convert", checkpoint, tmp_path / "whole.safetensors", "--force")
    return read_safetensors(tmp_path / "whole.safetensors")


def values_of(checkpoint):
    return {
        name: item for name, item in inspect(checkpoint)["values"].items() if not name.startswith("trainer/framework")
    }


def write_json(path, value):
    path.write_text(json.dumps(value))
    return path


def freezing(source, tmp_path):
    """The flags that say that the source's parameters outside the optimizer are frozen."""
    with open_checkpoint(source) as checkpoint:
        names = [name for name in checkpoint if name.startswith("model/")]
        roles = {name.removeprefix("model/"): checkpoint[name].attributes.get("role") for name in names}
    rules = {name: "frozen" for name, role in roles.items() if role != "buffer"}
    return "--plan", write_json(tmp_path / "frozen.json", {"role": rules})


def allowed_stages(case):
    layout = case_facts(case)["layout"]
    return [1] if layout.get("pp", 1) > 1 else [1, 2] if "moe" in case else [1, 2, 3]


@pytest.mark.parametrize("case", case_names("deepspeed-*"))
def test_every_case_reads_back_from_another_size_and_stage(case, tmp_path):
    source, experts = case_path(case), 2 if "moe" in case else 1
    tensors, values = tensors_of(source, tmp_path), values_of(source)
    for stage, dp in zip([None, *allowed_stages(case)], [5, 1, 7, 6], strict=False):
        target = tmp_path / f"stage-{stage}"
        flags = ["--stage", stage] if stage else []
        to_deepspeed(source, target, "--dp", dp * experts, *flags, *(freezing(source, tmp_path) if stage == 3 else []))
        found, layout = tensors_of(target, tmp_path), inspect(target)["layout"]
        assert_holds_case(tmp_path / "whole.safetensors", case)
        assert [name for name in tensors if found.get(name) != tensors[name]] == []
        assert values.items() <= values_of(target).items()
        assert layout["dp"] == dp * experts
        assert stage in (None, layout["zero_stage"])


def test_a_round_trip_through_stage_3_and_the_native_format_changes_nothing(tmp_path):
    to_deepspeed(STAGE_2, tmp_path / "stage3", "--dp", 64, "--stage", 3)
    optstate("convert", tmp_path / "stage3", tmp_path / "native")
    to_deepspeed(tmp_path / "native", tmp_path / "back", "--dp", 3, "--stage", 2)
    optstate("verify", tmp_path / "back")
    optstate("diff", STAGE_2, tmp_path / "back")
    assert (tmp_path / "back" / "latest").read_text() == "global_step3"


@pytest.mark.parametrize("case", ["deepspeed-autotp-fused-tp2", "deepspeed-pipe-tied-pp2-dp2"])
def test_model_parallel_structure_survives_the_native_format(case, tmp_path):
    optstate("convert", case_path(case), tmp_path / "native")
    to_deepspeed(tmp_path / "native", tmp_path / "out")
    assert {file.name for file in (tmp_path / "out").rglob("*.pt")} == {
        file.name for file in case_path(case).rglob("*.pt")
    }
    optstate("diff", case_path(case), tmp_path / "out")


def test_tp_1_joins_the_weights(tmp_path):
    source = case_path("deepspeed-autotp-tp2-dp2")
    to_deepspeed(source, tmp_path / "out", "--tp", 1, "--dp", 4)
    assert inspect(tmp_path / "out")["layout"]["tp"] == 1
    optstate("diff", source, tmp_path / "out")


@pytest.mark.parametrize("case", ["dcp-fsdp2-dp3", "dcp-tp2-dp2", "dcp-torch2.1-dp2", "neuron-tp2-pp1-xser"])
def test_other_frameworks_go_to_every_stage(case, tmp_path):
    for stage in (1, 2, 3):
        to_deepspeed(
            case_path(case), tmp_path / str(stage), "--dp", 3, "--stage", stage, *freezing(case_path(case), tmp_path)
        )
        tensors_of(tmp_path / str(stage), tmp_path)
        assert_holds_case(tmp_path / "whole.safetensors", case)


def test_paddle_goes_to_deepspeed_once_its_settings_are_supplied(tmp_path):
    source = case_path("paddle-flat-bf16-dp4")
    settings = ["--set", "optimizer/param_groups/*/betas=[0.8, 0.95]", "--set", "optimizer/param_groups/*/lr=0.1"]
    to_deepspeed(source, tmp_path / "out", "--dp", 2, *settings)
    optstate("convert", source, tmp_path / "expected", *settings)
    optstate(
        "diff",
        tmp_path / "expected",
        tmp_path / "out",
        "--exclude",
        "*_pow_acc",
        "--exclude",
        "trainer/*",
    )


def test_a_narrower_dtype_keeps_fp32_weights_as_masters(tmp_path):
    source = case_path("dcp-fsdp2-dp3")
    to_deepspeed(source, tmp_path / "out", "--dp", 2, "--dtype", "bf16")
    before, after = tensors_of(source, tmp_path), tensors_of(tmp_path / "out", tmp_path)
    assert after["optimizer/state/head.weight/master"] == before["model/head.weight"]
    assert after["model/head.weight"][0] == "BF16"
    assert len(list((tmp_path / "out").glob("*/bf16_zero_pp_rank_*"))) == 2


def test_a_config_without_zero_and_a_source_without_a_scheduler_warn(tmp_path):
    config = write_json(tmp_path / "config.json", {"train_batch_size": 8})
    warnings = to_deepspeed(case_path("dcp-fsdp2-dp3"), tmp_path / "out", "--config", config).stderr
    assert "for a run without ZeRO" in warnings
    assert "load_lr_scheduler_states=False" in warnings
    scheduler = 'trainer/lr_scheduler={"last_batch_iteration": 2}'
    to_deepspeed(case_path("dcp-fsdp2-dp3"), tmp_path / "scheduled", "--dp", 2, "--set", scheduler)
    assert values_of(tmp_path / "scheduled")["trainer/lr_scheduler/last_batch_iteration"] == 2


def test_the_config_may_be_hjson(tmp_path):
    (tmp_path / "config").write_text(
        "# target\nzero_optimization: {\nstage: 3\nsub_group_size: 1e2\n}\nfp16: {enabled: true}\n"
    )
    to_deepspeed(STAGE_2, tmp_path / "out", "--config", tmp_path / "config")
    found = inspect(tmp_path / "out")
    assert (found["layout"]["zero_stage"], found["tensors"]["model/embed.weight"]["dtype"]) == (3, "F16")
    assert found["values"]["trainer/loss_scale"] == 2**16


@pytest.mark.parametrize(
    ("case", "flags", "config", "message"),
    [
        ("deepspeed-pipe-pp2-dp2", ["--stage", 2], None, "does not run a pipeline at ZeRO stage 2"),
        ("deepspeed-autotp-tp2-dp2", ["--tp", 4], None, "--tp 1"),
        ("deepspeed-zero2-bf16-dp3", ["--dtype", "fp64"], None, "fp32, fp16 or bf16"),
        ("deepspeed-zero2-bf16-dp3", ["--stage", 3], {"zero_optimization": {"stage": 2}}, "Make them agree"),
        ("deepspeed-zero2-bf16-dp3", ["--dtype", "bf16"], {"fp16": {"enabled": True}}, "Make them agree"),
        ("deepspeed-zero2-bf16-dp3", [], {"model_type": "llama"}, "is not a DeepSpeed config"),
        ("deepspeed-zero2-bf16-dp3", ["--exclude", "*exp_avg_sq"], None, "lacks exp_avg_sq"),
        (
            "deepspeed-zero2-bf16-dp3",
            [],
            {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "nvme"}}},
            "NVMe",
        ),
        ("deepspeed-zero2-bf16-dp3", ["--exclude", "*blocks.0.up.weight/exp_avg"], None, "has no exp_avg"),
        (
            "deepspeed-zero2-bf16-dp3",
            ["--set", "optimizer/state/norm.bias/step=9"],
            None,
            "--set 'optimizer/state/*/step=VALUE'",
        ),
        ("deepspeed-zero2-bf16-dp3", ["--include", "optimizer/*"], None, "no weights under model/"),
        ("hf-sharded", ["--stage", 3, "--dp", 2], None, "has no optimizer"),
        ("deepspeed-autotp-tp2-dp2", ["--dp", 10**6], None, "is not between 1 and"),
    ],
)
def test_refusals_say_why_and_write_nothing(case, flags, config, message, tmp_path):
    if config is not None:
        flags = [*flags, "--config", write_json(tmp_path / "config.json", config)]
    assert message in to_deepspeed(case_path(case), tmp_path / "out", *flags, status=2).stderr
    assert [path.name for path in tmp_path.iterdir() if path.name != "config.json"] == []


def test_experts_are_refused_at_stage_3_and_at_a_size_that_does_not_divide(tmp_path):
    case = "deepspeed-moe-ep2-dp4"
    assert (
        "MoE layers at ZeRO stage 3" in to_deepspeed(case_path(case), tmp_path / "out", "--stage", 3, status=2).stderr
    )
    assert "multiple of 2" in to_deepspeed(case_path(case), tmp_path / "out", "--dp", 3, status=2).stderr


def test_missing_settings_are_listed_with_the_flags_that_supply_them(tmp_path):
    source = case_path("deepspeed-v0.3.3-zero1-dp4")
    warning = to_deepspeed(source, tmp_path / "bare", "--dp", 2).stderr
    assert all(f"--set 'optimizer/param_groups/*/{key}=" in warning for key in ("lr", "betas", "eps", "weight_decay"))
    assert "optimizer/param_groups/0/lr" not in values_of(tmp_path / "bare")

    params = {"lr": "auto", "betas": [0.9, 0.99], "eps": 1e-8, "weight_decay": 0.05}
    config = {
        "zero_optimization": {"stage": 1},
        "fp16": {"enabled": True},
        "optimizer": {"type": "Adam", "params": params},
    }
    flags = ["--config", write_json(tmp_path / "config.json", config), "--set", "optimizer/param_groups/*/lr=0.5"]
    assert "cannot step" not in to_deepspeed(source, tmp_path / "full", "--dp", 2, *flags).stderr
    values = values_of(tmp_path / "full")
    assert [values[f"optimizer/param_groups/1/{key}"] for key in ("lr", "betas", "bias_correction")] == [
        0.5,
        [0.9, 0.99],
        True,
    ]


def test_a_plan_settles_the_roles_that_stage_3_needs(tmp_path):
    source = case_path("deepspeed-v0.2.0-zero2-dp2")
    assert "would lose gain:" in to_deepspeed(source, tmp_path / "guessed", "--stage", 3, status=2).stderr
    plan = write_json(tmp_path / "plan.json", {"role": {"gain": "frozen"}})
    assert "written as buffers: pos." in to_deepspeed(source, tmp_path / "guessed", "--stage", 3, "--plan", plan).stderr
    plan = write_json(tmp_path / "plan.json", {"role": {"gain": "frozen", "pos": "buffer"}})
    assert "as buffers" not in to_deepspeed(source, tmp_path / "told", "--stage", 3, "--plan", plan).stderr


def save_torch_state(path, optimizer_class, used=("0", "1"), **extras):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))
    optimizer = optimizer_class(model.named_parameters(), lr=0.1)
    sum(p.sum() for name, p in model.named_parameters() if name[0] in used).backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), **extras}, path)
    return path


def test_a_torch_file_brings_its_other_keys_as_client_state(tmp_path):
    source = save_torch_state(tmp_path / "state.pt", torch.optim.NAdam, epoch=4, scheduler={"last_epoch": 1}, module=1)
    assert "so module would be lost" in to_deepspeed(source, tmp_path / "out", "--dp", 2, status=2).stderr
    to_deepspeed(source, tmp_path / "out", "--dp", 2, "--exclude", "module")
    before, after = tensors_of(source, tmp_path), tensors_of(tmp_path / "out", tmp_path)
    assert after["optimizer/state/1.bias/mu_product"] == before["optimizer/state/3/mu_product"]
    values = values_of(tmp_path / "out")
    assert [values[f"trainer/{key}"] for key in ("epoch", "lr_scheduler/last_epoch", "global_steps")] == [4, 1, 1]


def test_parameters_without_state_need_a_role(tmp_path):
    source = save_torch_state(tmp_path / "state.pt", torch.optim.AdamW, used=("1",))
    assert "never used: 0.weight, 0.bias" in to_deepspeed(source, tmp_path / "frozen", "--dp", 2, status=2).stderr
    plan = write_json(tmp_path / "plan.json", {"role": {"0.*": "frozen"}})
    to_deepspeed(source, tmp_path / "frozen", "--dp", 2, "--plan", plan)
    assert values_of(tmp_path / "frozen")["optimizer/param_groups/0/params"] == ["1.weight", "1.bias"]
    plan = write_json(tmp_path / "plan.json", {"role": {"0.*": "parameter"}})
    assert "start from zero moments" in to_deepspeed(source, tmp_path / "trained", "--dp", 2, "--plan", plan).stderr
    assert tensors_of(tmp_path / "trained", tmp_path)["optimizer/state/0.bias/exp_avg"] == ("F32", [4], bytes(16))


def test_parameters_outside_the_optimizer_do_not_go_to_stage_3(tmp_path):
    source = case_path("deepspeed-zero2-outside-optimizer")
    assert "would lose gain, embed.weight:" in to_deepspeed(source, tmp_path / "out", "--stage", 3, status=2).stderr


@pytest.mark.parametrize(
    ("setting", "params"),
    [("amsgrad=true", {}), ("maximize=true", {}), ("bias_correction=false", {"torch_adam": True})],
)
def test_a_setting_that_the_new_optimizer_would_ignore_is_refused(setting, params, tmp_path):
    config = write_json(tmp_path / "config.json", {"optimizer": {"type": "AdamW", "params": params}})
    flags = ["--config", config, "--set", f"optimizer/param_groups/*/{setting}"]
    assert setting.partition("=")[0] in to_deepspeed(STAGE_2, tmp_path / "out", *flags, status=2).stderr


def test_factored_state_is_refused(tmp_path):
    source = save_torch_state(tmp_path / "state.pt", torch.optim.Adafactor)
    assert "Factored" in to_deepspeed(source, tmp_path / "out", "--dp", 2, status=2).stderr


def test_weights_alone_give_a_model_file(tmp_path):
    assert "load_module_only=True" in to_deepspeed(case_path("hf-sharded"), tmp_path / "out").stderr
    tensors_of(tmp_path / "out", tmp_path)
    assert_holds_case(tmp_path / "whole.safetensors", "hf-sharded")


def test_a_dry_run_lists_the_files(tmp_path):
    listing = to_deepspeed(STAGE_2, tmp_path / "out", "--dp", 2, "--stage", 3, "--dry-run").stdout
    assert "global_step3/zero_pp_rank_1_mp_rank_00_model_states.pt" in listing
    assert not (tmp_path / "out").exists()
