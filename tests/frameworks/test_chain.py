"""One chain keeps every moment: Megatron to ZeRO-3 to verl to torchtitan.

The answers are the live Megatron run's, laid out here in plain PyTorch. At the end torchtitan's Trainer takes a step,
and so do transformers and torch.optim from those answers.
"""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from support.cli import inspect, optstate
from support.paths import CORPUS, case_facts, case_path
from support.torchtitan import WITHOUT_LOADER, Trainer
from support.whole import assert_same_tensors, whole_tensors

CASE = "megatron-tp2-dp2"
CONFIG = json.loads((CORPUS / CASE / "hf-config.json").read_text())
MOMENTS = ("exp_avg", "exp_avg_sq")


def as_llama(live, pattern):
    """Megatron's tensors whose names fit the pattern, as LlamaForCausalLM holds them."""

    def of(name):
        return live[pattern.format(name)]

    rows, groups, head = CONFIG["vocab_size"], CONFIG["num_key_value_heads"], CONFIG["head_dim"]
    tensors = {
        "model.embed_tokens": of("embedding.word_embeddings.weight")[:rows],
        "model.norm": of("decoder.final_layernorm.weight"),
        "lm_head": of("output_layer.weight")[:rows],
    }
    for layer in range(CONFIG["num_hidden_layers"]):
        attention, mlp = "decoder.layers.self_attention.linear_", "decoder.layers.mlp.linear_"
        by_head = of(attention + "qkv.weight")[layer].unflatten(0, (groups, -1, head))
        gate, up = of(mlp + "fc1.weight")[layer].chunk(2)
        own = {
            "self_attn.q_proj": by_head[:, :-2].flatten(0, 2),
            "self_attn.k_proj": by_head[:, -2].flatten(0, 1),
            "self_attn.v_proj": by_head[:, -1].flatten(0, 1),
            "self_attn.o_proj": of(attention + "proj.weight")[layer],
            "input_layernorm": of(attention + "qkv.layer_norm_weight")[layer],
            "post_attention_layernorm": of(mlp + "fc1.layer_norm_weight")[layer],
            "mlp.gate_proj": gate,
            "mlp.up_proj": up,
            "mlp.down_proj": of(mlp + "fc2.weight")[layer],
        }
        tensors |= {f"model.layers.{layer}.{name}": tensor for name, tensor in own.items()}
    return {f"{name}.weight": tensor.clone() for name, tensor in tensors.items()}


@pytest.fixture(scope="module")
def answers():
    """The masters as the weights, and the moments."""
    live = load_file(CORPUS / CASE / "expected.safetensors")
    assert_same_tensors(as_llama(live, "model/{}"), load_file(CORPUS / CASE / "expected-hf.safetensors"))
    tensors = {f"model/{name}": master for name, master in as_llama(live, "optimizer/state/{}/master").items()}
    for kind in MOMENTS:
        moments = as_llama(live, "optimizer/state/{}/" + kind)
        tensors |= {f"optimizer/state/{name}/{kind}": moment for name, moment in moments.items()}
    return tensors


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    zero = ["--to", "deepspeed", "--stage", 3, "--dp", 3, "--model-layout", "hf"]
    optstate("convert", case_path(CASE), folder / "deepspeed", *zero)
    to_verl = optstate("convert", folder / "deepspeed", folder / "verl", "--to", "verl", "--dp", 5)
    assert "weight_decay" in to_verl.stderr  # verl has one group, so from here on the norms decay too
    optstate("convert", folder / "verl", folder / "torchtitan/checkpoint", "--to", "torchtitan")
    return folder


@pytest.mark.parametrize("link", ["deepspeed", "verl", "torchtitan"])
def test_each_link_holds_every_master_and_moment(chain, answers, link):
    assert inspect(chain / link)["format"] == link
    found = whole_tensors(chain / link, "--model-layout", "hf", "--weights", "master")
    assert {found.pop(name).item() for name in list(found) if name.endswith("/step")} == {3}
    assert_same_tensors(found, answers)


def step_in_transformers(answers, batch):
    """The loss, and the weights after one step with the settings of Megatron's matrices."""
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIG), dtype=torch.float32)
    model.load_state_dict({name: answers[f"model/{name}"] for name in model.state_dict()})
    values = case_facts(CASE)["values"]
    settings = {field: values[field][0] for field in ("lr", "betas", "eps", "weight_decay")}
    optimizer = torch.optim.AdamW(model.parameters(), **settings)
    for name, weight in model.named_parameters():
        moments = {kind: answers[f"optimizer/state/{name}/{kind}"].clone() for kind in MOMENTS}
        optimizer.state[weight] = moments | {"step": torch.tensor(3.0)}
    loss = torch.nn.functional.cross_entropy(model(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten())
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    return loss.item(), model.state_dict()


def test_torchtitan_goes_on_from_the_end(chain, answers):
    with Trainer() as trainer:
        run = trainer.run(2, CONFIG, chain / "torchtitan", 4, checkpoint=WITHOUT_LOADER)
    assert_same_tensors(run["at"][3]["hf"], answers)
    loss, weights = step_in_transformers(answers, run["last_batch"])
    assert run["losses"] == {4: pytest.approx(loss, abs=1e-5)}
    for name, weight in weights.items():
        torch.testing.assert_close(run["at"][4]["hf"][f"model/{name}"], weight, atol=1e-5, rtol=0)
