"""transformers and PEFT judge our Trainer folders and exports, and write the folders that we read."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file

from support.cli import inspect, optstate
from support.ranks import run_ranks
from support.tensors import assert_same_bits
from support.zero_engine import (
    GLOBAL_BATCH,
    VOCABULARY,
    assert_restored,
    assert_same_update,
    batch,
    prepare_deepspeed,
    snapshot,
)


def llama(lora=False):
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = {"hidden_size": 12, "intermediate_size": 23, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, **shape))
    if not lora:
        return model
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False))


def plain_snapshot(trainer):
    state = {f"weight/{name}": tensor.clone() for name, tensor in trainer.model.state_dict().items()}
    for name, p in trainer.model.named_parameters():
        for key, item in {"master": p, **trainer.optimizer.state[p]}.items():
            state[f"{key}/{name}"] = float(item) if key == "step" else item.detach().clone()
    names = {p: name for name, p in trainer.model.named_parameters()}
    return state | {"names": [names[p] for group in trainer.optimizer.param_groups for p in group["params"]]}


def _train(folder, stage, resume_from=None, lora=False, bf16=True, steps=4, callbacks=()):
    """Trains to step 4, saving at step 3. Returns the state after step 3, or after the resume, and after step 4."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    config, ranks = None, torch.distributed.get_world_size()
    if stage is not None:
        prepare_deepspeed()
        zero = {"stage": stage, "reduce_bucket_size": 5000, "stage3_gather_16bit_weights_on_model_save": True}
        automatic = dict.fromkeys(
            ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto"
        )
        config = {"zero_optimization": zero, "bf16": {"enabled": "auto"}, **automatic}
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    arguments = TrainingArguments(
        str(folder),
        per_device_train_batch_size=GLOBAL_BATCH // ranks,
        max_steps=steps,
        save_steps=3,
        learning_rate=0.01,
        weight_decay=0.1,
        max_grad_norm=0,
        optim="adamw_torch",
        bf16=bf16,
        use_cpu=True,
        deepspeed=config,
        disable_tqdm=True,
    )
    states = []

    class Watcher(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 3:
                self.on_train_end(args, state, control)

        def on_train_end(self, args, state, control, **_):
            live = snapshot(trainer.model_wrapped) if config else plain_snapshot(trainer)
            states.append(live | {"engine/schedule": trainer.lr_scheduler.state_dict()["last_epoch"]})

    # A frozen base model is not in the checkpoint, so it must be the same one.
    torch.manual_seed(1 if lora or not resume_from else 2)
    rows = [{"input_ids": row, "labels": row} for step in range(8) for row in batch(step, 0, 1)]
    trainer = Trainer(llama(lora), arguments, train_dataset=rows, callbacks=[Watcher(), *callbacks])
    trainer.train(resume_from_checkpoint=resume_from and str(resume_from))
    return states


@pytest.fixture(scope="module")
def zero_2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    return folder / "checkpoint-3", run_ranks(3, _train, folder, 2)[0]


@pytest.mark.parametrize(("dp", "stage"), [(2, 2), (4, 3)])
def test_the_trainer_resumes_at_another_size(zero_2, dp, stage, tmp_path):
    source, (saved, stepped) = zero_2
    optstate("convert", source, tmp_path / "checkpoint-3", "--to", "deepspeed", "--dp", dp, "--stage", stage)
    loaded, after = run_ranks(dp, _train, tmp_path / "run", stage, tmp_path / "checkpoint-3")[0]
    assert_restored(loaded, saved)
    assert_same_update(after, stepped, saved, 0.05)


def _rates_after_resume(folder, resume_from):
    from transformers import TrainerCallback

    rates = []

    class Rates(TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **_):
            rates.append([group["lr"] for group in optimizer.param_groups])

    _train(folder, 2, resume_from, steps=5, callbacks=[Rates()])
    return rates


def test_a_learning_rate_that_is_set_lasts_under_the_trainers_scheduler(zero_2, tmp_path):
    # The source is at a quarter of its full rate, and this run's step 4 of 5 at a fifth.
    setting = "optimizer/param_groups/*/lr=1e-4"
    optstate("convert", zero_2[0], tmp_path / "checkpoint-3", "--to", "deepspeed", "--dp", 1, "--set", setting)
    rates = run_ranks(1, _rates_after_resume, tmp_path / "run", tmp_path / "checkpoint-3")[0]
    assert rates == [pytest.approx([1e-4] * 2), pytest.approx([4e-4 / 5] * 2)]


def test_a_run_without_deepspeed_resumes_under_it(tmp_path):
    saved, stepped = run_ranks(1, _train, tmp_path / "plain", None, None, False, False)[0]
    source = tmp_path / "plain" / "checkpoint-3"
    assert inspect(source)["values"]["optimizer/param_groups/0/params"][:2] == [0, 1]
    (tmp_path / "names.json").write_text(json.dumps(saved.pop("names")))
    optstate(
        "convert",
        source,
        tmp_path / "out",
        "--to",
        "deepspeed",
        "--dp",
        2,
        "--stage",
        3,
        "--names",
        tmp_path / "names.json",
    )
    loaded, after = run_ranks(2, _train, tmp_path / "run", 3, tmp_path / "out", False, False)[0]
    assert_restored(loaded, saved)
    assert_same_update(after, stepped, saved, 1e-3)


def _from_pretrained(folders):
    from transformers import AutoModelForCausalLM

    results = []
    for folder in folders:
        model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        assert model.lm_head.weight is model.model.embed_tokens.weight
        results.append(model.state_dict())
    return results


def test_from_pretrained_loads_an_export(zero_2, tmp_path):
    source, (saved, _) = zero_2
    optstate("convert", source, tmp_path / "fp32", "--to", "hf", "--max-shard-size", "4KB")
    optstate("convert", source / "global_step3", tmp_path / "fp16", "--to", "hf", "--dtype", "fp16")
    assert len(list((tmp_path / "fp32").glob("model-*.safetensors"))) > 2
    assert "lm_head.weight" not in load_file(tmp_path / "fp16" / "model.safetensors")
    exports = run_ranks(1, _from_pretrained, [tmp_path / "fp32", tmp_path / "fp16"])[0]
    for weights, dtype in zip(exports, (torch.float32, torch.float16), strict=True):
        for name, tensor in weights.items():
            assert_same_bits(tensor, saved["master/" + name.replace("lm_head", "model.embed_tokens")].to(dtype), name)


def _load_adapter(folder):
    from peft import PeftModel

    return {
        name: p.detach() for name, p in PeftModel.from_pretrained(llama(), folder).named_parameters() if "lora_" in name
    }


def test_a_lora_run_resumes_and_exports_its_adapter(tmp_path):
    saved, stepped = run_ranks(2, _train, tmp_path / "lora", 2, None, True)[0]
    source = tmp_path / "lora" / "checkpoint-3"
    optstate("convert", source, tmp_path / "resized", "--to", "deepspeed", "--dp", 3, "--stage", 3)
    loaded, after = run_ranks(3, _train, tmp_path / "run", 3, tmp_path / "resized", True)[0]
    assert_restored(loaded, saved)
    assert_same_update(after, stepped, saved, 0.05)

    optstate("convert", source, tmp_path / "adapter", "--to", "hf")
    assert (
        load_file(tmp_path / "adapter" / "adapter_model.safetensors").keys()
        == load_file(source / "adapter_model.safetensors").keys()
    )
    adapter = run_ranks(1, _load_adapter, tmp_path / "adapter")[0]
    assert len(adapter) == 8
    for name, tensor in adapter.items():
        assert_same_bits(tensor, saved[f"master/{name}"], name)


def _save_pretrained(folder):
    import transformers as hf

    small = {"vocab_size": VOCABULARY, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    models = [
        llama(),
        hf.GPT2LMHeadModel(hf.GPT2Config(**small)),
        hf.OPTForCausalLM(hf.OPTConfig(ffn_dim=8, word_embed_proj_dim=8, **small)),
        hf.BloomForCausalLM(hf.BloomConfig(**small)),
    ]
    for number, model in enumerate(models):
        model.save_pretrained(folder / str(number), max_shard_size="2KB")
    return [model.state_dict() for model in models]


def test_a_saved_folder_reads_as_the_models_state_dict(tmp_path):
    for number, expected in enumerate(run_ranks(1, _save_pretrained, tmp_path)[0]):
        optstate("convert", tmp_path / str(number), tmp_path / f"{number}.safetensors")
        found = load_file(tmp_path / f"{number}.safetensors")
        assert sorted(found) == sorted(f"model/{name}" for name in expected)
        for name, tensor in expected.items():
            assert_same_bits(found[f"model/{name}"], tensor, name)
