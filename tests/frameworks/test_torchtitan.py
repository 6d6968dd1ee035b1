"""Stock torchtitan resumes from what we write, and transformers takes our exports of its runs."""

import json
from typing import NamedTuple

import pytest
import torch
from transformers import AutoModelForCausalLM

from support.cli import optstate
from support.tensors import assert_same_bits
from support.torchtitan import WITHOUT_LOADER, Trainer, twin
from support.whole import assert_same_tensors


class Recipe(NamedTuple):
    config: dict
    options: dict  # of both runs
    first: tuple[int, dict]  # the ranks and the layout
    second: tuple[int, dict]
    tolerance: float = 1e-5


RECIPES = {
    "llama": Recipe(twin(), {"norms_apart": True}, (3, {}), (4, {"tp": 2})),
    "qwen3": Recipe(twin("qwen3", tie_word_embeddings=True), {}, (2, {"tp": 2}), (3, {})),
    # torchtitan's experts always multiply in bf16.
    "qwen3_moe": Recipe(twin("qwen3_moe"), {"balances": False}, (2, {"ep": 2}), (3, {}), 2e-2),
}


@pytest.fixture(scope="module")
def trainer():
    with Trainer() as server:
        yield server


class Run:
    """Four steps, of which the third is saved."""

    def __init__(self, trainer, recipe, folder):
        self.recipe, self.dump, self.config = recipe, folder / "outputs", folder / "config.json"
        self.config.write_text(json.dumps(recipe.config))
        ranks, layout = recipe.first
        last = {"last_step": 4, "checkpoint": {"last_save_model_only": True}}
        self.result = trainer.run(ranks, recipe.config, self.dump, 4, layout=layout, **recipe.options, **last)
        self.step = self.dump / "checkpoint/step-3"


@pytest.fixture(scope="module")
def runs(trainer, tmp_path_factory):
    made = {}

    def run_of(family):
        if family not in made:
            made[family] = Run(trainer, RECIPES[family], tmp_path_factory.mktemp(family))
        return made[family]

    return run_of


@pytest.mark.parametrize("family", RECIPES)
def test_it_resumes_at_another_layout_from_a_zero_checkpoint_of_the_twin(trainer, runs, family, tmp_path):
    run = runs(family)
    to_zero = ["--to", "deepspeed", "--stage", 3, "--dp", 2, "--model-layout", "hf", "--hf-config", run.config]
    optstate("convert", run.step, tmp_path / "zero", *to_zero, "--exclude", "trainer/*/*", "--exclude", "*expert_bias*")
    optstate("convert", tmp_path / "zero", tmp_path / "checkpoint", "--to", "torchtitan", "--hf-config", run.config)

    ranks, layout = run.recipe.second
    options = run.recipe.options | {"layout": layout, "checkpoint": WITHOUT_LOADER}
    resumed = trainer.run(ranks, run.recipe.config, tmp_path, 4, **options)
    loaded, saved = resumed["at"][3], run.result["at"][3]
    assert_same_tensors(loaded["tensors"], saved["tensors"])
    assert (loaded["counts"], loaded["groups"]) == ({3}, saved["groups"])
    assert resumed["at"][4]["groups"] == run.result["at"][4]["groups"]
    assert resumed["losses"] == {4: pytest.approx(run.result["losses"][4], abs=run.recipe.tolerance / 10)}
    if family != "qwen3_moe":
        torch.testing.assert_close(resumed["at"][4]["tensors"], run.result["at"][4]["tensors"], atol=1e-5, rtol=1e-4)


def test_a_run_with_other_fusions_resumes_by_like_and_keeps_its_place_in_the_data(trainer, runs, tmp_path):
    run = runs("llama")
    options = run.recipe.options | {"fused_qkv": False, "fused_w13": True}
    trainer.run(
        3, run.recipe.config, tmp_path / "trial", 1, checkpoint={"enable_first_step_checkpoint": True}, **options
    )
    like = ["--like", tmp_path / "trial", "--hf-config", run.config]
    assert optstate("convert", run.step, tmp_path / "moved/step-3", "--to", "torchtitan", *like).stderr == ""

    start = {"initial_load_path": str(tmp_path / "moved/step-3"), "initial_load_model_only": False}
    resumed = trainer.run(3, run.recipe.config, tmp_path / "new", 4, checkpoint=start, **options)
    assert_same_tensors(resumed["at"][3]["hf"], run.result["at"][3]["hf"])
    assert resumed["at"][4]["progress"] == run.result["at"][4]["progress"]
    assert resumed["losses"] == {4: pytest.approx(run.result["losses"][4], abs=1e-6)}


def export(run, folder):
    optstate("convert", run.dump, folder, "--to", "hf", "--hf-config", run.config)
    eager = {"experts_implementation": "eager"} if "num_experts" in run.recipe.config else {}
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **eager)
    assert not any(report.values())
    return model


@pytest.mark.parametrize("family", RECIPES)
def test_an_export_gives_the_live_models_logits(runs, family, tmp_path):
    run = runs(family)
    logits = export(run, tmp_path / "model")(run.result["tokens"]).logits
    assert run.result["logits"].abs().max() > 1
    torch.testing.assert_close(logits, run.result["logits"], atol=run.recipe.tolerance, rtol=0)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_a_model_that_transformers_saved_seeds_a_run(trainer, runs, family, tmp_path):
    run = runs(family)
    export(run, tmp_path / "exported").save_pretrained(tmp_path / "model")
    optstate("convert", tmp_path / "model", tmp_path / "checkpoint", "--to", "torchtitan")
    seeded = trainer.run(1, run.recipe.config, tmp_path, 0)["at"][0]["tensors"]
    assert seeded
    for name, weight in seeded.items():
        assert_same_bits(weight, run.result["at"][4]["tensors"][name], name)
