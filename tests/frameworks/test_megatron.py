"""Megatron's stock trainer judges `--to megatron`, and its live model judges `--to hf`."""

import functools
import json
import os

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from support import megatron_twin
from support.cli import optstate
from support.megatron import BF16, LLAMA, LLAMA3_ROPE, UNTIED, Trainer, experts, layout, sizes
from support.tensors import assert_same_bits

ARGS = "trainer/framework/megatron/args"
# No layout pads this vocabulary. Padded rows take part in the softmax, so other rows would give another loss.
SIZES = sizes(vocabulary=48, multiple=4)
GPT = "--max-position-embeddings 32 --group-query-attention"
SPARSE = f"{LLAMA} {SIZES} {UNTIED} {experts()}"
MODELS = {
    "llama": f"{LLAMA} {SIZES} {UNTIED}",
    "qwen2": f"{LLAMA} {sizes()} {UNTIED} --add-qkv-bias",
    "qwen3": f"{LLAMA} {sizes(head=8)} --qk-layernorm --rotary-base 1000000 --norm-epsilon 1e-6",
    "mixtral": SPARSE,
    "qwen3_moe": f"{SPARSE} --moe-ffn-hidden-size 6 --qk-layernorm --moe-router-pre-softmax",
    "gpt": f"{GPT} {SIZES} {UNTIED}",
    "shared_experts": f"{SPARSE} --moe-shared-expert-intermediate-size 8 --moe-layer-freq 2",
}
FAMILIES = ["llama", "qwen2", "qwen3", "mixtral", "qwen3_moe"]
VARIANTS = {  # flags that config.json must express, and the family that can
    "biases": (MODELS["llama"].replace("--disable-bias-linear", ""), "llama"),
    "window": (f"{MODELS['llama']} --window-size 3,0", "mistral"),
    "llama3_rope": (f"{MODELS['llama']} --use-rope-scaling --rotary-base 1000000", "llama"),
    "dense_layers": (f"{SPARSE} --moe-ffn-hidden-size 6 --qk-layernorm --moe-layer-freq 2", "qwen3_moe"),
}
MODELS |= {name: flags for name, (flags, _) in VARIANTS.items()}
EXPORTS = {family: family for family in FAMILIES} | {name: family for name, (_, family) in VARIANTS.items()}
FIRST_LAYOUTS = {"llama": (2, layout(tp=2)), "gpt": (2, layout(tp=2)), "mixtral": (2, layout(ep=2))}

MOVES = {  # the model, the new run's ranks and flags, and what convert is told
    "tp2-to-pp2": ("llama", 2, f"{BF16} {layout(pp=2)}", []),
    "no-distributed-optimizer": ("llama", 1, "--bf16", ["--set", f"{ARGS}/use_distributed_optimizer=false"]),
    "ep2-to-ep1": ("mixtral", 1, BF16, ["--set", f"{ARGS}/expert_model_parallel_size=1"]),
    "ep1-to-ep2": ("qwen3_moe", 2, f"{BF16} {layout(ep=2)}", ["--set", f"{ARGS}/expert_model_parallel_size=2"]),
}
if os.environ.get("OPTSTATE_TEST_FULL"):
    MOVES |= {
        "tp2-to-dp2": ("llama", 2, BF16, []),
        "tied-tp1-to-tp2": ("qwen3", 2, f"{BF16} {layout(tp=2)}", ["--tp", "2"]),
        "ep2-to-tp2-ep2": ("mixtral", 4, f"{BF16} {layout(tp=2, ep=2)} --sequence-parallel", []),
        "unknown-dense-family": ("gpt", 1, BF16, []),
        "unknown-sparse-family": ("shared_experts", 2, f"{BF16} {layout(tp=2)} --sequence-parallel", ["--tp", "2"]),
    }


@pytest.fixture(scope="module")
def megatron():
    with Trainer() as trainer:
        yield trainer


@pytest.fixture(scope="module")
def first_run(megatron, tmp_path_factory):
    """A model's checkpoint of step 3 in Megatron's default form, and the report of the run that went on to step 5."""

    @functools.cache
    def run(model):
        folder = tmp_path_factory.mktemp(model)
        ranks, flags = FIRST_LAYOUTS.get(model, (1, ""))
        return folder, megatron.run(ranks, MODELS[model], BF16, flags, steps=5, save=folder)

    return run


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert_same_bits(found[name], tensor)


@pytest.mark.parametrize(("model", "family"), EXPORTS.items())
def test_an_export_gives_the_live_models_logits(first_run, model, family, tmp_path):
    folder, report = first_run(model)
    optstate("convert", folder, tmp_path / "hf", "--to", "hf", "--dtype", "bf16")
    assert AutoConfig.from_pretrained(tmp_path / "hf").model_type == family
    logits = megatron_twin.logits_of(tmp_path / "hf", report["saved"]["tokens"])
    torch.testing.assert_close(logits, report["saved"]["logits"], atol=1e-4, rtol=0)


def test_the_stock_model_does_not_get_the_factor_that_its_arguments_record(megatron, tmp_path):
    saved = megatron.run(1, MODELS["llama3_rope"], BF16, "--rope-scaling-factor 2", steps=3, save=tmp_path / "run")[
        "saved"
    ]
    export = ["convert", tmp_path / "run", tmp_path / "hf", "--to", "hf", "--dtype", "bf16"]
    assert "rope_scaling_factor is 2" in optstate(*export, status=2).stderr
    (tmp_path / "rope.json").write_text(json.dumps({"model_type": "llama", "rope_scaling": LLAMA3_ROPE}))
    optstate(*export, "--hf-config", tmp_path / "rope.json")
    logits = megatron_twin.logits_of(tmp_path / "hf", saved["tokens"])
    torch.testing.assert_close(logits, saved["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("move", MOVES)
def test_the_default_form_resumes_on_another_layout(megatron, first_run, move, tmp_path):
    model, ranks, flags, options = MOVES[move]
    folder, first = first_run(model)
    optstate("convert", folder, tmp_path / "moved", "--to", "megatron", *options)
    resumed = megatron.run(ranks, MODELS[model], flags, steps=2, load=tmp_path / "moved")
    assert_same_tensors(resumed["loaded"]["tensors"], first["saved"]["tensors"])
    for fact in ("settings", "scheduler", "iteration", "consumed_train_samples"):
        assert resumed["loaded"][fact] == first["saved"][fact]
    # Another layout adds its bf16 numbers in another order.
    assert resumed["losses"] == pytest.approx(first["losses"][3:], abs=0.02)


def test_on_the_same_layout_dropout_and_the_loss_scale_go_on_as_from_megatrons_own_files(megatron, tmp_path):
    flags = f"{MODELS['llama']} --fp16 --use-distributed-optimizer --initial-loss-scale 64 --hidden-dropout 0.3"
    first = megatron.run(1, flags, steps=3, save=tmp_path / "first")
    optstate("convert", tmp_path / "first", tmp_path / "native")
    optstate("convert", tmp_path / "native", tmp_path / "back", "--to", "megatron")
    stock, ours = (megatron.run(1, flags, "--initial-loss-scale 8", load=tmp_path / name) for name in ("first", "back"))
    assert ours["loaded"]["loss_scale"] == first["saved"]["loss_scale"] == 64
    assert ours["losses"] == stock["losses"]
    assert_same_tensors(ours["final"]["tensors"], stock["final"]["tensors"])


def loss_on_step(model, step):
    """On the samples that Megatron's job draws for that step, counted from 0."""
    draws = [torch.Generator().manual_seed(4 * step + row) for row in range(4)]
    batch = torch.stack([torch.randint(model.config.vocab_size, (17,), generator=draw) for draw in draws])
    return torch.nn.functional.cross_entropy(model(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten())


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_run_of_transformers_goes_on_in_megatron(megatron, first_run, family, tmp_path):
    like, report = first_run(family)
    config = megatron_twin.config_of(report["args"])
    torch.manual_seed(0)
    settings = AutoConfig.for_model(**config, initializer_range=0.2)
    model = AutoModelForCausalLM.from_config(settings, dtype=torch.float32, experts_implementation="eager")
    groups = [
        {"params": [(name, weight) for name, weight in model.named_parameters() if (weight.ndim > 1) == decays]}
        | {"weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.8, 0.9), eps=1e-7)

    def train(step):
        optimizer.zero_grad()
        loss = loss_on_step(model, step)
        loss.backward()
        optimizer.step()
        return loss.item()

    for step in range(3):
        train(step)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "global_step": 3}
    torch.save(state, tmp_path / "run.pt")
    settings.to_json_file(tmp_path / "config.json")
    options = ["--to", "megatron", "--hf-config", tmp_path / "config.json", "--like", like]
    optstate("convert", tmp_path / "run.pt", tmp_path / "moved", *options)

    ranks, flags = FIRST_LAYOUTS[family]
    flags = f"{MODELS[family]} {flags} --use-distributed-optimizer --clip-grad 0"
    resumed = megatron.run(ranks, flags, steps=2, load=tmp_path / "moved", fused_adam=True)
    loaded = resumed["loaded"]
    assert (loaded["iteration"], loaded["consumed_train_samples"]) == (3, 12)
    assert {(of["step"], of["betas"], of["eps"]) for of in loaded["settings"].values()} == {(3, (0.8, 0.9), 1e-7)}
    for kind in ("master", "exp_avg", "exp_avg_sq"):
        live = {name: optimizer.state[weight].get(kind, weight).detach() for name, weight in model.named_parameters()}
        found = megatron_twin.split(loaded["tensors"], config, "optimizer/state/", f"/{kind}")
        assert_same_tensors(megatron_twin.as_live(found, config), live)
    for group in optimizer.param_groups:
        group["lr"] = loaded["settings"]["output_layer.weight"]["lr"]
    assert resumed["losses"] == pytest.approx([train(3), train(4)], abs=1e-4)


def test_a_model_alone_starts_a_run_from_its_recorded_arguments(megatron, first_run, tmp_path):
    folder, report = first_run("qwen3")
    optstate("convert", folder, tmp_path / "hf", "--to", "hf")
    advice = optstate("convert", tmp_path / "hf", tmp_path / "release", "--to", "megatron").stderr
    assert "layernorm_epsilon=1e-06, qk_layernorm=True" in advice
    flags = f"--use-checkpoint-args --norm-epsilon 1e-6 --qk-layernorm --vocab-size 43 {BF16}"
    loaded = megatron.run(1, flags, steps=0, load=tmp_path / "release")["loaded"]
    assert (loaded["iteration"], loaded["consumed_train_samples"]) == (0, 0)
    torch.testing.assert_close(loaded["logits"], report["saved"]["logits"], atol=1e-5, rtol=0)
