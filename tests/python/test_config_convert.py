"""`convert --config` and the config inside a checkpoint are read as `optstate config` reads a file."""

import json

import pytest

from support.cli import inspect, optstate
from support.paths import case_path
from support.zero_files import copy_case, edit, load

BF16_STAGE_2 = "deepspeed-zero2-bf16-dp3"
FP32_WITHOUT_STAGE = "dcp-fsdp2-dp3"
WITHOUT_SETTINGS = "deepspeed-v0.3.3-zero1-dp4"
BF16, FP16, OPEN = {"bf16": {"enabled": True}}, {"fp16": {"enabled": True}}, {"enabled": "auto"}
FP32_GRADIENTS = {"data_types": {"grad_accum_dtype": "fp32"}}
ADAM = {"optimizer": {"type": "Adam"}}
ARCTIC = "type: sft\nmodel:\n  name_or_path: x\n"


def zero(stage, **settings):
    return {"zero_optimization": {"stage": stage, **settings}}


@pytest.fixture
def convert(tmp_path):
    def run(config, *flags, case=BF16_STAGE_2, status=0):
        path = tmp_path / ("run.yml" if isinstance(config, str) else "ds.json")
        path.write_text(config if isinstance(config, str) else json.dumps(config))
        flags = ("--to", "deepspeed", "--dp", 2, "--config", path, *flags)
        done = optstate("convert", case_path(case), tmp_path / "out", *flags, status=status)
        assert (tmp_path / "out").exists() == (status == 0)
        return done.stderr if status else inspect(tmp_path / "out")

    return run


def stage_and_dtype(found):
    return found["layout"]["zero_stage"], found["tensors"]["model/embed.weight"]["dtype"]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (zero("1.0") | {"bfloat16": {"enabled": "yes"}}, (1, "BF16")),
        (zero(" 3") | {"fp16": {"enabled": 1}, "bf16": {"enabled": "False"}}, (3, "F16")),
        ({"zero_optimization": True}, (1, "F32")),
        (zero("auto") | {"bf16": OPEN, "fp16": OPEN, "gradient_clipping": "auto"}, (2, "BF16")),
        (zero(3, round_robin_gradients="auto", offload_optimizer={"device": "auto"}) | BF16, (3, "BF16")),
        (ARCTIC, (2, "BF16")),
        (ARCTIC + "  dtype: torch.float16\ndeepspeed:\n  zero_optimization:\n    stage: 3\n", (3, "F16")),
        (ARCTIC + "deepspeed:\n  bf16: {enabled: no}\n  zero_optimization: {stage: 1}\n", (1, "F32")),
    ],
)
def test_stage_and_dtype(convert, config, expected):
    assert stage_and_dtype(convert(config)) == expected


def test_arctic_numbers_size_the_sub_groups(convert, tmp_path):
    convert(ARCTIC + "deepspeed:\n  zero_optimization: {stage: 3, sub_group_size: 0.1k}\n")
    saved = load(next((tmp_path / "out").glob("*/*rank_0_*optim_states.pt")))
    assert saved["ds_config"]["zero_optimization"]["sub_group_size"] == 100
    assert len(saved["optimizer_state_dict"]["fp32_flat_groups"]) > 2


@pytest.mark.parametrize(
    "config",
    [zero("two"), zero(2.5), zero(2, offload_optimizer={"device": "gpu"}), BF16 | FP16, "deepspeed: zero2.json\n"],
)
def test_both_commands_refuse_alike(convert, config, tmp_path):
    message = convert(config, status=2)
    (path,) = tmp_path.iterdir()
    assert optstate("config", path, status=2).stderr == message


@pytest.mark.parametrize(
    ("case", "config", "key", "flags"),
    [
        (FP32_WITHOUT_STAGE, zero("auto"), "zero_optimization.stage", ["--stage", 1]),
        (BF16_STAGE_2, zero(2) | {"fp16": OPEN, "bf16": {"enabled": False}}, "fp16.enabled", ["--dtype", "fp16"]),
        (BF16_STAGE_2, zero(2, round_robin_gradients="auto"), "round_robin_gradients", None),
        (
            BF16_STAGE_2,
            zero(1, round_robin_gradients=True, offload_optimizer={"device": "auto"}) | BF16 | FP32_GRADIENTS,
            "offload_optimizer.device",
            None,
        ),
        (
            BF16_STAGE_2,
            zero(1, round_robin_gradients=True) | BF16 | {"data_types": {"grad_accum_dtype": "auto"}},
            "grad_accum_dtype",
            None,
        ),
        (
            "deepspeed-moe-ep2-dp4",
            zero(2) | BF16 | {"use_data_before_expert_parallelism": "auto"},
            "use_data_before_expert_parallelism",
            None,
        ),
        (FP32_WITHOUT_STAGE, ADAM | FP16 | {"gradient_clipping": "auto"}, "gradient_clipping", None),
        (
            WITHOUT_SETTINGS,
            zero(1) | FP16 | {"optimizer": {"type": "Adam", "params": {"eps": "auto"}}},
            "optimizer.params.eps",
            ["--set", "optimizer/param_groups/*/eps=1e-6"],
        ),
    ],
)
def test_an_auto_that_decides_the_files_must_be_filled(convert, case, config, key, flags):
    message = convert(config, case=case, status=2)
    assert f'{key} to "auto"' in message
    if flags:
        assert flags[0] in message
        convert(config, *flags, case=case)


@pytest.mark.parametrize(
    ("given", "saved"), [({}, 1), ({"gradient_clipping": 0}, 0), ({"gradient_clipping": ".5"}, 0.5)]
)
def test_fused_adam_without_zero_gets_the_clipping_that_deepspeed_would_use(convert, given, saved):
    assert convert(ADAM | FP16 | given)["values"]["trainer/framework/clip_grad"] == saved


def test_arctic_supplies_missing_settings_and_spares_biases_from_decay(convert):
    values = convert(ARCTIC + "optimizer:\n  learning_rate: 1e-5\n", case=WITHOUT_SETTINGS)["values"]
    groups = [[values[f"optimizer/param_groups/{n}/{key}"] for key in ("lr", "eps", "weight_decay")] for n in (0, 1)]
    assert groups == [[1e-5, 1e-8, 0.1], [1e-5, 1e-8, 0]]


def test_a_saved_config_is_never_refused(tmp_path):
    def make_odd(content):
        content["ds_config"] |= {7: None, "fp16": True, "gradient_clipping": [], "optimizer": {"type": "ForkedAdam"}}
        content["ds_config"]["zero_optimization"] |= {"cpu_offload": True, "offload_optimizer": {"device": 3}}

    tag = copy_case(BF16_STAGE_2, tmp_path)
    edit(tag, "*.pt", make_odd)
    optstate("convert", tag, tmp_path / "out", "--to", "deepspeed", "--dp", 2)
    optstate("diff", case_path(BF16_STAGE_2), tmp_path / "out")


def test_a_saved_switch_in_quotes_still_decides_the_order(convert, tmp_path):
    def quote(content):
        content["ds_config"]["zero_optimization"]["round_robin_gradients"] = "true"
        content.get("optimizer_state_dict", {}).pop("param_slice_mappings", None)

    convert(zero(2, round_robin_gradients=True) | BF16)
    edit(tmp_path / "out", "*/*.pt", quote)
    optstate("diff", case_path(BF16_STAGE_2), tmp_path / "out")
    message = optstate("convert", tmp_path / "out", tmp_path / "again", "--to", "deepspeed").stderr
    assert "round_robin_gradients" in message
