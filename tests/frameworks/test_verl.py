"""Stock verl, on a CPU, judges what we write."""

import json
import os

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file

import optstate.torch as ost
from support.cli import optstate
from support.paths import CORPUS, case_path
from support.tensors import read_safetensors
from support.verl_files import FACTS
from support.verl_runs import Verl, model_config

TOKENS = [[3, 9, 27, 7, 21, 26, 4]]
FLAT, ORIGINAL, FSDP2 = {"strategy": "fsdp"}, {"strategy": "fsdp", "use_orig_params": True}, {"strategy": "fsdp2"}
TIED = model_config("qwen2", tie_word_embeddings=True)
EXPERTS = model_config("qwen3_moe", num_experts=3, num_experts_per_tok=2, moe_intermediate_size=5)
LORA = {"model": {"lora_rank": 2, "lora_alpha": 4}}
LORA_ONLY = LORA | {"checkpoint": {"save_lora_only": True}}
WHOLE = {"wrap_policy": {"disable": True}}

# The model, what both runs share, and the ranks and the engine's config of each.
MOVES = {
    "flat to a hybrid": (TIED, {}, (3, FLAT), (4, FLAT | {"fsdp_size": 2})),
    "experts from FSDP2 to original parameters": (EXPERTS, {}, (2, FSDP2), (3, ORIGINAL)),
    "LoRA from flat to FSDP2": (model_config(), LORA, (2, FLAT), (3, FSDP2)),
}
if os.environ.get("OPTSTATE_TEST_FULL") == "1":
    MOVES |= {
        "flat to one rank": (TIED, {}, (2, FLAT), (1, FLAT)),
        "original parameters from one rank to a hybrid": (TIED, {}, (1, ORIGINAL), (4, ORIGINAL | {"fsdp_size": 2})),
        "original parameters to one rank": (TIED, {}, (2, ORIGINAL), (1, ORIGINAL)),
        "FSDP2 from one rank to a hybrid": (EXPERTS, {}, (1, FSDP2), (6, FSDP2 | {"fsdp_size": 3})),
        "FSDP2 to replicas alone": (TIED, {}, (3, FSDP2), (2, FSDP2 | {"fsdp_size": 1})),
        "flat to eleven ranks": (TIED, {}, (2, FLAT), (11, FLAT)),
        "one unit": (TIED, WHOLE, (2, FLAT), (3, FLAT)),
        "only the adapter, flat": (model_config(), LORA_ONLY, (2, FLAT), (3, FLAT)),
        "only the adapter, FSDP2": (model_config(), LORA_ONLY, (2, FSDP2), (3, FSDP2)),
        "LoRA with original parameters": (TIED, LORA, (3, ORIGINAL), (2, ORIGINAL)),
    }


@pytest.fixture(scope="module")
def verl():
    with Verl() as server:
        yield server


def settings_of(engine):
    settings = {"use_orig_params": False, "fsdp_size": -1, "param_dtype": "fp32"} | engine
    return [f"--set={FACTS}/{key}={json.dumps(value)}" for key, value in settings.items()]


def exported_logits(folder, config):
    if (folder / "adapter_config.json").exists():
        torch.manual_seed(7)
        base = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
        model = PeftModel.from_pretrained(base, folder)
    else:
        how = {"output_loading_info": True, "experts_implementation": "eager"}
        model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, **how)
        assert not any(report.values())
    return model.eval()(torch.tensor(TOKENS)).logits


@pytest.mark.parametrize("move", MOVES)
def test_verl_resumes_at_another_layout(move, verl, tmp_path):
    config, shared, (ranks, engine), (new_ranks, new_engine) = MOVES[move]
    saved, resized = tmp_path / "saved", tmp_path / "resized"
    actions = [("train", 2), ("save", saved), ("dump", tmp_path / "before"), ("logits", TOKENS), ("train", 2)]
    *_, group, logits, losses = verl.run(config, ranks, actions, **shared, **engine)
    optstate("convert", saved, resized, "--to", "verl", "--dp", new_ranks, *settings_of(new_engine))
    actions = [("load", resized), ("dump", tmp_path / "after"), ("train", 2)]
    _, new_group, new_losses = verl.run(config, new_ranks, actions, **shared, **new_engine)
    assert read_safetensors(tmp_path / "after") == read_safetensors(tmp_path / "before")
    assert new_group == group
    assert new_losses == pytest.approx(losses, rel=1e-5)
    optstate("convert", saved, tmp_path / "model", "--to", "hf")
    torch.testing.assert_close(exported_logits(tmp_path / "model", config), torch.tensor(logits), atol=1e-5, rtol=1e-5)


def test_ranks_that_fsdp1_let_drift_apart_are_not_taken_for_replicas(verl, tmp_path):
    """With one rank in a shard group, FSDP1 switches to NO_SHARD, and averages the gradients over that rank alone."""
    verl.run(TIED, 2, [("train", 2), ("save", tmp_path / "saved")], **FLAT, fsdp_size=1)
    assert "fsdp_size=1" in optstate("convert", tmp_path / "saved", tmp_path / "out", status=2).stderr
    optstate("convert", tmp_path / "saved/model_world_size_2_rank_1.pt", tmp_path / "out", "--exclude", "other_parts")


def test_the_supervised_trainer_goes_on_with_the_same_samples(verl, tmp_path):
    actions = [("train", 2), ("next_samples",), ("next_samples",), ("save_run", tmp_path / "run"), ("next_samples",)]
    *_, samples, losses = verl.run(TIED, 2, [*actions, ("train", 1)], **FSDP2)
    optstate("convert", tmp_path / "run", tmp_path / "resized", "--to", "verl", "--dp", 3)
    actions = [("load_run", tmp_path / "resized"), ("next_samples",), ("train", 1)]
    assert verl.run(TIED, 3, actions, **FSDP2) == [2, samples, pytest.approx(losses, rel=1e-5)]


def test_verl_goes_on_from_plain_pytorch(verl, tmp_path):
    """The source has no mesh, no scheduler and no order, so those are all the writer's own."""
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(**TIED)
    config.save_pretrained(tmp_path)
    model, batch = transformers.AutoModelForCausalLM.from_config(config), torch.randint(30, (4, 9))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    def step():
        optimizer.zero_grad()
        (loss := model(batch, labels=batch).loss).backward()
        optimizer.step()
        return loss.item()

    step(), step()
    ost.save({"model": model, "optimizer": optimizer}, tmp_path / "native")
    optstate("convert", tmp_path / "native", tmp_path / "dcp", "--to", "dcp")
    optstate(
        "convert", tmp_path / "dcp", tmp_path / "out", "--to=verl", "--dp=2", "--hf-config", tmp_path / "config.json"
    )
    actions = [("load", tmp_path / "out"), ("dump", tmp_path / "after"), ("train", 2, batch.tolist())]
    *_, losses = verl.run(TIED, 2, actions, optimizer={"clip_grad": 1e9})
    found = load_file(tmp_path / "after")
    for name, weight in model.named_parameters():
        assert torch.equal(found[f"model/{name}"], weight)
        assert all(
            torch.equal(found[f"optimizer/state/{name}/{key}"], item) for key, item in optimizer.state[weight].items()
        )
    assert losses == pytest.approx([step(), step()], rel=1e-5)


@pytest.mark.parametrize("options", [("--dp", 2), ("--dp", 4, "--set", f"{FACTS}/fsdp_size=2")])
def test_the_model_merger_takes_our_files(options, verl, tmp_path):
    optstate("convert", case_path("verl-fsdp1-dp3"), tmp_path / "resized", "--to", "verl", *options)
    verl.merge(tmp_path / "resized", tmp_path / "model")
    wanted = load_file(CORPUS / "verl-fsdp1-dp3/expected-hf.safetensors")
    merged = load_file(tmp_path / "model/model.safetensors")
    torch.testing.assert_close(merged, {name: weight.bfloat16() for name, weight in wanted.items()}, atol=0, rtol=0)
