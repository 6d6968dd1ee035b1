"""A live model of transformers beside its files: the real save_pretrained and from_pretrained judge both directions."""

import copy
import json
import os
import re
import shutil
import warnings

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto import modeling_auto

import optstate
import optstate.torch as ost
from support import cli
from support.paths import CORPUS, ROOT, case_names, case_path
from support.ranks import run_ranks
from support.tensors import assert_same_bits
from support.trainer_runs import SAVED_STEP, TrainerRun, build, whole

FAMILIES = ["mixtral", "qwen3_moe", "qwen2_moe", "gpt_neox", "llava", "gemma3"]
TOKENS = torch.arange(12).reshape(2, 6)


def made(name, seed=0):
    torch.manual_seed(seed)
    return build(name).eval()


def trained(name, seed=0, steps=1):
    model = made(name, seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(steps):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
    return model, optimizer


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert_same_bits(whole(found[name]), tensor, name)


def moments(model, optimizer, field="exp_avg"):
    return {name: optimizer.state[parameter][field] for name, parameter in model.named_parameters()}


def export(source, folder, *flags):
    cli.optstate("convert", source, folder, "--to", "hf", *flags)
    return load_file(folder / "model.safetensors")


# Out


@pytest.mark.parametrize("name", FAMILIES)
def test_an_export_is_what_save_pretrained_writes(name, tmp_path):
    model, optimizer = trained(name)
    model.save_pretrained(tmp_path / "stock")
    ost.save({"model": model, "optimizer": optimizer}, tmp_path / "saved")
    ours = export(tmp_path / "saved", tmp_path / "out", "--hf-config", tmp_path / "stock")
    assert_same(ours, load_file(tmp_path / "stock" / "model.safetensors"))
    loaded = type(model).from_pretrained(tmp_path / "out")
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("name", ["mixtral", "gemma3"])
def test_wrappers_leave_the_names_and_masters_are_exported(name, tmp_path):
    model = made(name).bfloat16()
    optimizer = ost.AdamW(model.parameters(), lr=1e-4)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    ost.save({"model": model, "optimizer": optimizer}, tmp_path / "saved")
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path / "assets")
    wide = made(name, 1)
    ost.load(wide, tmp_path / "saved")
    wide.save_pretrained(tmp_path / "stock")
    expected = load_file(tmp_path / "stock" / "model.safetensors")
    assert not any(torch.equal(tensor, tensor.bfloat16().float()) for tensor in expected.values())
    assert_same(export(tmp_path / "saved", tmp_path / "out", "--assets", tmp_path / "assets"), expected)

    layers = wide.get_decoder().layers
    layers[0] = checkpoint_wrapper(layers[0])
    weights = {f"module._orig_mod.{key}": p.detach() for key, p in wide.named_parameters(remove_duplicate=False)}
    torch.save(weights, tmp_path / "assets" / "wrapped.pt")
    found = export(tmp_path / "assets" / "wrapped.pt", tmp_path / "plain")
    found.pop("language_model.lm_head.weight", None)  # torch.save records no tie
    assert_same(found, expected)


TWINS = [name for name in case_names() if (CORPUS / name / "expected-hf.safetensors").exists() and "lora" not in name]


@pytest.mark.parametrize("case", TWINS)
def test_an_export_of_another_trainer_has_the_logits_of_its_twin(case, tmp_path):
    """Only torchtitan's files need to be told the config."""
    config, twin = CORPUS / case / "hf-config.json", tmp_path / "twin"
    twin.mkdir()
    shutil.copy(config, twin / "config.json")
    shutil.copy(CORPUS / case / "expected-hf.safetensors", twin / "model.safetensors")
    flags = ["--hf-config", config] if "titan" in case else []
    flags += ["--exclude", "*expert_bias*"] if case == "torchtitan-qwen3-moe-ep2" else []
    # The twin has the weights that ran, and an export takes their masters.
    dtype = load_file(twin / "model.safetensors")["model.norm.weight"].dtype
    export(case_path(case), tmp_path / "out", "--dtype", "bf16" if dtype == torch.bfloat16 else "fp32", *flags)
    how = {"dtype": "float32", "experts_implementation": "eager"}  # the grouped one refuses such narrow experts
    ours, report = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True, **how)
    assert not any(report.values())
    expected = hf.AutoModelForCausalLM.from_pretrained(twin, **how)(TOKENS).logits
    assert torch.equal(ours(TOKENS).logits, expected)


def test_a_given_config_gets_the_dtype_of_the_weights(tmp_path):
    model = made("gpt_neox")
    model.save_pretrained(tmp_path / "stock")
    ost.save(model.half(), tmp_path / "saved")
    export(tmp_path / "saved", tmp_path / "out", "--hf-config", tmp_path / "stock" / "config.json")
    stock = json.loads((tmp_path / "stock" / "config.json").read_text())
    assert json.loads((tmp_path / "out" / "config.json").read_text()) == stock | {"dtype": "float16"}
    assert "embed_out.weight" in export(tmp_path / "saved", tmp_path / "bare")  # its names prove this family


def test_a_family_without_a_table_keeps_names_that_load(tmp_path):
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = hf.ViTModel(hf.ViTConfig(image_size=4, patch_size=2, **shape))
    model.save_pretrained(tmp_path / "stock")
    ost.save(model, tmp_path / "saved")
    given = ["--hf-config", tmp_path / "stock"]
    assert "type vit" in cli.optstate("convert", tmp_path / "saved", tmp_path / "out", "--to", "hf", *given).stderr
    assert_same(hf.ViTModel.from_pretrained(tmp_path / "out").state_dict(), model.state_dict())
    assert "type vit" in cli.optstate("inspect", tmp_path / "saved", "--model-layout", "hf", *given, status=2).stderr
    cli.optstate("inspect", tmp_path / "stock", "--model-layout", "hf")
    with pytest.raises(optstate.MismatchError, match="not in the checkpoint"):
        ost.load(model, tmp_path / "stock")


def listed_types():
    """Those that have a table, and those that are known to lack one."""
    text = (ROOT / "src/training/layout/live_families.c").read_text().partition("ost_live_families[]")[2]
    tables, _, rest = text.partition("ost_live_types_without_table")
    return [set(" ".join(re.findall(r'"([\w -]+)"', part)).split()) for part in (tables, rest)]


def test_every_type_that_transformers_renames_is_known():
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping
    from transformers.core_model_loading import PrefixChange

    steps = {kind: get_checkpoint_conversion_mapping(kind) or [] for kind in hf.CONFIG_MAPPING}
    renamed = {kind for kind, own in steps.items() if not all(isinstance(step, PrefixChange) for step in own)}
    assert len(renamed) > 100
    assert renamed <= set.union(*listed_types())


# Their default configs build no model.
SETTINGS = {
    "dots1": {"n_routed_experts": 2, "n_shared_experts": 1, "num_experts_per_tok": 1},
    "hunyuan_v1_moe": {"head_dim": 8},
    "lfm2_moe": {"layer_types": ["conv"] * 32},
    "aya_vision": {"vision_config": {"model_type": "siglip_vision_model"}},
}
HEADS = ["IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CAUSAL_LM"]
EVERY_TYPE = sorted(kind for kind in listed_types()[0] if not kind.endswith("_vision_model"))
SOME_TYPES = [
    "afmoe",
    "ernie4_5_moe",
    "granitemoe",
    "jamba",
    "lfm2_moe",
    "llava_next",
    "minimax_m2",
    "phimoe",
    "qwen2_5_vl",
]


@pytest.mark.parametrize("kind", EVERY_TYPE if os.environ.get("OPTSTATE_TEST_FULL") else SOME_TYPES)
def test_each_table_is_that_of_transformers(kind, tmp_path):
    """The model is built at full size without memory, and its first layers' names get small tensors."""
    classes = (getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES").get(kind) for head in HEADS)
    with torch.device("meta"):
        model = getattr(hf, next(filter(None, classes)))(hf.CONFIG_MAPPING[kind](**SETTINGS.get(kind, {})))
    shapes = {key: (4,) * tensor.ndim for key, tensor in model.state_dict().items()}
    live = {key: torch.randn(shape) for key, shape in shapes.items() if not re.search(r"\.(\d\d+|[5-9])\.", key)}
    model.config.save_pretrained(tmp_path)
    torch.save(live, tmp_path / "live.pt")
    assert_same(export(tmp_path / "live.pt", tmp_path / "out"), revert_weight_conversion(model, dict(live)))
    cli.optstate("convert", tmp_path / "out", tmp_path / "back", "--to", "deepspeed", "--stage", 2)
    with pytest.warns(optstate.CheckpointWarning, match="no optimizer"):
        back = ost.read(tmp_path / "back")["model"]
    assert_same({key: back[key] for key in live}, live)


# A Trainer's run


def _train(names, folder):
    return {name: TrainerRun(name).train(folder / name).state for name in names}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return folder, run_ranks(1, _train, ["qwen3_moe", "llava"], folder)[0]


@pytest.mark.parametrize("name", ["qwen3_moe", "llava"])
def test_a_trainers_moments_get_the_names_of_its_weights(runs, name, tmp_path):
    seen, source = runs[1][name], runs[0] / name / f"checkpoint-{SAVED_STEP}"
    live = {key.removeprefix("exp_avg/"): item for key, item in seen.items() if key.startswith("exp_avg/")}
    found = ost.read(source, model_layout="hf")
    states = {key: state["exp_avg"] for key, state in found["optimizer"]["state"].items()}
    assert_same(states, revert_weight_conversion(made(name), live))
    assert_same(found["model"], load_file(source / "model.safetensors"))
    # The stock Trainer resumes by the live names alone, which its own folder does not have.
    cli.optstate("convert", source, tmp_path / "again", "--to", "trainer")
    weights = {key.removeprefix("weight/"): item for key, item in seen.items() if key.startswith("weight/")}
    assert_same(load_file(tmp_path / "again" / "model.safetensors"), weights)


class ResumedError(Exception):
    pass


def resumed(checkpoint):
    """The stock Trainer's model and optimizer, as it is about to go on."""

    class Stopper(hf.TrainerCallback):
        def on_step_begin(self, *_, **__):
            raise ResumedError

    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(checkpoint))
    options = {"use_cpu": True, "optim": "adamw_torch", "per_device_train_batch_size": 1, "report_to": []}
    arguments = hf.TrainingArguments(str(checkpoint.parent), max_steps=50, disable_tqdm=True, **options)
    rows = [dict.fromkeys(["input_ids", "labels"], TOKENS[0])] * 50
    trainer = hf.Trainer(model, arguments, train_dataset=rows, callbacks=[Stopper()])
    with pytest.raises(ResumedError):
        trainer.train(str(checkpoint))
    return model, trainer.optimizer


@pytest.mark.parametrize("case", ["megatron-moe-ep2-dp4", "megatron-pp2-dp2-tied", "torchtitan-qwen3-moe-w13"])
def test_the_trainer_loads_another_trainers_state(case, tmp_path):
    options = {"hf_config": CORPUS / case / "hf-config.json", "exclude": "*expert_bias*" if "titan" in case else ()}
    flags = ["--hf-config", options["hf_config"], *(["--exclude", options["exclude"]] if options["exclude"] else [])]
    batch = ["--set", "trainer/framework/trainer_state/train_batch_size=1"]
    cli.optstate("convert", case_path(case), tmp_path / "out", "--to", "trainer", *flags, *batch)
    model, optimizer = resumed(tmp_path / "out")
    with warnings.catch_warnings(action="ignore"):
        states = ost.read(case_path(case), model_layout="hf", **options)["optimizer"]["state"]
    expected = {key: state["exp_avg"] for key, state in states.items()}
    weights = revert_weight_conversion(model, dict(model.named_parameters()))
    assert_same(weights, export(case_path(case), tmp_path / "hf", *flags))
    assert_same(revert_weight_conversion(model, moments(model, optimizer)), expected)

    # DeepSpeed loads each group by position.
    cli.optstate("convert", case_path(case), tmp_path / "zero", "--to", "deepspeed", "--stage", 2, *flags)
    zero, order = ost.read(tmp_path / "zero")["optimizer"], list(dict(model.named_parameters()))
    assert_same({key: state["exp_avg"] for key, state in zero["state"].items()}, moments(model, optimizer))
    assert all(group["params"] == sorted(group["params"], key=order.index) for group in zero["param_groups"])


def test_a_bias_that_steers_the_routing_is_not_lost_on_the_way_to_the_trainer(tmp_path):
    case = "torchtitan-qwen3-moe-ep2"
    flags = ["--to", "trainer", "--model-layout", "hf", "--hf-config", CORPUS / case / "hf-config.json"]
    assert (
        "expert_bias is not zero" in cli.optstate("convert", case_path(case), tmp_path / "a", *flags, status=2).stderr
    )


# And in again


@pytest.mark.parametrize("name", FAMILIES)
def test_a_saved_folder_loads_into_the_live_model(name, tmp_path):
    model = made(name)
    model.save_pretrained(tmp_path, max_shard_size="2KB")
    other = made(name, 1)
    with warnings.catch_warnings(action="error"):
        report = ost.load(torch.compile(other, backend="eager"), tmp_path)
    assert (report.missing, report.unexpected) == ([], [])
    assert_same(other.state_dict(), model.state_dict())


def test_a_lone_file_with_the_names_of_an_earlier_release_loads(tmp_path):
    model, other = made("llava"), made("llava", 1)
    saved = revert_weight_conversion(model, model.state_dict())
    torch.save({key.replace("_tower.", "_tower.vision_model."): item for key, item in saved.items()}, tmp_path / "a.pt")
    ost.load(other, tmp_path / "a.pt")
    assert_same(other.state_dict(), model.state_dict())


def test_a_missing_expert_loads_nothing(tmp_path):
    made("mixtral").save_pretrained(tmp_path)
    other = made("mixtral", 1)
    with pytest.raises(optstate.MismatchError, match=r"experts\.1\.w3\.weight, which the model lacks"):
        ost.load(other, tmp_path, exclude="*.experts.1.w3.*")
    assert_same(other.state_dict(), made("mixtral", 1).state_dict())


@pytest.mark.parametrize("name", ["mixtral", "gpt_neox", "llava"])
def test_moments_follow_their_weights_there_and_back(name, tmp_path):
    model, optimizer = trained(name)
    model.config.save_pretrained(tmp_path)
    ost.save({"model": model, "optimizer": optimizer}, tmp_path / "saved")
    cli.optstate("convert", tmp_path / "saved", tmp_path / "hf", "--model-layout", "hf", "--hf-config", tmp_path)
    states = ost.read(tmp_path / "hf")["optimizer"]["state"]
    expected = revert_weight_conversion(model, moments(model, optimizer))
    assert_same({key: state["exp_avg"] for key, state in states.items()}, expected)
    other, others = trained(name, 1, steps=0)
    ost.load({"model": other, "optimizer": others}, tmp_path / "hf")
    assert_same(other.state_dict(), model.state_dict())
    for field in ("exp_avg", "exp_avg_sq", "step"):
        assert_same(moments(other, others, field), moments(model, optimizer, field))


def _load_sharded(folder):
    model, optimizer = trained("mixtral")
    other = fully_shard(made("mixtral", 1))
    others = torch.optim.AdamW(other.parameters())
    ost.load({"model": other, "optimizer": others}, folder)
    assert_same(other.state_dict(), model.state_dict())
    assert_same(moments(other, others), moments(model, optimizer))


def test_shards_take_their_own_experts(tmp_path):
    model, optimizer = trained("mixtral")
    model.config.save_pretrained(tmp_path)
    ost.save({"model": model, "optimizer": optimizer}, tmp_path / "saved")
    cli.optstate("convert", tmp_path / "saved", tmp_path / "hf", "--model-layout", "hf", "--hf-config", tmp_path)
    run_ranks(2, _load_sharded, tmp_path / "hf")


def scrambled(model):
    other = copy.deepcopy(model)
    with torch.no_grad():
        for parameter in other.parameters():
            parameter.add_(1 if parameter.requires_grad else 0)
    return other


@pytest.mark.parametrize("name", ["lora", "dora", "biased", "named", "ia3", "prompt"])
def test_an_adapters_folder_loads_into_the_peft_model(name, tmp_path):
    model = made(name)
    model.save_pretrained(tmp_path)
    other = scrambled(model)
    report = ost.load(other, tmp_path / "tuned" if name == "named" else tmp_path)
    assert (report.missing, report.unexpected) == ([], [])
    assert_same(other.state_dict(), model.state_dict())


def test_an_adapter_loads_under_its_own_name_and_without_a_peft_model(tmp_path):
    config = peft.LoraConfig(r=2, init_lora_weights=False)
    model = made("lora")
    model.add_adapter("second", config)
    model.set_adapter("second")
    model.save_pretrained(tmp_path / "two")
    other = scrambled(model)
    ost.load(other, tmp_path / "two" / "second")
    assert_same(other.state_dict(), model.state_dict())

    model = made("llama")
    model.add_adapter(config, "own")
    model.save_pretrained(tmp_path / "own")
    other = scrambled(model)
    ost.load(other, tmp_path / "own")
    assert_same(other.state_dict(), model.state_dict())


def test_an_adapters_folder_must_have_all_that_is_trained_or_adapted(tmp_path):
    made("named").save_pretrained(tmp_path)
    with pytest.raises(optstate.MismatchError, match=r"k_proj\.lora_A\.default\.weight: not in"):
        ost.load(made("lora").requires_grad_(False), tmp_path / "tuned")
    model = made("named")
    model.get_input_embeddings().requires_grad_()
    with pytest.raises(optstate.MismatchError, match=r"embed_tokens\.weight: not in"):
        ost.load(model, tmp_path / "tuned")
